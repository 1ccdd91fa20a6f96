"""Row hashes that are stored in results, and so must be the same on every machine and in every release."""

import hashlib
from collections.abc import Iterable

import numpy as np

HASH_BYTE_COUNT = 8
VALUES_PER_CHUNK = 2**20


def hash_contents(contents: Iterable[bytes]) -> np.ndarray:
    """Return a uint64 hash [N] of each of the N byte strings in `contents`: a little-endian SHA-256 prefix."""
    prefixes = []
    for content in contents:
        digest = hashlib.sha256(content).digest()
        prefixes.append(digest[:HASH_BYTE_COUNT])
    return np.frombuffer(b"".join(prefixes), "<u8")


def hash_array_rows(values: np.ndarray) -> np.ndarray:
    """Return a uint64 hash [N] of each row of the numeric `values` [N, ...], independent of their dtype.

    >>> hash_array_rows(np.array([[0.0, 1], [-0.0, 1], [1, 0]])) == hash_array_rows(np.array([[0, 1]]))
    array([ True,  True, False])
    """
    hash_chunks = [np.empty(0, "<u8")]
    rows_per_chunk = max(1, VALUES_PER_CHUNK // max(1, values[:1].size))
    for start in range(0, len(values), rows_per_chunk):
        rows = _to_canonical_values(values[start : start + rows_per_chunk])
        hash_chunks.append(hash_contents(row.tobytes() for row in rows))
    return np.concatenate(hash_chunks)


def _to_canonical_values(values: np.ndarray) -> np.ndarray:
    """Return `values` [N, ...] as little-endian float64 [N, V], with one bit pattern for 0 and one for NaN."""
    unsigned_zeros = values + 0.0  # -0.0 + 0.0 is 0.0
    canonical = np.where(np.isnan(values), np.nan, unsigned_zeros)
    return canonical.astype("<f8").reshape(len(values), -1)
