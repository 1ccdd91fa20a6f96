_target_: pretrained
tune: all
