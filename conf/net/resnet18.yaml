_target_: resnet18
dropout: 0.0
