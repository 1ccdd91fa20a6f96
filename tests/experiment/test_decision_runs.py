"""Selective prediction, miss costs, sample weights and drift monitoring, through the command line."""

import dataclasses
import json
import re
from unittest import mock

import numpy as np
import pandas as pd
import pytest
from helpers import TINY_FOLDS, TINY_HOLDOUT
from sklearn import metrics

from end2_lightning import load
from end2_lightning.deployment import ood_discriminator
from end2_lightning.experiment.students import StudentPlan

BASE_OVERRIDES = [
    *TINY_FOLDS,
    "teacher=networks",
    "data.folds=2",
    "ensemble.steps=150",
    "model.steps=200",
    "evaluation.fold_steps=1",
]
SHORT_TRAINING = ["ensemble.steps=60", "model.steps=80"]
# The markup checks that the report escapes class names.
HIGH_RISK = "<b>high</b>"
TASK_BY_TARGET = {"risk": "classification", "amount": "regression"}


def make_payments(row_count, seed=0):
    """Return a table in which `risk` is high in about 30% of the rows, mostly determined by the columns a and b."""
    generator = np.random.default_rng(seed)
    features = generator.normal(size=(row_count, 3)).round(3)
    table = pd.DataFrame(features, columns=["a", "b", "noise"])
    table["shop"] = generator.choice(["north", "south", "web"], row_count)
    noise_scales = np.where(table["b"] > 0.5, 1, 0.1)
    noise = generator.normal(size=row_count) * noise_scales
    table["amount"] = table["a"] + table["b"] / 2 + noise
    table["risk"] = np.where(table["amount"] > 0.6, HIGH_RISK, "low")
    return table


def make_mislabeled_payments():
    """Return 3,000 payments, of which the one with the lowest amount is wrongly labeled as high risk."""
    table = make_payments(3000)
    table.loc[table["amount"].idxmin(), "risk"] = HIGH_RISK
    return table


def train_model(workspace, table, *overrides, target="risk", base_overrides=BASE_OVERRIDES):
    """Train on `table` to predict `target`, without the other target column."""
    other_targets = [name for name in TASK_BY_TARGET if name != target]
    table.drop(columns=other_targets).to_csv(workspace.directory / "rows.csv", index=False)
    data_overrides = [
        "data.path=rows.csv",
        f"data.target={target}",
        f"data.task={TASK_BY_TARGET[target]}",
    ]
    return workspace.run_command("data=table", *data_overrides, *base_overrides, *overrides)


def evaluate_table(workspace, run, table):
    """Run `end2 evaluate` on `table`, and return a result whose `directory` is the evaluation's."""
    table.to_csv(workspace.directory / "new.csv", index=False)
    result = workspace.run_command(
        "evaluate", f"run={run.directory}", "input=new.csv", "output=evaluation"
    )
    assert result.exit_code == 0, result.stderr
    result.directory = workspace.directory / "evaluation"
    return result


def read_findings(result, file_name="evaluation.json"):
    """Return the findings in the output file `file_name` of the command `result`, by code."""
    record = json.loads((result.directory / file_name).read_text())
    return {finding["code"]: finding for finding in record["findings"]}


@pytest.fixture(scope="module", autouse=True)
def short_discriminator_training():
    """No assertion here depends on the OOD detector's discriminator, whose training takes a quarter of the time."""
    with mock.patch.object(ood_discriminator, "MAX_STEPS", 10):
        yield


@pytest.fixture(scope="module")
def trained_run(shared_workspace):
    run = train_model(shared_workspace, make_mislabeled_payments(), "decision.max_error=0.02")
    assert run.exit_code == 0, run.stderr
    return run


def test_accepted_rows_satisfy_max_error(trained_run):
    model = load(trained_run.directory)
    table = make_payments(20_000, seed=1)
    predictions = model.predict(table)
    is_accepted = predictions["accept"]
    is_wrong = predictions["prediction"] != table["risk"]
    reported_rate = trained_run.get_method_rows("end2_matched")["accepted_share"].item()

    assert is_wrong[is_accepted].mean() <= 0.02 < is_wrong.mean()
    assert is_accepted.mean() == pytest.approx(reported_rate, abs=0.03)
    assert is_accepted.mean() > 0.6
    assert f"it accepts {reported_rate:.1%} of the test rows" in trained_run.stdout
    assert "are wrong (the limit is 2%)" in trained_run.stdout

    accepted_rows = table[is_accepted][:200]
    for corruption in ({"a": -400.0}, {"shop": "moon"}, {"noise": np.nan}):
        corrupted_rows = accepted_rows.assign(**corruption)
        assert not model.predict(corrupted_rows)["accept"].any()


