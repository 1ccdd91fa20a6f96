"""How a user's network factory receives the input shape and the output size."""

import re
from unittest import mock

import pytest
import torch
from helpers import raises_user_error
from torch import nn

from end2_lightning.data.kind_inference import infer_kind_from_shape
from end2_lightning.models.factory import Architecture

INPUTS = torch.randn(120, 4, generator=torch.Generator().manual_seed(0))
CLASS_COUNT = 3


def build_with_keywords(width=2, *, output_size, input_shape):
    return nn.Sequential(nn.Linear(input_shape[0], width), nn.Linear(width, output_size))


def build_with_other_names(shape, outputs):
    return nn.Linear(shape[0], outputs)


def build_without_shape_parameters(pretrained=False, progress=True):
    return nn.Linear(4, 3)


def make_architecture(target, **options):
    input_kind = infer_kind_from_shape((4,)).with_fitted_state(INPUTS, "standard")
    return Architecture.from_data(
        {"_target_": target, **options}, "net", input_kind, INPUTS, CLASS_COUNT
    )


def test_shape_arguments_are_passed_by_name():
    network = make_architecture(f"{__name__}.build_with_keywords", width=5).build_network()

    assert network[0].weight.shape == (5, 4)


def test_shape_arguments_fall_back_to_position():
    network = make_architecture(f"{__name__}.build_with_other_names").build_network()

    assert network.weight.shape == (CLASS_COUNT, 4)


@pytest.mark.parametrize(
    "target", ["torchvision.models.resnet18", f"{__name__}.build_without_shape_parameters"]
)
def test_factory_without_shape_parameters_raises_before_call(target):
    forbid_building = mock.patch.object(Architecture, "build_network", side_effect=AssertionError)

    with forbid_building, raises_user_error("invalid_network", re.escape(target)):
        make_architecture(target)
