"""Detect from row hashes whether a file overlaps with a model's training rows.

A run's directory, which is as private as the data, holds a hash of each training row. A bundle holds only digests of
buckets of at least ten distinct rows, so no single row can be looked up in it.
"""

import hashlib
import math

import numpy as np

from end2_lightning.artifacts.drift_reference import RowDigests
from end2_lightning.ingestion.row_hashes import hash_array_rows
from end2_lightning.utils.privacy import MIN_SUPPORT_ROWS

ROWS_PER_BUCKET = 24
MAX_STORED_BUCKETS = 64
DIGEST_BYTE_COUNT = 8
#: Rows are in-sample if this fraction of them, beyond what chance explains, are training rows.
MIN_OVERLAP_FRACTION = 0.05
#: The overlap must also exceed its expected value by this many standard deviations.
MIN_Z_SCORE = 4


def hash_examples(input_hashes: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Return a uint64 hash [N] of each pair of `input_hashes` [N] and `labels` [N] or [N, L]."""
    return input_hashes ^ hash_array_rows(labels)


def has_training_rows(
    row_hashes: np.ndarray, training_hashes: np.ndarray, min_fraction: float = MIN_OVERLAP_FRACTION
) -> bool:
    """Return whether clearly more of `row_hashes` [n] are among `training_hashes` [N] than new rows would be.

    New rows of a table with few distinct values equal training rows by chance. So only the rows that occur once in
    training count, and they are compared with the Good-Turing estimate of their probability, 2 · doubletons / N.
    The excess must be significant, and more than `min_fraction` of the n rows.
    """
    unique_hashes, counts = np.unique(training_hashes, return_counts=True)
    singleton_hashes = unique_hashes[counts == 1]
    match_count = int(np.isin(singleton_hashes, row_hashes).sum())
    doubleton_count = int((counts == 2).sum())

    scale = 2 * len(row_hashes) / len(training_hashes)
    expected_count = scale * doubleton_count
    variance = expected_count + scale**2 * (doubleton_count + 1)
    margin = max(min_fraction * len(row_hashes), MIN_Z_SCORE * math.sqrt(variance))
    return match_count > expected_count + margin


def summarize_rows(row_hashes: np.ndarray) -> RowDigests:
    """Return the record by which `matches_row_digests` recognizes a file with the `row_hashes` [N]."""
    bucket_count = max(1, len(row_hashes) // ROWS_PER_BUCKET)
    digests = _compute_bucket_digests(row_hashes, bucket_count)
    if not digests:  # There are few distinct rows, with many duplicates.
        bucket_count = 1
        digests = _compute_bucket_digests(row_hashes, bucket_count)
    return RowDigests(bucket_count=bucket_count, digests=digests)


def matches_row_digests(row_hashes: np.ndarray, summary: RowDigests) -> bool:
    """Return whether `row_hashes` [n] are the rows of `summary`, reordered or with a few added, removed or repeated.

    A digest includes the counts of rows that are equal by chance: new rows of a few categories have the same distinct
    values as the training rows. It excludes duplicates, so the distinct `row_hashes` are compared too.
    """
    bucket_count = summary.bucket_count
    digests = _compute_bucket_digests(row_hashes, bucket_count)
    digests += _compute_bucket_digests(np.unique(row_hashes), bucket_count)
    return not set(summary.digests).isdisjoint(digests)


def _compute_bucket_digests(row_hashes: np.ndarray, bucket_count: int) -> list[str]:
    """Return a digest of each of the first buckets of `row_hashes` [N] that has enough distinct rows."""
    bucket_indices = row_hashes % np.uint64(bucket_count)
    digests = []
    for bucket_index in range(min(bucket_count, MAX_STORED_BUCKETS)):
        bucket_hashes = np.sort(row_hashes[bucket_indices == bucket_index])
        if len(np.unique(bucket_hashes)) >= MIN_SUPPORT_ROWS:
            content = bucket_hashes.astype("<u8").tobytes()
            digests.append(hashlib.blake2b(content, digest_size=DIGEST_BYTE_COUNT).hexdigest())
    return digests
