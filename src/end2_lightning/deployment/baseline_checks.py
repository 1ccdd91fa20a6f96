"""The verdict's comparison of a model with the constant baseline, by the user's goal if there is one."""

from collections.abc import Iterator

from end2_lightning.deployment.baseline_prediction import describe_baseline
from end2_lightning.deployment.decision_checks import accepts_more_than_baseline
from end2_lightning.deployment.evaluation_result import (
    BASELINE,
    TEACHER,
    EvaluationResult,
    ScoredPredictions,
)
from end2_lightning.deployment.goal import (
    RankedClass,
    compute_goal_losses,
    estimate_goal_difference,
    find_ranked_class,
    format_goal_score,
)
from end2_lightning.deployment.headline_metric import COST_METRIC
from end2_lightning.metrics.confidence_intervals import CostLosses
from end2_lightning.utils.diagnostics import Finding, Severity

CHECK_DATA_HINT = "Check data.target and the input columns, or provide more rows."
CHECK_NEW_ROWS_HINT = "Check that the labels and the inputs mean what they did in training."
#: By task name, the outputs to use if a model beats the baseline only in NLL or in its ranking.
PROBABILISTIC_OUTPUTS = {
    "classification": "the p_ columns, or decision.miss_cost,",
    "multilabel": "the p_ columns, or decision.miss_cost,",
    "regression": "its intervals",
    "multi_regression": "its intervals",
}


def check_baseline(evaluation: EvaluationResult) -> Iterator[Finding]:
    """Yield a finding unless the model of `evaluation` clearly beats the constant baseline."""
    baseline = evaluation.comparison_models.get(BASELINE)
    has_costs = bool(evaluation.task.miss_costs)
    if baseline is None or (has_costs and compute_goal_losses(baseline).score == 0):
        yield Finding(
            "one_label",
            Severity.DOUBT,
            "Every row has the same label, so there is no baseline to beat.",
            "Provide rows that are representative of production inputs.",
            reason="every row has the same label",
        )
    elif has_costs:
        yield from _compare_costs(evaluation, baseline)
    elif not accepts_more_than_baseline(evaluation):
        yield from _compare_predictions(evaluation, baseline)


def describe_gain_over_baseline(evaluation: EvaluationResult) -> str:
    """Return the headline's clause on how the model of `evaluation`, which passed `check_baseline`, beats it."""
    model = evaluation.model
    baseline = evaluation.comparison_models[BASELINE]
    difference = estimate_goal_difference(model, baseline)
    if evaluation.task.miss_costs:
        saving = -difference.mean / compute_goal_losses(baseline).score
        return f"it costs {100 * saving:.3g}% less than the baseline, the best constant decision"
    if difference.upper_bound < 0:
        return "it beats the baseline"
    ranked_class = find_ranked_class(model)
    if ranked_class is None:
        return "it beats the baseline in NLL"
    return f"it {_describe_ranking(ranked_class)}"


def _describe_ranking(ranked_class: RankedClass) -> str:
    auroc = ranked_class.auroc.mean
    return f"ranks {ranked_class.name!r:.40} better than the baseline (ROC-AUC {auroc:.3f})"


def _compare_costs(evaluation: EvaluationResult, baseline: ScoredPredictions) -> Iterator[Finding]:
    """Yield a finding unless the model of `evaluation` costs significantly less than `baseline`."""
    model = evaluation.model
    difference = estimate_goal_difference(model, baseline)
    if difference.upper_bound < 0:
        return

    decision_text = describe_baseline(evaluation.task, baseline.prediction)
    message = (
        f"It costs {format_goal_score(model)} a row, "
        f"and the baseline ({decision_text}) costs {format_goal_score(baseline)}."
    )
    hint = CHECK_NEW_ROWS_HINT if evaluation.are_new_rows else CHECK_DATA_HINT
    ranked_class = find_ranked_class(model)
    if ranked_class is not None:
        message += f" Even so, it {_describe_ranking(ranked_class)}."
        hint = "Check decision.miss_cost, or use the p_ columns to rank rows."

    if difference.mean >= 0 and evaluation.has_enough_rows and _excludes_saving(model, baseline):
        reason = "at these costs it saves nothing over the baseline, the best constant decision"
        yield Finding("no_saving", Severity.STOP, message, hint, reason)
    else:
        reason = "it is not shown to cost less than the baseline, the best constant decision"
        yield Finding("no_saving", Severity.DOUBT, message, "Provide more labelled rows.", reason)


def _excludes_saving(model: ScoredPredictions, baseline: ScoredPredictions) -> bool:
    """Return whether `model` is significantly short of saving the tolerance of `COST_METRIC` over `baseline`."""
    costs = compute_goal_losses(model)
    baseline_costs = compute_goal_losses(baseline)
    # An unobserved row can save only what the baseline pays for one, which may be far less than the highest cost.
    max_saving = float(baseline_costs.values.max())
    bounded_costs = CostLosses(costs.values, costs.block_ids, costs.weights, max_saving)
    difference = bounded_costs.estimate_difference(baseline_costs)
    return difference.lower_bound > -COST_METRIC.compute_tolerance(baseline_costs.score)


