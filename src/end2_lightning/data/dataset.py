"""The containers that a dataset's loader function returns: `Dataset`, `Labelled` and `AuxiliarySet`."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, TypedDict, cast

import numpy as np
import torch
from torch import Tensor

from end2_lightning.data.input_kind import InputKind
from end2_lightning.data.kind_inference import infer_kind_from_shape
from end2_lightning.data.reader import create_reader
from end2_lightning.data.sources import Source, as_source, concatenate_sources, take_rows
from end2_lightning.data.splitting import SplitConstraints, Splitter
from end2_lightning.utils.errors import UserError
from end2_lightning.utils.seeds import create_generator

#: The maximum number of auxiliary rows that are held out for validation.
MAX_HELD_OUT_ROWS = 1000
# Of a user's or a benchmark's auxiliary rows, one in this many is held out.
ROWS_PER_HELD_OUT_ROW = 10


@dataclass(frozen=True)
class Labelled:
    """Raw inputs with their labels. Indexing selects rows.

    >>> points = Labelled(torch.zeros(10, 2), torch.arange(10) % 2)
    >>> len(points[:8]), points[8:].labels.tolist()
    (8, [0, 1])

    Attributes:
        inputs: [N, ...], as a tensor or a `Source`.
        labels: Class indices or float64 targets [N].
        row_indices: [N], each row's index in its file, to look up precomputed teacher outputs.
        constraints: The dependencies between rows that every split must respect, if there are any.
        weights: The sample weights [N].
        entity_ids: [N, K], further entities that the privacy thresholds count, though a split may separate their rows.
    """

    inputs: Tensor | Source
    labels: Tensor
    row_indices: Tensor | None = None
    constraints: SplitConstraints | None = None
    weights: Tensor | None = None
    entity_ids: Tensor | None = None

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: Tensor | slice) -> Labelled:
        def select_rows(values: Tensor | None) -> Tensor | None:
            return None if values is None else values[index]

        return Labelled(
            inputs=take_rows(self.inputs, index),
            labels=self.labels[index],
            row_indices=select_rows(self.row_indices),
            constraints=None if self.constraints is None else self.constraints[index],
            weights=select_rows(self.weights),
            entity_ids=select_rows(self.entity_ids),
        )

    @staticmethod
    def concatenate(datasets: Sequence[Labelled]) -> Labelled:
        """Return the rows of `datasets` in order. All must come from one file."""
        if len(datasets) == 1:
            return datasets[0]
        return Labelled(
            inputs=concatenate_sources([as_source(dataset.inputs) for dataset in datasets]),
            labels=torch.cat([dataset.labels for dataset in datasets]),
            row_indices=_concatenate_optional([dataset.row_indices for dataset in datasets]),
            constraints=_concatenate_constraints(datasets),
            weights=_concatenate_optional([dataset.weights for dataset in datasets]),
            entity_ids=_concatenate_optional([dataset.entity_ids for dataset in datasets]),
        )

    @property
    def privacy_group_ids(self) -> np.ndarray | None:
        """The group IDs [N] or [N, K] that `utils.privacy` counts, or None if every row is a separate entity."""
        if self.constraints is None:
            return None if self.entity_ids is None else self.entity_ids.numpy()
        group_ids = self.constraints.group_ids
        if self.entity_ids is not None:
            group_ids = torch.column_stack([self.entity_ids, group_ids])
        return group_ids.numpy()

    @property
    def splitter(self) -> Splitter:
        """The `Splitter` of these rows, which respects `constraints`."""
        return Splitter(len(self), self.constraints)

    def split_randomly(
        self, size: int | float, seed: int, purpose: str
    ) -> tuple[Labelled, Labelled]:
        """Return the remaining rows and a random sample of `size`, drawn from the stream of `seed` and `purpose`."""
        remaining_indices, sampled_indices = self.splitter.split_randomly(size, seed, purpose)
        return self[remaining_indices], self[sampled_indices]


def _concatenate_optional(tensors: Sequence[Tensor | None]) -> Tensor | None:
    """Concatenate `tensors`, which are either all present or all None."""
    if tensors[0] is None:
        return None
    return torch.cat(cast(list[Tensor], tensors))


def _concatenate_constraints(datasets: Sequence[Labelled]) -> SplitConstraints | None:
    all_constraints = [
        dataset.constraints for dataset in datasets if dataset.constraints is not None
    ]
    if not all_constraints:
        return None
    group_ids = torch.cat([constraints.group_ids for constraints in all_constraints])
    timestamps = _concatenate_optional([constraints.timestamps for constraints in all_constraints])
    return replace(all_constraints[0], group_ids=group_ids, timestamps=timestamps)


@dataclass(frozen=True)
class AuxiliarySet:
    """Unlabeled inputs on which a student also imitates its teacher.

    Attributes:
        name: The set's name in messages and reports.
        size: The number of inputs that are available for training.
        take_inputs: Takes a count n, and returns the first n training inputs.
        held_out_inputs: Inputs that replace the OOD set during validation.
        row_indices: For a set from a file, the file's row of each training input and then of each held-out input.
    """

    name: str
    size: int
    take_inputs: Callable[[int], Tensor | Source]
    held_out_inputs: Tensor | Source
    row_indices: Tensor | None = None

    @classmethod
    def from_generator(
        cls,
        name: str,
        size: int,
        draw_inputs: Callable[[int, torch.Generator], Tensor | Source],
        seed: int,
        max_held_out_rows: int = MAX_HELD_OUT_ROWS,
    ) -> AuxiliarySet:
        """Return a set whose training inputs are generated on demand. A count below `size` selects a prefix.

        Args:
            name: The set's name.
            size: The default number of training inputs.
            draw_inputs: Takes a count and a generator, and returns that many inputs.
            seed: Seeds the generators.
            max_held_out_rows: The maximum number of additional inputs that are generated for validation.
        """

        def take_inputs(count: int) -> Tensor | Source:
            generator = create_generator(seed, "auxiliary")
            inputs = draw_inputs(max(count, size), generator)
            return take_rows(inputs, slice(count))

        held_out_generator = create_generator(seed, "held-back auxiliary")
        held_out_inputs = draw_inputs(min(size, max_held_out_rows), held_out_generator)
        return cls(name, size, take_inputs, held_out_inputs)

    @classmethod
    def from_inputs(cls, name: str, inputs: Tensor | Source, seed: int) -> AuxiliarySet:
        """Return the set `name` of `inputs`. A tenth of them, up to `MAX_HELD_OUT_ROWS`, is held out by `seed`."""
        row_count = len(inputs)
        if row_count < 2:
            raise UserError(
                f"{name} has a single auxiliary row; expected at least 2, as some are held out for validation.",
                code="too_few_rows",
            )
        held_out_count = max(row_count // ROWS_PER_HELD_OUT_ROW, 1)
        held_out_count = min(held_out_count, MAX_HELD_OUT_ROWS)
        size = row_count - held_out_count
        held_out_indices, training_indices = Splitter(row_count).split_randomly(
            size, seed, "auxiliary"
        )

        def take_inputs(count: int) -> Tensor | Source:
            if count > size:
                raise UserError(
                    f"auxiliary.size={count} exceeds the rows of {name}. Use at most auxiliary.size={size}.",
                    code="too_few_rows",
                )
            return take_rows(inputs, training_indices[:count])

        held_out_inputs = take_rows(inputs, held_out_indices)
        row_indices = torch.cat([training_indices, held_out_indices])
        return cls(name, size, take_inputs, held_out_inputs, row_indices)


@dataclass(frozen=True)
class Dataset:
    """One train/validation/test split of a dataset. A loader function returns one, or a list for several splits.

    >>> points = Labelled(torch.zeros(10, 2), torch.arange(10) % 2)
    >>> Dataset(["even", "odd"], points[:6], points[6:8], points[8:]).kind.display_name
    'rows'

    Attributes:
        classes: The class names, or an empty list for regression.
        train: The training rows.
        validation: The validation rows, of which there may be none.
        test: The test rows.
        ood: Out-of-distribution inputs. The constructor also accepts a dict of several sets, which it concatenates.
        ood_name: The name of `ood` in the report.
        load_auxiliary: Returns the dataset's own auxiliary set. Without it, auxiliary inputs are synthetic.
        map_extent: The uncertainty maps of 1-D and 2-D data span ± this value, and by default the training rows.
        split_index: The index of this split, if the dataset has several.
        file_row_counts: The number of rows in the training file, and in the test file if there is one.
        kind: An `InputKind`. The constructor also accepts its class, and by default infers it from the inputs' shape.
        folds: The cross-validation folds of the training rows. Each has its held-out rows as both its validation and
            its test rows.
        is_user_data: Whether the rows come from a user's files or objects, and were split by `ingestion`. A model of
            them gets a decision rule, a drift reference and column importances.
        holdout_description: For user data, a phrase that says how the test rows relate to the training rows, such as
            "rows drawn at random".
        row_numbers: The number by which messages refer to each row of the file that the test rows come from.
        random_split: A split that ignores the constraints, to measure how optimistic its metrics would be.
        ood_sets: For several OOD sets, the mask [N] of each one's rows in `ood`.
        label_format: The result of `get_label_format` with which the training labels were read.
    """

    classes: list[Any]
    train: Labelled
    validation: Labelled
    test: Labelled
    ood: Tensor | Source | None = None
    ood_name: str | None = None
    load_auxiliary: Callable[[], AuxiliarySet] | None = None
    map_extent: float | None = None
    split_index: int | None = None
    file_row_counts: dict[str, int] = field(default_factory=dict)
    kind: InputKind = field(default=cast(InputKind, None))  # `__post_init__` replaces the default
    folds: Sequence[Dataset] = ()
    is_user_data: bool = False
    holdout_description: str | None = None
    row_numbers: Tensor | None = None
    random_split: Dataset | None = None
    ood_sets: Mapping[str, Tensor] = field(default_factory=dict)
    label_format: Mapping[str, Any] = field(default_factory=dict)

    # The constructor accepts more types for `ood` and `kind` than the attributes hold.
    if TYPE_CHECKING:

        def __init__(
            self,
            classes: list[Any],
            train: Labelled,
            validation: Labelled,
            test: Labelled,
            ood: Tensor | Source | Mapping[str, Tensor | Source] | None = ...,
            ood_name: str | None = ...,
            load_auxiliary: Callable[[], AuxiliarySet] | None = ...,
            map_extent: float | None = ...,
            split_index: int | None = ...,
            file_row_counts: dict[str, int] = ...,
            kind: InputKind | type[InputKind] | None = ...,
            folds: Sequence[Dataset] = ...,
            is_user_data: bool = ...,
            holdout_description: str | None = ...,
            row_numbers: Tensor | None = ...,
            random_split: Dataset | None = ...,
            ood_sets: Mapping[str, Tensor] = ...,
            label_format: Mapping[str, Any] = ...,
        ) -> None: ...

    def __post_init__(self) -> None:
        input_kind = _resolve_input_kind(self.kind, self.train.inputs)
        object.__setattr__(self, "kind", input_kind)
        if isinstance(self.ood, Mapping):
            for name, value in _concatenate_ood_sets(self.ood).items():
                object.__setattr__(self, name, value)

    def with_ood_sets(self, inputs_by_name: Mapping[str, Tensor | Source]) -> Dataset:
        """Return a copy whose OOD inputs are the sets in `inputs_by_name`, concatenated in order."""
        return replace(self, **_concatenate_ood_sets(inputs_by_name))

    def with_label_noise(self, fraction: float, seed: int) -> Dataset:
        """Return a copy in which `fraction` of the training rows, drawn by `seed`, have the label of a random row."""
        labels = self.train.labels.clone()
        _, noisy_indices = self.train.splitter.split_randomly(float(fraction), seed, "label noise")
        generator = create_generator(seed, "noisy labels")
        source_indices = torch.randint(len(labels), noisy_indices.shape, generator=generator)
        labels[noisy_indices] = labels[source_indices]
        train = replace(self.train, labels=labels)
        folds = [fold.with_label_noise(fraction, seed) for fold in self.folds]
        return replace(self, train=train, folds=folds)


def _resolve_input_kind(
    input_kind: InputKind | type[InputKind] | None, inputs: Tensor | Source
) -> InputKind:
    """Return `input_kind` as an instance for the training `inputs`. For None, it is inferred from their shape."""
    if isinstance(input_kind, InputKind):
        return input_kind
    shape = tuple(inputs.shape[1:])
    if input_kind is None:
        return infer_kind_from_shape(shape)
    return input_kind(create_reader("reader/arrays", shape))


class _OODFields(TypedDict):
    ood: Tensor | Source
    ood_name: str
    ood_sets: dict[str, Tensor]


def _concatenate_ood_sets(inputs_by_name: Mapping[str, Tensor | Source]) -> _OODFields:
    """Return the fields of a `Dataset` whose OOD inputs are the sets in `inputs_by_name`."""
    sources = [as_source(inputs) for inputs in inputs_by_name.values()]
    combined_source = concatenate_sources(sources)
    masks = {}
    if len(sources) > 1:
        set_sizes = torch.tensor([len(source) for source in sources])
        set_indices = torch.repeat_interleave(set_sizes)
        for index, name in enumerate(inputs_by_name):
            masks[name] = set_indices == index
    are_tensors = all(isinstance(inputs, Tensor) for inputs in inputs_by_name.values())
    return _OODFields(
        ood=combined_source.sample if are_tensors else combined_source,
        ood_name=" and ".join(inputs_by_name),
        ood_sets=masks,
    )
