"""`distill` with a user's torch modules and scikit-learn estimators as the members."""

import copy
import logging
import os
import signal
import warnings

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import ROOT, TINY_HOLDOUT, make_loans_table, raises_user_error
from sklearn import clone
from sklearn.compose import make_column_transformer
from sklearn.datasets import make_classification
from sklearn.ensemble import (
    AdaBoostClassifier,
    BaggingClassifier,
    GradientBoostingClassifier,
    RandomForestClassifier,
    StackingClassifier,
    VotingClassifier,
)
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LinearRegression, LogisticRegression
from sklearn.metrics import log_loss
from sklearn.naive_bayes import GaussianNB
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler
from torch import nn
from torch.utils.data import TensorDataset

from end2_lightning import distill, load
from end2_lightning.api.inputs import DistillInputs
from end2_lightning.hydra_app.compose import compose_config

pytestmark = pytest.mark.usefixtures("short_detector_training", "without_figures")

X, Y = make_classification(
    300, 5, n_informative=4, n_redundant=0, n_classes=3, class_sep=2, random_state=0
)
BASE_OVERRIDES = [
    override for override in TINY_HOLDOUT if not override.startswith(("ensemble", "teacher"))
]
BASE_OVERRIDES.append("evaluation.map_points=2")
#: For tests that do not depend on the student's accuracy.
UNTRAINED_OVERRIDES = [*BASE_OVERRIDES, "model.steps=2"]
TRAINED_OVERRIDES = [
    *BASE_OVERRIDES,
    "net=mlp",
    "net.depth=1",
    "net.width=64",
    "model.lr=0.03",
    "model.steps=150",
]
BASE_ESTIMATORS = [("a", GaussianNB()), ("b", LogisticRegression())]


def compute_ensemble_probabilities(members, x, y, x_test=None, y_test=None):
    """Run `distill` up to its training. Return the dataset, and the members' mean probabilities by split name."""
    inputs = DistillInputs({"x": x, "x_test": x_test}, {"y": y, "y_test": y_test}, None, None, None)
    config = compose_config([*inputs.get_implied_overrides(), *BASE_OVERRIDES])
    dataset, outputs = inputs.compute_teacher_outputs(
        members, "logits", inputs.adapt_config(config)
    )
    mean_probabilities = {name: array.mean(1) for name, array in outputs.arrays.items()}
    return dataset, mean_probabilities


def predict_mean_probabilities(members, x):
    return np.mean([member.predict_proba(x) for member in members], 0)


def fit_on_disjoint_rows(estimator, x, y, member_count):
    """Return `member_count` clones of `estimator`, each fitted on a disjoint, interleaved subset of the rows."""
    members = []
    for offset in range(member_count):
        rows = slice(offset, None, member_count)
        members.append(clone(estimator).fit(x[rows], y[rows]))
    return members


def fit_loan_pipeline(final_estimator):
    """Return a pipeline that is fitted on the first 200 of 300 loans, and the features and labels of all of them."""
    table = make_loans_table(300)
    x = table[["income", "rooms", "city"]]
    y = table["repaid"]
    preprocessor = make_column_transformer(
        (SimpleImputer(), ["income"]), (OneHotEncoder(), ["rooms", "city"])
    )
    pipeline = clone(make_pipeline(preprocessor, final_estimator))
    return pipeline.fit(x[:200], y[:200]), x, y


def make_weighted_voting_classifier():
    estimators = [
        ("a", GaussianNB()),
        ("b", RandomForestClassifier(n_estimators=2, max_depth=2)),
        ("c", LogisticRegression(max_iter=9)),
    ]
    return VotingClassifier(estimators, voting="soft", weights=[1, 1, 20])


def capture_process_state():
    """Return the global state that a library call must leave unchanged."""
    denormal = torch.tensor(1e-30, dtype=torch.float32) * 1e-10
    return {
        "environment": dict(os.environ),
        "warning_filters": list(warnings.filters),
        "lightning_log_level": logging.getLogger("pytorch_lightning").level,
        "fabric_log_level": logging.getLogger("lightning_fabric").level,
        "sigint_handler": signal.getsignal(signal.SIGINT),
        "thread_count": torch.get_num_threads(),
        "default_dtype": torch.get_default_dtype(),
        "rng_state": torch.get_rng_state().tolist(),
        "keeps_denormals": bool(denormal),
    }


