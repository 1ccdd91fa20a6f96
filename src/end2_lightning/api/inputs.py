"""Convert the in-memory arguments of `distill` and of an estimator's `fit` to a `Dataset`."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from end2_lightning.api.member_labels import infer_member_labels
from end2_lightning.api.modalities import DISTILL_OVERRIDES, synthesize_member_inputs
from end2_lightning.api.row_values import encode_row_ids, validate_row_values
from end2_lightning.config import DataConfig, ExperimentConfig, TableDataConfig, UserDataConfig
from end2_lightning.data.dataset import MAX_HELD_OUT_ROWS, AuxiliarySet, Dataset
from end2_lightning.data.input_kind import InputKind
from end2_lightning.data.member_adapters import (
    MAX_SAMPLE_ROWS,
    SEPARATE_MEMBERS_HINT,
    UserEnsembleAdapter,
)
from end2_lightning.data.preparation import select_loader_config
from end2_lightning.data.reader import select_user_rows
from end2_lightning.data.sources import Source, as_source, take_rows
from end2_lightning.data.torch_datasets import MapDatasetAdapter
from end2_lightning.ingestion.auxiliary_inputs import read_auxiliary_inputs
from end2_lightning.ingestion.dataset_builder import SplitInputs, build_dataset
from end2_lightning.ingestion.input_hashes import mark_shared_rows
from end2_lightning.ingestion.label_reader import create_label_reader
from end2_lightning.ingestion.modalities import read_inputs
from end2_lightning.ingestion.modality_inference import prepare_in_memory_inputs
from end2_lightning.ingestion.raw_dataset import RawDataset
from end2_lightning.ingestion.table_ingestor import attach_target_column
from end2_lightning.integrations.precomputed_ensemble import PrecomputedOutputs
from end2_lightning.integrations.transformers_models import adapt_transformers_members
from end2_lightning.pretrained.text_embeddings import create_embedding_function
from end2_lightning.tabular.input_kind import TableKind
from end2_lightning.tasks.base import Task, get_task_class
from end2_lightning.training.hardware import Hardware
from end2_lightning.utils import diagnostics
from end2_lightning.utils.errors import UserError
from end2_lightning.utils.seeds import create_generator

# The argument of `distill` that holds the labels of each input argument.
LABEL_ARGUMENTS = {"x": "y", "x_test": "y_test"}
# The key of each input argument in `PrecomputedOutputs.arrays`.
SPLIT_NAMES = {"x": "train", "x_test": "test", "x_ood": "ood", "x_auxiliary": "auxiliary"}
# The tolerated excess probability of outputs that match no label. If several members are concatenated into one output
# vector, those outputs get at least 1/2.
MAX_UNLABELED_MASS = 1 / 3
MIN_SYNTHETIC_ROW_COUNT = 2
# The keys under `data` that name a file of labeled rows.
LABELED_FILE_KEYS = ("path", "test", "validation")


class DistillInputs:
    """The validated data arguments of `distill`, for N training rows.

    Args:
        inputs: The arguments x, x_test, x_ood and x_auxiliary, by name. All but x may be None.
        labels: The arguments y and y_test, by name. Each may be None.
        groups: The group [N] of each training row, or None.
        folds: The cross-validation fold [N] of each training row, or None.
        weights: The weight [N] of each training row, or None.
        classes: The candidate classes of a zero-shot member, besides the labels.

    Attributes:
        input_kind: The input kind of x.
        inputs: The inputs that are not None, in the form that the members take.
        labels: The labels of those of x and x_test that have any, by the name of the input argument.
        group_ids: `groups` as integers from 0.
        fold_ids: `folds` as integers from 0.
    """

    def __init__(
        self,
        inputs: Mapping[str, Any],
        labels: Mapping[str, Any],
        groups: Any,
        folds: Any,
        weights: Any,
        classes: Sequence[str] = (),
    ) -> None:
        present_inputs = {name: value for name, value in inputs.items() if value is not None}
        self.input_kind, self.inputs = prepare_in_memory_inputs(present_inputs)
        self.classes = [classes] if isinstance(classes, str) else list(classes)

        self.labels: dict[str, np.ndarray] = {}
        for inputs_name, labels_name in LABEL_ARGUMENTS.items():
            split_inputs = self.inputs.get(inputs_name)
            split_labels = labels[labels_name]
            if (
                split_labels is None
                and isinstance(split_inputs, MapDatasetAdapter)
                and split_inputs.has_labels
            ):
                _, split_labels = split_inputs.digest_and_labels
            if split_labels is not None:
                self.labels[inputs_name] = validate_row_values(
                    split_labels, split_inputs, labels_name, inputs_name
                )

        x = self.inputs["x"]
        self.group_ids = encode_row_ids(groups, x, "groups", "x")
        self.fold_ids = encode_row_ids(folds, x, "folds", "x")
        self.weights = (
            None if weights is None else validate_row_values(weights, x, "sample_weight", "x")
        )
        if self.fold_ids is not None and not (self.fold_ids.any() and "x" in self.labels):
            raise UserError(
                "folds needs y, and at least two folds. Pass both, or leave it out.",
                code="invalid_value",
            )

    def get_implied_overrides(self) -> list[str]:
        """Return the overrides that the modality implies. Outlier targets are kept, as the members trained on them."""
        modality_overrides = DISTILL_OVERRIDES[self.input_kind.modality]
        return [*modality_overrides, "data.keep_wild_targets=true", "data.plain_classes=true"]

    def adapt_config(self, config: ExperimentConfig) -> ExperimentConfig:
        """Return `config` without the features that need absent labels, and with this object's auxiliary set.

        Raises:
            UserError: If `model.label_weight` is set and there are no training labels.
        """
        has_training_labels = "x" in self.labels
        if config.model.label_weight and not has_training_labels:
            raise UserError(
                f"model.label_weight={config.model.label_weight:g} needs labels. Pass y, or leave it out.",
                code="missing_labels",
            )
        test_inputs_name = "x_test" if "x_test" in self.inputs else "x"
        has_auxiliary = "x_auxiliary" in self.inputs or config.auxiliary.source != "none"
        return replace(
            config,
            data=config.data.with_validation_split(),
            evaluation=replace(config.evaluation, labels=test_inputs_name in self.labels),
            control=config.control and has_training_labels,
            auxiliary=replace(config.auxiliary, source="own" if has_auxiliary else "none"),
        )

    def compute_teacher_outputs(
        self, ensemble: Any, output_type: str, config: ExperimentConfig
    ) -> tuple[Dataset, PrecomputedOutputs]:
        """Run the user's members on all inputs.

        Args:
            ensemble: The `members` argument of `distill`.
            output_type: Whether torch modules return "logits" or "probabilities".
            config: The result of `adapt_config`.

        Returns:
            The dataset, and the members' outputs [N, M, K] for each input argument.
        """
        task = get_task_class(config.data.task)()
        all_labels = []
        for labels in self.labels.values():
            all_labels += labels.tolist()
        sample_inputs, sample_labels = self._sample_training_rows()
        device = Hardware.from_config(config.trainer).device
        adapted_ensemble = adapt_transformers_members(
            ensemble, {*all_labels, *self.classes}, device
        )
        members = UserEnsembleAdapter(
            adapted_ensemble, sample_inputs, sample_labels, task, output_type
        )
        self._check_zero_shot_classes(members)

        outputs = {
            name: _compute_member_outputs(members, inputs) for name, inputs in self.inputs.items()
        }
        if "x" in self.labels and not members.classes:
            classes, _ = infer_member_labels(task, outputs["x"], [], all_labels)
            _check_output_count(classes, outputs["x"], all_labels)
        dataset, raw_inputs = self._build_dataset(
            task, outputs, members.classes, all_labels, config
        )

        if config.auxiliary.source != "none":
            if "x_auxiliary" in self.inputs:
                auxiliary_name = "x_auxiliary"
                raw_auxiliary = read_auxiliary_inputs(
                    dataset, self.inputs["x_auxiliary"], "x_auxiliary"
                )
            else:
                auxiliary_name = "synthetic"
                member_inputs, raw_auxiliary = _synthesize_inputs(
                    dataset, sample_inputs, as_source(raw_inputs), config
                )
                outputs["x_auxiliary"] = members.compute_outputs(member_inputs)
            auxiliary_set = AuxiliarySet.from_inputs(
                auxiliary_name, raw_auxiliary, config.data.seed
            )
            dataset = replace(dataset, load_auxiliary=lambda: auxiliary_set)

        return dataset, PrecomputedOutputs(
            arrays={SPLIT_NAMES[name]: array for name, array in outputs.items()},
            source_name="The members' output",
            output_type="probabilities",
            members=members,
            sample_inputs=sample_inputs,
            fold_ids=self.fold_ids,
            class_order_hint="Pass y as the indices of the members' outputs, or members that name their classes_.",
            test_data_hint="pass x_test and y_test, or the folds of a cross-validation",
        )

    def _sample_training_rows(self) -> tuple[Any, np.ndarray | None]:
        """Return the training inputs and labels to validate the members on: all, or a sample if they are expensive."""
        x = self.inputs["x"]
        labels = self.labels.get("x")
        if not isinstance(x, MapDatasetAdapter) and not self.input_kind.is_expensive_to_label:
            return x, labels

        sample_size = min(len(x), MAX_SAMPLE_ROWS)
        row_indices = np.arange(sample_size) * len(x) // sample_size
        if isinstance(x, MapDatasetAdapter):
            sample_inputs, _ = x.read_items(torch.from_numpy(row_indices))
        else:
            sample_inputs = select_user_rows(x, row_indices)
        if labels is None:
            return sample_inputs, None
        return sample_inputs, labels[row_indices]

    def _check_zero_shot_classes(self, members: UserEnsembleAdapter) -> None:
        """Raise `UserError` if `classes` has a name that `members` do not predict."""
        member_classes = [] if members.classes is None else members.classes
        if not set(self.classes) <= set(member_classes):
            raise UserError(
                "classes is for zero-shot pipelines, and these members predict other classes. Leave it out.",
                code="unsupported_setting",
            )

    def _build_dataset(
        self,
        task: Task,
        outputs: Mapping[str, np.ndarray],
        member_classes: list[Any],
        all_labels: list[Any],
        config: ExperimentConfig,
    ) -> tuple[Dataset, Tensor | Source]:
        """Return the dataset without an auxiliary set, and all raw rows of x.

        Inputs without labels get the ensemble's predictions, from `outputs`, as pseudo-labels.
        """

        def build_raw_dataset(name: str) -> RawDataset:
            classes, labels = infer_member_labels(task, outputs[name], member_classes, all_labels)
            if name in self.labels:
                labels = pd.Series(self.labels[name].tolist())
            return RawDataset.from_labeled_inputs(
                self.inputs[name], labels, LABEL_ARGUMENTS[name], name, classes
            )

        def read_test(*_: object) -> RawDataset:
            return build_raw_dataset("x_test")

        train = build_raw_dataset("x")
        fitted_task = create_label_reader(task).fit_task(train, merge_spellings=False)
        split_inputs = SplitInputs(
            read_test=read_test if "x_test" in self.inputs else None,
            group_ids=self.group_ids,
            fold_ids=self.fold_ids,
            weights=self.weights,
        )
        dataset, raw_inputs = build_dataset(
            self.input_kind, train, fitted_task, config.data, split_inputs
        )
        if "x_ood" in self.inputs:
            ood_inputs = read_inputs(dataset.kind, self.inputs["x_ood"], "x_ood")
            dataset = replace(dataset, ood=ood_inputs, ood_name="x_ood")
        return dataset, raw_inputs


def build_estimator_dataset(
    input_kind: InputKind,
    x: Any,
    labels: pd.Series,
    classes: list[Any],
    groups: Any,
    weights: Any,
    config: DataConfig,
) -> Dataset:
    """Return the dataset that the command line would load from a file with these rows.

    Args:
        input_kind: The input kind, from `prepare_in_memory_inputs`.
        x: The N inputs, from the same function.
        labels: The labels [N]. The name of the Series is used as `data.target`.
        classes: The class names. It is empty for regression and for multi-output tasks.
        groups: The group [N] of each row, or None.
        weights: The weight [N] of each row, or None.
        config: The `data` section.

    Raises:
        UserError: If `config` names a file of labeled rows, or `groups` or `weights` is invalid.
    """
    loader_config = select_loader_config(config)
    assert isinstance(loader_config, UserDataConfig)
    for key in LABELED_FILE_KEYS:
        if getattr(loader_config, key):
            raise UserError(
                f"data.{key} names a file, but an estimator trains on the arguments of fit. Leave it out.",
                code="unsupported_setting",
            )

    raw_dataset = RawDataset.from_labeled_inputs(x, labels, "y", "X", classes)
    if isinstance(input_kind, TableKind):
        assert isinstance(loader_config, TableDataConfig)
        input_kind, raw_dataset, loader_config = attach_target_column(raw_dataset, loader_config)
    unfitted_task = get_task_class(loader_config.task)()
    task = create_label_reader(unfitted_task).fit_task(raw_dataset, merge_spellings=False)

    group_ids = encode_row_ids(groups, x, "groups", "X")
    if weights is not None:
        weights = validate_row_values(weights, x, "sample_weight", "X")
    split_inputs = SplitInputs(group_ids=group_ids, weights=weights)
    embed_texts = create_embedding_function(config.text_encoder, None)
    dataset, _ = build_dataset(
        input_kind, raw_dataset, task, loader_config, split_inputs, embed_texts
    )
    return dataset


def _check_output_count(classes: list[Any], probabilities: np.ndarray, labels: list[Any]) -> None:
    """Check that members without class names have about as many outputs as `labels` has classes.

    A rare class may by chance be absent from the labels, which gets only a warning.

    Args:
        classes: The class of each of the K outputs. It is empty for regression.
        probabilities: The members' outputs [N, M, K] for the training rows.
        labels: The labels of the training rows and the test rows.
    """
    label_counts = Counter(labels)
    absent_indices = [index for index, name in enumerate(classes) if name not in label_counts]
    if not absent_indices:
        return
    absent_mass = float(probabilities[..., absent_indices].sum(-1).mean())
    # The Good-Turing estimate of the probability of the classes that a sample of this size misses.
    singleton_count = list(label_counts.values()).count(1)
    expected_mass = singleton_count / len(labels)
    message = (
        f"The members have {len(classes)} outputs, and the labels have {len(label_counts)} classes. "
        f"The other outputs get {absent_mass:.0%} of the probability."
    )
    has_many_absent_classes = len(absent_indices) >= len(label_counts)
    if has_many_absent_classes and absent_mass > expected_mass + MAX_UNLABELED_MASS:
        raise UserError(
            f"{message} Pass y as the indices of the outputs. If a member packs several, {SEPARATE_MEMBERS_HINT}",
            code="output_shape_mismatch",
        )
    diagnostics.emit_warning(
        "classes_without_labels", message, f"The student has all {len(classes)} classes."
    )


def _compute_member_outputs(members: UserEnsembleAdapter, inputs: Any) -> np.ndarray:
    """Return the outputs [N, M, K] of `members` for `inputs`. A torch Dataset is read in chunks."""
    if isinstance(inputs, MapDatasetAdapter):
        output_chunks = [members.compute_outputs(chunk) for chunk, _ in inputs.iterate_chunks()]
    else:
        output_chunks = [members.compute_outputs(inputs)]
    return np.concatenate(output_chunks)


def _synthesize_inputs(
    dataset: Dataset, template: Any, raw_inputs: Source, config: ExperimentConfig
) -> tuple[Any, Tensor | Source]:
    """Generate auxiliary inputs from `raw_inputs`, without any that equals an OOD test row of `dataset`.

    Returns:
        The inputs in the form of `template`, which the members take, and the same inputs as raw rows.
    """
    input_kind = dataset.kind
    auxiliary_config = config.auxiliary
    default_row_count = input_kind.compute_synthetic_count(
        auxiliary_config, raw_inputs, len(dataset.classes)
    )
    row_count = max(default_row_count, MIN_SYNTHETIC_ROW_COUNT)
    if isinstance(auxiliary_config.size, int):
        row_count = auxiliary_config.size + MAX_HELD_OUT_ROWS

    generator = create_generator(config.data.seed, "auxiliary")
    member_inputs = synthesize_member_inputs(
        input_kind, template, raw_inputs, row_count, generator, auxiliary_config.near_share
    )
    raw_rows = read_inputs(input_kind, member_inputs, "The synthetic set")
    if dataset.ood is None:
        return member_inputs, raw_rows
    is_ood_row = mark_shared_rows(input_kind, raw_rows, dataset.ood)
    row_indices = np.flatnonzero(~is_ood_row)
    selected_inputs = select_user_rows(member_inputs, row_indices)
    selected_raw_rows = take_rows(raw_rows, torch.from_numpy(row_indices))
    return selected_inputs, selected_raw_rows
