"""Check the trained students: that a model was saved, that none diverged, and that it matches its teacher."""

from collections.abc import Iterator

import pandas as pd

from end2_lightning.deployment.accuracy_checks import TRAIN_LONGER_HINT
from end2_lightning.deployment.evaluation_result import ScoredPredictions
from end2_lightning.deployment.headline_metric import HEADLINE_METRICS, HeadlineMetric
from end2_lightning.experiment.evaluation import SplitEvaluation
from end2_lightning.experiment.students import StudentPlan
from end2_lightning.serving.inference_model import InferenceModel
from end2_lightning.utils.diagnostics import Finding, Severity, create_care_finding

#: The minimum Spearman correlation between a student's knowledge uncertainty and its teacher's.
MIN_KNOWLEDGE_CORRELATION = 0.5
#: If the teacher's knowledge uncertainty is below this at `KNOWLEDGE_QUANTILE`, its ranks are mostly rounding error.
MIN_KNOWLEDGE_UNCERTAINTY = 1e-4
KNOWLEDGE_QUANTILE = 0.9
#: A difference in error rate within this many standard errors is attributed to sampling noise.
NOISE_STANDARD_ERRORS = 2


def check_student_quality(
    evaluation: SplitEvaluation,
    student_plan: StudentPlan | None,
    results: pd.DataFrame,
    student: InferenceModel | None,
    has_model: bool,
) -> Iterator[Finding]:
    """Yield a finding for each check that the students fail.

    Args:
        evaluation: The evaluation on the first split.
        student_plan: The students, or None for `model=ensemble`.
        results: The content of results.csv, for all splits.
        student: The saved student, if there is one.
        has_model: Whether the run saves a model.
    """
    if student_plan is None:
        if not has_model:
            hint = "Choose a student, such as model=end2_matched."
            yield create_care_finding("no_model", "This teacher cannot be saved as a model.", hint)
        return

    method = student_plan.spec.method
    if method.family == "end2":
        yield from _check_member_diversity(evaluation)
    is_student = (results["method"] == student_plan.name) & results["repeat"].notna()
    student_rows = results[is_student]
    yield from _check_divergence(student_rows, student_plan.config.data.error_limit, has_model)

    # The saved repeat has a row for each split. A diverged row already has its finding.
    is_saved = student_rows["repeat"] == evaluation.students.saved_repeat
    saved_rows = student_rows[is_saved & (student_rows["diverged"] == 0)]
    if len(saved_rows) == 0:
        return
    if student is not None and evaluation.split.is_cross_tested:
        yield from _check_against_folds(student, evaluation)
    # On its own training rows, a teacher's error and knowledge uncertainty are too low to be matched.
    if method.uses_teacher and not evaluation.split.ensemble.is_in_sample:
        is_ensemble = (results["method"] == "ensemble") & results["split"].isin(saved_rows["split"])
        headline_metric = HEADLINE_METRICS[student_plan.config.data.task]
        yield from _check_against_teacher(
            evaluation, saved_rows, results[is_ensemble], headline_metric
        )


def _check_member_diversity(evaluation: SplitEvaluation) -> Iterator[Finding]:
    """Yield a finding if the ensemble has no knowledge uncertainty on any test row."""
    split = evaluation.split
    tested_ensemble = split.predicting_splits["test"][0].ensemble
    # A fold's smaller ensemble is not conclusive.
    if len(tested_ensemble.members) != len(split.ensemble.members):
        return
    teacher_prediction = evaluation.ensemble.predictions["ensemble"]["test"]
    if not teacher_prediction.get_knowledge_or_total().any():
        message = "The members agree exactly, so there is no knowledge uncertainty for the student to learn."
        yield create_care_finding("no_spread", message, "Raise ensemble.size.")


