"""The data stage of an experiment: load a dataset, fit its task and its encoder, and select its auxiliary inputs."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from end2_lightning import registry
from end2_lightning.cache.keys import CacheKey, compute_code_digests, compute_digest
from end2_lightning.cache.store import Cache
from end2_lightning.config import (
    AugmentationConfig,
    AuxiliaryConfig,
    BaseDataConfig,
    DataConfig,
    ExperimentConfig,
    TrainingConfig,
    narrow_config,
)
from end2_lightning.data.batch import BatchPlan
from end2_lightning.data.benchmarks.images import MissingDatasetError
from end2_lightning.data.dataset import MAX_HELD_OUT_ROWS, AuxiliarySet, Dataset
from end2_lightning.data.input_kind import Augmentation, InputKind
from end2_lightning.data.sources import Source, as_source, take_rows
from end2_lightning.data.splitting import resolve_row_count
from end2_lightning.losses.method import Method
from end2_lightning.models.factory import Architecture
from end2_lightning.tasks.base import Task, get_task_class
from end2_lightning.tasks.label_format import apply_label_format
from end2_lightning.utils import limits
from end2_lightning.utils.errors import UserError
from end2_lightning.utils.seeds import derive_seed

SYNTHETIC_SET_NAME = "synthetic"
# The number of copies of the auxiliary inputs that the memory check allows for.
AUXILIARY_COPY_COUNT = 3
# Of inputs whose teacher outputs are expensive, one validation row is generated for this many training rows.
EXPENSIVE_ROWS_PER_HELD_OUT_ROW = 8


@dataclass(frozen=True)
class PreparedData:
    """One split of a dataset, with the task, the encoder and the cache keys that are derived from it.

    Attributes:
        config: The `data` section of the configuration.
        augmentation_config: The `augmentation` section.
        dataset: The split, as the loader function returned it.
        auxiliary_inputs: The unlabeled training inputs, of which there may be none.
        auxiliary_set: The source of `auxiliary_inputs`. Its held-out inputs replace the OOD set during validation.
        auxiliary_fraction: The value of `auxiliary.batch_share`.
        full_data: For a cross-validation fold, the data that it was split from. The fold shares its task,
            architectures and batch plans.
        miss_cost: The value of `decision.miss_cost`.
    """

    config: BaseDataConfig
    augmentation_config: AugmentationConfig
    dataset: Dataset
    auxiliary_inputs: Source
    auxiliary_set: AuxiliarySet | None = None
    auxiliary_fraction: float | None = None
    full_data: PreparedData | None = None
    miss_cost: Mapping[str, float] | None = None

    def __getstate__(self) -> dict[str, object]:
        """Omit the loader's closures, which cannot be pickled. The DDP processes need none of them."""
        evaluation_inputs = self.evaluation_inputs  # computed now, as it reads `auxiliary_set`
        state = dict(vars(self))
        state["evaluation_inputs"] = evaluation_inputs
        state["dataset"] = replace(self.dataset, load_auxiliary=None, folds=(), random_split=None)
        state["auxiliary_set"] = None
        return state

    @cached_property
    def task(self) -> Task:
        """The task, with the scale of the training targets and the misclassification costs."""
        if self.full_data is not None:
            return self.full_data.task
        labels = self.dataset.train.labels
        task_class = get_task_class(self.config.task)
        task = apply_label_format(task_class(self.dataset.classes), **self.dataset.label_format)
        task = task.fit(lambda: labels)
        miss_costs = {} if self.miss_cost is None else self.miss_cost
        return task.with_miss_costs(miss_costs, labels)

    @cached_property
    def input_kind(self) -> InputKind:
        """The dataset's input kind, fitted to the training rows."""
        sample = self.training_inputs.sample
        return self.dataset.kind.with_fitted_state(
            sample, self.config.scaling, self.sample_group_ids
        )

    @property
    def sample_group_ids(self) -> np.ndarray | None:
        """The privacy group IDs [n] or [n, K] of `training_inputs.sample`, or None if the rows are independent."""
        train = self.dataset.train
        sample_size = len(self.training_inputs.sample)
        group_ids = train.privacy_group_ids
        if group_ids is None:
            return None
        sample_indices = np.arange(sample_size) * len(train) // sample_size
        return group_ids[sample_indices]

    @property
    def auxiliary_name(self) -> str | None:
        """The name of the auxiliary set, or None if training uses no auxiliary inputs."""
        if self.auxiliary_set is None or len(self.auxiliary_inputs) == 0:
            return None
        return self.auxiliary_set.name

    @cached_property
    def training_inputs(self) -> Source:
        return as_source(self.dataset.train.inputs)

    @cached_property
    def evaluation_inputs(self) -> dict[str, Source]:
        """The inputs by split name: `test`, `val`, `val_ood` and `ood`. Empty splits are omitted."""
        inputs_by_split = {
            "test": self.dataset.test.inputs,
            "val": self.dataset.validation.inputs,
            "val_ood": None if self.auxiliary_set is None else self.auxiliary_set.held_out_inputs,
            "ood": self.dataset.ood,
        }
        sources = {}
        for split_name, inputs in inputs_by_split.items():
            if inputs is not None and len(inputs):
                sources[split_name] = as_source(inputs)
        return sources

    @property
    def transfer_inputs(self) -> dict[str, Source]:
        """The inputs on which a student imitates the teacher: `training`, and `auxiliary` if it has rows."""
        sources = {"training": self.training_inputs, "auxiliary": self.auxiliary_inputs}
        return {split_name: source for split_name, source in sources.items() if len(source)}

    def build_architecture(self, spec: Mapping[str, Any], key: str, method: Method) -> Architecture:
        """Return the network `spec` of the config section `key`, sized for these inputs and the outputs of `method`."""
        output_size = method.output_size(len(self.task.classes))
        reference_data = self if self.full_data is None else self.full_data
        return Architecture.from_data(
            spec, key, self.input_kind, reference_data.training_inputs.sample, output_size
        )

    def plan_batches(self, training_config: TrainingConfig, method: Method) -> BatchPlan:
        """Return the batch plan of `training_config`, which includes the auxiliary rows if `method` uses them."""
        if self.full_data is not None:
            return self.full_data.plan_batches(training_config, method)
        labeled_count = len(self.dataset.train)
        auxiliary_count = len(self.auxiliary_inputs) if method.uses_auxiliary else 0
        return BatchPlan.from_config(
            training_config, labeled_count, auxiliary_count, self.auxiliary_fraction
        )

    @cached_property
    def augmentation(self) -> Augmentation | None:
        return self.dataset.kind.build_augmentation(self.augmentation_config)

    @property
    def teacher_view_count(self) -> int:
        """The number of augmented views for which teacher outputs are computed. With 0, the inputs are unaugmented."""
        if self.augmentation is None or self.augmentation_config.targets != "view":
            return 0
        return self.augmentation.view_count

    def draw_view_params(self, split_name: str, view_index: int) -> Tensor | None:
        """Return the parameters [N, E] of the teacher's view `view_index` of `split_name`, or None without views."""
        if self.augmentation is None or self.teacher_view_count == 0:
            return None
        row_count = len(self.transfer_inputs[split_name])
        seed = derive_seed(self.config.seed, split_name)
        return self.augmentation.draw_params(row_count, view_index, seed)

    @cached_property
    def training_key(self) -> CacheKey:
        """The cache key of all the data that a member depends on. Its keywords are stored names."""
        train = self.dataset.train
        input_kind_class = type(self.dataset.kind)
        transforms = self.augmentation_config.fingerprint()
        # These two settings affect only the students.
        del transforms["views"]
        del transforms["targets"]
        optional_fields = {}
        if train.entity_ids is not None:
            optional_fields["entity_ids"] = train.entity_ids
        return CacheKey(
            "data",
            inputs=self.training_inputs,
            labels=train.labels,
            classes=len(self.dataset.classes),
            task=self.config.task,
            kind=registry.get_registered_name(input_kind_class),
            kind_source=compute_code_digests(input_kind_class),
            scaling=self.config.scaling,
            edits=transforms,
            split=self.dataset.split_index,
            ties=train.constraints,
            weights=train.weights,
            whole=None if self.full_data is None else self.full_data.training_key,
            **optional_fields,
        )

    @cached_property
    def evaluation_key(self) -> str:
        """The digest of the inputs and labels that models are evaluated on."""
        test = self.dataset.test
        validation = self.dataset.validation
        weights = [split.weights for split in (test, validation) if split.weights is not None]
        return compute_digest(
            self.evaluation_inputs,
            test.labels,
            validation.labels,
            test.constraints,
            validation.constraints,
            *weights,
            *self.dataset.ood_sets.items(),
        )


