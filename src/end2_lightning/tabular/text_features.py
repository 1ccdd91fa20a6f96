"""Convert a table's free text to a few numeric features, by ridge regression on TF-IDF unigrams and bigrams.

A text gets one score for each target of target encoding. As with a category's mean target, the scores of a training
row are computed out of fold. This module does not import torch, so an exported model can use it.
"""

import itertools
import json
import re
import unicodedata
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Annotated, Any

import numpy as np

from end2_lightning.utils.privacy import (
    MIN_SUPPORT_ROWS,
    compute_min_group_count,
    split_group_columns,
)
from end2_lightning.utils.stored_names import StoredAs

if TYPE_CHECKING:
    from scipy.sparse import csr_array

PADDING_ID = 0
UNKNOWN_ID = 1
FIRST_WORD_ID = 2

# The character classes are explicit ranges, so that Python and the `tokenizers` library split identically.
_UNSPACED_SCRIPTS = "\u0e00-\u0e7f\u3040-\u30ff\u3400-\u9fff"  # Thai, Japanese and Chinese
#: Whitespace and punctuation.
_DELIMITERS = r"\x00-/:-@\[-`{-\x7f" + "\xa0-\xbf\u2000-\u206f\u3000-\u303f"
#: A word ends at a delimiter. `!`, `?` and each character of an unspaced script are words of their own.
WORD_PATTERN = re.compile(f"[{_UNSPACED_SCRIPTS}!?]|[^{_UNSPACED_SCRIPTS}{_DELIMITERS}]+")

MAX_WORDS = 20_000
MAX_TERMS = 40_000
#: A vocabulary's `max_length` is at least twice this quantile of the training text lengths, within these bounds.
LENGTH_QUANTILE = 0.95
MIN_LENGTH = 64
MAX_LENGTH = 1024
#: The size of the terms' hash table, per term. Of two terms that collide, the rarer is dropped.
SLOTS_PER_TERM = 16
#: Texts are scored in blocks of at most this many rows, which bounds the memory of the lookups.
ROWS_PER_BLOCK = 128

#: The candidate L2 penalties of the ridge regression.
RIDGE_PENALTIES = (0.3, 1.0, 3.0)
#: The candidate weight of a pretrained encoder's predictions in the regression targets. The other candidate is 0.
TEACHER_WEIGHT = 0.8
#: Every third fold is held out to select among the candidates.
VALIDATION_FOLD_INTERVAL = 3
CONJUGATE_GRADIENT_STEPS = 25
#: Prevents division by zero after the conjugate gradient method has converged.
_EPSILON = 1e-300


def split_into_words(text: str) -> list[str]:
    """Return the normalized, lower-case words of `text`, as the exported tokenizer splits them.

    >>> split_into_words("Didn't fit, 好看!")
    ['didn', 't', 'fit', '好', '看', '!']
    """
    text = unicodedata.normalize("NFKC", text)
    # Python lowercases a word-final Σ to ς, and the `tokenizers` library to σ.
    text = text.replace("Σ", "σ").lower()
    return WORD_PATTERN.findall(text)


