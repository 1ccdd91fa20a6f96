"""Chance matches are not duplicates, every entity candidate is probed, and held-out rows cover the frequent classes."""

from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import raises_user_error
from split_helpers import load_frame

from end2_lightning.config import TableDataConfig
from end2_lightning.data.dataset import Labelled
from end2_lightning.data.splitting import SplitConstraints
from end2_lightning.deployment.overlap import has_training_rows, matches_row_digests, summarize_rows
from end2_lightning.experiment.saved_model import constrain_rows
from end2_lightning.experiment.training_overlap import hash_seen_rows
from end2_lightning.ingestion.class_coverage import split_with_class_coverage
from end2_lightning.ingestion.holdout_file import HoldoutFile, replace_test_rows
from end2_lightning.ingestion.label_reader import create_label_reader
from end2_lightning.ingestion.labeled_files import read_raw_dataset
from end2_lightning.ingestion.leakage_probe import LeakageProbe
from end2_lightning.ingestion.split_verification import mark_training_duplicates
from end2_lightning.tasks.classification import ClassificationTask

PROTOTYPE_COUNT = 40
PROTOTYPE_SEED = 9
CATEGORIES = np.array(list("abcd"))


def load_with_validation(directory, frame, **options):
    """Load `frame` with a validation set in place of cross-validation."""
    return load_frame(directory, frame, validation_size=0.1, text_encoder=None, **options)


def rescore_frame(directory, dataset, frame, **options):
    """Return the test set that results from rescoring `dataset` on `frame`."""
    path = directory / "new.csv"
    frame.to_csv(path, index=False)
    config = TableDataConfig(target="y", **options)
    return replace_test_rows(dataset, config, HoldoutFile(path)).test


def draw_correlated_categories(row_count, column_count, cell_noise, label_noise, seed):
    """Return independent draws of fixed prototype rows, in which a fraction `cell_noise` of the cells is random."""
    prototype_generator = np.random.default_rng(PROTOTYPE_SEED)
    prototypes = prototype_generator.integers(len(CATEGORIES), size=(PROTOTYPE_COUNT, column_count))
    generator = np.random.default_rng(seed)
    prototype_ids = generator.integers(PROTOTYPE_COUNT, size=row_count)

    codes = prototypes[prototype_ids]
    is_noisy = generator.random(codes.shape) < cell_noise
    random_codes = generator.integers(len(CATEGORIES), size=codes.shape)
    codes = np.where(is_noisy, random_codes, codes)
    is_flipped = generator.random(row_count) < label_noise
    is_positive = (prototype_ids % 2 == 0) ^ is_flipped

    frame = pd.DataFrame(CATEGORIES[codes]).add_prefix("x")
    frame["y"] = np.where(is_positive, "p", "q")
    return frame


def make_entity_frame(id_column, entity_count, rows_per_entity):
    """Return similar rows with one label for each value of `id_column`, in random order."""
    generator = np.random.default_rng(0)
    entity_ids = generator.permutation(np.arange(entity_count).repeat(rows_per_entity))
    centers = generator.normal(size=(entity_count, 6))[entity_ids]
    noise = generator.normal(0, 0.3, centers.shape)

    frame = pd.DataFrame(centers + noise).add_prefix("x")
    frame[id_column] = [f"P{entity_id}" for entity_id in entity_ids]
    frame["y"] = [f"k{entity_id % 2}" for entity_id in entity_ids]
    return frame


def make_grouped_dataset(groups_per_class):
    """Return a dataset of two classes, with 40 rows in each group."""
    group_ids = torch.arange(2 * groups_per_class).repeat_interleave(40)
    return Labelled(group_ids, group_ids % 2, constraints=SplitConstraints(group_ids))


@pytest.mark.parametrize(
    ("column_count", "cell_noise", "label_noise"),
    [(6, 0, 0.2), (6, 0.03, 0.2), (6, 0.1, 0), (14, 0.03, 0), (14, 0, 0.2)],
)
def test_chance_matches_of_correlated_categories_are_scored(
    tmp_path, column_count, cell_noise, label_noise
):
    train = draw_correlated_categories(2000, column_count, cell_noise, label_noise, seed=0)
    test = draw_correlated_categories(500, column_count, cell_noise, label_noise, seed=1)

    dataset = load_with_validation(tmp_path, train, test=test, split="random")

    assert len(dataset.test) >= 495
    if dataset.test.weights is not None:
        is_downweighted = dataset.test.weights < 0.9
        assert is_downweighted.double().mean() < 0.05
    is_duplicate = dataset.train.constraints.is_duplicate
    if is_duplicate is not None:
        assert is_duplicate.double().mean() < 0.01


def test_mark_training_duplicates_requires_matches_beyond_chance():
    training_hashes, independent_hashes = np.random.default_rng(0).integers(3000, size=(2, 1000))
    is_distinctive = np.zeros(1000, bool)

    assert not mark_training_duplicates(independent_hashes, training_hashes, is_distinctive).any()
    assert mark_training_duplicates(training_hashes[:100], training_hashes, is_distinctive).all()


@pytest.mark.parametrize("id_column", ["patient_no", "donor"])
def test_private_entity_column_is_held_out(tmp_path, id_column):
    frame = make_entity_frame(id_column, entity_count=15, rows_per_entity=20)

    dataset = load_with_validation(tmp_path, frame)

    assert dataset.train.constraints.group_column == id_column