def _check_divergence(
    student_rows: pd.DataFrame, error_limit: float | None, has_model: bool
) -> Iterator[Finding]:
    """Yield a finding if any of `student_rows` is marked as diverged."""
    diverged_count = int(student_rows["diverged"].sum())
    if diverged_count == 0:
        return
    criterion = "a loss that is not finite"
    if error_limit is not None:
        criterion += f", or an error above {error_limit:.0%}"
    message = f"{diverged_count} of {len(student_rows)} students diverged ({criterion})."
    if not has_model:
        message += " No model was saved."
    yield create_care_finding(
        "students_diverged", message, "Try a lower model.lr or more model.epochs."
    )


def _check_against_folds(student: InferenceModel, evaluation: SplitEvaluation) -> Iterator[Finding]:
    """Yield a finding if `student` is worse on its training rows than the folds' students are out of sample.

    With cross-validation the saved student has no held-out rows, so this is the only test of its own training.
    """
    dataset = evaluation.split.labeled_rows["test"]
    labels = dataset.labels.numpy()
    in_sample = ScoredPredictions(student.predict(dataset.inputs), labels, student.task)
    out_of_fold = ScoredPredictions(
        evaluation.students.predictions["student"]["test"], labels, student.task
    )

    headline_metric = HEADLINE_METRICS[student.task.name]
    difference = in_sample.estimate_difference(out_of_fold)
    tolerance = headline_metric.compute_tolerance(out_of_fold.get_losses().score)
    if difference.lower_bound <= tolerance:
        return
    message = (
        f"The saved student's {headline_metric.display_name} is {in_sample.format_score()} on its training rows, "
        f"where the folds' students had {out_of_fold.format_score()} out of sample."
    )
    yield Finding(
        "behind_folds", Severity.STOP, message, "Try a lower model.lr.", "its training went wrong"
    )


def _check_against_teacher(
    evaluation: SplitEvaluation,
    saved_rows: pd.DataFrame,
    ensemble_rows: pd.DataFrame,
    headline_metric: HeadlineMetric,
) -> Iterator[Finding]:
    """Yield a finding if the saved student misses its teacher's `headline_metric` or knowledge uncertainty."""
    teacher_prediction = evaluation.ensemble.predictions["ensemble"]["test"]
    student_metrics = saved_rows.mean(numeric_only=True)
    teacher_metrics = ensemble_rows.mean(numeric_only=True)

    clauses = []
    shortfall = _describe_shortfall(
        headline_metric, student_metrics, teacher_metrics, len(teacher_prediction.total)
    )
    if shortfall:
        clauses.append(shortfall)

    min_uncertainty = MIN_KNOWLEDGE_UNCERTAINTY * evaluation.split.data.task.scale**2
    if teacher_prediction.get_knowledge_or_total().quantile(KNOWLEDGE_QUANTILE) > min_uncertainty:
        correlation = student_metrics["knowledge_spearman"]
        if correlation < MIN_KNOWLEDGE_CORRELATION:
            clauses.append(
                f"its knowledge uncertainty follows the ensemble's with a ρ of only {correlation:.2f}"
            )

    if clauses:
        message = f"The student does not match its teacher: {', and '.join(clauses)}."
        yield Finding(
            "mismatch", Severity.STOP, message, TRAIN_LONGER_HINT, "it does not match its teacher"
        )


def _describe_shortfall(
    metric: HeadlineMetric, student: pd.Series, teacher: pd.Series, row_count: int
) -> str:
    """Return a clause on how the `student` metrics fall behind the `teacher` metrics, or "" if they do not."""
    student_score = student[metric.column]
    teacher_score = teacher[metric.column]
    tolerance = metric.compute_tolerance(teacher_score)
    number_format = ".3g"
    if metric.column == "error":
        # Only the rows on which the two disagree can differ in their errors, which bounds the noise.
        noise_margin = NOISE_STANDARD_ERRORS * ((1 - student["agreement"]) / row_count) ** 0.5
        tolerance = max(tolerance, noise_margin)
        number_format = ".1%"
    if student_score - teacher_score > tolerance:
        return f"its {metric.display_name} is {student_score:{number_format}} against {teacher_score:{number_format}}"
    return ""
