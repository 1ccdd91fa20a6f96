"""Whether the verdict under costs or an error limit agrees with the cost or the accepted error on new rows."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import pandas as pd
from scipy import stats

from benchmarks.context import BenchmarkContext, BenchmarkResult
from benchmarks.held_out_error import SHIFT_CASES, write_training_file
from end2_lightning.deployment.verdict import SHIP, UNDECIDED, compute_run_verdict
from end2_lightning.experiment.reevaluation import evaluate_saved_model
from end2_lightning.serving.torch_predictor import Predictor

#: The draw of `split_bike_by_time` that trains on the first 80% of the hours.
BIKE_DRAW_INDEX = 3
#: The outcomes of a goal on new rows.
MET = "met"
MISSED = "missed"
MISSED_WITHIN_NOISE = "missed, within sampling error"
SIGNIFICANCE_LEVEL = 0.05


@dataclass(frozen=True)
class CostGoal:
    """Missing a row of `class_name` costs `miss_cost`, and any other error costs 1."""

    class_name: str
    miss_cost: float

    @property
    def overrides(self) -> list[str]:
        return [f"decision.miss_cost={{{self.class_name}:{self.miss_cost:g}}}"]

    def measure(self, predictions: pd.DataFrame, labels: pd.Series) -> tuple[str, str]:
        """Return `MET` if `predictions` cost less than every constant decision for `labels`, and the two costs."""
        row_costs = pd.Series(1.0, labels.index).mask(labels == self.class_name, self.miss_cost)
        cost = (row_costs * (predictions["prediction"] != labels)).mean()
        constant_cost = min((row_costs * (labels != name)).mean() for name in labels.unique())
        outcome = MET if cost < constant_cost else MISSED
        return outcome, f"cost {cost:.3f}, best constant {constant_cost:.3f}"


@dataclass(frozen=True)
class LimitGoal:
    """At most `max_error` of the accepted rows are wrong or, for regression, off by more than `tolerance`."""

    max_error: float
    tolerance: float | None = None

    @property
    def overrides(self) -> list[str]:
        overrides = [f"decision.max_error={self.max_error:g}"]
        if self.tolerance is not None:
            overrides.append(f"decision.tolerance={self.tolerance:g}")
        return overrides

    def measure(self, predictions: pd.DataFrame, labels: pd.Series) -> tuple[str, str]:
        """Return `MET` if `predictions` accept any rows within the limit for `labels`, and the rates."""
        if self.tolerance is None:
            is_wrong = predictions["prediction"] != labels
        else:
            is_wrong = (predictions["prediction"] - labels).abs() > self.tolerance
        is_accepted = predictions["accept"]
        if not is_accepted.any():
            return MISSED, "nothing accepted"
        error_rate = is_wrong[is_accepted].mean()
        rates_text = f"{is_accepted.mean():.1%} accepted, {error_rate:.2%} wrong"
        if error_rate <= self.max_error:
            return MET, rates_text
        error_count = is_wrong[is_accepted].sum()
        test = stats.binomtest(error_count, is_accepted.sum(), self.max_error, "greater")
        return (MISSED if test.pvalue < SIGNIFICANCE_LEVEL else MISSED_WITHIN_NOISE), rates_text


GOALS: dict[str, list[CostGoal | LimitGoal]] = {
    "telco": [CostGoal("Yes", 5), CostGoal("Yes", 500), LimitGoal(0.1), LimitGoal(0.002)],
    "mammography": [CostGoal("yes", 20), CostGoal("yes", 0.01), LimitGoal(0.01)],
    "bike": [
        LimitGoal(0.2, tolerance=50),
        LimitGoal(0.1, tolerance=100),
        LimitGoal(0.05, tolerance=10),
    ],
}
TARGETS = {"telco": "Churn", "mammography": "finding", "bike": "cnt"}


class TableFiles(NamedTuple):
    """The config `overrides` that train on a table, and the path of its new rows, which no run reads."""

    overrides: list[str]
    new_rows_path: Path


def benchmark_verdicts(context: BenchmarkContext) -> Iterator[BenchmarkResult]:
    """Train once for each table, and compare the verdict under each of its `GOALS` with the outcome on new rows."""
    for name, goals in context.select_cases(GOALS).items():
        files = _prepare_files(context, name)
        for index, goal in enumerate(goals):
            yield _measure_goal(context, name, f"{name}-{index}", files, goal)


def _prepare_files(context: BenchmarkContext, name: str) -> TableFiles:
    if name == "bike":
        case = SHIFT_CASES[name]
        past, future = case.create_split(context, BIKE_DRAW_INDEX)
        new_rows_path = context.scratch_directory / "new.csv"
        future.to_csv(new_rows_path, index=False)
        return TableFiles(write_training_file(context, name, past, case), new_rows_path)

    directory = context.data_directory / "tables" / name
    overrides = [
        "data=table",
        f"data.path='{directory / 'train.csv'}'",
        f"data.target={TARGETS[name]}",
        "control=false",
    ]
    return TableFiles(overrides, directory / "test.csv")


def _measure_goal(
    context: BenchmarkContext,
    name: str,
    run_name: str,
    files: TableFiles,
    goal: CostGoal | LimitGoal,
) -> BenchmarkResult:
    """Return the decisions of the run and of `end2 evaluate` on the table `name`, and whether each agrees."""
    run = context.run_experiment(run_name, *files.overrides, *goal.overrides)
    predictor = Predictor.from_path(run.path, trust=False)
    labels = pd.read_csv(files.new_rows_path)[TARGETS[name]]
    outcome, measurements = goal.measure(predictor.predict(files.new_rows_path), labels)

    output_directory = context.scratch_directory / f"{run_name}-evaluation"
    _, new_verdict = evaluate_saved_model(
        predictor, run.path, {}, files.new_rows_path, None, None, output_directory
    )
    run_decision = _describe_decision(compute_run_verdict(run).decision, outcome)
    new_decision = _describe_decision(new_verdict.decision, outcome)
    return BenchmarkResult(
        workload=f"{name}: {' '.join(goal.overrides)}",
        baseline=f"the goal is {outcome}",
        comparison=f"run: {run_decision}; evaluate: {new_decision}",
        measurements=measurements,
    )


def _describe_decision(decision: str, outcome: str) -> str:
    if decision == UNDECIDED or outcome == MISSED_WITHIN_NOISE:
        return decision
    is_shipped = decision == SHIP
    is_goal_met = outcome == MET
    return f"{decision} (agrees)" if is_shipped == is_goal_met else f"{decision} (DISAGREES)"