@dataclass(frozen=True)
class Vocabulary:
    """The word-level tokenizer of all text columns of a table.

    Attributes:
        words: The known words, whose token IDs start at `FIRST_WORD_ID`.
        max_length: The number of tokens, L, to which a text is truncated or padded.
    """

    words: Annotated[list[str], StoredAs("words")]
    max_length: Annotated[int, StoredAs("length")]

    @classmethod
    def fit(cls, columns: Sequence[Sequence[str]], group_ids: np.ndarray) -> Vocabulary:
        """Return the vocabulary of the words that occur in enough rows and entities to be stored.

        Args:
            columns: The N training texts of each text column.
            group_ids: The entity IDs of each row, [N] or [N, K].
        """
        words_by_row: list[set[str]] = [set() for _ in range(len(group_ids))]
        typical_lengths = []
        for texts in columns:
            lengths = []
            for row_words, text in zip(words_by_row, texts, strict=True):
                words = split_into_words(text)
                row_words.update(words)
                lengths.append(len(words))
            typical_lengths.append(np.quantile(lengths, LENGTH_QUANTILE))

        # `max_length` is the smallest power of two that exceeds twice the typical length.
        exponent = np.ceil(np.log2(2 * max(typical_lengths) + 1))
        max_length = int(np.clip(2**exponent, MIN_LENGTH, MAX_LENGTH))
        return cls(_select_words(words_by_row, group_ids), max_length)

    @property
    def size(self) -> int:
        """The number of token IDs, including `PADDING_ID` and `UNKNOWN_ID`."""
        return FIRST_WORD_ID + len(self.words)

    @cached_property
    def _token_ids(self) -> dict[str, int]:
        return {word: token_id for token_id, word in enumerate(self.words, FIRST_WORD_ID)}

    def tokenize(self, texts: Sequence[str]) -> tuple[np.ndarray, np.ndarray]:
        """Return the token IDs [N, L] of `texts` as floats, and whether each text [N] was truncated."""
        tokens = np.full((len(texts), self.max_length), float(PADDING_ID))
        is_truncated = np.zeros(len(texts), bool)
        for row_index, text in enumerate(texts):
            words = split_into_words(text)
            token_ids = [self._token_ids.get(word, UNKNOWN_ID) for word in words[: self.max_length]]
            tokens[row_index, : len(token_ids)] = token_ids
            is_truncated[row_index] = len(words) > self.max_length
        return tokens, is_truncated

    def to_tokenizer_json(self) -> bytes:
        """Return a tokenizer.json with which the `tokenizers` library reproduces `tokenize`."""
        content = {
            "version": "1.0",
            "truncation": {
                "max_length": self.max_length,
                "strategy": "LongestFirst",
                "stride": 0,
                "direction": "Right",
            },
            "padding": {
                "strategy": {"Fixed": self.max_length},
                "direction": "Right",
                "pad_to_multiple_of": None,
                "pad_id": PADDING_ID,
                "pad_type_id": 0,
                "pad_token": "[PAD]",
            },
            "added_tokens": [],
            "normalizer": {
                "type": "Sequence",
                "normalizers": [{"type": "NFKC"}, {"type": "Lowercase"}],
            },
            "pre_tokenizer": {
                "type": "Split",
                "pattern": {"Regex": WORD_PATTERN.pattern},
                "behavior": "Removed",
                "invert": True,
            },
            "model": {
                "type": "WordLevel",
                "vocab": {"[PAD]": PADDING_ID, "[UNK]": UNKNOWN_ID} | self._token_ids,
                "unk_token": "[UNK]",
            },
        }
        return json.dumps(content, ensure_ascii=False).encode()


def _select_words(words_by_row: list[set[str]], group_ids: np.ndarray) -> list[str]:
    """Return the `MAX_WORDS` most frequent words that occur in enough rows and groups, in alphabetical order."""
    row_counts = Counter(itertools.chain.from_iterable(words_by_row))
    storable_words = [word for word, count in row_counts.items() if count >= MIN_SUPPORT_ROWS]

    for ids in split_group_columns(group_ids):
        words_by_group: dict[object, set[str]] = {}
        for group_id, row_words in zip(ids, words_by_row, strict=True):
            words_by_group.setdefault(group_id, set()).update(row_words)
        group_counts = Counter(itertools.chain.from_iterable(words_by_group.values()))
        min_group_count = compute_min_group_count(ids)
        storable_words = [word for word in storable_words if group_counts[word] >= min_group_count]

    storable_words.sort(key=lambda word: (-row_counts[word], word))
    return sorted(storable_words[:MAX_WORDS])


