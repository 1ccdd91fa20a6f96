"""Teachers whose members are networks that this package trains: a deep ensemble, and a snapshot ensemble."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from end2_lightning.cache.keys import STAGE_VERSIONS, CacheKey, compute_digest
from end2_lightning.cache.store import CacheDirectory
from end2_lightning.config import NetworkMemberConfig, TrainingConfig, narrow_config
from end2_lightning.teachers.base import SourceView, Teacher, TeacherSetup
from end2_lightning.teachers.ensemble import get_outputs_directory
from end2_lightning.training import time_estimation
from end2_lightning.training.cached_training import ModelGroup, train_models
from end2_lightning.training.spec import TrainingSpec
from end2_lightning.training.step_policy import should_capture_step
from end2_lightning.utils import console
from end2_lightning.utils.errors import UserError
from end2_lightning.utils.named_inputs import Inputs

# Separates the seeds of the snapshots' cycles, so that they differ from every `ensemble.seed`.
CYCLE_SEED_STRIDE = 2**64


class DeepEnsembleTeacher(Teacher):
    """A deep ensemble (Lakshminarayanan et al., 2017): networks of the architecture `net`, each from its own seed."""

    config_type = NetworkMemberConfig
    spec: TrainingSpec
    cache_directory: CacheDirectory

    def __init__(self, setup: TeacherSetup) -> None:
        super().__init__(setup)
        data = setup.data
        resources = setup.resources
        method = data.task.build_member_method(self.config.loss)
        architecture = data.build_architecture(setup.network_spec, "net", method)
        training_config = narrow_config(self.config, TrainingConfig)
        self.spec = TrainingSpec("member", architecture, method, training_config, self.seed)
        self.spec.check_feasibility(data, resources, self.size)

        loss_name = self.config.loss if self.config.loss else data.task.member_losses[0]
        key_fields = self.spec.get_key_fields(data, resources)
        self.key = CacheKey(
            "networks", **key_fields, loss=loss_name, version=STAGE_VERSIONS["members"]
        )
        self.cache_directory = resources.cache.get_directory("members", self.key)

        self._input_kind = architecture.input_kind.to(resources.hardware.device)
        self.device = self._input_kind.device
        self._loaded_member_index: int | None = None

    @classmethod
    def fit_teachers(cls, teachers: Sequence[Any]) -> None:
        """Train the members of `teachers`. Those with the same architecture are trained as batches of models."""
        teachers_by_architecture: dict[str, list[DeepEnsembleTeacher]] = {}
        for teacher in teachers:
            architecture_digest = compute_digest(teacher.spec.architecture.spec)
            teachers_by_architecture.setdefault(architecture_digest, []).append(teacher)

        for teacher_group in teachers_by_architecture.values():
            first_teacher = teacher_group[0]
            setup = first_teacher._setup
            model_groups = [
                ModelGroup(teacher.cache_directory, teacher._setup.data)
                for teacher in teacher_group
            ]
            members_by_teacher = train_models(
                first_teacher.spec,
                model_groups,
                setup.resources,
                first_teacher.size,
                setup.max_ensemble_size,
            )
            for teacher, members in zip(teacher_group, members_by_teacher, strict=True):
                teacher.members = members

    @cached_property
    def _network(self) -> nn.Module:
        """The single network into which each member's weights are loaded in turn."""
        network = self.spec.architecture.build_network().eval()
        return network.to(self._setup.resources.hardware.device)

    @torch.no_grad()
    def label(self, member: int, inputs: Inputs) -> Tensor:
        """Return the outputs [n, K] of `member` for `inputs`, computed in the precision of its training."""
        trained_model = self.members[member]
        if self._loaded_member_index != member:
            self._network.load_state_dict(trained_model.weights)
            self._loaded_member_index = member
        with self._setup.resources.hardware.autocast(self._network):
            outputs = self._network(self._input_kind(inputs)).float()
        task = self._setup.data.task
        return task.convert_member_outputs(self.spec.method, outputs, trained_model.variance_scale)

    def estimate_durations(self, source_views: Sequence[SourceView]) -> dict[str, float]:
        data = self._setup.data
        hardware = self._setup.resources.hardware
        if not time_estimation.is_long_training(self.spec, data, self.size):
            return {}
        plan = data.plan_batches(self.spec.training, self.spec.method)
        if should_capture_step(self.spec, self._setup.resources, plan):
            return {}  # An eager step does not predict the time of a captured one.
        cached_fingerprints = self._list_cached_fingerprints()
        untrained_count = self.size - len(cached_fingerprints)
        row_count = self._count_uncached_outputs(source_views, cached_fingerprints)
        training_seconds = time_estimation.estimate_training_seconds(
            self.spec, data, hardware, untrained_count
        )
        inference_seconds = time_estimation.estimate_inference_seconds(
            self.spec, data, hardware, row_count
        )
        return {"members": training_seconds, "labelling": inference_seconds}

    def _list_cached_fingerprints(self) -> list[str]:
        """Return the fingerprints of the members that are already trained."""
        fingerprints = []
        for index in range(self.size):
            entry = self.cache_directory.read_entry(index)
            if entry is not None:
                fingerprints.append(entry.metadata["fingerprint"])
        return fingerprints

    def _count_uncached_outputs(
        self, source_views: Sequence[SourceView], cached_fingerprints: Sequence[str]
    ) -> int:
        """Return the number of pairs of a member and a row of `source_views` whose outputs are not cached."""
        row_count = 0
        for source, augmentation_params in source_views:
            directory = get_outputs_directory(
                self._setup.resources.cache, self, source, augmentation_params
            )
            cached_count = sum(
                directory.get_entry_path(name).exists() for name in cached_fingerprints
            )
            row_count += len(source) * (self.size - cached_count)
        return row_count

    def describe_members(self, member_count: int) -> str:
        return console.format_count(member_count, "network")


