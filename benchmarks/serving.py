"""The latency from raw rows to all columns of `predict`, compared with an ensemble of scikit-learn pipelines."""

import math
import subprocess
import sys
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import numpy as np
import onnxruntime
import pandas as pd
from numpy.typing import ArrayLike
from sklearn.compose import make_column_transformer
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.pipeline import Pipeline, make_pipeline
from sklearn.preprocessing import OneHotEncoder

from benchmarks.context import BenchmarkContext, BenchmarkResult
from end2_lightning import load

TARGET = "income"
PIPELINE_COUNT = 5
LARGE_BATCH_SIZE = 100_000
BURST_COUNT = 3
CALLS_PER_BURST = 20
# The latency does not depend on the weights, so the training is minimal.
SHORT_TRAINING_OVERRIDES = [
    "net=tabular",
    "data.scaling=quantile",
    "ensemble.size=2",
    "ensemble.epochs=1",
    "model.epochs=1",
]


class ColumnSession:
    """Runs the ONNX file at `path`, which was exported with `inputs="columns"`, directly in onnxruntime."""

    def __init__(self, path: Path) -> None:
        self.session = onnxruntime.InferenceSession(path)
        self.output_names = [output.name for output in self.session.get_outputs()]
        self.input_dtypes = {}
        for graph_input in self.session.get_inputs():
            is_text = "string" in graph_input.type
            self.input_dtypes[graph_input.name] = object if is_text else np.float32

    def predict(self, columns: dict[str, ArrayLike]) -> list[np.ndarray]:
        """Return the outputs for `columns`, which holds scalars or arrays [N], in the order of `output_names`."""
        inputs = {}
        for name, dtype in self.input_dtypes.items():
            inputs[name] = np.array(columns[name], dtype, ndmin=1)
        return self.session.run(None, inputs)


def benchmark_requests(context: BenchmarkContext) -> Iterator[BenchmarkResult]:
    """Time predictions on the adult dataset from the bundle, from its ONNX file and from the command line."""
    directory = context.data_directory / "tables/adult"
    train = pd.read_csv(directory / "train.csv")
    test = pd.read_csv(directory / "test.csv").drop(columns=TARGET)
    pipelines = [_fit_pipeline(train, seed) for seed in range(PIPELINE_COUNT)]
    model = load(train_student(context, directory / "train.csv"))
    onnx_path = context.scratch_directory / "model.onnx"
    model.export(onnx_path, inputs="columns")
    session = ColumnSession(onnx_path)

    def predict_baseline(rows: pd.DataFrame) -> list[np.ndarray]:
        return [pipeline.predict_proba(rows) for pipeline in pipelines]

    row = test.iloc[0].to_dict()
    baseline_seconds, bundle_seconds, onnx_seconds = _measure_burst_latencies(
        context,
        partial(predict_baseline, test[:1]),
        partial(model.predict, row),
        partial(session.predict, row),
    )
    yield _compare_latency(
        "One adult row as a dict, from the bundle", bundle_seconds, baseline_seconds
    )
    yield _compare_latency(
        "The same row, `inputs=columns` in onnxruntime", onnx_seconds, baseline_seconds
    )

    row_indices = np.arange(LARGE_BATCH_SIZE) % len(test)
    batch = test.iloc[row_indices]
    bundle_seconds, baseline_seconds = context.measure_min_seconds(
        3, partial(model.predict, batch), partial(predict_baseline, batch)
    )
    yield _compare_latency(
        f"{LARGE_BATCH_SIZE:,} adult rows in a DataFrame", bundle_seconds, baseline_seconds
    )
    yield _measure_command_latency(context, onnx_path, test)

    output_arrays = session.predict(dict(test.items()))
    onnx_outputs = dict(zip(session.output_names, output_arrays, strict=True))
    yield _compare_outputs(onnx_outputs, model.predict(test))


