# The presets of data=table. any_data.yaml explains the sections.

recipe=fast:
  # The same values for every table, regardless of its size or task.
  auxiliary: {source: synthetic, synthetic_rows: 20000, batch_share: 0.5}
  evaluation: {fold_members: 0.2, fold_steps: 0.4}
  ensemble: {epochs: null, steps: 3000, lr: 0.01, batch_size: 128, weight_decay: 0.05, clip: 1.0, holdout: 0.1}
  model: {epochs: null, steps: 4000, lr: 0.01, batch_size: 256, weight_decay: 0.01, clip: 1.0, holdout: 0.1}

recipe=fast net=mlp:
  net: {width: 64, depth: 3, activation: silu, input_gain: 1.5}

recipe=fast net=tabular:
  data: {scaling: quantile}
  # Members overfit within a few hundred steps. Longer training, a wider network or dropout does not lower their loss.
  net: {width: 96, dropout: 0.0}
  ensemble: {steps: 500, min_epochs: 14, max_epochs: 150, lr: 0.02, weight_decay: 0.15, sparsity: 6.0, holdout: 0.08}
  # The student has noise-free targets and unlimited synthetic rows, so it needs no dropout, and it gains from a
  # second-order optimizer with large batches.
  student_net: {dropout: 0.0}
  model: {optimizer: soap, lr: 0.02, batch_size: 768, steps: 800, min_epochs: 10, max_epochs: 150}
  evaluation: {fold_steps: 0.3}
  auxiliary: {synthetic_rows: 50000, near_share: 0.8, batch_share: 0.8}

recipe=fast net=tabular model=individual,laplace,prior_network,evidential:
  # These learn from labels, whose noise SOAP would fit. The control has the same values.
  model: {optimizer: adamw, lr: 0.01, batch_size: 256}

teacher=mixed:
  ensemble: {size: 10}

teacher=auto:
  teacher: {_target_: teacher/mixed}
  ensemble: {size: 10}

teacher=auto model=ensemble:
  # model=ensemble saves the teacher, and trees cannot be saved.
  teacher: {_target_: teacher/networks}
  ensemble: {size: 5}

recipe=fast model=mc_dropout:
  model: {passes: 50}

recipe=fast net=mlp model=mc_dropout:
  student_net: {dropout: 0.005}
