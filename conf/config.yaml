# Each entry overrides the ones before it, and the command line overrides them all.
# The defaults of single keys are in the module end2_lightning.config.
defaults:
  - end2_schema
  - _self_
  - trainer: cpu
  - logger: csv
  - callbacks: none
  - teacher: auto
  - net: mlp
  - student_net: null
  - model: end2_matched
  - data: spiral
  - recipe: fast
  # The sections of tuned/any_data.yaml and tuned/<data>.yaml that match these choices.
  # A user's files for the groups above are merged after them, and then the user's tuned files.
  - tuned: data=${data};recipe=${recipe};net=${net};student_net=${student_net};model=${model};teacher=${teacher};auxiliary=${auxiliary}
  - variant: null
  # After the recipe and the variant, so that a command-line choice from these groups overrides both.
  - temperature: null
  - auxiliary: null
  - launcher: null
  - debug: null  # merged last, even after an experiment
  - override hydra/sweeper: grid
  - override hydra/job_logging: none
  - override hydra/hydra_logging: none

hydra:
  output_subdir: null
  run:
    dir: outputs/${now:%Y-%m-%d}/${now:%H-%M-%S}
  sweep:
    dir: multirun/${now:%Y-%m-%d}/${now:%H-%M-%S}
  callbacks:
    sweep:
      _target_: end2_lightning.sweeps.lifecycle.SweepStartCallback