def _fit_pipeline(train: pd.DataFrame, seed: int) -> Pipeline:
    """Fit a one-hot encoder and a gradient-boosting classifier with `seed` on `train`."""
    inputs = train.drop(columns=TARGET)
    categorical_columns = list(inputs.select_dtypes(exclude="number"))
    encoder = OneHotEncoder(handle_unknown="ignore", sparse_output=False)
    transformer = make_column_transformer((encoder, categorical_columns), remainder="passthrough")
    classifier = HistGradientBoostingClassifier(random_state=seed)
    return make_pipeline(transformer, classifier).fit(inputs, train[TARGET])


def train_student(context: BenchmarkContext, train_path: Path) -> Path:
    """Train a student on the file `train_path` in a subprocess, and return the run's output directory."""
    overrides = [
        *context.base_overrides,
        "data=table",
        f"data.path='{train_path}'",
        f"data.target={TARGET}",
        "hydra.run.dir=run",
        *SHORT_TRAINING_OVERRIDES,
    ]
    _run_python(context, "-m", "end2_lightning", *overrides)
    return context.scratch_directory / "run"


def _run_python(context: BenchmarkContext, *arguments: str) -> None:
    command = [sys.executable, *arguments]
    subprocess.run(command, cwd=context.scratch_directory, check=True, stdout=subprocess.DEVNULL)


def _measure_burst_latencies(
    context: BenchmarkContext, *functions: Callable[[], object]
) -> list[float]:
    """Return the minimum seconds of each of `functions`, when called in bursts as in a busy service.

    Interleaving single calls would evict each function's data from the CPU caches.
    """
    min_seconds = [math.inf] * len(functions)
    for _ in range(BURST_COUNT):
        for index, function in enumerate(functions):
            (seconds,) = context.measure_min_seconds(CALLS_PER_BURST, function)
            min_seconds[index] = min(min_seconds[index], seconds)
    return min_seconds


def _compare_latency(workload: str, seconds: float, baseline_seconds: float) -> BenchmarkResult:
    return BenchmarkResult(
        workload=workload,
        baseline="five boosting pipelines",
        comparison=f"{baseline_seconds / seconds:.1f}× as fast",
        measurements=f"{1000 * seconds:.2f} and {1000 * baseline_seconds:.2f} ms",
    )


def _measure_command_latency(
    context: BenchmarkContext, onnx_path: Path, test: pd.DataFrame
) -> BenchmarkResult:
    """Compare `end2 predict` with the model `onnx_path` on ten rows of `test` with the time of its imports."""
    test[:10].to_csv(context.scratch_directory / "input.csv", index=False)
    arguments = ["predict", f"run={onnx_path}", "input=input.csv", "output=predictions.csv"]
    import_statement = "import pandas, onnxruntime"
    run_command = partial(_run_python, context, "-m", "end2_lightning", *arguments)
    run_imports = partial(_run_python, context, "-c", import_statement)
    command_seconds, import_seconds = context.measure_min_seconds(5, run_command, run_imports)
    return BenchmarkResult(
        workload="`end2 predict run=model.onnx` on ten rows",
        baseline=f"`{import_statement}`",
        comparison=f"{command_seconds / import_seconds:.2f}× the time",
        measurements=f"{command_seconds:.2f} and {import_seconds:.2f} s",
    )


def _compare_outputs(
    onnx_outputs: dict[str, np.ndarray], expected: pd.DataFrame
) -> BenchmarkResult:
    """Report the differences between `onnx_outputs` and the bundle's predictions, `expected`."""
    expected_probabilities = expected.filter(regex="^p_").to_numpy()
    differences = [onnx_outputs["probabilities"] - expected_probabilities]
    for name in expected.select_dtypes(float):
        if name in onnx_outputs:
            differences.append(onnx_outputs[name] - expected[name].to_numpy())
    max_difference = max(np.abs(difference).max() for difference in differences)

    mismatch_count = 0
    for name in ("prediction", "is_ood", "ood_reason"):
        is_mismatch = onnx_outputs[name] != expected[name]
        mismatch_count += int(is_mismatch.sum())
    return BenchmarkResult(
        workload=f"`inputs=columns` on {len(expected):,} adult test rows",
        baseline="`predict`",
        comparison=f"within {max_difference:.0e}",
        measurements=f"{mismatch_count} labels, OOD flags or OOD reasons differ",
    )
