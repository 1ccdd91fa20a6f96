"""The estimators and `distill` inside a program: threads, failed fits, warnings and scikit-learn's protocols."""

import os
import sys
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import numpy as np
import pandas as pd
import pytest
import sklearn
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import get_scorer, roc_auc_score
from sklearn.model_selection import GroupKFold, cross_validate

import end2_lightning
from end2_lightning import EnD2Classifier, EnD2Regressor, UserError, distill
from end2_lightning.api import estimators
from end2_lightning.utils import console, diagnostics
from end2_lightning.utils.process_state import preserve_environment

pytestmark = pytest.mark.usefixtures("short_detector_training")

STUDENT_OVERRIDES = [
    "net=mlp",
    "net.depth=1",
    "net.width=8",
    "control=false",
    "auxiliary=none",
    "evaluation.map_points=2",
    "model.steps=4",
    "model.min_epochs=1",
    "data.validation_size=0.2",
    "data.split=random",
]
ESTIMATOR_OVERRIDES = [
    *STUDENT_OVERRIDES,
    "teacher=networks",
    "ensemble.size=2",
    "ensemble.steps=4",
    "ensemble.min_epochs=1",
]
X = np.random.default_rng(0).normal(size=(60, 3))
Y = np.where(X[:, 0] > 0, "positive", "negative")


class StopBeforeTraining(Exception):
    """Aborts `fit`. Its argument is the configuration."""


def fit_until_training(estimator, x, y):
    """Run `fit` until its data is loaded, and return its configuration."""

    def load_and_stop(config, load_data, output):
        load_data()
        raise StopBeforeTraining(config)

    with (
        mock.patch.object(estimators, "train_in_memory", load_and_stop),
        pytest.raises(StopBeforeTraining) as raised,
    ):
        estimator.fit(x, y)
    return raised.value.args[0]


@pytest.fixture(scope="module")
def classifier():
    return EnD2Classifier(overrides=ESTIMATOR_OVERRIDES).fit(X, Y)


def test_failed_refit_keeps_fitted_state(classifier, monkeypatch):
    expected = classifier.predict(X)
    monkeypatch.setattr(classifier, "overrides", ["no_such_key=1"])
    attributes = dict(vars(classifier))
    new_inputs = pd.DataFrame(X[:, :2], columns=["a", "b"])
    new_labels = np.where(X[:, 0] > 0, "y", "n")

    with pytest.raises(UserError):
        classifier.fit(new_inputs, new_labels)

    assert vars(classifier).keys() == attributes.keys()
    for name, value in attributes.items():
        assert vars(classifier)[name] is value
    assert classifier.predict(X).tolist() == expected.tolist()


def test_concurrent_fits_match_serial_fits_and_keep_streams(classifier):
    members = [LogisticRegression().fit(X[start::2], Y[start::2]) for start in (0, 1)]
    expected_predictions = distill(members, X, overrides=STUDENT_OVERRIDES).predict(X)
    streams = (sys.stdout, sys.stderr)

    with ThreadPoolExecutor(2) as pool:
        fit_future = pool.submit(EnD2Classifier(overrides=ESTIMATOR_OVERRIDES).fit, X, Y)
        distill_future = pool.submit(distill, members, X, overrides=STUDENT_OVERRIDES)

    pd.testing.assert_frame_equal(
        fit_future.result().answer(X), classifier.answer(X), check_exact=True
    )
    pd.testing.assert_frame_equal(
        distill_future.result().predict(X), expected_predictions, check_exact=True
    )
    assert (sys.stdout, sys.stderr) == streams


def test_silencing_does_not_affect_other_threads(capsys):
    with console.suppress_messages(), diagnostics.suppress_findings():
        console.print_message("hidden")
        thread = threading.Thread(target=print, args=["visible"])
        thread.start()
        thread.join()
    assert capsys.readouterr().out == "visible\n"


