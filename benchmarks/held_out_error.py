"""The error that a run reports, compared with its actual error on new groups and on later rows."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

import numpy as np
import pandas as pd

from benchmarks.context import BenchmarkContext, BenchmarkResult
from end2_lightning import load
from end2_lightning.deployment.evaluation_result import load_evaluation_result
from end2_lightning.deployment.verdict import SHIP, compute_run_verdict

DRAW_COUNT = 5
MAX_TRAINING_ROW_COUNT = 4000
#: The first and the last training year of each draw of the turbine dataset.
TURBINE_YEARS = [(2011, 2012), (2011, 2013), (2011, 2014), (2012, 2013), (2012, 2014)]

#: The past rows, which a run trains on, and the future rows, which it never reads.
PastAndFuture = tuple[pd.DataFrame, pd.DataFrame]


@dataclass(frozen=True)
class ShiftCase:
    """A dataset on which a random split underestimates the future error.

    Attributes:
        create_split: Returns the past and the future rows, from the context and the index of a draw.
        target: The name of the target column.
        task: `classification` or `regression`.
    """

    create_split: Callable[[BenchmarkContext, int], PastAndFuture]
    target: str
    task: str


def split_by_group(
    name: str, group_column: str, context: BenchmarkContext, draw_index: int
) -> PastAndFuture:
    """Hold out 30% of the groups in `group_column` of the table `name`, with the seed `draw_index`."""
    rows = pd.read_csv(context.data_directory / "tables" / name / "all.csv")
    groups = rows[group_column].drop_duplicates()
    future_groups = groups.sample(frac=0.3, random_state=draw_index)
    is_future = rows[group_column].isin(future_groups)
    return rows[~is_future], rows[is_future]


def split_bike_by_time(context: BenchmarkContext, draw_index: int) -> PastAndFuture:
    """Return the first 50% to 90% of the bike dataset, depending on `draw_index`, and the next 10%."""
    rows = pd.read_csv(context.data_directory / "tables/bike/all.csv")
    past_fraction = 0.5 + 0.1 * draw_index
    past_end = int(len(rows) * past_fraction)
    future_end = past_end + len(rows) // 10
    return rows[:past_end], rows[past_end:future_end]


def split_turbine_by_year(context: BenchmarkContext, draw_index: int) -> PastAndFuture:
    """Return the years `TURBINE_YEARS[draw_index]` of the turbine dataset, and the following year."""
    rows = pd.read_csv(context.data_directory / "tables/turbine/all.csv")
    rows = rows.drop(columns="CO")
    first_year, last_year = TURBINE_YEARS[draw_index]
    is_past = rows["year"].between(first_year, last_year)
    is_future = rows["year"] == last_year + 1
    return rows[is_past], rows[is_future]


def generate_customers(context: BenchmarkContext, draw_index: int) -> PastAndFuture:
    """Generate customers with ten similar rows and one label each, from the seed `draw_index`.

    The label is a noisy function of the first two columns. The future has different customers.
    """
    customer_count = 1200
    rows_per_customer = 10
    past_row_count = 2000
    generator = np.random.default_rng(draw_index)
    customer_features = generator.normal(size=(customer_count, 6))
    label_noise = generator.normal(0, 2, customer_count)
    scores = customer_features[:, 0] + customer_features[:, 1] + label_noise

    customer_ids = np.arange(customer_count).repeat(rows_per_customer)
    features = customer_features[customer_ids]
    features += generator.normal(0, 0.1, features.shape)
    rows = pd.DataFrame(features, columns=list("abcdef"))
    rows["customer"] = customer_ids
    rows["churned"] = scores[customer_ids] > 0
    return rows[:past_row_count], rows[past_row_count:]


def generate_drifting_rows(context: BenchmarkContext, draw_index: int) -> PastAndFuture:
    """Generate a year and the next 60 days from the seed `draw_index`. The class boundary rotates by π per year."""
    past_day_count = 365
    future_day_count = 60
    rows_per_day = 8
    generator = np.random.default_rng(draw_index)
    days = np.arange(past_day_count + future_day_count).repeat(rows_per_day)
    features = generator.normal(size=(len(days), 4))
    label_noise = generator.normal(0, 0.2, len(days))

    rows = pd.DataFrame(features, columns=list("abcd"))
    angles = np.pi * days / past_day_count
    scores = np.cos(angles) * rows["a"] + np.sin(angles) * rows["b"]
    dates = np.datetime64("2024-01-01") + days
    rows["date"] = dates.astype(str)
    rows["paid"] = scores + label_noise > 0
    is_past = days < past_day_count
    return rows[is_past], rows[~is_past]


def oversample_telco(context: BenchmarkContext, draw_index: int) -> PastAndFuture:
    """Split the telco dataset with the seed `draw_index`, and triple the positive rows of the past."""
    past_row_count = 1500
    rows = pd.read_csv(context.data_directory / "tables/telco/train.csv")
    rows = rows.sample(frac=1, random_state=draw_index)
    past = rows[:past_row_count]
    positive_rows = past[past["Churn"] == "Yes"]
    oversampled_past = pd.concat([past, positive_rows, positive_rows])
    return oversampled_past, rows[past_row_count:]


SHIFT_CASES = {
    "mice": ShiftCase(partial(split_by_group, "mice", "mouse"), "class", "classification"),
    "parkinsons": ShiftCase(
        partial(split_by_group, "parkinsons", "subject"), "total_UPDRS", "regression"
    ),
    "bike": ShiftCase(split_bike_by_time, "cnt", "regression"),
    "turbine": ShiftCase(split_turbine_by_year, "NOX", "regression"),
    "customers": ShiftCase(generate_customers, "churned", "classification"),
    "drifting": ShiftCase(generate_drifting_rows, "paid", "classification"),
    "oversampled": ShiftCase(oversample_telco, "Churn", "classification"),
}


def benchmark_held_out_error(context: BenchmarkContext) -> Iterator[BenchmarkResult]:
    """Compare the reported and the future error or RMSE, with neither `data.group` nor `data.time` set."""
    for name in context.select_cases(SHIFT_CASES):
        records = [_measure_draw(context, name, draw_index) for draw_index in range(DRAW_COUNT)]
        draws = pd.DataFrame(records)
        means = draws.mean()
        error_ratios = draws["reported_error"] / draws["actual_error"]
        measurements = [
            f"the interval contains the actual error in {draws['is_in_interval'].sum()} of {DRAW_COUNT}",
            f"coverage {means['coverage']:.0%}",
            f"drift reported in {draws['reports_drift'].sum()}",
            f"Ship in {draws['is_shipped'].sum()}",
        ]
        yield BenchmarkResult(
            workload=f"{name}: reported {means['reported_error']:.3g}",
            baseline=f"actual {means['actual_error']:.3g}; random split {means['random_split_error']:.3g}",
            comparison=f"{error_ratios.mean():.2f}",
            measurements="; ".join(measurements),
        )


def write_training_file(
    context: BenchmarkContext, name: str, past: pd.DataFrame, case: ShiftCase
) -> list[str]:
    """Write a sample of the past rows to a file, in their original order.

    Args:
        context: Supplies the scratch directory.
        name: The stem of the file name.
        past: The rows, of which at most `MAX_TRAINING_ROW_COUNT` are written.
        case: Supplies the target and the task.

    Returns:
        The config overrides of a run on the file.
    """
    path = context.scratch_directory / f"{name}.csv"
    row_count = min(len(past), MAX_TRAINING_ROW_COUNT)
    sample = past.reset_index(drop=True).sample(row_count, random_state=0)
    sample.sort_index().to_csv(path, index=False)
    return [
        "data=table",
        f"data.path='{path}'",
        f"data.target={case.target}",
        f"data.task={case.task}",
        "control=false",
    ]


def _measure_draw(context: BenchmarkContext, name: str, draw_index: int) -> dict[str, float | bool]:
    """Train on the draw `draw_index` of `SHIFT_CASES[name]`, and return its reported and future metrics."""
    case = SHIFT_CASES[name]
    past, future = case.create_split(context, draw_index)
    run_name = f"{name}-{draw_index}"
    overrides = write_training_file(context, run_name, past, case)
    run = context.run_experiment(run_name, *overrides, "calibration.coverage=0.9")

    inputs = future.drop(columns=case.target)
    labels = future[case.target].to_numpy()
    predictions = load(run.path).predict(inputs)
    if case.task == "regression":
        actual_error, coverage = _score_regression(predictions, labels)
    else:
        actual_error, coverage = _score_classification(predictions, labels)

    estimate = load_evaluation_result(run).model.get_losses().estimate
    verdict = compute_run_verdict(run)
    random_split_error = run.record.holdout.random_split_score
    if not random_split_error:
        random_split_error = np.nan
    return {
        "reported_error": estimate.mean,
        "actual_error": actual_error,
        "random_split_error": random_split_error,
        "is_in_interval": estimate.lower_bound <= actual_error <= estimate.upper_bound,
        "coverage": coverage,
        "reports_drift": any(finding.code == "drift" for finding in verdict.findings),
        "is_shipped": verdict.decision == SHIP,
    }


def _score_regression(predictions: pd.DataFrame, labels: np.ndarray) -> tuple[float, float]:
    """Return the RMSE of `predictions` for `labels` [N], and the coverage of the prediction intervals."""
    residuals = predictions["prediction"].to_numpy() - labels
    rmse = np.sqrt(np.mean(residuals**2))
    is_covered = (predictions["lower"] <= labels) & (labels <= predictions["upper"])
    return rmse, np.mean(is_covered)


def _score_classification(predictions: pd.DataFrame, labels: np.ndarray) -> tuple[float, float]:
    """Return the error rate of `predictions` for `labels` [N], and the coverage of the prediction sets."""
    predicted_labels = predictions["prediction"].astype(str).to_numpy()
    error_rate = np.mean(predicted_labels != labels.astype(str))
    is_covered = []
    for label, prediction_set in zip(labels, predictions["prediction_set"], strict=True):
        is_covered.append(str(label) in prediction_set.split("|"))
    return error_rate, np.mean(is_covered)
