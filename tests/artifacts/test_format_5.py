"""The bundles, export, run, checkpoints and cache in fixtures/v5 still work. Never rewrite them; add new ones.

Each directory's commands.txt lists the commands that wrote it. Only the public interface is used.
"""

import json
import shutil
from importlib.metadata import version

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import RECORDED_TABLE_TRAINING, ROOT
from torch import nn

from end2_lightning import EnD2Module, EnDModule, IndividualModule, PriorNetworkModule, load

pytestmark = pytest.mark.usefixtures("without_figures")

FIXTURES = ROOT / "tests" / "fixtures" / "v5"
INPUTS = ROOT / "tests" / "fixtures" / "v2" / "inputs"
TABLE_ROWS = FIXTURES / "bundles" / "new_shops.csv"


def skip_without_extras(name):
    if name.endswith(".onnx"):
        pytest.importorskip("onnxruntime")
    if name in ("text", "photos"):
        pytest.importorskip("transformers")
        pytest.importorskip("timm")


def assert_predictions_match(actual, expected_path):
    expected = pd.read_csv(expected_path, keep_default_na=False)
    assert list(actual) == list(expected)
    for name in expected:
        expected_values = expected[name].tolist()
        if expected[name].dtype.kind == "f":
            tolerance = 1e-2 if name == "novelty" else 1e-4
            expected_values = pytest.approx(expected_values, rel=tolerance, abs=tolerance)
        assert actual[name].tolist() == expected_values, name


def read_cached_commands():
    """Return the overrides of each command that filled the released cache, by name."""
    commands = {}
    for line in (FIXTURES / "cached" / "commands.txt").read_text("utf-8").splitlines():
        name, _, overrides = line.partition(": ")
        commands[name] = overrides.split()
        if "data=table" in commands[name]:
            commands[name] += RECORDED_TABLE_TRAINING
    return commands


def list_cache_entries(cache_directory):
    """Return the path and the modification time of each cached member, output and student."""
    entries = set()
    for namespace in ("members", "outputs", "students"):
        for path in (cache_directory / "v1" / namespace).rglob("*.safetensors"):
            entries.add((path, path.stat().st_mtime_ns))
    return entries


@pytest.mark.parametrize(
    ("name", "input_path"),
    [
        ("table_accept", TABLE_ROWS),
        ("table_time", TABLE_ROWS),
        ("table_time/model.onnx", TABLE_ROWS),
        ("text", INPUTS / "new_texts.csv"),
        ("photos", INPUTS / "new"),
    ],
    ids=["table_accept", "table_time", "onnx", "text", "photos"],
)
def test_released_model_predictions_are_unchanged(name, input_path):
    skip_without_extras(name)
    actual = load(FIXTURES / "bundles" / name).predict(input_path)
    bundle_directory = FIXTURES / "bundles" / name.removesuffix("/model.onnx")
    assert_predictions_match(actual, bundle_directory / "expected.csv")


def test_released_run_gives_same_predictions_and_verdict(workspace):
    directory = shutil.copytree(FIXTURES / "runs" / "table", workspace.directory / "table")
    assert_predictions_match(load(directory).predict(TABLE_ROWS), FIXTURES / "runs" / "table.csv")
    report = workspace.run_command("report", f"run={directory}")
    assert report.exit_code == 0, report.stderr
    assert "Do not ship this student: its training went wrong." in report.stdout
    assert "does not match its teacher" in report.stderr  # only a warning, as the run has costs


@pytest.mark.parametrize(
    ("name", "module_type", "output_count"),
    [
        ("individual", IndividualModule, 3),
        ("end", EnDModule, 3),
        ("end2", EnD2Module, 4),
        ("prior_network", PriorNetworkModule, 3),
    ],
)
def test_released_checkpoint_predictions_are_unchanged(name, module_type, output_count):
    directory = FIXTURES / "checkpoints"
    network = nn.Sequential(nn.Linear(3, 6), nn.Tanh(), nn.Linear(6, output_count))
    module = module_type.load_from_checkpoint(
        directory / f"{name}.ckpt", net=network, weights_only=True
    )
    inputs = torch.tensor(np.load(INPUTS / "points.npy")).float()
    prediction = module.eval()(inputs)

    assert module.classes == ["low", "middle", "high"]
    expected = json.loads((directory / "expected.json").read_text("utf-8"))[name]
    for field_name, expected_values in expected.items():
        np.testing.assert_allclose(
            getattr(prediction, field_name).detach(), expected_values, atol=1e-5
        )


@pytest.mark.parametrize("name", read_cached_commands())
def test_released_cache_entries_are_reused(workspace, name):
    skip_without_extras(name)
    cached_version = (FIXTURES / "cached" / "lightgbm.txt").read_text("utf-8").strip()
    if name == "mixed" and version("lightgbm") != cached_version:
        pytest.skip(f"the cache key of the trees holds the LightGBM version, {cached_version}")
    shutil.copytree(INPUTS, workspace.directory, dirs_exist_ok=True)
    cache_directory = shutil.copytree(FIXTURES / "cached" / "cache", workspace.directory / "cache")
    entries = list_cache_entries(cache_directory)

    run = workspace.run_command(*read_cached_commands()[name])

    assert run.exit_code == 0, run.stderr
    assert run.trained_counts == (0, 0)
    assert list_cache_entries(cache_directory) == entries
    expected = pd.read_csv(FIXTURES / "cached" / "expected.csv").query("command == @name")
    assert run.results["method"].tolist() == expected["method"].tolist()
    np.testing.assert_allclose(run.results["nll"], expected["nll"], rtol=1e-4)
