"""A linear SVM on the TF-IDF of character 2- to 5-grams: a member of a text teacher, and a baseline in the verdict.

It is never saved, as its vocabulary would disclose the training texts. scikit-learn is imported inside the functions,
because it is slow to import.
"""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import torch
from torch import Tensor

from end2_lightning.data.dataset import Labelled
from end2_lightning.data.sources import as_source
from end2_lightning.data.splitting import Splitter
from end2_lightning.metrics.temperature import fit_temperature
from end2_lightning.tasks.base import Task
from end2_lightning.utils.sample_weights import compute_weighted_mean, get_weights_or_ones

if TYPE_CHECKING:
    from scipy.sparse import csr_matrix
    from sklearn.feature_extraction.text import TfidfVectorizer

NGRAM_RANGE = (2, 5)
#: The values of `TfidfVectorizer.analyzer`, for n-grams within words and across them.
ANALYZERS = ("char_wb", "char")
#: The candidates for `LinearSVC.C`. The first is the default.
C_VALUES = (1.0, 0.3, 3.0)
#: With more training rows, the default hyperparameters are used, and one holdout set fits the temperature.
MAX_SEARCH_ROW_COUNT = 2000
SEARCH_HOLDOUT_COUNT = 4
HOLDOUT_FRACTION = 0.2
#: The decision value of a class without training rows. That of any other class is near -1 for a row outside it.
ABSENT_CLASS_SCORE = -2.0
#: A few held-out rows may all be correct, and their NLL would then be lowest at a temperature of 0.
MIN_TEMPERATURE = 0.1
#: The limits on the number of characters in the labeled texts, and on its product with the class count.
MAX_CHARACTER_COUNT = 3_000_000
MAX_CHARACTER_CLASS_PRODUCT = 200_000_000


@dataclass(frozen=True)
class LabeledTexts:
    """N `texts`, with their class indices `labels` [N] and their float64 `weights` [N], whose mean is about 1."""

    texts: Sequence[str]
    labels: Tensor
    weights: Tensor

    @classmethod
    def from_rows(cls, *row_sets: Labelled) -> LabeledTexts:
        """Concatenate `row_sets`, whose inputs are texts."""
        texts = []
        for rows in row_sets:
            texts += read_texts(rows)
        labels = torch.cat([rows.labels for rows in row_sets])
        weights = torch.cat([get_weights_or_ones(rows.weights, len(rows)) for rows in row_sets])
        return cls(texts, labels, weights)


class LinearModel(NamedTuple):
    """The `coefficients` [F, K] and the `intercepts` [K] of one SVM for each class."""

    coefficients: np.ndarray
    intercepts: np.ndarray

    def compute_scores(self, features: csr_matrix) -> Tensor:
        """Return the decision values [N, K] of `features` [N, F]."""
        return torch.from_numpy(features @ self.coefficients + self.intercepts)


@dataclass(frozen=True)
class CharacterSvm:
    """A fitted `vectorizer` and `model`, and the `temperature` that turns the decision values into logits."""

    vectorizer: TfidfVectorizer
    model: LinearModel
    temperature: float

    def compute_logits(self, texts: Sequence[str]) -> Tensor:
        """Return the float32 logits [N, K] of `texts`."""
        features = self.vectorizer.transform(_pad_texts(texts))
        return self.model.compute_scores(features) / self.temperature


class _Trial(NamedTuple):
    """One choice of hyperparameters, with its `features` of the training rows and its held-out results."""

    vectorizer: TfidfVectorizer
    features: csr_matrix
    c_value: float
    error_rate: float
    temperature: float


def read_texts(rows: Labelled) -> list[str]:
    """Return the inputs of `rows`, which are texts."""
    raw_batch = as_source(rows.inputs)[:]
    return raw_batch["text"].tolist()


def is_svm_feasible(train: Labelled, class_count: int) -> bool:
    """Return whether the texts of `train`, with `class_count` classes, are within the size limits of the SVM."""
    character_count = sum(map(len, read_texts(train)))
    if character_count > MAX_CHARACTER_COUNT:
        return False
    return character_count * class_count <= MAX_CHARACTER_CLASS_PRODUCT


