"""`Teacher`, the base class of every type of ensemble member, and the `TeacherSetup` from which one is constructed."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from typing import Any, ClassVar

import torch
from torch import Tensor

from end2_lightning.cache.keys import CacheKey, compute_digest, resolve_spec
from end2_lightning.cache.store import CacheDirectory
from end2_lightning.config import EnsembleConfig, narrow_config
from end2_lightning.data.preparation import PreparedData
from end2_lightning.data.sources import Source
from end2_lightning.models.batched import Weights
from end2_lightning.models.factory import Architecture
from end2_lightning.training.spec import TrainedModel, TrainingResources, TrainingSpec
from end2_lightning.utils import console
from end2_lightning.utils.devices import CPU
from end2_lightning.utils.errors import UserError
from end2_lightning.utils.named_inputs import Inputs

#: A source, and the augmentation parameters [N, E] of one view of it, or None for the unaugmented inputs.
SourceView = tuple[Source, Tensor | None]
#: The maximum number of training rows whose outputs identify a member of a custom teacher.
MAX_PROBE_ROWS = 256


@dataclass(frozen=True)
class TeacherSetup:
    """The first argument of every teacher's constructor.

    Attributes:
        ensemble_config: The `ensemble` section of the configuration.
        teacher_spec: The `teacher` section.
        network_spec: The `net` section.
        data: One split of the dataset.
        resources: The cache and the hardware.
        max_ensemble_size: In a sweep, the largest `ensemble.size` of any job.
        top_k: The number of classes that the cache keeps for each row, or None for every member's outputs.
    """

    ensemble_config: EnsembleConfig
    teacher_spec: Mapping[str, Any]
    network_spec: Mapping[str, Any]
    data: PreparedData
    resources: TrainingResources
    max_ensemble_size: int = 0
    top_k: int | None = None

    def with_ensemble_config(self, **changes: Any) -> TeacherSetup:
        """Return a copy with `changes` applied to `ensemble_config`."""
        ensemble_config = replace(self.ensemble_config, **changes)
        return replace(self, ensemble_config=ensemble_config)

    def partition_members(self, teacher_count: int) -> list[TeacherSetup]:
        """Assign the members to `teacher_count` teachers round-robin, and return the setup of each that gets any."""
        ensemble_size = self.ensemble_config.size
        setups = []
        for teacher_index in range(min(teacher_count, ensemble_size)):
            member_count = len(range(teacher_index, ensemble_size, teacher_count))
            max_member_count = len(range(teacher_index, self.max_ensemble_size, teacher_count))
            setup = self.with_ensemble_config(size=member_count)
            setups.append(replace(setup, max_ensemble_size=max_member_count))
        return setups


class Teacher(ABC):
    """Ensemble members of one type, whose outputs a student learns. A subclass needs only `fit` and `label`.

    It is constructed as `Teacher(setup, **options)`, where the options are the keys under `teacher`. Its outputs are
    cached, and are reused while its members' outputs for a sample of the training rows are unchanged.
    docs/extending.md has an example.

    Attributes:
        size: The number of members, `ensemble.size`.
        seed: The value of `ensemble.seed`.
        classes: The class names, or an empty list for regression.
        train: The training rows: raw `inputs`, and `labels`, which are class indices or standardized targets.
        config: The keys under `ensemble` that this teacher reads, as a `config_type`.
        key: The members' cache key. It omits `size`, so that a larger teacher reuses a smaller one's members.
        members: The fitted members, including any that diverged.
        cache_directory: The directory of the members' cache entries, or None if they are not cached.
        spec: The training specification, if the members are networks that can warm-start a student.
        device: The preferred device for the inputs of `label`, which must also accept inputs on the CPU.
    """

    config_type: ClassVar[type] = EnsembleConfig
    #: Explains in a warning why the keys under `ensemble` that `config_type` lacks have no effect.
    unused_config_reason: ClassVar[str] = "this teacher does not read it"
    #: The size of any backbone that all members share, which `compute_member_outputs` runs only once.
    shared_bytes = 0
    #: If false, every augmented view of an input gets the outputs for the unaugmented input.
    labels_augmented_inputs: ClassVar[bool] = True
    #: Whether one member is the model that a user would otherwise train. The verdict then compares with the first.
    is_single_model_baseline: ClassVar[bool] = False
    #: Whether the members were trained outside this run, so that they may have seen any row of the training file.
    is_pretrained: ClassVar[bool] = False

    def __init__(self, setup: TeacherSetup) -> None:
        self._setup = setup
        ensemble_config = setup.ensemble_config
        self.config: Any = narrow_config(ensemble_config, self.config_type)
        self.size = ensemble_config.size
        self.seed = ensemble_config.seed

        task = setup.data.task
        train = setup.data.dataset.train
        self.classes = task.classes
        self.train = replace(train, labels=task.standardize_labels(train.labels))

        ensemble_values = asdict(replace(ensemble_config, size=1))
        if not ensemble_config.mixup:
            del ensemble_values["mixup"]
        self.key = CacheKey(
            "own teacher",
            data=setup.data.training_key,
            teacher=resolve_spec(setup.teacher_spec, type(self)),
            ensemble=ensemble_values,
            net=setup.network_spec,
        )
        self.members = [TrainedModel(index, {}, str(index)) for index in range(self.size)]
        self.cache_directory: CacheDirectory | None = None
        self.spec: TrainingSpec | None = None
        self.device = CPU

    def fit(self) -> None:  # noqa: B027
        """Train the members, or load them."""

    @abstractmethod
    def label(self, member: int, inputs: Inputs) -> Tensor:
        """Compute the outputs of one member.

        Args:
            member: The member's index, from 0 to `size` - 1.
            inputs: Raw rows [n, ...].

        Returns:
            Logits [n, K] or, for regression, standardized means and variances [n, 2].
        """

    @classmethod
    def fit_teachers(cls, teachers: Sequence[Any]) -> None:
        """Fit `teachers`, the instances of this class for all splits. A subclass may train them as one batch."""
        for teacher in teachers:
            if teacher.cache_directory is None:
                teacher.members = teacher._probed_members
            else:
                teacher.fit()

    @cached_property
    def _probed_members(self) -> list[TrainedModel]:
        """The members after `fit`, each fingerprinted by its outputs for a sample of the training rows.

        Settings and code do not identify a user's members, as `fit` may load files that have since been overwritten.
        """
        self.fit()
        inputs = self._setup.data.training_inputs
        probe_count = min(MAX_PROBE_ROWS, len(inputs))
        probe_indices = torch.linspace(0, len(inputs) - 1, probe_count).long()
        probe_inputs = inputs.select_rows(probe_indices)
        members = []
        for index in range(self.size):
            outputs = self.compute_source_outputs(index, probe_inputs, None).float()
            members.append(TrainedModel(index, {}, compute_digest(index, outputs)))
        return members

    def compute_member_outputs(self, member_indices: Sequence[int], inputs: Inputs) -> list[Tensor]:
        """Return the outputs [n, K] of each member in `member_indices` for the raw `inputs`."""
        return [torch.as_tensor(self.label(index, inputs)) for index in member_indices]

    def compute_source_outputs(
        self, member_index: int, source: Source, augmentation_params: Tensor | None
    ) -> Tensor:
        """Return one member's outputs [N, K] for all rows of a source, computed in chunks.

        Args:
            member_index: The member's index.
            source: The raw inputs.
            augmentation_params: The parameters [N, E] of the view to apply to them, or None.
        """
        chunk_size = self._setup.data.input_kind.get_chunk_size(self.device)
        chunks = self._iterate_inputs(source, augmentation_params, chunk_size)
        outputs = [torch.as_tensor(self.label(member_index, chunk)) for chunk in chunks]
        return torch.cat(outputs)

    def iterate_source_outputs(
        self,
        member_indices: Sequence[int],
        source: Source,
        augmentation_params: Tensor | None,
        chunk_size: int,
    ) -> Iterator[list[Tensor]]:
        """Yield the outputs [n, K] of each of `member_indices`, for each `chunk_size` rows of `source` in turn.

        `augmentation_params` is as in `compute_source_outputs`.
        """
        for inputs in self._iterate_inputs(source, augmentation_params, chunk_size):
            yield self.compute_member_outputs(member_indices, inputs)

    def _iterate_inputs(
        self, source: Source, augmentation_params: Tensor | None, chunk_size: int
    ) -> Iterator[Inputs]:
        augmentation = self._setup.data.augmentation
        device_source = self._setup.resources.device_copies.get_copy(source, self.device)
        chunks = device_source.split(chunk_size)
        if augmentation is None or augmentation_params is None:
            return chunks
        device_params = augmentation.upload_params(augmentation_params, self.device)
        return map(augmentation.apply_params, chunks, device_params.split(chunk_size))

    def check_outputs(self, outputs: Tensor, row_count: int) -> None:
        """Raise `UserError` unless one member's `outputs` for `row_count` rows have the task's shape."""
        expected_shape = (row_count, self._setup.data.task.output_size)
        if outputs.shape != expected_shape:
            raise UserError(
                f"{type(self).__name__}.label returns the shape {tuple(outputs.shape)} over {row_count:,} rows; "
                f"expected {expected_shape}.",
                code="output_shape_mismatch",
            )

    def estimate_durations(self, source_views: Sequence[SourceView]) -> dict[str, float]:
        """Return the seconds by stage to fit the members and run them on `source_views`, or {} if short or unknown."""
        return {}

    def can_warm_start(self, architecture: Architecture) -> bool:
        """Return whether the members' weights can initialize a network of `architecture`."""
        if self.spec is None:
            return False
        member_network = resolve_spec(self.spec.architecture.spec)
        student_network = resolve_spec(architecture.spec)
        return member_network.values == student_network.values

    def get_warm_start_weights(self) -> list[Weights]:
        """Return the initial weights that a student can take from each member that did not diverge."""
        return [member.weights for member in self.members if member.is_finite]

    def describe_members(self, member_count: int) -> str:
        """Return the report's phrase for `member_count` members of this type, such as "3 networks"."""
        return console.format_count(member_count, "member")
