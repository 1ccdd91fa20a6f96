name: end2
_target_: end2
