"""The acceptance rate of `decision.max_error` and the cost of `decision.miss_cost`, on unseen rows."""

from collections.abc import Iterator

import numpy as np
import pandas as pd

from benchmarks.context import BenchmarkContext, BenchmarkResult, TableDataset
from benchmarks.held_out_error import DRAW_COUNT, SHIFT_CASES, write_training_file
from end2_lightning import load

MAX_ERROR = 0.02
MISS_COST = 10
#: The decision overrides for the datasets with groups or time. They are too hard for `MAX_ERROR`.
SHIFT_CASE_OVERRIDES = {
    "mice": ["decision.max_error=0.1"],
    "bike": ["decision.max_error=0.1", "decision.tolerance=50"],
}


def benchmark_decisions(context: BenchmarkContext) -> Iterator[BenchmarkResult]:
    """Compare decision rules that are fitted on the training file with oracle thresholds from the test rows."""
    for table in context.list_tables():
        if table.task != "classification":
            continue
        test = pd.read_csv(table.test_path)
        yield _measure_acceptance(context, table, test)
        labels = test[table.target].astype(str)
        if labels.nunique() == 2:
            yield _measure_cost(context, table, test)

    for name in context.select_cases(SHIFT_CASE_OVERRIDES):
        for draw_index in range(DRAW_COUNT):
            yield _measure_acceptance_under_shift(context, name, draw_index)


def _measure_acceptance(
    context: BenchmarkContext, table: TableDataset, test: pd.DataFrame
) -> BenchmarkResult:
    """Train on `table` with `MAX_ERROR`, and report which rows of `test` the model and its ONNX file accept."""
    run = context.run_experiment(
        table.name, *_build_overrides(table), f"decision.max_error={MAX_ERROR}"
    )
    model = load(run.path)
    predictions = model.predict(test)
    labels = test[table.target].astype(str)
    is_wrong = predictions["prediction"].astype(str) != labels
    confidence_rate = _compute_oracle_acceptance_rate(-predictions["confidence"], is_wrong)
    knowledge_rate = _compute_oracle_acceptance_rate(predictions["knowledge_uncertainty"], is_wrong)

    onnx_path = context.scratch_directory / f"{table.name}.onnx"
    model.export(onnx_path, inputs="columns")
    onnx_predictions = load(onnx_path).predict(test)
    is_mismatch = onnx_predictions["accept"] != predictions["accept"]

    acceptance = _format_acceptance(predictions["accept"], is_wrong)
    return BenchmarkResult(
        workload=f"{table.name}: accepted at {MAX_ERROR:.0%}",
        baseline=f"oracle thresholds on confidence {confidence_rate:.1%}, on knowledge {knowledge_rate:.1%}",
        measurements=f"{acceptance}; ONNX differs on {is_mismatch.sum()}",
    )


def _compute_oracle_acceptance_rate(risks: pd.Series, is_wrong: pd.Series) -> float:
    """Return the largest fraction of rows with the lowest `risks` [N] whose mean `is_wrong` [N] is within the limit."""
    sorted_is_wrong = is_wrong.iloc[risks.argsort()]
    cumulative_errors = sorted_is_wrong.expanding().mean()
    is_within_limit = cumulative_errors.to_numpy() <= MAX_ERROR
    is_accepted = np.maximum.accumulate(is_within_limit[::-1])
    return float(is_accepted.mean())


def _measure_cost(
    context: BenchmarkContext, table: TableDataset, test: pd.DataFrame
) -> BenchmarkResult:
    """Train on the binary `table` with `MISS_COST` for the minority class, and report the mean cost on `test`."""
    labels = test[table.target].astype(str)
    minority_class = labels.value_counts().idxmin()
    cost_override = f"decision.miss_cost={{{minority_class}:{MISS_COST}}}"
    run = context.run_experiment(f"{table.name}-cost", *_build_overrides(table), cost_override)
    predictions = load(run.path).predict(test)

    is_positive = labels == minority_class
    is_predicted_positive = predictions["prediction"].astype(str) == minority_class
    is_false_negative = is_positive & ~is_predicted_positive
    is_false_positive = is_predicted_positive & ~is_positive
    row_costs = MISS_COST * is_false_negative + is_false_positive
    cost = row_costs.mean()
    oracle_cost = _compute_oracle_cost(predictions[f"p_{minority_class}"], is_positive)
    return BenchmarkResult(
        workload=f"{table.name}: cost",
        baseline="the oracle threshold",
        comparison=f"{cost / oracle_cost:.3f}",
        measurements=f"{cost:.4f}, {oracle_cost:.4f}",
    )


def _compute_oracle_cost(probabilities: pd.Series, is_positive: pd.Series) -> float:
    """Return the lowest mean cost of any threshold on `probabilities` [N], for the labels `is_positive` [N]."""
    order = np.argsort(-probabilities)
    sorted_is_positive = is_positive.to_numpy()[order]
    false_negative_counts = sorted_is_positive.sum() - sorted_is_positive.cumsum()
    false_positive_counts = np.cumsum(~sorted_is_positive)
    total_costs = MISS_COST * false_negative_counts + false_positive_counts
    return total_costs.min() / len(is_positive)


def _measure_acceptance_under_shift(
    context: BenchmarkContext, name: str, draw_index: int
) -> BenchmarkResult:
    """Report which future rows are accepted in the draw `draw_index` of `SHIFT_CASES[name]`."""
    case = SHIFT_CASES[name]
    past, future = case.create_split(context, draw_index)
    data_overrides = write_training_file(context, name, past, case)
    decision_overrides = SHIFT_CASE_OVERRIDES[name]
    run = context.run_experiment(f"{name}-{draw_index}", *data_overrides, *decision_overrides)

    inputs = future.drop(columns=case.target)
    labels = future[case.target]
    predictions = load(run.path).predict(inputs)
    tolerance = run.config.decision.tolerance
    if tolerance:
        residuals = predictions["prediction"] - labels
        is_wrong = residuals.abs() > tolerance
    else:
        is_wrong = predictions["prediction"] != labels
    return BenchmarkResult(
        workload=f"{name}, draw {draw_index}: accepted",
        baseline=" ".join(decision_overrides),
        measurements=_format_acceptance(predictions["accept"], is_wrong),
    )


def _build_overrides(table: TableDataset) -> list[str]:
    return [
        "data=table",
        f"data.path='{table.train_path}'",
        "control=false",
        f"data.target='{table.target}'",
    ]


def _format_acceptance(is_accepted: pd.Series, is_wrong: pd.Series) -> str:
    accepted_error = is_wrong[is_accepted].mean()
    return f"{is_accepted.mean():.1%}, of which {accepted_error:.2%} are wrong"
