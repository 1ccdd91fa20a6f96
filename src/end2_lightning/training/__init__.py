"""How an experiment trains its models: the cache lookup, the Trainer, its callbacks, and the devices.

`cached_training.train_models` is the entry point. It calls `trainer.fit_model_batch`, which calls `Trainer.fit`.
"""
