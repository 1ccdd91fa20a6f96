"""Errors from reading and validating NumPy arrays."""

import numpy as np
import pytest
from helpers import raises_user_error
from hypothesis import given
from hypothesis import strategies as st

from end2_lightning.data.numpy_files import read_arrays, validate_inputs
from end2_lightning.utils.errors import UserError

# No signature, and those of a zip archive, an .npy file and a pickle.
FILE_SIGNATURES = [b"", b"PK\x03\x04", b"\x93NUMPY\x01\x00", b"\x80\x04"]


@given(signature=st.sampled_from(FILE_SIGNATURES), payload=st.binary(max_size=60))
def test_read_arrays_raises_user_error_on_random_bytes(tmp_path_factory, signature, payload):
    path = tmp_path_factory.getbasetemp() / "random_bytes.npz"
    path.write_bytes(signature + payload)
    with pytest.raises(UserError, match=r"random_bytes\.npz"):
        read_arrays(path)


def test_validate_inputs_names_row_of_missing_value():
    with raises_user_error("missing_value", match="row 1"):
        validate_inputs([[1, 2], [3, np.nan]], "x")
