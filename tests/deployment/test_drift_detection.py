"""Drift detection on tables."""

import numpy as np
import pytest
import torch
from untrained_models import (
    add_zero_labels,
    build_untrained_bundle,
    encode_training_table,
    make_parcels_table,
)

from end2_lightning.deployment.drift import assign_drift_bins, detect_drift, fit_drift_reference
from end2_lightning.serving.inference_model import InferenceModel


@pytest.fixture(scope="module")
def encoded_parcels():
    return encode_training_table(make_parcels_table(600, seed=0))


def describe_drifted_columns(bundle, train_inputs, new_inputs):
    """Return the description of each column of `new_inputs` that has drifted from `train_inputs`, by name."""
    input_kind = InferenceModel(bundle).input_kind
    reference = fit_drift_reference(input_kind, add_zero_labels(train_inputs), None, {})
    encoded_inputs = input_kind.reader.encode_inputs(new_inputs, "x")
    bin_indices = assign_drift_bins(reference, input_kind, encoded_inputs, {})
    results = detect_drift(reference, bin_indices, len(bin_indices), is_chronological=False)
    return {result.column_name: result.description for result in results}


@pytest.mark.parametrize(
    ("new_values", "expected"),
    [
        ({}, {}),
        ({"refund": np.nan}, {"column refund": "is empty more often"}),
        ({"fee": np.nan}, {"column fee": "is empty more often"}),
        ({"refund": 0.0}, {"column refund": "is lower"}),
    ],
)
def test_detect_drift_reports_sparse_column_that_becomes_constant(
    encoded_parcels, new_values, expected
):
    input_kind, train_inputs = encoded_parcels
    bundle = build_untrained_bundle(train_inputs, input_kind=input_kind)
    new_table = make_parcels_table(600, seed=1).assign(**new_values)
    assert describe_drifted_columns(bundle, train_inputs, new_table) == expected


def test_detect_drift_monitors_every_column_of_wide_table():
    generator = torch.Generator().manual_seed(0)
    train_inputs, new_inputs = torch.randn(2, 100, 1600, generator=generator)
    new_inputs[:, 1500] += 3
    bundle = build_untrained_bundle(train_inputs)
    descriptions = describe_drifted_columns(bundle, train_inputs, new_inputs.numpy())
    assert descriptions == {"feature 1500": "is higher"}
