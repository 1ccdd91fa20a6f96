"""The teacher's outputs under `teacher.top_k`: members that run on demand, and the summary that the cache stores.

In the shapes, N and n count rows, M members, and K classes.
"""

import time
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from statistics import fmean
from typing import NamedTuple, Self

import torch
from torch import Tensor

from end2_lightning.cache.store import CacheEntry
from end2_lightning.data.sources import Source
from end2_lightning.losses.top_k import TopKSummary, summarize_members
from end2_lightning.teachers.base import Teacher
from end2_lightning.utils import console
from end2_lightning.utils.chunks import compute_chunk_size


class MemberReference(NamedTuple):
    """A member's `teacher`, and its `member_index` within that teacher."""

    teacher: Teacher
    member_index: int


@dataclass(frozen=True)
class UncachedOutputs:
    """Reads as `MemberOutputs` does, but runs the members on each read, so that [N, M, K] is never stored.

    Attributes:
        members: The members that did not diverge.
        source: The raw inputs.
        augmentation_params: The parameters [N, E] of the view to apply to them, or None.
        chunk_size: The number of rows that a member receives in one call.
    """

    members: Sequence[MemberReference]
    source: Source
    augmentation_params: Tensor | None
    chunk_size: int
    _durations: list[float] = field(default_factory=list, init=False)

    @property
    def row_count(self) -> int:
        return len(self.source)

    @property
    def seconds(self) -> float:
        """The mean duration of the calls of `read_member` so far, or 0 if there were none."""
        return fmean(self._durations) if self._durations else 0.0

    def read_member(self, position: int) -> Tensor:
        """Return the outputs [N, K] of `members[position]`."""
        start_time = time.perf_counter()
        teacher, member_index = self.members[position]
        outputs = torch.cat([chunk[0] for chunk in self._run_members(teacher, [member_index])])
        self._durations.append(time.perf_counter() - start_time)
        return outputs

    def iterate_chunks(self) -> Iterator[Tensor]:
        """Yield the outputs [n, M, K] of all members for consecutive rows."""
        indices_by_teacher = defaultdict(list)
        for teacher, member_index in self.members:
            indices_by_teacher[teacher].append(member_index)
        streams = [self._run_members(*item) for item in indices_by_teacher.items()]

        for teacher_chunks in zip(*streams, strict=True):
            iterators = dict(zip(indices_by_teacher, map(iter, teacher_chunks), strict=True))
            outputs = torch.stack([next(iterators[teacher]) for teacher, _ in self.members], 1)
            yield from outputs.split(compute_chunk_size(outputs[0].numel()))

    def _run_members(self, teacher: Teacher, member_indices: list[int]) -> Iterator[list[Tensor]]:
        """Yield, for consecutive rows, the validated outputs [n, K] on the CPU of each of `member_indices`."""
        params = self.augmentation_params if teacher.labels_augmented_inputs else None
        chunks = teacher.iterate_source_outputs(
            member_indices, self.source, params, self.chunk_size
        )
        starts = range(0, self.row_count, self.chunk_size)
        for start, member_outputs in zip(starts, chunks, strict=True):
            for outputs in member_outputs:
                teacher.check_outputs(outputs, min(self.chunk_size, self.row_count - start))
            yield [outputs.detach().cpu() for outputs in member_outputs]


@dataclass(frozen=True)
class TopKOutputs:
    """The `summary` of the ensemble's outputs for N rows, and the mean `seconds` that a member took to compute them."""

    summary: TopKSummary
    seconds: float

    @classmethod
    def from_entry(cls, entry: CacheEntry) -> Self:
        """Read `entry`, a result of `compute_top_k_entry`."""
        tensors = entry.tensors | {"class_indices": entry.tensors["class_indices"].long()}
        return cls(TopKSummary(**tensors), entry.metadata["seconds"])

    @property
    def row_count(self) -> int:
        return len(self.summary.total)

    def iterate_chunks(self) -> Iterable[TopKSummary]:
        """Return the summary as a single chunk."""
        return [self.summary]


def compute_top_k_entry(outputs: UncachedOutputs, top_k: int, progress_label: str) -> CacheEntry:
    """Reduce `outputs` to the fields of a `TopKSummary` of `top_k` classes, in 8 · `top_k` + 12 bytes for each row."""
    start_time = time.perf_counter()
    summaries = []
    with console.create_progress_bar(progress_label, outputs.row_count) as progress_bar:
        for chunk in outputs.iterate_chunks():
            summaries.append(summarize_members(chunk.float().unbind(1), top_k))
            progress_bar.update(len(chunk))

    tensors = {}
    for name in vars(summaries[0]):
        tensors[name] = torch.cat([getattr(summary, name) for summary in summaries])
    tensors["class_indices"] = tensors["class_indices"].int()
    seconds = (time.perf_counter() - start_time) / len(outputs.members)
    return CacheEntry(tensors, {"seconds": seconds})
