"""A user's ensemble that is provided as a file of outputs, with `ensemble.outputs`."""

import numpy as np
import pytest
import torch
from scipy import special, stats
from sklearn.datasets import load_digits, make_classification
from sklearn.linear_model import LogisticRegression

from end2_lightning import distill, load

pytestmark = pytest.mark.usefixtures("short_detector_training", "without_figures")

X, Y = make_classification(
    300, 5, n_informative=4, n_redundant=0, n_classes=3, class_sep=2, random_state=0
)
OVERRIDES = [
    "data=arrays",
    "data.path=rows.npz",
    "ensemble.outputs=teacher.npz",
    "model.steps=2",
    "model.min_epochs=1",
    "control=false",
]


def encode_one_hot(labels):
    """Return the one-hot encoding [N, 1, 3] of `labels`, which broadcasts over members."""
    return np.eye(3)[labels][:, None]


def make_logits(labels):
    """Return the logits [N, 3, 3] of three noisy members that mostly predict `labels`."""
    noise = np.random.default_rng(0).normal(size=(len(labels), 3, 3))
    return 3 * encode_one_hot(labels) + noise


def make_logits_with_nan(row_index):
    logits = make_logits(Y)
    logits[row_index] = np.nan
    return logits


def save_rows(workspace, x_train=X, y_train=Y, **other_arrays):
    np.savez(workspace.directory / "rows.npz", x_train=x_train, y_train=y_train, **other_arrays)


def save_outputs(workspace, **arrays):
    np.savez(workspace.directory / "teacher.npz", **arrays)


def get_result_row(run, method):
    (row,) = run.get_method_rows(method).itertuples()
    return row


def predict_test_rows(workspace):
    """Return the ensemble's prediction for the test rows, and their labels. No student is trained."""
    plan = workspace.prepare_experiment(*OVERRIDES)
    task = plan.data.task
    prediction = task.predict_ensemble(plan.ensemble.outputs_by_split["test"])
    return task.restore_units(prediction), plan.data.dataset.test.labels


def predict_members(members, x):
    return np.stack([member.predict_proba(x) for member in members], 1)


def assert_student_matches_members(predictions, member_probabilities, class_names):
    """Assert that a student's `predictions` have the classes and the knowledge uncertainty of its members."""
    mean_probabilities = member_probabilities.mean(1)
    expected_classes = class_names[mean_probabilities.argmax(1)]
    total_uncertainty = stats.entropy(mean_probabilities, axis=1)
    data_uncertainty = stats.entropy(member_probabilities, axis=2).mean(1)
    correlation = stats.spearmanr(
        predictions["knowledge_uncertainty"], total_uncertainty - data_uncertainty
    )

    assert (predictions["prediction"] == expected_classes).mean() >= 0.97
    assert correlation.statistic >= 0.7


def test_student_matches_ensemble_from_members_and_from_outputs(workspace):
    images, digits = load_digits(return_X_y=True)
    class_names = np.array(list("abcdefghij"))
    order = np.random.default_rng(0).permutation(len(images))
    x_train = images[order[:1400]]
    y_train = class_names[digits[order[:1400]]]
    x_test = images[order[1400:]]

    members = []
    bootstrap_indices = np.random.default_rng(0).integers(len(x_train), size=(5, len(x_train)))
    for indices in bootstrap_indices:
        member = LogisticRegression(C=0.01, solver="newton-cg")
        members.append(member.fit(x_train[indices], y_train[indices]))
    test_probabilities = predict_members(members, x_test)

    student = distill(
        members, x_train, overrides=["model.steps=800", "auxiliary.synthetic_rows=20000"]
    )
    assert_student_matches_members(student.predict(x_test), test_probabilities, class_names)

    save_rows(workspace, x_train, y_train)
    save_outputs(workspace, train=predict_members(members, x_train))
    run = workspace.run_command(*OVERRIDES, "model.steps=800", "ensemble.kind=probabilities")
    predictions = load(run.directory).predict(x_test)
    assert_student_matches_members(predictions, test_probabilities, class_names)
    assert "auxiliary=none" in run.stderr


def test_training_outputs_are_split_with_rows_and_reported_in_sample(workspace):
    save_rows(workspace)
    save_outputs(workspace, train=make_logits(Y) + 20 * encode_one_hot(Y))

    run = workspace.run_command(*OVERRIDES)

    ensemble_row = get_result_row(run, "ensemble")
    assert ensemble_row.error == 0
    assert ensemble_row.val_error == 0
    assert ensemble_row.ensemble_size == 3
    assert ensemble_row.in_sample == 1
    assert run.trained_counts == (0, 1)
    assert "In-sample" in (run.directory / "report.html").read_text("utf-8")