@pytest.mark.usefixtures("trained_run", "tables_only")
def test_saved_model_that_never_predicts_class_accepts_nothing(shared_workspace, monkeypatch):
    build_bundle = StudentPlan.build_bundle

    def build_bundle_without_first_class(students, data, model):
        bundle = build_bundle(students, data, model)
        is_fold = data.full_data is not None
        if is_fold:
            return bundle
        weights = dict(bundle.network_weights[0])
        (bias_name,) = [name for name in weights if name.endswith("head.bias")]
        weights[bias_name] = weights[bias_name].clone()
        weights[bias_name][0] -= 100
        return dataclasses.replace(bundle, network_weights=[weights])

    monkeypatch.setattr(StudentPlan, "build_bundle", build_bundle_without_first_class)
    run = train_model(shared_workspace, make_mislabeled_payments(), "decision.max_error=0.1")

    findings = read_findings(run, "run.json")
    assert findings["differs_from_folds"]["severity"] == "doubt"
    assert f"'{HIGH_RISK}' on 0 of 3,000" in findings["differs_from_folds"]["sentence"]
    assert "data.validation_size" in findings["nothing_accepted"]["next_step"]
    predictions = load(run.directory).predict(make_payments(500, seed=1))
    assert not predictions["accept"].any()


def test_report_shows_verdict_and_collapses_the_rest(trained_run):
    page = (trained_run.directory / "report.html").read_text("utf-8")
    visible_html, _findings_html, analysis_html, collapsed_html = page.split("<details>", 3)
    titles = re.findall("<h2>(.*?)</h2>", analysis_html)

    assert visible_html.count("<table>") == 1
    assert "<figure>" not in visible_html
    assert "<h1>Predicting risk from rows.csv</h1>" in visible_html
    assert titles[:3] == [
        "Risk-coverage curve",
        "Selective prediction with a guarantee",
        "Confusion matrix",
    ]
    assert {
        "ROC and precision-recall curves",
        "Permutation importance",
        "Deferral to the teacher",
    } < set(titles)
    assert "Fidelity to the teacher" in collapsed_html
    assert "end2_matched" not in page.split("<summary>Settings")[0]
    assert "<b>high" not in page
    assert ('has-care">' in visible_html) == ("student with care" in visible_html)


def test_report_lists_mislabeled_row_first(trained_run):
    page = (trained_run.directory / "report.html").read_text("utf-8")
    _visible_html, _findings_html, analysis_html, _ = page.split("<details>", 3)
    mislabeled_index = make_payments(3000)["amount"].idxmin()
    line_number = mislabeled_index + 2  # lines count from 1, and the first is the header
    first_row_pattern = rf"Suspected label errors</h2>.*?</tr>\s*<tr><td[^>]*>{line_number}<"
    assert re.search(first_row_pattern, analysis_html, re.DOTALL)


def test_column_importance_ranks_informative_columns_first(trained_run):
    arrays = np.load(trained_run.directory / "predictions.npz")
    ranking = np.argsort(-arrays["column_importance"])
    assert arrays["column_names"][ranking[:2]].tolist() == ["a", "b"]


@pytest.mark.parametrize(
    ("row_count", "expected_code"), [(40, "false_alarms"), (2000, "false_alarms_changed")]
)
def test_ood_rate_of_zero_is_a_change_only_on_many_rows(
    shared_workspace, trained_run, row_count, expected_code
):
    table = make_payments(3000, seed=8).drop(columns="risk")
    is_ood = load(trained_run.directory).predict(table)["is_ood"]
    evaluation = evaluate_table(shared_workspace, trained_run, table[~is_ood].head(row_count))
    assert expected_code in read_findings(evaluation)


def test_unlabeled_rows_without_drift_give_no_warning(shared_workspace, trained_run):
    for seed, row_count in enumerate((40, 300, 5000), start=5):
        table = make_payments(row_count, seed).drop(columns="risk").sort_values("a")
        evaluation = evaluate_table(shared_workspace, trained_run, table)
        assert "no change is detected. The error is unknown." in evaluation.stdout
        assert {"inputs_steady", "accepted_share", "no_labels"} <= set(read_findings(evaluation))

    result_row = evaluation.results.iloc[0]
    label_metrics = result_row[["error", "nll", "accepted_error"]].astype(float)
    assert np.isnan(label_metrics).all()
    is_accepted = load(trained_run.directory).predict(table)["accept"]
    assert result_row["accepted_share"] == pytest.approx(is_accepted.mean())


