name: end
_target_: end