@pytest.mark.parametrize("output_size", [1, 3])
def test_distill_leaves_heterogeneous_torch_members_unchanged(tmp_path, output_size):
    torch.manual_seed(0)
    members = [
        nn.Linear(5, output_size).double(),
        nn.Sequential(nn.BatchNorm1d(5), nn.Dropout(), nn.Linear(5, output_size)),
    ]
    initial_weights = copy.deepcopy([member.state_dict() for member in members])
    initial_rng_state = torch.get_rng_state()

    student = distill(members, torch.tensor(X), overrides=TRAINED_OVERRIDES)

    torch.testing.assert_close([member.state_dict() for member in members], initial_weights)
    assert all(member.training for member in members)
    assert torch.equal(torch.get_rng_state(), initial_rng_state)
    assert student.results["error"].isna().all()
    assert student.results["agreement"].iloc[-1] > 0.9

    predictions = student.predict(X)
    student.save(tmp_path / "bundle")
    pd.testing.assert_frame_equal(load(tmp_path / "bundle").predict(X), predictions)
    assert predictions.filter(regex="^p_").shape == (300, max(2, output_size))


def test_distill_matches_frame_columns_by_name(tmp_path):
    frame = pd.DataFrame(X, columns=list("abcde"))
    reordered_frame = frame.iloc[:, ::-1]
    members = []
    for seed in (0, 1):
        member = BaggingClassifier(n_estimators=2, random_state=seed)
        members.append(member.fit(frame[:200], Y[:200]))
    test_probabilities = predict_mean_probabilities(members, frame[200:])
    expected_error = (test_probabilities.argmax(1) != Y[200:]).mean()

    student = distill(
        members,
        frame[:200],
        Y[:200],
        x_test=reordered_frame[200:],
        y_test=Y[200:],
        overrides=UNTRAINED_OVERRIDES,
        output=tmp_path,
    )

    assert student.results["error"][0] == pytest.approx(expected_error, abs=0.03)
    pd.testing.assert_frame_equal(load(tmp_path).predict(reordered_frame), student.predict(frame))
    assert (tmp_path / "report.html").exists()


def test_distill_accepts_pipelines_with_categories_and_missing_values():
    table = make_loans_table(300)
    x = table[["income", "rooms", "city", "owner"]]
    preprocessor = make_column_transformer(
        (make_pipeline(SimpleImputer(), StandardScaler()), ["income"]),
        (OneHotEncoder(), ["rooms", "city", "owner"]),
    )
    pipeline = make_pipeline(preprocessor, LogisticRegression())
    members = fit_on_disjoint_rows(pipeline, x, table["repaid"], member_count=3)
    expected_probabilities = predict_mean_probabilities(members, x)[:, 1]

    student = distill(members, x, x_ood=x[:20].assign(city="Bern"), overrides=TRAINED_OVERRIDES)

    predictions = student.predict(x)
    assert np.abs(predictions["p_yes"] - expected_probabilities).mean() < 0.02
    pd.testing.assert_frame_equal(student.predict(x.to_numpy()), predictions)


def test_bagging_ensemble_keeps_labels_and_feature_subsets():
    labels = 10 * Y + 5  # labels that differ from the class indices
    bagging = BaggingClassifier(
        LogisticRegression(), n_estimators=3, max_features=3, random_state=0
    )
    bagging.fit(X, labels)

    dataset, probabilities = compute_ensemble_probabilities(bagging, X, torch.tensor(labels))

    assert dataset.classes == [5, 15, 25]
    np.testing.assert_allclose(probabilities["train"], bagging.predict_proba(X))


def test_distill_fits_regressors():
    noise = np.random.default_rng(0).normal(size=300)
    targets = X @ np.arange(5.0) + noise
    members = fit_on_disjoint_rows(LinearRegression(), X, targets, member_count=4)
    expected_means = np.mean([member.predict(X) for member in members], 0)

    student = distill(members, X, targets, task="regression", overrides=TRAINED_OVERRIDES)

    predictions = student.predict(X)
    is_covered = pd.Series(targets).between(predictions["lower"], predictions["upper"])
    assert np.abs(predictions["prediction"] - expected_means).mean() < 0.3
    assert is_covered.mean() > 0.9


@pytest.mark.parametrize(
    ("members", "code", "pattern"),
    [
        ([LogisticRegression()], "member_failed", r"members\[0\] \(LogisticRegression\)"),
        ([nn.Linear(5, 3), nn.Linear(4, 3)], "member_failed", r"members\[1\]"),
        ([nn.Linear(5, 3), nn.Linear(5, 4)], "output_shape_mismatch", "3, 4"),
        (
            [nn.Sequential(nn.Linear(5, 3), nn.Softmax(1))],
            "output_type_mismatch",
            "kind='probabilities'",
        ),
        (
            [nn.Sequential(nn.Linear(5, 1), nn.Sigmoid())],
            "output_type_mismatch",
            "kind='probabilities'",
        ),
    ],
)
def test_distill_raises_on_invalid_member(members, code, pattern):
    with raises_user_error(code, pattern):
        distill(members, X)


