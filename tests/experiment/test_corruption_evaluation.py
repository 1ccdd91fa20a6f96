"""`end2 evaluate` on files in the layout of CIFAR-10-C."""

import json
import shutil

import numpy as np
import pandas as pd
import pytest
from conftest import make_image_split
from helpers import ROOT, TINY_IMAGES, disable_figures, raises_user_error
from sklearn.metrics import log_loss

from end2_lightning import load
from end2_lightning.ingestion import corruption_files
from end2_lightning.ingestion.labeled_files import read_raw_dataset

pytestmark = pytest.mark.usefixtures("short_detector_training")

CLASS_NAMES = list("abcdefghij")
IMAGE_COUNT = 40
# The standard deviation of each corruption's noise at severity 1. The benchmark reserves `spatter` for validation.
NOISE_LEVELS = {"shot_noise": 40, "fog": 15, "spatter": 80}


@pytest.fixture(scope="module")
def run_directory(shared_workspace):
    """A run of a small classifier of images with the classes a to j."""
    generator = np.random.default_rng(0)
    arrays = make_image_split(generator, "train", 200) | make_image_split(generator, "test", 30)
    np.savez(shared_workspace.directory / "images.npz", **arrays, classes=CLASS_NAMES)
    overrides = [*TINY_IMAGES, "net=mlp", "model.epochs=5", "auxiliary=none", "control=false"]
    with pytest.MonkeyPatch.context() as monkeypatch:
        disable_figures(monkeypatch)
        result = shared_workspace.run_command("data=arrays", "data.path=images.npz", *overrides)
    assert result.exit_code == 0, result.stderr
    return result.directory


@pytest.fixture
def benchmark_directory(tmp_path):
    directory = tmp_path / "CIFAR-10-C"
    directory.mkdir()
    generator = np.random.default_rng(1)
    images, labels = make_image_split(generator, "test", IMAGE_COUNT).values()
    np.save(directory / "labels.npy", np.tile(labels, 5).astype(np.uint8))
    for name, noise_level in NOISE_LEVELS.items():
        severities = [generator.normal(images, severity * noise_level) for severity in range(1, 6)]
        np.save(directory / name, np.concatenate(severities).clip(0, 255).astype(np.uint8))
    return directory


@pytest.fixture
def run_evaluate(workspace, run_directory, benchmark_directory):
    """A function that evaluates the run on the benchmark into `checked`, with any further options."""

    def run_command(*options):
        paths = [f"run={run_directory}", f"input={benchmark_directory}", "output=checked"]
        return workspace.run_command("evaluate", *paths, *options)

    return run_command


def compute_ece(probabilities, labels, bin_count=15):
    confidences = probabilities.max(1)
    differences = (probabilities.argmax(1) == labels) - confidences
    bin_indices = np.ceil(confidences * bin_count).astype(int)
    return np.abs(np.bincount(bin_indices, differences)).sum() / len(labels)


def test_metrics_equal_those_of_each_severity(
    workspace, run_evaluate, run_directory, benchmark_directory, monkeypatch
):
    monkeypatch.setattr(corruption_files, "VALUES_PER_CHUNK", 17 * 300)
    (benchmark_directory / "._fog.npy").write_bytes(b"macOS metadata")

    command = run_evaluate()

    assert command.exit_code == 0, command.stderr
    output_directory = workspace.directory / "checked"
    results = pd.read_csv(output_directory / "results.csv")
    assert results["corruption"].tolist() == np.repeat(list(NOISE_LEVELS), 5).tolist()
    assert results["severity"].tolist() == 3 * [1, 2, 3, 4, 5]
    assert results["error"].nunique() > 3
    predictor = load(run_directory)
    labels = np.load(benchmark_directory / "labels.npy")[:IMAGE_COUNT]
    for _, row in results.iterrows():
        severities = np.split(np.load(benchmark_directory / f"{row.corruption}.npy"), 5)
        predictions = predictor.predict(severities[row.severity - 1])
        probabilities = predictions.filter(regex="^p_").to_numpy()
        assert row.error == pytest.approx((probabilities.argmax(1) != labels).mean())
        assert row.nll == pytest.approx(log_loss(labels, probabilities), rel=1e-4)
        assert row.ece == pytest.approx(compute_ece(probabilities, labels), rel=1e-4)
        assert row.ood_caught == pytest.approx(predictions["is_ood"].mean())

    mean_error = results.loc[results["corruption"] != "spatter", "error"].mean()
    summary = f"Over 2 corruptions at 5 severities, the mean error is {mean_error:.1%}"
    assert summary in " ".join(command.stdout.split())
    assert summary in (output_directory / "report.html").read_text("utf-8")
    assert (output_directory / "figures" / "corruptions.png").exists()
    record = json.loads((output_directory / "evaluation.json").read_text())
    assert record["verdict"]["decision"] == "undecided"


def test_single_file_is_evaluated_with_its_labels(workspace, run_evaluate, benchmark_directory):
    command = run_evaluate(f"input={benchmark_directory / 'spatter.npy'}")
    assert command.exit_code == 0, command.stderr
    results = pd.read_csv(workspace.directory / "checked" / "results.csv")
    assert results["corruption"].tolist() == 5 * ["spatter"]
    assert results["in_mean"].all()


def test_other_array_beside_labels_is_no_corruption_set(benchmark_directory):
    path = shutil.copy(benchmark_directory / "fog.npy", benchmark_directory / "images.npy")
    assert not corruption_files.is_corruption_set(path)


@pytest.mark.parametrize(
    ("file_name", "modify_array", "code"),
    [
        ("fog.npy", lambda images: images[:-5], "input_shape_mismatch"),
        ("fog.npy", lambda images: images[:, :8, :8], "input_shape_mismatch"),
        ("fog.npy", lambda images: images.astype(object), "unreadable_file"),
        ("labels.npy", np.sort, "invalid_label"),
        ("labels.npy", lambda labels: labels[:-1], "invalid_label"),
        ("labels.npy", lambda labels: labels + 1, "unknown_class"),
    ],
)
def test_invalid_array_is_named(run_evaluate, benchmark_directory, file_name, modify_array, code):
    path = benchmark_directory / file_name
    np.save(path, modify_array(np.load(path)))
    assert file_name in run_evaluate().assert_user_error(code)


def test_truncated_file_is_named(run_evaluate, benchmark_directory):
    path = benchmark_directory / "fog.npy"
    path.write_bytes(path.read_bytes()[:-100])
    assert "fog.npy is damaged" in run_evaluate().assert_user_error("unreadable_file")


def test_missing_labels_are_named(run_evaluate, benchmark_directory):
    (benchmark_directory / "labels.npy").unlink()
    assert "labels.npy does not exist" in run_evaluate().assert_user_error("missing_labels")


@pytest.mark.parametrize("option", ["ood=other.npy", "target=label", "header=false"])
def test_option_without_effect_is_rejected(run_evaluate, option):
    message = run_evaluate(option).assert_user_error("unsupported_setting")
    assert option.partition("=")[0] in message


def test_table_model_is_rejected(run_evaluate):
    table_run = ROOT / "tests" / "fixtures" / "v5" / "runs" / "table"
    run_evaluate(f"run={table_run}").assert_user_error("modality_mismatch")


def test_corruption_set_is_rejected_as_test_set(run_directory, benchmark_directory):
    predictor = load(run_directory)
    with raises_user_error("unsupported_setting", "end2 evaluate"):
        read_raw_dataset(predictor.reader, benchmark_directory, predictor.model.task, None)
