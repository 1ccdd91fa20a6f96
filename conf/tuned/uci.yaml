# The presets of data=uci. any_data.yaml explains the sections.

recipe=fast:
  like: table
  # Where the noise is tiny, as in naval, a student needs this many steps to be as accurate as its teacher.
  model: {steps: 12000}

recipe=fast net=mlp:
  like: table

recipe=fast model=mc_dropout:
  like: table

recipe=fast net=mlp model=mc_dropout:
  like: table

recipe=paper:
  recipe_source: Lakshminarayanan, Pritzel and Blundell (2017)
  data: {validation_size: 0}
  # The paper states lr 0.1, with which some members' errors explode. 0.01 reproduces its table.
  ensemble: {loss: nll, epochs: 40, lr: 0.01, batch_size: 100, optimizer: adam, schedule: constant, weight_decay: 0.0, clip: null}
  # That paper has no student, so these are as in recipe=fast.
  auxiliary: {synthetic_rows: 20000, batch_share: 0.5}
  model: {epochs: null, steps: 4000, lr: 0.01, batch_size: 256, clip: 1.0}

recipe=paper net=mlp:
  net: {width: 50, depth: 1, init: glorot}
