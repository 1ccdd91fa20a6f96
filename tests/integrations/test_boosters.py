"""LightGBM and XGBoost boosters as the members of a user's ensemble."""

import lightgbm
import numpy as np
import pandas as pd
import pytest
import torch
from helpers import raises_user_error

from end2_lightning.data.member_adapters import UserEnsembleAdapter
from end2_lightning.tasks.classification import ClassificationTask
from end2_lightning.tasks.regression import RegressionTask

#: One column name contains a space, which LightGBM replaces.
FEATURES = pd.DataFrame(
    np.random.default_rng(0).normal(size=(90, 2)), columns=["first one", "second"]
)
TARGETS = FEATURES["first one"].to_numpy()
REGRESSION_OBJECTIVES = [("lightgbm", "l2"), ("xgboost", "reg:squarederror")]

#: Random labels, on which early stopping ends before the last iteration.
NOISE_FEATURES = torch.randn(120, 4, generator=torch.Generator().manual_seed(0)).numpy()
NOISE_LABELS = np.random.default_rng(0).integers(2, size=120)


def train_booster(library, objective, labels):
    parameters = {"objective": objective}
    if objective.startswith("multi"):
        parameters["num_class"] = 3

    if library == "lightgbm":
        parameters.update(verbose=-1, min_data=3)
        return lightgbm.train(parameters, lightgbm.Dataset(FEATURES, labels), num_boost_round=30)
    xgboost = pytest.importorskip("xgboost")
    return xgboost.train(parameters, xgboost.DMatrix(FEATURES, labels), num_boost_round=30)


def build_classification_ensemble(members, features=FEATURES):
    return UserEnsembleAdapter(members, features, None, ClassificationTask(), "logits")


def build_regression_ensemble(members):
    return UserEnsembleAdapter(members, FEATURES, TARGETS, RegressionTask(), "logits")


def predict_positive_probabilities(booster):
    ensemble = build_classification_ensemble([booster], NOISE_FEATURES)
    return ensemble.compute_outputs(NOISE_FEATURES)[:, 0, 1]


@pytest.mark.parametrize(
    ("library", "objective"),
    [
        ("lightgbm", "binary"),
        ("lightgbm", "multiclass"),
        ("lightgbm", "multiclassova"),
        ("xgboost", "binary:logistic"),
        ("xgboost", "binary:logitraw"),
        ("xgboost", "multi:softmax"),
    ],
)
def test_booster_predicts_probabilities_for_reordered_columns(library, objective):
    class_boundaries = [0, 0.7] if objective.startswith("multi") else [0]
    labels = np.digitize(TARGETS, class_boundaries)
    ensemble = build_classification_ensemble([train_booster(library, objective, labels)])

    reordered_features = FEATURES.iloc[:, ::-1]
    probabilities = ensemble.compute_outputs(reordered_features)[:, 0]

    assert (probabilities.argmax(1) == labels).mean() > 0.95
    np.testing.assert_allclose(probabilities.sum(1), 1, atol=1e-6)


@pytest.mark.parametrize(("library", "objective"), REGRESSION_OBJECTIVES)
def test_regression_booster_is_accepted_only_as_regression_member(library, objective):
    booster = train_booster(library, objective, TARGETS)

    means = build_regression_ensemble([booster]).compute_outputs(FEATURES)[:, 0, 0]

    assert np.abs(means - TARGETS).mean() < 0.1
    with raises_user_error("task_mismatch", "task='regression'"):
        build_classification_ensemble([booster]).compute_outputs(FEATURES)
    with raises_user_error("unsupported_member", "members is a single"):
        build_regression_ensemble(booster)


def test_xgboost_booster_uses_best_iteration():
    xgboost = pytest.importorskip("xgboost")
    estimator = xgboost.XGBClassifier(early_stopping_rounds=5, n_jobs=1)
    validation_set = (NOISE_FEATURES[80:], NOISE_LABELS[80:])
    estimator.fit(NOISE_FEATURES[:80], NOISE_LABELS[:80], eval_set=[validation_set], verbose=False)
    booster = estimator.get_booster()
    expected = estimator.predict_proba(NOISE_FEATURES)[:, 1]

    assert booster.best_iteration + 1 < booster.num_boosted_rounds()
    np.testing.assert_allclose(predict_positive_probabilities(booster), expected, atol=1e-6)


def test_lightgbm_booster_uses_best_iteration():
    training_set = lightgbm.Dataset(NOISE_FEATURES[:80], NOISE_LABELS[:80])
    validation_set = training_set.create_valid(NOISE_FEATURES[80:], NOISE_LABELS[80:])
    parameters = {
        "objective": "binary",
        "verbose": -1,
        "early_stopping_round": 5,
        "learning_rate": 0.5,
    }
    booster = lightgbm.train(
        parameters, training_set, valid_sets=[validation_set], keep_training_booster=True
    )
    expected = booster.predict(NOISE_FEATURES, num_iteration=booster.best_iteration)

    assert booster.best_iteration < booster.current_iteration()
    np.testing.assert_allclose(predict_positive_probabilities(booster), expected, atol=1e-6)
