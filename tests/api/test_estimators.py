"""The scikit-learn estimators: sklearn's own checks, and parity with the command line."""

import pickle
from functools import cache, partial

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import TINY_FOLDS, make_loans_table, merge_overrides
from sklearn import clone
from sklearn.inspection import permutation_importance
from sklearn.model_selection import cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils import estimator_checks
from sklearn.utils.estimator_checks import parametrize_with_checks
from small_models import MODEL_SIZES, save_model, transformers

from end2_lightning import EnD2Classifier, EnD2Regressor, load
from end2_lightning.api import estimators
from end2_lightning.cache.keys import compute_digest

FAST_OVERRIDES = (
    "net=mlp",
    "net.depth=1",
    "net.width=32",
    "ensemble.size=2",
    "control=false",
    "auxiliary=none",
    "ensemble.steps=40",
    "ensemble.min_epochs=1",
    "ensemble.lr=0.05",
    "model.steps=40",
    "model.min_epochs=1",
    "model.lr=0.05",
    "data.validation_size=1",
    "data.test_size=1",
    "evaluation.map_points=2",
    "data.split=random",
)
HOLDOUT_OVERRIDES = [*FAST_OVERRIDES, "data.test_size=0.2", "data.split=auto"]
# The checks whose names have one of these suffixes need an accurate model.
ACCURACY_CHECK_SUFFIXES = ("_train", "_classes", "_two_classes")
EXPECTED_FAILURES = {
    "check_sample_weight_equivalence_on_dense_data": "repeated rows change the splits and the batches",
}


@pytest.fixture(autouse=True, scope="module")
def cached_config_composition():
    """Hydra composes each list of overrides only once."""
    compose_config = cache(estimators.compose_config)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(
            estimators, "compose_config", lambda overrides: compose_config(tuple(overrides))
        )
        yield


@pytest.fixture(scope="module")
def trained_models():
    """The results of `train_in_memory` by the digest of their config and data, shared by all checks."""
    return {}


def reuse_trained_models(monkeypatch, trained_models):
    """Train once for each dataset. Many checks pass the same rows in another container, which `fit` still reads."""
    train_in_memory = estimators.train_in_memory

    def train_once(config, load_data, output):
        (dataset,) = load_data()
        split_tensors = []
        for split in (dataset.train, dataset.validation, dataset.test):
            split_tensors.append((split.inputs, split.labels, split.weights))
        key = compute_digest(
            repr(config), repr(dataset.classes), repr(dataset.kind.reader), split_tensors
        )
        if key not in trained_models:
            trained_models[key] = train_in_memory(config, lambda: [dataset], output)
        return trained_models[key]

    monkeypatch.setattr(estimators, "train_in_memory", train_once)


@pytest.mark.slow
@parametrize_with_checks(
    [EnD2Classifier(overrides=FAST_OVERRIDES), EnD2Regressor(overrides=FAST_OVERRIDES)],
    expected_failed_checks=lambda _: EXPECTED_FAILURES,
)
def test_estimator_passes_sklearn_check(estimator, check, monkeypatch, trained_models):
    if check.func is not estimator_checks.check_fit_idempotent:
        reuse_trained_models(monkeypatch, trained_models)
    if not check.func.__name__.endswith(ACCURACY_CHECK_SUFFIXES):
        estimator = clone(estimator).set_params(
            overrides=(*FAST_OVERRIDES, "ensemble.steps=2", "model.steps=2")
        )
    if check.func is estimator_checks.check_methods_subset_invariance:
        # The predictions are float64, but the network's float32 rounding depends on the batch size. So this check gets
        # scikit-learn's own tolerance for float32.
        monkeypatch.setattr(
            estimator_checks,
            "assert_allclose",
            partial(estimator_checks.assert_allclose, rtol=1e-4),
        )
    check(estimator)


