_target_: mlp
width: 64
depth: 4
activation: relu
batch_norm: false
dropout: 0.0
init: he
input_gain: 1.0
