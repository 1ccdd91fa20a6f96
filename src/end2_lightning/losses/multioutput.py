"""Apply any method to each of L labels or regression targets. A label has two classes, so its Dirichlet is a Beta."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from end2_lightning import registry
from end2_lightning.losses.method import Method, get_method_spec
from end2_lightning.losses.prediction import Prediction


class _OutputLayout(NamedTuple):
    """How the task of one output extends to L outputs.

    Attributes:
        task_name: The name of the multi-output task.
        class_count: The number of classes of one output, or 0 for regression.
        label_size: The number of values that encode the label of one output.
    """

    task_name: str
    class_count: int
    label_size: int


_LAYOUTS = {
    "classification": _OutputLayout("multilabel", class_count=2, label_size=2),
    "regression": _OutputLayout("multi_regression", class_count=0, label_size=1),
}
# The attributes of `Method` that `MultiOutputLoss` copies from its base method.
_INHERITED_ATTRIBUTES = (
    "family",
    "uses_teacher",
    "uses_temperature",
    "uses_auxiliary",
    "needs_auxiliary",
    "samples_dropout",
    "uses_progress",
)


def pack_predictions(prediction: Prediction) -> Prediction:
    """Combine the predictions of L outputs into one multi-output prediction.

    Args:
        prediction: Has a mean [..., L, 2] for labels or [..., L, 1] for targets, and uncertainties [..., L].

    Returns:
        A prediction whose mean [..., L] holds each label's probability or each target's mean. Its uncertainties [...]
        are sums over the outputs, and its `each_*` fields [..., L] hold the terms.
    """
    fields = {}
    for name, values in prediction.get_uncertainties().items():
        fields[name] = values.sum(-1)
        fields[f"each_{name}"] = values
    return Prediction(prediction.mean[..., -1], degrees=prediction.degrees, **fields)


class MultiOutputLoss(Method):
    """Applies a base method independently to each of L labels or regression targets.

    If the base method has O outputs and T targets, the network has L · O outputs, and:

        targets = [base targets, is_known] for each l      [N, L · (T + 1)]
        loss = Σ_l is_known_l · base loss(outputs_l, targets_l)

    Args:
        part: The spec of the base method: its `_target_` and its arguments.
    """

    def __init__(self, part: Mapping[str, Any]) -> None:
        self.base_method: Method = registry.instantiate_spec(part, "model")
        if self.base_method.uses_features:
            raise ValueError(
                "a method that is fitted on hidden features supports only one label; choose another model"
            )

        layout = _LAYOUTS[self.base_method.task]
        self._label_size = layout.label_size
        self._base_output_size = self.base_method.output_size(layout.class_count)
        # `Method` declares these as class variables, but here they depend on the base method.
        attributes = {name: getattr(self.base_method, name) for name in _INHERITED_ATTRIBUTES}
        vars(self).update(attributes, task=layout.task_name)

    @classmethod
    def from_method(cls, base_method: Method) -> MultiOutputLoss:
        """Return the multi-output form of `base_method`."""
        spec = {registry.TARGET: "for_each", "part": get_method_spec(base_method)}
        return registry.instantiate_spec(spec, "model")

    def output_size(self, classes: int) -> int:
        return classes * self._base_output_size

    def split_outputs(self, outputs: Tensor) -> Tensor:
        """Reshape `outputs` [..., L · O] to [..., L, O]."""
        return outputs.unflatten(-1, (-1, self._base_output_size))

    def targets(self, teacher: Tensor, temperature: float) -> Tensor:
        # Each output of each row becomes one row for the base method. NaN marks an unknown label.
        if self.uses_teacher:
            member_outputs = teacher.unflatten(-1, (-1, 2))  # [N, M, L, 2]
            base_inputs = member_outputs.transpose(1, 2).flatten(0, 1)  # [N · L, M, 2]
        else:
            base_inputs = teacher.reshape(-1, self._label_size)
        first_values = base_inputs.flatten(1)[:, :1]
        is_known = ~first_values.isnan()

        base_targets = self.base_method.targets(base_inputs.nan_to_num(0), temperature)
        targets = torch.cat([base_targets, is_known], 1)
        return targets.view(len(teacher), -1)

    def loss(self, outputs: Tensor, targets: Tensor, temperature: float) -> Tensor:
        base_outputs, base_targets, is_known = self._split_by_output(outputs, targets)
        losses = self.base_method.loss(base_outputs, base_targets, temperature)
        return (losses * is_known).sum(-1)

    def regulariser(self, outputs: Tensor, targets: Tensor, progress: float | Tensor) -> Tensor:
        base_outputs, base_targets, is_known = self._split_by_output(outputs, targets)
        losses = self.base_method.regulariser(base_outputs, base_targets, progress)
        return (losses * is_known).sum(-1)

    def predict(self, outputs: Tensor) -> Prediction:
        prediction = self.base_method.predict(self.split_outputs(outputs))
        return pack_predictions(prediction)

    def _split_by_output(self, outputs: Tensor, targets: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return the base method's outputs [..., L, O] and targets [..., L, T], and the known-label mask [..., L]."""
        base_outputs = self.split_outputs(outputs)
        output_count = base_outputs.shape[-2]
        targets = targets.unflatten(-1, (output_count, -1))
        return base_outputs, targets[..., :-1], targets[..., -1]
