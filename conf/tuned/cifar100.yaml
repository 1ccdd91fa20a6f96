# The presets of data=cifar100. any_data.yaml explains the sections.

recipe=fast:
  like: cifar10

recipe=fast model=end:
  like: cifar10

recipe=fast model=end2:
  like: cifar10

recipe=fast model=end2_matched,end2_direct:
  model: {options: {soft_temperature: 3.0}}

recipe=fast model=end2_proxy:
  like: cifar10

recipe=fast net=convnet model=individual:
  model: {epochs: 12}

recipe=gpu,gpu_large:
  like: cifar10

recipe=gpu_large:
  like: cifar10

recipe=gpu_large net=speedrun:
  like: cifar10

recipe=gpu,gpu_large model=end,end2,end2_matched,end2_direct:
  like: cifar10

recipe=gpu,gpu_large model=end,multi_head:
  like: cifar10

recipe=gpu,gpu_large model=end2:
  like: cifar10

recipe=gpu,gpu_large model=end2,end2_proxy,end2_matched,end2_direct,logit_gaussian:
  like: cifar10

recipe=gpu,gpu_large model=end2_proxy:
  like: cifar10

recipe=gpu,gpu_large model=individual:
  like: cifar10
