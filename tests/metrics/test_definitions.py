"""A metric is defined by one record."""

import subprocess
import sys

import pandas as pd
from helpers import TINY

from end2_lightning.artifacts.run_directory import RESULT_COLUMNS
from end2_lightning.metrics.definitions import METRIC_SPECS
from end2_lightning.metrics.schema import ALL_TASKS
from end2_lightning.registry import REGISTERED

# Appending the record before any other import is equivalent to adding it to definitions.py.
SCRIPT_WITH_NEW_METRIC = """
import sys

from end2_lightning.metrics.definitions import METRIC_SPECS
from end2_lightning.metrics.schema import PredictiveMetric, build_percentage_format


def compute_accuracy(rows):
    _, is_correct = rows.top_label
    return rows.average_rows(is_correct)


METRIC_SPECS.append(
    PredictiveMetric(
        name="accuracy",
        compute=compute_accuracy,
        higher_is_better=True,
        tasks=("classification",),
        format=build_percentage_format("Top-1 accuracy", "The fraction of correct predictions."),
    )
)

import end2_lightning.artifacts.run_directory
from end2_lightning.cli.main import main

assert "torch" not in sys.modules
main()
"""


def test_new_metric_reaches_results_report_and_gates(workspace):
    output_directory = workspace.directory / "run"
    overrides = [
        *TINY,
        f"hydra.run.dir={output_directory}",
        "objective=val_accuracy",
        "gate.accuracy=1.5",
    ]
    process = subprocess.run(
        [sys.executable, "-c", SCRIPT_WITH_NEW_METRIC, *overrides],
        cwd=workspace.directory,
        env=workspace.get_environment(),
        capture_output=True,
        text=True,
        timeout=200,
        check=False,
    )
    # No accuracy reaches 1.5, so the gate fails only if higher values are better.
    assert "gate.accuracy=1.5 fails: accuracy is" in process.stderr
    assert process.returncode != 0

    results = pd.read_csv(output_directory / "results.csv")
    for prefix in ("", "val_"):
        total = results[f"{prefix}accuracy"] + results[f"{prefix}error"]
        assert total.between(0.999999, 1.000001).all()
    report = (output_directory / "report.html").read_text("utf-8")
    assert "Top-1 accuracy %" in report
    assert "The fraction of correct predictions." in report


def test_each_metric_has_unique_result_columns():
    columns = []
    for spec in METRIC_SPECS:
        columns += spec.get_column_names()
    assert len(set(columns)) == len(columns)
    assert set(columns) <= set(RESULT_COLUMNS)


def test_all_tasks_matches_registry():
    registered_names = [name for name in REGISTERED if name.startswith("task/")]
    assert registered_names == [f"task/{name}" for name in ALL_TASKS]
