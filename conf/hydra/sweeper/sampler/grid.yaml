_target_: optuna.samplers.GridSampler
_partial_: true  # the sweeper adds the search space
seed: null
