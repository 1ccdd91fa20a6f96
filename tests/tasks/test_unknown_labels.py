"""The parsing of multilabel cells, and the masking of unknown labels and targets in losses and metrics."""

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import raises_user_error

from end2_lightning.deployment.calibration import compute_conformal_quantile
from end2_lightning.deployment.conformal_scores import create_conformal_scorer
from end2_lightning.deployment.constant_baseline import fit_constant_baseline
from end2_lightning.deployment.decision_checks import compute_acceptance_metrics
from end2_lightning.deployment.row_scores import compute_output_errors
from end2_lightning.deployment.selective_prediction import (
    CONFIDENCE_SCORE,
    CalibrationSample,
    DecisionRule,
    fit_decision_rule,
)
from end2_lightning.ingestion.label_reader import create_label_reader
from end2_lightning.ingestion.raw_dataset import RawDataset
from end2_lightning.losses.prediction import Prediction
from end2_lightning.metrics.predictive import score_predictions
from end2_lightning.tabular.parse_options import ParseOptions
from end2_lightning.tabular.table import Table
from end2_lightning.tasks.label_format import apply_label_format
from end2_lightning.tasks.multi_regression import MultiRegressionTask
from end2_lightning.tasks.multilabel import MultilabelTask

LABEL_LISTS = [["dent"], ["dent", "rust"], [], ["rust", "chip"], ["chip", "dent", "rust"]]
EXPECTED_INDICATORS = [[0, 1, 0], [0, 1, 1], [0, 0, 0], [1, 0, 1], [1, 1, 1]]  # chip, dent, rust


def read_labels(columns, separator=None, blank_label=None, classes=()):
    """Return the multilabel task and the label indicators [N, K] of `columns`. Empty `classes` are inferred."""
    table = Table(pd.DataFrame(columns), "rows.csv", ParseOptions())
    task = apply_label_format(MultilabelTask(list(classes)), separator, blank_label)
    raw_dataset = RawDataset.from_table(table, list(columns), create_label_reader(task))
    if not classes:
        task = create_label_reader(task).fit_task(raw_dataset, merge_spellings=True)
    labels = create_label_reader(task).to_tensor(raw_dataset.labels, raw_dataset.labels_source_name)
    return task, labels


@pytest.mark.parametrize(
    "format_cell",
    [
        lambda labels: str(set(labels)),
        lambda labels: str(frozenset(labels)),
        lambda labels: str(tuple(labels)),
        lambda labels: str(np.array(labels)),
        lambda labels: str(labels)[1:-1],
        lambda labels: "{" + ",".join(labels) + "}",
        lambda labels: "[" + "; ".join(labels) + "]",
        lambda labels: "c(" + ", ".join(f'"{label}"' for label in labels) + ")",
    ],
)
def test_stringified_collections_are_parsed(format_cell):
    cells = [format_cell(labels) for labels in LABEL_LISTS]
    _, labels = read_labels({"tags": cells})
    assert labels.tolist() == EXPECTED_INDICATORS


@pytest.mark.parametrize(
    ("cells", "separator"),
    [
        ([" ".join(labels) for labels in LABEL_LISTS], "space"),
        (["[" + " ".join(labels) + "]" for labels in LABEL_LISTS], " "),
        (["/".join(labels) for labels in LABEL_LISTS], "/"),
        (["dent", "dent;rust", "", "rust,chip", "chip,dent,rust"], ["comma", "semicolon"]),
        (["dent", "dent rust", "", "rust|chip", "chip|dent|rust"], ["pipe", "space"]),
    ],
)
def test_ambiguous_separator_raises_unless_configured(cells, separator):
    with raises_user_error("ambiguous_label", r"'tags' of rows\.csv.*data\.label_separator"):
        read_labels({"tags": cells})

    task, labels = read_labels({"tags": cells}, separator)
    assert labels.tolist() == EXPECTED_INDICATORS
    _, labels = read_labels({"tags": cells}, classes=task.classes)
    assert labels.tolist() == EXPECTED_INDICATORS


def test_labels_may_contain_spaces_commas_and_brackets():
    names = ["(a) first (b)", "Food, drink", "science fiction", "server", "sql", "sql-server"]
    task, _ = read_labels({"tags": [*names, "|".join(names)]})
    assert task.classes == names


def test_blanks_with_rare_zeros_raise_unless_configured():
    columns = {"dent": ["1"] * 30 + ["0"] * 2 + [""] * 68, "rust": ["1", "0"] * 50}
    with raises_user_error("ambiguous_label", r"'dent' of rows\.csv.*data\.blank_label"):
        read_labels(columns)

    _, labels = read_labels(columns, blank_label="absent")
    assert labels.sum(0).tolist() == [30, 50]
    _, labels = read_labels(columns, blank_label="unknown")
    assert labels.isnan().sum(0).tolist() == [68, 0]


