_target_: vgg16
dropout: 0.5
