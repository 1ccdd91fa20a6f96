"""End-to-end tests of the calibrated coverage and false alarm rate, and of the gates."""

import numpy as np
import pytest
from helpers import make_loans_table
from run_helpers import LOANS, LOANS_FILE, LOANS_OVERRIDES, REGRESSION_OVERRIDES

from end2_lightning import load

CALIBRATION_OVERRIDES = [
    "calibration.false_alarm_rate=0.2",
    "calibration.temperature=true",
    "data.path=large.csv",
    "data.validation_size=2000",
]


@pytest.fixture(scope="module")
def loans_workspace(shared_workspace):
    LOANS.to_csv(shared_workspace.directory / LOANS_FILE, index=False)
    make_loans_table(3300).to_csv(shared_workspace.directory / "large.csv", index=False)
    return shared_workspace


@pytest.mark.usefixtures("tables_only")
def test_prediction_sets_and_ood_flags_keep_rates_on_new_rows(loans_workspace):
    # A set always contains the prediction, so its coverage is never below the accuracy, which is 90% here.
    run = loans_workspace.run_command(
        *LOANS_OVERRIDES, *CALIBRATION_OVERRIDES, "calibration.coverage=0.97"
    )
    table = make_loans_table(3000, seed=1)

    predictions = load(run.directory).predict(table)

    prediction_sets = predictions["prediction_set"].str.split("|")
    is_covered = [
        label in labels for label, labels in zip(table["repaid"], prediction_sets, strict=True)
    ]
    assert np.mean(is_covered) == pytest.approx(0.97, abs=0.02)
    assert predictions["is_ood"].mean() == pytest.approx(0.2, abs=0.04)


@pytest.mark.usefixtures("tables_only")
def test_intervals_keep_coverage_and_widen_for_ood_rows(loans_workspace):
    overrides = [*REGRESSION_OVERRIDES, *CALIBRATION_OVERRIDES, "calibration.coverage=0.8"]
    run = loans_workspace.run_command(*LOANS_OVERRIDES, *overrides)
    table = make_loans_table(3000, seed=1).dropna()

    predictions = load(run.directory).predict(table)

    is_ood = predictions["is_ood"]
    is_covered = table["income"].between(predictions["lower"], predictions["upper"])
    widths = predictions["upper"] - predictions["lower"]
    assert is_covered[~is_ood].mean() == pytest.approx(0.8, abs=0.04)
    assert widths[is_ood].min() >= widths[~is_ood].quantile(0.99)
    assert is_covered.mean() > 0.76


def test_five_calibration_rows_give_full_sets_and_warning(loans_workspace):
    run = loans_workspace.run_command(
        *LOANS_OVERRIDES, "calibration.coverage=0.9", "data.validation_size=5"
    )
    assert "5 calibration rows" in run.stderr
    predictions = load(run.directory).predict(LOANS)
    assert set(predictions["prediction_set"]) == {"no|yes"}


def test_passed_gates_exit_with_zero(loans_workspace):
    run = loans_workspace.run_command(*LOANS_OVERRIDES, "gate.error=0.9", "gate.agreement=0.1")
    assert run.exit_code == 0


def test_failed_gate_exits_with_one_and_keeps_model(loans_workspace):
    run = loans_workspace.run_command(
        *LOANS_OVERRIDES, "gate.error=0.9", "gate.knowledge_spearman=1.0"
    )
    assert run.exit_code == 1
    assert "gate.error" not in run.stderr
    assert "gate.knowledge_spearman=1 fails" in run.stderr
    assert (run.directory / "model").is_dir()


def test_misspelled_gate_suggests_metric(loans_workspace):
    run = loans_workspace.run_command(*LOANS_OVERRIDES, "gate.agrement=0.9")
    assert "gate.agreement?" in run.assert_user_error()
