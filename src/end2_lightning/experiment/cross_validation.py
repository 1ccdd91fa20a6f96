"""A train/test split with its cross-validation folds, and which of them predicts each held-out row."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from end2_lightning.data.dataset import Labelled
from end2_lightning.data.preparation import PreparedData
from end2_lightning.teachers.ensemble import Ensemble


@dataclass(frozen=True, eq=False)
class Split:
    """One train/test split of the data, and the ensemble of its training rows. It is hashed by identity.

    Attributes:
        data: The training, auxiliary and held-out rows.
        ensemble: The teacher of this split's students.
        folds: Cross-validation folds of the training rows, each a `Split` without folds. Their out-of-fold predictions
            replace a validation set, and also a test set if `data` has none.
    """

    data: PreparedData
    ensemble: Ensemble
    folds: Sequence[Split] = ()

    @property
    def self_and_folds(self) -> list[Split]:
        """This split, followed by its folds."""
        return [self, *self.folds]

    @property
    def is_cross_tested(self) -> bool:
        """Whether the test metrics come from out-of-fold predictions."""
        return len(self.data.dataset.test) == 0

    @property
    def validation_splits(self) -> Sequence[Split]:
        """The splits whose models predict the validation rows."""
        return self.folds if self.folds else [self]

    @property
    def predicting_splits(self) -> dict[str, Sequence[Split]]:
        """The splits whose models predict each of test, val, val_ood and ood. A name without rows is omitted."""
        test_splits = self.validation_splits if self.is_cross_tested else [self]
        candidates_by_name = {
            "test": test_splits,
            "val": self.validation_splits,
            "val_ood": self.validation_splits,
            "ood": test_splits,
        }
        splits_by_name: dict[str, Sequence[Split]] = {}
        for split_name, candidates in candidates_by_name.items():
            splits = [split for split in candidates if split_name in split.data.evaluation_inputs]
            if splits:
                splits_by_name[split_name] = splits
        return splits_by_name

    @cached_property
    def labeled_rows(self) -> dict[str, Labelled]:
        """The rows under the keys `test` and `val`, in the order of their predictions. `val` may be empty."""
        test_rows = [split.data.dataset.test for split in self.predicting_splits["test"]]
        validation_rows = [split.data.dataset.validation for split in self.validation_splits]
        return {
            "test": Labelled.concatenate(test_rows),
            "val": Labelled.concatenate(validation_rows),
        }

    @property
    def ood_set_masks(self) -> dict[str, Tensor]:
        """The mask [N] of each OOD set over all OOD rows, if there are several sets."""
        ood_splits = self.predicting_splits.get("ood", [])
        masks = {}
        for name in self.data.dataset.ood_sets:
            masks[name] = torch.cat([split.data.dataset.ood_sets[name] for split in ood_splits])
        return masks

    def count_rows(self, split_name: str) -> int:
        """Return the number of predicted rows in `split_name`, a key of `predicting_splits`."""
        return sum(
            len(split.data.evaluation_inputs[split_name])
            for split in self.predicting_splits[split_name]
        )
