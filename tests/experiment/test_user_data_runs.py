"""End-to-end runs on a user's own label types, array shapes and two-column tables."""

import json

import numpy as np
import pandas as pd
import pytest
from helpers import TINY_HOLDOUT, TINY_TABLE
from run_helpers import LOANS, LOANS_FILE, LOANS_OVERRIDES, run_predict

from end2_lightning import load


def format_escaped_cell(label):
    """Return the expected CSV cell of `label`, with an apostrophe before a formula."""
    text = str(label)
    if text.startswith(("=", "@")):
        return f"'{text}"
    return text


@pytest.mark.parametrize(
    "labels", [[10, 20, 30], [5, 7], [0.5, 1.5], ["007", "08"], ["=1+1", "@sum", "None"]]
)
def test_predict_returns_original_labels_and_escapes_formulas(workspace, labels):
    table = LOANS[:90].assign(repaid=np.resize(labels, 90), rooms=np.resize(range(len(labels)), 90))
    table[["rooms", "repaid"]].to_csv(workspace.directory / LOANS_FILE, index=False)
    run = workspace.run_command(
        *LOANS_OVERRIDES, *TINY_HOLDOUT, "model=ensemble", "ensemble.steps=90"
    )

    predictions = load(run.directory).predict(table)
    assert predictions["prediction"].tolist() == table["repaid"].tolist()

    run_predict(workspace, run, LOANS_FILE)
    _header, *lines = (workspace.directory / "predictions.csv").read_text().splitlines()
    first_cells = [line.partition(",")[0] for line in lines]
    assert first_cells == [format_escaped_cell(label) for label in table["repaid"]]


@pytest.mark.parametrize(("shape", "expected_network"), [((6,), "tabular"), ((6, 6), "convnet")])
def test_array_shape_selects_network(workspace, shape, expected_network):
    x = np.random.default_rng(0).normal(size=(120, *shape))
    y = np.resize(["low", "high"], 120)
    x[y == "high"] += 4
    x_train, x_test = np.split(x, [100])
    y_train, y_test = np.split(y, [100])
    np.savez(
        workspace.directory / "data.npz",
        x_train=x_train,
        y_train=y_train,
        x_test=x_test,
        y_test=y_test,
    )
    batch_overrides = ["model.batch_size=32", "ensemble.batch_size=32"]

    run = workspace.run_command(
        "data=arrays", "data.path=data.npz", *TINY_HOLDOUT, *batch_overrides
    )

    predictions, _ = run_predict(workspace, run, "data.npz")
    assert predictions["prediction"].tolist() == y_test.tolist()
    metadata = json.loads((run.directory / "model" / "bundle.json").read_text())
    assert metadata["net"]["_target_"] == expected_network


def test_uncertainty_map_spans_twice_training_range(workspace):
    features = np.random.default_rng(0).uniform([100, -1], [200, 1], (400, 2))
    table = pd.DataFrame(features, columns=["width", "tilt"])
    # Without label noise, the decision boundary would fall between the map's grid points.
    noise = np.random.default_rng(1).normal(0, 10, 400)
    table["kind"] = table["width"] + noise > 150
    table.to_csv(workspace.directory / "plane.csv", index=False)
    data_overrides = ["data=table", "data.path=plane.csv", "data.target=kind"]

    run = workspace.run_command(*data_overrides, *TINY_TABLE, "evaluation.map_points=8")

    maps = np.load(run.directory / "maps.npz")
    np.testing.assert_allclose(maps["limits"], [[50, 250], [-2, 2]], rtol=0.05)
    uncertainty_by_width = maps["ensemble_total"][3:5].mean(0)
    assert uncertainty_by_width.argmax() in (3, 4)  # the boundary is at the center
