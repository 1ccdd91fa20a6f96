"""Single runs of the `end2` command, from the arguments to the output directory."""

import json
import os
import re

import numpy as np
import pandas as pd
import pytest
from helpers import TINY, TINY_HOLDOUT, TINY_IMAGES, Workspace, make_loans_table
from sklearn.metrics import roc_auc_score

import end2_lightning
from end2_lightning.artifacts.run_directory import RunDirectory
from end2_lightning.deployment.verdict import compute_run_verdict
from end2_lightning.hydra_app import list_group_choices

REQUIRED_COLUMNS = {
    "method",
    "variant",
    "data",
    "ood_set",
    "split",
    "member",
    "repeat",
    "diverged",
    "ensemble_size",
    "ensemble_seed",
    "auxiliary_size",
    "temperature_schedule",
    "temperature",
    "train_seconds",
    "error",
    "nll",
    "brier",
    "ece",
    "prr",
    "ood_auroc_total",
    "ood_auroc_knowledge",
    "agreement",
    "total_mae",
    "data_mae",
    "knowledge_mae",
    "knowledge_spearman",
    "val_error",
    "val_ood_auroc_knowledge",
    "val_knowledge_mae",
}


def read_report_html(run):
    return (run.directory / "report.html").read_text("utf-8")


@pytest.fixture(scope="module")
def subprocess_run(tmp_path_factory):
    """A run of two students in a separate process, with an empty cache."""
    workspace = Workspace(tmp_path_factory.mktemp("subprocess"))
    run = workspace.run_subprocess(*TINY, "repeats=2")
    assert run.exit_code == 0, run.stderr
    return run


def test_run_prints_only_summary_and_verdict(subprocess_run):
    assert subprocess_run.filtered_stderr == ""
    first_tokens = [line.split()[0] for line in subprocess_run.stdout.splitlines() if line]
    assert first_tokens[:7] == ["Trained", "Trained", "Means", "Error", "teacher", "all", "student"]
    assert first_tokens[-2:] == ["OOD", "Report:"]

    verdict = str(compute_run_verdict(RunDirectory(subprocess_run.directory)))
    assert verdict.startswith(("Do not ship", "Undecided"))
    assert f"\n\n{verdict}\n\nOOD set" in subprocess_run.stdout


def test_piped_run_prints_plain_progress_lines(subprocess_run):
    assert "Stage 1/7: Loading" in subprocess_run.progress_lines[0]
    assert "\r" not in subprocess_run.stdout + subprocess_run.stderr


def test_run_writes_one_result_row_per_model(subprocess_run):
    results = subprocess_run.results
    assert REQUIRED_COLUMNS.issubset(results.columns)
    assert results["method"].tolist() == ["ensemble"] + ["individual"] * 3 + ["end2_matched"] * 2

    students = subprocess_run.get_method_rows("end2_matched")
    assert students["error"].nunique() + students["nll"].nunique() > 2
    members = subprocess_run.get_method_rows("individual")
    assert members["ood_auroc_knowledge"].isna().all()


def test_run_records_versions_and_config(subprocess_run):
    record = json.loads((subprocess_run.directory / "run.json").read_text())
    assert {"python", "torch"}.issubset(record["versions"])
    assert "epochs: 2" in (subprocess_run.directory / "config.yaml").read_text()


def test_run_report_is_self_contained(subprocess_run):
    page = read_report_html(subprocess_run)
    assert "OOD detection against ring" in page
    url_prefixes = re.findall(r'(?:src|href)="(.{10})', page)
    assert set(url_prefixes) == {"data:image"}
    figure_names = {path.stem for path in (subprocess_run.directory / "figures").iterdir()}
    assert figure_names == {"reliability_and_rejection", "fidelity", "histograms", "curves", "maps"}


def test_report_command_rebuilds_identical_page(subprocess_run, workspace, forks):
    expected_page = read_report_html(subprocess_run)
    (subprocess_run.directory / "report.html").unlink()
    report = forks.run(workspace, "report", f"run={subprocess_run.directory}", with_figures=True)
    assert report.exit_code == 0
    assert read_report_html(subprocess_run) == expected_page


@pytest.mark.parametrize("model", list_group_choices("model"))
def test_saved_model_reproduces_reported_metrics(shared_workspace, model):
    run = shared_workspace.run_command(*TINY, f"model={model}")
    assert run.exit_code == 0, run.stderr
    reported = run.get_method_rows(model).iloc[-1]

    dataset = shared_workspace.prepare_experiment(*TINY).data.dataset
    predictor = end2_lightning.load(run.directory)
    test_predictions = predictor.predict(dataset.test.inputs.numpy())
    ood_predictions = predictor.predict(dataset.ood.numpy())

    is_error = test_predictions["prediction"] != dataset.test.labels.numpy()
    assert reported["error"] == pytest.approx(is_error.mean())
    scores = pd.concat([test_predictions, ood_predictions])["total_uncertainty"]
    test_count = 99
    ood_count = 1000
    is_ood = np.arange(test_count + ood_count) >= test_count
    assert reported["ood_auroc_total"] == pytest.approx(roc_auc_score(is_ood, scores), abs=1e-4)

    is_softmax_model = model in ("individual", "end")
    assert test_predictions["knowledge_uncertainty"].isna().all() == is_softmax_model
    assert reported["false_alarms"] == pytest.approx(test_predictions["is_ood"].mean())
    assert reported["ood_caught"] == pytest.approx(ood_predictions["is_ood"].mean())
    assert reported["false_alarms"] < 0.15 < reported["ood_caught"]


