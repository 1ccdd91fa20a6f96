name: spiral
_target_: data/spiral
validation_size: 3000
error_limit: 0.1
