_target_: pretrained
name: null
tune: head
dropout: 0.0
backbone_rate: null
max_tokens: 128
image_size: null
