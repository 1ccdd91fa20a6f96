"""The verdict's accuracy checks, which compare the model with other models by its goal metric."""

import math
from collections.abc import Iterator

from end2_lightning.deployment.baseline_checks import check_baseline, describe_gain_over_baseline
from end2_lightning.deployment.baseline_prediction import describe_baseline
from end2_lightning.deployment.decision_checks import (
    accepts_more_than_baseline,
    describe_acceptance,
)
from end2_lightning.deployment.evaluation_result import (
    BASELINE,
    CHARACTER_SVM,
    CONTROL,
    MIN_TEST_ROWS,
    ONE_MEMBER,
    SINGLE_MODEL,
    TEACHER,
    EvaluationResult,
    ScoredPredictions,
)
from end2_lightning.deployment.goal import (
    compute_goal_losses,
    estimate_goal_difference,
    format_goal_score,
    get_goal_metric,
)
from end2_lightning.deployment.stability_checks import check_change_since_run
from end2_lightning.metrics.specs import METRIC_FORMATS, join_phrases
from end2_lightning.utils import console
from end2_lightning.utils.diagnostics import Finding, Severity

#: The members' scores are read from results.csv, which rounds them.
MEMBER_SCORE_TOLERANCE = 1e-6
#: A safety factor on the estimated number of rows that would decide a comparison.
SAMPLE_SIZE_FACTOR = 1.1

#: By the name of a simpler model that a user could deploy instead, the code of the finding that it is more accurate.
ALTERNATIVE_MODEL_CODES = {SINGLE_MODEL: "behind_rival", CHARACTER_SVM: "behind_character_svm"}

TRAIN_LONGER_HINT = "Try more model.epochs, a larger student_net or more auxiliary data."


def check_accuracy(evaluation: EvaluationResult) -> Iterator[Finding]:
    """Yield the findings from comparing the model of `evaluation` with each of its comparison models."""
    if not evaluation.has_labels:
        yield from _check_unlabeled_rows(evaluation)
        return
    yield from _report_holdout(evaluation)
    yield Finding("accuracy", Severity.NOTE, _summarize_accuracy(evaluation))
    if evaluation.is_in_sample and not evaluation.are_new_rows:
        return  # In-sample rows favor the models that were trained on them.

    yield from _check_row_count(evaluation)
    comparison_models = evaluation.comparison_models
    yield from check_baseline(evaluation)
    if TEACHER in comparison_models:
        yield from _compare_with_teacher(evaluation, comparison_models[TEACHER])
        yield from _compare_with_members(evaluation)
    if CONTROL in comparison_models:
        yield from _compare_with_control(evaluation.model, comparison_models[CONTROL])
    for name in ALTERNATIVE_MODEL_CODES:
        if name in comparison_models:
            yield from _compare_with_alternative(evaluation, name)
    yield from check_change_since_run(evaluation)


def describe_passed_checks(evaluation: EvaluationResult) -> str:
    """Return the headline's reason to ship the model of `evaluation`: its goal, or else the checks that it passed."""
    clauses = []
    if evaluation.task.miss_costs or not accepts_more_than_baseline(evaluation):
        clauses.append(describe_gain_over_baseline(evaluation))
    acceptance = describe_acceptance(evaluation)
    if acceptance is not None:
        clauses.append(acceptance)
    if evaluation.has_goal:
        return ", and ".join(clauses)

    metric = evaluation.headline_metric
    if TEACHER in evaluation.comparison_models:
        clauses.append(
            f"its {metric.display_name} is at most {metric.tolerance_text} above its teacher's"
        )
    reference = evaluation.reference_metrics
    if reference is not None and reference.margin is not None:
        clauses.append("it is not shown to be much worse than in its run")
    return ", and ".join(clauses)


def _report_holdout(evaluation: EvaluationResult) -> Iterator[Finding]:
    """Yield a note that describes the test rows of `evaluation`, and the score on a random split if there is one."""
    holdout = evaluation.holdout
    if not holdout.description or evaluation.is_in_sample:
        return
    message = f"It was tested on {holdout.description}."
    if holdout.fold_count:
        message += (
            f" The saved {evaluation.model_name} was trained on every row, and its metrics come from cross-validation "
            f"with {console.format_count(holdout.fold_count, 'fold')}."
        )

    single_model = evaluation.comparison_models.get(SINGLE_MODEL)
    if holdout.random_split_score is not None and single_model is not None:
        metric = evaluation.headline_metric
        score_text = METRIC_FORMATS[metric.column].format_with_unit(holdout.random_split_score)
        message += (
            f" A random split would have claimed an {metric.display_name} of about {score_text}: that is the score of "
            f"the single-model baseline, which has {single_model.format_score()} here."
        )
    yield Finding("held_out", Severity.NOTE, message)