def select_loader_config(config: DataConfig) -> BaseDataConfig:
    """Narrow `config` to the class with which its loader function annotates its first parameter, if there is one."""
    load_dataset = registry.import_target(config._target_, "data")
    parameters = registry.list_parameters(load_dataset)
    if not parameters:
        return config
    config_class = parameters[0].annotation
    if isinstance(config_class, type) and issubclass(config_class, BaseDataConfig):
        return narrow_config(config, config_class)
    return config


def load_datasets(config: ExperimentConfig) -> list[Dataset]:
    """Call the loader function `config.data._target_`, and return a dataset for each split, with any label noise."""
    load_dataset = registry.import_target(config.data._target_, "data")
    parameter_names = [parameter.name for parameter in registry.list_parameters(load_dataset)]
    if "cache" in parameter_names:
        load_dataset = partial(load_dataset, cache=Cache(Path(config.paths.cache)))
    data_directory = Path(config.paths.data).expanduser()
    result = load_dataset(select_loader_config(config.data), data_directory)

    datasets = result if isinstance(result, list) else [result]
    if not datasets or not all(isinstance(dataset, Dataset) for dataset in datasets):
        raise UserError(
            f"data._target_={config.data._target_} must return an end2_lightning.Dataset, or a list of them.",
            code="invalid_plugin",
        )
    if not config.data.label_noise:
        return datasets
    return [
        dataset.with_label_noise(config.data.label_noise, config.data.seed) for dataset in datasets
    ]


