# The presets of data=cifar10_3class. any_data.yaml explains the sections.

recipe=fast:
  like: cifar10
