"""The time of complete commands with an empty cache, optionally compared with `--baseline-commit`."""

import os
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import pandas as pd
from sklearn.datasets import load_breast_cancer

from benchmarks.context import BenchmarkContext, BenchmarkResult
from benchmarks.pretrained import build_photo_overrides, build_text_overrides
from benchmarks.scaling import TRAINING_OVERRIDES, write_synthetic_table

REPOSITORY_ROOT = Path(__file__).parents[1]
# Short runs are repeated and the fastest counts, as a temporary slowdown of the machine would dominate their time.
REPEAT_COUNTS = {"few_rows": 3, "cancer": 2}


class RunMeasurement(NamedTuple):
    """The wall-clock `seconds` and `cpu_seconds` of a run, and its student's test `error`. The fastest sorts first."""

    seconds: float
    cpu_seconds: float
    error: float


def benchmark_end_to_end(context: BenchmarkContext) -> Iterator[BenchmarkResult]:
    """Time complete runs of this checkout, interleaved with runs of `context.baseline_commit` if it is set."""
    baseline_checkout = None
    if context.baseline_commit is not None:
        baseline_checkout = context.scratch_directory / "baseline"
        clone_revision(context.baseline_commit, baseline_checkout)

    write_synthetic_table(context, row_count=100, class_count=10)
    cancer_table = load_breast_cancer(as_frame=True).frame
    cancer_table.to_csv(context.scratch_directory / "cancer.csv", index=False)
    cases = {
        "few_rows": [*TRAINING_OVERRIDES, "ensemble.size=5"],
        "cancer": ["data=table", "data.path=cancer.csv", "data.target=target"],
        "banking": build_text_overrides(context.data_directory / "text/banking"),
        "vegetables": build_photo_overrides(context.data_directory / "photos/vegetables"),
    }
    for name, overrides in context.select_cases(cases).items():
        yield _measure_case(context, name, overrides, baseline_checkout)


def clone_revision(revision: str, directory: Path) -> None:
    """Check out `revision` of this repository in the new `directory`."""
    # The clone has different branches, so the revision is resolved in this repository.
    resolve_command = [
        "git",
        "-C",
        REPOSITORY_ROOT,
        "rev-parse",
        "--verify",
        f"{revision}^{{commit}}",
    ]
    commit_hash = subprocess.check_output(resolve_command, text=True).strip()
    subprocess.run(["git", "clone", "-q", "--no-checkout", REPOSITORY_ROOT, directory], check=True)
    subprocess.run(["git", "-C", directory, "checkout", "-q", commit_hash], check=True)


def _measure_case(
    context: BenchmarkContext, name: str, overrides: list[str], baseline_checkout: Path | None
) -> BenchmarkResult:
    """Report the fastest run of the case `name` with `overrides`, in this checkout and in any `baseline_checkout`."""
    current_runs = []
    baseline_runs = []
    for repeat_index in range(REPEAT_COUNTS.get(name, 1)):
        run_name = f"{name}-{repeat_index}"
        if baseline_checkout is not None:
            baseline_run = measure_run(
                context, baseline_checkout, f"{run_name}-baseline", overrides
            )
            baseline_runs.append(baseline_run)
        current_run = measure_run(context, REPOSITORY_ROOT, f"{run_name}-current", overrides)
        current_runs.append(current_run)

    workload = f"A complete run, {name}"
    current = min(current_runs)
    if baseline_checkout is None:
        return BenchmarkResult(
            workload, measurements=f"{current.seconds:.0f} s; error {current.error:.2%}"
        )

    baseline = min(baseline_runs)
    times = f"{current.seconds:.0f} and {baseline.seconds:.0f} s"
    errors = f"error {current.error:.2%} and {baseline.error:.2%}"
    return BenchmarkResult(
        workload=workload,
        baseline=str(context.baseline_commit),
        comparison=f"{baseline.seconds / current.seconds:.2f}× as fast",
        measurements=f"{times}; {errors}",
    )


def measure_run(
    context: BenchmarkContext, checkout: Path, run_name: str, overrides: list[str]
) -> RunMeasurement:
    """Run the code in `checkout` with `overrides` and an empty cache, into `context.scratch_directory / run_name`."""
    output_directory = context.scratch_directory / run_name
    command = [
        sys.executable,
        "-m",
        "end2_lightning",
        *context.base_overrides,
        *overrides,
        f"hydra.run.dir='{output_directory}'",
        f"paths.cache='{output_directory}-cache'",
    ]
    environment = os.environ | {"PYTHONPATH": str(checkout / "src")}
    start_time = time.perf_counter()
    start_cpu_seconds = _get_child_cpu_seconds()
    subprocess.run(
        command,
        cwd=context.scratch_directory,
        env=environment,
        check=True,
        stdout=subprocess.DEVNULL,
    )
    seconds = time.perf_counter() - start_time
    cpu_seconds = _get_child_cpu_seconds() - start_cpu_seconds

    results = pd.read_csv(output_directory / "results.csv")
    is_student = results["method"] == "end2_matched"
    return RunMeasurement(seconds, cpu_seconds, results.loc[is_student, "error"].mean())


def _get_child_cpu_seconds() -> float:
    times = os.times()
    return times.children_user + times.children_system
