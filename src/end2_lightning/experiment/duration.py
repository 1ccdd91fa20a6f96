"""Estimate the duration of an experiment before it trains."""

from end2_lightning.experiment.plan import ExperimentPlan
from end2_lightning.teachers.ensemble import train_ensembles
from end2_lightning.utils import console

# A fold has fewer members than its split, and trains in one batch with the other folds.
RELATIVE_FOLD_COST = 0.5
SECONDS_PER_MINUTE = 60


def print_time_estimate(plan: ExperimentPlan) -> None:
    """Print the expected duration of `plan` if it exceeds a minute, from a few timed steps of each uncached stage."""
    view_count = 0 if plan.students is None else plan.students.view_count
    seconds_by_stage = plan.ensemble.estimate_durations(view_count)
    if not seconds_by_stage:
        return

    has_one_ensemble = len(plan.splits) == 1 and not plan.splits[0].folds
    is_ensemble_cached = has_one_ensemble and not seconds_by_stage.get("members")
    if is_ensemble_cached:
        with console.suppress_messages():
            # This loads the members, which the students' cache key depends on.
            train_ensembles([plan.ensemble])
    if plan.students is not None:
        seconds_by_stage["students"] = plan.students.estimate_seconds(is_ensemble_cached)
    if plan.controls is not None:
        seconds_by_stage["controls"] = plan.controls.estimate_seconds(is_ensemble_cached)

    relative_cost = sum(1 + RELATIVE_FOLD_COST * len(split.folds) for split in plan.splits)
    minutes_by_stage = {
        stage: seconds * relative_cost / SECONDS_PER_MINUTE
        for stage, seconds in seconds_by_stage.items()
        if seconds
    }
    total_minutes = sum(minutes_by_stage.values())
    if total_minutes > 1:
        breakdown = ", ".join(
            f"{stage} {minutes:.0f}" for stage, minutes in minutes_by_stage.items()
        )
        console.print_message(
            f"Expect about {total_minutes:.0f} min ({breakdown}). If stopped, the same command resumes."
        )
