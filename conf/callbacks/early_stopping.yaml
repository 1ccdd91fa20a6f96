early_stopping:
  _target_: callback/early_stopping
  patience: 5
