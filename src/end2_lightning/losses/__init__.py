"""The losses, and the formulas of uncertainty. They do not import Lightning, so serving can use them.

A loss is a `Method` (method.py). It reduces the teacher's outputs to targets, compares a network's outputs with those
targets, and converts the outputs to a `Prediction` (prediction.py). `registry.REGISTERED` maps `model=...` to a class.

Shapes use N for rows, B for the rows of a batch, M for ensemble members, K for classes, O for a network's outputs and T
for the targets of one row. `...` is any number of leading axes, such as [B], or [R, B] for R batched models.
"""
