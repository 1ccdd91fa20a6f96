"""Fit the components of an OOD detector that need the model and its rows. `ood_calibration.py` fits the others."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from end2_lightning.artifacts.bundle import Bundle
from end2_lightning.data.input_kind import InputKind
from end2_lightning.data.sources import Source
from end2_lightning.deployment.column_checks import UNSEEN_SCORE, get_column_reasons
from end2_lightning.deployment.feature_layout import build_feature_layout
from end2_lightning.deployment.ood_calibration import (
    DetectorSample,
    UncalibratedDetector,
    UncalibratedOutputs,
    calibrate_detector,
)
from end2_lightning.deployment.ood_cross_fitting import (
    CalibrationFold,
    CrossFitter,
    DetectorInputs,
    DetectorModel,
)
from end2_lightning.deployment.ood_detector import GENERAL_REASONS
from end2_lightning.deployment.ood_distance import PrototypeDistance
from end2_lightning.deployment.tail_score import TailScore, compute_log_quantiles, fit_tail_score
from end2_lightning.ingestion.input_hashes import serialize_rows
from end2_lightning.utils.named_inputs import Inputs
from end2_lightning.utils.seeds import create_generator

if TYPE_CHECKING:
    from end2_lightning.data.dataset import Labelled

#: The maximum numbers of rows on which the distance is fitted, and on which the threshold is calibrated.
MAX_REFERENCE_ROWS = 8192
MAX_CALIBRATION_ROWS = 10_000
#: With fewer validation rows, out-of-fold training rows are added.
MIN_CALIBRATION_ROWS = 2000
#: A sample of raw rows has at most `MAX_SAMPLED_VALUES` values, unless that leaves fewer than `MIN_SAMPLED_ROWS` rows.
MAX_SAMPLED_VALUES = 2**23
MIN_SAMPLED_ROWS = 256
#: The maximum size of a sample whose embeddings are hidden features.
MAX_SAMPLED_EMBEDDINGS = 4096
#: The number of leading rows that are compared to detect validation rows that are a copy of the training rows.
COMPARED_ROW_COUNT = 32

#: A smaller squared distance per axis is a rounding error. At least `MIN_FLOOR_AXES` axes are counted.
DISTANCE_FLOOR = 2e-5
MIN_FLOOR_AXES = 5

#: The number of rows that the stress test corrupts. It is lower if the network must embed them.
MAX_STRESS_TEST_ROWS = 1000
MAX_STRESS_TEST_EMBEDDINGS = 200
MIN_STRESS_TEST_ROWS = 16


def fit_ood_detector(
    model: DetectorModel, train: Labelled, validation: Labelled, false_alarm_rate: float
) -> Bundle:
    """Return a copy of `model.bundle` with an OOD detector that flags `false_alarm_rate` of in-distribution rows.

    See `DetectorRunner.fit` for the other arguments.
    """
    runner = DetectorRunner.fit(model, train, validation)
    calibrated_model = calibrate_detector(model.bundle, model.task, runner.sample, false_alarm_rate)
    return calibrated_model.add_detector(model.bundle, runner.detector)


@dataclass(frozen=True)
class DetectorRunner:
    """Runs an uncalibrated `model` together with its `detector`. `sample` holds the rows to calibrate that on."""

    model: DetectorModel
    detector: UncalibratedDetector
    sample: DetectorSample

    @classmethod
    def fit(
        cls, model: DetectorModel, train: Labelled, validation: Labelled, detector_count: int = 1
    ) -> DetectorRunner:
        """Fit the detector of `model`.

        Args:
            model: The trained model, without temperature scaling.
            train: Its training rows.
            validation: Held-out rows. They are ignored if they are empty or equal the first training rows.
            detector_count: The number of detectors, one per cross-validation fold, whose flags are pooled. The errors
                of their thresholds average out, so they need `MIN_CALIBRATION_ROWS` only in total.
        """
        layout = build_feature_layout(model.input_kind)
        max_row_count = max(MAX_SAMPLED_VALUES // model.input_kind.row_size, MIN_SAMPLED_ROWS)
        if layout.uses_hidden_features:
            model.enable_feature_extraction(train.inputs[:2])
            max_row_count = MAX_SAMPLED_EMBEDDINGS

        has_validation = _has_separate_validation_rows(model.input_kind, train, validation)
        validation_order, _ = validation.splitter.split_detector_folds(0)
        validation_count = min(MAX_CALIBRATION_ROWS, max_row_count) if has_validation else 0
        validation_indices = validation_order[:validation_count]

        out_of_fold_count = max(
            min(MIN_CALIBRATION_ROWS, max_row_count) - len(validation_indices), 0
        )
        if layout.uses_hidden_features and has_validation:
            # The hidden features of a network's own training rows are more concentrated than those of new rows.
            out_of_fold_count = 0
        cross_fitter = CrossFitter(
            model,
            train,
            calibration_row_count=out_of_fold_count,
            reference_row_count=min(MAX_REFERENCE_ROWS, max_row_count),
            sufficient_row_count=MIN_CALIBRATION_ROWS // detector_count,
        )
        column_checks, distance, train_folds = cross_fitter.fit()

        validation_folds = []
        if has_validation:
            validation_inputs = DetectorInputs.from_model(
                model, validation.inputs, validation_indices
            )
            validation_folds.append(CalibrationFold(validation_inputs, column_checks, distance))
        folds = validation_folds + train_folds

        distance_weight, knowledge_weight = layout.novelty_weights
        unseen_category_scores = _fit_unseen_category_scores(folds)
        detector = UncalibratedDetector(
            column_checks=replace(column_checks, unseen_category_scores=unseen_category_scores),
            distance=distance,
            distance_tail_score=_fit_distance_tail_score(folds, distance, distance_weight),
            feature_layer=model.feature_layer,
            reasons=[*GENERAL_REASONS, *get_column_reasons(layout)],
        )
        group_ids = None
        if has_validation and not train_folds and validation.constraints:
            group_ids = validation.constraints.group_ids[validation_indices]
        sample = DetectorSample(
            validation=_score_folds(detector, validation_folds),
            training=_score_folds(detector, train_folds),
            knowledge_weight=knowledge_weight,
            group_ids=group_ids,
        )
        return cls(model, detector, sample)

    def compute_outputs(self, inputs: Inputs | Source) -> UncalibratedOutputs:
        """Return the outputs for one or more raw `inputs`."""
        chunk_size = self.model.input_kind.get_chunk_size()
        chunks = []
        for row_indices in torch.arange(len(inputs)).split(chunk_size):
            chunk = DetectorInputs.from_model(self.model, inputs, row_indices)
            chunks.append(self.detector.score_rows(chunk.prediction, chunk.features))
        return UncalibratedOutputs.concatenate(chunks)

    def corrupt_inputs(self, inputs: Inputs) -> Iterator[tuple[str, Inputs]]:
        """Yield the description of each corruption of the stress test, and a corrupted sample of `inputs`."""
        input_kind = self.model.input_kind
        max_row_count = MAX_STRESS_TEST_ROWS
        if build_feature_layout(input_kind).uses_hidden_features:
            max_row_count = MAX_STRESS_TEST_EMBEDDINGS
        row_count = max(MAX_SAMPLED_VALUES // input_kind.row_size, MIN_STRESS_TEST_ROWS)
        row_count = min(row_count, max_row_count)

        generator = create_generator(0, "stress test")
        row_indices = torch.randperm(len(inputs), generator=generator)[:row_count]
        return input_kind.corrupted(inputs[row_indices], self.detector.column_checks, generator)


def _score_folds(
    detector: UncalibratedDetector, folds: list[CalibrationFold]
) -> UncalibratedOutputs | None:
    """Score the rows of each of `folds` by `detector` with that fold's ranges and distance. None is for no folds."""
    if not folds:
        return None
    unseen_category_scores = detector.column_checks.unseen_category_scores
    chunks = []
    for fold in folds:
        column_checks = replace(fold.column_checks, unseen_category_scores=unseen_category_scores)
        fold_detector = replace(detector, column_checks=column_checks, distance=fold.distance)
        chunks.append(fold_detector.score_rows(fold.inputs.prediction, fold.inputs.features))
    return UncalibratedOutputs.concatenate(chunks)


