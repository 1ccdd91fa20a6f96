"""Fit the OOD detector's column checks and distance, with cross-fitting.

The detector's threshold must be calibrated on rows that it was not fitted on. If there are too few validation rows,
training rows are added, each scored by column checks and a distance that were fitted without its fold.
"""

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Protocol

import numpy as np
import torch
from torch import Tensor

from end2_lightning.artifacts.bundle import Bundle
from end2_lightning.data.input_kind import InputKind
from end2_lightning.deployment.column_checks import (
    ColumnChecks,
    fit_column_checks,
    prepare_distance_features,
)
from end2_lightning.deployment.feature_layout import build_feature_layout
from end2_lightning.deployment.ood_detector import OODFeatures
from end2_lightning.deployment.ood_distance import PrototypeDistance, fit_prototype_distance
from end2_lightning.losses.prediction import Prediction, concatenate_predictions
from end2_lightning.tasks.base import Task
from end2_lightning.utils.named_inputs import Inputs
from end2_lightning.utils.privacy import MIN_SUPPORT_ROWS, partition_rows

if TYPE_CHECKING:
    from end2_lightning.data.dataset import Labelled

#: Fitting a distance trains a network, so for distances the splitter's folds are merged into this many.
DISTANCE_FOLD_COUNT = 3
#: The range of the factor that aligns a fold's distances with those of the first fold.
MIN_DISTANCE_FACTOR = 0.1
MAX_DISTANCE_FACTOR = 10


class DetectorModel(Protocol):
    """The interface of the inference model on which an OOD detector is fitted."""

    bundle: Bundle
    task: Task
    input_kind: InputKind
    feature_layer: str | None

    def enable_feature_extraction(self, sample: Inputs, /) -> None:
        """Set `feature_layer` by running the raw inputs `sample`, so that embeddings are hidden features."""

    def predict_with_ood_features(self, raw_inputs: Inputs, /) -> tuple[Prediction, OODFeatures]:
        """Return the prediction and the OOD detector's inputs for one chunk of `raw_inputs`."""


@dataclass(frozen=True)
class DetectorInputs:
    """A model's `prediction` for some rows, and their OOD `features`, on the CPU."""

    prediction: Prediction
    features: OODFeatures

    @classmethod
    @torch.no_grad()
    def from_model(
        cls, model: DetectorModel, inputs: Inputs, row_indices: Tensor
    ) -> DetectorInputs:
        """Return the predictions and the float64 OOD features of `model` for `inputs[row_indices]`."""
        predictions = []
        column_features = []
        embeddings = []
        knowledge_uncertainties = []
        for chunk_indices in row_indices.split(model.input_kind.get_chunk_size()):
            prediction, features = model.predict_with_ood_features(inputs[chunk_indices])
            predictions.append(prediction)
            column_features.append(features.column_features)
            embeddings.append(features.embeddings)
            knowledge_uncertainties.append(features.knowledge_uncertainty)

        features = OODFeatures(
            column_features=torch.cat(column_features).cpu().double(),
            embeddings=torch.cat(embeddings).cpu().double(),
            knowledge_uncertainty=torch.cat(knowledge_uncertainties).cpu().double(),
        )
        return cls(concatenate_predictions(predictions).map(Tensor.cpu), features)


@dataclass(frozen=True)
class CalibrationFold:
    """The `inputs` of held-out rows, with `column_checks` and a `distance` that were fitted without those rows."""

    inputs: DetectorInputs
    column_checks: ColumnChecks
    distance: PrototypeDistance


