name: end2_direct
_target_: end2_direct
