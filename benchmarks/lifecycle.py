"""The CPU time and the peak memory of `end2 calibrate`, `end2 compare` and `end2 evaluate`."""

import resource
from collections.abc import Iterator
from dataclasses import dataclass

import pandas as pd

from benchmarks.context import BenchmarkContext, BenchmarkResult
from benchmarks.scaling import DATA_OVERRIDES, measure_command, write_synthetic_table

#: The numbers of training rows and of new rows, by case.
ROW_COUNTS = {"small": (1000, 500), "large": (100_000, 300_000)}
# Training is not timed, so it is short.
TRAINING_OVERRIDES = [
    *DATA_OVERRIDES,
    "teacher=networks",
    "net=mlp",
    "control=false",
    "auxiliary=none",
    "ensemble.size=3",
    "ensemble.steps=200",
    "ensemble.min_epochs=1",
    "model.steps=200",
    "model.min_epochs=1",
]
NEW_SETTINGS = ["decision.max_error=0.02", "decision.miss_cost={0:5}", "calibration.coverage=0.9"]


@dataclass(frozen=True)
class CommandCost:
    """The `cpu_seconds` of a command, including its imports, and its peak resident memory in `peak_gb`."""

    cpu_seconds: float
    peak_gb: float

    def __str__(self) -> str:
        return f"{self.cpu_seconds:.1f} CPU-s, {self.peak_gb:.2f} GB"


def benchmark_lifecycle(context: BenchmarkContext) -> Iterator[BenchmarkResult]:
    """Compare `calibrate` with a fully cached rerun, and `compare` and `evaluate` with `predict` on the same rows."""
    for training_count, new_count in context.select_cases(ROW_COUNTS).values():
        write_tables(context, training_count, new_count)
        run_arguments = [*context.base_overrides, *TRAINING_OVERRIDES]
        measure_command(context, *run_arguments, "hydra.run.dir=old")

        rerun = _measure_cost(context, *run_arguments, *NEW_SETTINGS, "hydra.run.dir=rerun")
        cost = _measure_cost(context, "calibrate", "run=old", "output=new", *NEW_SETTINGS)
        yield _compare_costs(f"`calibrate`, {training_count:,} rows", "a cached rerun", cost, rerun)

        predict = _measure_cost(
            context, "predict", "run=new", "input=new.csv", "output=predictions.csv"
        )
        commands = {"compare": ["baseline=old"], "evaluate": []}
        for command, arguments in commands.items():
            cost = _measure_cost(
                context, command, "run=new", *arguments, "input=new.csv", f"output={command}"
            )
            yield _compare_costs(f"`{command}`, {new_count:,} rows", "`predict`", cost, predict)


def write_tables(context: BenchmarkContext, training_count: int, new_count: int) -> None:
    """Write `training_count` rows to rows.csv, and `new_count` others of the same distribution to new.csv."""
    write_synthetic_table(context, training_count + new_count, class_count=10)
    training_path = context.scratch_directory / "rows.csv"
    table = pd.read_csv(training_path, dtype=str)
    table[:training_count].to_csv(training_path, index=False)
    table[training_count:].to_csv(context.scratch_directory / "new.csv", index=False)


def _measure_cost(context: BenchmarkContext, *arguments: str) -> CommandCost:
    start_seconds = _get_child_cpu_seconds()
    usage = measure_command(context, *arguments)
    return CommandCost(_get_child_cpu_seconds() - start_seconds, usage.peak_gb)


def _get_child_cpu_seconds() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def _compare_costs(
    workload: str, baseline: str, cost: CommandCost, baseline_cost: CommandCost
) -> BenchmarkResult:
    ratio = cost.cpu_seconds / baseline_cost.cpu_seconds
    return BenchmarkResult(
        workload, baseline, f"{ratio:.2f}× the CPU time", f"{cost}; baseline {baseline_cost}"
    )
