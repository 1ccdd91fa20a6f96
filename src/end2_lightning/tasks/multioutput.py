"""The base class of the multilabel and multi-target tasks, which apply a single-output task to each of L outputs."""

from abc import abstractmethod
from collections.abc import Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor

from end2_lightning.config import ModelConfig
from end2_lightning.losses.method import Method
from end2_lightning.losses.multioutput import MultiOutputLoss, pack_predictions
from end2_lightning.losses.prediction import Prediction
from end2_lightning.tasks.base import SingleOutput, Task
from end2_lightning.utils.errors import UserError

# A member has two values per output: the logits of a label, or the mean and the variance of a target.
VALUES_PER_OUTPUT = 2


def mask_unknown(flags: Tensor, labels: Tensor) -> Tensor:
    """Return `flags` [..., L] as float64, with NaN where the `labels` [..., L] are unknown."""
    return flags.double().masked_fill(labels.isnan(), torch.nan)


def create_user_members_error(task_name: str) -> UserError:
    """Return the error for a user's members or Datasets, which the multi-output task `task_name` does not support."""
    return UserError(
        f"data.task={task_name} does not support your own members or Datasets. Distill each output separately.",
        code="task_mismatch",
    )


class MultiOutputTask(Task):
    """A task with L independent outputs, named by `classes`.

    Labels are [N, L], with NaN for an unknown value. A member's outputs are [N, 2L].
    """

    #: The unfitted task of one output. Its methods process all L outputs at once, as a leading axis.
    base_task: ClassVar[Task]
    classes_hint = "Pass the names of at least two outputs."

    def __str__(self) -> str:
        return f"{self.name} of {len(self.classes)}"

    @classmethod
    def build_method(cls, config: ModelConfig) -> Method:
        return MultiOutputLoss.from_method(cls.base_task.build_method(config))

    @classmethod
    def accepts_classes(cls, classes: Sequence[Any]) -> bool:
        return len(classes) >= 2 and len(set(classes)) == len(classes)

    @property
    def output_size(self) -> int:
        return VALUES_PER_OUTPUT * len(self.classes)

    @abstractmethod
    def get_output_task(self, output_index: int) -> Task:
        """Return the fitted single-output task of the output at `output_index`."""

    @abstractmethod
    def unpack_prediction(self, prediction: Prediction) -> Prediction:
        """Invert `pack_predictions`: return `prediction` in the form of `base_task`, with leading axes [..., L]."""

    def get_output_prediction(self, prediction: Prediction, output_index: int) -> Prediction:
        """Return the single-output prediction at `output_index`, from a `prediction` for N rows."""
        unpacked = self.unpack_prediction(prediction)
        return unpacked.map(lambda tensor: tensor[:, output_index])

    def validate_labels(self, labels: Tensor) -> Tensor:
        raise create_user_members_error(self.name)

    def fill_unknown(self, labels: Tensor) -> Tensor:
        """Return `labels` in the dtype of `base_task`, with 0 for each unknown value. The caller must mask those."""
        return labels.nan_to_num(0)

    def build_member_method(self, loss: str | None) -> Method:
        return MultiOutputLoss.from_method(self.base_task.build_member_method(loss))

    def convert_member_outputs(
        self, method: Method, outputs: Tensor, variance_scale: Tensor | float
    ) -> Tensor:
        assert isinstance(method, MultiOutputLoss)
        if isinstance(variance_scale, Tensor):
            variance_scale = variance_scale.unsqueeze(-1)
        base_outputs = method.split_outputs(outputs)
        converted = self.base_task.convert_member_outputs(
            method.base_method, base_outputs, variance_scale
        )
        return converted.flatten(-2)

    def predict_single(self, outputs: Tensor) -> Prediction:
        base_outputs = outputs.unflatten(-1, (-1, VALUES_PER_OUTPUT))  # [N, L, 2]
        return pack_predictions(self.base_task.predict_single(base_outputs))

    def predict_ensemble(self, outputs: Tensor) -> Prediction:
        base_outputs = outputs.unflatten(-1, (-1, VALUES_PER_OUTPUT))
        base_outputs = base_outputs.transpose(-3, -2)  # [N, L, M, 2]
        return pack_predictions(self.base_task.predict_ensemble(base_outputs))

    def compute_nll(self, prediction: Prediction, labels: Tensor) -> Tensor:
        """Return the negative log likelihood [...] of `labels` [..., L], summed over the known outputs of each row."""
        unpacked = self.unpack_prediction(prediction)
        output_nll = self.base_task.compute_nll(unpacked, self.fill_unknown(labels))
        is_known = ~labels.isnan()
        return (output_nll * is_known).sum(-1)

    def split_by_output(self, prediction: Prediction, labels: Tensor) -> list[SingleOutput]:
        outputs = []
        label_columns = zip(self.classes, labels.T, strict=True)
        for output_index, (name, output_labels) in enumerate(label_columns):
            is_known = ~output_labels.isnan()
            if not is_known.any():
                continue
            output = SingleOutput(
                name=str(name),
                task=self.get_output_task(output_index),
                row_mask=is_known,
                prediction=self.get_output_prediction(prediction, output_index)[is_known],
                labels=self.fill_unknown(output_labels[is_known]),
            )
            outputs.append(output)
        return outputs
