"""Convert and validate the outputs of a user's ensemble members.

N counts rows and M members. The K outputs of a member are class probabilities, or a mean and a variance in the
targets' units.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar, Protocol

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from end2_lightning.losses.prediction import Prediction
from end2_lightning.tasks.base import Task
from end2_lightning.tasks.classification import ClassificationTask
from end2_lightning.tasks.multioutput import create_user_members_error
from end2_lightning.tasks.regression import RegressionTask
from end2_lightning.utils import diagnostics
from end2_lightning.utils.errors import UserError

#: Replaces log 0, so that the losses stay finite.
MIN_LOG_PROBABILITY = -92.0
#: With this many rows or fewer, binary logits could all lie between 0 and 1 by chance.
MAX_INCONCLUSIVE_ROWS = 20
#: The maximum difference between 1 and the sum of a module's softmax.
SOFTMAX_SUM_TOLERANCE = 1e-4
#: The maximum difference between 1 and the sum of stored probabilities, which may have been rounded.
PROBABILITY_SUM_TOLERANCE = 0.02
MAX_PROBABILITY = 1 + 1e-6


class MemberOutputConverter(Protocol):
    """Converts what members return to the form that `Task.predict_ensemble` takes."""

    #: The method by which a scikit-learn estimator predicts.
    estimator_method: ClassVar[str]

    def convert_prediction(self, prediction: Prediction) -> Tensor:
        """Return the outputs [N, K] of a member that returns `prediction`."""

    def convert_tensor(self, outputs: Tensor, are_logits: bool) -> Tensor:
        """Return the outputs [N, K] of a member that returns `outputs` [N, K] or [N, 1], which may be logits."""

    def check_logits(self, outputs: Tensor, member_name: str) -> None:
        """Raise `UserError` if the `outputs` of `member_name` are declared as logits, and are probabilities."""

    def average_members(self, outputs: np.ndarray) -> np.ndarray:
        """Return what `estimator_method` of the ensemble should return for the members' `outputs` [N, M, K]."""

    def estimate_missing_noise(
        self, predict: Callable[[], np.ndarray], labels: ArrayLike | None
    ) -> np.ndarray | float:
        """Return the offset [M, K] to add to all outputs. `predict` returns the outputs for the rows of `labels`."""

    def validate_outputs(
        self,
        array: np.ndarray,
        source_name: str,
        row_count: int,
        output_type: str,
        output_type_key: str,
    ) -> Tensor:
        """Validate the outputs of all members.

        Args:
            array: The outputs [N, M, K].
            source_name: The name of `array` in messages.
            row_count: The expected N.
            output_type: `logits` or `probabilities`. Regression ignores it.
            output_type_key: The key that sets `output_type`.

        Returns:
            Log probabilities, or means and variances in the targets' units, [N, M, K].
        """


def create_output_converter(task: Task) -> MemberOutputConverter:
    """Return the converter of `task`, or raise `UserError` if a user's members do not support it."""
    match task:
        case ClassificationTask():
            return ClassificationOutputConverter(task.output_size)
        case RegressionTask():
            return RegressionOutputConverter()
    raise create_user_members_error(task.name)


@dataclass(frozen=True)
class ClassificationOutputConverter:
    """Converts probabilities or logits. In binary classification, a member may return only the second class."""

    class_count: int

    estimator_method: ClassVar[str] = "predict_proba"

    def convert_prediction(self, prediction: Prediction) -> Tensor:
        return prediction.mean

    def convert_tensor(self, outputs: Tensor, are_logits: bool) -> Tensor:
        outputs = _prepend_first_class(outputs, are_logits)
        if are_logits:
            return outputs.softmax(1)
        return outputs

    def check_logits(self, outputs: Tensor, member_name: str) -> None:
        if outputs.shape[1] == 1:
            may_be_probabilities = len(outputs) > MAX_INCONCLUSIVE_ROWS
        else:
            sum_errors = (outputs.sum(1) - 1).abs()
            may_be_probabilities = bool(sum_errors.max() < SOFTMAX_SUM_TOLERANCE)
        if may_be_probabilities and 0 <= outputs.min() <= outputs.max() <= 1:
            raise UserError(
                f"{member_name} returns probabilities, not logits. Pass kind='probabilities'.",
                code="output_type_mismatch",
            )

    def average_members(self, outputs: np.ndarray) -> np.ndarray:
        return outputs.mean(1)

    def estimate_missing_noise(
        self, predict: Callable[[], np.ndarray], labels: ArrayLike | None
    ) -> float:
        return 0.0

    def validate_outputs(
        self,
        array: np.ndarray,
        source_name: str,
        row_count: int,
        output_type: str,
        output_type_key: str,
    ) -> Tensor:
        # An array [N, 2] is not expanded, as it might be one model's two classes.
        if self.class_count == 2 and array.ndim == 2 and array.shape[1] != 2:
            array = array[..., None]
        outputs = _to_output_tensor(array, source_name, row_count, self.class_count)
        is_binary = self.class_count == 2 and outputs.shape[2] == 1
        if outputs.shape[2] != self.class_count and not is_binary:
            raise UserError(
                f"{source_name} has {outputs.shape[2]} outputs per member, and the data has {self.class_count} "
                "classes. Pass one output for each class, in sorted order.",
                code="output_shape_mismatch",
            )
        is_log_of_zero = outputs.isneginf() & outputs.isfinite().any(-1, keepdim=True)
        _check_finite(outputs.isfinite() | is_log_of_zero, source_name)

        sum_errors = (outputs.sum(-1) - 1).abs()
        sums_to_one = is_binary or bool((sum_errors < PROBABILITY_SUM_TOLERANCE).all())
        is_in_unit_interval = bool(outputs.min() >= 0 and outputs.max() <= MAX_PROBABILITY)
        are_probabilities = is_in_unit_interval and sums_to_one
        _check_output_type(are_probabilities, source_name, output_type, output_type_key)

        outputs = _prepend_first_class(outputs, are_logits=not are_probabilities)
        if are_probabilities:
            outputs = outputs.log()
        return outputs.log_softmax(-1).clamp(min=MIN_LOG_PROBABILITY)


