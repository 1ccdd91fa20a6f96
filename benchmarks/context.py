"""The options, timers and result type that all benchmarks share."""

import contextlib
import io
import json
import math
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch

from end2_lightning.artifacts.run_directory import RunDirectory
from end2_lightning.cache.store import Cache
from end2_lightning.experiment.plan import ExperimentPlan
from end2_lightning.hydra_app.compose import compose_config
from end2_lightning.train import prepare_experiment_from_config, run_experiment


class BenchmarkResult(NamedTuple):
    """One formatted row of the result table.

    Attributes:
        workload: What was measured.
        baseline: What it is compared with.
        comparison: The outcome of the comparison, usually a ratio.
        measurements: The raw values.
    """

    workload: str
    baseline: str = ""
    comparison: str = ""
    measurements: str = ""


@dataclass(frozen=True)
class TableDataset:
    """A real table.

    Attributes:
        directory: Contains `train.csv` and `test.csv`. Its name is the dataset's name.
        target: The name of the target column.
        task: `classification` or `regression`.
    """

    directory: Path
    target: str
    task: str

    @property
    def name(self) -> str:
        return self.directory.name

    @property
    def train_path(self) -> Path:
        return self.directory / "train.csv"

    @property
    def test_path(self) -> Path:
        return self.directory / "test.csv"


@dataclass(frozen=True)
class BenchmarkContext:
    """The options and directories of one benchmark.

    Attributes:
        device: `cpu` or `cuda`.
        data_directory: The directory of the datasets.
        scratch_directory: A temporary directory, which is deleted after the benchmark.
        cache_directory: The cache of the models whose training is not timed.
        user_overrides: The config overrides from `--set`.
        dataset_names: The datasets from `--only`. If empty, all datasets are used.
        seeds: The seeds of the generated tables.
        baseline_commit: The git revision that the end-to-end benchmark compares with, if any.
    """

    device: str
    data_directory: Path
    scratch_directory: Path
    cache_directory: Path
    user_overrides: list[str]
    dataset_names: list[str]
    seeds: range = range(200)
    baseline_commit: str | None = None

    @property
    def base_overrides(self) -> list[str]:
        """The config overrides that select the device and the data directory."""
        trainer = "cpu" if self.device == "cpu" else "gpu"
        return [f"trainer={trainer}", f"paths.data='{self.data_directory}'"]

    def is_selected(self, dataset_name: str) -> bool:
        """Return whether `--only` selects `dataset_name`."""
        return not self.dataset_names or dataset_name in self.dataset_names

    def select_cases[Case](self, cases: dict[str, Case]) -> dict[str, Case]:
        """Return the `cases` whose names `--only` selects."""
        return {name: case for name, case in cases.items() if self.is_selected(name)}

    def list_tables(self) -> list[TableDataset]:
        """Return the selected tables among those in `tables/tables.json` under the data directory."""
        tables_directory = self.data_directory / "tables"
        index_path = tables_directory / "tables.json"
        index = json.loads(index_path.read_text())
        tables = []
        for name, metadata in self.select_cases(index).items():
            table = TableDataset(tables_directory / name, metadata["target"], metadata["task"])
            tables.append(table)
        return tables

    def prepare_plan(self, *overrides: str, use_cache: bool = False) -> ExperimentPlan:
        """Plan an experiment with `overrides`. It has the shared cache if `use_cache`, and otherwise an empty one."""
        cache_directory = self.cache_directory
        if not use_cache:
            cache_directory = Path(tempfile.mkdtemp(dir=self.scratch_directory))
        cache = Cache(cache_directory)
        config = compose_config([*self.base_overrides, *self.user_overrides, *overrides])
        return prepare_experiment_from_config(config, cache)

    def run_experiment(self, name: str, *overrides: str) -> RunDirectory:
        """Run an experiment with `overrides`, and return its output directory, `scratch_directory / name`."""
        plan = self.prepare_plan(*overrides, use_cache=True)
        output_directory = self.scratch_directory / name
        self.time_call(partial(run_experiment, plan, output_directory))
        return RunDirectory(output_directory)

    def time_call[Result](self, function: Callable[[], Result]) -> tuple[float, Result]:
        """Call `function` with stdout suppressed, and return the elapsed seconds and its return value."""
        with contextlib.redirect_stdout(io.StringIO()):
            start_time = time.perf_counter()
            result = function()
        if self.device == "cuda":
            torch.cuda.synchronize()
        return time.perf_counter() - start_time, result

    def measure_min_seconds(
        self, repeat_count: int, *functions: Callable[[], object]
    ) -> list[float]:
        """Return the minimum time of each of `functions` over `repeat_count` calls.

        The calls are interleaved, so that a temporary slowdown of the machine affects all functions.
        """
        min_seconds = [math.inf] * len(functions)
        for _ in range(repeat_count):
            for index, function in enumerate(functions):
                seconds = self.time_call(function)[0]
                min_seconds[index] = min(min_seconds[index], seconds)
        return min_seconds
