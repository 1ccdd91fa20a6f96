"""Text columns, multilabel classification and multi-target regression, each compared with a standard baseline.

The inputs are `<data>/tables/reviews/all.csv`, `<data>/text/goemotions/all.csv` and `<data>/tables/turbine/all.csv`.
"""

from collections.abc import Iterator

import numpy as np
import pandas as pd
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import LogisticRegression, LogisticRegressionCV
from sklearn.metrics import f1_score, roc_auc_score
from sklearn.model_selection import train_test_split
from sklearn.multiclass import OneVsRestClassifier

from benchmarks.context import BenchmarkContext, BenchmarkResult
from benchmarks.pretrained import compute_frozen_embeddings
from end2_lightning import load

REVIEW_TARGET = "Recommended IND"
TEXT_ENCODER_OVERRIDES = {"base": ["data.text_encoder=null"], "pretrained": []}
EMOTION_ROW_COUNT = 12_000
TURBINE_ROW_COUNT = 6_000


def benchmark_reviews(context: BenchmarkContext) -> Iterator[BenchmarkResult]:
    """Compare students of a table with text columns with logistic regression on TF-IDF features."""
    rows = pd.read_csv(context.data_directory / "tables/reviews/all.csv")
    train, test = train_test_split(
        rows, test_size=0.25, random_state=0, stratify=rows[REVIEW_TARGET]
    )
    file_overrides = _write_splits(context, train, test)
    overrides = ["data=table", *file_overrides, f"data.target='{REVIEW_TARGET}'", "control=false"]
    unigram_auroc = _compute_tfidf_auroc(train, test, max_ngram_length=1)
    bigram_auroc = _compute_tfidf_auroc(train, test, max_ngram_length=2)

    for name, encoder_overrides in context.select_cases(TEXT_ENCODER_OVERRIDES).items():
        run = context.run_experiment(name, *overrides, *encoder_overrides)
        predictions = load(run.path).predict(test)
        student_auroc = roc_auc_score(test[REVIEW_TARGET], predictions["p_1"])
        yield BenchmarkResult(
            workload=f"Reviews, {name}",
            baseline="TF-IDF with logistic regression",
            comparison=f"AUC {student_auroc:.4f}",
            measurements=f"{unigram_auroc:.4f} with unigrams, {bigram_auroc:.4f} with bigrams",
        )


def benchmark_emotions(context: BenchmarkContext) -> Iterator[BenchmarkResult]:
    """Compare a multilabel student with one-vs-rest logistic regression on frozen embeddings."""
    rows = pd.read_csv(context.data_directory / "text/goemotions/all.csv")
    train = rows[rows["split"] == "train"].sample(EMOTION_ROW_COUNT, random_state=0)
    test = rows[rows["split"] == "test"]
    file_overrides = _write_splits(context, train, test)
    overrides = [
        "data=text",
        *file_overrides,
        "data.text=text",
        "data.target=labels",
        "data.task=multilabel",
    ]
    run = context.run_experiment("emotions", *overrides)
    f1_by_method = run.results.groupby("method")["f1"].mean()

    dataset = compute_frozen_embeddings(context, overrides)
    baseline = OneVsRestClassifier(LogisticRegression(C=10, max_iter=300))
    baseline.fit(dataset.train_embeddings, dataset.train_labels)
    baseline_predictions = baseline.predict(dataset.test_embeddings)
    baseline_f1 = f1_score(dataset.test_labels, baseline_predictions, average="macro")

    methods = ("end2_matched", "ensemble", "control")
    yield BenchmarkResult(
        workload=f"Macro F1 from {len(train):,} comments",
        baseline="logistic regression on frozen embeddings",
        comparison=", ".join(f"{method} {f1_by_method[method]:.3f}" for method in methods),
        measurements=f"{baseline_f1:.3f}",
    )


def benchmark_targets(context: BenchmarkContext) -> Iterator[BenchmarkResult]:
    """Compare one student of two regression targets with a separate student of each target."""
    rows = pd.read_csv(context.data_directory / "tables/turbine/all.csv")
    is_last_year = rows["year"] == rows["year"].max()
    rows = rows.drop(columns="year")
    train = rows[~is_last_year].sample(TURBINE_ROW_COUNT, random_state=0)
    test = rows[is_last_year]
    file_overrides = _write_splits(context, train, test)
    overrides = [
        "data=table",
        *file_overrides,
        "data.task=regression",
        "data.validation_size=0.1",
        "control=false",
    ]
    joint_run = context.run_experiment("joint", *overrides, "data.target=[CO,NOX]")
    joint_predictions = load(joint_run.path).predict(test)

    for target, other_target in (("CO", "NOX"), ("NOX", "CO")):
        single_run = context.run_experiment(
            target, *overrides, f"data.target={target}", f"data.drop={other_target}"
        )
        single_predictions = load(single_run.path).predict(test)
        joint_rmse = _compute_rmse(joint_predictions[f"prediction_{target}"], test[target])
        single_rmse = _compute_rmse(single_predictions["prediction"], test[target])
        yield BenchmarkResult(
            workload=f"{target} in the last year, from a student of both targets",
            baseline="a single-target student",
            comparison=f"{joint_rmse / single_rmse:.3f}× the RMSE",
            measurements=f"{joint_rmse:.3f} and {single_rmse:.3f}",
        )


def _write_splits(context: BenchmarkContext, train: pd.DataFrame, test: pd.DataFrame) -> list[str]:
    """Write `train` and `test` to `context.scratch_directory`, and return the overrides that select the files."""
    train_path = context.scratch_directory / "train.csv"
    test_path = context.scratch_directory / "test.csv"
    train.to_csv(train_path, index=False)
    test.to_csv(test_path, index=False)
    return [f"data.path='{train_path}'", f"data.test='{test_path}'"]


def _compute_tfidf_auroc(train: pd.DataFrame, test: pd.DataFrame, max_ngram_length: int) -> float:
    """Fit logistic regression on n-grams of up to `max_ngram_length` words of `train`. Return its AUROC on `test`."""
    train_texts = _join_review_texts(train)
    test_texts = _join_review_texts(test)
    vectorizer = TfidfVectorizer(ngram_range=(1, max_ngram_length), sublinear_tf=True, min_df=2)
    vectorizer.fit(train_texts)
    model = LogisticRegressionCV(Cs=[1, 3, 10, 30], scoring="roc_auc", max_iter=500)
    model.fit(vectorizer.transform(train_texts), train[REVIEW_TARGET])
    scores = model.decision_function(vectorizer.transform(test_texts))
    return roc_auc_score(test[REVIEW_TARGET], scores)


def _join_review_texts(reviews: pd.DataFrame) -> pd.Series:
    titles = reviews["Title"].fillna("")
    bodies = reviews["Review Text"].fillna("")
    return titles + " " + bodies


def _compute_rmse(predictions: pd.Series, labels: pd.Series) -> float:
    squared_errors = np.square(predictions - labels)
    return np.sqrt(squared_errors.mean())
