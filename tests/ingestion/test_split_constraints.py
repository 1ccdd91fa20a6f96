"""A user's groups, times and test files are respected, inference only adds constraints, and an invalid split raises."""

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import raises_user_error
from PIL import Image
from sklearn.neighbors import NearestNeighbors
from split_helpers import (
    assert_folds_are_chronological,
    compute_leaked_fraction,
    get_tested_indices,
    load_frame,
)

from end2_lightning.api.inputs import build_estimator_dataset
from end2_lightning.config import DataConfig, ImageDataConfig
from end2_lightning.data.splitting import Splitter
from end2_lightning.ingestion.duplicates import DuplicateIndex
from end2_lightning.ingestion.loaders import load_images
from end2_lightning.ingestion.modality_inference import prepare_in_memory_inputs
from end2_lightning.utils import diagnostics


def load_as_array(frame, groups=None):
    """Load the features of `frame` as an array without column names, as the estimators do."""
    features = frame.drop(columns="y").to_numpy()
    input_kind, inputs = prepare_in_memory_inputs({"x": features})
    config = DataConfig(name="arrays", _target_="data/arrays", validation_size=None)
    return build_estimator_dataset(input_kind, inputs["x"], frame["y"], [], groups, None, config)


def make_entities(entity_count, rows_per_entity, noise_std, column_count=6, seed=0):
    """Return a frame with similar rows and one random label for each entity, and the entity ID of each row."""
    generator = np.random.default_rng(seed)
    entity_ids = np.arange(entity_count).repeat(rows_per_entity)
    centers = generator.normal(size=(entity_count, column_count))[entity_ids]
    noise = generator.normal(0, noise_std, centers.shape)

    frame = pd.DataFrame(centers + noise).add_prefix("x")
    frame["y"] = generator.choice(["no", "yes"], entity_count)[entity_ids]
    return frame, entity_ids


def make_independent_rows(row_count, column_count=6, seed=0):
    frame, _ = make_entities(
        row_count, rows_per_entity=1, noise_std=0, column_count=column_count, seed=seed
    )
    return frame


def find_clusters(frame):
    duplicate_index = DuplicateIndex.from_cells(frame.drop(columns="y"))
    return duplicate_index.find_similarity_clusters()


def compute_intact_fraction(cluster_ids, entity_ids):
    """Return the fraction of the entities whose rows are all in one cluster."""
    cluster_counts = pd.Series(cluster_ids).groupby(entity_ids).nunique()
    return (cluster_counts == 1).mean()


@pytest.mark.parametrize("placeholder", [0.0, 0.123])
def test_placeholder_rows_do_not_merge_user_groups(placeholder):
    frame, patient_ids = make_entities(40, rows_per_entity=25, noise_std=0.1)
    frame.iloc[::25, :6] = placeholder

    dataset = load_as_array(frame, patient_ids)

    assert compute_leaked_fraction(dataset, patient_ids) == 0
    assert len(dataset.train.constraints.group_ids.unique()) == 40
    assert len(get_tested_indices(dataset)) == len(frame)


def test_duplicate_chain_leaks_neither_groups_nor_rows():
    frame, patient_ids = make_entities(40, rows_per_entity=10, noise_std=0.1)
    # Each patient's first row duplicates the previous patient's last row.
    source_indices = np.arange(len(frame))
    source_indices[10::10] = np.arange(9, 390, 10)
    frame = frame.iloc[source_indices].reset_index(drop=True)

    dataset = load_as_array(frame, patient_ids)

    assert compute_leaked_fraction(dataset, patient_ids) == 0
    assert compute_leaked_fraction(dataset, source_indices) == 0


def test_single_user_group_raises():
    frame, _ = make_entities(10, rows_per_entity=5, noise_std=0.1)

    with raises_user_error("invalid_split", "groups"):
        load_as_array(frame, np.zeros(50))


@pytest.mark.parametrize("validation_size", [None, 0.1])
def test_time_key_with_single_early_row_raises(tmp_path, validation_size):
    frame = make_independent_rows(50)
    frame["day"] = ["2024-01-01"] + ["2024-06-01"] * 49

    with raises_user_error("invalid_split", r"data\.time=day"):
        load_frame(tmp_path, frame, time="day", validation_size=validation_size)


def test_validation_rows_follow_single_training_period(tmp_path):
    frame = make_independent_rows(50)
    frame["year"] = [2023] * 35 + [2024] * 15

    dataset = load_frame(tmp_path, frame, time="year", validation_size=0.1)

    assert len(dataset.train) == 35
    assert len(dataset.validation) == 5
    assert len(dataset.test) == 10
    assert dataset.train.row_indices.max() == 34


