"""End-to-end runs on data for which a random split would give optimistic metrics."""

import json
import shutil

import numpy as np
import pandas as pd
import pytest
from helpers import TINY_FOLDS, merge_overrides, raises_user_error
from sklearn.neighbors import KNeighborsClassifier
from sklearn.tree import DecisionTreeClassifier

from end2_lightning import UserError, distill, load
from end2_lightning.artifacts.run_directory import RunDirectory
from end2_lightning.deployment.verdict import compute_run_verdict
from end2_lightning.utils.diagnostics import Severity

pytestmark = pytest.mark.usefixtures("short_detector_training", "without_figures")

TABLE_OVERRIDES = merge_overrides(
    "data=table",
    "data.target=y",
    "data.folds=3",
    *TINY_FOLDS,
    "ensemble.steps=80",
    "model.steps=80",
)
GROUPED_OVERRIDES = [*TABLE_OVERRIDES, "data.path=people.csv"]
DISTILL_OVERRIDES = [
    "model.steps=60",
    "model.min_epochs=1",
    "auxiliary.synthetic_rows=500",
    "control=false",
]


def compute_verdict(run_directory):
    return compute_run_verdict(RunDirectory(run_directory))


@pytest.fixture(scope="module")
def grouped_table(shared_workspace):
    """100 people with five similar rows each. A person's label is random, so the true error is 50%."""
    generator = np.random.default_rng(0)
    person_features = generator.normal(size=(100, 5))
    noise = generator.normal(0, 0.01, (500, 5))
    person_labels = generator.choice(["a", "b"], 100)
    table = pd.DataFrame(person_features.repeat(5, 0) + noise).add_prefix("x")
    table["person"] = np.arange(500) // 5
    table["y"] = person_labels.repeat(5)
    table.to_csv(shared_workspace.directory / "people.csv", index=False)
    return table


@pytest.fixture(scope="module")
def grouped_run(shared_workspace, grouped_table):
    return shared_workspace.run_command(*GROUPED_OVERRIDES, "calibration.coverage=0.9")


def test_grouped_rows_report_error_on_unseen_groups(grouped_run):
    record = RunDirectory(grouped_run.directory).record
    assert 0.35 < grouped_run.get_method_rows("end2_matched")["error"].item() < 0.65
    assert record.holdout.random_split_score < 0.15
    assert record.row_counts.train == 500
    assert record.row_counts.test == 500
    assert 0.8 < record.deployment.coverage < 0.98
    assert "Do not ship" in grouped_run.stdout
    assert "100 values of 'person'" in grouped_run.stdout
    assert "A random split" in " ".join(compute_verdict(grouped_run.directory).sentences)


def test_saved_student_is_independent_of_folds(grouped_table, grouped_run, shared_workspace):
    test_table = grouped_table.assign(person=grouped_table["person"] + 100, x0=-grouped_table["x0"])
    test_table.to_csv(shared_workspace.directory / "later.csv", index=False)

    run = shared_workspace.run_command(
        *GROUPED_OVERRIDES, "data.validation_size=0", "data.test=later.csv"
    )

    assert run.trained_counts == (0, 0)
    expected = load(grouped_run.directory).predict(grouped_table)["p_a"]
    assert load(run.directory).predict(grouped_table)["p_a"].equals(expected)


@pytest.mark.usefixtures("grouped_table")
@pytest.mark.parametrize(("step_count", "expected_fold_steps"), [(90, 90), (300, 200), (900, 360)])
def test_fold_shortens_only_long_training(shared_workspace, step_count, expected_fold_steps):
    training = [f"model.steps={step_count}", "model.batch_size=256", "evaluation.fold_steps=0.4"]
    overrides = merge_overrides(*GROUPED_OVERRIDES, *training)
    plan = shared_workspace.prepare_experiment(*overrides)
    fold = plan.splits[0].folds[0]
    spec = plan.students.get_spec(fold)
    batch_plan = fold.data.plan_batches(spec.training, spec.method)
    assert batch_plan.total_steps == pytest.approx(expected_fold_steps, abs=40)


@pytest.mark.usefixtures("grouped_table")
@pytest.mark.parametrize(
    ("duration_overrides", "expected_row_count"),
    [(["model.steps=3000"], 30_000), (["model.epochs=3", "model.holdout=0"], 3 * 500)],
)
def test_synthetic_row_count_is_limited_by_student_draws(
    shared_workspace, duration_overrides, expected_row_count
):
    auxiliary_overrides = ["auxiliary.synthetic_rows=30000", "auxiliary.batch_share=0.5"]
    overrides = merge_overrides(*GROUPED_OVERRIDES, *auxiliary_overrides, *duration_overrides)
    plan = shared_workspace.prepare_experiment(*overrides)
    assert len(plan.data.auxiliary_inputs) == expected_row_count


def write_drifting_tables(directory):
    """Write 300 days as old.csv and the next 100 as new.csv. The decision boundary rotates over time."""
    generator = np.random.default_rng(0)
    days = np.arange(400).repeat(3)
    table = pd.DataFrame(generator.normal(size=(1200, 2)), columns=["a", "b"])
    angles = np.pi * (days / 330) ** 2
    scores = np.cos(angles) * table["a"] + np.sin(angles) * table["b"]
    table["day"] = (np.datetime64("2024-01-01") + days).astype(str)
    table["y"] = np.where(scores > 0, "yes", "no")
    table[days < 300].to_csv(directory / "old.csv", index=False)
    table[days >= 300].to_csv(directory / "new.csv", index=False)


