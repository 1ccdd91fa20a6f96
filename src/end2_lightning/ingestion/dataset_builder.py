"""`build_dataset`, which converts a user's labeled rows to a `Dataset`, whether they come from files or objects.

The rows are split before the reader is fitted, so that no preprocessing depends on the validation or the test rows.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from end2_lightning.config import UserDataConfig
from end2_lightning.data.dataset import Dataset, Labelled
from end2_lightning.data.input_kind import InputKind
from end2_lightning.data.sources import Source, take_rows
from end2_lightning.data.splitting import Splitter
from end2_lightning.ingestion.duplicates import DuplicateIndex
from end2_lightning.ingestion.entity_ids import collect_entity_ids
from end2_lightning.ingestion.ingestor import FittedInputs
from end2_lightning.ingestion.label_reader import create_label_reader
from end2_lightning.ingestion.modalities import create_ingestor, read_inputs
from end2_lightning.ingestion.partition import (
    DEFAULT_TEST_FRACTION,
    IndexSplit,
    Partition,
    Partitioner,
    has_timestamps,
)
from end2_lightning.ingestion.raw_dataset import RawDataset
from end2_lightning.ingestion.row_weights import read_sample_weights
from end2_lightning.ingestion.split_constraints import SplitRequirements, find_split_requirements
from end2_lightning.ingestion.split_verification import (
    USER_HOLDOUT_DESCRIPTION,
    check_holdout_rows,
    constrain_holdout_rows,
    describe_holdout,
    mark_unseen_rows,
)
from end2_lightning.tabular.preprocessing import EmbedFunction
from end2_lightning.tabular.table import Table
from end2_lightning.tabular.target_statistics import compute_encoding_targets
from end2_lightning.tasks.base import Task
from end2_lightning.tasks.label_format import get_label_format
from end2_lightning.utils import diagnostics
from end2_lightning.utils.errors import UserError
from end2_lightning.utils.sample_weights import get_weights_or_ones

#: A random split is evaluated for comparison only if grouping removes more than this fraction of the independent rows.
MIN_GROUPED_FRACTION = 0.1

#: Reads a user's test or validation rows, with the input kind and the task that were fitted to the training rows.
HoldoutReader = Callable[[InputKind, Task], RawDataset]


@dataclass(frozen=True)
class SplitInputs:
    """The optional inputs that a user provides in addition to the N training rows.

    Attributes:
        read_test: Reads the test rows.
        read_validation: Reads the validation rows.
        group_ids: The entity [N] of each row.
        fold_ids: The cross-validation fold [N] of each row.
        weights: The sample weight [N] of each row.
    """

    read_test: HoldoutReader | None = None
    read_validation: HoldoutReader | None = None
    group_ids: np.ndarray | None = None
    fold_ids: np.ndarray | None = None
    weights: np.ndarray | None = None


def build_dataset(
    input_kind: InputKind,
    raw_dataset: RawDataset,
    task: Task,
    config: UserDataConfig,
    split_inputs: SplitInputs,
    embed: EmbedFunction | None = None,
) -> tuple[Dataset, Tensor | Source]:
    """Split the rows, fit the reader to the training rows, and read every split with it.

    Unless `config` asks for a validation set, the rows are cross-validated: all of them train the saved model, and each
    fold is tested on a model of the other folds.

    Args:
        input_kind: The input kind, with a reader that is not fitted yet.
        raw_dataset: The N rows of the training file.
        task: The task, with its classes.
        config: The keys under `data`.
        split_inputs: The user's held-out files, groups, folds and weights.
        embed: A pretrained encoder for a table's text columns.

    Returns:
        The dataset, and the raw inputs [N, ...] of all rows of `raw_dataset`.
    """
    if not config.plain_classes:
        create_label_reader(task).check_task_choice(raw_dataset)

    usable_rows = _select_usable_rows(raw_dataset, task, config, split_inputs.weights)
    duplicate_index = create_ingestor(input_kind).find_duplicates(raw_dataset, config)
    usable_rows, requirements = _add_constraints(
        usable_rows, duplicate_index, input_kind, raw_dataset, task, config, split_inputs
    )

    partitioner = Partitioner(
        usable_rows,
        requirements,
        task,
        config,
        has_test_file=split_inputs.read_test is not None,
        has_validation_file=split_inputs.read_validation is not None,
        user_fold_ids=split_inputs.fold_ids,
    )
    partition = partitioner.split_rows()

    fitted = create_ingestor(input_kind).fit(raw_dataset, partition.train, task, config, embed)
    assembler = _DatasetAssembler(
        raw_dataset,
        usable_rows,
        duplicate_index,
        fitted,
        task,
        config,
        is_reader_changed=fitted.input_kind is not input_kind,
    )
    dataset = assembler.create_dataset(partition, split_inputs)
    if config.ood:
        dataset = dataset.with_ood_sets(_read_ood_sets(fitted.input_kind, config.ood))
    return dataset, fitted.inputs


@dataclass(frozen=True)
class _DatasetAssembler:
    """Creates the `Dataset` of a partition, after the reader has been fitted.

    Attributes:
        raw_dataset: The N rows of the training file.
        usable_rows: The rows that were partitioned, with their constraints.
        duplicate_index: The index of `raw_dataset` from before the fit.
        fitted: The fitted input kind, and the inputs of `raw_dataset`.
        task: The task, with its classes.
        config: The keys under `data`.
        is_reader_changed: Whether fitting changed the reader, which makes the hashes in `duplicate_index` stale.
    """

    raw_dataset: RawDataset
    usable_rows: Labelled
    duplicate_index: DuplicateIndex
    fitted: FittedInputs
    task: Task
    config: UserDataConfig
    is_reader_changed: bool

    def create_dataset(self, partition: Partition, split_inputs: SplitInputs) -> Dataset:
        """Return the dataset of `partition`, in which the files of `split_inputs` replace the held-out rows."""
        train = self._attach_inputs(partition.train)
        validation = self._attach_inputs(partition.validation)
        test = self._attach_inputs(partition.test)
        file_row_counts = {"train": self.raw_dataset.row_count}
        tested_file = self.raw_dataset

        if split_inputs.read_validation:
            validation_file = split_inputs.read_validation(self.fitted.input_kind, self.task)
            validation = self._encode_holdout_file(validation_file, "data.validation")
        if split_inputs.read_test:
            test_file = split_inputs.read_test(self.fitted.input_kind, self.task)
            argument_name = "data.test" if self.config.path else "x_test"
            test = self._encode_holdout_file(test_file, argument_name)
            file_row_counts["test"] = test_file.row_count
            if len(test):
                tested_file = test_file
        if not len(test) and not partition.folds:
            raise UserError(
                "No test rows remain. Increase data.test_size, or set data.test.",
                code="too_few_rows",
            )

        dataset = Dataset(
            self.task.classes,
            train,
            validation,
            test,
            file_row_counts=file_row_counts,
            kind=self.fitted.input_kind,
            folds=[self._create_fold(train, fold) for fold in partition.folds],
            is_user_data=True,
            row_numbers=torch.from_numpy(tested_file.get_row_numbers()),
            label_format=get_label_format(self.task),
        )
        if split_inputs.read_test:
            return replace(dataset, holdout_description=USER_HOLDOUT_DESCRIPTION)
        return replace(
            dataset,
            holdout_description=self._describe_tested_rows(dataset, partition.folds),
            random_split=self._create_random_split(train),
        )

    def _attach_inputs(self, split: Labelled) -> Labelled:
        """Return `split` with the fitted inputs of its rows."""
        assert split.row_indices is not None
        return replace(split, inputs=take_rows(self.fitted.inputs, split.row_indices))

    def _create_fold(self, train: Labelled, fold: IndexSplit) -> Dataset:
        """Return the dataset of one `fold` of `train`. Its held-out rows are both its validation and its test rows."""
        train_count = len(fold.train_indices)
        fold_rows = train[torch.cat([fold.train_indices, fold.held_out_indices])]
        fold_inputs = self.fitted.compute_fold_inputs(fold_rows, train_count)
        fold_rows = replace(fold_rows, inputs=fold_inputs)

        held_out = fold_rows[train_count:]
        if held_out.constraints:
            # The partition has already removed the duplicates that must not be scored.
            constraints = replace(held_out.constraints, is_duplicate=None)
            held_out = replace(held_out, constraints=constraints)

        return Dataset(
            self.task.classes,
            fold_rows[:train_count],
            held_out,
            held_out,
            file_row_counts={"train": self.raw_dataset.row_count},
            kind=self.fitted.input_kind,
        )

    def _create_random_split(self, train: Labelled) -> Dataset | None:
        """Return an unconstrained split of `train` to compare with, or None if the constraints barely matter."""
        constraints = self.usable_rows.constraints
        if constraints is None:
            return None
        group_count = len(constraints.group_ids.unique())
        is_grouped = group_count < (1 - MIN_GROUPED_FRACTION) * len(self.usable_rows)
        if not is_grouped and not has_timestamps(self.usable_rows):
            return None

        splitter = Splitter(len(train))
        train_indices, test_indices = splitter.split_randomly(
            DEFAULT_TEST_FRACTION, self.config.seed, "random split"
        )
        unconstrained_train = replace(train, constraints=None)
        return self._create_fold(unconstrained_train, IndexSplit(train_indices, test_indices))

    def _describe_tested_rows(self, dataset: Dataset, folds: list[IndexSplit]) -> str:
        """Describe the test rows of `dataset` or, if it has none, the held-out rows of `folds`."""
        tested_rows = dataset.test
        if not len(tested_rows):
            held_out_indices = torch.cat([fold.held_out_indices for fold in folds])
            tested_rows = dataset.train[held_out_indices]
        return describe_holdout(
            tested_rows.constraints, self.usable_rows.constraints, self.duplicate_index
        )

    def _encode_holdout_file(self, holdout_file: RawDataset, argument_name: str) -> Labelled:
        """Return the unseen rows of `holdout_file`, which the user passed as `argument_name`."""
        config = self.config
        source_name = holdout_file.inputs_source_name
        ingestor = create_ingestor(self.fitted.input_kind)
        training_index = self.duplicate_index
        if self.is_reader_changed:
            training_index = ingestor.find_duplicates(self.raw_dataset, config)

        label_reader = create_label_reader(self.task)
        labels = label_reader.to_tensor(holdout_file.labels, holdout_file.labels_source_name)
        label_reader.check_test_labels(labels, holdout_file)

        row_indices = torch.from_numpy(holdout_file.labeled_indices)
        inputs = ingestor.read_inputs(holdout_file.inputs, source_name)
        if len(row_indices) != len(inputs):
            inputs = take_rows(inputs, row_indices)
        holdout_index = ingestor.find_duplicates(holdout_file, config)
        weights = read_sample_weights(holdout_file, config.weight)
        holdout = Labelled(inputs, labels, row_indices, weights=weights)

        is_unseen = mark_unseen_rows(
            holdout_file.labeled_indices,
            holdout_index,
            self.usable_rows,
            training_index,
            config,
            source_name,
            argument_name,
        )
        has_weight = get_weights_or_ones(weights, len(holdout)) > 0
        is_scored = torch.from_numpy(is_unseen) & has_weight
        if not is_scored.all():
            holdout = holdout[is_scored.nonzero()[:, 0]]

        train_constraints = self.usable_rows.constraints
        holdout = constrain_holdout_rows(holdout, holdout_index, train_constraints)
        check_holdout_rows(
            holdout, holdout_index, training_index, train_constraints, config, source_name
        )
        return holdout


def _select_usable_rows(
    raw_dataset: RawDataset,
    task: Task,
    config: UserDataConfig,
    user_weights: np.ndarray | None,
) -> Labelled:
    """Return the rows with a usable label and a positive weight. Their inputs are their indices, as placeholders."""
    row_indices = torch.from_numpy(raw_dataset.labeled_indices)
    weights = read_sample_weights(raw_dataset, config.weight, user_weights)
    label_reader = create_label_reader(task)
    labels = label_reader.to_tensor(raw_dataset.labels, raw_dataset.labels_source_name)
    labeled_rows = Labelled(row_indices, labels, row_indices, weights=weights)

    is_usable = label_reader.select_usable_rows(
        labeled_rows.labels, raw_dataset, config.keep_wild_targets
    )
    has_weight = get_weights_or_ones(weights, len(labeled_rows)) > 0
    return labeled_rows[is_usable & has_weight]


def _add_constraints(
    dataset: Labelled,
    duplicate_index: DuplicateIndex,
    input_kind: InputKind,
    raw_dataset: RawDataset,
    task: Task,
    config: UserDataConfig,
    split_inputs: SplitInputs,
) -> tuple[Labelled, SplitRequirements]:
    """Return `dataset` with its split constraints and entity IDs, and the requirements to verify its splits by."""

    def read_test_table() -> Table | None:
        if split_inputs.read_test is None:
            return None
        # Only a fitted reader can open the test file. The final fit reports the findings of this provisional one.
        with diagnostics.suppress_findings():
            fitted = create_ingestor(input_kind).fit(raw_dataset, dataset, task, config)
            test_file = split_inputs.read_test(fitted.input_kind, task)
            test_index = create_ingestor(fitted.input_kind).find_duplicates(test_file, config)
        return test_index.table

    assert dataset.row_indices is not None
    row_indices = dataset.row_indices.numpy()
    strata = create_label_reader(task).get_strata(dataset.labels)
    class_ids = None if strata is None else strata.numpy()
    targets = compute_encoding_targets(task, dataset.labels)
    user_group_ids = split_inputs.group_ids

    requirements = find_split_requirements(
        duplicate_index, row_indices, targets, config, user_group_ids, class_ids, read_test_table
    )
    constraints = requirements.constraints
    entity_ids = collect_entity_ids(
        duplicate_index, row_indices, config, user_group_ids, constraints
    )
    return replace(dataset, constraints=constraints, entity_ids=entity_ids), requirements


def _read_ood_sets(input_kind: InputKind, ood_paths: str | list[str]) -> dict[str, Tensor | Source]:
    """Return the inputs in each of `ood_paths` by file name, which includes the parent directory if names collide."""
    if not isinstance(ood_paths, list):
        ood_paths = [ood_paths]
    paths = [Path(path) for path in ood_paths]
    has_unique_names = len({path.name for path in paths}) == len(paths)

    ood_sets = {}
    for path in paths:
        name = path.name
        if not has_unique_names:
            name = f"{path.parent.name}/{path.name}"
        ood_sets[name] = read_inputs(input_kind, path)
    return ood_sets
