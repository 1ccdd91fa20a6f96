"""The series that replace the special functions that ONNX lacks."""

import numpy as np
import pytest
import torch
from scipy import special

from end2_lightning.serving import decompositions


@pytest.mark.parametrize(
    ("series", "reference"),
    [(decompositions.digamma, special.digamma), (decompositions.lgamma, special.gammaln)],
)
def test_series_matches_scipy(series, reference):
    x = torch.logspace(-6, 9, 200, dtype=torch.float64)
    np.testing.assert_allclose(series(x), reference(x.numpy()), rtol=1e-9, atol=1e-8)