def test_held_out_groups_cover_all_classes():
    dataset = make_grouped_dataset(groups_per_class=3)
    group_ids = dataset.constraints.group_ids

    train_indices, test_indices = split_with_class_coverage(
        dataset, dataset.labels, 0.2, 0, "data.test_size"
    )

    assert dataset.labels[test_indices].bincount().tolist() == [40, 40]
    assert not torch.isin(group_ids[test_indices], group_ids[train_indices]).any()


def test_three_splits_with_two_groups_per_class_raise():
    dataset = make_grouped_dataset(groups_per_class=2)
    train_indices, _ = split_with_class_coverage(dataset, dataset.labels, 0.2, 0, "data.test_size")
    train = dataset[train_indices]

    with raises_user_error("invalid_split", r"data\.test.*data\.split=random"):
        split_with_class_coverage(train, train.labels, 0.1, 0, "data.validation_size")


def test_entities_are_probed_despite_many_rare_classes(tmp_path):
    # The privacy rules do not treat site codes as entities.
    frame = make_entity_frame("site", entity_count=24, rows_per_entity=20)
    frame.loc[:59, "y"] = [f"rare{index // 3}" for index in range(60)]

    dataset = load_with_validation(tmp_path, frame)

    assert dataset.train.constraints.group_column == "site"


def test_recurring_entities_are_probed_after_inferred_time_is_rejected(tmp_path, monkeypatch):
    drift_ratios = iter([1.3, None])
    monkeypatch.setattr(LeakageProbe, "measure_drift", lambda *_: next(drift_ratios))
    frame = make_entity_frame("patient_id", entity_count=15, rows_per_entity=20)
    frame["date"] = pd.date_range("2024-01-01", periods=len(frame)).astype(str)

    dataset = load_with_validation(tmp_path, frame)

    assert dataset.train.constraints.group_column == "patient_id"
    assert dataset.train.constraints.time_column is None


def test_training_row_hashes_ignore_duplicates_in_training_file(tmp_path):
    frame = make_entity_frame("patient_id", entity_count=300, rows_per_entity=1)
    frame = frame.drop(columns="patient_id")
    dataset = load_with_validation(
        tmp_path, pd.concat([frame, frame]), test=frame.assign(x0=0.5), split="random"
    )

    training_hashes = hash_seen_rows(SimpleNamespace(dataset=dataset, config=None))

    distinct_hashes = np.unique(training_hashes)
    digests = summarize_rows(training_hashes)
    assert len(distinct_hashes) == len(frame)
    assert has_training_rows(distinct_hashes[:50], training_hashes)
    assert matches_row_digests(distinct_hashes, digests)
    assert matches_row_digests(distinct_hashes.repeat(2), digests)


def test_rescoring_keeps_chance_matches(tmp_path):
    training_frame = draw_correlated_categories(600, 6, 0.1, 0.2, seed=0)
    new_frame = draw_correlated_categories(200, 6, 0.1, 0.2, seed=1)
    dataset = load_with_validation(tmp_path, training_frame, split="random")

    assert len(rescore_frame(tmp_path, dataset, new_frame)) == 200


def test_evaluation_weighs_duplicates_once_and_groups_by_all_columns(tmp_path):
    frame = make_entity_frame("patient_id", entity_count=100, rows_per_entity=2)
    dataset = load_with_validation(tmp_path, frame[:100], split="random")
    source_indices = np.arange(110) % 100  # the last ten new rows duplicate the first ten
    new_frame = frame[100:].iloc[source_indices].assign(clinic=source_indices // 2)
    # Each duplicated row weighs half as much as a unique row, and the mean weight is 1.
    expected_weights = np.where(source_indices < 10, 0.55, 1.1)

    training_rows = frame.iloc[dataset.train.row_indices[:5].numpy()]
    sweep_test_set = rescore_frame(tmp_path, dataset, pd.concat([new_frame, training_rows]))
    np.testing.assert_allclose(sweep_test_set.weights, expected_weights)

    new_frame.to_csv(tmp_path / "new.csv", index=False)
    task = ClassificationTask(dataset.classes)
    raw_dataset = read_raw_dataset(dataset.kind.reader, tmp_path / "new.csv", task, "y")
    labels = create_label_reader(task).to_tensor(raw_dataset.labels, "new.csv")
    model_test_set = constrain_rows(
        dataset.kind, raw_dataset, labels, None, group_columns=["patient_id", "clinic"]
    )
    np.testing.assert_allclose(model_test_set.weights, expected_weights)

    new_frame["group_id"] = model_test_set.constraints.group_ids.numpy()
    for column in ("patient_id", "clinic"):
        group_counts = new_frame.groupby(column)["group_id"].nunique()
        assert group_counts.max() == 1


def test_rescoring_applies_and_requires_weight_column(tmp_path):
    training_frame = draw_correlated_categories(600, 6, 0.1, 0.2, seed=0).assign(w=1.0)
    dataset = load_with_validation(tmp_path, training_frame, split="random", weight="w")
    new_frame = draw_correlated_categories(30, 6, 0.9, 0.2, seed=1)
    new_frame["w"] = [1.0, 3.0, 0.0] * 10

    test_set = rescore_frame(tmp_path, dataset, new_frame, weight="w")

    assert test_set.row_indices.tolist() == np.flatnonzero(new_frame["w"]).tolist()
    assert test_set.weights.tolist() == [0.5, 1.5] * 10
    with raises_user_error("missing_column", "'w'"):
        rescore_frame(tmp_path, dataset, new_frame.drop(columns="w"), weight="w")
