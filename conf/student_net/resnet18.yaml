_target_: resnet18
