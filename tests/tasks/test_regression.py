"""Regression through the command line, and the intervals of non-negative targets."""

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import TINY_HOLDOUT, read_report_table
from scipy import stats
from torch.testing import assert_close

import end2_lightning
from end2_lightning.deployment.conformal_scores import create_conformal_scorer
from end2_lightning.losses import gaussian
from end2_lightning.losses.prediction import Prediction
from end2_lightning.tasks.regression import RegressionTask

pytestmark = pytest.mark.usefixtures("short_detector_training")

UCI_OVERRIDES = ["data=uci", "data.name=linear", *TINY_HOLDOUT]


def sample_normal(*shape, seed=0):
    generator = torch.Generator().manual_seed(seed)
    return torch.randn(shape, dtype=torch.float64, generator=generator)


def write_uci_dataset(workspace, name="linear", scale=1.0, shift=0.0):
    """Write a linear dataset with noise of standard deviation 0.3. The last of its three test splits is smaller."""
    directory = workspace.directory / "data" / "uci"
    directory.mkdir(parents=True, exist_ok=True)
    generator = np.random.default_rng(0)
    table = pd.DataFrame(generator.normal(size=(300, 2)), columns=["a", "b"])
    table["constant"] = 7.0
    noise = 0.3 * generator.normal(size=300)
    table["y"] = shift + scale * (2 * table["a"] - table["b"] + noise)
    table.to_csv(directory / f"{name}.csv", index=False)

    lines = []
    for test_indices in (range(60), range(60, 120), range(120, 170)):
        lines.append(" ".join(map(str, test_indices)) + "\n")
    (directory / f"{name}.test-rows.txt").write_text("".join(lines))
    return table


def compute_rmse(predictions, table):
    errors = predictions["prediction"] - table["y"]
    return np.sqrt((errors**2).mean())


def compute_coverage(predictions, table):
    return table["y"].between(predictions["lower"], predictions["upper"]).mean()


def test_uci_run_reports_each_split_in_original_units(workspace):
    table = write_uci_dataset(workspace, scale=50, shift=1e6)
    run = workspace.run_command(*UCI_OVERRIDES, "ensemble.steps=300", "model.steps=300")
    assert run.trained_counts == (6, 3), run.stderr
    for method in ("ensemble", "end2_matched"):
        results = run.get_method_rows(method)
        assert results["split"].tolist() == [0, 1, 2]
        assert results["rmse"].between(11, 20).all()
        assert results["nll"].mean() == pytest.approx(stats.norm(scale=15).entropy(), abs=0.2)
        assert results["coverage_95"].mean() > 0.87

    ensemble_rmse = run.get_method_rows("ensemble")["rmse"]
    report = (run.directory / "report.html").read_text("utf-8")
    assert f"{ensemble_rmse.mean():.3f} ± {ensemble_rmse.sem():.3f}" in report

    test_table = table[:60]
    predictions = end2_lightning.load(run.directory).predict(test_table)
    reported = run.get_method_rows("end2_matched").iloc[0]
    assert compute_rmse(predictions, test_table) == pytest.approx(reported["rmse"])
    assert compute_coverage(predictions, test_table) == pytest.approx(reported["coverage_95"])


def test_model_is_independent_of_test_rows_and_other_splits(workspace):
    table = write_uci_dataset(workspace)
    original_run = workspace.run_command(*UCI_OVERRIDES)
    expected = end2_lightning.load(original_run.directory).predict(table)

    modified_table = table.copy()
    modified_table.loc[table.index < 60, ["y", "a"]] = [1000, -50]
    modified_table.to_csv(workspace.directory / "data" / "uci" / "linear.csv", index=False)
    modified_run = workspace.run_command(*UCI_OVERRIDES, "data.splits=1", "paths.cache=other")
    actual = end2_lightning.load(modified_run.directory).predict(table)
    pd.testing.assert_frame_equal(
        expected.drop(columns="is_ood"), actual.drop(columns="is_ood"), rtol=1e-3, atol=1e-3
    )


@pytest.mark.parametrize("model", ["end", "end2", "individual", "mc_dropout", "ensemble"])
def test_saved_model_reproduces_reported_metrics(shared_workspace, model):
    test_table = write_uci_dataset(shared_workspace)[:60]
    run = shared_workspace.run_command(*UCI_OVERRIDES, "data.splits=1", f"model={model}")
    reported = run.get_method_rows(model).iloc[-1]
    predictions = end2_lightning.load(run.directory).predict(test_table)
    assert compute_rmse(predictions, test_table) == pytest.approx(reported["rmse"], rel=1e-5)
    assert compute_coverage(predictions, test_table) == pytest.approx(reported["coverage_95"])
    has_knowledge = model not in ("end", "individual")
    assert (predictions["knowledge_variance"] > 0).all() == has_knowledge


