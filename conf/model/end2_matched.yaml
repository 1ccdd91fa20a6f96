name: end2_matched
_target_: end2_matched
