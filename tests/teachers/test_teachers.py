"""The built-in teachers of tables: networks, boosted trees, their mixture, and snapshots."""

from unittest import mock

import lightgbm
import numpy as np
import pandas as pd
import pytest
import torch
from helpers import TINY_HOLDOUT, make_loans_table
from torch.testing import assert_close

from end2_lightning import load
from end2_lightning.experiment.evaluation import combine_member_outputs
from end2_lightning.experiment.plan import resolve_student_method
from end2_lightning.tabular.gbdt_teacher import predict_raw_scores
from end2_lightning.utils.process_state import configure_torch

pytestmark = pytest.mark.usefixtures("short_detector_training", "without_figures")

TABLE_OVERRIDES = ["data=table", "data.path=loans.csv", "data.target=repaid", *TINY_HOLDOUT]
REGRESSION_OVERRIDES = ["data.path=noisy.csv", "data.target=y", "data.task=regression"]


@pytest.fixture(scope="module")
def table_workspace(shared_workspace):
    """A workspace with loans.csv, and noisy.csv, whose noise has a standard deviation of 2 for x > 0, and else 0.3."""
    make_loans_table(500).to_csv(shared_workspace.directory / "loans.csv", index=False)
    rng = np.random.default_rng(0)
    x = rng.uniform(-1, 1, 2000)
    noise = np.where(x > 0, 2, 0.3) * rng.normal(size=2000)
    table = pd.DataFrame({"x": x, "y": 1e4 + 10 * x + noise})
    table.to_csv(shared_workspace.directory / "noisy.csv", index=False)
    return shared_workspace


def get_teacher_keys(plan):
    return {teacher.key.name for teacher in plan.ensemble.teachers}


def read_test_outputs(ensemble):
    """Return the cached outputs [N, M, K] of `ensemble` for the test rows."""
    chunks = ensemble.get_split_outputs("test").iterate_chunks()
    return torch.cat(list(chunks))


def assert_ensemble_is_accurate(plan, task_name):
    labels = plan.data.dataset.test.labels
    prediction = combine_member_outputs(plan.data.task, plan.ensemble.get_split_outputs("test"))
    if task_name == "regression":
        residuals = prediction.mean[:, 0] - labels
        assert residuals.std() < 2
    else:
        is_wrong = prediction.mean.argmax(1) != labels
        assert is_wrong.double().mean() < 0.2


@pytest.mark.parametrize("task_name", ["classification", "regression"])
@pytest.mark.parametrize("teacher_name", ["networks", "trees", "mixed", "snapshots"])
def test_teacher_trains_distinct_members_and_reuses_them(table_workspace, teacher_name, task_name):
    overrides = [*TABLE_OVERRIDES, f"teacher={teacher_name}", "ensemble.steps=90"]
    if task_name == "regression":
        overrides += REGRESSION_OVERRIDES

    plan = table_workspace.prepare_trained_experiment(*overrides, "ensemble.size=3")
    inputs = plan.data.evaluation_inputs["test"][:]
    outputs = read_test_outputs(plan.ensemble)
    assert outputs.shape == (len(inputs), 3, 2)
    assert_close(outputs, plan.ensemble.compute_outputs(inputs))
    assert len({member.fingerprint for member in plan.ensemble.members}) == 3
    assert_ensemble_is_accurate(plan, task_name)

    repeated_plan = table_workspace.prepare_trained_experiment(*overrides, "ensemble.size=3")
    assert repeated_plan.ensemble.key.name == plan.ensemble.key.name
    assert repeated_plan.trained_counts.total() == 0

    larger_plan = table_workspace.prepare_trained_experiment(*overrides, "ensemble.size=4")
    assert larger_plan.trained_counts["member"] <= 1
    assert_close(larger_plan.ensemble.compute_outputs(inputs)[:, :3], outputs)

    reseeded_plan = table_workspace.prepare_experiment(*overrides, "ensemble.seed=1")
    assert get_teacher_keys(reseeded_plan).isdisjoint(get_teacher_keys(repeated_plan))


def test_tree_member_predicts_heteroscedastic_variance(table_workspace):
    plan = table_workspace.prepare_trained_experiment(
        *TABLE_OVERRIDES, *REGRESSION_OVERRIDES, "teacher=trees"
    )
    (teacher,) = plan.ensemble.teachers

    def predict_noise_std(inputs):
        standardized_variance = teacher.label(0, inputs)[:, 1].mean()
        return (standardized_variance * plan.data.task.scale**2).sqrt()

    positive_inputs = torch.linspace(0.2, 0.9, 50, dtype=torch.float64)[:, None]
    assert predict_noise_std(-positive_inputs) < 0.6
    assert 1.5 < predict_noise_std(positive_inputs) < 2.6


def test_mixed_teacher_run_reports_students_and_controls(table_workspace):
    run = table_workspace.run_command(
        *TABLE_OVERRIDES, "teacher=mixed", "model.steps=150", "repeats=2", "control=true"
    )

    expected_methods = [
        "ensemble",
        "individual",
        "individual",
        "control",
        "control",
        "end2_matched",
        "end2_matched",
    ]
    assert run.results["method"].tolist() == expected_methods
    assert run.get_method_rows("end2_matched")["agreement"].min() > 0.85
    report = (run.directory / "report.html").read_text("utf-8")
    assert "1 network and 1 model of boosted trees" in report


