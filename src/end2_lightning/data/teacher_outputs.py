"""Provide the teacher's outputs for the batches of a user's Trainer."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from end2_lightning.cache.keys import STAGE_VERSIONS, compute_digest
from end2_lightning.cache.store import Cache, CacheEntry
from end2_lightning.data.batch import Batch
from end2_lightning.data.member_adapters import MAX_SAMPLE_ROWS, UserEnsembleAdapter
from end2_lightning.data.member_outputs import create_output_converter
from end2_lightning.data.streams import BatchStream
from end2_lightning.data.torch_datasets import MapDatasetAdapter
from end2_lightning.tasks.base import Task
from end2_lightning.utils.devices import move_to_device
from end2_lightning.utils.errors import UserError
from end2_lightning.utils.named_inputs import Inputs, get_components

#: One split of a user's data, as `UserDatasets` wraps it.
UserSplit = MapDatasetAdapter | BatchStream

MAX_SAMPLE_VALUES = 2**22
MIN_SAMPLE_ROWS = 8
#: The members' outputs for this many rows enter the cache key, which detects changes that their fingerprint misses.
PROBE_ROWS = 8
PASS_MEMBERS_HINT = "Pass the members themselves as teacher, with cache=None."
DISABLE_CACHE_HINT = "Use cache=None, so that the teacher runs on each batch."


def compute_sample_size(split: UserSplit) -> int:
    """Return the number of rows of `split` on which to validate the members, and to fit a regression's scale."""
    memory_limit = MAX_SAMPLE_VALUES // split.shape.numel()
    return max(MIN_SAMPLE_ROWS, min(MAX_SAMPLE_ROWS, memory_limit))


def are_inputs_equal(first: Inputs, second: Inputs) -> bool:
    """Return whether the batches `first` and `second` have the same values, with NaN equal to NaN."""
    for first_tensor, second_tensor in zip(
        get_components(first), get_components(second), strict=True
    ):
        if first_tensor.shape != second_tensor.shape:
            return False
        if not torch.allclose(
            first_tensor.to(second_tensor), second_tensor, rtol=0, atol=0, equal_nan=True
        ):
            return False
    return True


class MutationTracker:
    """Detects whether a batch hook has replaced `inputs`, or modified them in place.

    If no hook has, the check does not synchronize a GPU.
    """

    def __init__(self, inputs: Inputs) -> None:
        self.inputs = inputs
        self._initial_version = self._get_version()

    def _get_version(self) -> int:
        """Return the sum of torch's counters of in-place operations. Inference tensors have none."""
        tensors = get_components(self.inputs)
        return sum(tensor._version for tensor in tensors if not tensor.is_inference())

    def is_unchanged(self, inputs: Inputs) -> bool:
        """Return whether `inputs` equal the tracked inputs as they were at construction."""
        if self._get_version() != self._initial_version:
            return False
        return inputs is self.inputs or are_inputs_equal(self.inputs, inputs)


