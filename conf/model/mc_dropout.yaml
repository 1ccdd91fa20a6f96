name: mc_dropout
_target_: mc_dropout
