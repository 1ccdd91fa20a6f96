# The presets of data=spiral. any_data.yaml explains the sections.

recipe=fast:
  ensemble: {size: 100, epochs: 36, lr: 0.02, batch_size: 128, schedule: linear, weight_decay: 0.0}
  model: {epochs: 80, lr: 0.02, batch_size: 400, schedule: linear, weight_decay: 0.0, clip: 1.0}

recipe=fast net=mlp:
  net: {width: 48, depth: 5, activation: silu, input_gain: 3.0}

recipe=fast model=evidential:
  model: {lr: 0.007}
recipe=fast model=laplace:
  model: {lr: 0.05}
recipe=paper:
  recipe_source: Liiv, Lennelöv and Norén (2021)
  data: {scaling: none}
  ensemble: {size: 100, epochs: 85, lr: 0.001, batch_size: 32, optimizer: adam, schedule: constant, weight_decay: 0.0, clip: null}
  model: {epochs: 500, lr: 0.001, batch_size: 32, optimizer: adam, schedule: constant, weight_decay: 0.0, clip: null, smoothing: 1.0e-4}

recipe=paper net=mlp:
  net: {init: glorot}
