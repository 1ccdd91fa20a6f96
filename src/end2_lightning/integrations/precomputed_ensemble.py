"""An `Ensemble` that consists of a user's precomputed outputs for the rows of their files."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from end2_lightning.cache.keys import CacheKey
from end2_lightning.data.member_adapters import UserEnsembleAdapter
from end2_lightning.data.member_outputs import create_output_converter
from end2_lightning.data.numpy_files import select_array
from end2_lightning.data.preparation import PreparedData
from end2_lightning.integrations.class_order import check_output_order, find_output_order
from end2_lightning.tasks.base import Task
from end2_lightning.teachers.base import TeacherSetup
from end2_lightning.teachers.ensemble import Ensemble, MemberOutputs
from end2_lightning.training.spec import TrainedModel
from end2_lightning.utils.errors import UserError

#: The members are in the wrong order if one outperforms another on its held-out fold by this many standard errors.
MIN_STANDARD_ERRORS = 4


@dataclass(frozen=True)
class PrecomputedOutputs:
    """The outputs of a user's M members.

    Attributes:
        arrays: The outputs [N, M, K] for `train` and, if there are such rows, `test`, `ood` and `auxiliary`, in the
            row order of each file or argument. The optional `classes` [K] names each output.
        source_name: The name of `arrays` in messages.
        output_type: "logits" or "probabilities".
        members: The members themselves, if they are available, so that the report can measure their latency.
        sample_inputs: The inputs for that measurement.
        fold_ids: For the members of a cross-validation, the index [N] of the member fitted without each training row.
        class_order_hint: The sentence in messages that explains how to specify the order of the classes.
        test_data_hint: The clause in messages that explains how to provide test rows.
    """

    arrays: Mapping[str, np.ndarray]
    source_name: str
    output_type: str
    members: UserEnsembleAdapter | None = None
    sample_inputs: Any = None
    fold_ids: np.ndarray | None = None
    class_order_hint: str = (
        "Add an array `classes` that names its columns, as scikit-learn's classes_ does."
    )
    test_data_hint: str = "add data.test, and its outputs as `test`"


class PrecomputedEnsemble(Ensemble):
    """An ensemble that cannot predict on new inputs. Its outputs are split along with the rows.

    Args:
        setup: The data and the configuration. The number of members is taken from the outputs.
        precomputed_outputs: The outputs for every row of the user's files.

    Attributes:
        outputs_by_split: The validated outputs [n, M, K] of each split, by split name.
    """

    accepts_new_inputs = False

    def __init__(self, setup: TeacherSetup, precomputed_outputs: PrecomputedOutputs) -> None:
        data = setup.data
        dataset = data.dataset
        source_name = precomputed_outputs.source_name
        fold_ids = precomputed_outputs.fold_ids

        _check_rows_are_from_files(data, source_name)
        outputs_by_file = _read_file_outputs(data, precomputed_outputs)
        outputs_by_split = _split_outputs(data, outputs_by_file)

        train_outputs = outputs_by_split["training"]
        train_labels = dataset.train.labels
        check_output_order(
            data.task,
            train_outputs,
            train_labels,
            source_name,
            precomputed_outputs.class_order_hint,
        )
        if dataset.folds and fold_ids is not None:
            train_fold_ids = fold_ids[dataset.train.row_indices]
            _check_member_order(data.task, train_outputs, train_labels, train_fold_ids)

        member_count = train_outputs.shape[1]
        self.outputs_by_split = outputs_by_split
        super().__init__(setup.with_ensemble_config(size=member_count), [])
        self.precomputed_outputs = precomputed_outputs
        self.has_seen_validation_rows = not dataset.folds and not data.full_data
        self.in_sample_hint = precomputed_outputs.test_data_hint
        self.teacher_keys = [CacheKey("known outputs", outputs=outputs_by_split)]

    @cached_property
    def all_members(self) -> list[TrainedModel]:
        """A placeholder without weights for each member."""
        return [TrainedModel(index, {}, str(index)) for index in range(self.config.size)]

    def get_split_outputs(self, split_name: str, view_index: int = 0) -> MemberOutputs:
        """Return the outputs of the split `split_name`. There are no augmented views, so `view_index` is unused."""
        outputs = self.outputs_by_split[split_name]
        row_count, _, output_size = outputs.shape
        return MemberOutputs(outputs.unbind(1), row_count, output_size)

    def describe_members(self) -> str:
        """Return the phrase by which reports refer to the members."""
        return f"{self.config.size:,} of your own models"


def _check_rows_are_from_files(data: PreparedData, source_name: str) -> None:
    """Raise `UserError` if `data` has rows that are in none of the user's files, and so have no outputs."""
    auxiliary_set = data.auxiliary_set
    if data.dataset.train.row_indices is None:
        uncovered_rows = f"the rows of data={data.config.name}"
    elif auxiliary_set and auxiliary_set.row_indices is None:
        uncovered_rows = "generated rows"
    else:
        return
    raise UserError(
        f"{source_name} cannot cover {uncovered_rows}. Use your own data, and auxiliary=file or auxiliary=none.",
        code="teacher_outputs_unavailable",
    )


