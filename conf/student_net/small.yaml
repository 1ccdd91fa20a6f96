# A mobile network, for images. For texts, tuned/text.yaml makes it word vectors under one convolution.
_target_: pretrained
