_target_: convnet
