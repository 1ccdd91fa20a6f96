"""The record of a finished training epoch, and the interface of its receivers. This module needs no torch."""

from dataclasses import dataclass
from typing import Protocol


@dataclass(frozen=True)
class EpochRecord:
    """One finished epoch of the models that train together.

    Attributes:
        role: "member", "student" or "control".
        model_indices: The index of each model within its role.
        epoch: The epoch index, from 0.
        values: One value per model under each curve name, such as `loss` and `val_nll`. NaN means not measured.
    """

    role: str
    model_indices: list[int]
    epoch: int
    values: dict[str, list[float]]


class CurveWriter(Protocol):
    """A receiver of each epoch's record. Under DDP it is pickled, and called in the process of rank 0."""

    def write(self, record: EpochRecord) -> None:
        """Log or store `record`."""
