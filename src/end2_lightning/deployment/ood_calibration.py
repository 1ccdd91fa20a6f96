"""Calibrate an OOD detector to a false alarm rate and a temperature, from a few stored scores of each row.

`ood_fitting.py` fits the components that depend on neither setting. Nothing here runs a network or reads an input.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from scipy import special
from torch import Tensor

from end2_lightning.artifacts.bundle import Bundle
from end2_lightning.deployment.calibration import compute_conformal_quantile
from end2_lightning.deployment.column_checks import ColumnChecks, ColumnCheckSummary
from end2_lightning.deployment.ood_detector import (
    MAX_NOVELTY,
    OODDetector,
    OODFeatures,
    combine_ood_scores,
    mark_finite_predictions,
)
from end2_lightning.deployment.ood_distance import PrototypeDistance
from end2_lightning.deployment.tail_score import (
    MEDIAN_INDEX,
    TailScore,
    compute_log_quantiles,
    fit_tail_score,
)
from end2_lightning.deployment.task_outputs import (
    ConformalThresholds,
    OutputColumns,
    create_output_codec,
)
from end2_lightning.losses.prediction import Prediction, concatenate_predictions
from end2_lightning.tasks.base import Task

#: The weight of the training rows' knowledge uncertainty quantiles, as a number of validation rows.
PRIOR_ROW_COUNT = 50
#: A smaller knowledge uncertainty is a rounding error. In regression, the unit is the targets' variance.
KNOWLEDGE_FLOOR = 1e-8

#: A column's tolerance is a multiple of this fraction of its range. Heavy tails or many columns increase it.
TOLERANCE_STEP = 0.25
#: The tolerance is the k-th largest range excess. This minimum of k keeps single outliers from setting it.
MIN_TOLERANCE_RANK = 3
#: The maximum fraction of calibration rows that may exceed the tolerance.
MAX_EXCEEDING_FRACTION = 0.01
#: The same limit as a fraction of the false alarm rate. The lower of the two applies.
COLUMN_ALARM_FRACTION = 0.25

#: Added to the threshold, so that a row with exactly that novelty is not flagged by a runtime that rounds differently.
THRESHOLD_MARGIN = 1e-3
#: The threshold is raised if the validation rows' alarm count exceeds this quantile of its binomial distribution.
ALARM_COUNT_QUANTILE = 0.995
#: The confidence with which a threshold that is fitted on few groups of rows keeps the false alarm rate.
GROUP_CONFIDENCE = 0.95


@dataclass(frozen=True)
class UncalibratedOutputs:
    """A model's outputs for N rows, as far as they do not depend on the keys `calibration` and `decision`.

    Attributes:
        prediction: The prediction, before temperature scaling.
        distance_scores: The tail scores [N] of the distance to the training rows.
        column_checks: The result of the column checks.
        is_after_training: Whether each row has a date after the training rows, [N].
    """

    prediction: Prediction
    distance_scores: Tensor
    column_checks: ColumnCheckSummary
    is_after_training: Tensor

    def __len__(self) -> int:
        return len(self.distance_scores)

    @staticmethod
    def concatenate(chunks: Sequence[UncalibratedOutputs]) -> UncalibratedOutputs:
        """Return the rows of `chunks` in order."""
        return UncalibratedOutputs(
            prediction=concatenate_predictions([chunk.prediction for chunk in chunks]),
            distance_scores=torch.cat([chunk.distance_scores for chunk in chunks]),
            column_checks=ColumnCheckSummary.concatenate([chunk.column_checks for chunk in chunks]),
            is_after_training=torch.cat([chunk.is_after_training for chunk in chunks]),
        )


@dataclass(frozen=True)
class UncalibratedDetector:
    """The components of an `OODDetector` that depend only on the model and its rows.

    Attributes:
        column_checks: The checks, in which each tolerance is the width of its range.
        distance: Measures the distance to the training rows.
        distance_tail_score: Converts that distance to a term of the novelty.
        feature_layer: The layer whose input is the embedding, if distances are measured in hidden features.
        reasons: The text of each code of `ood_reason`.
    """

    column_checks: ColumnChecks
    distance: PrototypeDistance
    distance_tail_score: TailScore
    feature_layer: str | None
    reasons: list[str]

    def score_rows(self, prediction: Prediction, features: OODFeatures) -> UncalibratedOutputs:
        """Reduce the `features` of N rows to their scores, and return those with the rows' `prediction`."""
        return UncalibratedOutputs(
            prediction=replace(prediction, concentration=None),  # no output column needs it
            distance_scores=self.distance_tail_score(self.distance(features.embeddings)),
            column_checks=self.column_checks.summarize(features.column_features),
            is_after_training=self.column_checks.is_after_training(features.column_features),
        )


