"""Helpers that deploy untrained networks, for tests of components that must work with any model."""

from types import SimpleNamespace
from unittest import mock

import numpy as np
import pandas as pd
import torch

from end2_lightning import Dataset, Labelled
from end2_lightning.config import CalibrationConfig, ExperimentConfig, TableDataConfig
from end2_lightning.data.kind_inference import infer_kind_from_shape
from end2_lightning.experiment.cross_validation import Split
from end2_lightning.experiment.postprocessing import fit_postprocessing
from end2_lightning.ingestion.modalities import create_ingestor
from end2_lightning.ingestion.raw_dataset import RawDataset
from end2_lightning.models.factory import Architecture
from end2_lightning.serving.inference_model import make_bundle
from end2_lightning.tabular.input_kind import TableKind
from end2_lightning.tabular.schema import TableSchema
from end2_lightning.tasks.classification import ClassificationTask
from end2_lightning.tasks.regression import RegressionTask

MLP_SPEC = {"_target_": "mlp", "width": 8, "depth": 1}
TASKS = {"classification": ClassificationTask(["common", "rare"]), "regression": RegressionTask()}


def build_untrained_bundle(
    inputs,
    task_name="classification",
    network_spec=MLP_SPEC,
    input_kind=None,
    scaling="standardise",
):
    """Return the bundle of an ensemble of two untrained networks, with its scaling fitted on `inputs`."""
    if input_kind is None:
        input_kind = infer_kind_from_shape(inputs.shape[1:])
    input_kind = input_kind.with_fitted_state(inputs, scaling)
    architecture = Architecture(network_spec, input_kind, 2)
    network_weights = [architecture.build_network(seed).state_dict() for seed in (0, 1)]

    task = TASKS[task_name]
    method = task.build_member_method(None)
    bundle = make_bundle(
        "ensemble", task, input_kind, method, network_spec, network_weights, [1.0, 1.0]
    )
    return bundle.replace_metadata(is_ensemble=True)


def deploy_bundle(bundle, train, validation, test, ood=None, **calibration_options):
    """Return the result of `fit_postprocessing` for `bundle`, without measuring its serving costs."""
    dataset = Dataset(bundle.metadata.classes, train, validation, test, ood)
    ensemble = mock.Mock(
        has_seen_validation_rows=False, is_in_sample=False, device=torch.device("cpu")
    )
    split = mock.Mock(Split, data=SimpleNamespace(dataset=dataset), ensemble=ensemble, folds=())
    split.labeled_rows = {"val": validation}
    config = ExperimentConfig(calibration=CalibrationConfig(**calibration_options))
    with mock.patch("end2_lightning.experiment.postprocessing.measure_serving_costs"):
        return fit_postprocessing({split: bundle}, split, config)


def deploy_untrained_model(
    train_inputs, validation_inputs, test_inputs, ood=None, **bundle_options
):
    """Return `deploy_bundle` of an untrained ensemble, for inputs without labels."""
    bundle = build_untrained_bundle(train_inputs, **bundle_options)
    train = add_zero_labels(train_inputs)
    validation = add_zero_labels(validation_inputs)
    test = add_zero_labels(test_inputs)
    return deploy_bundle(bundle, train, validation, test, ood)


def add_zero_labels(inputs):
    labels = torch.zeros(len(inputs), dtype=torch.long)
    return Labelled(inputs, labels, torch.arange(len(inputs)))


def encode_training_table(table, task_name="classification"):
    """Return the input kind that is fitted on `table`, and the features of `table`."""
    raw_dataset = RawDataset.from_labeled_inputs(table, pd.Series(0, table.index), "y", "x")
    train = add_zero_labels(torch.arange(len(table)))
    ingestor = create_ingestor(TableKind.from_columns(TableSchema([])))
    fitted = ingestor.fit(raw_dataset, train, TASKS[task_name], TableDataConfig())
    return fitted.input_kind, fitted.inputs


def make_parcels_table(row_count, seed):
    """Return a table with a positive, a signed, a sparse and an incomplete sparse column."""
    generator = np.random.default_rng(seed)
    weights = generator.lognormal(5, 2, row_count)
    temperatures = generator.normal(5, 5, row_count)
    has_refund = generator.random(row_count) < 0.06
    refunds = generator.lognormal(3, 1, row_count)
    is_fee_missing = generator.random(row_count) < 0.05
    has_fee = generator.random(row_count) < 0.1
    columns = {
        "weight": weights,
        "temperature": temperatures,
        "refund": np.where(has_refund, refunds, 0),
        "fee": np.where(is_fee_missing, np.nan, has_fee),
    }
    return pd.DataFrame(columns)
