"""`Ensemble`, which combines the members of one or more teachers, and computes their outputs through the cache.

In the shapes, N and n count rows, M members, and K the outputs of a member.
"""

import time
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from statistics import fmean

import torch
from torch import Tensor

from end2_lightning.cache.keys import STAGE_VERSIONS, CacheKey, compute_digest
from end2_lightning.cache.store import Cache, CacheDirectory, CacheEntry, read_rows
from end2_lightning.data.sources import Source
from end2_lightning.models.batched import Weights
from end2_lightning.models.factory import Architecture
from end2_lightning.teachers.base import SourceView, Teacher, TeacherSetup
from end2_lightning.teachers.top_k_outputs import (
    MemberReference,
    TopKOutputs,
    UncachedOutputs,
    compute_top_k_entry,
)
from end2_lightning.training.spec import TrainedModel
from end2_lightning.utils import console
from end2_lightning.utils.chunks import compute_chunk_size
from end2_lightning.utils.devices import move_to_device
from end2_lightning.utils.diagnostics import Finding, create_care_finding
from end2_lightning.utils.errors import UserError
from end2_lightning.utils.named_inputs import Inputs, map_tensors

#: The maximum number of values n · M · K that `MemberOutputs` reads at once, unless a single row has more.
VALUES_PER_CHUNK = 2**22
#: The same limit for `UncachedOutputs`. It is larger, as a member's weights are loaded once for each chunk.
VALUES_PER_UNCACHED_CHUNK = 2**24
#: The time spent on teacher outputs is printed if it exceeds this.
MIN_REPORTED_SECONDS = 10


