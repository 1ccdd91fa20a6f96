"""Batches that consist of several tensors. This module does not import torch, so ONNX predictors can use it."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np


class Named:
    """A batch of named tensors or arrays, all with the rows as their first axis.

    A string index returns that component. Any other index selects rows of every component.

    >>> batch = Named(price=np.array([3.0, 5.0, 4.0]), title=np.array(["cap", "hat", "tie"]))
    >>> len(batch), batch[1:]["title"].tolist()
    (3, ['hat', 'tie'])
    """

    def __init__(self, **components: Any) -> None:
        self.components = components

    def keys(self) -> list[str]:
        """Return the names of the components, so that a network can pass them on as `**inputs`."""
        return list(self.components)

    def __len__(self) -> int:
        first_component = next(iter(self.components.values()))
        return len(first_component)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, str):
            return self.components[index]
        if hasattr(index, "cpu"):
            # NumPy would treat a one-element tensor as a scalar index.
            index = index.cpu().numpy()
        return map_tensors(self, lambda component: component[index])


#: A batch of inputs: one tensor or array [B, ...], or several of them as `Named`.
Inputs = Any


def map_tensors(inputs: Inputs, function: Callable[[Any], Any]) -> Inputs:
    """Apply `function` to each tensor or array of `inputs`, and return a batch of the same structure."""
    if not isinstance(inputs, Named):
        return function(inputs)

    components = {}
    for name, component in inputs.components.items():
        components[name] = function(component)
    return Named(**components)


def get_components(inputs: Inputs) -> list[Any]:
    """Return the tensors or arrays of `inputs`. A plain tensor is its only component."""
    if isinstance(inputs, Named):
        return list(inputs.components.values())
    return [inputs]


def concatenate_batches(batches: Sequence[Inputs]) -> Inputs:
    """Concatenate `batches`, which have the same structure, along their first axis."""
    first_batch = batches[0]
    if isinstance(first_batch, Named):
        components = {}
        for name in first_batch.components:
            components[name] = concatenate_batches([batch[name] for batch in batches])
        return Named(**components)

    if isinstance(first_batch, np.ndarray):
        return np.concatenate(batches)

    import torch

    return torch.cat(list(batches))