@dataclass(frozen=True)
class DetectorSample:
    """The rows on which a detector is calibrated. At least one of the two sets exists.

    Attributes:
        validation: Held-out rows.
        training: Training rows, each scored by column checks and a distance that were fitted without it.
        knowledge_weight: The weight of knowledge uncertainty in the novelty.
        group_ids: The groups [n] of `validation`, if they are dependent and are the only rows.
    """

    validation: UncalibratedOutputs | None
    training: UncalibratedOutputs | None
    knowledge_weight: float
    group_ids: Tensor | None = None

    @property
    def row_sets(self) -> list[UncalibratedOutputs]:
        """Those of `validation` and `training` that exist, in that order."""
        return [rows for rows in (self.validation, self.training) if rows is not None]


@dataclass(frozen=True)
class CalibratedModel:
    """The fitted parameters that convert a model's `UncalibratedOutputs` to the columns of `predict`.

    Attributes:
        task: The task, with its misclassification costs.
        temperature: The calibration temperature.
        conformal_thresholds: The thresholds of the prediction sets or intervals.
        false_alarm_rate: The rate that `ood_threshold` is fitted for.
        tolerance_factor: The tolerance of a column check, in multiples of the column's range.
        knowledge_tail_score: Converts the knowledge uncertainty to a term of the novelty.
        ood_threshold: The novelty above which a row is OOD.
        inlier_summary: The result of `OutputCodec.summarize_inliers`.
    """

    task: Task
    temperature: float
    conformal_thresholds: ConformalThresholds
    false_alarm_rate: float
    tolerance_factor: float
    knowledge_tail_score: TailScore
    ood_threshold: float
    inlier_summary: dict[str, Tensor]

    def predict(self, rows: UncalibratedOutputs) -> Prediction:
        """Return the prediction for `rows` after temperature scaling."""
        return self.task.apply_temperature(rows.prediction, self.temperature)

    def compute_outputs(self, rows: UncalibratedOutputs) -> OutputColumns:
        """Return the columns of `InferenceModel.compute_outputs`, with one `ood_reason` for all column checks."""
        prediction = self.predict(rows)
        ood_columns = self.detect_ood(rows, prediction)
        columns = create_output_codec(self.task).encode(
            prediction, ood_columns["is_ood"], self.conformal_thresholds, self.inlier_summary
        )
        return columns | ood_columns

    def detect_ood(self, rows: UncalibratedOutputs, prediction: Prediction) -> OutputColumns:
        """Return the detector's columns for `rows`, whose `prediction` is the result of `predict`."""
        knowledge_scores = self.knowledge_tail_score(prediction.get_knowledge_or_total())
        return combine_ood_scores(
            distance_scores=rows.distance_scores,
            knowledge_scores=knowledge_scores.masked_fill(rows.is_after_training, 0),
            check_scores=rows.column_checks.compute_max_scores(self.tolerance_factor).unsqueeze(1),
            is_finite=mark_finite_predictions(prediction),
            threshold=rows.distance_scores.new_tensor(self.ood_threshold),
        )

    def add_detector(self, bundle: Bundle, detector: UncalibratedDetector) -> Bundle:
        """Return `bundle` with `detector` under this calibration, in place of any other detector."""
        tolerance = detector.column_checks.tolerance * self.tolerance_factor
        calibrated_detector = OODDetector(
            column_checks=replace(detector.column_checks, tolerance=tolerance),
            distance=detector.distance,
            distance_tail_score=detector.distance_tail_score,
            knowledge_tail_score=self.knowledge_tail_score,
        )
        state = calibrated_detector.to_tensors() | self.inlier_summary
        return replace(bundle, ood_detector_state=state).replace_metadata(
            ood_detector={"feature_layer": detector.feature_layer, "reasons": detector.reasons},
            ood_threshold=self.ood_threshold,
            false_alarm_rate=self.false_alarm_rate,
        )


