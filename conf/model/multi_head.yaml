name: multi_head
_target_: multi_head
options:
  heads: ${ensemble.size}
