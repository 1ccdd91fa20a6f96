"""The shape of a torch member's outputs is validated against its inputs and the labels."""

import pytest
import torch
from helpers import raises_user_error
from torch import nn

from end2_lightning import EnD2Warning
from end2_lightning.api.inputs import DistillInputs
from end2_lightning.data.member_adapters import ROWS_PER_CALL, UserEnsembleAdapter
from end2_lightning.hydra_app.compose import compose_config
from end2_lightning.tasks.classification import ClassificationTask

INPUTS = torch.randn(120, 4, generator=torch.Generator().manual_seed(0))
LABELS = INPUTS[:, :3].argmax(1)


class FunctionModule(nn.Module):
    """A member whose forward pass is `function`."""

    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, inputs):
        return self.function(inputs)


def compute_member_outputs(function, inputs):
    ensemble = UserEnsembleAdapter(
        [FunctionModule(function)], inputs, None, ClassificationTask(), "logits"
    )
    return ensemble.compute_outputs(inputs)


def compute_teacher_outputs(function):
    """Run `distill` up to its training, on three classes, with the one member `function`."""
    inputs = DistillInputs({"x": INPUTS}, {"y": LABELS, "y_test": None}, None, None, None)
    config = compose_config([*inputs.get_implied_overrides(), "auxiliary=none"])
    return inputs.compute_teacher_outputs(
        [FunctionModule(function)], "logits", inputs.adapt_config(config)
    )


@pytest.mark.parametrize(
    "function",
    [
        pytest.param(lambda x: x[:, :3].repeat(4, 1), id="repeated"),
        pytest.param(lambda x: x[:, :3].T, id="transposed"),
        pytest.param(lambda x: x[:, :3].flatten(), id="flattened"),
    ],
)
def test_member_with_wrong_row_count_raises(function):
    with raises_user_error("output_shape_mismatch", r"members\[0\]"):
        compute_member_outputs(function, INPUTS)


def test_member_may_squeeze_single_row_batch():
    row_count = ROWS_PER_CALL + 1  # the last call has one row

    outputs = compute_member_outputs(torch.squeeze, torch.zeros(row_count, 3))

    assert outputs.shape == (row_count, 1, 3)


def test_output_size_multiple_of_class_count_raises():
    with raises_user_error("output_shape_mismatch", "6 outputs"):
        compute_teacher_outputs(lambda x: x[:, :3].repeat(1, 2))


def test_output_without_labeled_rows_warns():
    with pytest.warns(EnD2Warning, match="classes_without_labels"):
        compute_teacher_outputs(lambda x: nn.functional.pad(x[:, :3], (0, 1), value=-5))