def _summarize_accuracy(evaluation: EvaluationResult) -> str:
    """Return a sentence with the model's score in `evaluation`, and its difference from each comparison model's."""
    model = evaluation.model
    metric = get_goal_metric(evaluation.task)
    metric_format = METRIC_FORMATS[metric.column]
    row_noun = evaluation.rows_description.removesuffix("s")
    rows_text = console.format_count(evaluation.row_count, row_noun)
    message = f"On {rows_text} its {metric.display_name} is {format_goal_score(model)}"

    estimate = compute_goal_losses(model).estimate
    if math.isfinite(estimate.margin):
        lower_bound, _, upper_bound = metric_format.get_display_interval(estimate)
        lower_text = metric_format.format_with_unit(lower_bound / metric_format.factor)
        upper_text = metric_format.format_with_unit(upper_bound / metric_format.factor)
        message += f" ({lower_text} to {upper_text})"

    comparisons = []
    for name, comparison_model in evaluation.comparison_models.items():
        difference_text = metric_format.format_difference(
            estimate_goal_difference(model, comparison_model)
        )
        comparisons.append(
            f"{difference_text} against {_describe_comparison_model(evaluation, name)}"
        )
    if not comparisons:
        return f"{message}."
    return f"{message}: {join_phrases(comparisons)}. Lower is better; intervals are 95%."


def _describe_comparison_model(evaluation: EvaluationResult, name: str) -> str:
    """Return the noun phrase for `evaluation.comparison_models[name]`."""
    if name == TEACHER:
        return "its teacher"
    if name == CONTROL:
        return "the control (the same network, trained on labels)"
    if name == SINGLE_MODEL:
        return f"the single-model baseline ({evaluation.single_model_description})"
    if name == CHARACTER_SVM:
        return "the character SVM (linear, on 2- to 5-grams)"
    if name == BASELINE:
        prediction = evaluation.comparison_models[BASELINE].prediction
        return f"the baseline ({describe_baseline(evaluation.task, prediction)})"
    return name


def _check_unlabeled_rows(evaluation: EvaluationResult) -> Iterator[Finding]:
    """Yield the model's fidelity to its teacher, which is all that an `evaluation` without labels can measure."""
    agreement = evaluation.get_metric("agreement_in")
    teacher = evaluation.comparison_models.get(TEACHER)
    if not math.isnan(agreement):
        message = f"It predicts its teacher's class on {agreement:.1%} of the {evaluation.row_count:,} test rows."
        yield Finding("fidelity", Severity.NOTE, message)
    elif teacher is not None:
        differences = evaluation.model.prediction.mean - teacher.prediction.mean
        distance = float(differences.square().mean().sqrt())
        distance_text = METRIC_FORMATS["rmse"].format_number(distance)
        message = (
            f"On the test rows its root mean square distance from its teacher is {distance_text}."
        )
        yield Finding("fidelity", Severity.NOTE, message)
    yield Finding(
        "no_labels",
        Severity.DOUBT,
        "Without labels, its accuracy cannot be measured.",
        "Run end2 evaluate on labelled rows.",
        reason="there are no labels to check it against",
    )


def _check_row_count(evaluation: EvaluationResult) -> Iterator[Finding]:
    if evaluation.has_enough_rows:
        return
    hint = f"Provide at least {MIN_TEST_ROWS}, by data.test or data.test_size."
    if evaluation.are_new_rows or evaluation.holdout.fold_count:
        hint = f"Provide at least {MIN_TEST_ROWS}."
    message = f"There are too few {evaluation.rows_description} to evaluate it."
    reason = f"it was tested on only {console.format_count(evaluation.row_count, 'row')}"
    yield Finding("few_rows", Severity.DOUBT, message, hint, reason)