def fit_character_svm(
    task: Task,
    train: LabeledTexts,
    splitter: Splitter,
    analyzers: Sequence[str] = ANALYZERS,
    c_values: Sequence[float] = C_VALUES,
) -> CharacterSvm:
    """Select the hyperparameters by error and the temperature by NLL on holdout sets, and then fit to all rows.

    Args:
        task: A classification task.
        train: The training rows.
        splitter: Draws the holdout sets from the first `splitter.row_count` rows of `train`.
        analyzers: The candidates for `TfidfVectorizer.analyzer`. The first wins a tie.
        c_values: The candidates for `LinearSVC.C`. The first wins a tie.
    """
    from sklearn.feature_extraction.text import TfidfVectorizer

    holdout_count = SEARCH_HOLDOUT_COUNT
    if len(train.texts) > MAX_SEARCH_ROW_COUNT:
        analyzers = analyzers[:1]
        c_values = c_values[:1]
        holdout_count = 1
    splits = []
    for seed in range(holdout_count):
        splits.append(splitter.split_randomly(HOLDOUT_FRACTION, seed, "character SVM"))
    held_out_indices = torch.cat([indices for _, indices in splits])
    labels = train.labels[held_out_indices]
    weights = train.weights[held_out_indices]

    trials = []
    for analyzer in analyzers:
        vectorizer = TfidfVectorizer(
            analyzer=analyzer, ngram_range=NGRAM_RANGE, sublinear_tf=True, dtype=np.float32
        )
        features = vectorizer.fit_transform(_pad_texts(train.texts))
        for c_value in c_values:
            scores = []
            for train_indices, test_indices in splits:
                model = _fit_linear_model(task, c_value, train, features, train_indices)
                scores.append(model.compute_scores(features[test_indices.numpy()]))
            prediction = task.predict_single(torch.cat(scores))
            errors = task.compute_sample_errors(prediction, labels)
            error_rate = float(compute_weighted_mean(errors, weights))
            temperature = fit_temperature(task, prediction, labels, weights)
            trials.append(_Trial(vectorizer, features, c_value, error_rate, temperature))

    best = min(trials, key=lambda trial: trial.error_rate)
    all_indices = torch.arange(len(train.texts))
    model = _fit_linear_model(task, best.c_value, train, best.features, all_indices)
    return CharacterSvm(best.vectorizer, model, max(best.temperature, MIN_TEMPERATURE))


def _pad_texts(texts: Sequence[str]) -> list[str]:
    """Add a space at each end of `texts`, so that a text of one character has n-grams too."""
    return [f" {text} " for text in texts]


def _fit_linear_model(
    task: Task, c_value: float, train: LabeledTexts, features: csr_matrix, row_indices: Tensor
) -> LinearModel:
    """Fit one-versus-rest SVMs.

    Args:
        task: Supplies the number of classes, K.
        c_value: The inverse of the regularization strength.
        train: Supplies the labels and the weights.
        features: The features [N, F] of `train`.
        row_indices: The rows to fit to.
    """
    from sklearn.svm import LinearSVC

    row_indices = row_indices[train.weights[row_indices] > 0]
    labels = train.labels[row_indices].numpy()
    present_classes = np.unique(labels)
    coefficients = np.zeros((features.shape[1], task.output_size), np.float32)
    intercepts = np.full(task.output_size, ABSENT_CLASS_SCORE, np.float32)
    if len(present_classes) < 2:
        intercepts[present_classes] = 1
        return LinearModel(coefficients, intercepts)

    svm = LinearSVC(C=c_value, random_state=0)
    with warnings.catch_warnings():
        # scikit-learn warns about slow convergence and about many classes, and a user can change neither.
        warnings.simplefilter("ignore", UserWarning)
        svm.fit(features[row_indices.numpy()], labels, train.weights[row_indices].numpy())

    # Two classes have a single SVM, whose decision value is that of the second.
    signs = np.array([-1, 1]) if len(present_classes) == 2 else 1
    coefficients[:, present_classes] = signs * svm.coef_.T
    intercepts[present_classes] = signs * svm.intercept_
    return LinearModel(coefficients, intercepts)