def prepare_split(
    config: ExperimentConfig, dataset: Dataset, uses_auxiliary: bool, has_auxiliary: bool
) -> PreparedData:
    """Validate one split against the configuration, and select its auxiliary inputs.

    Args:
        config: The experiment's configuration.
        dataset: The split.
        uses_auxiliary: Whether the student's method trains on auxiliary inputs.
        has_auxiliary: Whether to load an auxiliary set at all, which validation also uses.
    """
    task_class = get_task_class(config.data.task)
    if not task_class.accepts_classes(dataset.classes):
        raise UserError(
            f"data.task={config.data.task} does not match the labels of data={config.data.name}. Remove the setting.",
            code="task_mismatch",
        )
    dataset.kind.check_config(config)

    is_enabled = config.auxiliary.source != "none" and config.auxiliary.size != 0
    trains_on_auxiliary = uses_auxiliary and is_enabled
    auxiliary_set = None
    if has_auxiliary:
        try:
            auxiliary_set = _load_auxiliary_set(config.auxiliary, dataset, config.data.seed)
        except MissingDatasetError:
            if trains_on_auxiliary:
                raise
            # Only validation needs the set, and synthetic inputs suffice for that.
            auxiliary_set = _build_synthetic_set(config.auxiliary, dataset, config.data.seed)

    if auxiliary_set is not None and trains_on_auxiliary:
        auxiliary_inputs = _take_auxiliary_inputs(config, auxiliary_set, len(dataset.train))
    else:
        auxiliary_inputs = take_rows(dataset.train.inputs, slice(0))
    return PreparedData(
        config=config.data,
        augmentation_config=config.augmentation,
        dataset=dataset,
        auxiliary_inputs=as_source(auxiliary_inputs),
        auxiliary_set=auxiliary_set,
        auxiliary_fraction=config.auxiliary.batch_share,
        miss_cost=config.decision.miss_cost,
    )


