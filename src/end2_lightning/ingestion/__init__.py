"""Read a user's files and objects into a `Dataset`: parse the labels, detect leakage, and split the rows.

`loaders.py` has the entry points, and `dataset_builder.py` the steps that all modalities have in common.
"""