def make_drifted_payments():
    """Return 100 days without labels, in which one shop is absent, and column b is higher from 2025-03-22."""
    day_offsets = (np.arange(3000) // 30).astype("m8[D]")
    days = np.datetime64("2025-01-01") + day_offsets
    table = make_payments(3000, seed=2).assign(risk="", day=days.astype(str))
    table.loc[table["day"] >= "2025-03-22", "b"] += 1.5
    table.loc[table["shop"] == "north", "shop"] = "web"
    return table


def test_drift_is_reported_with_column_and_onset(shared_workspace, trained_run):
    shuffled_table = make_drifted_payments().sample(frac=1, random_state=0)

    evaluation = evaluate_table(shared_workspace, trained_run, shuffled_table)

    record = json.loads((evaluation.directory / "evaluation.json").read_text())
    drifts = {drift["what"]: drift for drift in record["moves"]}
    assert set(drifts) == {"column b", "column shop"}
    assert drifts["column b"]["how"] == "is higher"
    assert drifts["column shop"]["since"] == "the first rows"
    assert "2025-03-20" <= drifts["column b"]["since"].removeprefix("about ") <= "2025-03-24"
    assert read_findings(evaluation)["inputs_moved"]["severity"] == "care"
    assert "column b is higher since about 2025-03-2" in evaluation.stdout


def test_changed_acceptance_rate_is_reported(shared_workspace, trained_run):
    table = make_drifted_payments()
    table["b"] = table["b"].abs() + 0.6  # the labels are noisy in this range
    evaluation = evaluate_table(shared_workspace, trained_run, table)
    assert "accepted_share_changed" in read_findings(evaluation)


@pytest.mark.usefixtures("tables_only")
def test_evaluate_stops_model_that_exceeds_max_error(shared_workspace, trained_run):
    table = make_payments(3000, seed=3)
    evaluation = evaluate_table(shared_workspace, trained_run, table)
    assert "limit_broken" not in read_findings(evaluation)

    table.loc[::25, "risk"] = HIGH_RISK
    evaluation = evaluate_table(shared_workspace, trained_run, table)
    assert read_findings(evaluation)["limit_broken"]["severity"] == "stop"


@pytest.mark.usefixtures("tables_only")
def test_small_sample_accepts_nothing_and_reports_required_rows(workspace):
    base_overrides = [*TINY_FOLDS, "data.folds=2"]
    run = train_model(
        workspace, make_payments(120), "decision.max_error=0.01", base_overrides=base_overrides
    )

    assert re.search(
        r"Nothing is accepted, as 120 held-out rows cannot .* (About|at least) [\d,]+ ", run.stderr
    )
    predictions = load(run.directory).predict(make_payments(500, seed=1))
    assert not predictions["accept"].any()


@pytest.mark.usefixtures("tables_only")
def test_accepted_regression_rows_are_within_tolerance(workspace):
    overrides = ["decision.max_error=0.05", "decision.tolerance=0.4", "data.validation_size=0.3"]
    run = train_model(workspace, make_payments(3000), *overrides, target="amount")

    table = make_payments(10_000, seed=1)
    predictions = load(run.directory).predict(table)
    is_accepted = predictions["accept"]
    is_wrong = (predictions["prediction"] - table["amount"]).abs() > 0.4
    assert is_wrong[is_accepted].mean() <= 0.05 < is_wrong.mean()
    assert is_accepted.mean() > 0.4


def make_weighted_payments(seed):
    table = make_payments(2000, seed)
    table["size"] = 1 + 2 * (table["b"] > 0)
    return table


def compute_sklearn_metrics(table, predictions):
    """Return the weighted metrics of `predictions` by result column, for a cost of 10 on missing a high risk."""
    weights = table["size"]
    is_high = table["risk"] != "low"
    probabilities = predictions[f"p_{HIGH_RISK}"]
    is_predicted_high = predictions["prediction"] != "low"
    row_costs = (is_predicted_high != is_high) * np.where(is_high, 10, 1)
    return {
        "error": 1 - metrics.accuracy_score(is_high, probabilities > 0.5, sample_weight=weights),
        "nll": metrics.log_loss(is_high, probabilities, sample_weight=weights),
        "roc_auc": metrics.roc_auc_score(is_high, probabilities, sample_weight=weights),
        "average_precision": metrics.average_precision_score(
            is_high, probabilities, sample_weight=weights
        ),
        "precision": metrics.precision_score(is_high, is_predicted_high, sample_weight=weights),
        "recall": metrics.recall_score(is_high, is_predicted_high, sample_weight=weights),
        "f1": metrics.f1_score(is_high, is_predicted_high, sample_weight=weights),
        "cost": np.average(row_costs, weights=weights),
        "accepted_share": np.average(predictions["accept"], weights=weights),
    }


@pytest.mark.usefixtures("tables_only")
def test_costs_and_weights_match_sklearn_metrics_and_export(workspace):
    test_table = make_weighted_payments(seed=1)
    test_table.to_csv(workspace.directory / "test.csv", index=False)
    overrides = [
        f"decision.miss_cost={{{HIGH_RISK}:10}}",
        "decision.max_error=0.05",
        "data.weight=size",
        "data.test=test.csv",
        "data.validation_size=0.4",
        "gate.recall=0.9",
    ]
    run = train_model(workspace, make_weighted_payments(seed=0), *overrides, *SHORT_TRAINING)
    assert run.exit_code == 0, run.stderr

    model = load(run.directory)
    predictions = model.predict(test_table)
    probabilities = predictions[f"p_{HIGH_RISK}"]
    is_predicted_high = predictions["prediction"] != "low"
    expected_confidence = np.where(is_predicted_high, probabilities, 1 - probabilities)
    assert "size" not in model.reader.columns.names
    # A miss cost of 10 moves the decision threshold to 1 / (1 + 10).
    assert (is_predicted_high == (probabilities > 1 / 11)).all()
    assert predictions["confidence"].to_numpy() == pytest.approx(expected_confidence)

    expected = compute_sklearn_metrics(test_table, predictions)
    evaluation = evaluate_table(workspace, run, test_table)
    for results in (run.get_method_rows("end2_matched"), evaluation.results):
        actual = results.iloc[0][list(expected)].to_dict()
        assert actual == pytest.approx(expected, rel=1e-4)

    export_path = workspace.directory / "model.onnx"
    model.export(export_path, inputs="columns")
    exported_predictions = load(export_path).predict(test_table)
    decision_columns = ["prediction", "accept"]
    assert 0.2 < exported_predictions["accept"].mean() < 1
    pd.testing.assert_frame_equal(
        exported_predictions[decision_columns], predictions[decision_columns]
    )


@pytest.mark.usefixtures("tables_only")
@pytest.mark.parametrize("teacher", ["networks", "trees"])
def test_sample_weights_shift_predicted_probabilities(workspace, teacher):
    table = make_payments(1500)
    table["risk"] = np.random.default_rng(0).choice(["high", "low"], 1500)
    table["size"] = np.where(table["risk"] == "high", 4, 1)
    overrides = ["data.weight=size", f"teacher={teacher}", "data.validation_size=0.1"]

    run = train_model(workspace, table, *overrides, *SHORT_TRAINING)

    predictions = load(run.directory).predict(make_payments(500, seed=1))
    # The classes are equally frequent, so weights of 4 and 1 give a probability of 4 / (4 + 1).
    assert predictions["p_high"].mean() == pytest.approx(0.8, abs=0.05)


@pytest.mark.parametrize(
    ("overrides", "target", "expected_text"),
    [
        (["decision.miss_cost={hihg:10}"], "risk", "'hihg'"),
        (["decision.miss_cost={low:-1}"], "risk", "above 0"),
        (["decision.miss_cost=3"], "risk", "{fraud:10}"),
        (["decision.miss_cost={low:2}"], "amount", "decision.miss_cost"),
        (["decision.tolerance=1"], "risk", "regression"),
        (["decision.max_error=0.1"], "amount", "decision.tolerance"),
        (["decision.max_error=2"], "risk", "from 0.0001 to 0.5"),
        (["decision.max_error=0.1", "data.validation_size=0"], "risk", "fitted on validation rows"),
        (["data.weight=a"], "risk", "row 3"),
        (["data.weight=shop"], "risk", "row 2"),
    ],
)
def test_invalid_decision_config_raises_before_training(
    shared_workspace, overrides, target, expected_text
):
    table = make_payments(50).assign(a=1)
    table.loc[1, "a"] = -1  # an invalid weight

    result = train_model(
        shared_workspace, table, *overrides, target=target, base_overrides=TINY_HOLDOUT
    )

    assert expected_text in result.assert_user_error()
    assert result.trained_counts == (0, 0)
