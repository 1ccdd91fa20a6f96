"""Shared data and helpers of the end-to-end tests that train on a user's own files."""

import pandas as pd
from helpers import TINY_TABLE, make_loans_table

LOANS = make_loans_table(600)
# The spaces and the parentheses check that paths need no quoting.
LOANS_FILE = "my loans (2024).csv"
LOANS_OVERRIDES = ["data=table", f"data.path={LOANS_FILE}", "data.target=repaid", *TINY_TABLE]
REGRESSION_OVERRIDES = ["data.target=income", "data.task=regression"]


def run_predict(workspace, run, input_path):
    """Run `end2 predict` with the model of `run`, and return the content of predictions.csv and standard error."""
    result = workspace.run_command(
        "predict", f"run={run.directory}", f"input={input_path}", "output=predictions.csv"
    )
    assert result.exit_code == 0, result.stderr
    predictions = pd.read_csv(workspace.directory / "predictions.csv", keep_default_na=False)
    return predictions, result.stderr