def test_preserve_environment_removes_only_library_variables():
    with mock.patch.dict(os.environ):
        with preserve_environment():
            os.environ["SET_BY_ANOTHER_THREAD"] = "1"
            os.environ["PL_SET_BY_LIGHTNING"] = "1"
        assert "SET_BY_ANOTHER_THREAD" in os.environ
        assert "PL_SET_BY_LIGHTNING" not in os.environ


def test_dropped_column_issues_python_warning(capsys):
    frame = pd.DataFrame(X, columns=["a", "b", "c"])
    frame["rank"] = X[:, 0].argsort().argsort()

    with warnings.catch_warnings(record=True, action="always") as caught:
        fit_until_training(EnD2Classifier(overrides=ESTIMATOR_OVERRIDES), frame, Y)

    (warning,) = [
        record for record in caught if getattr(record.message, "code", None) == "column_left_out"
    ]
    assert warning.category is end2_lightning.EnD2Warning
    assert "'rank'" in str(warning.message)
    assert warning.filename == __file__
    assert capsys.readouterr() == ("", "")


def test_warnings_can_be_filtered_by_code():
    with warnings.catch_warnings(record=True, action="always") as caught:
        warnings.filterwarnings("ignore", "column_left_out", end2_lightning.EnD2Warning)
        diagnostics.emit_note("column_left_out", "Filtered.")
        diagnostics.emit_warning("unseen_values", "Not filtered.")
    assert [record.message.code for record in caught] == ["unseen_values"]


def test_command_line_prints_findings(capsys):
    with warnings.catch_warnings(action="error"), diagnostics.print_findings():
        diagnostics.emit_note("column_left_out", "A note.")
        diagnostics.emit_warning("unseen_values", "A warning.")
    assert capsys.readouterr() == ("A note.\n", "Warning: A warning.\n")


def test_metadata_routing_passes_groups_by_default():
    groups = np.arange(len(X)) // 5
    with (
        sklearn.config_context(enable_metadata_routing=True),
        mock.patch.object(EnD2Classifier, "fit", autospec=True) as fit,
    ):
        cross_validate(
            EnD2Classifier(),
            X,
            Y,
            cv=GroupKFold(2),
            params={"groups": groups},
            scoring=lambda *_: 0,
        )

    group_counts = [len(call.kwargs["groups"]) for call in fit.call_args_list]
    assert group_counts == [30, 30]


def test_roc_auc_scorer_accepts_two_labels():
    labels = (X[:, :2] > 0).astype(int)
    model = EnD2Classifier(overrides=ESTIMATOR_OVERRIDES).fit(X, labels)

    score = get_scorer("roc_auc")(model, X, labels)

    assert score == pytest.approx(roc_auc_score(labels, model.predict_proba(X)))


def test_roc_auc_scorer_accepts_binary_classifier(classifier):
    positive_probabilities = classifier.predict_proba(X)[:, 1]

    score = get_scorer("roc_auc")(classifier, X, Y)

    assert score == pytest.approx(roc_auc_score(Y, positive_probabilities))


@pytest.mark.parametrize(
    "tolerance",
    [
        (1, 2.5),
        np.array([1, 2.5]),
        [np.float64(1), np.float64(2.5)],
        pd.Series({"b": 2.5, "a": 1}),
    ],
)
def test_tolerance_accepts_any_sequence(tolerance):
    targets = pd.DataFrame(X[:, :2], columns=["a", "b"])
    regressor = EnD2Regressor(max_error=0.1, tolerance=tolerance, overrides=ESTIMATOR_OVERRIDES)

    config = fit_until_training(regressor, X, targets)

    assert config.decision.tolerance == [1, 2.5]


@pytest.mark.parametrize("groups", [[0, 0, 1, 1], [0, 0, 0, 1]])
def test_fit_on_four_rows_raises_user_error(groups):
    regressor = EnD2Regressor(overrides=["teacher=trees", "auxiliary=none"])

    with pytest.raises(UserError) as raised:
        regressor.fit(X[:4], X[:4, 0], groups=groups)

    assert raised.value.code in ("too_few_rows", "too_few_groups")