class CrossFitter:
    """Fits column checks and distances on subsets of the N training rows.

    The rows are shuffled once. A position is an index into that order, and a mask [N] selects positions. The model is
    run only on the first `calibration_row_count + reference_row_count` positions.

    Args:
        model: The model whose features are used.
        train: The training rows.
        calibration_row_count: The number of training rows to score out of fold. It may be 0.
        reference_row_count: The maximum number of rows on which a distance is fitted.
        sufficient_row_count: Once this many rows are scored out of fold, no further distance is fitted.
    """

    def __init__(
        self,
        model: DetectorModel,
        train: Labelled,
        calibration_row_count: int,
        reference_row_count: int,
        sufficient_row_count: int,
    ) -> None:
        self._input_kind = model.input_kind
        self._layout = build_feature_layout(model.input_kind)
        self._train = train
        self._calibration_row_count = calibration_row_count
        self._reference_row_count = reference_row_count
        self._sufficient_row_count = sufficient_row_count

        self._row_order, self._fold_positions = train.splitter.split_detector_folds(
            calibration_row_count
        )
        sampled_indices = self._row_order[: reference_row_count + calibration_row_count]
        self._sample = DetectorInputs.from_model(model, train.inputs, sampled_indices)
        self._positions = torch.arange(len(self._row_order))
        self._sampled_positions = self._positions[: len(sampled_indices)]
        self._full_mask = torch.ones(len(self._positions), dtype=torch.bool)
        self._privacy_group_ids = train.privacy_group_ids

    def fit(self) -> tuple[ColumnChecks, PrototypeDistance, list[CalibrationFold]]:
        """Return the column checks and the distance to save, and the folds of the out-of-fold training rows."""
        column_checks = self._fit_column_checks(self._full_mask)
        if self._calibration_row_count == 0:
            return column_checks, self._fit_distance(self._full_mask, column_checks), []

        folds = self._fit_folds(self._get_out_of_fold_features(column_checks))
        if len(self._train) < DISTANCE_FOLD_COUNT * MIN_SUPPORT_ROWS:
            # A fold, or its complement, has fewer than `MIN_SUPPORT_ROWS` rows, so its distance must not be stored.
            return column_checks, self._fit_distance(self._full_mask, column_checks), folds
        # A distance that was fitted on all rows would be smaller than those which the threshold is calibrated on.
        return column_checks, folds[0].distance, folds

    def _fit_folds(self, features: OODFeatures) -> list[CalibrationFold]:
        """Return calibration folds until they have enough rows. `features` are those of the sampled rows."""
        folds = []
        first_median = None
        for first_fold_index in range(min(DISTANCE_FOLD_COUNT, len(self._fold_positions))):
            merged_folds = self._fold_positions[first_fold_index::DISTANCE_FOLD_COUNT]
            mask = self._exclude_positions(torch.cat(merged_folds))
            distance = self._fit_distance(mask, self._fit_column_checks(mask))

            # The scale of a distance varies between fits, so all are aligned with the first.
            median = self._compute_held_out_median(distance, mask)
            if first_median is None:
                first_median = median
            factor = (first_median / median).nan_to_num(nan=1, posinf=1)
            factor = factor.clamp(MIN_DISTANCE_FACTOR, MAX_DISTANCE_FACTOR)
            distance = replace(distance, factor=factor.float())

            for positions in merged_folds:
                column_checks = self._fit_column_checks(self._exclude_positions(positions))
                inputs = self._select_calibration_rows(features, positions)
                folds.append(CalibrationFold(inputs, column_checks, distance))

            scored_row_count = sum(len(fold.inputs.features.embeddings) for fold in folds)
            if scored_row_count >= self._sufficient_row_count:
                break
        return folds

    def _fit_column_checks(self, mask: Tensor) -> ColumnChecks:
        """Fit the column checks on the rows of `mask` [N]. Hidden features exist only for the sampled rows."""
        positions = self._positions[mask]
        if self._layout.uses_hidden_features:
            positions = self._get_sampled_positions(mask)
        # A stored bound is a mean of extreme values, which must not all belong to one group.
        partitions = partition_rows(len(positions), self._get_group_ids(positions))
        positions = positions[partitions[0]]

        if self._layout.uses_hidden_features:
            column_features = self._sample.features.column_features[positions]
            return fit_column_checks(self._layout, [column_features], len(positions))
        row_indices = self._row_order[positions].sort().values
        index_chunks = row_indices.split(self._input_kind.get_chunk_size())
        chunks = (self._train.inputs[chunk_indices] for chunk_indices in index_chunks)
        return fit_column_checks(self._layout, chunks, len(positions))

    def _fit_distance(self, mask: Tensor, column_checks: ColumnChecks) -> PrototypeDistance:
        """Fit a distance on the sampled rows of `mask` [N]. `column_checks` provide the ranges of a table."""
        positions = self._get_sampled_positions(mask)[: self._reference_row_count]
        embeddings = self._sample.features.embeddings[positions]
        embeddings = embeddings.nan_to_num(nan=0, posinf=0, neginf=0)
        group_ids = self._get_group_ids(positions)
        if not self._layout.uses_hidden_features:
            features, gain = prepare_distance_features(self._layout, column_checks, embeddings)
            return fit_prototype_distance(features, gain, group_ids, self._layout.feature_to_column)

        centered = embeddings - embeddings.mean(0)
        deviation = float(centered.square().mean().sqrt())
        if deviation == 0:
            deviation = 1.0
        gain = embeddings.new_full(embeddings.shape[1:], 1 / deviation)
        return fit_prototype_distance(embeddings, gain, group_ids)

    def _compute_held_out_median(self, distance: PrototypeDistance, mask: Tensor) -> Tensor:
        """Return the median `distance` of the calibration rows outside `mask` [N]."""
        positions = self._positions
        if len(self._train) > 1:
            is_held_out = ~mask[: self._calibration_row_count]
            positions = is_held_out.nonzero()[:, 0]
        return distance(self._sample.features.embeddings[positions]).median()

    def _get_out_of_fold_features(self, column_checks: ColumnChecks) -> OODFeatures:
        """Return the sampled rows' features, in which a category with one training row is encoded as unseen."""
        column_features = self._sample.features.column_features.clone()
        if len(self._sampled_positions) == len(self._train):
            one_hot_indices = column_checks.one_hot_indices
            category_counts = (column_features[:, one_hot_indices] != 0).sum(0)
            column_features[:, one_hot_indices[category_counts == 1]] = 0
        return replace(self._sample.features, column_features=column_features)

    def _select_calibration_rows(self, features: OODFeatures, positions: Tensor) -> DetectorInputs:
        """Return the predictions and the `features` of the calibration rows among `positions`."""
        positions = positions[positions < self._calibration_row_count]
        selected_features = OODFeatures(
            column_features=features.column_features[positions],
            embeddings=features.embeddings[positions],
            knowledge_uncertainty=features.knowledge_uncertainty[positions],
        )
        return DetectorInputs(self._sample.prediction[positions], selected_features)

    def _exclude_positions(self, positions: Tensor) -> Tensor:
        """Return the mask [N] without `positions`. The only row of a training set is never excluded."""
        if len(self._train) <= 1:
            return self._full_mask
        return self._full_mask.index_fill(0, positions, False)

    def _get_sampled_positions(self, mask: Tensor) -> Tensor:
        return self._sampled_positions[mask[self._sampled_positions]]

    def _get_group_ids(self, positions: Tensor) -> np.ndarray | None:
        if self._privacy_group_ids is None:
            return None
        return self._privacy_group_ids[self._row_order[positions].numpy()]