def _count_file_rows(data: PreparedData) -> dict[str, int]:
    """Return the expected number of rows of each output array of `data`, by array name."""
    row_counts = dict(data.dataset.file_row_counts)
    if data.dataset.ood is not None:
        row_counts["ood"] = len(data.dataset.ood)
    auxiliary_set = data.auxiliary_set
    if auxiliary_set:
        row_counts["auxiliary"] = auxiliary_set.size + len(auxiliary_set.held_out_inputs)
    return row_counts


def _read_file_outputs(
    data: PreparedData, precomputed_outputs: PrecomputedOutputs
) -> dict[str, Tensor]:
    """Return the validated, standardized outputs [N, M, K] of each file of `data`, in the order of its classes."""
    task = data.task
    arrays = precomputed_outputs.arrays
    source_name = precomputed_outputs.source_name
    output_type = precomputed_outputs.output_type
    converter = create_output_converter(task)

    outputs_by_file = {}
    for name, row_count in _count_file_rows(data).items():
        array = select_array(arrays, [name], Path(source_name))
        array_name = f"{name} in {source_name}"
        outputs = converter.validate_outputs(
            array, array_name, row_count, output_type, "ensemble.kind"
        )
        outputs_by_file[name] = task.standardize_outputs(outputs)

    if data.full_data:
        # The teacher of a cross-validation fold is the one member that was fitted without it.
        test_indices = data.dataset.test.row_indices
        assert precomputed_outputs.fold_ids is not None
        assert test_indices is not None
        member_index = int(precomputed_outputs.fold_ids[test_indices[0]])
        outputs_by_file = {
            name: outputs[:, member_index, None] for name, outputs in outputs_by_file.items()
        }
    _check_member_counts(outputs_by_file, source_name)

    if "classes" in arrays:
        class_order = find_output_order(task, arrays["classes"], source_name)
        outputs_by_file = {
            name: outputs[..., class_order] for name, outputs in outputs_by_file.items()
        }
    return outputs_by_file


def _check_member_counts(outputs_by_file: dict[str, Tensor], source_name: str) -> None:
    """Raise `UserError` unless all `outputs_by_file` [N, M, K] have the same M."""
    member_counts = {name: outputs.shape[1] for name, outputs in outputs_by_file.items()}
    if len(set(member_counts.values())) > 1:
        count_list = ", ".join(f"{count} in {name}" for name, count in member_counts.items())
        raise UserError(
            f"{source_name} has different numbers of members: {count_list}. Use the same members for every array.",
            code="output_shape_mismatch",
        )


def _split_outputs(data: PreparedData, outputs_by_file: dict[str, Tensor]) -> dict[str, Tensor]:
    """Return the outputs of each split of `data`, selected from `outputs_by_file` by the split's row indices."""
    dataset = data.dataset
    train_file_outputs = outputs_by_file["train"]
    test_file_outputs = outputs_by_file.get("test", train_file_outputs)
    outputs_by_split = {
        "training": train_file_outputs[dataset.train.row_indices],
        "val": train_file_outputs[dataset.validation.row_indices],
        "test": test_file_outputs[dataset.test.row_indices],
    }

    auxiliary_set = data.auxiliary_set
    if auxiliary_set:
        shuffled_outputs = outputs_by_file["auxiliary"][auxiliary_set.row_indices]
        outputs_by_split["auxiliary"] = shuffled_outputs[: len(data.auxiliary_inputs)]
        outputs_by_split["val_ood"] = shuffled_outputs[auxiliary_set.size :]
    if "ood" in outputs_by_file:
        outputs_by_split["ood"] = outputs_by_file["ood"]
    return outputs_by_split


def _check_member_order(task: Task, outputs: Tensor, labels: Tensor, fold_ids: np.ndarray) -> None:
    """Raise `UserError` if member m of `outputs` [N, M, K] appears to be fitted on the rows whose `fold_ids` is m."""
    member_count = outputs.shape[1]
    fold_count = fold_ids.max() + 1
    if member_count != fold_count:
        raise UserError(
            f"folds has {fold_count} values, and there are {member_count} members. Provide one member for each fold.",
            code="length_mismatch",
        )

    member_errors = []
    for member_outputs in outputs.unbind(1):
        prediction = task.restore_units(task.predict_single(member_outputs))
        member_errors.append(task.compute_sample_errors(prediction, labels))
    errors = torch.stack(member_errors, 1)

    # Every other member was fitted on a member's held-out fold, so it should not be significantly better there.
    for member_index in range(member_count):
        fold_errors = errors[torch.from_numpy(fold_ids == member_index)]
        differences = fold_errors[:, member_index, None] - fold_errors
        threshold = -MIN_STANDARD_ERRORS * differences.std(0) / len(differences) ** 0.5
        if (differences.mean(0) < threshold).any():
            raise UserError(
                "A member outperforms others on the fold that it should not have been fitted on. "
                "List the members in the order of their held-out folds, as those are sorted.",
                code="fold_order_mismatch",
            )