@dataclass(frozen=True)
class MemberOutputs:
    """The members' outputs [N, M, K] for one set of inputs, which are read in chunks of rows.

    Attributes:
        members: For each member, a tensor [N, K], or the path of a cache entry that is memory-mapped.
        row_count: N.
        output_size: K.
        seconds: The mean time that a member took to compute its outputs.
    """

    members: Sequence[Path | Tensor]
    row_count: int
    output_size: int
    seconds: float = 0.0

    def read_member(self, position: int, row_slice: slice = slice(None)) -> Tensor:
        """Return one member's outputs [n, K] for `row_slice`. `position` skips the members that diverged."""
        outputs = self.members[position]
        if isinstance(outputs, Tensor):
            return outputs[row_slice]
        return read_rows(outputs, "outputs", row_slice)

    def iterate_chunks(self) -> Iterator[Tensor]:
        """Yield the outputs [n, M, K] of all members for consecutive rows."""
        member_count = len(self.members)
        row_size = member_count * self.output_size
        chunk_size = max(1, VALUES_PER_CHUNK // row_size)
        for start in range(0, self.row_count, chunk_size):
            row_slice = slice(start, min(start + chunk_size, self.row_count))
            outputs = [self.read_member(position, row_slice) for position in range(member_count)]
            yield from torch.stack(outputs, 1).split(compute_chunk_size(row_size))


#: The members' outputs for one set of inputs, whether or not the cache stores them.
type EnsembleOutputs = MemberOutputs | UncachedOutputs
#: What a student learns from, for one view of one set of inputs.
type TransferOutputs = EnsembleOutputs | TopKOutputs


def get_outputs_directory(
    cache: Cache, teacher: Teacher, source: Source, augmentation_params: Tensor | None
) -> CacheDirectory:
    """Return the directory in `cache` of the outputs of `teacher` for the view `augmentation_params` of `source`.

    Its entries are named by the members' fingerprints.
    """
    if not teacher.labels_augmented_inputs:
        augmentation_params = None
    key = CacheKey(
        "outputs",
        teacher=teacher.key,
        source=source,
        edits=augmentation_params,
        version=STAGE_VERSIONS["outputs"],
    )
    return cache.get_directory("outputs", key)


class Ensemble:
    """Interleaves the members of T teachers, so that member m is member m // T of teacher m % T.

    Each teacher has its own cache entries, so ensembles of different compositions share them.

    Args:
        setup: The configuration and the data of the entire ensemble.
        teachers: Teachers whose sizes add up to `ensemble.size`.
    """

    #: False for an ensemble that consists only of precomputed outputs.
    accepts_new_inputs = True
    #: Whether it was probably fitted on the entire training file, so that only a separate test file is held out.
    has_seen_validation_rows = False
    #: The hint in the finding about in-sample metrics.
    in_sample_hint = "add data.test, with rows that its members were not trained on"

    def __init__(self, setup: TeacherSetup, teachers: Sequence[Teacher]) -> None:
        self._setup = setup
        self._data = setup.data
        self._resources = setup.resources
        self.config = setup.ensemble_config
        self.top_k = setup.top_k
        self.teachers = teachers
        self.teacher_keys = [teacher.key for teacher in teachers]
        self.device = setup.resources.hardware.device
        self.has_seen_validation_rows = any(teacher.is_pretrained for teacher in teachers)

    # Members.

    @cached_property
    def all_members(self) -> list[TrainedModel]:
        """The members with their indices in the ensemble, including any that diverged."""
        members = []
        for index in range(self.config.size):
            local_index, teacher_index = divmod(index, len(self.teachers))
            member = self.teachers[teacher_index].members[local_index]
            members.append(replace(member, index=index))
        return members

    @cached_property
    def members(self) -> list[TrainedModel]:
        """The members that did not diverge."""
        finite_members = [member for member in self.all_members if member.is_finite]
        if not finite_members:
            raise UserError(
                f"Every member diverged at ensemble.lr={self.config.lr:g}. Try a lower learning rate.",
                code="diverged",
            )
        return finite_members

    @cached_property
    def key(self) -> CacheKey:
        """The cache key that identifies the fitted members."""
        fingerprints = [member.fingerprint for member in self.members]
        return CacheKey("ensemble", teachers=self.teacher_keys, members=fingerprints)

    def group_members_by_teacher(self) -> list[tuple[Teacher, list[TrainedModel]]]:
        """Return each teacher with its members that did not diverge, if it has any. Indices are within the teacher."""
        groups = []
        for teacher in self.teachers:
            finite_members = [member for member in teacher.members if member.is_finite]
            if finite_members:
                groups.append((teacher, finite_members))
        return groups

    def _get_teacher(self, member: TrainedModel) -> Teacher:
        return self.teachers[member.index % len(self.teachers)]

    # Outputs.

    def get_transfer_outputs(self, view_count: int) -> list[list[TransferOutputs]]:
        """Return, for each of `view_count` views, the outputs for the training rows and then for the auxiliary rows."""
        start_time = time.perf_counter()
        outputs_by_view: list[list[TransferOutputs]] = [[] for _ in range(view_count)]
        for split_name in self._data.transfer_inputs:
            with self._resources.device_copies.keep_copies():
                for view_index, view_outputs in enumerate(outputs_by_view):
                    view_outputs.append(self._get_view_outputs(split_name, view_index))

        seconds = time.perf_counter() - start_time
        if seconds > MIN_REPORTED_SECONDS:
            row_count = view_count * sum(outputs.row_count for outputs in outputs_by_view[0])
            duration = console.format_duration(seconds)
            console.print_message(
                f"Computed the teacher outputs for {row_count:,} inputs in {duration}"
            )
        return outputs_by_view

    def _get_view_outputs(self, split_name: str, view_index: int) -> TransferOutputs:
        """Return the members' outputs for one view of a transfer split or, with `top_k`, their cached summary."""
        outputs = self.get_split_outputs(split_name, view_index)
        if self.top_k is None:
            return outputs
        assert isinstance(outputs, UncachedOutputs)
        directory = self._get_top_k_directory(outputs.source, outputs.augmentation_params)
        progress_label = f"Teacher outputs for {split_name} inputs, view {view_index + 1}"
        compute_entry = partial(compute_top_k_entry, outputs, self.top_k, progress_label)
        return TopKOutputs.from_entry(directory.get_or_compute(self.key.name, compute_entry))

    def _get_top_k_directory(
        self, source: Source, augmentation_params: Tensor | None
    ) -> CacheDirectory:
        """Return the directory of the summaries of one view of `source`. Its entries are named by `key`."""
        name = compute_digest(
            "top-k outputs",
            self.teacher_keys,
            self.config.size,
            self.top_k,
            source,
            augmentation_params,
            STAGE_VERSIONS["outputs"],
        )
        return self._resources.cache.get_directory("outputs", name)

    def get_split_outputs(self, split_name: str, view_index: int = 0) -> EnsembleOutputs:
        """Return the outputs for the evaluation split `split_name`, or for view `view_index` of a transfer split."""
        data = self._data
        if split_name not in data.transfer_inputs:
            source = data.evaluation_inputs[split_name]
            return self.get_source_outputs(source, f"{split_name} inputs")
        augmentation_params = data.draw_view_params(split_name, view_index)
        description = f"{split_name} inputs, view {view_index + 1}"
        return self.get_source_outputs(
            data.transfer_inputs[split_name], description, augmentation_params
        )

    def get_source_outputs(
        self, source: Source, description: str, augmentation_params: Tensor | None = None
    ) -> EnsembleOutputs:
        """Return the outputs of all members, computing those that are not cached. Processes share that work.

        With `top_k`, the cache does not store them, and they are computed when they are read.

        Args:
            source: The raw inputs.
            description: Their name in the progress bar.
            augmentation_params: The parameters [N, E] of the view to apply to them, or None.
        """
        if self.top_k is not None:
            return self._build_uncached_outputs(source, augmentation_params)

        paths = {}
        durations = []
        progress_label = f"Teacher outputs for {description}"
        with (
            console.create_progress_bar(progress_label, len(self.members)) as progress_bar,
            self._resources.device_copies.keep_copies(),
        ):
            for teacher, members in self.group_members_by_teacher():
                directory = get_outputs_directory(
                    self._resources.cache, teacher, source, augmentation_params
                )
                member_indices = {member.fingerprint: member.index for member in members}
                compute_entry = partial(
                    self._compute_entry, teacher, source, augmentation_params, member_indices
                )
                fingerprints = list(member_indices)
                for fingerprint, entry in directory.iterate_entries(fingerprints, compute_entry):
                    paths[teacher, fingerprint] = directory.get_entry_path(fingerprint)
                    durations.append(entry.metadata["seconds"])
                    progress_bar.update()

        member_paths = [
            paths[self._get_teacher(member), member.fingerprint] for member in self.members
        ]
        return MemberOutputs(
            member_paths, len(source), self._data.task.output_size, fmean(durations)
        )

    def _build_uncached_outputs(
        self, source: Source, augmentation_params: Tensor | None
    ) -> UncachedOutputs:
        members = []
        for member in self.members:
            local_index = member.index // len(self.teachers)
            members.append(MemberReference(self._get_teacher(member), local_index))
        row_size = len(members) * self._data.task.output_size
        max_row_count = max(1, VALUES_PER_UNCACHED_CHUNK // row_size)
        chunk_size = min(self._data.input_kind.get_chunk_size(self.device), max_row_count)
        return UncachedOutputs(members, source, augmentation_params, chunk_size)

    def _compute_entry(
        self,
        teacher: Teacher,
        source: Source,
        augmentation_params: Tensor | None,
        member_indices: dict[str, int],
        fingerprint: str,
    ) -> CacheEntry:
        """Compute the cache entry of the outputs of the member `member_indices[fingerprint]` of `teacher`."""
        start_time = time.perf_counter()
        outputs = teacher.compute_source_outputs(
            member_indices[fingerprint], source, augmentation_params
        )
        outputs = outputs.detach().cpu()
        teacher.check_outputs(outputs, len(source))
        seconds = time.perf_counter() - start_time
        return CacheEntry({"outputs": outputs}, {"seconds": seconds})

    def compute_outputs(self, inputs: Inputs) -> Tensor:
        """Return the outputs [n, M, K] of all members for the raw `inputs`, bypassing the cache."""
        outputs_by_teacher = {}
        for teacher, members in self.group_members_by_teacher():
            device_inputs = inputs
            if teacher.device.type != "cpu":
                device_inputs = map_tensors(inputs, partial(move_to_device, device=teacher.device))
            member_indices = [member.index for member in members]
            teacher_outputs = teacher.compute_member_outputs(member_indices, device_inputs)
            outputs_by_teacher[teacher] = iter(teacher_outputs)

        member_outputs = []
        for member in self.members:
            outputs = next(outputs_by_teacher[self._get_teacher(member)])
            member_outputs.append(outputs.cpu())
        return torch.stack(member_outputs, 1)

    def estimate_durations(self, view_count: int) -> dict[str, float]:
        """Return the remaining seconds by stage to train the members and compute outputs for `view_count` views."""
        data = self._data
        source_views: list[SourceView] = [
            (source, None) for source in data.evaluation_inputs.values()
        ]
        for view_index in range(view_count):
            for split_name, source in data.transfer_inputs.items():
                params = data.draw_view_params(split_name, view_index)
                if not self._has_top_k_summary(source, params):
                    source_views.append((source, params))
        durations = Counter[str]()
        for teacher in self.teachers:
            durations.update(teacher.estimate_durations(source_views))
        return dict(durations)

    def _has_top_k_summary(self, source: Source, augmentation_params: Tensor | None) -> bool:
        """Return whether the cache probably has the summary of this view. The members need not be loaded."""
        if self.top_k is None:
            return False
        return self._get_top_k_directory(source, augmentation_params).location.is_dir()

    # Warm starts and baselines.

    def find_warm_start_teachers(self, architecture: Architecture) -> list[Teacher]:
        """Return the teachers that can initialize a network of `architecture`, preferring complete networks."""
        compatible_teachers = [
            teacher for teacher in self.teachers if teacher.can_warm_start(architecture)
        ]
        network_teachers = [teacher for teacher in compatible_teachers if teacher.spec is not None]
        return network_teachers if network_teachers else compatible_teachers

    def get_warm_start_weights(self, architecture: Architecture) -> list[Weights]:
        """Return the weights of each member that can initialize a network of `architecture`."""
        weights = []
        for teacher in self.find_warm_start_teachers(architecture):
            weights += teacher.get_warm_start_weights()
        return weights

    @property
    def baseline_index(self) -> int | None:
        """The index of the member that is the student's single-model baseline, or None."""
        for index, teacher in enumerate(self.teachers):
            if teacher.is_single_model_baseline:
                return index
        return None

    def build_baseline_ensemble(self) -> Ensemble:
        """Return an ensemble of only the baseline member, or else of the first. Its teacher must have size 1."""
        index = 0 if self.baseline_index is None else self.baseline_index
        return Ensemble(self._setup.with_ensemble_config(size=1), [self.teachers[index]])

    # Reporting.

    def describe_members(self) -> str:
        """Return the report's phrase for the members, such as "3 networks and 2 models of boosted trees"."""
        groups = self.group_members_by_teacher()
        return " and ".join(teacher.describe_members(len(members)) for teacher, members in groups)

    def collect_findings(self) -> Iterator[Finding]:
        """Yield a finding if members diverged, and one if the metrics are in-sample."""
        total_count = len(self.all_members)
        finite_count = len(self.members)
        if finite_count < total_count:
            message = f"{total_count - finite_count} of {total_count} members diverged; the teacher has {finite_count}."
            yield create_care_finding("members_diverged", message)
        if self.is_in_sample:
            message = "All metrics are in-sample: your ensemble was probably fitted on these rows."
            hint = f"For held-out metrics {self.in_sample_hint}."
            yield create_care_finding("in_sample_ensemble", message, hint)

    @property
    def is_in_sample(self) -> bool:
        """Whether the test rows come from the file that the members were probably fitted on."""
        dataset = self._data.dataset
        has_only_training_file = (
            "train" in dataset.file_row_counts and "test" not in dataset.file_row_counts
        )
        # With multiple splits, the test rows of each are training rows of the others.
        has_multiple_splits = dataset.split_index is not None
        return self.has_seen_validation_rows and (has_only_training_file or has_multiple_splits)


def train_ensembles(ensembles: Sequence[Ensemble]) -> None:
    """Train the members of `ensembles`, or load them from the cache.

    Teachers with the same position, class and size are trained together, so that their networks can share a batch.
    """
    teacher_groups: dict[tuple[int, type[Teacher], int], list[Teacher]] = {}
    for ensemble in ensembles:
        for index, teacher in enumerate(ensemble.teachers):
            group_key = (index, type(teacher), teacher.size)
            teacher_groups.setdefault(group_key, []).append(teacher)
    for teachers in teacher_groups.values():
        teachers[0].fit_teachers(teachers)
