_target_: convnet
widths: [64, 128, 128]
dropout: 0.0
