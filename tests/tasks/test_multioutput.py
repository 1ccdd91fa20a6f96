"""Multilabel classification and multi-target regression: the formulas, reading labels, training and export."""

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import TINY_FOLDS, TINY_HOLDOUT, TINY_TABLE, read_report_table
from scipy import stats
from sklearn import metrics
from small_text_model import TEXT_OVERRIDES, save_texts_and_model

from end2_lightning import EnD2Classifier, EnD2Regressor, load
from end2_lightning.losses.dirichlet import MomentMatchingLoss
from end2_lightning.losses.multioutput import MultiOutputLoss
from end2_lightning.metrics.predictive import score_predictions
from end2_lightning.tasks.multi_regression import MultiRegressionTask
from end2_lightning.tasks.multilabel import MultilabelTask

pytestmark = pytest.mark.usefixtures("short_detector_training")

LABEL_NAMES = ["big", "red", "round"]
FEATURE_NAMES = ["a", "b", "c"]
LONGER_TRAINING = ["ensemble.steps=150", "model.steps=300"]


def make_table(row_count, seed=0):
    """Return a table with the labels in `tags` and the targets `cost` and `dose`, and its labels as boolean columns.

    Each label and each target depends on one feature. The targets differ in scale, and `dose` has missing values.
    """
    generator = np.random.default_rng(seed)
    features = generator.normal(size=(row_count, 3)).round(3)
    table = pd.DataFrame(features, columns=FEATURE_NAMES)
    label_scores = features + generator.normal(0, 0.1, (row_count, 3))
    indicators = pd.DataFrame(label_scores > 0.4, columns=LABEL_NAMES)
    table["tags"] = [
        "|".join(generator.permutation(indicators.columns[row])) for row in indicators.to_numpy()
    ]
    table["cost"] = 1e5 + 1e4 * (table["a"] + generator.normal(0, 0.1, row_count))
    doses = 0.01 * (table["b"] + generator.normal(0, 0.5, row_count))
    table["dose"] = doses.mask(generator.random(row_count) < 0.3)
    return table, indicators


def test_multilabel_uncertainty_and_metrics_match_references():
    generator = torch.Generator().manual_seed(0)
    outputs = torch.randn(300, 9, generator=generator).double()
    labels = torch.randint(2, (300, 3), generator=generator)
    prediction = MultiOutputLoss.from_method(MomentMatchingLoss()).predict(outputs)

    probability = prediction.mean[0, 1]
    precision = outputs[0, 5].exp()
    beta = stats.beta(probability * precision, (1 - probability) * precision)
    expected_entropy = beta.expect(lambda p: stats.bernoulli(p).entropy())
    assert float(prediction.each_data[0, 1]) == pytest.approx(expected_entropy, abs=1e-5)
    assert torch.allclose(prediction.knowledge, prediction.each_knowledge.sum(1))

    scores = score_predictions(MultilabelTask(LABEL_NAMES), 15, prediction, labels)
    predicted_labels = prediction.mean > 0.5
    assert scores["f1"] == pytest.approx(
        metrics.f1_score(labels, predicted_labels, average="macro")
    )
    assert scores["error"] == pytest.approx(1 - metrics.accuracy_score(labels, predicted_labels))
    assert scores["average_precision"] == pytest.approx(
        metrics.average_precision_score(labels, prediction.mean)
    )
    assert scores["nll"] == pytest.approx(
        3 * metrics.log_loss(labels.flatten(), prediction.mean.flatten())
    )
    assert scores["recall/red"] == pytest.approx(
        metrics.recall_score(labels[:, 1], predicted_labels[:, 1])
    )


def test_missing_target_has_no_loss_or_gradient():
    task = MultiRegressionTask(["x", "y"])
    labels = torch.tensor([[1.0, torch.nan], [0.5, 2.0]]).double()
    method = task.build_member_method("nll")
    outputs = torch.zeros(2, 4, dtype=torch.float64, requires_grad=True)
    targets = method.targets(task.encode_labels(labels), 1.0)
    losses = method.loss(outputs, targets, 1.0)

    distribution = stats.norm(0, np.sqrt(np.log(2) + 1e-6))  # softplus(0) = ln 2
    expected = -np.nansum(distribution.logpdf(labels), 1)
    assert losses.tolist() == pytest.approx(expected)
    assert task.compute_nll(method.predict(outputs), labels).tolist() == pytest.approx(expected)
    (gradient,) = torch.autograd.grad(losses.sum(), outputs)
    assert (gradient == 0).tolist() == [[False, False, True, True], [False] * 4]