class SnapshotTeacher(DeepEnsembleTeacher):
    """A snapshot ensemble (Huang et al., 2017), whose members are the ends of the cycles of one training run.

    The first member is that of `teacher=networks`. Each later cycle continues from the previous member, and restarts
    the learning-rate schedule.

    Args:
        setup: The configuration and the data.
        cycle_share: The length of each later cycle, as a fraction of the first.
    """

    unused_config_reason = "snapshots train on all rows"

    def __init__(self, setup: TeacherSetup, cycle_share: float = 0.25) -> None:
        if not 0 < cycle_share <= 1:
            raise UserError(
                f"teacher.cycle_share={cycle_share} is not valid; expected a number above 0, up to 1.",
                code="invalid_value",
            )
        # A later cycle would hold out rows that an earlier one has trained on.
        setup = setup.with_ensemble_config(holdout=0.0, bootstrap=False)
        super().__init__(setup)
        self.cycle_share = cycle_share
        first_cycle_setup = replace(setup.with_ensemble_config(size=1), max_ensemble_size=0)
        self.first_cycle_teacher = DeepEnsembleTeacher(first_cycle_setup)
        self.key = CacheKey(
            "snapshots", first=self.first_cycle_teacher.key, cycle_share=cycle_share
        )

    @classmethod
    def fit_teachers(cls, teachers: Sequence[Any]) -> None:
        DeepEnsembleTeacher.fit_teachers([teacher.first_cycle_teacher for teacher in teachers])
        for teacher in teachers:
            teacher.fit()

    def fit(self) -> None:
        """Train the later cycles in order. `first_cycle_teacher` must be fitted."""
        resources = self._setup.resources
        training_config = self.spec.training.scale_duration(self.cycle_share)
        members = list(self.first_cycle_teacher.members)
        for index in range(len(members), self.size):
            previous_member = members[-1]
            cycle_seed = self.seed + index * CYCLE_SEED_STRIDE
            spec = replace(self.spec, training=training_config, seed=cycle_seed)
            key = CacheKey("cycle", snapshots=self.key, start=previous_member.fingerprint)
            directory = resources.cache.get_directory("members", key)
            group = ModelGroup(
                directory, self._setup.data, initial_weights=[previous_member.weights]
            )
            (trained_models,) = train_models(spec, [group], resources, model_count=1)
            members.append(replace(trained_models[0], index=index))
        self.members = members

    def estimate_durations(self, source_views: Sequence[SourceView]) -> dict[str, float]:
        return {}

    def describe_members(self, member_count: int) -> str:
        return f"{console.format_count(member_count, 'snapshot')} of one network"