def test_unknown_label_is_masked_without_dropping_row():
    task, labels = read_labels({"dent": ["1", "0", "", "0"], "rust": ["", "1", "0", "0"]})
    assert labels.isnan().tolist() == [[False, True], [False, False], [True, False], [False, False]]
    method = task.build_member_method(None)
    outputs = torch.zeros(4, 4, dtype=torch.float64, requires_grad=True)
    targets = method.targets(task.encode_labels(labels), 1.0)
    losses = method.loss(outputs, targets, 1.0)
    (gradient,) = torch.autograd.grad(losses.sum(), outputs)
    assert torch.equal(gradient[:, ::2] == 0, labels.isnan())
    assert losses.tolist() == pytest.approx(
        task.compute_nll(method.predict(outputs), labels).tolist()
    )
    assert fit_constant_baseline(task, labels, None).probabilities == pytest.approx(
        [1.5 / 4, 1.5 / 4]
    )


def test_unknown_labels_do_not_bias_metrics_or_coverage():
    generator = torch.Generator().manual_seed(0)
    task = MultilabelTask(["dent", "rust"])
    logits = 3 * torch.randn(6000, 4, generator=generator, dtype=torch.float64)
    prediction = task.predict_single(logits)
    labels = torch.bernoulli(prediction.mean, generator=generator)
    masked = labels.clone()
    masked[1500:, 1] = torch.nan
    expected = score_predictions(task, 15, prediction, labels.long())
    actual = score_predictions(task, 15, prediction, masked)
    for name in ("error", "f1", "brier"):
        assert actual[name] == pytest.approx(expected[name], abs=0.02)
    scorer = create_conformal_scorer(task)
    threshold = compute_conformal_quantile(scorer.compute_scores(prediction, masked), 0.9)
    is_covered = scorer.compute_scores(prediction, labels) <= threshold
    assert is_covered.double().mean() == pytest.approx(0.9, abs=0.015)


@pytest.mark.parametrize("is_first_complete", [True, False], ids=["nested", "disjoint"])
def test_max_error_holds_for_rarely_known_target(is_first_complete):
    generator = np.random.default_rng(0)
    risk = generator.random(20_000)
    noise_scales = np.column_stack([np.full_like(risk, 0.5), 2 * risk])
    targets = torch.from_numpy(generator.normal(size=(20_000, 2)) * noise_scales)
    masked = targets.clone()
    masked[2000:, 1] = torch.nan
    if not is_first_complete:
        masked[:2000, 0] = torch.nan
    task = MultiRegressionTask(["cost", "dose"])
    output_columns = {
        "prediction": torch.zeros_like(targets),
        "total_variance": torch.ones_like(targets),
    }
    prediction = Prediction(output_columns["prediction"], torch.from_numpy(risk))
    errors = compute_output_errors(task, prediction, masked, [1, 1])
    indices = np.arange(len(risk))
    sample = CalibrationSample(
        {CONFIDENCE_SCORE: risk}, errors.numpy(), np.ones(len(risk)), indices, 0 * indices
    )
    rule = fit_decision_rule(sample, DecisionRule(0.1, 0.95, [1, 1]))
    is_accepted = rule.apply_threshold({CONFIDENCE_SCORE: torch.from_numpy(risk)})
    is_wrong = (targets[is_accepted].abs() > 1).any(1)
    true_error = float(is_wrong.double().mean())
    assert 0.05 < true_error <= 0.1
    acceptance = compute_acceptance_metrics(
        rule, task, output_columns, is_accepted, masked, None, None
    )
    assert acceptance.error_rate == pytest.approx(true_error, abs=0.02)


def test_label_format_applies_to_training_and_test_files(workspace):
    inputs = np.random.default_rng(0).normal(size=100)
    table = pd.DataFrame(
        {"size": inputs, "tags": [" ".join(labels) for labels in LABEL_LISTS] * 20}
    )
    table[:50].to_csv(workspace.directory / "train.csv", index=False)
    table[50:].to_csv(workspace.directory / "test.csv", index=False)
    overrides = [
        "data=table",
        "data.path=train.csv",
        "data.test=test.csv",
        "data.target=tags",
        "data.task=multilabel",
        "data.label_separator=space",
        "data.blank_label=unknown",
    ]
    dataset = workspace.prepare_experiment(*overrides).data.dataset
    assert dataset.classes == ["chip", "dent", "rust"]
    assert len(dataset.train) == 40
    assert len(dataset.test) == 40
