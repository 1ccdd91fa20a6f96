# @package _global_
# Does one language model keep the perplexity and the knowledge uncertainty of an ensemble of LoRA adapters?
# Add data.path, and another domain as data.ood. These sizes suit short texts on a CPU; null uses all texts.
defaults:
  - override /data: language

study: language_model
data:
  train_size: 640
  validation_size: 80
  test_size: 160

hydra:
  mode: MULTIRUN
  sweeper:
    params:
      variant: end,end2_direct