class RegressionOutputConverter:
    """Converts a mean and a variance. A member may return only the mean."""

    estimator_method: ClassVar[str] = "predict"

    def convert_prediction(self, prediction: Prediction) -> Tensor:
        return torch.stack([prediction.mean[:, 0], prediction.total], 1)

    def convert_tensor(self, outputs: Tensor, are_logits: bool) -> Tensor:
        if outputs.shape[1] == 1:
            return torch.nn.functional.pad(outputs, (0, 1))
        return outputs

    def check_logits(self, outputs: Tensor, member_name: str) -> None:
        """Accept any outputs, as regression has no logits."""

    def average_members(self, outputs: np.ndarray) -> np.ndarray:
        return outputs.mean(1)[:, :1]

    def estimate_missing_noise(
        self, predict: Callable[[], np.ndarray], labels: ArrayLike | None
    ) -> np.ndarray | float:
        """Return an offset that sets the variance of each member that predicts none to its mean squared error."""
        means, variances = np.moveaxis(predict(), -1, 0)
        lacks_variance = ~variances.any(0)
        if labels is not None:
            targets = np.asarray(labels, float).reshape(-1, 1)
            mean_squared_errors = np.square(means - targets).mean(0)
            noise = lacks_variance * mean_squared_errors
            return np.stack([np.zeros_like(noise), noise], 1)
        if lacks_variance.any():
            message = (
                "The members predict no variance, so the intervals reflect only their disagreement."
            )
            diagnostics.emit_warning("no_variance", message, "Pass labels to estimate the noise.")
        return 0.0

    def validate_outputs(
        self,
        array: np.ndarray,
        source_name: str,
        row_count: int,
        output_type: str,
        output_type_key: str,
    ) -> Tensor:
        outputs = _to_output_tensor(array, source_name, row_count, output_count=2)
        if outputs.shape[2] != 2:
            raise UserError(
                f"{source_name} has {outputs.shape[2]} outputs per member, and regression needs 2. "
                "Pass a mean and a variance.",
                code="output_shape_mismatch",
            )
        _check_finite(outputs.isfinite(), source_name)
        if outputs[..., 1].min() < 0:
            raise UserError(
                f"{source_name} has a negative variance. Expected each member's mean, and then its variance.",
                code="invalid_teacher_outputs",
            )
        return outputs.double()


def _to_output_tensor(
    array: np.ndarray, source_name: str, row_count: int, output_count: int
) -> Tensor:
    """Return `array` as a float tensor, or raise `UserError` if it is not numeric, 3-D and `row_count` long."""
    if (
        array.dtype.kind not in "uif"
        or array.ndim != 3
        or len(array) != row_count
        or 0 in array.shape
    ):
        raise UserError(
            f"{source_name} holds {array.dtype} of shape {array.shape}; expected numbers of shape "
            f"({row_count}, members, {output_count}), with a row for each input.",
            code="output_shape_mismatch",
        )
    is_wider_than_float32 = array.itemsize > np.dtype(np.float32).itemsize
    dtype = np.float64 if is_wider_than_float32 else np.float32
    return torch.from_numpy(array.astype(dtype))


def _check_finite(is_finite: Tensor, source_name: str) -> None:
    """Raise `UserError` for the first row and member at which `is_finite` [N, M, K] is false."""
    indices = (~is_finite).nonzero()
    if len(indices):
        row_index, member_index, _ = indices[0].tolist()
        raise UserError(
            f"{source_name} is not finite in row {row_index}, member {member_index}. Fix or remove that member.",
            code="invalid_teacher_outputs",
        )


def _check_output_type(
    are_probabilities: bool, source_name: str, output_type: str, output_type_key: str
) -> None:
    if are_probabilities == (output_type == "probabilities"):
        return
    if are_probabilities:
        observation = "looks like probabilities"
        actual_type = "probabilities"
    else:
        observation = "is not probabilities that sum to 1"
        actual_type = "logits"
    raise UserError(
        f"{source_name} {observation}, and {output_type_key}={output_type}. Use {output_type_key}={actual_type}.",
        code="output_type_mismatch",
    )


def _prepend_first_class(outputs: Tensor, are_logits: bool) -> Tensor:
    """Add the first of two classes to `outputs` [..., 1] that hold only the second."""
    if outputs.shape[-1] > 1:
        return outputs
    first_class = 0 * outputs if are_logits else (1 - outputs).clamp(min=0)
    return torch.cat([first_class, outputs], -1)
