"""Compute all result columns of one model, and their jackknife replicates."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from end2_lightning.data.splitting import SplitConstraints, Splitter
from end2_lightning.losses.prediction import Prediction, concatenate_predictions
from end2_lightning.metrics.inputs import DistilledPredictions, MaskedPredictions
from end2_lightning.metrics.predictive import score_weightings
from end2_lightning.metrics.ranking import RocCurve, compute_auroc, compute_risk_coverage_curve
from end2_lightning.metrics.schema import DetectionMetric, FidelityMetric, UncertaintyMetric
from end2_lightning.metrics.specs import get_metric_specs
from end2_lightning.tasks.base import Task

#: A model's predictions by split name: `test` and, if the data has them, `val`, `ood` and `val_ood`.
SplitPredictions = Mapping[str, Prediction]
#: By split name, a float mask [S, N] that selects S subsets of the split's rows.
SplitMasks = Mapping[str, Tensor]
#: Each metric's value, by result column.
Metrics = dict[str, float]
#: Each metric's values [S] on S subsets, by result column.
SubsetMetrics = dict[str, Tensor]

JACKKNIFE_FOLD_COUNT = 20
#: The maximum number of elements in a mask, which bounds the memory for scoring subsets together.
MAX_MASK_SIZE = 2_000_000
#: Knowledge uncertainty below this fraction of the mean total uncertainty is rounding noise.
KNOWLEDGE_NOISE_FRACTION = 1e-6
#: The coverages at which a retention curve is sampled.
RETAINED_FRACTIONS = [step / 20 for step in range(1, 21)]


@dataclass(frozen=True)
class ModelScorer:
    """Computes a model's result columns from its `SplitPredictions`.

    Attributes:
        task: The task, which selects the metrics.
        labels: The labels of the splits `test` and `val`. It is empty for unlabeled data.
        bin_count: The number of calibration bins.
        teacher_predictions: The teacher's predictions, which the fidelity metrics require.
        ood_baseline_scores: Further OOD scores [N] of the model, by score name and then by split name.
        constraints: The groups and timestamps of the test rows, which the jackknife folds respect.
        weights: The rows' weights [N], for the splits that have any.
        ood_set_masks: If the split `ood` combines OOD sets, the mask of each. Each adds the columns `<metric>/<set>`.
        is_distilled: Whether the model learned its uncertainties from the teacher.
    """

    task: Task
    labels: Mapping[str, Tensor]
    bin_count: int
    teacher_predictions: SplitPredictions | None = None
    ood_baseline_scores: Mapping[str, Mapping[str, Tensor]] = field(default_factory=dict)
    constraints: SplitConstraints | None = None
    weights: Mapping[str, Tensor] = field(default_factory=dict)
    ood_set_masks: Mapping[str, Tensor] = field(default_factory=dict)
    is_distilled: bool = False

    def compute_metrics(self, predictions: SplitPredictions) -> Metrics:
        """Return the test metrics of `predictions`, and their validation metrics with the prefix `val_`."""
        masks = {
            split_name: _create_full_mask(prediction)
            for split_name, prediction in predictions.items()
        }
        metrics = self._score_test_rows(predictions, masks)
        if "val" in predictions:
            validation_metrics = self._score_split(predictions, masks, "val", "val_ood")
            for name, values in validation_metrics.items():
                metrics[f"val_{name}"] = values
        return _split_subsets(metrics)[0]

    def compute_retention_curves(
        self, predictions: SplitPredictions
    ) -> list[dict[str, str | float]]:
        """Compute the primary metric on the least uncertain test rows of `predictions`.

        Returns:
            The rows of retention.csv: the uncertainty type `by`, the retained fraction `kept`, and the metric's
            `value`. There are none without labels.
        """
        if not self.labels:
            return []
        prediction = predictions["test"]
        errors = self.task.compute_sample_errors(prediction, self.labels["test"])
        uncertainties = prediction.get_uncertainties()

        points: list[dict[str, str | float]] = []
        for uncertainty_type in ("knowledge", "total"):
            if uncertainty_type not in uncertainties:
                continue
            confidence = -uncertainties[uncertainty_type]
            coverage, risk = compute_risk_coverage_curve(
                confidence, errors, self.weights.get("test")
            )
            metric_curve = self.task.compute_primary_metric(risk)
            values = np.interp(RETAINED_FRACTIONS, coverage, metric_curve)
            for fraction, value in zip(RETAINED_FRACTIONS, values, strict=True):
                points.append({"by": uncertainty_type, "kept": fraction, "value": value})
        return points

    def compute_jackknife_metrics(self, predictions: SplitPredictions) -> list[Metrics]:
        """Return the test metrics of `predictions` without each fold in turn. All models get the same folds.

        The list is empty if the rows cannot be divided into two folds.
        """
        splitters = {"test": Splitter(len(predictions["test"].total), self.constraints)}
        if "ood" in predictions:
            splitters["ood"] = Splitter(len(predictions["ood"].total), None)
        block_counts = [len(splitter.block_ids.unique()) for splitter in splitters.values()]
        fold_count = min(JACKKNIFE_FOLD_COUNT, *block_counts)
        if fold_count < 2:
            return []

        fold_ids = {
            name: splitter.assign_jackknife_folds(fold_count)
            for name, splitter in splitters.items()
        }
        row_count = sum(len(split_fold_ids) for split_fold_ids in fold_ids.values())
        folds_per_chunk = max(1, MAX_MASK_SIZE // row_count)

        metrics = []
        for excluded_folds in torch.arange(fold_count).split(folds_per_chunk):
            masks = {}
            for split_name, split_fold_ids in fold_ids.items():
                masks[split_name] = (split_fold_ids != excluded_folds[:, None]).double()
            metrics += _split_subsets(self._score_test_rows(predictions, masks))
        return metrics

    def _score_test_rows(self, predictions: SplitPredictions, masks: SplitMasks) -> SubsetMetrics:
        """Return the metrics of the test split, of the baseline OOD scores and of each OOD set."""
        metrics = self._score_split(predictions, masks, "test", "ood")
        if "ood" not in predictions:
            return metrics
        all_sets_mask = torch.cat([masks["test"], masks["ood"]], 1)
        metrics |= self._score_ood_baselines(all_sets_mask)
        for set_name, is_in_set in self.ood_set_masks.items():
            pooled_mask = torch.cat([masks["test"], masks["ood"] * is_in_set], 1)
            set_metrics = self._score_ood_detection(predictions, "test", "ood", pooled_mask)
            set_metrics |= self._score_ood_baselines(pooled_mask)
            metrics |= _add_suffix(set_metrics, f"/{set_name}")
        return metrics

    def _score_split(
        self, predictions: SplitPredictions, masks: SplitMasks, split_name: str, ood_split_name: str
    ) -> SubsetMetrics:
        """Return the metrics of the split `split_name`, and of `ood_split_name` if `predictions` has it."""
        prediction = predictions[split_name]
        mask = masks[split_name]
        teacher = self.teacher_predictions

        metrics = _summarize_uncertainties(prediction, mask)
        if self.labels:
            weights = mask * self.weights.get(split_name, 1.0)
            metrics |= score_weightings(
                self.task, self.bin_count, prediction, self.labels[split_name], weights
            )
        if teacher:
            in_domain_fidelity = _score_fidelity(self.task, prediction, teacher[split_name], mask)
            metrics |= in_domain_fidelity
            metrics |= _add_suffix(in_domain_fidelity, "_in")
        if ood_split_name not in predictions:
            return metrics

        ood_prediction = predictions[ood_split_name]
        ood_mask = masks[ood_split_name]
        pooled_mask = torch.cat([mask, ood_mask], 1)
        metrics |= self._score_ood_detection(predictions, split_name, ood_split_name, pooled_mask)
        if teacher:
            # With OOD rows, the fidelity columns without a suffix cover both splits.
            pooled_student = concatenate_predictions([prediction, ood_prediction])
            pooled_teacher = concatenate_predictions([teacher[split_name], teacher[ood_split_name]])
            metrics |= _score_fidelity(self.task, pooled_student, pooled_teacher, pooled_mask)
            ood_fidelity = _score_fidelity(
                self.task, ood_prediction, teacher[ood_split_name], ood_mask
            )
            metrics |= _add_suffix(ood_fidelity, "_out")
        return metrics

    def _score_ood_detection(
        self,
        predictions: SplitPredictions,
        split_name: str,
        ood_split_name: str,
        pooled_mask: Tensor,
    ) -> SubsetMetrics:
        """Return the metrics of detecting the split `ood_split_name` against the split `split_name`."""
        metrics = _score_detection(
            predictions[split_name], predictions[ood_split_name], pooled_mask
        )
        teacher = self.teacher_predictions
        if not self.is_distilled or not teacher:
            return metrics
        if _has_knowledge_uncertainty(teacher[split_name], teacher[ood_split_name]):
            return metrics
        # If the teacher has no knowledge uncertainty, that of its student is noise.
        return {name: values for name, values in metrics.items() if not name.endswith("_knowledge")}

    def _score_ood_baselines(self, pooled_mask: Tensor) -> SubsetMetrics:
        metrics = {}
        for score_name, split_scores in self.ood_baseline_scores.items():
            scores, is_ood = _concatenate_scores(split_scores["test"], split_scores["ood"])
            metrics[f"ood_auroc_{score_name}"] = compute_auroc(scores, is_ood, pooled_mask)
        return metrics


def compute_detection_metrics(in_domain: Prediction, ood: Prediction) -> Metrics:
    """Return how well total and knowledge uncertainty separate the rows of `ood` from those of `in_domain`."""
    metrics = _score_detection(in_domain, ood, _create_full_mask(in_domain, ood))
    return _split_subsets(metrics)[0]


def compute_fidelity_metrics(task: Task, student: Prediction, teacher: Prediction) -> Metrics:
    """Return the fidelity metrics of `task`, which compare the predictions `student` and `teacher` row by row."""
    metrics = _score_fidelity(task, student, teacher, _create_full_mask(student))
    return _split_subsets(metrics)[0]


def compute_ood_detector_metrics(
    test_columns: Mapping[str, Tensor], ood_columns: Mapping[str, Tensor] | None
) -> Metrics:
    """Measure the OOD detector of a saved model.

    Args:
        test_columns: The model's output columns for in-distribution rows.
        ood_columns: Its output columns for OOD rows, if there are any.

    Returns:
        `false_alarms`, the mean of `is_ood` in `test_columns`. With OOD rows, also `ood_caught`, its mean in
        `ood_columns`, and `ood_auroc_novelty` if the model outputs a novelty.
    """
    metrics = {"false_alarms": float(test_columns["is_ood"].double().mean())}
    if ood_columns is None:
        return metrics
    metrics["ood_caught"] = float(ood_columns["is_ood"].double().mean())
    if "novelty" in test_columns:
        novelties, is_ood = _concatenate_scores(test_columns["novelty"], ood_columns["novelty"])
        metrics["ood_auroc_novelty"] = float(compute_auroc(novelties, is_ood))
    return metrics


def _summarize_uncertainties(prediction: Prediction, mask: Tensor) -> SubsetMetrics:
    """Return the statistics of the data and knowledge uncertainty of `prediction`, if it has both."""
    if prediction.data is None or prediction.knowledge is None:
        return {}
    rows = MaskedPredictions(prediction=prediction, weights=mask)
    return {spec.name: spec.compute(rows) for spec in get_metric_specs(UncertaintyMetric)}


def _score_detection(in_domain: Prediction, ood: Prediction, pooled_mask: Tensor) -> SubsetMetrics:
    """Return the OOD detection metrics. `pooled_mask` covers the rows of `in_domain`, and then those of `ood`."""
    uncertainty_types = ["total"]
    if _has_knowledge_uncertainty(in_domain, ood):
        uncertainty_types.append("knowledge")

    metrics = {}
    for uncertainty_type in uncertainty_types:
        in_domain_scores = in_domain.get_uncertainties()[uncertainty_type]
        ood_scores = ood.get_uncertainties()[uncertainty_type]
        scores, is_ood = _concatenate_scores(in_domain_scores, ood_scores)
        curve = RocCurve(scores, is_ood, pooled_mask)
        for spec in get_metric_specs(DetectionMetric):
            if spec.uncertainty_type == uncertainty_type:
                metrics[spec.name] = spec.compute(curve)
    return metrics


def _score_fidelity(
    task: Task, student: Prediction, teacher: Prediction, mask: Tensor
) -> SubsetMetrics:
    rows = DistilledPredictions(
        task=task, prediction=student, teacher_prediction=teacher, weights=mask
    )
    metrics = {}
    for spec in get_metric_specs(FidelityMetric, task.name):
        values = spec.compute(rows)
        if values is not None:
            metrics[spec.name] = values
    return metrics


def _has_knowledge_uncertainty(*predictions: Prediction) -> bool:
    """Return whether any of the `predictions` has knowledge uncertainty above rounding noise."""
    for prediction in predictions:
        if prediction.knowledge is None:
            continue
        noise_level = KNOWLEDGE_NOISE_FRACTION * prediction.total.mean()
        if (prediction.knowledge > noise_level).any():
            return True
    return False


def _concatenate_scores(in_domain_scores: Tensor, ood_scores: Tensor) -> tuple[Tensor, Tensor]:
    """Return `in_domain_scores` followed by `ood_scores`, [N], and the mask [N] of the OOD rows."""
    scores = torch.cat([in_domain_scores, ood_scores])
    is_ood = torch.arange(len(scores)) >= len(in_domain_scores)
    return scores, is_ood


def _create_full_mask(*predictions: Prediction) -> Tensor:
    """Return the mask [1, N] of one subset that contains every row of `predictions`."""
    row_count = sum(len(prediction.total) for prediction in predictions)
    return torch.ones(1, row_count, dtype=torch.float64)


def _add_suffix(metrics: SubsetMetrics, suffix: str) -> SubsetMetrics:
    return {name + suffix: values for name, values in metrics.items()}


def _split_subsets(metrics: SubsetMetrics) -> list[Metrics]:
    """Convert `metrics`, each [S], to one dictionary of floats per subset. Empty `metrics` count as one subset."""
    if not metrics:
        return [{}]
    columns = [values.tolist() for values in metrics.values()]
    subsets = []
    for subset_values in zip(*columns, strict=True):
        subsets.append(dict(zip(metrics, subset_values, strict=True)))
    return subsets
