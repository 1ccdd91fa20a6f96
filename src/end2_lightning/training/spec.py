"""The inputs and the output of `train_models`: `TrainingSpec`, `TrainingResources` and `TrainedModel`."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from end2_lightning.cache.keys import resolve_spec
from end2_lightning.cache.store import Cache, CacheEntry
from end2_lightning.config import TemperatureConfig, TrainingConfig
from end2_lightning.data.images import ImageKind
from end2_lightning.data.preparation import PreparedData
from end2_lightning.data.sources import DeviceSourceCache
from end2_lightning.losses.method import Method
from end2_lightning.models.batched import Weights
from end2_lightning.models.factory import Architecture
from end2_lightning.training.callback_specs import CallbackSpecs
from end2_lightning.training.distributed import ProcessPool
from end2_lightning.training.epoch_records import CurveWriter
from end2_lightning.training.hardware import Hardware
from end2_lightning.utils import limits
from end2_lightning.utils.errors import UserError

# A weight, its gradient, two moments and its best value, in float32.
TRAINING_BYTES_PER_PARAMETER = 20
# A trained weight, in float32.
STORED_BYTES_PER_PARAMETER = 4
# An activation and its gradient, in float32.
BYTES_PER_ACTIVATION = 8
# A target value, in float64.
BYTES_PER_TARGET = 8
# The forward and backward passes together cost about this many forward passes.
FORWARD_PASSES_PER_STEP = 3


@dataclass
class TrainingResources:
    """The state that all fits of an experiment share.

    Attributes:
        hardware: The devices and the Trainer's options.
        cache: Stores the trained models and the teacher's outputs.
        callbacks: The user's callbacks.
        curve_writers: Receive the metrics of each epoch.
        output_directory: Receives the logs of the user's callbacks. With None, the cache's root does.
        trained_counts: The number of models that were trained instead of loaded, by role.
        device_copies: The inputs that are already on a GPU.
        process_pool: The worker processes of DDP.
    """

    hardware: Hardware
    cache: Cache
    callbacks: CallbackSpecs = field(default_factory=CallbackSpecs)
    curve_writers: Sequence[CurveWriter] = ()
    output_directory: Path | None = None
    trained_counts: Counter[str] = field(default_factory=Counter)
    device_copies: DeviceSourceCache = field(default_factory=DeviceSourceCache)
    process_pool: ProcessPool = field(default_factory=ProcessPool)


@dataclass(frozen=True)
class TrainedModel:
    """One trained model, as the cache stores it.

    Attributes:
        index: Its index among the models of its role.
        weights: Its state dict.
        fingerprint: A digest of `weights`.
        is_finite: Whether its weights and all of its training losses were finite.
        seconds: Its training time. The time of a model batch is divided equally among its models.
        curves: One value per epoch, by curve name.
        variance_scale: The factor that calibrates its predicted variance on its held-out rows.
    """

    index: int
    weights: Weights
    fingerprint: str
    is_finite: bool = True
    seconds: float = 0.0
    curves: dict[str, list[float]] = field(default_factory=dict)
    variance_scale: float = 1.0

    @classmethod
    def from_cache_entry(cls, index: int, entry: CacheEntry) -> TrainedModel:
        """Return the model at `index` from its cache `entry`."""
        metadata = entry.metadata
        return cls(
            index,
            entry.tensors,
            fingerprint=metadata["fingerprint"],
            is_finite=metadata["is_finite"],
            seconds=metadata["seconds"],
            curves=metadata["curves"],
            variance_scale=metadata["calibration"],
        )


@dataclass(frozen=True)
class TeacherSample:
    """The members that label each batch of a student.

    Attributes:
        size: The number of members in a sample.
        member_count: The number of members in the ensemble.
        architecture: The members' network.
    """

    size: int
    member_count: int
    architecture: Architecture


@dataclass(frozen=True)
class TrainingSpec:
    """Defines how a set of models is trained. The models differ only in their seeds.

    Attributes:
        role: "member", "student" or "control".
        architecture: Builds the networks.
        method: The loss.
        training: The optimizer, the schedule and the duration.
        seed: The seed from which each model's seed is derived.
        temperature: The temperature schedule of distillation.
        label_weight: The weight of the labels' NLL in a student's loss.
        teacher_sample: None if the targets come from the labels, or from the cached outputs of all members.
    """

    role: str
    architecture: Architecture
    method: Method
    training: TrainingConfig
    seed: int
    temperature: TemperatureConfig = field(default_factory=TemperatureConfig)
    label_weight: float = 0.0
    teacher_sample: TeacherSample | None = None

    @property
    def relative_step_cost(self) -> float:
        """The cost of a step over that of one with stored targets, if the members are as large as the student."""
        if self.teacher_sample is None:
            return 1.0
        return 1 + self.teacher_sample.size / FORWARD_PASSES_PER_STEP

    @property
    def config_section(self) -> str:
        """The config section that holds `training`, for error messages."""
        return "ensemble" if self.role == "member" else "model"

    def get_key_fields(self, data: PreparedData, resources: TrainingResources) -> dict[str, Any]:
        """Return everything in this spec, `data` and `resources` that affects the weights, for the cache key."""
        callbacks = resources.callbacks.get_key_components()
        validation_data = []
        if callbacks:  # A callback may select the weights by the validation rows.
            validation_data = [data.evaluation_inputs.get("val"), data.dataset.validation.labels]
        key_fields: dict[str, Any] = {
            "data": data.training_key,
            "net": resolve_spec(self.architecture.spec),
            "training": self.training,
            "seed": self.seed,
            "numerics": resources.hardware.get_numerics(self.architecture.meta_model),
            "callbacks": callbacks,
            "validation": validation_data,
        }
        custom_components = self.training.custom_components
        if custom_components:
            key_fields["own_parts"] = [resolve_spec(component) for component in custom_components]
        return key_fields

    def check_feasibility(
        self, data: PreparedData, resources: TrainingResources, model_count: int
    ) -> None:
        """Raise `UserError`, before any training, if `model_count` models cannot train on `data` with `resources`."""
        plan = data.plan_batches(self.training, self.method)
        rows_per_batch = plan.rows_per_epoch // plan.steps_per_epoch
        self._check_batch_size(rows_per_batch, resources.hardware.process_count)
        self._check_optimizer()
        self._check_mixup(data)

        has_validation_rows = bool(self.training.holdout) or len(data.dataset.validation) > 0
        if resources.callbacks.has_early_stopping and not has_validation_rows:
            raise UserError(
                "callbacks=early_stopping needs validation rows. Set data.validation_size=0.1.",
                code="missing_validation_rows",
            )
        self._check_memory(data, resources.hardware, model_count, rows_per_batch)

    def _check_batch_size(self, rows_per_batch: int, process_count: int) -> None:
        """Require one row per process, or two for batch norm."""
        modules = self.architecture.meta_model.modules()
        has_batch_norm = any("BatchNorm" in type(module).__name__ for module in modules)
        min_row_count = 2 * process_count if has_batch_norm else process_count
        if rows_per_batch < min_row_count:
            key = f"{self.config_section}.batch_size"
            raise UserError(
                f"{key}={self.training.batch_size} leaves fewer than the {min_row_count} rows per batch that this "
                f"network needs on these devices. Use at least {key}={2 * min_row_count}.",
                code="too_few_rows",
            )

    def _check_mixup(self, data: PreparedData) -> None:
        """Require images, and targets that are valid for a mixed one."""
        if not self.training.mixup:
            return
        key = f"{self.config_section}.mixup"
        if not isinstance(data.input_kind, ImageKind) or data.task.name != "classification":
            requirement = "image arrays with one class each"
        elif self.teacher_sample is None and self.method.family != "individual":
            requirement = (
                "labels as targets, or a teacher that labels the mixed images (teacher.sample_size)"
            )
        else:
            return
        raise UserError(
            f"{key}={self.training.mixup} needs {requirement}. Set {key}=0.",
            code="unsupported_setting",
        )

    def _check_optimizer(self) -> None:
        if self.training.optimizer != "muon":
            return
        parameters = self.architecture.meta_model.parameters()
        weights = [parameter for parameter in parameters if parameter.ndim > 1]
        is_pretrained = any(hasattr(weight, "rate_factor") for weight in weights)
        if is_pretrained:
            key = f"{self.config_section}.optimizer"
            raise UserError(
                f"{key}=muon would destroy a pretrained network's filters. Add {key}=adamw.",
                code="unsupported_setting",
            )

    def _check_memory(
        self, data: PreparedData, hardware: Hardware, model_count: int, rows_per_batch: int
    ) -> None:
        """Raise `UserError` if the targets, the weights or the activations do not fit in memory."""
        target_bytes = self._check_target_memory(data, hardware)
        training_bytes = self._estimate_training_bytes(hardware, model_count, rows_per_batch)
        on_gpu = hardware.device.type == "cuda"

        host_bytes = STORED_BYTES_PER_PARAMETER * self.architecture.parameter_count * model_count
        if not on_gpu:
            host_bytes += training_bytes
        count_key = "ensemble.size" if self.role == "member" else "repeats"
        batch_size_override = f"{self.config_section}.batch_size={self.training.batch_size}"
        limits.check_memory(
            host_bytes,
            f"Training with {count_key}={model_count} and {batch_size_override}",
            "Lower one of these, or choose a smaller net.",
        )
        if on_gpu:
            hardware.check_memory(
                training_bytes + target_bytes,
                f"Training with {batch_size_override}",
                "Lower it, or choose a smaller net.",
            )

    def _check_target_memory(self, data: PreparedData, hardware: Hardware) -> int:
        """Return the bytes of all stored targets, or of a sampled teacher. Raise `UserError` if they do not fit."""
        sample = self.teacher_sample
        if sample is not None:
            member_bytes = STORED_BYTES_PER_PARAMETER * sample.architecture.parameter_count
            teacher_bytes = sample.member_count * member_bytes
            hardware.check_memory(
                teacher_bytes,
                f"A sampled teacher of {sample.member_count} members",
                "Lower ensemble.size, or set teacher.sample_size=null.",
            )
            return teacher_bytes

        row_count = len(data.dataset.train)
        if self.method.uses_auxiliary:
            row_count += len(data.auxiliary_inputs)
        view_count = 1
        if self.method.uses_teacher:
            view_count = max(1, data.teacher_view_count)

        output_size = data.task.output_size
        target_bytes = BYTES_PER_TARGET * row_count * output_size * (view_count + 1)
        hardware.check_memory(
            target_bytes,
            f"A target for each of {row_count:,} rows and {output_size:,} outputs",
            "Lower data.train_size or auxiliary.size.",
        )
        return target_bytes

    def _estimate_training_bytes(
        self, hardware: Hardware, model_count: int, rows_per_batch: int
    ) -> int:
        """Return the memory that the parameters and the activations of one batch of models need on one device."""
        batched_model_count = min(model_count, self.architecture.get_max_model_batch_size())
        activation_count = rows_per_batch * self.architecture.count_activations()
        if hardware.device.type == "cuda":
            activation_count //= hardware.process_count
        parameter_bytes = TRAINING_BYTES_PER_PARAMETER * self.architecture.parameter_count
        return batched_model_count * (parameter_bytes + BYTES_PER_ACTIVATION * activation_count)
