"""`InputKind`, the base class that defines how one type of input is encoded, augmented and synthesized.

Inputs have three forms. A `Reader` converts a user's files and objects to arrays. `unpack_arrays` converts those to
*raw rows*, which sources hold and teachers receive. `encode` converts raw rows to a network's input. Each form is one
tensor, or several in a `Named`.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, ClassVar, Literal, Protocol, Self

import numpy as np
import torch
from torch import Generator, Tensor

from end2_lightning import registry
from end2_lightning.config import AugmentationConfig, AuxiliaryConfig, ExperimentConfig
from end2_lightning.data.reader import Reader
from end2_lightning.data.sources import Source
from end2_lightning.data.synthetic_rows import add_noise, mix_inputs, synthesize_interleaved
from end2_lightning.utils.devices import CPU, move_to_device
from end2_lightning.utils.errors import UserError
from end2_lightning.utils.named_inputs import Inputs, Named, concatenate_batches, map_tensors

VALUES_PER_CHUNK = 2**19
# With smaller chunks, a GPU would finish each layer before the next is queued.
VALUES_PER_GPU_CHUNK = 2**21
MIN_ROWS_PER_CHUNK = 8
# Narrower rows count as this many values, as the hidden activations then dominate the memory.
MIN_VALUES_PER_ROW = 128

MAX_SYNTHETIC_VALUES = 2**25
# A teacher that was trained on few rows is a simple function, so few synthetic rows suffice to imitate it.
MAX_SYNTHETIC_ROWS_PER_TRAINING_ROW = 75
# The default limit for inputs whose teacher outputs are expensive.
MAX_EXPENSIVE_SYNTHETIC_ROWS = 2000
# The range of the noise in `corrupted`, in standard deviations of each feature.
HEAVY_NOISE_STRENGTH = (2.0, 3.0)

Modality = Literal["array", "image", "table", "text"]

#: Pairs of a description and of raw rows that the OOD detector should flag.
CorruptedInputs = Iterator[tuple[str, Inputs]]


class Augmentation(Protocol):
    """Augmentation as reproducible views, so that the teacher and the student can receive identical inputs."""

    @property
    def view_count(self) -> int:
        """The number of views of each input for which teacher outputs are computed."""

    def draw_params(self, row_count: int, view_index: int, seed: int) -> Tensor:
        """Return the parameters [row_count, E] of view `view_index`, which depend only on that index and `seed`."""

    def upload_params(self, augmentation_params: Tensor, device: torch.device) -> Tensor:
        """Return `augmentation_params` [..., E] on `device`, in the form that `apply_params` takes."""

    def apply_params(self, raw: Inputs, augmentation_params: Tensor) -> Inputs:
        """Augment each row of `raw` [B, ...] by its row of `augmentation_params` [B, E]."""


class FeatureRanges(Protocol):
    """The statistics of the training features that the OOD detector has fitted."""

    @property
    def numeric_indices(self) -> Tensor:
        """The indices [V] of the features that have a range."""

    @property
    def lower_bounds(self) -> Tensor:
        """The lower bound [V] of each range."""

    @property
    def upper_bounds(self) -> Tensor:
        """The upper bound [V] of each range."""

    @property
    def date_indices(self) -> Tensor:
        """The indices of the features that are dates."""

    @property
    def one_hot_indices(self) -> Tensor:
        """The indices of the features that indicate a known category."""


@dataclass(frozen=True, eq=False)
class InputKind:
    """Defines how one type of input is encoded, augmented and synthesized.

    The defaults suit any numeric arrays, so a subclass needs only `fit` and `encode`. Ingestion, the OOD detector,
    export and reports each select their own implementation by `modality`, and have such a default too.

    >>> class Loudness(InputKind):
    ...     def fit(self, sample):
    ...         return {"level": sample.abs().mean()}
    ...
    ...     def encode(self, raw):
    ...         return raw.float() / self.state["level"]
    >>> from end2_lightning.data.reader import create_reader
    >>> input_kind = Loudness(create_reader("reader/arrays", shape=(2,)))
    >>> waves = torch.tensor([[2.0, -2.0], [6.0, -6.0]])
    >>> input_kind.with_fitted_state(waves).encode(waves).tolist()
    [[0.5, -0.5], [1.5, -1.5]]

    Attributes:
        reader: Reads a user's files and objects.
        state: The tensors that `fit` returned. They are saved with the model.
        scaling: The value of `data.scaling`.
        device: The device of `state`, on which inputs are encoded.
    """

    reader: Reader
    state: Mapping[str, Tensor] = field(default_factory=dict)
    scaling: str = "none"
    device: torch.device = CPU

    #: The plural noun for these inputs in messages.
    display_name: ClassVar[str] = "such inputs"
    #: Selects the behavior of a consumer that does not import the subclasses.
    modality: ClassVar[Modality] = "array"
    #: If true, the default number of synthetic inputs is small, and does not grow with the training set.
    is_expensive_to_label: ClassVar[bool] = False
    #: Whether `synthesise` reads `near_share`.
    uses_near_share: ClassVar[bool] = False
    #: The corruptions of `evaluation.shift` by name. Each takes raw rows and a strength from 0 to 5.
    shift_corruptions: ClassVar[Mapping[str, Callable[[Inputs, int], Inputs]]] = {}

    def to_spec(self) -> dict[str, Any]:
        """Return the JSON values that identify this input kind in a bundle."""
        return {registry.TARGET: registry.get_registered_name(type(self)), "scaling": self.scaling}

    def check_config(self, config: ExperimentConfig) -> None:
        """Raise `UserError` if `config` enables an augmentation or a shift that these inputs do not support."""
        if config.augmentation.typos and self.modality != "text":
            raise UserError(
                f"augmentation.typos needs data=text, and the run has data={config.data.name}. Remove the setting.",
                code="unsupported_setting",
            )
        unsupported_keys = []
        image_augmentation = replace(config.augmentation, typos=0.0)
        if not self.build_augmentation(image_augmentation):
            for name in config.augmentation.get_enabled_transforms():
                unsupported_keys.append(f"augmentation.{name}")
        if config.evaluation.shift and not self.shift_corruptions:
            unsupported_keys.append("evaluation.shift")
        if unsupported_keys:
            raise UserError(
                f"{unsupported_keys[0]} needs images, and data={config.data.name} has none. Remove the setting.",
                code="unsupported_setting",
            )

    def unpack_arrays(self, arrays: Inputs) -> tuple[Inputs, Tensor | None]:
        """Convert the reader's `arrays` to raw rows. Also return the mask [N, C] of missing values, or None."""
        return map_tensors(arrays, torch.from_numpy), None

    @property
    def row_size(self) -> int:
        """The number of values in one raw row."""
        return self.reader.row_size

    def get_chunk_size(self, device: torch.device = CPU) -> int:
        """Return the number of rows in one inference batch on `device`."""
        value_count = VALUES_PER_GPU_CHUNK if device.type == "cuda" else VALUES_PER_CHUNK
        row_count = value_count // max(self.row_size, MIN_VALUES_PER_ROW)
        return max(MIN_ROWS_PER_CHUNK, row_count)

    # Encoding.

    def fit(self, sample: Inputs) -> dict[str, Tensor]:
        """Return the `state` that `encode` needs, computed from the raw training rows in `sample`."""
        return {}

    def encode(self, raw: Inputs) -> Inputs:
        """Convert the rows `raw` [B, ...], which are on `device`, to a network's input."""
        return map_tensors(raw, Tensor.float)

    def with_fitted_state(
        self, sample: Inputs, scaling: str = "none", group_ids: np.ndarray | None = None
    ) -> Self:
        """Return a copy whose `state` is fitted.

        Args:
            sample: Raw training rows [N, ...].
            scaling: The value of `data.scaling`.
            group_ids: The privacy group [N] of each row, for a subclass that stores quantiles.
        """
        unfitted = replace(self, scaling=scaling)
        return replace(self, state=unfitted.fit(sample), scaling=scaling)

    def to(self, device: torch.device) -> Self:
        """Return a copy that encodes on `device`."""
        state = {name: value.to(device) for name, value in self.state.items()}
        return replace(self, state=state, device=device)

    def __call__(self, raw: Inputs) -> Inputs:
        """Move `raw` to `device` and encode it. Float64 results are cast to float32, the dtype of the networks."""
        raw = map_tensors(raw, lambda tensor: move_to_device(tensor, self.device))
        return map_tensors(self.encode(raw), _downcast_float64)

    def build_batched_encoder(self, input_kinds: Sequence[Self]) -> Callable[[Inputs], Inputs]:
        """Return an encoder from raw rows [R·B, ...] to inputs [R, B, ...]. Model r uses `input_kinds[r]`."""
        model_count = len(input_kinds)

        def encode_inputs(raw: Inputs) -> Inputs:
            batch_size = len(raw) // model_count
            batches = []
            for index, input_kind in enumerate(input_kinds):
                start = index * batch_size
                batches.append(input_kind(raw[start : start + batch_size]))
            inputs = concatenate_batches(batches)
            return map_tensors(
                inputs, lambda tensor: tensor.unflatten(0, (model_count, batch_size))
            )

        return encode_inputs

    def make_dummy_batch(self, row_count: int) -> Inputs:
        """Return a network's input for `row_count` rows of zeros."""
        raw = torch.zeros(row_count, *self.reader.shape, dtype=torch.float32, device=self.device)
        return self(raw)

    @cached_property
    def input_shape(self) -> Any:
        """The shape of one input of the network, or a dict of shapes if the inputs are `Named`."""
        dummy_batch = self.make_dummy_batch(1)
        shapes = map_tensors(dummy_batch, lambda tensor: tuple(tensor.shape[1:]))
        if isinstance(shapes, Named):
            return shapes.components
        return shapes

    def compute_input_ranges(self, sample: Inputs) -> Tensor:
        """Return the range [1, ...] of each encoded feature over `sample`. It scales the adversarial step."""
        inputs = self(sample)
        if not isinstance(inputs, Tensor):
            raise UserError(
                f"Adversarial training needs inputs of one tensor, not {self.display_name}. Set adversarial to false.",
                code="unsupported_setting",
            )
        ranges = inputs.amax(0) - inputs.amin(0)
        return ranges.unsqueeze(0)

    def adapt_to_network(self, spec: Mapping[str, Any], key: str = "net") -> Self:
        """Return the encoding for the network `spec`, such as its tokenizer. `key` names its section in messages."""
        return self

    # Augmented, synthetic and corrupted inputs.

    def build_augmentation(self, config: AugmentationConfig) -> Augmentation | None:
        """Return the augmentation that `config` enables, or None."""
        return None

    def compute_synthetic_count(
        self, config: AuxiliaryConfig, inputs: Source, class_count: int
    ) -> int:
        """Return the default number of synthetic rows.

        Args:
            config: Its `synthetic_rows` is the requested number.
            inputs: The training inputs.
            class_count: The number of teacher outputs per row. Like `row_size`, it enters the memory limit.
        """
        requested_count = 1 if config.synthetic_rows is None else config.synthetic_rows
        if self.is_expensive_to_label:
            if requested_count > 1:
                return requested_count
            return min(len(inputs), MAX_EXPENSIVE_SYNTHETIC_ROWS)
        memory_limit = MAX_SYNTHETIC_VALUES // max(self.row_size, class_count)
        dataset_limit = MAX_SYNTHETIC_ROWS_PER_TRAINING_ROW * len(inputs)
        row_count = min(requested_count, memory_limit, dataset_limit)
        return max(len(inputs.sample), row_count)

    def synthesise(
        self, inputs: Source, count: int, generator: Generator, near_share: float
    ) -> Tensor | Source:
        """Return synthetic raw rows, to be used as auxiliary inputs.

        Args:
            inputs: The training inputs.
            count: The number of rows to return.
            generator: The source of all randomness.
            near_share: The fraction of rows that should stay close to the training data. The default ignores it.
        """
        return synthesize_interleaved([mix_inputs, add_noise], inputs.sample, count, generator)

    def corrupted(
        self, sample: Inputs, checks: FeatureRanges, generator: Generator
    ) -> CorruptedInputs:
        """Yield corrupted rows with their description, to test the OOD detector of a run that has no OOD set.

        Args:
            sample: In-distribution raw rows.
            checks: The ranges of the training features.
            generator: The source of all randomness.
        """
        yield "heavy noise", add_noise(sample.double, generator, strength=HEAVY_NOISE_STRENGTH)


def _downcast_float64(tensor: Tensor) -> Tensor:
    return tensor.float() if tensor.dtype == torch.float64 else tensor
