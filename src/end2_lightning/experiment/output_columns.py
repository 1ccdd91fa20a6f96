"""Combine a model's output columns for several chunks of rows."""

from collections.abc import Sequence

import torch

from end2_lightning.deployment.task_outputs import OutputColumns


def concatenate_columns(chunks: Sequence[OutputColumns]) -> OutputColumns:
    """Concatenate the rows of `chunks`, which must not be empty and must all have the same columns."""
    columns = {}
    for name in chunks[0]:
        columns[name] = torch.cat([chunk[name] for chunk in chunks])
    return columns