def calibrate_detector(
    bundle: Bundle,
    task: Task,
    sample: DetectorSample,
    false_alarm_rate: float,
    expected_knowledge: Tensor | None = None,
) -> CalibratedModel:
    """Fit the detector's remaining parameters.

    Args:
        bundle: Supplies the temperature and the conformal thresholds.
        task: The model's task.
        sample: The rows to calibrate on.
        false_alarm_rate: The fraction of new in-distribution rows that should be flagged.
        expected_knowledge: An estimate [n] of the model's knowledge uncertainty on new rows, for use without
            validation rows.
    """
    metadata = bundle.metadata
    row_sets = sample.row_sets
    predictions = [
        task.apply_temperature(rows.prediction, metadata.temperature) for rows in row_sets
    ]

    # With one set of rows, it is both the first and the last.
    floor = compute_knowledge_floor(task)
    new_quantiles, train_quantiles = _estimate_knowledge_quantiles(
        validation_knowledge=predictions[0].get_knowledge_or_total(),
        train_knowledge=predictions[-1].get_knowledge_or_total(),
        expected_knowledge=expected_knowledge,
        floor=floor,
    )
    model = CalibratedModel(
        task=task,
        temperature=metadata.temperature,
        conformal_thresholds=ConformalThresholds(metadata.conformal_score, metadata.class_scores),
        false_alarm_rate=false_alarm_rate,
        tolerance_factor=_fit_tolerance_factor(row_sets, false_alarm_rate),
        knowledge_tail_score=fit_tail_score(new_quantiles, floor, sample.knowledge_weight),
        ood_threshold=0.0,
        inlier_summary={},
    )

    novelty_chunks = []
    validation_novelties = None
    if sample.validation is not None:
        validation_novelties = model.detect_ood(sample.validation, predictions[0])["novelty"]
        novelty_chunks.append(validation_novelties)
    if sample.training is not None:
        # A model has less knowledge uncertainty on its training rows, so those get a separate tail score.
        train_tail_score = fit_tail_score(train_quantiles, floor, sample.knowledge_weight)
        train_model = replace(model, knowledge_tail_score=train_tail_score)
        novelty_chunks.append(train_model.detect_ood(sample.training, predictions[-1])["novelty"])
    novelties = torch.cat(novelty_chunks)

    threshold = _fit_threshold(novelties, validation_novelties, false_alarm_rate)
    if sample.group_ids is not None:
        threshold += compute_group_margin(novelties, sample.group_ids, false_alarm_rate)

    inliers = concatenate_predictions(predictions)[novelties <= threshold]
    inlier_summary = create_output_codec(task).summarize_inliers(
        inliers, model.conformal_thresholds
    )
    return replace(model, ood_threshold=threshold, inlier_summary=inlier_summary)


def compute_knowledge_floor(task: Task) -> float:
    """Return the knowledge uncertainty below which that of a model of `task` is a rounding error."""
    return KNOWLEDGE_FLOOR * task.scale**2


