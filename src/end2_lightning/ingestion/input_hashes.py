"""Serialize, hash and compare the raw rows of any input kind."""

import hashlib
from collections.abc import Callable, Iterator
from functools import partial

import numpy as np
import torch
from torch import Tensor

from end2_lightning.data.dataset import Labelled
from end2_lightning.data.input_kind import InputKind
from end2_lightning.data.sources import Source, as_source
from end2_lightning.ingestion.row_hashes import hash_array_rows, hash_contents
from end2_lightning.pretrained.text_input import TextInputKind
from end2_lightning.tabular.input_kind import TableKind
from end2_lightning.utils.named_inputs import Inputs, get_components, map_tensors


def serialize_rows(input_kind: InputKind, raw: Inputs) -> Iterator[bytes]:
    """Yield the bytes of each row of `raw`, a batch of `input_kind`. Equal rows have equal bytes in any dtype."""
    if isinstance(input_kind, TextInputKind):
        for text in raw["text"]:
            yield text.encode()
        return

    tensors = get_components(map_tensors(raw, Tensor.double))
    for row_components in zip(*tensors, strict=True):
        component_bytes = [component.numpy().tobytes() for component in row_components]
        yield b"".join(component_bytes)


def compute_row_digests(input_kind: InputKind, inputs: Tensor | Source) -> Iterator[str]:
    """Yield the hexadecimal SHA-256 digest of each row of `inputs`, which are raw rows of `input_kind`."""
    for digests in _map_chunks(_compute_chunk_digests, input_kind, inputs):
        yield from digests


def _compute_chunk_digests(input_kind: InputKind, raw: Inputs) -> list[str]:
    return [hashlib.sha256(content).hexdigest() for content in serialize_rows(input_kind, raw)]


def _hash_raw_rows(input_kind: InputKind, raw: Inputs) -> np.ndarray:
    return hash_contents(serialize_rows(input_kind, raw))


def mark_shared_rows(
    input_kind: InputKind, inputs: Tensor | Source, other_inputs: Tensor | Source
) -> np.ndarray:
    """Return a mask [N] of the rows of `inputs` that are also in `other_inputs`. Both are raw rows of `input_kind`."""
    other_digests = set(compute_row_digests(input_kind, other_inputs))
    digests = compute_row_digests(input_kind, inputs)
    return np.array([digest in other_digests for digest in digests], bool)


def hash_training_rows(input_kind: InputKind, dataset: Labelled) -> np.ndarray:
    """Return a uint64 hash [N] of each input of `dataset`, which is from the file that `input_kind` was fitted to.

    A table is hashed by its category codes and numbers. Its training features are target-encoded out of fold, so they
    differ from the features of an equal new row.
    """
    if not isinstance(input_kind, TableKind):
        return np.concatenate(list(_map_chunks(_hash_raw_rows, input_kind, dataset.inputs)))

    if input_kind.code_hashes is None:
        # A benchmark table is numeric, so its features equal its codes.
        return hash_array_rows(dataset.inputs[:].numpy())

    assert dataset.row_indices is not None
    return input_kind.code_hashes[dataset.row_indices.numpy()]


def hash_new_rows(input_kind: InputKind, arrays: Inputs) -> np.ndarray:
    """Return hashes [N] of `arrays`, the output of `input_kind.reader`, comparable with `hash_training_rows`."""
    if isinstance(input_kind, TableKind):
        return hash_array_rows(arrays)
    raw_inputs, _ = input_kind.unpack_arrays(arrays)
    return _hash_raw_rows(input_kind, raw_inputs)


def _map_chunks[Result](
    function: Callable[[InputKind, Inputs], Result], input_kind: InputKind, inputs: Tensor | Source
) -> Iterator[Result]:
    """Return an iterator over `function(input_kind, chunk)` for the chunks of `inputs`, run by its workers, if any."""
    batch_indices = torch.arange(len(inputs)).split(input_kind.get_chunk_size())
    return as_source(inputs).map_batches(partial(function, input_kind), batch_indices)
