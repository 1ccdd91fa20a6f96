"""Train one model on a user's table, and use it through `end2 predict` and `end2 export`."""

import json
import subprocess
import sys

import pandas as pd
import pytest
import torch
from run_helpers import LOANS, LOANS_FILE, LOANS_OVERRIDES, run_predict

from end2_lightning import load
from end2_lightning.serving import decompositions
from end2_lightning.tabular import file_reader

OUTPUT_COLUMNS = [
    "prediction",
    "confidence",
    "total_uncertainty",
    "data_uncertainty",
    "knowledge_uncertainty",
    "is_ood",
    "p_no",
    "p_yes",
    "prediction_set",
    "set_size",
    "novelty",
    "ood_reason",
    "row",
]


@pytest.fixture(scope="module")
def trained_run(shared_workspace):
    LOANS.to_csv(shared_workspace.directory / LOANS_FILE, index=False)
    overrides = ["ensemble.steps=200", "model.steps=200", "calibration.coverage=0.9"]
    return shared_workspace.run_command(*LOANS_OVERRIDES, *overrides)


def test_student_learns_table(trained_run):
    student_row = trained_run.get_method_rows("end2_matched")
    assert student_row["error"].item() < 0.2
    assert student_row["agreement"].item() > 0.9


def test_run_reports_serving_costs(trained_run):
    record = json.loads((trained_run.directory / "run.json").read_text())
    costs = record["deployment"]["serving"]
    assert costs["ensemble"]["bytes"] > costs["end2_matched"]["bytes"]
    assert "ms for 256" in (trained_run.directory / "report.html").read_text("utf-8")


def test_untrained_student_is_reported_as_mismatch(shared_workspace, trained_run):
    assert "does not match" not in trained_run.stderr
    run = shared_workspace.run_command(*LOANS_OVERRIDES, "ensemble.steps=200", "model.lr=1e-9")
    assert "does not match its teacher" in run.stderr


def test_predict_streams_reformatted_table_in_row_order(shared_workspace, trained_run, monkeypatch):
    monkeypatch.setattr(file_reader, "ROWS_PER_CHUNK", 70)
    table = LOANS.drop(columns="repaid").iloc[:, ::-1]
    table = table.assign(remark="1.234").rename(columns=str.upper)
    table.to_csv(shared_workspace.directory / "new.csv", index=False, sep=";", decimal=",")

    predictions, stderr = run_predict(shared_workspace, trained_run, "new.csv")

    assert stderr == ""
    assert list(predictions) == OUTPUT_COLUMNS
    expected = load(trained_run.directory).predict(LOANS)
    pd.testing.assert_frame_equal(predictions, expected, atol=1e-5, check_dtype=False)


def test_predict_counts_unseen_categories_and_missing_values(shared_workspace, trained_run):
    table = LOANS[:9].assign(rooms=None, city=["Oslo"] * 2 + ["Bern"] * 7)
    table.to_csv(shared_workspace.directory / "new.csv", index=False)

    predictions, stderr = run_predict(shared_workspace, trained_run, "new.csv")

    assert len(predictions) == 9
    assert "9 in 'rooms', 2 in 'city'" in stderr


def test_predict_keeps_existing_output_after_invalid_last_row(
    shared_workspace, trained_run, monkeypatch
):
    monkeypatch.setattr(file_reader, "ROWS_PER_CHUNK", 70)
    output_path = shared_workspace.directory / "existing.csv"
    output_path.write_text("earlier")
    table = LOANS.assign(rooms=[*LOANS["rooms"][:-1], "many"])
    table.to_csv(shared_workspace.directory / "new.csv", index=False)

    result = shared_workspace.run_command(
        "predict", f"run={trained_run.directory}", "input=new.csv", "output=existing.csv"
    )

    assert "new.csv, row 601, column 'rooms'" in result.assert_user_error()
    assert output_path.read_text() == "earlier"


def test_predict_imports_neither_lightning_nor_hydra(shared_workspace, trained_run):
    arguments = [
        "predict",
        f"run={trained_run.directory}",
        f"input={LOANS_FILE}",
        "output=predictions.csv",
    ]
    command = [sys.executable, "-X", "importtime", "-m", "end2_lightning", *arguments]

    process = subprocess.run(
        command, cwd=shared_workspace.directory, capture_output=True, text=True, check=True
    )

    imported_modules = {line.rpartition("|")[2].strip() for line in process.stderr.splitlines()}
    assert imported_modules & {"torch", "pytorch_lightning", "hydra", "torchmetrics"} == {"torch"}


def test_export_with_wrong_outputs_is_not_written(shared_workspace, trained_run, monkeypatch):
    monkeypatch.setitem(decompositions.DECOMPOSITIONS, torch.ops.aten.digamma.default, torch.log)

    result = shared_workspace.run_command(
        "export", f"run={trained_run.directory}", "output=wrong.onnx"
    )

    assert "differs" in result.assert_user_error()
    assert not (shared_workspace.directory / "wrong.onnx").exists()
