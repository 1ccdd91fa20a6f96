name: cubic
_target_: data/cubic
task: regression
validation_size: 1000
