"""Every metric: its name, direction, display format and code.

To add a metric, write its function and add a record to `METRIC_SPECS`. It then appears in results.csv and in the
report, and gates and objectives accept it. For example:

    def compute_mae(rows: LabeledPredictions) -> Tensor:
        errors = rows.prediction.mean[:, 0] - rows.labels
        return rows.average_rows(errors.abs())

    PredictiveMetric(
        name="mae",
        compute=compute_mae,
        higher_is_better=False,
        tasks=("regression",),
        format=MetricFormat("MAE", "The mean absolute error.", has_units=True),
    )

Each function returns one value [S] for each subset of the rows; see `inputs.py`. In the formulas, `mean` is the
weighted mean over a subset, y is the label, p the predicted probabilities, ŷ the predicted class, and μ the predicted
mean. The command line reads these records before it loads torch, so a function imports torch-dependent modules in its
body.
"""

from functools import partial
from typing import TYPE_CHECKING

from end2_lightning.metrics.schema import (
    DetectionMetric,
    FidelityMetric,
    MetricFormat,
    MetricGroup,
    MetricSpec,
    PredictiveMetric,
    UncertaintyMetric,
    build_percentage_format,
)

if TYPE_CHECKING:
    from torch import Tensor

    from end2_lightning.metrics.inputs import (
        DistilledPredictions,
        LabeledPredictions,
        MaskedPredictions,
    )


def compute_mean_error(rows: LabeledPredictions) -> Tensor:
    """Return error = mean(1[argmax p ≠ y]), or in regression MSE = mean((μ − y)²).

    A multilabel row is an error if any of its labels is wrong.
    """
    errors = rows.task.compute_sample_errors(rows.prediction, rows.labels)
    return rows.average_rows(errors)


def compute_rmse(rows: LabeledPredictions) -> Tensor:
    """Return RMSE = √mean((μ − y)²). With multiple targets, each is divided by its standard deviation."""
    return compute_mean_error(rows).sqrt()


def compute_nll(rows: LabeledPredictions) -> Tensor:
    """Return the negative log likelihood, NLL = mean(−log p(y | x))."""
    nlls = rows.task.compute_nll(rows.prediction, rows.labels)
    return rows.average_rows(nlls)


def compute_brier_score(rows: LabeledPredictions) -> Tensor:
    """Return the Brier score, mean((1 / K) · Σ_k (p_k − 1[y = k])²)."""
    probabilities = rows.prediction.mean
    label_probabilities = probabilities.gather(-1, rows.labels.unsqueeze(-1)).squeeze(-1)
    # The norm needs no temporary [N, K].
    other_squares = probabilities.norm(dim=-1).square() - label_probabilities.square()
    squared_errors = other_squares.clamp(min=0) + (1 - label_probabilities).square()
    return rows.average_rows(squared_errors / rows.class_count)


def compute_ece(rows: LabeledPredictions, adaptive: bool) -> Tensor:
    """Return the expected calibration error (Naeini et al., 2015).

    ECE = Σ_b (n_b / N) · |accuracy_b − confidence_b|

    The bins b have equal widths, or equal row counts if `adaptive`. The ECE of torchmetrics is not used, as it computes
    in float32 and puts a confidence of 1 in a separate bin.
    """
    from end2_lightning.metrics.ranking import sum_calibration_bins

    confidence, is_correct = rows.top_label
    bin_sums = sum_calibration_bins(confidence, is_correct, rows.bin_count, adaptive, rows.weights)
    weight_sums, confidence_sums, correct_sums = bin_sums
    return (confidence_sums - correct_sums).abs().sum(-1) / weight_sums.sum(-1)


def compute_prr(rows: LabeledPredictions) -> Tensor:
    """Return the prediction rejection ratio (Malinin et al., 2020), which is NaN without errors.

    PRR = 2 · AUROC − 1, for the AUROC of the confidence as a detector of correct predictions.
    """
    from end2_lightning.metrics.ranking import compute_auroc

    confidence, is_correct = rows.top_label
    return 2 * compute_auroc(confidence, is_correct, rows.weights) - 1


def compute_aurc(rows: LabeledPredictions) -> Tensor:
    """Return the area under the risk-coverage curve (Geifman et al., 2019).

    AURC = Σ_n (coverage_n − coverage_{n−1}) · error_n, over the subsets of the n most confident rows.
    """
    from end2_lightning.metrics.ranking import compute_risk_coverage_curve

    confidence, is_correct = rows.top_label
    coverage, error_rates = compute_risk_coverage_curve(confidence, ~is_correct, rows.weights)
    coverage_steps = coverage.diff(prepend=coverage.new_zeros(len(coverage), 1))
    return (coverage_steps * error_rates).sum(-1)