@pytest.mark.parametrize(
    "ensemble",
    [
        pytest.param(AdaBoostClassifier(n_estimators=5), id="adaboost"),
        pytest.param(GradientBoostingClassifier(n_estimators=2), id="gradient_boosting"),
        pytest.param(StackingClassifier(BASE_ESTIMATORS, cv=2), id="stacking"),
        pytest.param(VotingClassifier(BASE_ESTIMATORS), id="hard_voting"),
        pytest.param(
            VotingClassifier(BASE_ESTIMATORS, voting="soft", weights=[1, np.pi * 100]),
            id="extreme_weights",
        ),
    ],
)
def test_distill_raises_on_non_averaging_ensemble(ensemble):
    ensemble.fit(X, Y)

    with raises_user_error(
        "unsupported_member", f"{type(ensemble).__name__} is not the plain mean"
    ):
        distill(ensemble, X)


@pytest.mark.parametrize(
    "final_estimator",
    [RandomForestClassifier(n_estimators=7, max_depth=3), make_weighted_voting_classifier()],
    ids=["forest", "weighted_voting"],
)
def test_member_mean_equals_pipeline_prediction(final_estimator):
    pipeline, x, y = fit_loan_pipeline(final_estimator)

    _, probabilities = compute_ensemble_probabilities(pipeline, x[:200], y[:200], x[200:], y[200:])

    np.testing.assert_allclose(probabilities["test"], pipeline.predict_proba(x[200:]))


def test_distill_reports_weighted_voting_pipeline_and_control():
    pipeline, x, y = fit_loan_pipeline(make_weighted_voting_classifier())
    expected_nll = log_loss(y[200:], pipeline.predict_proba(x[200:]))
    overrides = [*UNTRAINED_OVERRIDES, "control=true"]

    student = distill(
        pipeline, x[:200], y[:200], x_test=x[200:], y_test=y[200:], overrides=overrides
    )

    assert student.results["nll"][0] == pytest.approx(expected_nll)
    assert set(student.predict(x)["prediction"]) <= {"yes", "no"}
    assert "control" in set(student.results["method"])


def test_distill_treats_dataset_like_its_tensors(tmp_path):
    patches = torch.tensor(X[:, :4], dtype=torch.float32).view(-1, 1, 2, 2)
    images = patches.repeat(1, 1, 3, 3)
    torch.manual_seed(0)
    members = [nn.Sequential(nn.Flatten(), nn.Linear(36, 3)) for _ in range(2)]
    labels = members[0](images).argmax(1)
    overrides = [*UNTRAINED_OVERRIDES, "net.widths=[4]", "control=false"]

    dataset_student = distill(
        members, TensorDataset(images, labels), output=tmp_path, overrides=overrides
    )
    tensor_student = distill(members, images, labels, overrides=overrides)

    pd.testing.assert_frame_equal(dataset_student.predict(images), tensor_student.predict(images))
    assert ".npz" not in (tmp_path / "report.html").read_text("utf-8")


def test_distill_and_load_preserve_process_state(tmp_path):
    members = fit_on_disjoint_rows(LogisticRegression(), X, Y, member_count=2)
    expected_predictions = distill(members, X, overrides=UNTRAINED_OVERRIDES).predict(X)
    fixture_directory = ROOT / "tests/fixtures/v1"

    logging.getLogger("pytorch_lightning").setLevel(logging.INFO)
    os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"
    torch.set_default_dtype(torch.float64)
    try:
        initial_state = capture_process_state()
        distill(members, X, overrides=UNTRAINED_OVERRIDES).save(tmp_path / "bundle")
        predictions = load(tmp_path / "bundle").predict(X)
        assert capture_process_state() == initial_state

        released_model = load(fixture_directory / "dropout")
        assert len(released_model.predict(fixture_directory / "rows.csv")) == 4
    finally:
        torch.set_default_dtype(torch.float32)

    pd.testing.assert_frame_equal(predictions, expected_predictions)


def test_distill_raises_on_label_weight_without_y():
    members = [GaussianNB().fit(X, Y), LogisticRegression().fit(X, Y)]

    with raises_user_error("missing_labels", r"model\.label_weight=2"):
        distill(members, X, overrides=["model.label_weight=2"])
