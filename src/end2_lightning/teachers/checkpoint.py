"""The teacher of `teacher=checkpoints`, whose members a user has trained and saved."""

import hashlib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from end2_lightning import registry
from end2_lightning.cache.keys import CacheKey, compute_code_digests, compute_digest, resolve_spec
from end2_lightning.data.input_kind import InputKind
from end2_lightning.data.member_adapters import MAX_SAMPLE_ROWS, UserEnsembleAdapter
from end2_lightning.data.member_outputs import create_output_converter
from end2_lightning.teachers.base import Teacher, TeacherSetup
from end2_lightning.teachers.checkpoint_loading import find_checkpoint_files, load_member
from end2_lightning.training.spec import TrainedModel
from end2_lightning.utils import console, diagnostics
from end2_lightning.utils.errors import UserError
from end2_lightning.utils.named_inputs import Inputs

#: Increment it when `load_member` returns other weights for the same file, so that cached outputs are recomputed.
LOADER_VERSION = 2
# The modalities for which the input encoding of a user's network is unknown, with their names in messages.
UNSUPPORTED_MODALITIES = {"table": "a table", "text": "texts"}


@dataclass(frozen=True)
class CheckpointEnsembleConfig:
    """The only key under `ensemble` that applies to members that are already trained."""

    size: int


class CheckpointTeacher(Teacher):
    """Loads a member from each of the first `ensemble.size` checkpoints, and identifies it by the file's content.

    Args:
        setup: The configuration and the data.
        paths: One or several paths or glob patterns.
        module: The import path of the members' class, or a dict of its `_target_` and its arguments.
        transform: The import path of a function to apply to each batch, such as a normalization.
        kind: Whether the members return `logits` or `probabilities`.
    """

    config_type = CheckpointEnsembleConfig
    unused_config_reason = "the members are trained already"
    is_pretrained = True

    def __init__(
        self,
        setup: TeacherSetup,
        paths: Any = (),
        module: Any = None,
        transform: Any = None,
        kind: str = "logits",
    ) -> None:
        super().__init__(setup)
        if not paths or not module:
            raise UserError(
                "teacher=checkpoints needs teacher.paths='runs/*.ckpt' and teacher.module=package.Class.",
                code="missing_setting",
            )
        self.files = _select_files(paths, self.size, setup.max_ensemble_size)
        self.output_type = kind
        self.module_spec: dict[str, Any] = {registry.TARGET: module}
        if isinstance(module, Mapping):
            self.module_spec = dict(module)
        self.transform = None
        transform_digests = None
        if transform:
            self.transform = registry.import_target(transform, "teacher.transform")
            transform_digests = compute_code_digests(self.transform)
        _check_modality(setup.data.input_kind)

        task = setup.data.task
        self.key = CacheKey(
            "checkpoints",
            module=resolve_spec(self.module_spec),
            transform=[transform, transform_digests],
            kind=kind,
            task=[task.name, len(task.classes), task.shift, task.scale],
            version=LOADER_VERSION,
        )
        self.members = []
        for index, path in enumerate(self.files):
            fingerprint = compute_digest(index, _hash_file(path))
            self.members.append(TrainedModel(index, {}, fingerprint))
        self.device = setup.resources.hardware.device
        self._adapters: dict[int, UserEnsembleAdapter] = {}

    @classmethod
    def fit_teachers(cls, teachers: Sequence[Any]) -> None:
        """Do nothing. A member is loaded only when the cache lacks its outputs."""

    def label(self, member: int, inputs: Inputs) -> Tensor:
        if member not in self._adapters:
            self._adapters[member] = self._load_adapter(member)
        array = self._adapters[member].compute_outputs(self._preprocess_inputs(inputs))

        task = self._setup.data.task
        source_name = f"The output of {self.files[member]}"
        converter = create_output_converter(task)
        outputs = converter.validate_outputs(
            array, source_name, len(array), "probabilities", "teacher.kind"
        )
        return task.standardize_outputs(outputs)[:, 0].float()

    def _load_adapter(self, member_index: int) -> UserEnsembleAdapter:
        """Load one checkpoint as an ensemble of a single member."""
        module_class = registry.import_target(self.module_spec[registry.TARGET], "teacher.module")
        arguments = registry.get_arguments(self.module_spec)
        network = load_member(self.files[member_index], module_class, arguments)
        data = self._setup.data
        sample = data.dataset.train[:MAX_SAMPLE_ROWS]
        inputs = self._preprocess_inputs(sample.inputs[:])
        return UserEnsembleAdapter([network], inputs, sample.labels, data.task, self.output_type)

    def _preprocess_inputs(self, raw: Inputs) -> Tensor:
        """Convert the rows `raw` to the input of a user's network, on `device`."""
        if self._setup.data.input_kind.modality == "image":
            raw = _convert_images(raw)
        inputs = raw.to(self.device)
        if self.transform:
            inputs = self.transform(inputs)
        return inputs

    def describe_members(self, member_count: int) -> str:
        return f"{member_count} of your own checkpoints"


def _select_files(
    patterns: str | Iterable[str], ensemble_size: int, max_ensemble_size: int
) -> list[Path]:
    """Return the first `ensemble_size` matches of `patterns`, and warn about files that no job of a sweep uses."""
    files = find_checkpoint_files(patterns)
    file_count = len(files)
    if file_count < ensemble_size:
        raise UserError(
            f"teacher.paths names {console.format_count(file_count, 'file')}, and ensemble.size={ensemble_size}. "
            f"Use ensemble.size={file_count}.",
            code="conflicting_settings",
        )
    if file_count > max(ensemble_size, max_ensemble_size):
        message = f"The teacher has only the first {ensemble_size} of the {file_count} checkpoints."
        diagnostics.emit_warning(
            "unused_checkpoints", message, f"To use all, add ensemble.size={file_count}."
        )
    return files[:ensemble_size]


def _hash_file(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _check_modality(input_kind: InputKind) -> None:
    """Raise `UserError` if `input_kind` has one of the `UNSUPPORTED_MODALITIES`."""
    description = UNSUPPORTED_MODALITIES.get(input_kind.modality)
    if description is not None:
        raise UserError(
            f"teacher=checkpoints cannot know how your networks read {description}. Use end2_lightning.distill.",
            code="modality_mismatch",
        )


def _convert_images(images: Tensor) -> Tensor:
    """Convert `images` [B, H, W, C] as torchvision's `ToTensor` does: to [B, C, H, W], with uint8 scaled to [0, 1]."""
    if images.dtype == torch.uint8:
        images = images / 255
    return images.movedim(-1, 1)