def _compare_with_teacher(
    evaluation: EvaluationResult, teacher: ScoredPredictions
) -> Iterator[Finding]:
    """Yield a finding unless the model of `evaluation` is significantly within the tolerance of `teacher`.

    A model with a goal gets one only if it is significantly beyond that tolerance.
    """
    model = evaluation.model
    metric = get_goal_metric(evaluation.task)
    difference = estimate_goal_difference(model, teacher)
    tolerance = metric.compute_tolerance(compute_goal_losses(teacher).score)
    scores = f"{format_goal_score(model)} against its teacher's {format_goal_score(teacher)}"
    comparison = f"Its {metric.display_name} is {scores}"

    if difference.lower_bound > tolerance:
        reason = (
            f"its {metric.display_name} is more than {metric.tolerance_text} above its teacher's"
        )
        yield Finding("behind_teacher", Severity.STOP, f"{comparison}.", TRAIN_LONGER_HINT, reason)
        return
    if difference.upper_bound <= tolerance or not evaluation.has_enough_rows or evaluation.has_goal:
        return

    hint = TRAIN_LONGER_HINT
    if difference.mean < tolerance and difference.lower_bound <= 0:
        # Only the margin is too large, and it decreases with the square root of the row count.
        margin_ratio = difference.margin / (tolerance - difference.mean)
        required_count = SAMPLE_SIZE_FACTOR * evaluation.row_count * margin_ratio**2
        rounded_count = float(f"{required_count:.2g}")
        hint = f"About {rounded_count:,.0f} labelled rows would settle it."
    message = f"{comparison}, and the difference may exceed {metric.tolerance_text}."
    reason = (
        f"its {metric.display_name} may be more than {metric.tolerance_text} above its teacher's"
    )
    yield Finding("behind_teacher", Severity.DOUBT, message, hint, reason)


def _compare_with_members(evaluation: EvaluationResult) -> Iterator[Finding]:
    """Yield a finding if the student of `evaluation` is worse than the worst member of its teacher."""
    if evaluation.task.miss_costs:
        return  # The members' scores are errors, which the user's costs replace.
    model = evaluation.model
    score = model.get_losses().score
    worst_score = max(evaluation.member_scores, default=math.inf)
    if score <= worst_score * (1 + MEMBER_SCORE_TOLERANCE):
        return

    # Only the first member's predictions are stored, so its margin approximates that of the worst member.
    margin = model.estimate_difference(evaluation.comparison_models[ONE_MEMBER]).margin
    is_significant = score - margin > worst_score
    severity = Severity.STOP if is_significant else Severity.CARE
    qualifier = "" if is_significant else ", though perhaps by chance"

    metric_name = evaluation.headline_metric.display_name
    message = f"The student's {metric_name} is above that of every member{qualifier}."
    yield Finding(
        "behind_members", severity, message, TRAIN_LONGER_HINT, "it is worse than every member"
    )


def _compare_with_control(
    model: ScoredPredictions, control: ScoredPredictions
) -> Iterator[Finding]:
    """Yield a finding unless `model` is significantly more accurate than `control`."""
    difference = estimate_goal_difference(model, control)
    metric_name = get_goal_metric(model.task).display_name
    if difference.lower_bound > 0:
        message = (
            f"The control's {metric_name} is {format_goal_score(control)} "
            f"against the student's {format_goal_score(model)}."
        )
        hint = "Improve the teacher, or use model=individual if you need no knowledge uncertainty."
        yield Finding(
            "behind_control", Severity.CARE, message, hint, f"the control has a lower {metric_name}"
        )
    elif not difference.upper_bound < 0:
        message = f"Distilling brought no clear gain in {metric_name} over the control"
        nll_gain = control.estimate_difference(model, "nll")
        if nll_gain.lower_bound > 0:
            message += (
                f", but it lowers the NLL by {METRIC_FORMATS['nll'].format_estimate(nll_gain)}"
            )
        yield Finding("level_with_control", Severity.NOTE, f"{message}.")


def _compare_with_alternative(evaluation: EvaluationResult, name: str) -> Iterator[Finding]:
    """Yield a finding if the comparison model `name` is significantly more accurate than the model of `evaluation`."""
    model = evaluation.model
    alternative = evaluation.comparison_models[name]
    metric_name = get_goal_metric(model.task).display_name
    if estimate_goal_difference(model, alternative).lower_bound > 0:
        message = (
            f"The {metric_name} of {_describe_comparison_model(evaluation, name)} "
            f"is {format_goal_score(alternative)} against {format_goal_score(model)}."
        )
        hint = "Use that, if you need no knowledge uncertainty and can serve it."
        reason = f"the {name} has a lower {metric_name}"
        yield Finding(ALTERNATIVE_MODEL_CODES[name], Severity.CARE, message, hint, reason)