def _is_above_baseline(model: ScoredPredictions, baseline: ScoredPredictions) -> bool:
    """Return whether `model` significantly beats `baseline` in the headline metric, in NLL or in ranking a rare class.

    With a rare class, a useful model may never change the top class.
    """
    difference = model.estimate_difference(baseline)
    if difference.upper_bound < 0 or find_ranked_class(model) is not None:
        return True
    return difference.lower_bound <= 0 and _has_lower_nll(model, baseline)


def _has_lower_nll(model: ScoredPredictions, baseline: ScoredPredictions) -> bool:
    return model.estimate_difference(baseline, "nll").upper_bound < 0


def _is_below_baseline(model: ScoredPredictions, baseline: ScoredPredictions) -> bool:
    """Return whether `model` is significantly worse than `baseline` in the headline metric, or no better in NLL."""
    if model.estimate_difference(baseline).lower_bound > 0:
        return True
    return model.estimate_difference(baseline, "nll").mean >= 0


def _compare_predictions(
    evaluation: EvaluationResult, baseline: ScoredPredictions
) -> Iterator[Finding]:
    """Yield a finding unless the model of `evaluation` and its teacher both beat `baseline` in the headline metric."""
    model = evaluation.model
    teacher = evaluation.comparison_models.get(TEACHER)
    failing_models = []
    if teacher is not None and not _is_above_baseline(teacher, baseline):
        failing_models.append(teacher)
    is_model_failing = not _is_above_baseline(model, baseline)
    if is_model_failing:
        failing_models.append(model)

    if failing_models:
        yield _create_baseline_finding(evaluation, baseline, failing_models)
    if not is_model_failing and not model.estimate_difference(baseline).upper_bound < 0:
        yield _create_partial_gain_finding(evaluation, baseline)


def _create_partial_gain_finding(
    evaluation: EvaluationResult, baseline: ScoredPredictions
) -> Finding:
    """Return the finding that the model of `evaluation` beats `baseline` only in NLL or in its ranking."""
    model = evaluation.model
    metric_name = evaluation.headline_metric.display_name
    code = "beats_baseline_in_ranking"
    gains = []
    ranked_class = find_ranked_class(model)
    if ranked_class is not None:
        gains.append(_describe_ranking(ranked_class))
    if _has_lower_nll(model, baseline):
        code = "beats_baseline_in_nll"
        nll_text = f"{model.format_score('nll')} against {baseline.format_score('nll')}"
        gains.append(f"has a lower NLL ({nll_text})")

    message = (
        f"It {' and '.join(gains)}, but its {metric_name} is {model.format_score()} "
        f"against the baseline's {baseline.format_score()}."
    )
    hint = f"Use {PROBABILISTIC_OUTPUTS[evaluation.task.name]} rather than its prediction."
    if model.estimate_difference(baseline).lower_bound > 0:
        reason = f"it ranks a rare class well, but its {metric_name} is above the baseline's"
        return Finding(code, Severity.DOUBT, message, hint, reason)
    reason = f"its {metric_name} is not clearly below the baseline's"
    return Finding(code, Severity.CARE, message, hint, reason)


def _create_baseline_finding(
    evaluation: EvaluationResult,
    baseline: ScoredPredictions,
    failing_models: list[ScoredPredictions],
) -> Finding:
    """Return the finding that `failing_models`, the teacher or the model or both, do not beat `baseline`."""
    severity = Severity.CARE
    if failing_models[-1] is evaluation.model:
        is_conclusive = any(_is_below_baseline(model, baseline) for model in failing_models)
        severity = Severity.STOP if is_conclusive and evaluation.has_enough_rows else Severity.DOUBT

    # A failing teacher is the cause of a failing student, so only the first failing model is reported.
    reported_model = failing_models[0]
    teacher = evaluation.comparison_models.get(TEACHER)
    model_name = evaluation.model_name
    subject = "it"
    hint = CHECK_DATA_HINT
    if reported_model is teacher:
        model_name = "teacher"
        subject = "its teacher"
    elif evaluation.are_new_rows:
        hint = CHECK_NEW_ROWS_HINT
    elif teacher is not None:
        hint = "Train for longer."

    message = (
        f"The {model_name} is no better than the baseline, as far as these rows show: "
        f"its {evaluation.headline_metric.display_name} is {reported_model.format_score()} "
        f"against {baseline.format_score()}, "
        f"and its NLL {reported_model.format_score('nll')} against {baseline.format_score('nll')}."
    )
    return Finding(
        "not_above_baseline",
        severity,
        message,
        hint,
        f"{subject} is not shown to beat the baseline",
    )
