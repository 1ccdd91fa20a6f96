"""Tiny configurations, and helpers that run the command line in a subprocess, in this process, or stage by stage."""

import contextlib
import io
import json
import os
import re
import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

import numpy as np
import pandas as pd
import pytest
from hydra._internal.hydra import Hydra

from end2_lightning.cache.store import Cache
from end2_lightning.cli.main import COMMANDS, main
from end2_lightning.hydra_app.compose import compose_config
from end2_lightning.sweeps.lifecycle import SweepStartCallback
from end2_lightning.teachers.ensemble import train_ensembles
from end2_lightning.train import prepare_experiment_from_config
from end2_lightning.utils.errors import UserError

ROOT = Path(__file__).parents[1]
SMALL_DATA = [
    "data.train_size=240",
    "data.validation_size=60",
    "data.test_size=99",
    "data.error_limit=null",
]
# The default spiral dataset, with few rows and short training.
TINY = [
    *SMALL_DATA,
    "ensemble.size=3",
    "ensemble.epochs=2",
    "model.epochs=2",
    "evaluation.map_points=8",
]
# Short training on a table, with the default number of folds.
TINY_FOLDS = [
    "ensemble.size=2",
    "auxiliary.synthetic_rows=500",
    "control=false",
    "ensemble.steps=30",
    "ensemble.min_epochs=1",
    "model.steps=30",
    "model.min_epochs=1",
]
# The default teacher and cross-validation, with short training.
TINY_TABLE = [*TINY_FOLDS, "data.folds=2"]
# For tests that need a teacher of networks, one validation set, or no table.
TINY_HOLDOUT = [*TINY_FOLDS, "teacher=networks", "data.validation_size=0.1"]
# The settings with which the fixtures and the recorded values of tables were made. CHANGELOG.md lists them for users.
RECORDED_TABLE_TRAINING = [
    "net.dropout=0.05",
    "student_net.dropout=0.0",
    "model.optimizer=adamw",
    "model.lr=0.01",
    "model.batch_size=256",
]
TINY_IMAGES = ["data.validation_size=20", "ensemble.size=2", "ensemble.epochs=1", "model.epochs=1"]
SUBPROCESS_TIMEOUT_SECONDS = 400
FIGURE_FUNCTION_PATHS = (
    "end2_lightning.reporting.run_report._make_plots",
    "end2_lightning.reporting.run_report.make_error_analysis_plots",
    "end2_lightning.sweeps.report.make_sweep_plots",
)


def make_loans_table(row_count, seed=0):
    """Return a synthetic table with every column type. The target `repaid` depends on `income` and `city`."""
    generator = np.random.default_rng(seed)
    row_indices = np.arange(row_count)
    incomes = generator.normal(4000, 900, row_count).round(2)
    cities = generator.choice(["Bern", "Genève", "Zürich"], row_count)
    room_counts = generator.integers(1, 6, row_count)
    is_owner = generator.random(row_count) < 0.5
    opening_dates = np.datetime64("2021-01-01") + generator.integers(0, 900, row_count)
    scores = incomes + 1500 * (cities == "Bern") + generator.normal(0, 200, row_count)
    columns = {
        "loan_id": 1000 + row_indices,
        "income": np.where(row_indices % 10 == 3, np.nan, incomes),
        "rooms": room_counts,
        "city": cities,
        "owner": is_owner,
        "opened": opening_dates.astype(str),
        "repaid": np.where(scores > 4400, "yes", "no"),
    }
    return pd.DataFrame(columns)


@contextlib.contextmanager
def raises_user_error(code, match=None):
    """Expect a UserError with this `code`, whose message matches the pattern `match`."""
    with pytest.raises(UserError, match=match) as raised:
        yield raised
    assert raised.value.code == code, str(raised.value)


