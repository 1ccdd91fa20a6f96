defaults:
  - sampler: tpe
  - _self_

_target_: end2_lightning.sweeps.optuna_sweeper.OptunaSweeper
direction: minimize
n_trials: 20
n_jobs: 2  # the trials that are drawn and launched together
storage: null  # with a study_name, a database URL such as sqlite:///search.db continues an earlier search
study_name: null
params: null
