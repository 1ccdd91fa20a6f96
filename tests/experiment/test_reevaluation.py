"""`end2 evaluate` on labeled rows."""

import json
import shutil

import numpy as np
import pandas as pd
import pytest
from helpers import ROOT, TINY_HOLDOUT, TINY_IMAGES, make_loans_table, merge_overrides
from PIL import Image
from sklearn.metrics import log_loss

from end2_lightning import load

FIXTURES = ROOT / "tests" / "fixtures" / "v1"


@pytest.fixture(scope="module")
def trained_run(shared_workspace):
    make_loans_table(600).to_csv(shared_workspace.directory / "train.csv", index=False)
    make_loans_table(400, seed=1).to_csv(shared_workspace.directory / "test.csv", index=False)
    overrides = merge_overrides(
        *TINY_HOLDOUT,
        "data=table",
        "data.path=train.csv",
        "data.test=test.csv",
        "data.target=repaid",
        "calibration.coverage=0.9",
        "ensemble.steps=150",
        "model.steps=150",
    )
    run = shared_workspace.run_command(*overrides)
    assert run.exit_code == 0, run.stderr
    return run


def evaluate_file(workspace, model_path, input_path, *overrides):
    """Run `end2 evaluate`, and return a result whose `directory` is evaluation/, the default of `output` here."""
    arguments = merge_overrides(
        f"run={model_path}", f"input={input_path}", "output=evaluation", *overrides
    )
    result = workspace.run_command("evaluate", *arguments)
    result.directory = workspace.directory / "evaluation"
    return result


def evaluate_table(workspace, model_path, table, *overrides):
    """Write `table` as new.csv, and evaluate that file."""
    table.to_csv(workspace.directory / "new.csv", index=False)
    return evaluate_file(workspace, model_path, "new.csv", *overrides)


def test_evaluate_reproduces_run_metrics_on_test_file(workspace, trained_run):
    ood_path = workspace.directory / "ood.csv"
    make_loans_table(50, seed=2).assign(income=1e7).to_csv(ood_path, index=False)

    evaluation = evaluate_table(
        workspace, trained_run.directory, make_loans_table(400, seed=1), "ood=ood.csv"
    )

    assert evaluation.exit_code == 0
    assert evaluation.stderr == ""
    actual = evaluation.results.iloc[0]
    expected = trained_run.get_method_rows("end2_matched").iloc[0]
    for name in ("error", "nll", "ece"):
        assert actual[name] == pytest.approx(expected[name], abs=1e-5)
    deployment = json.loads((trained_run.directory / "run.json").read_text())["deployment"]
    for name in ("coverage", "false_alarms"):
        assert actual[name] == pytest.approx(deployment[name])
    is_flagged = load(trained_run.directory).predict(ood_path)["is_ood"]
    assert actual["ood_caught"] == is_flagged.mean()

    evaluation = evaluate_file(workspace, trained_run.directory, "new.csv")
    assert "\nShip this model" in evaluation.stdout
    assert "There is no clear change" in (evaluation.directory / "report.html").read_text("utf-8")


def test_evaluate_rejects_model_after_drift(workspace, trained_run):
    table = make_loans_table(400, seed=3)
    table["income"] -= 1200
    evaluation = evaluate_table(workspace, trained_run.directory, table)
    assert "\nDo not ship" in evaluation.stdout
    assert "it is worse than in its run" in evaluation.stdout
    assert "It has got worse" in (evaluation.directory / "report.html").read_text("utf-8")


def test_export_warns_only_if_model_was_not_to_ship(workspace, trained_run):
    shipped = workspace.run_command("export", f"run={trained_run.directory}", "output=good.pt2")
    assert shipped.exit_code == 0
    assert shipped.stderr == ""

    rejected = workspace.run_command("export", f"run={FIXTURES / 'sweep' / '0'}", "output=bad.pt2")
    assert rejected.exit_code == 0
    assert 'The verdict on the exported model was: "Do not ship' in rejected.stderr


def test_evaluate_on_training_file_is_undecided(workspace, shared_workspace, trained_run):
    evaluation = evaluate_file(
        workspace, trained_run.directory, shared_workspace.directory / "train.csv"
    )

    assert "\nUndecided" in evaluation.stdout
    assert evaluation.results["in_sample"].item() == 1
    record = json.loads((evaluation.directory / "evaluation.json").read_text("utf-8"))
    severities = {finding["code"]: finding["severity"] for finding in record["findings"]}
    assert list(record["verdict"]) == ["decision", "sentences", "warnings"]
    assert severities["in_sample"] == "doubt"


def test_evaluate_normalizes_labels_and_skips_unlabeled_rows(workspace, trained_run):
    table = make_loans_table(150, seed=4)
    has_label = table.index % 7 != 0
    noisy_labels = (table["repaid"].str.upper() + " ").where(has_label)
    lines = table.assign(repaid=noisy_labels).to_csv(index=False).splitlines()
    lines.insert(5, ",,,,,,")
    (workspace.directory / "noisy.csv").write_text("\n".join(lines), "utf-8")

    evaluation = evaluate_file(
        workspace, trained_run.directory / "model", "noisy.csv", "target=repaid"
    )

    probabilities = load(trained_run.directory).predict(table)[["p_no", "p_yes"]]
    expected_nll = log_loss(table["repaid"][has_label], probabilities[has_label])
    assert evaluation.results["rows"].item() == has_label.sum()
    assert evaluation.results["nll"].item() == pytest.approx(expected_nll, abs=1e-5)
    assert " 22 rows" in (evaluation.directory / "report.html").read_text("utf-8")


