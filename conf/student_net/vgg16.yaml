_target_: vgg16
