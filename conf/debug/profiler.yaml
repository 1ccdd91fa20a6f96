# @package _global_
# The time of each Lightning hook, in the run's profiles/. trainer.profiler also takes advanced and pytorch.
defaults:
  - default

debug: profiler
trainer: {profiler: simple, detect_anomaly: false}
