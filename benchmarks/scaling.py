"""How the time and the peak memory of complete commands scale with the input size."""

import subprocess
import sys
import time
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import pandas as pd

from benchmarks.context import BenchmarkContext, BenchmarkResult

# A child process inherits its parent's peak memory, so a small intermediate process launches the command.
PEAK_MEMORY_SCRIPT = """import resource, subprocess, sys
subprocess.run([sys.executable, "-m", "end2_lightning", *sys.argv[1:]], check=True, stdout=subprocess.DEVNULL)
usage = resource.getrusage(resource.RUSAGE_CHILDREN)
print(usage.ru_maxrss, usage.ru_utime + usage.ru_stime)"""
DATA_OVERRIDES = ["data=table", "data.path=rows.csv", "data.target=label"]
MODEL_OVERRIDES = ["net=mlp", "control=false"]
# The epoch counts are fixed, so that the number of steps is proportional to the number of rows.
TRAINING_OVERRIDES = [*DATA_OVERRIDES, "ensemble.epochs=10", "model.epochs=10", *MODEL_OVERRIDES]
FEATURE_COUNT = 16
BYTES_PER_GB = 1e9


@dataclass(frozen=True)
class ResourceUsage:
    """The wall-clock time of a command in `seconds`, its peak resident memory in `peak_gb`, and its `cpu_seconds`."""

    seconds: float
    peak_gb: float
    cpu_seconds: float

    def __str__(self) -> str:
        return f"{self.seconds:.1f} s, {self.peak_gb:.2f} GB"


def benchmark_scaling(context: BenchmarkContext) -> Iterator[BenchmarkResult]:
    """Measure training and prediction with ten times the reference number of rows, members or classes."""
    training_startup = _measure_training(context, row_count=100)
    training_reference = _measure_training(context)

    prediction_startup = _measure_prediction(context, row_count=10)
    prediction_reference = _measure_prediction(context, row_count=30_000)
    usage = _measure_prediction(context, row_count=300_000)
    yield _compare_usage(
        "`predict` on 300,000 rows", "30,000", usage, prediction_reference, prediction_startup
    )

    usage = _measure_training(context, row_count=100_000)
    yield _compare_usage(
        "A run with 100,000 rows", "10,000", usage, training_reference, training_startup
    )
    usage = _measure_training(context, member_count=50)
    yield _compare_usage("A run with 50 members", "5", usage, training_reference, training_startup)
    usage = _measure_training(context, class_count=100)
    yield _compare_usage(
        "A run with 100 classes", "10", usage, training_reference, training_startup
    )


def benchmark_memory(context: BenchmarkContext) -> Iterator[BenchmarkResult]:
    """Compare a run's peak memory with the size of its cached teacher outputs, which take 4 GB of disk."""
    write_synthetic_table(context, row_count=101_000, class_count=100)
    overrides = [
        *context.base_overrides,
        *DATA_OVERRIDES,
        *MODEL_OVERRIDES,
        "data.test_size=500",
        "data.validation_size=500",
        "ensemble.size=100",
        "auxiliary=none",
        "ensemble.epochs=1",
        "ensemble.batch_size=1024",
        "ensemble.holdout=0",
        "model.epochs=1",
    ]
    usage = measure_command(context, *overrides)
    output_paths = context.scratch_directory.glob("cache/*/outputs/*/*")
    cached_bytes = sum(path.stat().st_size for path in output_paths)
    cached_gb = cached_bytes / BYTES_PER_GB
    yield BenchmarkResult(
        workload="100 members × 100,000 rows × 100 classes",
        baseline="their cached outputs",
        comparison=f"{usage.peak_gb / cached_gb:.2f}× in memory",
        measurements=f"{usage.peak_gb:.2f} and {cached_gb:.2f} GB",
    )


def write_synthetic_table(context: BenchmarkContext, row_count: int, class_count: int) -> None:
    """Write `row_count` rows from `class_count` Gaussian clusters to `rows.csv` in `context.scratch_directory`."""
    generator = np.random.default_rng(0)
    labels = np.arange(row_count) % class_count
    class_means = generator.normal(size=(class_count, FEATURE_COUNT))
    noise = generator.normal(size=(row_count, FEATURE_COUNT))
    table = pd.DataFrame(class_means[labels] + noise).add_prefix("x")
    table["label"] = labels
    table.to_csv(context.scratch_directory / "rows.csv", index=False, float_format="%.4f")


def _measure_training(
    context: BenchmarkContext, row_count: int = 10_000, member_count: int = 5, class_count: int = 10
) -> ResourceUsage:
    """Measure a run with `member_count` members on `row_count` rows of `class_count` classes."""
    write_synthetic_table(context, row_count, class_count)
    run_overrides = [f"ensemble.size={member_count}", "refresh=all", "hydra.run.dir=run"]
    return measure_command(context, *context.base_overrides, *TRAINING_OVERRIDES, *run_overrides)


def _measure_prediction(context: BenchmarkContext, row_count: int) -> ResourceUsage:
    """Measure `predict` on `row_count` rows, with the model from the last call of `_measure_training`."""
    write_synthetic_table(context, row_count, class_count=10)
    return measure_command(
        context, "predict", "run=run", "input=rows.csv", "output=predictions.csv"
    )


def measure_command(context: BenchmarkContext, *arguments: str) -> ResourceUsage:
    """Run `end2` with `arguments` in `context.scratch_directory`, and return its resource usage."""
    command = [sys.executable, "-c", PEAK_MEMORY_SCRIPT, *arguments]
    start_time = time.perf_counter()
    process = subprocess.run(command, cwd=context.scratch_directory, capture_output=True, text=True)
    seconds = time.perf_counter() - start_time
    if process.returncode != 0:
        raise RuntimeError(process.stderr)
    peak_kibibytes, cpu_seconds = map(float, process.stdout.split())
    return ResourceUsage(seconds, 1024 * peak_kibibytes / BYTES_PER_GB, cpu_seconds)


def _compare_usage(
    workload: str,
    baseline: str,
    usage: ResourceUsage,
    reference: ResourceUsage,
    startup: ResourceUsage,
) -> BenchmarkResult:
    """Compare the `usage` of `workload` with the `reference` usage of `baseline`.

    `startup` is the usage of the same command on a minimal input. Its time would hide the scaling, so it is subtracted.
    """
    time_ratio = (usage.seconds - startup.seconds) / (reference.seconds - startup.seconds)
    memory_ratio = usage.peak_gb / reference.peak_gb
    return BenchmarkResult(
        workload=workload,
        baseline=baseline,
        comparison=f"{time_ratio:.1f}× the time excluding startup, {memory_ratio:.2f}× the memory",
        measurements=f"{usage}; baseline {reference}; startup {startup}",
    )
