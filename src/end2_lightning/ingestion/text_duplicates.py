"""Find near-duplicate texts, which differ only in letter case, punctuation or a few words, with MinHash LSH."""

import re
from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from end2_lightning.ingestion.clustering import (
    find_connected_components,
    find_first_indices,
    merge_groupings,
)
from end2_lightning.ingestion.duplicates import (
    DuplicateIndex,
    assign_singleton_ids,
    mark_large_sets,
)

if TYPE_CHECKING:
    from scipy.sparse import csr_matrix

#: Matches a word. In scripts without spaces, each character is a word.
WORD_PATTERN = re.compile(
    r"[\u0e00-\u0eff\u3040-\u30ff\u3400-\u9fff]|[^\W\u0e00-\u0eff\u3040-\u30ff\u3400-\u9fff]+"
)
#: Near duplicates have at least this Jaccard similarity in their unigrams and bigrams.
MIN_JACCARD_SIMILARITY = 0.7
#: Only texts that agree in all hashes of at least one band are compared.
BAND_COUNT = 16
HASHES_PER_BAND = 4
#: A shorter text, such as "thank you", recurs without being a duplicate.
MIN_DISTINCTIVE_WORD_COUNT = 4
#: The dimension of the hashed term vectors, and of their low-rank projection for `LeakageProbe`.
TERM_COUNT = 2**18
TOPIC_COUNT = 48


def build_text_duplicate_index(texts: Sequence[str]) -> DuplicateIndex:
    """Return the index of the exact and near duplicates among N `texts`.

    >>> text = "my card was charged twice for one flight to Oslo last week"
    >>> index = build_text_duplicate_index([text, "thanks", f"Hi, {text.upper()}!", "my card was lost"])
    >>> index.duplicate_ids.tolist()
    [0, 1, 0, 2]
    """
    normalized_texts = [_normalize_text(text) for text in texts]
    terms = _vectorize_texts(normalized_texts)
    equality_index = DuplicateIndex.from_contents(normalized_texts)
    content_ids = equality_index.duplicate_ids

    word_counts = np.array([len(text.split()) for text in normalized_texts])
    is_distinctive = word_counts >= MIN_DISTINCTIVE_WORD_COUNT
    is_common = mark_large_sets(content_ids) & ~is_distinctive
    exact_ids = assign_singleton_ids(content_ids, is_common)

    # A template links many distinct texts. They are not duplicates, because new texts will follow it too.
    near_ids = _find_near_duplicates(terms)
    distinct_near_ids = near_ids[find_first_indices(exact_ids)]
    template_ids = distinct_near_ids[mark_large_sets(distinct_near_ids)]
    is_template = np.isin(near_ids, template_ids)
    near_ids = assign_singleton_ids(near_ids, is_template | is_common)

    return DuplicateIndex(
        row_hashes=equality_index.row_hashes,
        duplicate_ids=merge_groupings(exact_ids, near_ids),
        is_distinctive=is_distinctive,
        compute_probe_features=partial(_compute_topic_features, terms),
    )


def _normalize_text(text: str) -> str:
    """Return the case-folded words of `text`, joined by spaces. The result always has at least one term."""
    words = WORD_PATTERN.findall(text.casefold())
    if words:
        return " ".join(words)
    stripped_text = text.strip()
    if stripped_text:
        return stripped_text
    return "-"


def _vectorize_texts(texts: list[str]) -> csr_matrix:
    """Return binary indicators [N, TERM_COUNT] of the hashed unigrams and bigrams of `texts`."""
    # scikit-learn is slow to import, and serving does not need it.
    from sklearn.feature_extraction.text import HashingVectorizer

    vectorizer = HashingVectorizer(
        token_pattern=r"\S+",
        ngram_range=(1, 2),
        n_features=TERM_COUNT,
        binary=True,
        norm=None,
    )
    return vectorizer.transform(texts)


def _find_near_duplicates(terms: csr_matrix) -> np.ndarray:
    """Return group IDs [N] that link the rows of `terms` [N, TERM_COUNT] with `MIN_JACCARD_SIMILARITY`."""
    generator = np.random.default_rng(0)
    term_counts = np.diff(terms.indptr)
    row_starts = terms.indptr[:-1]
    row_indices = np.arange(len(term_counts))

    linked_indices = []
    for _ in range(BAND_COUNT):
        hash_tables = generator.integers(2**31, size=(HASHES_PER_BAND, TERM_COUNT), dtype=np.int32)
        min_hashes = [
            np.minimum.reduceat(table[terms.indices], row_starts) for table in hash_tables
        ]
        buckets = pd.Series(row_indices).groupby(min_hashes)

        # Each text is compared only with the first text of its bucket.
        first_indices = buckets.transform("first").to_numpy()
        intersections = terms.multiply(terms[first_indices])
        intersection_sizes = np.ravel(intersections.sum(1))
        union_sizes = term_counts + term_counts[first_indices] - intersection_sizes
        is_similar = intersection_sizes >= MIN_JACCARD_SIMILARITY * union_sizes
        linked_indices.append(np.where(is_similar, first_indices, row_indices))

    source_indices = np.tile(row_indices, BAND_COUNT)
    target_indices = np.concatenate(linked_indices)
    return find_connected_components(len(row_indices), source_indices, target_indices)


def _compute_topic_features(terms: csr_matrix) -> pd.DataFrame:
    """Return the latent semantic analysis [N, TOPIC_COUNT] of `terms`: the truncated SVD of their TF-IDF weights."""
    from sklearn.feature_extraction.text import TfidfTransformer
    from sklearn.utils.extmath import randomized_svd

    used_terms = terms[:, np.unique(terms.indices)]
    weights = TfidfTransformer().fit_transform(used_terms)
    left_singular_vectors, _, _ = randomized_svd(weights, TOPIC_COUNT, n_iter=2, random_state=0)
    return pd.DataFrame(left_singular_vectors)