@pytest.mark.usefixtures("tables_only")
@pytest.mark.parametrize(
    ("estimator_class", "target"), [(EnD2Classifier, "repaid"), (EnD2Regressor, "rooms")]
)
def test_estimator_matches_command_line_and_leaves_no_file(
    workspace, monkeypatch, estimator_class, target
):
    table = make_loans_table(300)
    weights = table["loan_id"] % 3 + 1
    new_table = make_loans_table(50, seed=1)
    overrides = merge_overrides(
        *TINY_FOLDS,
        "data.folds=2",
        "calibration.coverage=0.9",
        "net.width=8",
        "ensemble.steps=4",
        "model.steps=4",
        "teacher.max_trees=5",
    )
    table.assign(weight=weights).to_csv(workspace.directory / "loans.csv", index=False)
    run = workspace.run_command(
        "data=table",
        "data.path=loans.csv",
        f"data.target={target}",
        f"data.task={estimator_class.task}",
        "data.weight=weight",
        *overrides,
    )

    empty_directory = workspace.directory / "empty"
    empty_directory.mkdir()
    monkeypatch.chdir(empty_directory)
    monkeypatch.setattr("tempfile.tempdir", str(empty_directory))
    estimator = estimator_class(overrides=overrides)
    estimator.fit(table.drop(columns=target), table[target], sample_weight=weights)
    assert not any(path.is_file() for path in empty_directory.rglob("*"))

    predictions = estimator.answer(new_table)
    pd.testing.assert_frame_equal(predictions, load(run.directory).predict(new_table))
    assert estimator.verdict_.headline in run.stdout

    estimator.save("saved")
    unpickled_estimator = pickle.loads(pickle.dumps(estimator))
    pd.testing.assert_frame_equal(unpickled_estimator.answer(new_table), predictions)
    pd.testing.assert_frame_equal(load("saved").predict(new_table), predictions)

    new_array = new_table.drop(columns=target).to_numpy()  # the form that SHAP passes
    assert estimator.predict(new_array).tolist() == estimator.predict(new_table).tolist()


def make_signal_and_noise():
    """Return a DataFrame with a custom index, and the labels 2 and 10, which depend only on the column `signal`."""
    generator = np.random.default_rng(0)
    x = pd.DataFrame(
        generator.normal(size=(300, 2)), columns=["signal", "noise"], index=np.arange(300) + 7
    )
    scores = x["signal"] + generator.normal(0, 0.3, 300)
    return x, np.where(scores > 0, 10, 2)


def test_classifier_works_in_cross_validated_pipeline():
    x, y = make_signal_and_noise()
    pipeline = make_pipeline(StandardScaler(), EnD2Classifier(overrides=HOLDOUT_OVERRIDES))
    assert cross_val_score(pipeline, x, y, cv=2).min() > 0.8


def test_classifier_applies_groups_and_miss_costs():
    x, y = make_signal_and_noise()
    classifier = EnD2Classifier(miss_cost={2: 4}, overrides=HOLDOUT_OVERRIDES)

    classifier.fit(x, y, groups=np.arange(300) // 10)

    assert "6 values of 'groups'" in str(classifier.verdict_)
    # A miss cost of 4 moves the decision threshold of the label 2 to 1 / (1 + 4).
    expected_labels = np.where(classifier.predict_proba(x)[:, 0] > 0.2, 2, 10)
    assert (classifier.predict(x) == expected_labels).all()
    assert classifier.answer(x).index.equals(x.index)
    importances = permutation_importance(classifier, x, y, n_repeats=2, random_state=0)
    signal_importance, noise_importance = importances.importances_mean
    assert signal_importance > 0.2 > abs(noise_importance)


def make_labeled_texts(row_count):
    """Return texts of three class-specific words and four random letters, and their labels."""
    generator = np.random.default_rng(0)
    words_by_label = {"bad": ["lost", "late", "bad"], "good": ["good", "this", "example"]}
    labels = generator.choice(list(words_by_label), row_count)
    texts = []
    for label in labels:
        class_words = generator.choice(words_by_label[label], 3)
        letters = generator.choice(list("bcdefghij"), 4)
        texts.append(" ".join([*class_words, *letters]))
    return texts, labels


@pytest.mark.usefixtures("tables_only")
def test_text_classifier_learns_and_detects_drift(workspace):
    texts, labels = make_labeled_texts(600)
    torch.manual_seed(0)
    # The weights are random, and 8 random features do not separate the words.
    bert_config = transformers.BertConfig(**MODEL_SIZES | {"hidden_size": 32}, vocab_size=100)
    backbone_path = save_model(workspace.directory / "bert", transformers.BertModel(bert_config))
    overrides = [
        f"net.name={backbone_path}",
        "ensemble.size=2",
        "teacher.head_steps=60",
        "control=false",
        "model.epochs=4",
        "auxiliary.synthetic_rows=16",
        "decision.miss_cost={bad:2}",
    ]

    classifier = EnD2Classifier(overrides=overrides).fit(texts[:400], labels[:400])

    assert classifier.score(texts[400:], labels[400:]) > 0.9
    classifier.save(workspace.directory / "saved")
    cases = [
        (texts[400:], "no change is detected"),
        (["the card was"] * 200, "the inputs have drifted"),
    ]
    for new_texts, expected_text in cases:
        (workspace.directory / "new.txt").write_text("\n".join(new_texts))
        result = workspace.run_command(
            "evaluate", "run=saved", "input=new.txt", "output=evaluation"
        )
        assert expected_text in result.stdout