def test_evaluate_format_1_regression_bundle_requires_target(workspace):
    model_path = FIXTURES / "regression"
    predictions = pd.read_csv(model_path / "expected.csv")
    targets = predictions["prediction"] + [1, -1, 1, 1e6]
    table = pd.read_csv(FIXTURES / "rows.csv").assign(truth=targets)
    assert "target=COLUMN" in evaluate_table(workspace, model_path, table).assert_user_error()

    evaluation = evaluate_table(workspace, model_path, table, "target=truth")

    is_covered = targets.between(predictions["lower"], predictions["upper"])
    assert evaluation.results["rmse"].item() == pytest.approx(5e5, rel=1e-4)
    assert evaluation.results["coverage_95"].item() == is_covered.mean()
    assert "\nUndecided" in evaluation.stdout


def test_evaluate_array_model_accepts_arrays_and_tables(workspace):
    model_path = FIXTURES / "sweep" / "0"
    x = np.random.default_rng(0).normal(0, 300, (30, 2))
    y = np.arange(30) % 3
    expected_nll = log_loss(y, load(model_path).predict(x).filter(regex="^p_"))

    np.savez(workspace.directory / "new.npz", x_train=x[:9], y_train=y[:9], x_test=x, y_test=y)
    evaluation = evaluate_file(workspace, model_path, "new.npz")
    assert evaluation.results["nll"].item() == pytest.approx(expected_nll)
    assert "Do not ship this model: its run found a fault" in evaluation.stdout

    table = pd.DataFrame({"a": x[:, 0], "label": y, "b": x[:, 1]})
    evaluation = evaluate_table(workspace, model_path, table, "target=label")
    assert evaluation.results["nll"].item() == pytest.approx(expected_nll)

    np.savez(workspace.directory / "unpaired.npz", x=x, y_train=y)
    evaluation = evaluate_file(workspace, model_path, "unpaired.npz")
    assert "no array called y;" in evaluation.assert_user_error()


def test_evaluate_images_labeled_by_directory_or_class_index(workspace, image_sets):
    run = workspace.run_command("data=cifar10", *TINY_IMAGES, "model=ensemble", "net.widths=[4]")
    expected_nll = run.get_method_rows("ensemble")["nll"].item()
    arrays = np.load(image_sets / "cifar10.npz")
    images = arrays["x_test"]
    labels = arrays["y_test"]
    for index, image in enumerate(images):
        class_directory = workspace.directory / "photos" / arrays["classes"][labels[index]]
        class_directory.mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(class_directory / f"{index}.png")
    np.savez(workspace.directory / "indexed.npz", x=images, y=labels)

    for input_path in ("photos", "indexed.npz", image_sets / "cifar10.npz"):
        evaluation = evaluate_file(workspace, run.directory, input_path)
        assert evaluation.results["nll"].item() == pytest.approx(expected_nll, rel=0.01)

    evaluation = evaluate_file(workspace, run.directory, "photos", "output=photos/evaluation")
    assert "inside the input" in evaluation.assert_user_error("output_overwrites_input")


@pytest.mark.parametrize(
    ("table", "overrides", "expected_text"),
    [
        (make_loans_table(20).assign(repaid="maybe"), [], "'maybe'"),
        (make_loans_table(20).drop(columns="repaid"), ["target=repaid"], "no column 'repaid'"),
        (make_loans_table(20), ["target=rooms"], "one of the model's inputs"),
        (make_loans_table(20), ["ood=absent.csv"], "absent.csv"),
    ],
    ids=["unknown class", "missing target", "feature as target", "missing OOD file"],
)
def test_evaluate_writes_nothing_for_invalid_input(
    workspace, trained_run, table, overrides, expected_text
):
    evaluation = evaluate_table(workspace, trained_run.directory, table, *overrides)
    assert expected_text in evaluation.assert_user_error()
    assert not evaluation.directory.exists()


def test_evaluate_requires_output(workspace, trained_run):
    make_loans_table(20).to_csv(workspace.directory / "new.csv", index=False)
    result = workspace.run_command("evaluate", f"run={trained_run.directory}", "input=new.csv")
    assert "output=DIR" in result.assert_user_error()
    assert not (workspace.directory / "evaluation").exists()


def test_evaluate_replaces_only_earlier_evaluation(workspace, trained_run):
    assert evaluate_table(workspace, trained_run.directory, make_loans_table(20)).exit_code == 0
    shutil.copy(workspace.directory / "new.csv", workspace.directory / "evaluation" / "results.csv")
    (workspace.directory / "user").mkdir()
    (workspace.directory / "user" / "report.html").write_text("user content")
    paths = [*workspace.directory.rglob("*.*"), *trained_run.directory.rglob("*.*")]
    contents = {path: path.read_bytes() for path in paths}

    result = evaluate_file(workspace, trained_run.directory, "evaluation/results.csv")
    assert "holds the input" in result.assert_user_error("output_overwrites_input")
    expected_texts = {
        trained_run.directory: "a run",
        trained_run.directory / "model": "saved model",
        "user": "did not write",
        "new.csv": "a file",
    }
    for output, expected_text in expected_texts.items():
        result = evaluate_file(workspace, trained_run.directory, "new.csv", f"output={output}")
        assert expected_text in result.assert_user_error()

    for path, content in contents.items():
        assert path.read_bytes() == content