class TeacherOutputProvider:
    """Provides a teacher's outputs from a precomputed array, from the cache, or by running the members on each batch.

    Args:
        teacher: The members, an array [N, M, K], or a dict of arrays by split name.
        splits: The user's datasets by split name.
        task: The task of the module in training.
        output_type: Whether modules and arrays hold `logits` or `probabilities`.
        cache_directory: The root of the cache, or None to run the members on each batch.

    Attributes:
        adapter: Runs the members. It is None for precomputed outputs.
        stored_outputs: The outputs of all rows, for each split that has an array or a cache entry.
        original_inputs: Tracks the latest inputs that reached the device as their Dataset returned them.
            `stored_outputs` is valid only for those.
    """

    def __init__(
        self,
        teacher: Any,
        splits: Mapping[str, UserSplit],
        task: Task,
        output_type: str,
        cache_directory: Path | None,
    ) -> None:
        self.splits = splits
        self.task = task
        self.output_type = output_type
        self.cache_directory = cache_directory
        self.adapter: UserEnsembleAdapter | None = None
        self.stored_outputs: dict[str, Tensor] = {}
        self.original_inputs: MutationTracker | None = None
        self._latest_inputs: MutationTracker | None = None
        self._latest_outputs: Tensor | None = None

        if isinstance(teacher, Mapping):
            self._store_arrays(teacher)
        elif isinstance(teacher, Tensor | np.ndarray):
            self._store_arrays(self._split_array(teacher))
        else:
            split = splits["train"] if "train" in splits else next(iter(splits.values()))
            inputs, labels = split.read_sample(compute_sample_size(split))
            y = labels if split.has_labels else None
            self.adapter = UserEnsembleAdapter(
                teacher, inputs, y, task, output_type, allow_spatial_outputs=True
            )
            self._probe_outputs = self._compute_outputs(inputs[:PROBE_ROWS])

    def _require_indexed_split(
        self, split_name: str, hint: str = PASS_MEMBERS_HINT
    ) -> MapDatasetAdapter:
        """Return the split if it is map-style and deterministic, as stored outputs need, or raise `UserError`."""
        split = self.splits[split_name]
        if isinstance(split, BatchStream):
            raise UserError(
                f"{split_name} is an iterable of batches, whose rows cannot be matched with stored outputs. {hint}",
                code="teacher_outputs_unavailable",
            )
        split.require_deterministic(hint)
        return split

    def _split_array(self, outputs: Tensor | np.ndarray) -> dict[str, Tensor | np.ndarray]:
        """Split `outputs` [N, M, K] into the training rows and, if it covers them too, the auxiliary rows."""
        training_count = len(self._require_indexed_split("train"))
        if "auxiliary" in self.splits:
            auxiliary_count = len(self._require_indexed_split("auxiliary"))
            if len(outputs) == training_count + auxiliary_count:
                return {"train": outputs[:training_count], "auxiliary": outputs[training_count:]}
        return {"train": outputs}

    def _store_arrays(self, arrays: Mapping[str, Tensor | np.ndarray]) -> None:
        """Validate the precomputed `arrays` by split name, and add them to `stored_outputs`."""
        for split_name, array in arrays.items():
            if split_name not in self.splits:
                raise UserError(
                    f"teacher has outputs for {split_name!r}; expected keys among {', '.join(self.splits)}.",
                    code="invalid_teacher_outputs",
                )
            row_count = len(self._require_indexed_split(split_name))
            if isinstance(array, Tensor):
                array = array.detach().cpu().double().numpy()
            source_name = f"The teacher's array for {split_name}"
            converter = create_output_converter(self.task)
            outputs = converter.validate_outputs(
                np.asarray(array), source_name, row_count, self.output_type, "kind"
            )
            self.stored_outputs[split_name] = outputs

    def prepare_outputs(self, split_name: str, is_required: bool) -> None:
        """Load or compute the cached outputs for `split_name`. If `is_required`, missing outputs are an error."""
        if split_name in self.stored_outputs or split_name not in self.splits:
            return
        if self.adapter is None:
            if is_required:
                raise UserError(
                    f"The teacher's array has no rows for {split_name}. Append them to the training rows, or pass a "
                    "dict of arrays by split name, or the members themselves.",
                    code="teacher_outputs_unavailable",
                )
            return
        if self.cache_directory is None:
            return

        split = self._require_indexed_split(split_name, DISABLE_CACHE_HINT)
        input_digest, _ = split.digest_and_labels
        key = compute_digest(
            self.adapter.fingerprint(), self._probe_outputs, input_digest, STAGE_VERSIONS["outputs"]
        )

        def compute_entry() -> CacheEntry:
            chunks = [self._compute_outputs(inputs) for inputs, _ in split.iterate_chunks()]
            return CacheEntry({"outputs": torch.cat(chunks)}, {})

        directory = Cache(self.cache_directory).get_directory("outputs", key)
        entry = directory.get_or_compute("members", compute_entry)
        self.stored_outputs[split_name] = entry.tensors["outputs"]

    def _compute_outputs(self, inputs: Inputs) -> Tensor:
        """Return the members' validated outputs [n, M, K], or [n, *spatial_shape, M, K] for pixels or tokens."""
        assert self.adapter is not None
        array = self.adapter.compute_outputs(inputs)
        converter = create_output_converter(self.task)
        outputs = converter.validate_outputs(
            array, "The teacher's output", len(array), "probabilities", "kind"
        )
        spatial_shape = self.adapter.spatial_shape
        if not spatial_shape:
            return outputs
        return outputs.float().unflatten(0, (len(inputs), *spatial_shape))

    def sample_outputs(self) -> Tensor:
        """Return the outputs [n, M, K] for a sample of the training rows."""
        train = self.splits["train"]
        if "train" in self.stored_outputs:
            outputs = self.stored_outputs["train"]
        else:
            inputs, _ = train.read_sample(compute_sample_size(train))
            outputs = self._compute_outputs(inputs)
        return outputs.flatten(0, -3)

    def get_batch_outputs(self, batch: Batch) -> Tensor | None:
        """Return the outputs [B, M, K] on the device of `batch`, or None for a split that no array covers.

        An existing `batch.teacher` is returned if a hook set it, or if the inputs are unchanged since it was computed.
        """
        if batch.teacher is not None and not self._has_stale_outputs(batch):
            return batch.teacher

        if self._can_use_stored_outputs(batch):
            outputs = self._gather_stored_outputs(batch)
        elif self.adapter is not None:
            device = get_components(batch.inputs)[0].device
            outputs = self._compute_outputs(batch.inputs).to(device)
        elif batch.split_name in self.stored_outputs:
            raise UserError(
                f"A hook changes the inputs of {batch.split_name}, so the teacher's array does not match them. Pass "
                "the members themselves as teacher, or apply a deterministic transform in the Dataset.",
                code="teacher_outputs_unavailable",
            )
        else:
            return None
        self._latest_inputs = MutationTracker(batch.inputs)
        self._latest_outputs = outputs
        return outputs

    def _has_stale_outputs(self, batch: Batch) -> bool:
        """Return whether `batch.teacher` was computed here, for inputs that have changed since."""
        if self._latest_inputs is None or batch.teacher is not self._latest_outputs:
            return False
        return not self._latest_inputs.is_unchanged(batch.inputs)

    def _can_use_stored_outputs(self, batch: Batch) -> bool:
        if (
            batch.split_name not in self.stored_outputs
            or batch.indices is None
            or self.original_inputs is None
        ):
            return False
        return self.original_inputs.is_unchanged(batch.inputs)

    def _gather_stored_outputs(self, batch: Batch) -> Tensor:
        """Return the stored outputs at `batch.indices`. Indices beyond the split's rows are auxiliary rows."""
        assert batch.indices is not None
        indices = batch.indices.cpu()
        split_outputs = self.stored_outputs[batch.split_name]
        row_count = len(split_outputs)
        outputs = split_outputs[indices.clamp(max=row_count - 1)]
        is_auxiliary = indices >= row_count
        if is_auxiliary.any():
            auxiliary_indices = indices[is_auxiliary] - row_count
            auxiliary_outputs = self.stored_outputs["auxiliary"][auxiliary_indices]
            outputs[is_auxiliary] = auxiliary_outputs.to(outputs.dtype)
        return move_to_device(outputs, batch.inputs.device)
