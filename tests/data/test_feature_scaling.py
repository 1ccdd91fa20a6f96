"""Feature scaling on ill-conditioned inputs and outliers."""

import json

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import TINY_HOLDOUT
from torch.testing import assert_close

from end2_lightning.data.kind_inference import infer_kind_from_shape
from end2_lightning.data.scaling import apply_scaling, fit_scaling


def draw_normal_features(row_count):
    generator = torch.Generator().manual_seed(0)
    return torch.randn(row_count, 2, dtype=torch.float64, generator=generator)


def draw_sparse_features():
    """Return features [1000, 2], of which the second is 0 in 90% of the rows."""
    features = draw_normal_features(1000)
    features[:900, 1] = 0
    return features


def standardize_features(features):
    input_kind = infer_kind_from_shape(features.shape[1:])
    return input_kind.with_fitted_state(features, "standardise")(features)


def apply_quantile_scaling(inputs, training_features):
    state = fit_scaling(training_features, "quantile")
    return apply_scaling(inputs, state, "quantile")


def test_standardization_handles_large_offset_and_constant_feature():
    features = draw_normal_features(100)
    constant_feature = torch.full((100, 1), 0.1, dtype=torch.float64)
    ill_conditioned = torch.cat([1e6 + 1e-3 * features, constant_feature], 1)

    actual = standardize_features(ill_conditioned)

    assert_close(actual[:, :2], standardize_features(features))
    assert actual[:, 2].abs().max() < 1e-9


def test_quantile_scaling_ignores_training_outlier():
    features = draw_sparse_features()
    features_with_outlier = features.clone()
    features_with_outlier[999] = 999_999

    actual = apply_quantile_scaling(features, training_features=features_with_outlier)

    expected = apply_quantile_scaling(features, training_features=features)
    assert_close(actual, expected, atol=0.05, rtol=0)


def test_quantile_scaling_bounds_extreme_inputs():
    extreme_inputs = torch.tensor([[1e38, -1e38]])
    scaled = apply_quantile_scaling(
        extreme_inputs, training_features=draw_sparse_features().float()
    )
    assert scaled[0].tolist() == pytest.approx([3, -3])


@pytest.mark.usefixtures("short_detector_training", "without_figures")
def test_log_normal_features_with_outliers_are_learned(workspace):
    features = np.exp(3 * np.random.default_rng(0).normal(size=(1500, 3)))
    table = pd.DataFrame(features, columns=["a", "b", "c"])
    table["label"] = table["a"] > table["b"]
    table.loc[:3, "b"] = 9e9
    table.to_csv(workspace.directory / "skewed.csv", index=False)
    data_overrides = ["data=table", "data.path=skewed.csv", "data.target=label"]

    run = workspace.run_command(
        *data_overrides, *TINY_HOLDOUT, "model=ensemble", "ensemble.steps=250"
    )

    assert run.get_method_rows("ensemble")["error"].item() < 0.05
    metadata = json.loads((run.directory / "model" / "bundle.json").read_text())
    assert metadata["net"]["_target_"] == "tabular"
