# The presets of data=arrays. any_data.yaml explains the sections.

recipe=fast:
  like: table

recipe=fast net=mlp:
  like: table

recipe=fast net=tabular:
  like: table
  data: {validation_size: null}

recipe=fast net=tabular model=individual,laplace,prior_network,evidential:
  like: table

teacher=mixed:
  like: table

recipe=fast net=convnet:
  like: images
  ensemble: {lr: 0.02, weight_decay: 0.0, clip: null, holdout: 0.0}
  model: {lr: 0.02, weight_decay: 0.0, clip: 5.0, holdout: 0.0}

recipe=fast net=resnet18:
  like: any_data  # the network's preset instead of the one for tables
  augmentation: {shift: 2, views: 4}
  auxiliary: {synthetic_rows: 2000, batch_share: 0.3}
  ensemble: {holdout: 0.0}
  model: {holdout: 0.0, clip: 5.0}

recipe=fast net=vgg16:
  like: any_data  # the network's preset instead of the one for tables
  augmentation: {shift: 2, views: 4}
  auxiliary: {synthetic_rows: 2000, batch_share: 0.3}
  ensemble: {holdout: 0.0}
  model: {holdout: 0.0, clip: 5.0}