def write_label_formats(directory, table, indicators):
    """Write the same multilabel data in six table formats, and return the overrides that read each."""
    inputs = table[FEATURE_NAMES]
    inputs.assign(tags=table["tags"]).to_csv(directory / "pipes.csv", index=False)
    comma_separated_tags = table["tags"].str.replace("|", ", ")
    inputs.assign(tags=comma_separated_tags).to_csv(directory / "commas.csv", index=False)

    list_table = inputs.assign(tags=[tags.split("|") if tags else [] for tags in table["tags"]])
    list_table.to_csv(directory / "lists.csv", index=False)
    list_table.to_parquet(directory / "lists.parquet")
    list_table.to_json(directory / "lists.jsonl", orient="records", lines=True)

    label_columns = indicators.astype(object)
    label_columns["big"] = np.where(indicators["big"], "Yes", "no")
    label_columns["red"] = np.where(indicators["red"], "x", "")
    inputs.join(label_columns).to_csv(directory / "columns.csv", index=False)

    file_names = ["pipes.csv", "commas.csv", "lists.csv", "lists.parquet", "lists.jsonl"]
    overrides = [["data=table", f"data.path={name}", "data.target=tags"] for name in file_names]
    overrides.append(["data=table", "data.path=columns.csv", "data.target=[big,red,round]"])
    return overrides


def test_label_formats_yield_identical_labels(workspace):
    table, indicators = make_table(120)
    labels = indicators.to_numpy()
    table_overrides = write_label_formats(workspace.directory, table, indicators)
    np.savez(
        workspace.directory / "arrays.npz", x=table[FEATURE_NAMES], y=labels, classes=LABEL_NAMES
    )
    for overrides in [*table_overrides, ["data=arrays", "data.path=arrays.npz"]]:
        plan = workspace.prepare_experiment(*overrides, "data.task=multilabel", *TINY_TABLE)
        dataset = plan.data.dataset
        assert dataset.classes == LABEL_NAMES
        assert dataset.train.labels.tolist() == labels[dataset.train.row_indices].tolist()


def test_label_lists_become_classes_only_on_request(workspace):
    table_overrides = write_label_formats(workspace.directory, *make_table(120))
    for overrides in table_overrides:
        run = workspace.run_command(*overrides, *TINY_TABLE)
        assert run.exit_code != 0
        assert "data.task=multilabel" in run.stderr
    for override in ("data.plain_classes=true", "data.task=classification"):
        plan = workspace.prepare_experiment(*table_overrides[0], override, *TINY_TABLE)
        assert "big|red" in plan.data.dataset.classes


def write_train_and_test(workspace, dropped_columns):
    for name, seed in (("train", 0), ("test", 1)):
        table, _ = make_table(700, seed)
        table.drop(columns=dropped_columns).to_csv(workspace.directory / f"{name}.csv", index=False)


def predict_and_check_export(workspace, run, table, *export_overrides):
    """Return the saved model's predictions for `table`, after asserting that its ONNX export reproduces them."""
    export = workspace.run_command(
        "export", f"run={run.directory}", "output=model.onnx", *export_overrides
    )
    assert export.exit_code == 0
    predictions = load(run.directory).predict(table)
    onnx_predictions = load(workspace.directory / "model.onnx").predict(table)
    pd.testing.assert_frame_equal(
        predictions.drop(columns="novelty"),
        onnx_predictions.drop(columns="novelty"),
        rtol=1e-3,
        atol=1e-5,
    )
    return predictions


def evaluate_test_file(workspace, run, *overrides):
    evaluation = workspace.run_command(
        "evaluate", f"run={run.directory}", "input=test.csv", "output=scored", *overrides
    )
    assert evaluation.exit_code == 0
    return pd.read_csv(workspace.directory / "scored" / "results.csv").iloc[0]


def test_multilabel_model_trains_exports_and_evaluates(workspace):
    write_train_and_test(workspace, dropped_columns=["cost", "dose"])
    overrides = [
        "data=table",
        "data.path=train.csv",
        "data.target=tags",
        "data.task=multilabel",
        "data.folds=2",
        "calibration.coverage=0.9",
        "calibration.temperature=true",
        "decision.max_error=0.1",
        *TINY_FOLDS,
        *LONGER_TRAINING,
        "ensemble.size=4",
        "control=true",
        "model.label_weight=1",
    ]
    run = workspace.run_command(*overrides)
    assert run.exit_code == 0, run.stderr
    assert "mean F1" in (run.directory / "report.html").read_text("utf-8")
    assert "Metrics by output" in (run.directory / "report.html").read_text()

    table, indicators = make_table(700, seed=1)
    predictions = predict_and_check_export(workspace, run, table, "inputs=columns")
    expected_labels = indicators.apply(lambda row: "|".join(indicators.columns[row]), axis=1)
    is_wrong = predictions["prediction"] != expected_labels
    assert is_wrong.mean() < 0.2
    assert predictions["accept"].mean() > 0.5
    assert is_wrong[predictions["accept"]].mean() < 0.1
    assert predictions["p_red"].gt(0.5).eq(indicators["red"]).mean() > 0.9
    label_knowledge = predictions[[f"knowledge_uncertainty_{name}" for name in LABEL_NAMES]]
    assert label_knowledge.sum(axis=1).tolist() == pytest.approx(
        predictions["knowledge_uncertainty"].tolist()
    )

    scores = evaluate_test_file(workspace, run)
    assert scores["error"] == pytest.approx(is_wrong.mean())
    assert scores["coverage"] > 0.87


