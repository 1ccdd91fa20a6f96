"""Single-label classification through the command line."""

import numpy as np
import pandas as pd
import pytest
from helpers import TINY_TABLE, merge_overrides

import end2_lightning

pytestmark = pytest.mark.usefixtures("without_figures")


def make_clusters(row_count, seed):
    """Return three well-separated classes. The name of the last equals the prediction set of the other two."""
    class_indices = np.arange(row_count) % 3
    noise = np.random.default_rng(seed).normal(size=(row_count, 3))
    table = pd.DataFrame(10 * np.eye(3)[class_indices] + noise, columns=["x", "y", "z"])
    table["label"] = np.array(["a", "b", "a|b"])[class_indices]
    return table


def test_evaluate_does_not_split_class_name_containing_pipe(workspace):
    make_clusters(450, seed=0).to_csv(workspace.directory / "train.csv", index=False)
    overrides = [
        "data=table",
        "data.path=train.csv",
        "data.target=label",
        "data.plain_classes=true",
        "calibration.coverage=0.8",
        "ensemble.steps=100",
        "model.steps=100",
    ]
    run = workspace.run_command(*merge_overrides(*TINY_TABLE, *overrides))
    assert run.exit_code == 0, run.stderr

    test_table = make_clusters(90, seed=1)
    predictions = end2_lightning.load(run.directory).predict(test_table)
    assert predictions["prediction_set"].tolist() == test_table["label"].tolist()
    assert (predictions["set_size"] == 1).all()

    def evaluate_coverage(name, table):
        table.to_csv(workspace.directory / f"{name}.csv", index=False)
        workspace.run_command(
            "evaluate", f"run={run.directory}", f"input={name}.csv", f"output={name}"
        )
        return pd.read_csv(workspace.directory / name / "results.csv")["coverage"].item()

    assert evaluate_coverage("original", test_table) == 1
    relabeled_table = test_table[test_table["label"] != "a"].replace({"label": {"a|b": "a"}})
    assert evaluate_coverage("relabeled", relabeled_table) == 0.5
