name: individual
_target_: individual
