name: concrete
_target_: data/uci
task: regression
validation_size: 0.05