def compute_group_margin(novelties: Tensor, group_ids: Tensor, false_alarm_rate: float) -> float:
    """Return the amount to add to a threshold that was fitted on correlated rows.

    A series of photos shares its lighting and its scene, so a few dozen photos may be only ten independent samples.
    The margin is that of a normal tolerance bound, for the variance that the groups add to the quantile.

    Args:
        novelties: The novelties [N] that the threshold was fitted on.
        group_ids: The group [N] of each row.
        false_alarm_rate: The fraction of novelties above the threshold.
    """
    is_finite = novelties < MAX_NOVELTY
    row_count = int(is_finite.sum())
    if row_count < 2 or not 0 < false_alarm_rate < 1:
        return 0.0
    _, group_sizes = group_ids[is_finite].unique(return_counts=True)
    effective_count = row_count**2 / int(group_sizes.square().sum())

    # The interquartile range estimates the standard deviation robustly.
    quartiles = novelties[is_finite].quantile(novelties.new_tensor([0.25, 0.75]))
    deviation = float(quartiles.diff()) / (2 * special.ndtri(0.75))
    quantile_variance = deviation**2 * (1 + special.ndtri(false_alarm_rate) ** 2 / 2)
    added_variance = quantile_variance * (1 / effective_count - 1 / row_count)
    return float(special.ndtri(GROUP_CONFIDENCE) * math.sqrt(max(added_variance, 0)))


def _fit_tolerance_factor(row_sets: list[UncalibratedOutputs], false_alarm_rate: float) -> float:
    """Return the range excess, in multiples of a column's range, that few rows of `row_sets` reach in any column."""
    max_excesses = torch.cat([rows.column_checks.range_excess for rows in row_sets])
    exceeding_fraction = min(COLUMN_ALARM_FRACTION * false_alarm_rate, MAX_EXCEEDING_FRACTION)
    rank = max(MIN_TOLERANCE_RANK, math.ceil(len(max_excesses) * exceeding_fraction))
    rank = min(rank, len(max_excesses))
    excess = float(max_excesses.topk(rank).values[-1])
    # It is rounded up, as the stored range plus the exact excess would disclose one row's value.
    return TOLERANCE_STEP * max(1, math.ceil(excess / TOLERANCE_STEP))


def _estimate_knowledge_quantiles(
    validation_knowledge: Tensor,
    train_knowledge: Tensor,
    expected_knowledge: Tensor | None,
    floor: float,
) -> tuple[Tensor, Tensor]:
    """Return the log quantiles [Q] of the knowledge uncertainty on new rows, and those on training rows.

    `expected_knowledge` [n] replaces `validation_knowledge`.
    """
    new_knowledge = validation_knowledge if expected_knowledge is None else expected_knowledge
    new_quantiles = compute_log_quantiles(new_knowledge, floor)
    train_quantiles = compute_log_quantiles(train_knowledge, floor)

    # Few rows estimate the median well, but not the tails. So shrink towards the shifted training quantiles.
    prior_quantiles = train_quantiles + new_quantiles[MEDIAN_INDEX] - train_quantiles[MEDIAN_INDEX]
    new_row_weight = len(new_knowledge) / (len(new_knowledge) + PRIOR_ROW_COUNT)
    new_quantiles = prior_quantiles.lerp(new_quantiles, new_row_weight)
    if expected_knowledge is not None:
        # The estimate comes from smaller teachers, which may agree on rows on which this model is uncertain.
        new_quantiles = torch.maximum(new_quantiles, train_quantiles)
    return new_quantiles, train_quantiles


def _fit_threshold(
    novelties: Tensor, validation_novelties: Tensor | None, false_alarm_rate: float
) -> float:
    """Return the conformal quantile of all `novelties` [N], or more if `validation_novelties` [n] reject it."""
    finite_novelties = novelties[novelties < MAX_NOVELTY]
    max_novelty = float(finite_novelties.max()) if len(finite_novelties) else 0
    threshold = min(compute_conformal_quantile(novelties, 1 - false_alarm_rate), max_novelty)

    if validation_novelties is not None and 0 < false_alarm_rate < 1:
        row_count = len(validation_novelties)
        alarm_count_cdf = special.bdtr(range(row_count + 1), row_count, false_alarm_rate)
        max_alarm_count = int((alarm_count_cdf < ALARM_COUNT_QUANTILE).sum())
        if max_alarm_count < row_count:
            min_threshold = float(validation_novelties.topk(max_alarm_count + 1).values[-1])
            # The threshold stays below `MAX_NOVELTY`, so that non-finite predictions are still flagged.
            threshold = max(threshold, min(min_threshold, MAX_NOVELTY / 2))
    return threshold + THRESHOLD_MARGIN