def test_concept_drift_is_reported_equally_by_run_and_bare_bundle(workspace):
    write_drifting_tables(workspace.directory)
    run = workspace.run_command(*TABLE_OVERRIDES, "data.path=old.csv")
    run_verdict = compute_verdict(run.directory)
    assert "later rows" in run.stdout
    findings = [*run_verdict.findings, *run_verdict.run_findings]
    assert "drift" in [finding.code for finding in findings]
    assert run_verdict.decision != "ship"
    drift_ratio = RunDirectory(run.directory).record.holdout.drift_ratio
    assert f"{drift_ratio:.1f} times the loss" in run.stderr

    load(run.directory).save(workspace.directory / "bare")
    output_directory = workspace.directory / "evaluation"
    verdicts = []
    for model_path in (run.directory, "bare"):
        result = workspace.run_command(
            "evaluate", f"run={model_path}", "input=new.csv", "output=evaluation"
        )
        assert result.exit_code == 0, result.stderr
        record = json.loads((output_directory / "evaluation.json").read_text())
        verdicts.append(record["verdict"])
        shutil.rmtree(output_directory)
    assert verdicts[0] == verdicts[1]
    assert "its run's test rows" in " ".join(verdicts[1]["sentences"])


@pytest.fixture(scope="module")
def cross_validated_members():
    """Three 1-NN classifiers, each trained without one fold, with their `x`, `y` and `folds`."""
    generator = np.random.default_rng(0)
    x = generator.normal(size=(600, 2))
    scores = x[:, 0] + generator.normal(0, 0.7, 600)
    y = (scores > 0).astype(int)
    folds = np.arange(600) % 3
    members = []
    for fold in range(3):
        is_train = folds != fold
        members.append(KNeighborsClassifier(1).fit(x[is_train], y[is_train]))
    return members, x, y, folds


def test_distill_with_folds_reports_out_of_fold_error(cross_validated_members, tmp_path):
    members, x, y, folds = cross_validated_members
    fold_errors = []
    for fold, member in enumerate(members):
        is_test = folds == fold
        fold_errors.append(1 - member.score(x[is_test], y[is_test]))

    student = distill(members, x, y, folds=folds, overrides=DISTILL_OVERRIDES, output=tmp_path)

    ensemble_row = student.results.query("method == 'ensemble'")
    assert ensemble_row["error"].item() == pytest.approx(np.mean(fold_errors))
    assert not student.results["in_sample"].any()


def test_distill_raises_on_members_in_wrong_fold_order(cross_validated_members):
    members, x, y, folds = cross_validated_members
    with pytest.raises(UserError, match="fold"):
        distill(members[::-1], x, y, folds=folds, overrides=DISTILL_OVERRIDES)


def test_distill_without_test_rows_is_undecided(cross_validated_members, tmp_path):
    members, x, y, _ = cross_validated_members
    distill(members, x, y, overrides=DISTILL_OVERRIDES, output=tmp_path)
    verdict = compute_verdict(tmp_path)
    assert verdict.headline == "Undecided whether to ship this student: the metrics are in-sample."


def test_distill_raises_on_training_rows_as_test_rows(cross_validated_members):
    members, x, y, _ = cross_validated_members
    with raises_user_error("no_unseen_rows", match="x_test"):
        distill(members, x, y, x_test=x, y_test=y, overrides=DISTILL_OVERRIDES)


def test_teacher_without_knowledge_uncertainty_skips_rank_check(tmp_path):
    x = np.random.default_rng(0).normal(size=(600, 2))
    x[:, 0] += 2 * np.sign(x[:, 0])  # the margin makes all members agree
    y = (x[:, 0] > 0).astype(int)
    x_train, x_test = np.split(x, 2)
    y_train, y_test = np.split(y, 2)
    members = []
    for start in range(3):
        tree = DecisionTreeClassifier(random_state=0)
        members.append(tree.fit(x_train[start::3], y_train[start::3]))

    distill(
        members,
        x_train,
        y_train,
        x_test=x_test,
        y_test=y_test,
        overrides=DISTILL_OVERRIDES,
        output=tmp_path,
    )

    assert compute_verdict(tmp_path).decision == "ship"


@pytest.mark.parametrize(
    ("overrides", "expected_count"),
    [([], 1), (["data.numeric=[tax]"], 0), (["data.drop=[tax]"], 0)],
)
def test_target_leakage_is_reported_unless_column_is_named(workspace, overrides, expected_count):
    generator = np.random.default_rng(0)
    carats = generator.uniform(1, 2, 300)
    prices = (1000 * carats + generator.normal(0, 300, 300)).round()
    table = pd.DataFrame({"carat": carats, "tax": 0.08 * prices, "y": prices})
    table.to_csv(workspace.directory / "gems.csv", index=False)

    plan = workspace.prepare_experiment(
        *TABLE_OVERRIDES, "data.path=gems.csv", "data.task=regression", *overrides
    )

    messages = [finding.sentence for finding in plan.findings if finding.severity == Severity.DOUBT]
    assert len(messages) == expected_count
    assert all("'tax'" in message for message in messages)
