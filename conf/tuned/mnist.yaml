# The presets of data=mnist. any_data.yaml explains the sections.

recipe=fast net=mlp:
  net: {width: 200, depth: 3, batch_norm: true}
  ensemble: {epochs: 10, lr: 0.005, batch_size: 256, weight_decay: 0.05}
  model: {epochs: 20, lr: 0.005, batch_size: 256, weight_decay: 0.05}

recipe=fast model=mc_dropout:
  student_net: {dropout: 0.05}
