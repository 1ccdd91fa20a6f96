# @package _global_
# The four panels of Lakshminarayanan, Pritzel and Blundell (2017), and the student of the last.
defaults:
  - override /data: cubic

study: cubic

hydra:
  mode: MULTIRUN
  sweeper:
    params:
      variant: squared_error,one_network,one_adversarial,adversarial,adversarial_student
