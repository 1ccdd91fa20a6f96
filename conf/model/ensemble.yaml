name: ensemble
_target_: null
