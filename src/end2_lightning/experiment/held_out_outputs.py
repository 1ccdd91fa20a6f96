"""The outputs of a run's models from which the saved model is calibrated, and their file in the run directory.

They hold predictions, OOD scores and labels, but no inputs, and depend on no key of `calibration` or `decision`. The
fields of these records, and of those in them, are stored under their Python names.
"""

from dataclasses import dataclass, replace
from pathlib import Path

import torch
from torch import Tensor

from end2_lightning.artifacts.bundle import Bundle
from end2_lightning.artifacts.run_directory import HELD_OUT_FILE
from end2_lightning.cache.keys import compute_digest
from end2_lightning.cache.store import DamagedFileError, read_entry, write_entry
from end2_lightning.config import ExperimentConfig
from end2_lightning.data.dataset import Labelled
from end2_lightning.deployment.ood_calibration import (
    DetectorSample,
    UncalibratedDetector,
    UncalibratedOutputs,
)
from end2_lightning.losses.prediction import Prediction
from end2_lightning.utils.errors import UserError
from end2_lightning.utils.file_io import create_corrupt_run_error
from end2_lightning.utils.stored_names import deserialize_record, serialize_record

HELD_OUT_FORMAT = 1
#: In the stored JSON, a tensor is an object with only this key, whose value is the tensor's name in the file.
TENSOR_KEY = "$tensor"


@dataclass(frozen=True)
class HeldOutStatus:
    """Determines what can be fitted on a run's held-out rows.

    Attributes:
        has_labels: The value of `evaluation.labels`.
        validation_row_count: The number of validation or out-of-fold rows.
        has_seen_validation_rows: Whether the teacher was trained on those, so that test rows replace them.
        is_in_sample: Whether the teacher was trained on the test rows too.
        in_sample_hint: How to get other rows in that case.
    """

    has_labels: bool
    validation_row_count: int
    has_seen_validation_rows: bool
    is_in_sample: bool
    in_sample_hint: str

    @property
    def can_fit_decision_rule(self) -> bool:
        """Whether there are labeled out-of-sample rows."""
        has_rows = self.validation_row_count > 0 or self.has_seen_validation_rows
        return has_rows and self.has_labels and not self.is_in_sample

    def check_config(self, config: ExperimentConfig) -> None:
        """Raise `UserError` if the calibration, the decision rule or a gate of `config` needs other rows."""
        values = {
            "calibration.temperature": config.calibration.temperature,
            "calibration.coverage": config.calibration.coverage,
            "decision.max_error": config.decision.max_error,
        }
        fitted_keys = [key for key, value in values.items() if value]
        if fitted_keys and not self.has_labels:
            raise UserError(
                f"{fitted_keys[0]} needs labels. Pass y_test, or leave it out.",
                code="missing_labels",
            )
        if not self.has_seen_validation_rows and self.validation_row_count < len(fitted_keys):
            raise UserError(
                f"{fitted_keys[0]} is fitted on validation rows, and there are none. "
                "Train with data.validation_size=0.1.",
                code="missing_validation_rows",
            )

        held_out_keys = fitted_keys + [f"gate.{name}" for name in config.gate]
        if held_out_keys and self.is_in_sample:
            raise UserError(
                f"{held_out_keys[0]} needs rows that your ensemble was not fitted on. "
                f"To get them, {self.in_sample_hint}.",
                code="no_unseen_rows",
            )


@dataclass(frozen=True)
class FoldOutputs:
    """The outputs of one cross-validation fold's model.

    Attributes:
        detector_sample: The rows that calibrate its OOD detector.
        row_indices: The indices [n] of this fold's rows among all held-out rows.
        held_out: Its outputs for those rows.
        test_indices: The indices among those n of the rows that test it.
        calibration_indices: The indices [m] among all held-out rows of those that calibrate it.
        calibration_prediction: Its prediction for those m rows.
        training: Its outputs for a sample of its training rows.
        saved_model_training: The saved model's outputs for that sample.
        ood: Its outputs for the fold's OOD rows, if the run has no test rows of its own.
    """

    detector_sample: DetectorSample
    row_indices: Tensor
    held_out: UncalibratedOutputs
    test_indices: Tensor
    calibration_indices: Tensor
    calibration_prediction: Prediction
    training: UncalibratedOutputs
    saved_model_training: UncalibratedOutputs
    ood: UncalibratedOutputs | None


@dataclass(frozen=True)
class CorruptedOutputs:
    """The saved model's `outputs` for held-out rows with the corruption `description`."""

    description: str
    outputs: UncalibratedOutputs


