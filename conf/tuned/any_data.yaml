# The presets, or tuned settings, for any data. Each dataset has a file of the same format in this directory.
#
# Each section is a preset. Its name lists the group choices for which it applies: any of recipe, net,
# student_net, model, teacher and auxiliary.
# `net=a,b` means either, and `student_net=null` that none is chosen. `like: FILE` starts a section from the section of
# the same name in that file.
#
# Every section that matches a run applies. Each of these overrides the ones before it:
#   1. this file's sections, from top to bottom, then the dataset's
#   2. in the same order, the sections that name a model
#   3. a user's group files, and then the user's tuned files in the order of 1 and 2
#   4. the variant, the experiment and the command line
# Sections are selected before any key has a value. To depend on one, write ${end2_if:KEY,VALUE,THEN,OTHERWISE}.
#
# Set the budget and `label_weight` in sections that name no model, so that every method of a sweep gets the same.

recipe=fast net=convnet:
  ensemble: {epochs: 8, lr: 0.02, batch_size: 250, optimizer: muon, schedule: linear, weight_decay: 0.0, clip: null}
  model: {epochs: 10, lr: 0.02, batch_size: 250, optimizer: muon, schedule: linear, weight_decay: 0.0, warm_start: true}

recipe=fast net=resnet18:
  # For a GPU: the standard long schedule, with which this network is reported to reach 95% on CIFAR-10.
  ensemble: {epochs: 200, lr: 0.1, batch_size: 128, optimizer: sgd, schedule: one_cycle, weight_decay: 5.0e-4, clip: null}
  model: {epochs: 100, lr: 0.03, batch_size: 128, optimizer: sgd, schedule: one_cycle, weight_decay: 5.0e-4, warm_start: true}

recipe=fast net=vgg16:
  ensemble: {epochs: 45, lr: 0.01, batch_size: 128, optimizer: adam, schedule: triangle, weight_decay: 0.0}
  model: {epochs: 30, lr: 0.003, batch_size: 128, optimizer: adam, schedule: linear, weight_decay: 0.0, warm_start: true}

recipe=fast net=pretrained:
  # For small images. photos.yaml and text.yaml override it.
  net: {image_size: 128}
  ensemble: {size: 4, epochs: null, steps: 150, min_epochs: 9, lr: 0.01, batch_size: 32, label_smoothing: 0.02}
  model: {epochs: null, steps: 120, min_epochs: 6, lr: 0.005, batch_size: 32, label_smoothing: 0.02, warm_start: true}
recipe=fast net=pretrained student_net=null,pretrained:
  student_net: {name: timm/resnet18.a1_in1k}

student_net=small:
  student_net: {name: timm/mobilenetv3_small_100.lamb_in1k}
recipe=fast student_net=small:
  model: {epochs: null, steps: 400, min_epochs: 12, lr: 0.005, batch_size: 32, optimizer: adamw, schedule: one_cycle, warm_start: false}
net=pretrained teacher=auto,networks:
  teacher:
    _target_: teacher/backbones
    default_backbones: ["timm/resnet18.a1_in1k:all", facebook/dinov2-small]
    head_steps: 1200
    head_lr: 0.003

model=mc_dropout:
  # It trains as a member does.
  student_net: {dropout: 0.1}
  model:
    warm_start: false
    epochs: ${ensemble.epochs}
    steps: ${ensemble.steps}
    min_epochs: ${ensemble.min_epochs}
    lr: ${ensemble.lr}
    batch_size: ${ensemble.batch_size}
    optimizer: ${ensemble.optimizer}
    schedule: ${ensemble.schedule}
    weight_decay: ${ensemble.weight_decay}
    sparsity: ${ensemble.sparsity}
    clip: ${ensemble.clip}
    holdout: ${ensemble.holdout}
    options:
      rule: ${ensemble.loss}