def disable_figures(monkeypatch):
    """Make reports contain only tables. Drawing figures would take most of a test's time."""
    for function_path in FIGURE_FUNCTION_PATHS:
        monkeypatch.setattr(function_path, lambda *_: [])


def skip_mode_lookup(command):
    """Skip Hydra's first composition, which only reads `hydra.mode`, unless `command` may set that key."""
    command_line = " ".join(command)
    if any(name in command_line for name in ("experiment", "hydra.mode", "--config", "-cd")):
        return contextlib.nullcontext()
    return mock.patch.object(Hydra, "get_mode", return_value=None)


def read_report_table(run, name):
    """Return the Markdown table `name` of the sweep `run`, as a DataFrame of strings."""
    text = (run.directory / "tables" / f"{name}.md").read_text("utf-8")
    table_rows = []
    for line in text.splitlines():
        if line.startswith("|"):
            cells = line[2:-2].split(" | ")  # without the leading "| " and the trailing " |"
            table_rows.append([cell.strip() for cell in cells])
    header, _separator, *body = table_rows
    return pd.DataFrame(body, columns=header)


def commit_repository_copy(directory):
    """Commit the checkout's packaged files to a new repository in `directory`, and return its URL for pip."""
    for name in ("src", "conf", "packaging"):
        shutil.copytree(ROOT / name, directory / name)
    for name in ("pyproject.toml", "README.md", ".gitignore"):
        shutil.copy(ROOT / name, directory)

    author_options = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    subprocess.run(["git", "init", "-q"], cwd=directory, check=True)
    subprocess.run(["git", "add", "."], cwd=directory, check=True)
    subprocess.run(["git", *author_options, "commit", "-qm", "Test"], cwd=directory, check=True)
    return f"git+{directory.as_uri()}"


def merge_overrides(*overrides):
    """Return `overrides` with only the last override of each key."""
    overrides_by_key = {}
    for override in overrides:
        key = override.partition("=")[0]
        overrides_by_key[key] = override
    return list(overrides_by_key.values())


#: The lines of the progress display, whose number depends on the speed of the machine.
PROGRESS_LINE_PATTERN = re.compile(r"^\[[\d:]+\] .*\n", re.MULTILINE)


@dataclass
class CommandResult:
    """The result of one command.

    Attributes:
        directory: The command's output directory.
        error_code: The code of the UserError, if the command raised one in this process.
        progress_lines: The lines of the progress display, which are removed from `stdout` and `stderr`.
    """

    exit_code: int
    stdout: str
    stderr: str
    directory: Path
    error_code: str | None = None

    def __post_init__(self):
        self.progress_lines = PROGRESS_LINE_PATTERN.findall(self.stdout)
        self.stdout = PROGRESS_LINE_PATTERN.sub("", self.stdout)
        self.stderr = PROGRESS_LINE_PATTERN.sub("", self.stderr)

    @property
    def results(self):
        path = self.directory / "results.csv"
        assert path.exists(), self.stderr
        return pd.read_csv(path)

    @property
    def deterministic_results(self):
        """The results without their timings."""
        return self.results.drop(columns="train_seconds")

    @property
    def trained_counts(self):
        """The numbers of members and of students that the command trained, as opposed to loading from the cache."""
        member_count = 0
        student_count = 0
        for path in self.directory.rglob("job.json"):
            counts = json.loads(path.read_text())["trained"]
            member_count += counts.get("member", 0)
            student_count += counts.get("student", 0)
        return member_count, student_count

    @property
    def filtered_stderr(self):
        """Standard error, without the warning about a barely trained student."""
        lines = self.stderr.splitlines(keepends=True)
        return "".join(line for line in lines if "does not match its teacher" not in line)

    def get_method_rows(self, method):
        """Return the rows of results.csv that belong to `method`."""
        results = self.results
        return results[results["method"] == method]

    def assert_user_error(self, code=None):
        """Assert that the command failed with a one-line message, and with `code` if it is set. Return the message."""
        assert self.exit_code != 0
        assert code in (None, self.error_code), self.stderr
        assert len(self.filtered_stderr.strip().splitlines()) == 1, self.stderr
        return self.filtered_stderr