def test_control_trains_as_many_steps_as_student(table_workspace):
    plan = table_workspace.prepare_experiment(*TABLE_OVERRIDES, "model.steps=150", "control=true")
    student_spec = plan.students.spec
    control_spec = plan.controls.spec

    student_plan = plan.data.plan_batches(student_spec.training, student_spec.method)
    control_plan = plan.data.plan_batches(control_spec.training, control_spec.method)

    assert 0 <= control_plan.total_steps - student_plan.total_steps < control_plan.steps_per_epoch


@pytest.mark.parametrize(
    ("optimizer", "expected_settings"), [("soap", ("adamw", 20, 0.02)), ("sgd", ("sgd", 60, 0.04))]
)
def test_control_has_students_optimizer_unless_that_is_soap(
    table_workspace, optimizer, expected_settings
):
    overrides = [f"model.optimizer={optimizer}", "model.batch_size=60", "model.lr=0.04"]
    plan = table_workspace.prepare_experiment(*TABLE_OVERRIDES, *overrides, "control=true")
    training = plan.controls.spec.training
    assert (training.optimizer, training.batch_size, training.lr) == expected_settings


@pytest.mark.parametrize(
    "model", ["end2_matched", "end", "individual", "laplace", "prior_network", "evidential"]
)
@pytest.mark.parametrize("data", ["table", "arrays"])
def test_only_distilled_students_default_to_soap(workspace, data, model):
    config = workspace.compose_config(f"data={data}", "data.path=unused", f"model={model}")
    uses_teacher = resolve_student_method(config).uses_teacher
    assert config.model.optimizer == ("soap" if uses_teacher else "adamw")


def test_tabular_members_train_with_muon(table_workspace):
    plan = table_workspace.prepare_trained_experiment(*TABLE_OVERRIDES, "ensemble.optimizer=muon")
    assert [member.is_finite for member in plan.ensemble.members] == [True, True]


@pytest.mark.parametrize(
    "options", [{"objective": "l2"}, {"objective": "multiclass", "num_class": 3}]
)
@pytest.mark.parametrize("round_count", [1, 32, 75])
def test_raw_scores_equal_those_of_one_lightgbm_call(options, round_count):
    generator = np.random.default_rng(0)
    features = generator.normal(size=(200, 4))
    labels = np.digitize(features[:, 0] + generator.normal(size=200), [-1, 1])
    dataset = lightgbm.Dataset(features, labels)
    booster = lightgbm.train({"verbosity": -1, "num_threads": 1, **options}, dataset, round_count)
    expected = booster.predict(features, raw_score=True)
    assert_close(predict_raw_scores(booster, features), expected, rtol=0, atol=1e-12)


def test_run_fails_if_all_members_diverge(table_workspace):
    run = table_workspace.run_command(
        *TABLE_OVERRIDES, "ensemble.size=4", "ensemble.lr=1e30", "teacher=networks"
    )
    assert "ensemble.lr" in run.assert_user_error("diverged")


def test_mixed_teacher_keeps_trees_if_all_networks_diverge(table_workspace):
    overrides = [*TABLE_OVERRIDES, "ensemble.size=4", "ensemble.lr=1e30", "teacher=mixed"]
    run = table_workspace.run_command(*overrides)
    assert run.get_method_rows("individual")["diverged"].tolist() == [1, 0, 1, 0]
    assert "2 of 4 members diverged; the teacher has 2." in run.stderr
    assert len(load(run.directory).predict(make_loans_table(5))) == 5

    tree_plan = table_workspace.prepare_trained_experiment(*TABLE_OVERRIDES, "teacher=trees")
    inputs = tree_plan.data.evaluation_inputs["test"][:]
    expected_outputs = tree_plan.ensemble.compute_outputs(inputs)
    mixed_ensemble = table_workspace.prepare_trained_experiment(*overrides).ensemble
    assert mixed_ensemble.describe_members() == "2 models of boosted trees"
    assert_close(mixed_ensemble.compute_outputs(inputs), expected_outputs)
    assert_close(read_test_outputs(mixed_ensemble), expected_outputs)


@pytest.mark.parametrize(("platform", "expected_thread_count"), [("darwin", 1), ("linux", 2)])
def test_trees_use_one_thread_on_macos(table_workspace, platform, expected_thread_count):
    # Each case has its own seed, so that it misses the shared cache.
    overrides = ["teacher=trees", "teacher.max_trees=2", f"ensemble.seed={expected_thread_count}"]
    with (
        mock.patch("end2_lightning.tabular.gbdt_teacher.sys", platform=platform),
        mock.patch("lightgbm.train", wraps=lightgbm.train) as train_mock,
        configure_torch(thread_count=2),
    ):
        table_workspace.prepare_trained_experiment(*TABLE_OVERRIDES, *overrides)

    thread_counts = {call.args[0]["num_threads"] for call in train_mock.call_args_list}
    assert thread_counts == {expected_thread_count}


def test_min_epochs_warns_when_overriding_steps(table_workspace):
    run = table_workspace.run_command(*TABLE_OVERRIDES, "model=ensemble", "ensemble.min_epochs=20")
    assert "min_epochs=20" in run.stderr