def compute_roc_auc(rows: LabeledPredictions) -> Tensor:
    """Return the macro average over the classes k of AUROC_k = P(p_k of a row of k > p_k of another row)."""
    aurocs, _ = rows.one_vs_rest_areas
    return rows.average_classes(aurocs)


def compute_average_precision(rows: LabeledPredictions) -> Tensor:
    """Return the macro average of the one-vs-rest AP = Σ_t (recall_t − recall_{t−1}) · precision_t."""
    _, average_precisions = rows.one_vs_rest_areas
    return rows.average_classes(average_precisions)


def compute_f_score(rows: LabeledPredictions, recall_weight: float) -> Tensor:
    """Return the macro average of F = TP / ((1 − α) · (TP + FP) + α · (TP + FN)), where α is `recall_weight`.

    It is the precision for α = 0, the recall for α = 1, and the F1 score for α = 0.5.
    """
    denominators = rows.predicted_class_weights.lerp(rows.class_weights, recall_weight)
    scores = (rows.true_positive_weights / denominators).nan_to_num(0)
    return rows.average_classes(scores[:, rows.scored_classes])


def compute_cost(rows: LabeledPredictions) -> Tensor:
    """Return the misclassification cost, mean(cost[y] · 1[ŷ ≠ y]). Without `decision.miss_cost`, each cost is 1."""
    class_costs = rows.task.miss_costs
    if not class_costs:
        class_costs = [1] * rows.class_count
    row_costs = rows.prediction.mean.new_tensor(class_costs)[rows.labels]
    is_error = rows.predicted_classes != rows.labels
    return rows.average_rows(is_error * row_costs)


def compute_crps(rows: LabeledPredictions) -> Tensor:
    """Return the continuous ranked probability score, CRPS = mean(∫ (F(t) − 1[t ≥ y])² dt), for the predicted CDF F."""
    from end2_lightning.losses import gaussian

    return rows.average_rows(gaussian.compute_crps(rows.prediction, rows.labels))


def compute_coverage(rows: LabeledPredictions, level: float) -> Tensor:
    """Return coverage = mean(1[lower ≤ y ≤ upper]), for the central prediction interval of probability `level`."""
    from end2_lightning.losses import gaussian

    is_covered = gaussian.compute_min_coverage(rows.prediction, rows.labels) <= level
    return rows.average_rows(is_covered)


def compute_agreement(rows: DistilledPredictions) -> Tensor:
    """Return agreement = mean(1[argmax p_student = argmax p_teacher])."""
    return rows.average_rows(rows.row_fidelity["agreement"])


def compute_mean_kl(rows: DistilledPredictions) -> Tensor:
    """Return mean(KL(p_teacher ‖ p_student))."""
    return rows.average_rows(rows.row_fidelity["mean_kl"])


def compute_uncertainty_mae(rows: DistilledPredictions, uncertainty_type: str) -> Tensor | None:
    """Return MAE = mean(|u_student − u_teacher|) for the `uncertainty_type` u, or None if the student lacks it."""
    student_uncertainty = rows.prediction.get_uncertainties().get(uncertainty_type)
    if student_uncertainty is None:
        return None
    teacher_uncertainty = rows.teacher_prediction.get_uncertainties()[uncertainty_type]
    return rows.average_rows((student_uncertainty - teacher_uncertainty).abs())


def compute_uncertainty_spearman(
    rows: DistilledPredictions, uncertainty_type: str
) -> Tensor | None:
    """Return ρ = corr(rank u_student, rank u_teacher) for the `uncertainty_type` u, or None if the student lacks it."""
    student_uncertainty = rows.prediction.get_uncertainties().get(uncertainty_type)
    if student_uncertainty is None:
        return None
    teacher_uncertainty = rows.teacher_prediction.get_uncertainties()[uncertainty_type]
    return rows.correlate_ranks(student_uncertainty, teacher_uncertainty)


def compute_mean_uncertainty(rows: MaskedPredictions, uncertainty_type: str) -> Tensor:
    """Return mean(u) for the `uncertainty_type` u."""
    return rows.average_rows(rows.prediction.get_uncertainties()[uncertainty_type])


def compute_entanglement(rows: MaskedPredictions) -> Tensor:
    """Return ρ = corr(rank u_data, rank u_knowledge) (Mucsányi et al., 2024)."""
    uncertainties = rows.prediction.get_uncertainties()
    return rows.correlate_ranks(uncertainties["data"], uncertainties["knowledge"])