@pytest.mark.parametrize("override", ["gate.error=0.5", "calibration.coverage=0.9"])
def test_in_sample_outputs_reject_gates_and_calibration(workspace, override):
    save_rows(workspace)
    save_outputs(workspace, train=make_logits(Y) + 20 * encode_one_hot(Y))

    run = workspace.run_command(*OVERRIDES, override)

    assert "data.test" in run.assert_user_error()


def test_outputs_cover_test_auxiliary_and_ood_files(workspace):
    np.save(workspace.directory / "ood.npy", 9 * X[:40])
    np.save(workspace.directory / "auxiliary.npy", 3 * X[:50])
    save_rows(workspace, X[:200], Y[:200], x_test=X[200:], y_test=Y[200:])
    test_logits = make_logits(Y[200:])
    disagreeing_logits = 9 * make_logits(Y[:40]) - 27 * encode_one_hot(Y[:40])
    save_outputs(
        workspace,
        train=make_logits(Y[:200]),
        test=test_logits,
        ood=disagreeing_logits,
        auxiliary=make_logits(Y[:50]),
    )
    mean_probabilities = special.softmax(test_logits, -1).mean(1)
    expected_nll = -np.log(mean_probabilities[range(100), Y[200:]]).mean()

    run = workspace.run_command(
        *OVERRIDES,
        "data.ood=ood.npy",
        "auxiliary=file",
        "auxiliary.path=auxiliary.npy",
        "gate.error=1",
    )

    ensemble_row = get_result_row(run, "ensemble")
    assert run.exit_code == 0
    assert get_result_row(run, "end2_matched").auxiliary_size == 45
    assert ensemble_row.in_sample == 0
    assert ensemble_row.nll == pytest.approx(expected_nll)
    assert ensemble_row.ood_auroc_knowledge > 0.8


def test_single_logit_represents_two_classes(workspace):
    is_positive = Y == 0
    logits = np.where(is_positive, 1.0, -1.0)
    save_rows(workspace, y_train=np.where(is_positive, "yes", "no"))
    save_outputs(workspace, train=np.tile(logits[:, None, None], (1, 4, 1)))

    prediction, labels = predict_test_rows(workspace)

    label_probabilities = prediction.mean.gather(1, labels[:, None])
    np.testing.assert_allclose(label_probabilities, special.expit(1), rtol=1e-6)


def test_regression_outputs_keep_target_scale(workspace):
    targets = 1e6 + 100 * X[:, 0]
    # The mixture of these two members has a bias of 3 and a variance of 5 + 2² = 9.
    means = targets[:, None] + [1, 5]
    variances = np.full((300, 2), 5)
    save_rows(workspace, y_train=targets)
    save_outputs(workspace, train=np.stack([means, variances], -1))

    run = workspace.run_command(*OVERRIDES, "data.task=regression")

    ensemble_row = get_result_row(run, "ensemble")
    assert ensemble_row.rmse == pytest.approx(3)
    assert ensemble_row.nll == pytest.approx(-stats.norm(3, 3).logpdf(0))


@pytest.mark.parametrize(
    ("outputs", "output_type", "code", "expected_text"),
    [
        (make_logits(Y)[:-1], "logits", "output_shape_mismatch", "(300, members, 3)"),
        (make_logits(Y).swapaxes(0, 1), "logits", "output_shape_mismatch", "(300, members, 3)"),
        (make_logits(Y)[..., :2], "logits", "output_shape_mismatch", "3 classes"),
        (make_logits(Y), "probabilities", "output_type_mismatch", "ensemble.kind=logits"),
        (
            special.softmax(make_logits(Y), -1),
            "logits",
            "output_type_mismatch",
            "ensemble.kind=probabilities",
        ),
        (make_logits_with_nan(row_index=8), "logits", "invalid_teacher_outputs", "row 8"),
    ],
)
def test_invalid_outputs_raise(workspace, outputs, output_type, code, expected_text):
    save_rows(workspace)
    save_outputs(workspace, train=outputs)

    run = workspace.run_command(*OVERRIDES, f"ensemble.kind={output_type}")

    message = run.assert_user_error(code)
    assert "teacher.npz" in message
    assert expected_text in message


def test_permuted_outputs_require_class_names(workspace):
    labels = np.arange(600) % 12
    output_names = np.array(sorted(map(str, range(12))))  # "10" and "11" precede "2"
    is_label = output_names == labels.astype(str)[:, None]
    noise = np.random.default_rng(0).normal(size=(600, 2, 12))
    logits = 9 * is_label[:, None] + noise
    save_rows(workspace, np.eye(12)[labels], labels)

    save_outputs(workspace, train=logits)
    run = workspace.run_command(*OVERRIDES)
    assert "`classes`" in run.assert_user_error("class_order_mismatch")

    save_outputs(workspace, train=logits, classes=output_names)
    prediction, test_labels = predict_test_rows(workspace)
    assert torch.equal(prediction.mean.argmax(1), test_labels)