@pytest.mark.parametrize(
    ("override", "code", "fragments"),
    [
        ("data.name=absent", "dataset_not_found", ["absent.csv", "flat, linear"]),
        ("data.name=flat", "constant_target", ["in every training row"]),
        ("model=prior_network", "task_mismatch", ["model=prior_network", "classification"]),
        ("ensemble.loss=brier", "invalid_choice", ["beta_nll"]),
    ],
)
def test_invalid_regression_config_raises(workspace, override, code, fragments):
    write_uci_dataset(workspace)
    write_uci_dataset(workspace, "flat", scale=0)
    message = workspace.run_command(*UCI_OVERRIDES, override).assert_user_error(code)
    for fragment in fragments:
        assert fragment in message


def test_out_of_range_test_index_raises(workspace):
    write_uci_dataset(workspace)
    (workspace.directory / "data" / "uci" / "linear.test-rows.txt").write_text("1 2\n\n3, 300\n")
    message = workspace.run_command(*UCI_OVERRIDES).assert_user_error("invalid_split_file")
    assert "line 3" in message
    assert "'300'" in message


def test_uci_study_uses_available_datasets(workspace):
    write_uci_dataset(workspace)
    write_uci_dataset(workspace, "yacht")
    run = workspace.run_command("+experiment=uci", *TINY_HOLDOUT, "data.splits=2")
    table = read_report_table(run, "published").set_index(["Set", "Method"])
    published = table["Published RMSE / NLL"]
    assert published["yacht", "ensemble"] == "1.58 / 1.18"
    assert published["yacht", "mc_dropout"] == "0.67 / 1.25"
    assert published["linear"].tolist() == ["–"] * 4


def test_cubic_variance_grows_outside_training_range(workspace):
    run = workspace.run_command(
        "+experiment=cubic", "model.steps=400", "variant=squared_error,adversarial_student"
    )
    assert (run.directory / "figures" / "bands.pdf").exists(), run.stderr
    maps = np.load(run.directory / "1" / "maps.npz")
    is_in_range = np.abs(maps["axis"]) < 3
    for name in ("ensemble_total", "ensemble_knowledge", "student_total", "student_knowledge"):
        variance = maps[name]
        assert min(variance[0], variance[-1]) > 2 * np.median(variance[is_in_range])


def compute_conformal_intervals(targets, mean, variance):
    """Calibrate 90% intervals on the first half of the rows. Return the mean and the bounds of the second half."""
    task = RegressionTask().fit(lambda: targets)
    standardized = Prediction(task.standardize_labels(mean)[:, None], variance / task.scale**2)
    prediction = task.restore_units(standardized)

    midpoint = len(targets) // 2
    scores = create_conformal_scorer(task).compute_scores(prediction[:midpoint], targets[:midpoint])
    lower, upper = gaussian.compute_interval(prediction[midpoint:], scores.quantile(0.9).item())
    return prediction.mean[midpoint:, 0], lower, upper


def test_log_normal_intervals_are_non_negative_with_equal_tails():
    log_median = 5 + sample_normal(8000)
    targets = (log_median + sample_normal(8000, seed=1)).exp()
    distribution = torch.distributions.LogNormal(log_median, 1.0)
    mean, lower, upper = compute_conformal_intervals(
        targets, distribution.mean, distribution.variance
    )
    assert (lower >= 0).all()
    assert (mean - lower < upper - mean).all()
    assert_close(mean, distribution.mean[4000:])

    test_targets = targets[4000:]
    assert (test_targets < lower).double().mean() == pytest.approx(0.05, abs=0.02)
    assert (test_targets > upper).double().mean() == pytest.approx(0.05, abs=0.02)


def test_zero_inflated_target_gets_non_negative_predictions():
    nonzero_probability = (2 * sample_normal(8000) - 2.5).sigmoid()
    is_nonzero = torch.special.ndtr(sample_normal(8000, seed=1)) < nonzero_probability
    targets = is_nonzero * (6 + sample_normal(8000, seed=2) / 2).exp()
    # The nonzero targets are log-normal, with a mean of about 457 and a mean square of about 268,000.
    true_mean = 457 * nonzero_probability
    variance = 268_000 * nonzero_probability - true_mean**2
    # A network's outputs have no lower bound.
    network_mean = true_mean + 20 * sample_normal(8000, seed=3)

    mean, lower, upper = compute_conformal_intervals(targets, network_mean, variance)
    assert ((lower >= 0) & (lower <= mean) & (mean <= upper)).all()
    test_targets = targets[4000:]
    is_covered = (lower <= test_targets) & (test_targets <= upper)
    assert is_covered.double().mean() == pytest.approx(0.9, abs=0.02)
    network_mse = (network_mean[4000:] - test_targets).square().mean()
    assert (mean - test_targets).square().mean() <= network_mse


def test_target_with_negative_values_has_symmetric_intervals():
    targets = sample_normal(100).exp() - 1
    variance = sample_normal(100, seed=1).exp()
    mean, lower, upper = compute_conformal_intervals(targets, sample_normal(100), variance)
    assert_close(mean - lower, upper - mean)
