# The presets of data=cubic. any_data.yaml explains the sections.

recipe=fast:
  ensemble: {epochs: null, steps: 300, lr: 0.03, batch_size: 20, weight_decay: 0.0, clip: 1.0, holdout: 0.2}
  model: {epochs: null, steps: 2000, lr: 0.01, batch_size: 128, clip: 1.0}

recipe=fast net=mlp:
  net: {width: 100, depth: 1}
  student_net: {depth: 2}