_CLASS_AVERAGE_NOTE = "It is for the positive one of two classes, or the mean over more."
_AUROC_TEMPLATE = (
    "The probability that an OOD row has more {} than a test row. 1 is perfect, and 0.5 is chance."
)
_SPEARMAN_TEMPLATE = (
    "The rank correlation of the model's knowledge uncertainty with the ensemble's, "
    "on {} rows. 1 is perfect."
)
_UNCERTAINTY_DESCRIPTIONS = {
    "total": "total uncertainty (the entropy, or the variance, of the prediction)",
    "data": "data uncertainty (the noise that more training rows would not remove)",
    "knowledge": "knowledge uncertainty (the members' disagreement)",
}


def _define_detection_metrics(uncertainty_type: str) -> list[DetectionMetric]:
    """Return the OOD detection metrics that rank the rows by the uncertainty `uncertainty_type`."""
    score = f"{uncertainty_type} uncertainty"
    return [
        DetectionMetric(
            name=f"ood_auroc_{uncertainty_type}",
            compute=lambda curve: curve.compute_auroc(),
            uncertainty_type=uncertainty_type,
            higher_is_better=True,
            is_headline=True,
            format=MetricFormat(
                f"AUROC, {uncertainty_type}", _AUROC_TEMPLATE.format(score), limits=(0, 1)
            ),
        ),
        DetectionMetric(
            name=f"ood_aupr_{uncertainty_type}",
            compute=lambda curve: curve.compute_average_precision(),
            uncertainty_type=uncertainty_type,
            higher_is_better=True,
            format=MetricFormat(
                f"AUPR, {uncertainty_type}",
                f"The average precision with which {score} finds the OOD rows. 1 is perfect.",
                limits=(0, 1),
            ),
        ),
        DetectionMetric(
            name=f"ood_fpr95_{uncertainty_type}",
            compute=lambda curve: curve.compute_fpr_at_95_tpr(),
            uncertainty_type=uncertainty_type,
            higher_is_better=False,
            format=MetricFormat(
                f"FPR95, {uncertainty_type}",
                f"The fraction of test rows flagged when {score} catches 95% of the OOD rows. 0 is perfect.",
                limits=(0, 1),
            ),
        ),
    ]


def _define_baseline_auroc(score_name: str, description: str) -> MetricSpec:
    """Return the AUROC of the score `score_name`, which `experiment/ood_baselines.py` computes."""
    return MetricSpec(
        name=f"ood_auroc_{score_name}",
        group=MetricGroup.OOD_BASELINE,
        higher_is_better=True,
        format=MetricFormat(
            f"AUROC, {score_name}", _AUROC_TEMPLATE.format(description), limits=(0, 1)
        ),
    )


def _define_uncertainty_mae(uncertainty_type: str, is_headline: bool = False) -> FidelityMetric:
    description = f"The mean absolute difference from the ensemble's {_UNCERTAINTY_DESCRIPTIONS[uncertainty_type]}."
    return FidelityMetric(
        name=f"{uncertainty_type}_mae",
        compute=partial(compute_uncertainty_mae, uncertainty_type=uncertainty_type),
        higher_is_better=False,
        is_headline=is_headline,
        format=MetricFormat(
            f"{uncertainty_type.title()} MAE", description, digits=4, has_units=True
        ),
    )


def _define_mean_uncertainty(uncertainty_type: str) -> UncertaintyMetric:
    description = f"The test rows' mean {_UNCERTAINTY_DESCRIPTIONS[uncertainty_type]}."
    return UncertaintyMetric(
        name=f"{uncertainty_type}_uncertainty",
        compute=partial(compute_mean_uncertainty, uncertainty_type=uncertainty_type),
        higher_is_better=False,
        format=MetricFormat(f"Mean {uncertainty_type}", description, digits=4),
    )


