"""The predictive distribution that every model returns."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

UNCERTAINTY_NAMES = ("total", "data", "knowledge")


@dataclass(frozen=True)
class Prediction:
    """A model's predictive mean and its uncertainty, where total = data + knowledge.

    Uncertainties are entropies in nats for classification, and variances for regression. For L labels or targets, they
    are sums over the L outputs, in which a target's variance is divided by its variance in the training set.

    Attributes:
        mean: The class probabilities [..., K], the regression mean [..., 1], or one value per output [..., L].
        total: The total uncertainty [...].
        data: The data (aleatoric) uncertainty [...], or None if the model cannot decompose its uncertainty.
        knowledge: The knowledge (epistemic) uncertainty [...], or None if `data` is None.
        concentration: The parameters α [..., K], if the model predicts a Dirichlet.
        degrees: The degrees of freedom [...], if a regression model predicts a Student-t instead of a Gaussian.
        offset: The constant c [...] of a non-negative target, whose intervals are symmetric in ln(target + c).
        each_total: The total uncertainty of each label or target, [..., L].
        each_data: The data uncertainty of each label or target, [..., L].
        each_knowledge: The knowledge uncertainty of each label or target, [..., L].
    """

    mean: Tensor
    total: Tensor
    data: Tensor | None = None
    knowledge: Tensor | None = None
    concentration: Tensor | None = None
    degrees: Tensor | None = None
    offset: Tensor | None = None
    each_total: Tensor | None = None
    each_data: Tensor | None = None
    each_knowledge: Tensor | None = None

    def get_tensors(self) -> dict[str, Tensor]:
        """Return the fields that are not None, by name."""
        return {name: tensor for name, tensor in vars(self).items() if tensor is not None}

    def get_uncertainties(self) -> dict[str, Tensor]:
        """Return the fields `total`, `data` and `knowledge` by name, omitting any that is None."""
        tensors = self.get_tensors()
        return {name: tensors[name] for name in tensors if name in UNCERTAINTY_NAMES}

    def get_per_output_uncertainties(self) -> dict[str, Tensor]:
        """Return the `each_*` fields [..., L] under the keys of `get_uncertainties`, or {} for a single output."""
        if self.each_total is None:
            return {}
        return {name: getattr(self, f"each_{name}") for name in self.get_uncertainties()}

    def get_knowledge_or_total(self) -> Tensor:
        """Return the best available OOD score [...]: `knowledge`, or `total` if `knowledge` is None."""
        if self.knowledge is None:
            return self.total
        return self.knowledge

    def is_finite(self) -> bool:
        """Return whether no field contains NaN or infinity."""
        return all(tensor.isfinite().all() for tensor in self.get_tensors().values())

    def map(self, function: Callable[[Tensor], Tensor]) -> Prediction:
        """Return a copy with `function` applied to every tensor."""
        tensors = self.get_tensors()
        return Prediction(**{name: function(tensor) for name, tensor in tensors.items()})

    def to(self, device: torch.device | str, non_blocking: bool = False) -> Prediction:
        """Return a copy on `device`. Lightning passes `non_blocking`, which is ignored."""
        return self.map(lambda tensor: tensor.to(device))

    def __getitem__(self, row_indices: Tensor | slice) -> Prediction:
        return self.map(lambda tensor: tensor[row_indices])


def concatenate_predictions(predictions: Sequence[Prediction]) -> Prediction:
    """Concatenate `predictions`, which have the same fields, along the row axis."""
    tensors = {}
    for name in predictions[0].get_tensors():
        chunks = [getattr(prediction, name) for prediction in predictions]
        tensors[name] = torch.cat(chunks)
    return Prediction(**tensors)
