"""The verdict's table: one row for each model, with the metrics that the user's goal depends on."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import torch

from end2_lightning.deployment.baseline_prediction import describe_baseline
from end2_lightning.deployment.decision_checks import measure_all_rows
from end2_lightning.deployment.evaluation_result import (
    BASELINE,
    CHARACTER_SVM,
    CONTROL,
    ONE_MEMBER,
    SINGLE_MODEL,
    TEACHER,
    EvaluationResult,
    ScoredPredictions,
)
from end2_lightning.deployment.goal import (
    compute_goal_losses,
    compute_misranking_losses,
    compute_ranking_losses,
    estimate_accepted_error,
    estimate_auroc,
    estimate_goal_difference,
    find_rare_classes,
    get_goal_metric,
)
from end2_lightning.deployment.stability_checks import estimate_reference_score
from end2_lightning.metrics.confidence_intervals import Estimate, RowLosses
from end2_lightning.metrics.schema import MISSING_TEXT
from end2_lightning.metrics.specs import METRIC_FORMATS
from end2_lightning.utils import console

#: The name of the row with a saved model's results in its own run.
REFERENCE_ROW = "model, on the run's test rows"

type Models = Mapping[str, ScoredPredictions]


@dataclass(frozen=True)
class ModelTable:
    """A table of formatted metrics.

    Attributes:
        caption: Describes the rows that the models were tested on.
        header: The column headings.
        rows: The name and the metrics of each model.
        legend: Defines the models and the columns. Only a report shows it.
    """

    caption: str
    header: list[str]
    rows: list[list[str]]
    legend: str


@dataclass(frozen=True)
class _Column:
    """A column's `heading`, its `cells` by model name, and its sentence in the `legend`."""

    heading: str
    cells: Mapping[str, str]
    legend: str = ""


def build_model_table(evaluation: EvaluationResult) -> ModelTable | None:
    """Compare the model of `evaluation` with its comparison models. Without labels there is no table."""
    if not evaluation.has_labels:
        return None
    models = _select_models(evaluation)
    score_column = _build_score_column(evaluation, models)
    acceptance_columns = _build_acceptance_columns(evaluation, models)
    if acceptance_columns:
        columns = [*acceptance_columns, score_column]
    else:
        difference_column = _build_difference_column(evaluation, models)
        columns = [score_column, difference_column, _build_second_column(evaluation, models)]

    names = list(models)
    if REFERENCE_ROW in score_column.cells:
        names.append(REFERENCE_ROW)
    rows = []
    for name in names:
        label = name
        if name == BASELINE:
            label += f" ({describe_baseline(evaluation.task, models[name].prediction)})"
        rows.append([label, *(column.cells.get(name, MISSING_TEXT) for column in columns)])

    definitions = _define_models(evaluation)
    sentences = [definitions.get(name, "") for name in names]
    sentences += [column.legend for column in columns]
    header = ["Model", *(column.heading for column in columns)]
    return ModelTable(_describe_rows(evaluation), header, rows, " ".join(filter(None, sentences)))


def _select_models(evaluation: EvaluationResult) -> dict[str, ScoredPredictions]:
    """Return the models of `evaluation` by name. A first member that is the single-model baseline appears once."""
    models = {evaluation.model_name: evaluation.model, **evaluation.comparison_models}
    if ONE_MEMBER not in models or SINGLE_MODEL not in models:
        return models
    if torch.equal(models[ONE_MEMBER].prediction.mean, models[SINGLE_MODEL].prediction.mean):
        del models[ONE_MEMBER]
    return models


def _describe_rows(evaluation: EvaluationResult) -> str:
    rows_text = console.format_count(
        evaluation.row_count, evaluation.rows_description.removesuffix("s")
    )
    if evaluation.is_in_sample:
        return f"On {rows_text} (in-sample), with 95% intervals:"
    caption = f"On {rows_text}, with 95% intervals:"
    if evaluation.holdout.description:
        return f"It was tested on {evaluation.holdout.description}. {caption}"
    return caption


def _define_models(evaluation: EvaluationResult) -> dict[str, str]:
    """Return the legend's sentence on each model, by name."""
    definitions = {
        TEACHER: "The teacher is the ensemble.",
        ONE_MEMBER: "One member is the ensemble's first.",
        CONTROL: "The control is the student's network, trained on the labels.",
        SINGLE_MODEL: f"The single-model baseline is {evaluation.single_model_description}.",
        CHARACTER_SVM: "The character SVM is a linear SVM on character 2- to 5-grams, which needs no pretrained model.",
        BASELINE: "The baseline predicts the same for every row.",
    }
    holdout = evaluation.holdout
    if holdout.fold_count:
        definitions[TEACHER] = (
            f"The metrics are cross-validated, and the teacher is each fold's ensemble of {holdout.fold_member_count}."
        )
    if evaluation.task.miss_costs:
        definitions[BASELINE] = "The baseline is the cheapest constant decision for these rows."
    return definitions