def prepare_fold(
    config: ExperimentConfig, full_data: PreparedData, fold: Dataset, ood_slice: slice
) -> PreparedData:
    """Prepare a cross-validation fold in the same way as the data that it was split from.

    Args:
        config: The experiment's configuration.
        full_data: The prepared data of all folds together.
        fold: One of `full_data.dataset.folds`.
        ood_slice: The OOD rows on which this fold is tested.
    """
    # A fold trains for fewer steps, and so needs fewer synthetic rows.
    if config.auxiliary.synthetic_rows is not None:
        synthetic_rows = math.ceil(config.evaluation.fold_steps * config.auxiliary.synthetic_rows)
        auxiliary_config = replace(config.auxiliary, synthetic_rows=synthetic_rows)
        config = replace(config, auxiliary=auxiliary_config)

    full_dataset = full_data.dataset
    dataset = replace(fold, load_auxiliary=full_dataset.load_auxiliary)
    if full_dataset.ood is not None:
        ood_inputs = take_rows(full_dataset.ood, ood_slice)
        ood_masks = {name: mask[ood_slice] for name, mask in full_dataset.ood_sets.items()}
        dataset = replace(
            dataset, ood=ood_inputs, ood_name=full_dataset.ood_name, ood_sets=ood_masks
        )

    uses_auxiliary = len(full_data.auxiliary_inputs) > 0
    has_auxiliary = full_data.auxiliary_set is not None
    fold_data = prepare_split(config, dataset, uses_auxiliary, has_auxiliary)
    return replace(fold_data, full_data=full_data)


def _load_auxiliary_set(config: AuxiliaryConfig, dataset: Dataset, seed: int) -> AuxiliarySet:
    """Return the set that `config.source` selects. A dataset without its own set gets a synthetic one."""
    if config.source == "file":
        path = Path(str(config.path)).expanduser()
        read_auxiliary_inputs = registry.import_target("auxiliary/file", "auxiliary")
        inputs = read_auxiliary_inputs(dataset, path, str(path))
        return AuxiliarySet.from_inputs(path.name, inputs, seed)
    if config.source == "synthetic" or dataset.load_auxiliary is None:
        return _build_synthetic_set(config, dataset, seed)
    return dataset.load_auxiliary()


def _build_synthetic_set(config: AuxiliaryConfig, dataset: Dataset, seed: int) -> AuxiliarySet:
    input_kind = dataset.kind
    inputs = as_source(dataset.train.inputs)
    row_count = input_kind.compute_synthetic_count(config, inputs, len(dataset.classes))
    draw_inputs = partial(input_kind.synthesise, inputs, near_share=config.near_share)
    held_out_count = MAX_HELD_OUT_ROWS
    if input_kind.is_expensive_to_label:
        held_out_count = min(row_count // EXPENSIVE_ROWS_PER_HELD_OUT_ROW + 1, MAX_HELD_OUT_ROWS)
    return AuxiliarySet.from_generator(
        SYNTHETIC_SET_NAME, row_count, draw_inputs, seed, held_out_count
    )


def _take_auxiliary_inputs(
    config: ExperimentConfig, auxiliary_set: AuxiliarySet, labeled_count: int
) -> Tensor | Source:
    """Return the `auxiliary.size` inputs of `auxiliary_set` that join `labeled_count` training rows."""
    row_count = auxiliary_set.size
    if config.auxiliary.size is not None:
        row_count = resolve_row_count(config.auxiliary.size, auxiliary_set.size)
    elif auxiliary_set.name == SYNTHETIC_SET_NAME:
        # Rows that the student would never draw need no teacher outputs.
        plan = BatchPlan.from_config(
            config.model, labeled_count, row_count, config.auxiliary.batch_share
        )
        draw_count = plan.epoch_count * plan.passes_per_epoch * plan.auxiliary_count
        row_count = min(row_count, draw_count)

    if isinstance(auxiliary_set.held_out_inputs, Tensor):
        bytes_per_row = auxiliary_set.held_out_inputs[:1].nbytes
        required_bytes = AUXILIARY_COPY_COUNT * row_count * bytes_per_row
        limits.check_memory(required_bytes, "The auxiliary set", "Lower auxiliary.size.")
    return auxiliary_set.take_inputs(row_count)