def test_short_spiral_run_matches_teacher(workspace):
    run = workspace.run_command(
        "ensemble.size=8", "ensemble.epochs=15", "model.epochs=40", "evaluation.map_points=8"
    )
    (student,) = run.get_method_rows("end2_matched").itertuples()
    assert run.get_method_rows("ensemble")["error"].item() < 0.05
    assert student.error < 0.06
    assert student.knowledge_mae < 0.03
    assert student.knowledge_spearman > 0.75


def test_annealed_temperature_is_applied_and_recorded(shared_workspace):
    overrides = ["model=end2", "temperature=annealed", "temperature.initial=4", "model.epochs=5"]
    run = shared_workspace.run_command(*TINY, *overrides)
    (student,) = run.get_method_rows("end2").itertuples()
    assert student.temperature_schedule == "annealed"
    assert student.temperature == 4

    curves = pd.read_csv(run.directory / "curves.csv")
    temperatures = curves["temperature"].dropna().tolist()
    assert temperatures[0] == 4
    assert 1 < temperatures[2] < 4
    assert temperatures[-1] == 1


@pytest.mark.parametrize("model", ["end2", "end2_proxy", "end2_matched"])
@pytest.mark.usefixtures("tables_only")
def test_single_member_ensemble_trains_with_warning(shared_workspace, model):
    run = shared_workspace.run_command(*TINY, "ensemble.size=1", f"model={model}")
    assert "Raise ensemble.size." in run.stderr
    assert np.isfinite(run.get_method_rows(model)["knowledge_mae"].item())


@pytest.mark.parametrize(
    ("override", "is_saved"), [("model.lr=1e30", False), ("data.error_limit=0.001", True)]
)
def test_diverged_students_are_counted(shared_workspace, override, is_saved):
    run = shared_workspace.run_command(*TINY, "repeats=2", override)
    assert run.get_method_rows("end2_matched")["diverged"].tolist() == [1, 1]
    assert "2 of 2 students diverged" in run.stderr
    assert "2 (2 diverged)" in read_report_html(run)
    assert (run.directory / "model").exists() == is_saved
    assert re.search("^Do not ship.* diverged", run.stdout, re.MULTILINE)


@pytest.mark.parametrize(
    "overrides",
    [
        ["net.widths=[4,4]", "repeats=2"],
        ["net=mlp", "student_net=convnet", "auxiliary=synthetic"],
    ],
)
@pytest.mark.usefixtures("tables_only")
def test_saved_image_model_reproduces_test_predictions(workspace, image_sets, overrides):
    run = workspace.run_command("data=cifar10", *TINY_IMAGES, *overrides)
    assert set(run.results["ood_set"]) == {"tinyimagenet"}

    images = np.load(image_sets / "cifar10.npz")["x_test"]
    predictions = end2_lightning.load(run.directory).predict(images)
    assert set(predictions["prediction"]) <= set("abcdefghij")
    expected_probabilities = np.load(run.directory / "predictions.npz")["student_test_mean"]
    np.testing.assert_allclose(predictions.filter(regex="^p_"), expected_probabilities, atol=1e-5)


def test_names_are_escaped_in_csv_html_and_figures(workspace, image_sets, rendered_figures):
    rendered_figures.clear()
    arrays = dict(np.load(image_sets / "cifar10.npz"))
    arrays["classes"] = [f"$\\bad{{{index}$" for index in range(10)]  # invalid mathtext
    np.savez(image_sets / "cifar10.npz", **arrays)

    run = workspace.run_command(
        "data=cifar10_3class", "net.widths=[4]", *TINY_IMAGES, "data.name='=1+<b>'"
    )
    assert set(run.results["data"]) == {"'=1+<b>"}
    assert "on =1+&lt;b&gt;" in read_report_html(run)
    assert (run.directory / "figures" / "simplex.png").exists()


@pytest.mark.real_data
@pytest.mark.parametrize(
    ("overrides", "expected_ood_set", "max_error"),
    [
        (["data=mnist", "ensemble.batch_size=64"], "notmnist", 0.15),
        (["data=cifar10", "net.widths=[16,32]"], "tinyimagenet", 0.75),
    ],
)
@pytest.mark.usefixtures("tables_only")
def test_short_run_learns_real_images(workspace, overrides, expected_ood_set, max_error):
    run = workspace.run_command(
        *TINY_IMAGES,
        "data.train_size=2500",
        "data.test_size=500",
        "auxiliary.size=500",
        "ensemble.epochs=2",
        "model.epochs=3",
        *overrides,
        f"paths.data={os.environ['END2_TEST_DATA']}",
    )
    assert set(run.results["ood_set"]) == {expected_ood_set}
    assert run.results["error"].max() < max_error


@pytest.mark.usefixtures("tables_only")
def test_data_warning_is_printed_once(workspace):
    table = make_loans_table(80)
    table["status"] = table["repaid"]
    table.to_csv(workspace.directory / "loans.csv", index=False)
    run = workspace.run_command(
        "data=table", "data.path=loans.csv", "data.target=repaid", *TINY_HOLDOUT, "model=ensemble"
    )
    assert run.exit_code == 0, run.stderr
    assert run.stderr.count("'status' alone") == 1
