"""The out-of-distribution (OOD) detector, which computes the output columns `novelty`, `is_ood` and `ood_reason`.

The novelty is the sum of three tail scores, each about −log of the fraction of in-distribution rows that score higher:

    novelty = tail(distance to the training rows) + tail(knowledge uncertainty) + max(scores of the column checks)

Export traces this code. `ood_fitting.py` and `ood_calibration.py` fit the detector.
"""

from dataclasses import dataclass
from typing import Annotated, Any

import torch
from torch import Tensor

from end2_lightning.deployment.column_checks import ColumnChecks
from end2_lightning.deployment.ood_distance import PrototypeDistance
from end2_lightning.deployment.tail_score import TailScore
from end2_lightning.losses.prediction import Prediction
from end2_lightning.utils.stored_names import StoredAs, deserialize_record, serialize_record

#: The texts of the first codes of `ood_reason`. Higher codes index the result of `get_column_reasons`.
GENERAL_REASONS = (
    "",
    "the model's answer is not finite",
    "the model's knowledge uncertainty is high",
    "it is far from the training data",
)
NOT_FINITE_REASON = 1
KNOWLEDGE_REASON = 2
DISTANCE_REASON = 3

#: The novelty of a row whose prediction or novelty is not finite.
MAX_NOVELTY = 1e6


@dataclass(frozen=True)
class OODFeatures:
    """The inputs of the OOD detector for N rows.

    Attributes:
        column_features: The inputs [N, F] of the column checks.
        embeddings: The vectors [N, E] in which distances are measured. For a table, they equal `column_features`.
        knowledge_uncertainty: The model's knowledge uncertainty [N].
        missing_mask: For a table with C columns, the mask [N, C] of missing values.
    """

    column_features: Tensor
    embeddings: Tensor
    knowledge_uncertainty: Tensor
    missing_mask: Tensor | None = None


@dataclass(frozen=True)
class OODDetector:
    """Computes the novelty of each row, and the most probable cause of a high novelty.

    Attributes:
        column_checks: Scores each column separately.
        distance: Measures the distance to the training rows.
        distance_tail_score: Converts that distance to a term of the novelty.
        knowledge_tail_score: Converts the knowledge uncertainty to a term of the novelty.
    """

    column_checks: Annotated[ColumnChecks, StoredAs("checks")]
    distance: Annotated[PrototypeDistance, StoredAs("distance")]
    distance_tail_score: Annotated[TailScore, StoredAs("distance_surprise")]
    knowledge_tail_score: Annotated[TailScore, StoredAs("knowledge_surprise")]

    @classmethod
    def from_tensors(cls, tensors: dict[str, Tensor]) -> OODDetector:
        """Build a detector from a bundle's `tensors`. Names without a dot belong to the task, and are skipped.

        Raises:
            TypeError: If a dotted name is unknown, or a required tensor is missing.
        """
        detector_tensors = {name: tensor for name, tensor in tensors.items() if "." in name}
        return deserialize_record(cls, _nest_tensors(detector_tensors))

    def to_tensors(self) -> dict[str, Tensor]:
        """Return the detector's tensors by their stored names. This is the inverse of `from_tensors`."""
        return _flatten_tensors(serialize_record(self))

    def __call__(
        self, features: OODFeatures, is_finite: Tensor, threshold: Tensor
    ) -> dict[str, Tensor]:
        """Score N rows.

        Args:
            features: The features of the rows.
            is_finite: Whether the model's prediction is finite, [N]. A row is always OOD if it is not.
            threshold: The scalar novelty above which a row is OOD.

        Returns:
            The columns `is_ood`, `novelty` and `ood_reason`, each [N]. The reason is a code, and 0 unless `is_ood`.
        """
        distance_scores = self.distance_tail_score(self.distance(features.embeddings))
        knowledge_scores = self.knowledge_tail_score(features.knowledge_uncertainty)
        if len(self.column_checks.date_indices):
            # A later date alone can raise the knowledge uncertainty, and new rows are expected to be later.
            is_later = self.column_checks.is_after_training(features.column_features)
            knowledge_scores = knowledge_scores.masked_fill(is_later, 0)
        check_scores = self.column_checks(features.column_features, features.missing_mask)
        return combine_ood_scores(
            distance_scores, knowledge_scores, check_scores, is_finite, threshold
        )


def combine_ood_scores(
    distance_scores: Tensor,
    knowledge_scores: Tensor,
    check_scores: Tensor,
    is_finite: Tensor,
    threshold: Tensor,
) -> dict[str, Tensor]:
    """Return the result of `OODDetector.__call__` from two tail scores [N] and the column checks' scores [N, V]."""
    column_scores, check_indices = check_scores.max(1)
    novelty = distance_scores + knowledge_scores + column_scores
    is_finite = is_finite & (novelty < MAX_NOVELTY)
    novelty = novelty.masked_fill(~is_finite, MAX_NOVELTY)
    is_ood = novelty > threshold

    reasons = torch.where(knowledge_scores > distance_scores, KNOWLEDGE_REASON, DISTANCE_REASON)
    reasons = torch.where(is_finite, reasons, NOT_FINITE_REASON)
    # An outlier in one column also raises the other two scores, so a failed column check takes precedence.
    # A check fails if its score alone exceeds half of the threshold.
    has_failed_check = 2 * column_scores > threshold
    reasons = torch.where(has_failed_check, check_indices + len(GENERAL_REASONS), reasons)
    return {"is_ood": is_ood, "novelty": novelty, "ood_reason": reasons * is_ood}


def mark_finite_predictions(prediction: Prediction) -> Tensor:
    """Return the mask [N] of the rows in which the mean and the uncertainties of `prediction` are finite."""
    # The sum is finite only if each term is.
    output_sum = prediction.mean.sum(-1) + prediction.total + prediction.get_knowledge_or_total()
    return output_sum.abs() < torch.inf


def _flatten_tensors(nested: dict[str, Any], prefix: str = "") -> dict[str, Tensor]:
    """Return the tensors in `nested` by their dotted paths, such as `distance.learned.power`. None is omitted."""
    tensors = {}
    for name, value in nested.items():
        if isinstance(value, dict):
            tensors.update(_flatten_tensors(value, f"{prefix}{name}."))
        elif value is not None:
            tensors[prefix + name] = value
    return tensors


def _nest_tensors(tensors: dict[str, Tensor]) -> dict[str, Any]:
    """Return `tensors` as nested dictionaries. This is the inverse of `_flatten_tensors`."""
    nested: dict[str, Any] = {}
    for path, tensor in tensors.items():
        *parent_names, name = path.split(".")
        parent = nested
        for parent_name in parent_names:
            parent = parent.setdefault(parent_name, {})
        parent[name] = tensor
    return nested