def _build_metric_column(
    metric_name: str, estimates: Mapping[str, Estimate], legend: str = ""
) -> _Column:
    metric_format = METRIC_FORMATS[metric_name]
    cells = {name: metric_format.format_estimate(estimate) for name, estimate in estimates.items()}
    return _Column(metric_format.label, cells, legend)


def _build_score_column(evaluation: EvaluationResult, models: Models) -> _Column:
    estimates = {name: compute_goal_losses(model).estimate for name, model in models.items()}
    reference_score = estimate_reference_score(evaluation)
    if reference_score is not None:
        estimates[REFERENCE_ROW] = reference_score
    return _build_metric_column(get_goal_metric(evaluation.task).column, estimates)


def _build_difference_column(evaluation: EvaluationResult, models: Models) -> _Column:
    """Return the goal metric of the evaluated model minus that of each other of `models`."""
    metric = get_goal_metric(evaluation.task)
    differences = {}
    for name, model in models.items():
        if name != evaluation.model_name:
            differences[name] = estimate_goal_difference(evaluation.model, model)
    reference_score = estimate_reference_score(evaluation)
    if reference_score is not None:
        score = compute_goal_losses(evaluation.model).estimate
        differences[REFERENCE_ROW] = score.subtract_independent(reference_score)

    metric_format = METRIC_FORMATS[metric.column]
    cells = {name: metric_format.format_estimate(value, "+") for name, value in differences.items()}
    legend = (
        f"A negative difference in {metric.display_name} favors the {evaluation.model_name}, "
        "and is significant if it exceeds its margin."
    )
    return _Column(f"{evaluation.model_name.capitalize()} − this", cells, legend)


def _build_second_column(evaluation: EvaluationResult, models: Models) -> _Column:
    """Return the OOD detection on a benchmark, or else the ranking of a binary task's rare class, or else the NLL."""
    is_benchmark = not evaluation.holdout.description
    if is_benchmark and evaluation.ood_predictions:
        return _build_ood_column(evaluation, models)

    rare_classes = find_rare_classes(evaluation.model)
    if len(evaluation.class_names) == 2 and len(rare_classes) == 1:
        estimates = {}
        for name, model in models.items():
            estimates[name] = estimate_auroc(compute_ranking_losses(model, rare_classes[0]))
        legend = f"The ROC-AUC is that of {evaluation.class_names[rare_classes[0]]!r:.40}; higher is better."
        return _build_metric_column("roc_auc", estimates, legend)

    estimates = {name: model.get_losses("nll").estimate for name, model in models.items()}
    return _build_metric_column("nll", estimates)


def _build_ood_column(evaluation: EvaluationResult, models: Models) -> _Column:
    cells = {}
    for name, ood_prediction in evaluation.ood_predictions.items():
        if name not in models:
            continue
        test_scores = models[name].prediction.get_knowledge_or_total()
        scores = torch.cat([test_scores, ood_prediction.get_knowledge_or_total()])
        is_ood = np.arange(len(scores)) >= len(test_scores)
        losses = compute_misranking_losses(RowLosses(scores.double().numpy()), is_ood)
        cells[name] = METRIC_FORMATS["roc_auc"].format_estimate(estimate_auroc(losses))
    legend = "The OOD AUROC is that of knowledge uncertainty, or of total uncertainty for a model without it."
    return _Column("OOD AUROC", cells, legend)


def _build_acceptance_columns(evaluation: EvaluationResult, models: Models) -> list[_Column]:
    """Return the accepted fraction and its error, or no columns if the model has no rule that accepts a row."""
    rule = evaluation.deployment.decision.rule
    test_metrics = evaluation.deployment.decision.test_metrics
    if rule is None or test_metrics is None or not test_metrics.accepted_fraction:
        return []

    metrics_by_model = {evaluation.model_name: test_metrics}
    if BASELINE in models:
        metrics_by_model[BASELINE] = measure_all_rows(models[BASELINE], rule)
    fractions = {}
    errors = {}
    for name, metrics in metrics_by_model.items():
        fractions[name] = Estimate(metrics.accepted_fraction)
        error = estimate_accepted_error(metrics, evaluation.row_count)
        errors[name] = Estimate(math.nan) if error is None else error
    if evaluation.reference_metrics is not None:
        fractions[REFERENCE_ROW] = Estimate(
            evaluation.reference_metrics.get_metric("accepted_share")
        )
        errors[REFERENCE_ROW] = Estimate(evaluation.reference_metrics.get_metric("accepted_error"))

    legend = (
        f"Only the {evaluation.model_name} has an acceptance rule; the baseline accepts every row."
    )
    return [
        _build_metric_column("accepted_share", fractions),
        _build_metric_column("accepted_error", errors, legend),
    ]
