"""The command line and `distill` preprocess a table identically."""

import torch
from helpers import TINY_HOLDOUT, make_loans_table
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer

import end2_lightning
from end2_lightning.ingestion.modalities import read_inputs


def make_mixed_table():
    """Return loans with numbers, dates, categories, free text, an identifier and missing values."""
    table = make_loans_table(400)
    table["comment"] = [
        f"caller number {index} asked about the rate, and will ring again" for index in range(400)
    ]
    table.loc[::7, "city"] = None
    table.loc[::9, "opened"] = None
    return table


def fit_members(x, y):
    """Return two classifiers of the income, each fitted on every other row."""
    select_income = FunctionTransformer(lambda frame: frame[["income"]].fillna(4000) / 1000)
    members = []
    for start in range(2):
        pipeline = make_pipeline(select_income, LogisticRegression())
        members.append(pipeline.fit(x[start::2], y[start::2]))
    return members


def test_cli_and_distill_compute_identical_features(workspace, without_figures):
    table = make_mixed_table()
    table.to_csv(workspace.directory / "loans.csv", index=False)
    x = table.drop(columns="repaid")
    y = table["repaid"]

    run = workspace.run_command(
        "data=table", "data.path=loans.csv", "data.target=repaid", *TINY_HOLDOUT
    )
    assert run.exit_code == 0, run.stderr
    cli_kind = end2_lightning.load(run.directory).model.input_kind

    overrides = [
        override for override in TINY_HOLDOUT if not override.startswith(("ensemble", "teacher"))
    ]
    student = end2_lightning.distill(fit_members(x, y), x, y, overrides=overrides)
    distill_kind = student.model.input_kind

    for input_kind in (cli_kind, distill_kind):
        column_types = {column.name: column.column_type for column in input_kind.columns}
        assert column_types["opened"] == "date"
        assert column_types["income"] == "number"
        assert column_types["city"] == "category"
        assert column_types["comment"] == "text"
        assert "loan_id" not in column_types

    cli_features = read_inputs(cli_kind, x)
    assert cli_features.shape[1] > 8
    assert cli_features.isfinite().all()
    assert torch.equal(cli_features, read_inputs(distill_kind, x))
