"""A teacher of which a few random members label each batch, so that a step's cost does not depend on its size."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor, nn
from torch.func import functional_call

from end2_lightning.config import ExperimentConfig
from end2_lightning.losses.method import Method
from end2_lightning.models.input_encoder import InputEncoder
from end2_lightning.teachers.deep_ensemble import DeepEnsembleTeacher
from end2_lightning.teachers.ensemble import Ensemble
from end2_lightning.training.hardware import Hardware
from end2_lightning.training.spec import TeacherSample
from end2_lightning.utils.errors import UserError
from end2_lightning.utils.named_inputs import Inputs

# A single member has no disagreement to learn from.
MIN_SAMPLE_SIZE = 2


@dataclass(frozen=True)
class SampledTeacher:
    """Runs the members that a tensor of indices selects, with no wait for the device. It is a `BatchTeacher`.

    Attributes:
        network: A member's network in evaluation mode. It holds the tensors that all members share.
        stacked_weights: The other parameters and buffers by name, each [M, ...].
        input_kind: Encodes raw rows for `network`.
        member_count: M.
        sample_size: The number of members that label a batch, at most M.
        uses_bf16: Whether the members were trained in mixed precision, and so run in it.
    """

    network: nn.Module
    stacked_weights: Mapping[str, Tensor]
    input_kind: InputEncoder
    member_count: int
    sample_size: int
    uses_bf16: bool

    @classmethod
    def from_ensemble(cls, ensemble: Ensemble, sample_size: int, hardware: Hardware) -> Self:
        """Stack the trained members of `ensemble` that did not diverge. `hardware` determines their precision."""
        architecture = _get_network_teacher(ensemble).spec.architecture
        network = architecture.build_network().eval().requires_grad_(False)
        tensors_by_name: dict[str, list[Tensor]] = {}
        for member in ensemble.members:
            network.load_state_dict(member.weights)
            for name, tensor in [*network.named_parameters(), *network.named_buffers()]:
                tensors_by_name.setdefault(name, []).append(tensor.detach().clone())

        stacked_weights = {}
        for name, tensors in tensors_by_name.items():
            is_shared = all(tensor.equal(tensors[0]) for tensor in tensors)
            if not is_shared:
                stacked_weights[name] = torch.stack(tensors)
        member_count = len(ensemble.members)
        return cls(
            network,
            stacked_weights,
            architecture.input_kind,
            member_count,
            sample_size=min(sample_size, member_count),
            uses_bf16=hardware.choose_precision(network) == "bf16-mixed",
        )

    def to(self, device: torch.device) -> Self:
        """Return this teacher on `device`. Its `network` moves in place."""
        weights = {name: tensor.to(device) for name, tensor in self.stacked_weights.items()}
        return replace(
            self,
            network=self.network.to(device),
            stacked_weights=weights,
            input_kind=self.input_kind.to(device),
        )

    @torch.no_grad()
    def compute_logits(self, raw: Inputs, member_indices: Tensor) -> Tensor:
        """Return the float32 logits [B, m, K] of the members at `member_indices` [m] for the rows `raw` [B, ...]."""
        inputs = self.input_kind(raw)
        sampled_weights = {
            name: tensor.index_select(0, member_indices)
            for name, tensor in self.stacked_weights.items()
        }
        logits = []
        with torch.autocast(
            member_indices.device.type, torch.bfloat16, enabled=self.uses_bf16, cache_enabled=False
        ):
            for position in range(self.sample_size):
                weights = {name: tensor[position] for name, tensor in sampled_weights.items()}
                logits.append(functional_call(self.network, weights, (inputs,)).float())
        return torch.stack(logits, 1)


def plan_teacher_sample(
    config: ExperimentConfig, method: Method, ensemble: Ensemble
) -> TeacherSample | None:
    """Return the sample that `teacher.sample_size` sets, or None if that is null or `method` has no teacher.

    Raises:
        UserError: If `method` cannot learn from such a sample of `ensemble`.
    """
    sample_size = config.teacher.get("sample_size")
    if sample_size is None or not method.uses_teacher:
        return None
    if type(sample_size) is not int or sample_size < MIN_SAMPLE_SIZE:
        raise UserError(
            f"teacher.sample_size={sample_size} is not valid. Expected null, or an integer of at least "
            f"{MIN_SAMPLE_SIZE}.",
            code="invalid_value",
        )
    obstacle = None
    if not method.supports_sampling:
        obstacle = f"model={config.model.name} for {method.task}, which a sample would bias"
    elif config.model.options.get("top_k") is not None:
        obstacle = "top-k targets"
    elif config.augmentation.targets == "clean":
        obstacle = "augmentation.targets=clean"
    if obstacle is not None:
        raise UserError(
            f"teacher.sample_size={sample_size} does not work with {obstacle}. Set teacher.sample_size=null.",
            code="unsupported_setting",
        )
    architecture = _get_network_teacher(ensemble).spec.architecture
    member_count = ensemble.config.size
    return TeacherSample(min(sample_size, member_count), member_count, architecture)


def _get_network_teacher(ensemble: Ensemble) -> DeepEnsembleTeacher:
    """Return the teacher of all members of `ensemble`. Raise `UserError` unless they are networks that we train."""
    teachers = ensemble.teachers
    if len(teachers) == 1 and isinstance(teachers[0], DeepEnsembleTeacher):
        is_network_output = type(teachers[0]).label is DeepEnsembleTeacher.label
        if is_network_output:
            return teachers[0]
    raise UserError(
        "teacher.sample_size needs members of one network, from teacher=networks or teacher=snapshots. "
        "Set teacher.sample_size=null.",
        code="unsupported_setting",
    )
