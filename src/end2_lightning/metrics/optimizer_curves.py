"""Record the learning rate and the gradient norm of each optimizer step, without synchronizing a GPU."""

import statistics

import torch
from torch import Tensor
from torch.optim import Optimizer

OPTIMIZER_CURVE_NAMES = ("learning_rate", "gradient_norm")


class OptimizerCurves:
    """Averages the learning rate and each of R models' gradient norm over an epoch.

    Args:
        configured_rate: The module's `lr`. If the optimizer's groups have different rates, it selects the group.
    """

    def __init__(self, configured_rate: float | None) -> None:
        self._configured_rate = configured_rate
        self._learning_rates: list[float] = []
        self._gradient_norms: list[Tensor] = []

    def update(self, optimizer: Optimizer, gradient_norms: Tensor) -> None:
        """Add a step of `optimizer`, with its `gradient_norms` [R] before clipping. Call it before the scheduler."""
        self._learning_rates.append(self._get_learning_rate(optimizer))
        self._gradient_norms.append(gradient_norms)

    def pop_means(self) -> dict[str, Tensor]:
        """Return the means [R] by curve name, and reset. Norms that are not finite, as in an overflow, are skipped."""
        if not self._gradient_norms:
            return {}
        norms = torch.stack(self._gradient_norms).double()
        mean_norms = norms.masked_fill(norms.isinf(), torch.nan).nanmean(0)
        mean_rates = torch.full_like(mean_norms, statistics.fmean(self._learning_rates))
        self._learning_rates.clear()
        self._gradient_norms.clear()
        return {"learning_rate": mean_rates, "gradient_norm": mean_norms}

    def _get_learning_rate(self, optimizer: Optimizer) -> float:
        """Return the rate of the group that started at the configured rate, or else that of the first group."""
        groups = optimizer.param_groups
        selected_group = groups[0]
        for group in groups:
            if group.get("initial_lr") == self._configured_rate:
                selected_group = group
                break
        learning_rate = selected_group.get("lr")  # Some adaptive optimizers have none.
        return torch.nan if learning_rate is None else float(learning_rate)
