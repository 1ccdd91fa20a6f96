"""Calibrate a model on held-out rows, with temperature scaling and split conformal prediction."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch
from scipy import special
from torch import Tensor
from torch.nn import functional

from end2_lightning.artifacts.bundle import Bundle
from end2_lightning.artifacts.deployment_record import ClassCoverage
from end2_lightning.config import CalibrationConfig
from end2_lightning.deployment.conformal_scores import create_conformal_scorer
from end2_lightning.deployment.row_scores import ClassEntries, list_class_entries
from end2_lightning.deployment.task_outputs import OutputColumns
from end2_lightning.losses.prediction import Prediction
from end2_lightning.metrics.temperature import fit_temperature
from end2_lightning.tasks.base import Task
from end2_lightning.utils import console
from end2_lightning.utils.chunks import iterate_class_groups
from end2_lightning.utils.diagnostics import Finding, create_care_finding
from end2_lightning.utils.sample_weights import compute_weighted_mean, get_weights_or_ones

if TYPE_CHECKING:
    from end2_lightning.data.dataset import Labelled

#: Absorbs the rounding error of a cumulative sum of weights.
WEIGHT_EPSILON = 1e-9
#: The odds of the coverage are rounded to this many decimals, so that a rounding error cannot raise their ceiling.
ODDS_DECIMALS = 9
#: A class is undercovered if its coverage is this far below the target, and a binomial test rejects the target.
MAX_COVERAGE_SHORTFALL = 0.05
#: The significance level of those tests, over all classes together.
SIGNIFICANCE_LEVEL = 0.01
MORE_ROWS_HINT = "Provide more rows, or increase data.validation_size if you set it."


def calibrate_bundle(
    bundle: Bundle,
    task: Task,
    prediction: Prediction,
    dataset: Labelled,
    config: CalibrationConfig,
    in_sample_prediction: Prediction | None = None,
) -> tuple[Bundle, list[Finding]]:
    """Fit the temperature and the conformal thresholds that `config` requests.

    Args:
        bundle: The model to calibrate.
        task: Its task.
        prediction: The prediction for `dataset`, by a model that was not trained on it.
        dataset: The N calibration rows.
        config: The calibration settings.
        in_sample_prediction: If `prediction` comes from cross-validation, the prediction of the model in `bundle`.
            The sets or intervals must then reach the coverage under both predictions.

    Returns:
        The calibrated copy of `bundle`, and the warnings about too few rows.
    """
    labels = dataset.labels
    weights = get_weights_or_ones(dataset.weights, len(dataset))
    predictions = [prediction]
    if in_sample_prediction is not None:
        predictions.append(in_sample_prediction)

    if config.temperature:
        temperature_rows: Tensor | slice = slice(None)
        conformal_rows: Tensor | slice = slice(None)
        if config.coverage:
            # The coverage guarantee requires rows that the temperature was not fitted on.
            temperature_rows, conformal_rows = dataset.splitter.split_halves()
        temperature = fit_temperature(
            task, prediction[temperature_rows], labels[temperature_rows], weights[temperature_rows]
        )
        bundle = bundle.replace_metadata(temperature=temperature)
        predictions = [
            task.apply_temperature(unscaled[conformal_rows], temperature)
            for unscaled in predictions
        ]
        labels = labels[conformal_rows]
        weights = weights[conformal_rows]

    if not config.coverage:
        return bundle, []
    return _fit_conformal_thresholds(bundle, task, predictions, labels, weights, config)


def compute_conformal_quantile(
    scores: Tensor, level: float, weights: Tensor | None = None
) -> float:
    """Return the smallest of `scores` that a new score does not exceed with probability `level`.

    With equal weights, this is the ⌈level · (N + 1)⌉-th smallest score.

    Args:
        scores: The calibration scores [N]. NaN marks an unknown score, which is ignored.
        level: The required probability.
        weights: The rows' weights [N], or None for equal weights.

    Returns:
        The quantile, or infinity if there are too few scores.
    """
    return float(_compute_quantiles(scores, level, get_weights_or_ones(weights, len(scores))))


def _compute_quantiles(scores: Tensor, level: float, weights: Tensor) -> Tensor:
    """Return `compute_conformal_quantile` along the last axis of `scores` [..., n] and `weights` [..., n]."""
    is_unknown = scores.isnan()
    weights = weights.masked_fill(is_unknown, 0)
    sorted_scores, order = scores.masked_fill(is_unknown, math.inf).sort()

    # The new row has the expected weight of a row that is drawn in proportion to its weight.
    weight_sums = weights.sum(-1, keepdim=True)
    total_weights = weight_sums + weights.square().sum(-1, keepdim=True) / weight_sums
    reaches_level = weights.gather(-1, order).cumsum(-1) >= level * total_weights - WEIGHT_EPSILON
    candidates = sorted_scores.masked_fill(~reaches_level, math.inf)
    return functional.pad(candidates, (0, 1), value=math.inf).amin(-1)


def _compute_class_quantiles(
    scores: Tensor, entries: ClassEntries, level: float, weights: Tensor, class_count: int
) -> Tensor:
    """Return each class's conformal quantile [K] of the `scores` [P] of `entries`, under the rows' `weights` [N]."""
    quantiles = scores.new_full((class_count,), math.inf)
    entry_weights = weights[entries.row_indices]
    for class_indices, entry_indices in iterate_class_groups(entries.class_indices):
        quantiles[class_indices] = _compute_quantiles(
            scores[entry_indices], level, entry_weights[entry_indices]
        )
    return quantiles


def _fit_conformal_thresholds(
    bundle: Bundle,
    task: Task,
    predictions: list[Prediction],
    labels: Tensor,
    weights: Tensor,
    config: CalibrationConfig,
) -> tuple[Bundle, list[Finding]]:
    """Return `bundle` with thresholds that cover `labels` [N] under each of `predictions`, and the warnings."""
    coverage = config.coverage
    assert coverage
    scorer = create_conformal_scorer(task)
    row_scores = [scorer.compute_scores(prediction, labels) for prediction in predictions]
    threshold = max(compute_conformal_quantile(scores, coverage, weights) for scores in row_scores)

    classes = bundle.metadata.classes
    class_thresholds = [threshold] * len(classes)
    if config.by_class or scorer.is_always_per_class:
        entries = list_class_entries(task, labels)
        quantiles = []
        for prediction in predictions:
            scores = scorer.compute_class_scores(prediction, labels, entries)
            quantiles.append(
                _compute_class_quantiles(scores, entries, coverage, weights, len(classes))
            )
        class_thresholds = torch.stack(quantiles).amax(0).tolist()

    rare_names = []
    for label, class_threshold in zip(classes, class_thresholds, strict=True):
        if math.isinf(class_threshold):
            rare_names.append(repr(label))

    findings = []
    if math.isinf(threshold):
        row_count = int((~row_scores[0].isnan()).sum())
        message = (
            f"{row_count} calibration rows are too few for calibration.coverage={coverage}, "
            "so every set or interval is full."
        )
        findings.append(create_care_finding("full_sets", message, MORE_ROWS_HINT))
    elif rare_names:
        coverage_odds = round(coverage / (1 - coverage), ODDS_DECIMALS)
        required_count = math.ceil(coverage_odds)
        message = (
            f"Every prediction set contains {_format_classes(rare_names)}, as calibration.coverage={coverage} "
            f"requires {required_count} calibration rows of a class."
        )
        findings.append(create_care_finding("class_in_every_set", message, MORE_ROWS_HINT))

    bundle = bundle.replace_metadata(
        coverage=coverage,
        conformal_score=threshold,
        class_scores=class_thresholds if classes else None,
    )
    return bundle, findings


@dataclass(frozen=True)
class Coverage:
    """The weighted fraction of the rows whose prediction set or interval contains the label.

    Attributes:
        overall: The fraction over all rows, or None if the model has no sets or no label is known.
        by_class: The fraction for each class that has rows, by its name.
    """

    overall: float | None
    by_class: dict[str, ClassCoverage]


def measure_coverage(
    task: Task, output_columns: OutputColumns, labels: Tensor, weights: Tensor | None
) -> Coverage:
    """Measure how often a model's prediction sets or intervals contain the labels.

    Args:
        task: The model's task.
        output_columns: Its outputs for N rows.
        labels: Their labels, [N] or [N, L].
        weights: Their weights [N], or None for equal weights.
    """
    scorer = create_conformal_scorer(task)
    is_covered = scorer.compute_coverage(output_columns, labels)
    if is_covered is None:
        return Coverage(None, {})
    weights = get_weights_or_ones(weights, len(labels))

    by_class = {}
    entries = list_class_entries(task, labels)
    is_entry_covered = scorer.compute_class_coverage(output_columns, labels, entries)
    if is_entry_covered is not None:
        coverages = entries.average_by_class(is_entry_covered, weights, len(task.classes)).tolist()
        row_counts = entries.count_rows(len(task.classes)).tolist()
        for label, coverage, row_count in zip(task.classes, coverages, row_counts, strict=True):
            if row_count:
                by_class[str(label)] = ClassCoverage(coverage=coverage, row_count=row_count)

    is_known = ~is_covered.isnan()
    if not is_known.any():
        return Coverage(None, by_class)
    overall_coverage = float(compute_weighted_mean(is_covered[is_known], weights[is_known]))
    return Coverage(overall_coverage, by_class)


def check_coverage(
    by_class: dict[str, ClassCoverage], config: CalibrationConfig
) -> Iterator[Finding]:
    """Yield a warning if any coverage in `by_class` is significantly below `config.coverage`."""
    assert config.coverage
    descriptions = []
    for label in sorted(by_class, key=lambda label: by_class[label].coverage):
        coverage = by_class[label].coverage
        row_count = by_class[label].row_count
        if not coverage < config.coverage - MAX_COVERAGE_SHORTFALL:
            continue
        p_value = special.bdtr(round(coverage * row_count), row_count, config.coverage)
        if p_value < SIGNIFICANCE_LEVEL / len(by_class):
            descriptions.append(f"{label!r} ({coverage:.1%} of {row_count:,} test rows)")

    if descriptions:
        message = f"The {config.coverage:.0%} prediction sets cover too little of {_format_classes(descriptions)}."
        hint = MORE_ROWS_HINT if config.by_class else "Set calibration.by_class=true."
        yield create_care_finding("classes_undercovered", message, hint)


def _format_classes(names: list[str]) -> str:
    noun = "classes" if len(names) > 1 else "class"
    return f"the {noun} {console.format_list(names)}"
