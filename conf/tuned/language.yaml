# The presets of data=language. any_data.yaml explains the sections.

recipe=fast net=lora:
  control: true
  auxiliary: {source: none}
  ensemble: {size: 4, epochs: 1, lr: 0.003, batch_size: 8, clip: 1.0}
  model: {epochs: 1, lr: 0.001, batch_size: 8, clip: 1.0, warm_start: true}
