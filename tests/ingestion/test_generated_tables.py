"""The split, privacy and masking properties of randomly generated tables, without training."""

import json
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from split_helpers import (
    assert_folds_are_chronological,
    compute_leaked_fraction,
    get_tested_indices,
)

from benchmarks.table_generator import generate_draw
from end2_lightning.config import TableDataConfig
from end2_lightning.ingestion.loaders import load_table
from end2_lightning.tasks.multi_regression import MultiRegressionTask

#: Together, the draws of these seeds cover every task, time format, entity format, row order and type of duplicates.
SEEDS = (1, 2, 4, 5, 6, 7, 9, 10, 11, 12, 16, 19)


@pytest.fixture(scope="module", params=SEEDS)
def draw(request):
    """A generated table, with the ground truth about its entities, timestamps and duplicates."""
    return generate_draw(request.param, row_count=600)


@pytest.fixture(scope="module")
def dataset(draw, tmp_path_factory):
    """The table of `draw`, loaded with three cross-validation folds."""
    path = tmp_path_factory.mktemp("draw") / "past.csv"
    draw.past.to_csv(path, index=False)
    options = draw.scenario.data_settings
    if draw.scenario.task == "two_targets":
        options["task"] = "multi_regression"
    config = TableDataConfig(path=str(path), validation_size=None, folds=3, **options)
    return load_table(config, Path())


def test_duplicates_stay_together_and_count_once(draw, dataset):
    # A duplicated placeholder is indistinguishable from another placeholder, so each gets a unique ID.
    unique_ids = -1 - np.arange(len(draw.past))
    source_ids = np.where(draw.is_placeholder, unique_ids, draw.source_rows)

    tested_ids = source_ids[get_tested_indices(dataset)]

    assert compute_leaked_fraction(dataset, source_ids) == 0
    assert len(np.unique(tested_ids)) == len(tested_ids)


def test_split_constraints_match_scenario(draw, dataset):
    scenario = draw.scenario
    constraints = dataset.train.constraints

    if scenario.drift > 1 or "time" in scenario.data_settings:
        assert_folds_are_chronological(dataset, draw.times)

    has_new_named_entities = scenario.entities == "new" and scenario.entity_column
    has_configured_group = "group" in scenario.data_settings
    if has_configured_group or (has_new_named_entities and not constraints.time_column):
        assert compute_leaked_fraction(dataset, draw.entity_ids) == 0

    if scenario.is_independent and constraints:
        source_ids = draw.source_rows[dataset.train.row_indices]
        assert constraints.group_column is None
        assert constraints.time_column is None
        assert len(constraints.group_ids.unique()) > 0.9 * len(np.unique(source_ids))


def test_reader_stores_no_entity_name(draw, dataset):
    metadata = dataset.kind.reader.build_export_metadata()
    serialized_metadata = json.dumps(metadata).lower()

    assert '"columns"' in serialized_metadata
    for entity_name in draw.entity_names:
        assert entity_name.lower() not in serialized_metadata


def test_missing_targets_are_masked_individually(draw, dataset):
    is_missing = draw.past[draw.scenario.targets].isna().to_numpy()
    labeled_indices = np.flatnonzero(~is_missing.all(1))

    assert dataset.train.row_indices.tolist() == labeled_indices.tolist()
    for fold in dataset.folds:
        is_masked = fold.test.labels.isnan().reshape(len(fold.test), -1)
        np.testing.assert_array_equal(is_masked, is_missing[fold.test.row_indices])


def test_sample_errors_weight_sparse_target_equally():
    labels = torch.tensor([[1.0, 3.0]] + [[1.0, torch.nan]] * 4)
    prediction = SimpleNamespace(mean=torch.zeros(5, 2))
    task = MultiRegressionTask(["y", "y2"])

    errors = task.compute_sample_errors(prediction, labels)

    assert errors.mean() == pytest.approx((1**2 + 3**2) / 2)