def _has_separate_validation_rows(
    input_kind: InputKind, train: Labelled, validation: Labelled
) -> bool:
    """Return whether `validation` has rows, and does not start with the same rows as `train`."""
    row_count = min(len(validation), COMPARED_ROW_COUNT)
    if row_count == 0:
        return False
    train_rows = list(serialize_rows(input_kind, train.inputs[:row_count]))
    validation_rows = list(serialize_rows(input_kind, validation.inputs[:row_count]))
    return train_rows != validation_rows


def _fit_unseen_category_scores(folds: list[CalibrationFold]) -> Tensor:
    """Return −log of the rate of unseen categories in `folds`, for each of the C categorical columns, [C]."""
    first_checks = folds[0].column_checks
    if len(first_checks.one_hot_indices) == 0:
        return first_checks.unseen_category_scores
    fold_masks = []
    for fold in folds:
        column_features = fold.inputs.features.column_features
        fold_masks.append(fold.column_checks.find_unseen_categories(column_features))
    unseen_rates = torch.cat(fold_masks).double().mean(0)
    return unseen_rates.log().neg().clamp(max=UNSEEN_SCORE)


def _fit_distance_tail_score(
    folds: list[CalibrationFold], distance: PrototypeDistance, weight: float
) -> TailScore:
    """Fit a tail score of `weight` to the distances in `folds`. The saved `distance` determines its floor."""
    floor = DISTANCE_FLOOR * max(distance.axes.shape[1], MIN_FLOOR_AXES)
    fold_distances = [fold.distance(fold.inputs.features.embeddings) for fold in folds]
    log_quantiles = compute_log_quantiles(torch.cat(fold_distances), floor)
    return fit_tail_score(log_quantiles, floor, weight)