@pytest.mark.parametrize("config_key", ["group", "time"])
def test_verify_split_detects_violated_constraint(tmp_path, monkeypatch, config_key):
    frame, entity_ids = make_entities(10, rows_per_entity=5, noise_std=0.1)
    frame["visit"] = entity_ids
    alternating_fold = (torch.arange(0, 50, 2), torch.arange(1, 50, 2))
    monkeypatch.setattr(Splitter, "split_folds", lambda *_: [alternating_fold])

    with raises_user_error("invalid_split", rf"data\.{config_key}=visit"):
        load_frame(tmp_path, frame, **{config_key: "visit"})


@pytest.mark.parametrize(
    ("column", "expected_code", "is_input"),
    [("Country", "recurring_entities", True), ("patient", "shared_entities", False)],
)
def test_inferred_entities_drop_no_user_test_row(tmp_path, column, expected_code, is_input):
    frame, entity_ids = make_entities(30, rows_per_entity=16, noise_std=0.1)
    # Distinct names without digits: "aaa" to "zzz", then "aaaa" to "dddd".
    names = [chr(ord("a") + index % 26) * (3 + index // 26) for index in range(30)]
    frame[column] = [names[entity_id] for entity_id in entity_ids]
    is_test = np.arange(len(frame)) % 4 == 0

    with diagnostics.collect_findings() as findings:
        dataset = load_frame(tmp_path, frame[~is_test], test=frame[is_test])

    assert len(dataset.test) == is_test.sum()
    assert expected_code in {finding.code for finding in findings}
    assert (column in dataset.kind.columns.names) == is_input


def test_entity_column_is_preferred_to_dependent_integer_features(tmp_path):
    generator = np.random.default_rng(1)
    compound_ids = np.arange(90).repeat(8)
    row_count = len(compound_ids)
    feature_names = ["atoms", "bonds", "rings", "donors"]
    frame = pd.DataFrame(index=range(row_count))
    for name in feature_names:
        counts = generator.integers(300, size=90)[compound_ids]
        frame[name] = counts + (generator.random(row_count) < 0.1)
    frame["dose"] = generator.random(row_count)
    frame["compound"] = generator.permutation(90)[compound_ids]
    frame["y"] = generator.choice(["no", "yes"], 90)[compound_ids]

    dataset = load_frame(tmp_path, frame)

    assert dataset.train.constraints.group_column == "compound"
    assert set(feature_names) <= set(dataset.kind.columns.names)
    assert compute_leaked_fraction(dataset, compound_ids) == 0


def test_leakage_beyond_user_group_adds_constraint(tmp_path):
    frame, patient_ids = make_entities(40, rows_per_entity=12, noise_std=0.1)
    frame["visit"] = np.arange(len(frame)) // 2
    frame["patient"] = patient_ids

    dataset = load_frame(tmp_path, frame, group="visit")

    assert dataset.train.constraints.group_column == "visit"
    assert dataset.train.constraints.other_group_columns == ("patient",)
    assert compute_leaked_fraction(dataset, patient_ids) == 0


@pytest.mark.parametrize(
    "options", [{}, {"time": "month", "folds": 2}], ids=["inferred", "configured"]
)
@pytest.mark.parametrize("month_format", ["{year}-{month:02}", "{year}{month:02}", "{index}"])
def test_panel_sorted_by_shop_is_tested_on_later_months(tmp_path, month_format, options):
    shop_ids, month_indices = np.divmod(np.arange(40 * 12), 12)
    frame = make_independent_rows(len(shop_ids), column_count=2)
    angles = month_indices / 4
    frame["y"] = np.cos(angles) * frame["x0"] + np.sin(angles) * frame["x1"] > 0
    frame["shop"] = shop_ids
    months = [
        month_format.format(year=2023 + index // 8, month=index % 8 + 1, index=index)
        for index in range(12)
    ]
    frame["month"] = [months[index] for index in month_indices]

    with diagnostics.collect_findings() as findings:
        dataset = load_frame(tmp_path, frame, **options)

    assert "drift" in {finding.code for finding in findings}
    assert_folds_are_chronological(dataset, month_indices)


@pytest.mark.parametrize(
    ("entity_count", "rows_per_entity", "noise_std"), [(60, 15, 0.3), (24, 70, 0.1)]
)
def test_near_duplicate_clusters_are_held_out_without_groups(
    entity_count, rows_per_entity, noise_std
):
    frame, entity_ids = make_entities(entity_count, rows_per_entity, noise_std, column_count=8)

    dataset = load_as_array(frame)

    leaked_row_counts = []
    for fold in dataset.folds:
        training_row_counts = np.bincount(
            entity_ids[fold.train.row_indices], minlength=entity_count
        )
        leaked_row_counts.append(training_row_counts[entity_ids[fold.test.row_indices]])
    # Where two clusters overlap, a few of their rows are indistinguishable.
    assert np.concatenate(leaked_row_counts).mean() < 0.05 * rows_per_entity


def test_entities_are_inferred_from_constant_attributes():
    frame, entity_ids = make_entities(60, rows_per_entity=8, noise_std=0, column_count=2)
    daily_measurements = make_independent_rows(len(frame), column_count=3, seed=1).drop(columns="y")
    frame = frame.join(daily_measurements.add_prefix("daily"))

    dataset = load_as_array(frame)

    assert compute_leaked_fraction(dataset, entity_ids) == 0


def test_oversampled_rows_stay_together_and_count_once(tmp_path):
    frame = make_independent_rows(208, column_count=3)
    frame["y"] = ["no"] * 200 + ["yes"] * 8
    source_indices = np.append(np.arange(200), np.arange(200, 208).repeat(25))

    dataset = load_frame(tmp_path, frame.iloc[source_indices])

    tested_sources = source_indices[get_tested_indices(dataset)]
    assert len(dataset.train) == 400
    assert compute_leaked_fraction(dataset, source_indices) == 0
    assert sorted(tested_sources) == list(range(208))


def test_oversampled_row_of_common_values_counts_once(tmp_path):
    # Each value is in 2% of the rows, so none is rare, and about 0.004 rows equal the first by chance.
    generator = np.random.default_rng(0)
    frame = pd.DataFrame({name: generator.permutation(300) % 50 for name in "abc"})
    frame["y"] = ["yes", "no"] * 150
    frame.loc[0, list("abc")] = 25
    source_indices = list(range(300)) + [0] * 10

    dataset = load_frame(tmp_path, frame.iloc[source_indices], split="random")

    assert len(get_tested_indices(dataset)) == 300


def test_duplicates_in_user_test_file_weigh_as_single_row(tmp_path):
    frame = make_independent_rows(80)
    test_indices = list(range(50, 80)) + [79] * 9

    dataset = load_frame(tmp_path, frame[:50], test=frame.iloc[test_indices])

    weights = dataset.test.weights
    assert len(dataset.test) == 39
    assert weights[29:].sum() == pytest.approx(weights[0])


def test_common_placeholder_rows_are_not_duplicates(tmp_path):
    frame = make_independent_rows(200)
    frame.iloc[:60] = [0.0] * 6 + ["no"]

    dataset = load_frame(tmp_path, frame)

    assert dataset.train.constraints is None


def test_subdirectory_photos_stay_together(tmp_path):
    generator = np.random.default_rng(0)
    specimen_ids = np.arange(96) // 4
    for index, specimen_id in enumerate(specimen_ids):
        directory = tmp_path / f"class{index // 48}" / f"specimen{specimen_id:02}"
        directory.mkdir(parents=True, exist_ok=True)
        brightness = generator.integers(40, 256)
        pixels = generator.integers(brightness, size=(8, 8, 3), dtype=np.uint8)
        Image.fromarray(pixels).save(directory / f"{index:02}.png")
    config = ImageDataConfig(path=str(tmp_path), image_size=8, validation_size=0.1)

    dataset = load_images(config, tmp_path)

    assert compute_leaked_fraction(dataset, specimen_ids) == 0


def test_cluster_search_compares_linearly_many_pairs(monkeypatch):
    pair_counts = []
    original_kneighbors = NearestNeighbors.kneighbors

    def count_pairs(search, queries=None, **options):
        point_count = search.n_samples_fit_
        query_count = point_count if queries is None else len(queries)
        pair_counts[-1] += point_count * query_count
        return original_kneighbors(search, queries, **options)

    monkeypatch.setattr(NearestNeighbors, "kneighbors", count_pairs)
    for entity_count in (600, 1200):
        frame, entity_ids = make_entities(entity_count, rows_per_entity=4, noise_std=0.01)
        pair_counts.append(0)
        assert compute_intact_fraction(find_clusters(frame), entity_ids) > 0.99

    assert pair_counts[1] < 2.2 * pair_counts[0]


def test_cluster_search_tolerates_within_entity_variation():
    frame, entity_ids = make_entities(50, rows_per_entity=15, noise_std=0.05)
    frame["dose"] = np.random.default_rng(1).random(len(frame))

    cluster_ids = find_clusters(frame)

    assert compute_intact_fraction(cluster_ids, entity_ids) > 0.95
    assert len(np.unique(cluster_ids)) > 40
