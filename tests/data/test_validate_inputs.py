"""`validate_inputs` normalizes the channel axis of images, and rejects arrays that are not finite numbers."""

import math

import numpy as np
import pytest
from helpers import raises_user_error
from hypothesis import given
from hypothesis import strategies as st

from end2_lightning import UserError
from end2_lightning.data.numpy_files import validate_inputs


@pytest.mark.parametrize(
    "shape", [(9, 9, 3), (9, 7, 1), (4, 4, 3), (16, 16, 8), (8, 8, 32), (20, 12, 6)]
)
def test_channel_axis_is_detected_first_or_last(shape):
    channels_last = np.random.default_rng(0).random((2, *shape))
    channels_first = np.moveaxis(channels_last, -1, 1)
    for images in (channels_last, channels_first):
        assert np.array_equal(validate_inputs(images, "x"), channels_last)
        assert np.array_equal(validate_inputs(images, "x", shape), channels_last)


def test_ambiguous_channel_axis_requires_channels_option():
    images = np.zeros((2, 9, 6, 12))
    with raises_user_error("ambiguous_image_layout", match=r"data\.channels=first"):
        validate_inputs(images, "x")
    assert validate_inputs(images, "x", channels="first").shape == (2, 6, 12, 9)


@given(
    shape=st.lists(st.integers(0, 5), max_size=5),
    dtype=st.sampled_from(["u1", "i8", ">f4", "f2", "f8", "?", "c8", "U2", "M8[s]"]),
    data=st.data(),
)
def test_arbitrary_array_yields_finite_inputs_or_user_error(shape, dtype, data):
    byte_count = math.prod(shape) * np.dtype(dtype).itemsize
    content = data.draw(st.binary(min_size=byte_count, max_size=byte_count))
    array = np.frombuffer(content, dtype).reshape(shape)
    try:
        inputs = validate_inputs(array, "inputs.npy")
    except UserError as error:
        assert "inputs.npy" in str(error)
    else:
        assert len(inputs) == len(array)
        assert inputs.size == array.size
        assert np.isfinite(inputs).all()