@dataclass(frozen=True)
class HeldOutOutputs:
    """The input of `calibrate_model`. All outputs but those in `folds` are the saved model's.

    Attributes:
        status: What can be fitted on the rows.
        is_user_data: Whether the rows are a user's, whose report shows decision rules at several limits.
        detector: The OOD detector.
        detector_sample: The rows that calibrate it.
        held_out_rows: The N validation rows or, with cross-validation, the rows of all folds in order.
        held_out: The outputs for those rows. With cross-validation, they are in-sample.
        test_rows: The test rows that are not among `held_out_rows`. There may be none.
        test: The outputs for those rows, if there are any.
        ood: The outputs for the OOD rows, if there are any and the run has test rows.
        corrupted: The stress test of a run without OOD rows.
        folds: The outputs of each fold's model.
        training_prediction: With folds of several members, the prediction for a sample of the training rows.
    """

    status: HeldOutStatus
    is_user_data: bool
    detector: UncalibratedDetector
    detector_sample: DetectorSample
    held_out_rows: Labelled
    held_out: UncalibratedOutputs
    test_rows: Labelled
    test: UncalibratedOutputs | None
    ood: UncalibratedOutputs | None
    corrupted: list[CorruptedOutputs]
    folds: list[FoldOutputs]
    training_prediction: Prediction | None


@dataclass(frozen=True)
class HeldOutRecord:
    """The content of held_out.safetensors, which `end2 calibrate` reads.

    Attributes:
        outputs: The outputs to calibrate on.
        weights_digest: The result of `compute_weights_digest` for the model that computed them.
        training_labels: The training labels, from which the positive class is derived.
        scored_test_rows: The rows behind the test metrics in results.csv.
        scored_validation_rows: The rows behind its validation metrics.
        baseline_member_index: The index of the member that is the single-model baseline, if there is one.
        training_finding_count: The number of leading findings in run.json that do not come from calibration.
    """

    outputs: HeldOutOutputs
    weights_digest: str
    training_labels: Tensor
    scored_test_rows: Labelled
    scored_validation_rows: Labelled
    baseline_member_index: int | None
    training_finding_count: int


def drop_inputs(dataset: Labelled) -> Labelled:
    """Return `dataset` with an empty input [N, 0] for each row."""
    return replace(dataset, inputs=torch.empty(len(dataset), 0), row_indices=None)


def compute_weights_digest(bundle: Bundle) -> str:
    """Return a digest of the networks of `bundle`, which calibration does not change."""
    return compute_digest(bundle.network_weights)


def write_held_out_record(run_directory: Path, record: HeldOutRecord) -> None:
    """Write `record` into `run_directory`."""
    tensors: dict[str, Tensor] = {}
    content = _extract_tensors(serialize_record(record), "record", tensors)
    metadata = {"format": HELD_OUT_FORMAT, "record": content}
    write_entry(run_directory / HELD_OUT_FILE, tensors, metadata)


def read_held_out_record(run_directory: Path) -> HeldOutRecord:
    """Read the record in `run_directory`.

    Raises:
        UserError: If the file is damaged, or has a newer format.
    """
    path = run_directory / HELD_OUT_FILE
    try:
        entry = read_entry(path)
        version = entry.metadata["format"]
        if version > HELD_OUT_FORMAT:
            raise UserError(
                f"{path} has format {version}, which is newer than {HELD_OUT_FORMAT}. Upgrade end2-lightning.",
                code="newer_format",
            )
        content = _insert_tensors(entry.metadata["record"], entry.tensors)
        assert isinstance(content, dict)
        return deserialize_record(HeldOutRecord, content)
    except (DamagedFileError, LookupError, TypeError) as error:
        cause = ValueError("it is incomplete, or was changed")
        raise create_corrupt_run_error(path, cause) from error


def _extract_tensors(value: object, name: str, tensors: dict[str, Tensor]) -> object:
    """Return the nested `value` as JSON, and move each tensor in it into `tensors` under its path below `name`."""
    if isinstance(value, Tensor):
        tensors[name] = value
        return {TENSOR_KEY: name}
    if isinstance(value, dict):
        return {
            key: _extract_tensors(item, f"{name}.{key}", tensors) for key, item in value.items()
        }
    if isinstance(value, list):
        return [
            _extract_tensors(item, f"{name}.{index}", tensors) for index, item in enumerate(value)
        ]
    return value


def _insert_tensors(value: object, tensors: dict[str, Tensor]) -> object:
    """Invert `_extract_tensors`."""
    if isinstance(value, list):
        return [_insert_tensors(item, tensors) for item in value]
    if not isinstance(value, dict):
        return value
    if TENSOR_KEY in value:
        return tensors[value[TENSOR_KEY]]
    return {key: _insert_tensors(item, tensors) for key, item in value.items()}
