"""Sample the rows that one model trains on, holds out, and sees in each epoch."""

import torch
from torch import Tensor

from end2_lightning.config import TrainingConfig
from end2_lightning.data.batch import BatchPlan
from end2_lightning.data.dataset import Labelled
from end2_lightning.utils.sample_weights import resample_indices
from end2_lightning.utils.seeds import create_generator

# Weighted held-out rows are drawn this many times on average, so that few rows of low weight are lost.
HELD_OUT_DRAWS = 3


class RowSampler:
    """Draws the row indices of one model, from its seed alone. Auxiliary rows are numbered after the training rows.

    Args:
        train: The training rows of the model's split.
        auxiliary_count: The number of auxiliary rows that the model may see.
        training_config: Its `holdout` and `bootstrap` apply.
        plan: The row counts of an epoch.
        seed: The model's seed.

    Attributes:
        training_indices: The rows that the model trains on. A bootstrap repeats some.
        held_out_indices: The rows for early stopping and calibration, or None without `holdout`.
    """

    def __init__(
        self,
        train: Labelled,
        auxiliary_count: int,
        training_config: TrainingConfig,
        plan: BatchPlan,
        seed: int,
    ) -> None:
        self._weights = train.weights
        self._first_auxiliary_index = len(train)
        self._row_count = len(train) + auxiliary_count
        self._plan = plan
        self._seed = seed

        self.training_indices = torch.arange(len(train))
        self.held_out_indices: Tensor | None = None
        if training_config.holdout:
            self.training_indices, held_out_indices = train.splitter.split_holdout(
                training_config.holdout, seed
            )
            draw_count = HELD_OUT_DRAWS * len(held_out_indices)
            generator = create_generator(seed, "weights")
            self.held_out_indices = self._resample_by_weight(
                held_out_indices, draw_count, generator
            )
        if training_config.bootstrap:
            self.training_indices = train.splitter.draw_bootstrap(self.training_indices, seed)

    def draw_epoch(self, epoch: int) -> Tensor:
        """Return the row indices [plan.rows_per_epoch] of `epoch`, in training order."""
        generator = create_generator(self._seed, "order", epoch)
        passes = [self._draw_pass(generator) for _ in range(self._plan.passes_per_epoch)]
        return torch.cat(passes)

    def _draw_pass(self, generator: torch.Generator) -> Tensor:
        """Return one shuffled pass. Rows are repeated or dropped to match the plan, which all models share."""
        labeled_count = self._plan.labeled_count
        labeled_indices = self._resample_by_weight(self.training_indices, labeled_count, generator)
        if len(labeled_indices) != labeled_count:
            shuffled_indices = _shuffle_indices(labeled_indices, generator)
            positions = torch.arange(labeled_count) % len(shuffled_indices)
            labeled_indices = shuffled_indices[positions]

        auxiliary_count = self._plan.auxiliary_count
        auxiliary_indices = torch.arange(self._first_auxiliary_index, self._row_count)
        if len(auxiliary_indices) != auxiliary_count:
            auxiliary_indices = torch.randint(
                self._first_auxiliary_index,
                self._row_count,
                (auxiliary_count,),
                generator=generator,
            )
        return _shuffle_indices(torch.cat([labeled_indices, auxiliary_indices]), generator)

    def _resample_by_weight(
        self, row_indices: Tensor, draw_count: int, generator: torch.Generator
    ) -> Tensor:
        """Draw `draw_count` of `row_indices` by their sample weights. Without weights, return them unchanged."""
        if self._weights is None:
            return row_indices
        positions = resample_indices(self._weights[row_indices], draw_count, generator)
        return row_indices[positions]


def _shuffle_indices(indices: Tensor, generator: torch.Generator) -> Tensor:
    return indices[torch.randperm(len(indices), generator=generator)]