class Workspace:
    """A working directory with one cache, in which each command gets a new output directory."""

    def __init__(self, directory):
        self.directory = directory
        self.command_count = 0

    def build_command(self, arguments):
        """Return the command's arguments, and its output directory."""
        self.command_count += 1
        output_directory = self.directory / f"out{self.command_count}"
        if arguments and arguments[0] in COMMANDS:
            return list(arguments), output_directory
        command = merge_overrides(
            f"hydra.run.dir={output_directory}", f"hydra.sweep.dir={output_directory}", *arguments
        )
        return command, output_directory

    def get_environment(self):
        """Return a subprocess's environment, in which the workspace is importable and holds W&B's files."""
        environment = dict(os.environ)
        for name in ("WANDB_DATA_DIR", "WANDB_CACHE_DIR", "WANDB_CONFIG_DIR"):
            environment[name] = str(self.directory / "wandb-home")
        search_path = [str(self.directory), os.environ.get("PYTHONPATH")]
        environment["PYTHONPATH"] = os.pathsep.join(filter(None, search_path))
        return environment

    def start_subprocess(self, *arguments, environment=None):
        """Start the command, and return the arguments of `wait_for_subprocess`."""
        command, output_directory = self.build_command(arguments)
        process = subprocess.Popen(
            [sys.executable, "-m", "end2_lightning", *command],
            cwd=self.directory,
            env=environment or self.get_environment(),
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
        )
        return process, output_directory

    @staticmethod
    def wait_for_subprocess(process, output_directory):
        """Return the result of `process`. It is killed after `SUBPROCESS_TIMEOUT_SECONDS`."""
        try:
            stdout, stderr = process.communicate(timeout=SUBPROCESS_TIMEOUT_SECONDS)
        finally:
            process.kill()
        return CommandResult(process.returncode, stdout, stderr, output_directory)

    def run_subprocess(self, *arguments, environment=None):
        """Run the command in a new interpreter, and return its result."""
        process, output_directory = self.start_subprocess(*arguments, environment=environment)
        return self.wait_for_subprocess(process, output_directory)

    def run_command(self, *arguments):
        """Run the command in this process, which saves a subprocess's ten seconds of imports."""
        command, output_directory = self.build_command(arguments)
        stdout = io.StringIO()
        stderr = io.StringIO()
        exit_code = 0
        error_code = None
        with (
            contextlib.chdir(self.directory),
            contextlib.redirect_stdout(stdout),
            contextlib.redirect_stderr(stderr),
            mock.patch.object(sys, "argv", ["end2", *command]),
            mock.patch.object(SweepStartCallback, "output_directory", None),
            skip_mode_lookup(command),
        ):
            try:
                main()
            except SystemExit as system_exit:
                error_code = getattr(system_exit.__cause__, "code", None)
                exit_code = system_exit.code
                if not isinstance(exit_code, int):
                    print(system_exit.code, file=stderr)
                    exit_code = 1
        return CommandResult(
            exit_code, stdout.getvalue(), stderr.getvalue(), output_directory, error_code
        )

    def compose_config(self, *overrides):
        """Return the config with these `overrides`, composed in the working directory."""
        with contextlib.chdir(self.directory):
            return compose_config(list(overrides))

    def prepare_experiment(self, *overrides):
        """Return the plan of the experiment with these `overrides`."""
        config = self.compose_config(*overrides)
        cache = Cache(Path(config.paths.cache), config.refresh)
        return prepare_experiment_from_config(config, cache)

    def prepare_trained_experiment(self, *overrides):
        """Return the plan of the experiment, with its ensembles trained."""
        plan = self.prepare_experiment(*overrides)
        train_ensembles([split.ensemble for split in plan.splits])
        return plan