#: In the order in which reports show them.
METRIC_SPECS: list[MetricSpec] = [
    PredictiveMetric(
        name="error",
        compute=compute_mean_error,
        higher_is_better=False,
        tasks=("classification", "multilabel"),
        is_headline=True,
        format=build_percentage_format(
            "Error", "The fraction of rows whose top class is wrong or, of several labels, any."
        ),
    ),
    PredictiveMetric(
        name="rmse",
        compute=compute_rmse,
        higher_is_better=False,
        tasks=("regression",),
        is_headline=True,
        format=MetricFormat(
            "RMSE", "The root mean squared error, in the target's units.", has_units=True
        ),
    ),
    PredictiveMetric(
        name="scaled_rmse",
        compute=compute_rmse,
        higher_is_better=False,
        tasks=("multi_regression",),
        is_headline=True,
        format=MetricFormat(
            "Scaled RMSE",
            "The RMSE over all targets, each in its standard deviations. The mean has 1.",
        ),
    ),
    PredictiveMetric(
        name="nll",
        compute=compute_nll,
        higher_is_better=False,
        is_headline=True,
        format=MetricFormat(
            "NLL",
            "The negative log likelihood of the labels, in nats. It penalizes confident errors; lower is better.",
        ),
    ),
    PredictiveMetric(
        name="brier",
        compute=compute_brier_score,
        higher_is_better=False,
        tasks=("classification",),
        macro_averaged_tasks=("multilabel",),
        format=MetricFormat(
            "Brier", "The mean squared error of the class probabilities.", digits=4, limits=(0, 1)
        ),
    ),
    PredictiveMetric(
        name="ece",
        compute=partial(compute_ece, adaptive=False),
        higher_is_better=False,
        tasks=("classification",),
        macro_averaged_tasks=("multilabel",),
        is_headline=True,
        format=build_percentage_format(
            "ECE",
            "The mean difference between confidence and accuracy, in bins of equal width. 0 is perfect.",
        ),
    ),
    PredictiveMetric(
        name="ece_adaptive",
        compute=partial(compute_ece, adaptive=True),
        higher_is_better=False,
        tasks=("classification",),
        format=build_percentage_format("Adaptive ECE", "ECE in bins that hold equally many rows."),
    ),
    PredictiveMetric(
        name="prr",
        compute=compute_prr,
        higher_is_better=True,
        tasks=("classification",),
        format=MetricFormat(
            "PRR",
            "The prediction rejection ratio: 1 if the errors are the least confident rows, 0 by chance.",
            limits=(-1, 1),
        ),
    ),
    PredictiveMetric(
        name="aurc",
        compute=compute_aurc,
        higher_is_better=False,
        tasks=("classification",),
        format=build_percentage_format(
            "AURC", "The error of the n most confident rows, averaged over n. Lower is better."
        ),
    ),
    PredictiveMetric(
        name="roc_auc",
        compute=compute_roc_auc,
        group=MetricGroup.PER_CLASS,
        higher_is_better=True,
        tasks=("classification",),
        macro_averaged_tasks=("multilabel",),
        format=MetricFormat(
            "ROC-AUC",
            f"The probability that a class's row is ranked above another. {_CLASS_AVERAGE_NOTE}",
            limits=(0, 1),
        ),
    ),
    PredictiveMetric(
        name="average_precision",
        compute=compute_average_precision,
        group=MetricGroup.PER_CLASS,
        higher_is_better=True,
        tasks=("classification",),
        macro_averaged_tasks=("multilabel",),
        format=MetricFormat(
            "Average precision",
            f"The area under the precision–recall curve. {_CLASS_AVERAGE_NOTE}",
            limits=(0, 1),
        ),
    ),
    PredictiveMetric(
        name="precision",
        compute=partial(compute_f_score, recall_weight=0),
        group=MetricGroup.PER_CLASS,
        higher_is_better=True,
        tasks=("classification",),
        macro_averaged_tasks=("multilabel",),
        format=build_percentage_format(
            "Precision",
            f"The fraction of a class's predictions that are right. {_CLASS_AVERAGE_NOTE}",
            digits=1,
        ),
    ),
    PredictiveMetric(
        name="recall",
        compute=partial(compute_f_score, recall_weight=1),
        group=MetricGroup.PER_CLASS,
        higher_is_better=True,
        tasks=("classification",),
        macro_averaged_tasks=("multilabel",),
        format=build_percentage_format(
            "Recall",
            f"The fraction of a class's rows that are found. {_CLASS_AVERAGE_NOTE}",
            digits=1,
        ),
    ),
    PredictiveMetric(
        name="f1",
        compute=partial(compute_f_score, recall_weight=0.5),
        group=MetricGroup.PER_CLASS,
        higher_is_better=True,
        tasks=("classification",),
        macro_averaged_tasks=("multilabel",),
        format=build_percentage_format(
            "F1", f"The harmonic mean of precision and recall. {_CLASS_AVERAGE_NOTE}", digits=1
        ),
    ),
    PredictiveMetric(
        name="cost",
        compute=compute_cost,
        group=MetricGroup.PER_CLASS,
        higher_is_better=False,
        tasks=("classification",),
        format=MetricFormat(
            "Cost",
            "The mean cost of a row. A missed class costs its decision.miss_cost, or else 1.",
        ),
    ),
    PredictiveMetric(
        name="crps",
        compute=compute_crps,
        higher_is_better=False,
        tasks=("regression",),
        format=MetricFormat(
            "CRPS",
            "The absolute error of the whole distribution, in the target's units.",
            has_units=True,
        ),
    ),
    PredictiveMetric(
        name="coverage_95",
        compute=partial(compute_coverage, level=0.95),
        higher_is_better=True,
        tasks=("regression",),
        macro_averaged_tasks=("multi_regression",),
        is_headline=True,
        format=build_percentage_format(
            "Coverage", "The fraction of targets inside the central 95% interval.", digits=1
        ),
    ),
    *_define_detection_metrics("total"),
    *_define_detection_metrics("knowledge"),
    _define_baseline_auroc("energy", "energy (minus the log-sum-exp of the logits)"),
    _define_baseline_auroc(
        "distance", "distance (from the nearest training row, in the network's last features)"
    ),
    _define_baseline_auroc(
        "density",
        "negative log density (under a Gaussian for each class, in the network's last features)",
    ),
    MetricSpec(
        name="false_alarms",
        group=MetricGroup.DEPLOYMENT,
        higher_is_better=False,
        format=build_percentage_format(
            "Flagged",
            "The fraction of in-distribution rows with is_ood: the false alarms.",
            digits=1,
        ),
    ),
    MetricSpec(
        name="ood_caught",
        group=MetricGroup.DEPLOYMENT,
        higher_is_better=True,
        format=build_percentage_format(
            "OOD caught", "The fraction of OOD rows with is_ood.", digits=1
        ),
    ),
    MetricSpec(
        name="ood_auroc_novelty",
        group=MetricGroup.DEPLOYMENT,
        higher_is_better=True,
        format=MetricFormat("AUROC, novelty", _AUROC_TEMPLATE.format("novelty"), limits=(0, 1)),
    ),
    MetricSpec(
        name="accepted_share",
        group=MetricGroup.DEPLOYMENT,
        higher_is_better=True,
        format=build_percentage_format("Accepted", "The fraction of rows with accept.", digits=1),
    ),
    MetricSpec(
        name="accepted_error",
        group=MetricGroup.DEPLOYMENT,
        higher_is_better=False,
        format=build_percentage_format(
            "Accepted error", "The fraction of wrong predictions among the rows with accept."
        ),
    ),
    FidelityMetric(
        name="agreement",
        compute=compute_agreement,
        higher_is_better=True,
        tasks=("classification", "multilabel"),
        format=build_percentage_format(
            "Agreement", "The fraction of rows on which the model has the ensemble's top class."
        ),
    ),
    FidelityMetric(
        name="mean_kl",
        compute=compute_mean_kl,
        higher_is_better=False,
        format=MetricFormat(
            "KL of means",
            "The KL divergence from the ensemble's prediction. 0 is perfect.",
            digits=4,
        ),
    ),
    _define_uncertainty_mae("total"),
    _define_uncertainty_mae("data"),
    _define_uncertainty_mae("knowledge", is_headline=True),
    _define_mean_uncertainty("data"),
    _define_mean_uncertainty("knowledge"),
    UncertaintyMetric(
        name="entanglement",
        compute=compute_entanglement,
        higher_is_better=False,
        format=MetricFormat(
            "ρ, data and knowledge",
            "The rank correlation of the model's data and knowledge uncertainty. At 1 they rank the rows identically.",
            limits=(-1, 1),
        ),
    ),
    FidelityMetric(
        name="total_spearman",
        compute=partial(compute_uncertainty_spearman, uncertainty_type="total"),
        higher_is_better=True,
        format=None,
    ),
    FidelityMetric(
        name="data_spearman",
        compute=partial(compute_uncertainty_spearman, uncertainty_type="data"),
        higher_is_better=True,
        format=None,
    ),
    FidelityMetric(
        name="knowledge_spearman",
        compute=partial(compute_uncertainty_spearman, uncertainty_type="knowledge"),
        higher_is_better=True,
        is_headline=True,
        format=MetricFormat(
            "Knowledge ρ", _SPEARMAN_TEMPLATE.format("test and OOD"), limits=(-1, 1)
        ),
        in_domain_format=MetricFormat(
            "ρ, in domain", _SPEARMAN_TEMPLATE.format("test"), limits=(-1, 1)
        ),
        ood_format=MetricFormat("ρ, OOD", _SPEARMAN_TEMPLATE.format("OOD"), limits=(-1, 1)),
    ),
]

#: The metrics that a multi-output task also reports for each label or target, as `<metric>/<output>`.
PER_OUTPUT_METRIC_NAMES = {
    "multilabel": ("precision", "recall", "f1", "average_precision"),
    "multi_regression": ("rmse", "nll", "crps", "coverage_95"),
}