@dataclass(frozen=True)
class TermModel:
    """The linear model of one text column, over its U terms (unigrams and bigrams).

    Attributes:
        keys: The key [U] of each term: a unigram's token ID, or `first * vocabulary_size + second` for a bigram.
        slot_count: The size of the hash table, in which a term's slot is `key % slot_count`.
        inverse_document_frequencies: The IDF [U] of each term.
        weights: The ridge regression weights [U, T].
        penalty: The L2 penalty with which `weights` were fitted.
        teacher_weight: The weight of the pretrained encoder's predictions in the regression targets.
    """

    keys: Annotated[list[int], StoredAs("keys")]
    slot_count: Annotated[int, StoredAs("slots")]
    inverse_document_frequencies: Annotated[list[float], StoredAs("rarities")]
    weights: Annotated[list[list[float]], StoredAs("weights")]
    penalty: Annotated[float, StoredAs("penalty")]
    teacher_weight: Annotated[float, StoredAs("taught")]

    @cached_property
    def lookup_tables(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The term index [slot_count] of each slot, and the key [U + 1] and values [U + 1, 1 + T] of each term.

        A term's values are its squared IDF and its IDF-scaled weights. An empty slot has the term index U, whose key
        matches nothing and whose values are zero.
        """
        term_count = len(self.keys)
        slot_to_term = np.full(self.slot_count, term_count)
        slots = np.array(self.keys) % self.slot_count
        slot_to_term[slots] = np.arange(term_count)
        term_keys = np.array([*self.keys, -1])

        idf = np.array(self.inverse_document_frequencies)[:, None]
        term_values = np.hstack([idf**2, idf * np.array(self.weights)])
        empty_slot_values = 0 * term_values[:1]
        return slot_to_term, term_keys, np.vstack([term_values, empty_slot_values])


def sum_term_values(
    tokens: Any, vocabulary_size: int, slot_to_term: Any, term_keys: Any, term_values: Any
) -> Any:
    """Return the sum [N, 1 + T] of the values of all terms in each text. It accepts NumPy arrays or tensors.

    Args:
        tokens: The integer token IDs [N, L].
        vocabulary_size: The number of token IDs.
        slot_to_term: The term index [slot_count] of each hash table slot, from `TermModel.lookup_tables`.
        term_keys: The key [U + 1] of each term, from `TermModel.lookup_tables`.
        term_values: The values [U + 1, 1 + T] of each term, from `TermModel.lookup_tables`.
    """

    def sum_values(keys: Any) -> Any:
        term_indices = slot_to_term[keys % len(slot_to_term)]
        values = term_values[term_indices]
        is_match = term_keys[term_indices] == keys
        return (values * is_match[..., None]).sum(1)

    unigram_sums = sum_values(tokens)
    bigram_keys = tokens[:, :-1] * vocabulary_size + tokens[:, 1:]
    # After padding or an unknown word, a bigram's key could equal a unigram's, so it is set to zero.
    bigram_keys = bigram_keys * (tokens[:, :-1] > UNKNOWN_ID)
    return unigram_sums + sum_values(bigram_keys)


def compute_text_features(tokens: np.ndarray, vocabulary_size: int, terms: TermModel) -> np.ndarray:
    """Return the fraction of known words and the T scores of each text, [N, 1 + T].

    Args:
        tokens: The token IDs [N, L].
        vocabulary_size: The number of token IDs.
        terms: The column's fitted model.
    """
    block_count = len(tokens) // ROWS_PER_BLOCK + 1
    block_sums = []
    for block in np.array_split(tokens.astype(np.int64), block_count):
        block_sums.append(sum_term_values(block, vocabulary_size, *terms.lookup_tables))
    sums = np.concatenate(block_sums)
    norms = np.sqrt(sums[:, :1] + 1)
    scores = sums[:, 1:] / norms

    known_word_counts = (tokens > UNKNOWN_ID).sum(1)
    word_counts = (tokens > PADDING_ID).sum(1)
    known_fractions = known_word_counts / word_counts.clip(min=1)
    return np.column_stack([known_fractions, scores])


def compute_tf_idf(tokens: np.ndarray, vocabulary_size: int, terms: TermModel) -> csr_array:
    """Return the sparse TF-IDF matrix [N, U], whose product with `terms.weights` is the texts' scores.

    Args:
        tokens: The token IDs [N, L].
        vocabulary_size: The number of token IDs.
        terms: The column's terms. Their weights are not used.
    """
    from scipy import sparse  # slow to import, and serving does not need it

    row_indices, keys = _list_term_occurrences(tokens, vocabulary_size)
    slot_to_term, term_keys, term_values = terms.lookup_tables
    term_indices = slot_to_term[keys % terms.slot_count]
    is_match = term_keys[term_indices] == keys
    row_indices = row_indices[is_match]
    term_indices = term_indices[is_match]

    squared_idf = term_values[term_indices, 0]
    squared_norms = np.bincount(row_indices, weights=squared_idf, minlength=len(tokens))
    norms = np.sqrt(squared_norms + 1)
    values = np.sqrt(squared_idf) / norms[row_indices]
    shape = (len(tokens), len(terms.keys))
    return sparse.csr_array((values, (row_indices, term_indices)), shape)


def _list_term_occurrences(
    tokens: np.ndarray, vocabulary_size: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return the row index and the key of each unigram and bigram of known words in `tokens` [N, L]."""
    is_known_word = tokens > UNKNOWN_ID
    unigram_rows, unigram_positions = np.nonzero(is_known_word)
    unigram_keys = tokens[unigram_rows, unigram_positions]

    starts_bigram = is_known_word[:, :-1] & is_known_word[:, 1:]
    bigram_rows, bigram_positions = np.nonzero(starts_bigram)
    first_tokens = tokens[bigram_rows, bigram_positions]
    second_tokens = tokens[bigram_rows, bigram_positions + 1]
    bigram_keys = first_tokens * vocabulary_size + second_tokens

    row_indices = np.append(unigram_rows, bigram_rows)
    keys = np.append(unigram_keys, bigram_keys)
    return row_indices, keys.astype(np.int64)


def solve_ridge(matrix: csr_array | np.ndarray, targets: np.ndarray, penalty: float) -> np.ndarray:
    """Solve `(XᵀX + penalty I) W = Xᵀ(Y − mean(Y))` by conjugate gradients, for all targets at once.

    Args:
        matrix: The inputs X [N, U].
        targets: The targets Y [N, T].
        penalty: The L2 penalty.

    Returns:
        The weights W [U, T].
    """
    residual = matrix.T @ (targets - targets.mean(0))
    weights = np.zeros_like(residual)
    direction = residual.copy()
    squared_norm = np.square(residual).sum(0)
    for _ in range(CONJUGATE_GRADIENT_STEPS):
        product = matrix.T @ (matrix @ direction) + penalty * direction
        curvature = (direction * product).sum(0)
        step_size = squared_norm / (curvature + _EPSILON)
        weights = weights + step_size * direction
        residual = residual - step_size * product

        previous_squared_norm = squared_norm
        squared_norm = np.square(residual).sum(0)
        momentum = squared_norm / (previous_squared_norm + _EPSILON)
        direction = residual + momentum * direction
    return weights


def fit_term_weights(
    matrix: csr_array,
    targets: np.ndarray,
    embeddings: np.ndarray | None,
    penalty: float,
    teacher_weight: float,
) -> np.ndarray:
    """Return the ridge regression weights [U, T] of the terms.

    A linear head on pretrained embeddings predicts soft targets, which carry more information than hard labels.

    Args:
        matrix: The TF-IDF matrix [N, U].
        targets: The targets [N, T].
        embeddings: The texts' embeddings [N, E] from a pretrained encoder, if there is one.
        penalty: The L2 penalty.
        teacher_weight: The weight with which the head's predictions are mixed into `targets`.
    """
    if teacher_weight and embeddings is not None:
        head_weights = solve_ridge(embeddings, targets, penalty=1.0)
        soft_targets = targets.mean(0) + embeddings @ head_weights
        targets = (1 - teacher_weight) * targets + teacher_weight * soft_targets
    return solve_ridge(matrix, targets, penalty)


def fit_terms(
    tokens: np.ndarray,
    vocabulary_size: int,
    targets: np.ndarray,
    group_ids: np.ndarray,
    folds: np.ndarray,
    embeddings: np.ndarray | None,
) -> TermModel | None:
    """Fit the model of one text column to its N training rows.

    Args:
        tokens: The token IDs [N, L].
        vocabulary_size: The number of token IDs.
        targets: The targets [N, T].
        group_ids: The entity IDs of each row, [N] or [N, K].
        folds: The fold [N] of each row. Some folds are held out to select the hyperparameters.
        embeddings: The texts' embeddings [N, E] from a pretrained encoder, if there is one.

    Returns:
        The model, or None if no term occurs in enough rows and entities to be stored.
    """
    terms = _select_terms(tokens, vocabulary_size, group_ids)
    if terms is None:
        return None
    matrix = compute_tf_idf(tokens, vocabulary_size, terms)
    penalty, teacher_weight = _select_hyperparameters(matrix, targets, embeddings, folds)
    weights = fit_term_weights(matrix, targets, embeddings, penalty, teacher_weight)

    # Five significant digits keep the stored JSON small.
    rounded_weights = []
    for term_weights in weights.tolist():
        rounded_weights.append([float(f"{weight:.5g}") for weight in term_weights])
    return replace(terms, weights=rounded_weights, penalty=penalty, teacher_weight=teacher_weight)


def _select_terms(
    tokens: np.ndarray, vocabulary_size: int, group_ids: np.ndarray
) -> TermModel | None:
    """Return a model with zero weights of the storable terms in `tokens` [N, L], or None if there are none."""
    row_indices, occurrence_keys = _list_term_occurrences(tokens, vocabulary_size)
    keys, term_indices = np.unique(occurrence_keys, return_inverse=True)

    row_counts = _count_distinct_ids(row_indices, term_indices, len(keys))
    is_storable = row_counts >= MIN_SUPPORT_ROWS
    for ids in split_group_columns(group_ids):
        _, group_indices = np.unique(ids, return_inverse=True)
        group_counts = _count_distinct_ids(group_indices[row_indices], term_indices, len(keys))
        is_storable &= group_counts >= compute_min_group_count(ids)
    if not is_storable.any():
        return None
    keys = keys[is_storable]
    row_counts = row_counts[is_storable]

    # Unigrams rank before bigrams, and each by descending frequency. Each slot keeps its highest-ranked term.
    is_bigram = keys >= vocabulary_size
    ranking = np.lexsort((-row_counts, is_bigram))[:MAX_TERMS]
    slot_count = _choose_slot_count(len(ranking), vocabulary_size)
    _, first_in_slot = np.unique(keys[ranking] % slot_count, return_index=True)
    selected_indices = ranking[first_in_slot]

    idf = np.log(len(tokens) / row_counts[selected_indices]) + 1
    return TermModel(
        keys=keys[selected_indices].tolist(),
        slot_count=slot_count,
        inverse_document_frequencies=idf.round(2).tolist(),
        weights=[[0.0]] * len(selected_indices),
        penalty=1.0,
        teacher_weight=0.0,
    )


def _count_distinct_ids(ids: np.ndarray, term_indices: np.ndarray, term_count: int) -> np.ndarray:
    """Return the number of distinct `ids` [term_count] among the occurrences of each term."""
    distinct_pairs = np.unique(ids * term_count + term_indices)
    return np.bincount(distinct_pairs % max(term_count, 1), minlength=term_count)


def _choose_slot_count(term_count: int, vocabulary_size: int) -> int:
    """Return a hash table size that is coprime to `vocabulary_size`. With a common factor, many bigrams collide."""
    slot_count = max(SLOTS_PER_TERM * term_count, vocabulary_size) + 1
    while np.gcd(slot_count, vocabulary_size) > 1:
        slot_count += 1
    return slot_count


def _select_hyperparameters(
    matrix: csr_array, targets: np.ndarray, embeddings: np.ndarray | None, folds: np.ndarray
) -> tuple[float, float]:
    """Return the penalty and the teacher weight with the lowest squared error on the validation folds."""
    teacher_weights = [0.0]
    if embeddings is not None:
        teacher_weights.append(TEACHER_WEIGHT)
    candidates = list(itertools.product(RIDGE_PENALTIES, teacher_weights))
    is_validation = folds % VALIDATION_FOLD_INTERVAL == 0
    if is_validation.all():
        return candidates[0]

    train_indices = np.flatnonzero(~is_validation)
    train_matrix = matrix[train_indices]
    train_targets = targets[train_indices]
    train_embeddings = None if embeddings is None else embeddings[train_indices]

    def compute_validation_error(candidate: tuple[float, float]) -> float:
        penalty, teacher_weight = candidate
        weights = fit_term_weights(
            train_matrix, train_targets, train_embeddings, penalty, teacher_weight
        )
        residuals = matrix @ weights - targets + train_targets.mean(0)
        return float(np.square(residuals[is_validation]).sum())

    return min(candidates, key=compute_validation_error)