def test_multi_target_model_trains_exports_and_evaluates(workspace):
    write_train_and_test(workspace, dropped_columns=["tags"])
    overrides = [
        "data=table",
        "data.path=train.csv",
        "data.target=[cost,dose]",
        "data.task=regression",
        "data.folds=2",
        "calibration.coverage=0.8",
        "decision.max_error=0.2",
        "decision.tolerance=[3000,0.012]",
    ]
    run = workspace.run_command(
        *overrides, *TINY_FOLDS, *LONGER_TRAINING, "ensemble.size=4", "control=true"
    )
    assert run.exit_code == 0, run.stderr
    assert "for &#39;dose&#39;" in (run.directory / "report.html").read_text("utf-8")

    table, _ = make_table(700, seed=1)
    predictions = predict_and_check_export(workspace, run, table)
    assert predictions["accept"].mean() > 0.5
    scores = evaluate_test_file(workspace, run, "target=[dose,cost]")
    for name, noise_scale in (("cost", 1000), ("dose", 0.005)):
        targets = table[name]
        rmse = (predictions[f"prediction_{name}"] - targets).pow(2).mean() ** 0.5
        assert scores[f"rmse/{name}"] == pytest.approx(rmse)
        assert rmse < 1.6 * noise_scale
        is_covered = targets.between(predictions[f"lower_{name}"], predictions[f"upper_{name}"])
        assert 0.73 < is_covered[targets.notna()].mean() < 0.93


@pytest.mark.parametrize(
    ("target", "task", "models", "column"),
    [
        ("tags", "multilabel", "end,end2,multi_head,evidential,ensemble", "F1 %, red"),
        ("[cost,dose]", "regression", "end,end2,mc_dropout", "RMSE, dose"),
    ],
)
def test_sweep_reports_per_output_metrics(workspace, target, task, models, column):
    table, _ = make_table(200)
    table.to_csv(workspace.directory / "train.csv", index=False)
    data_overrides = [
        "data=table",
        "data.path=train.csv",
        f"data.target={target}",
        f"data.task={task}",
    ]
    sweep = workspace.run_command("-m", *data_overrides, *TINY_HOLDOUT, f"model={models}")
    assert sweep.exit_code == 0, sweep.stderr
    assert column in read_report_table(sweep, "parts")


def test_text_data_supports_multilabel(workspace, tables_only):
    save_texts_and_model(workspace.directory)
    override_values = dict(override.split("=", 1) for override in TEXT_OVERRIDES)
    path = workspace.directory / override_values["data.path"]
    table = pd.read_csv(path)
    table[override_values["data.target"]] += np.where(table.index % 2, "|odd", "")
    table.to_csv(path, index=False)

    run = workspace.run_command(*TEXT_OVERRIDES, "data.task=multilabel")
    assert run.exit_code == 0, run.stderr
    predictions = load(run.directory).predict(["a text"])
    assert {"p_odd", "knowledge_uncertainty_odd"} < set(predictions)


@pytest.mark.parametrize(
    ("task", "tune", "member_count", "backbone_count"),
    [("multilabel", "all", 2, 1), ("classification", "head", 6, 2)],
)
def test_text_teacher_is_fine_tuned_only_for_multilabel(
    workspace, task, tune, member_count, backbone_count
):
    config = workspace.compose_config("data=text", "data.path=x", f"data.task={task}")
    assert config.net["tune"] == tune
    assert config.ensemble.size == member_count
    assert len(set(config.teacher["default_backbones"])) == backbone_count


def test_classifier_accepts_indicators_or_label_sets():
    table, indicators = make_table(400)
    inputs = table[FEATURE_NAMES]
    label_sets = [set(indicators.columns[row]) for row in indicators.to_numpy()]
    overrides = [*TINY_TABLE, *LONGER_TRAINING]
    indicator_model = EnD2Classifier(overrides=overrides).fit(inputs, indicators)
    set_model = EnD2Classifier(overrides=overrides).fit(inputs, label_sets)
    assert indicator_model.classes_.tolist() == LABEL_NAMES
    assert set_model.classes_.tolist() == LABEL_NAMES
    assert indicator_model.score(inputs, indicators) > 0.8
    assert np.array_equal(indicator_model.predict(inputs), set_model.predict_proba(inputs) > 0.5)


def test_regressor_accepts_multiple_targets():
    table, _ = make_table(400)
    inputs = table[FEATURE_NAMES].to_numpy()
    targets = table[["cost", "dose"]]
    regressor = EnD2Regressor(overrides=[*TINY_TABLE, *LONGER_TRAINING]).fit(inputs, targets)
    assert regressor.score(inputs[targets["dose"].notna()], targets.dropna()) > 0.75
