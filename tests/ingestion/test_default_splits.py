"""With default settings, splits respect entities, duplicates and drift, and leave independent rows unconstrained."""

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import make_loans_table, raises_user_error
from PIL import Image
from split_helpers import assert_folds_are_chronological, compute_leaked_fraction, load_frame

from end2_lightning.config import ArrayDataConfig, ImageDataConfig, TextDataConfig
from end2_lightning.ingestion.loaders import load_arrays, load_images, load_text
from end2_lightning.utils import diagnostics

FEATURE_COLUMNS = list("abcde")
ROWS_PER_CUSTOMER = 8


def make_customer_frame(id_column="customer_id", customer_count=60, seed=0):
    """Return `ROWS_PER_CUSTOMER` similar rows for each customer, with one random label for each customer."""
    generator = np.random.default_rng(seed)
    centers = generator.normal(size=(customer_count, 5)).repeat(ROWS_PER_CUSTOMER, 0)
    noise = generator.normal(0, 0.03, centers.shape)
    customer_numbers = np.arange(customer_count).repeat(ROWS_PER_CUSTOMER) + 1000 * seed

    frame = pd.DataFrame(centers + noise, columns=FEATURE_COLUMNS)
    frame[id_column] = [f"p{number}" for number in customer_numbers]
    frame["y"] = generator.choice(["no", "yes"], customer_count).repeat(ROWS_PER_CUSTOMER)
    return frame


def make_dated_frame(total_rotation):
    """Return shuffled rows of 300 days, over which the decision boundary rotates by `total_rotation` radians."""
    generator = np.random.default_rng(0)
    days = np.arange(300).repeat(3)
    frame = pd.DataFrame(generator.normal(size=(900, 2)), columns=["a", "b"])
    angles = total_rotation * days / 300
    scores = np.cos(angles) * frame["a"] + np.sin(angles) * frame["b"]

    frame["day"] = (np.datetime64("2024-01-01") + days).astype(str)
    frame["y"] = np.where(scores > 0, "yes", "no")
    return frame.sample(frac=1, random_state=0)


def make_branch_frame():
    """Return independent loans, with a column `branch` that has no effect."""
    return make_loans_table(600).assign(branch=np.arange(600) % 30)


def make_text_frame():
    """Return four consecutive near duplicates of each of 100 random texts."""
    generator = np.random.default_rng(0)
    texts = []
    for _ in range(100):
        words = [f"w{word_id}" for word_id in generator.integers(500, size=15)]
        text = " ".join(words)
        texts.extend([text, f"{text}!", f"Hi, {text}", f"{text} thanks"])
    labels = generator.choice(["a", "b"], 100).repeat(4)
    return pd.DataFrame({"text": texts, "y": labels})


@pytest.mark.parametrize(
    ("id_column", "drop"), [("customer_id", []), ("who", ["who"]), ("who", [])]
)
def test_entity_column_is_held_out_and_excluded_from_features(tmp_path, id_column, drop):
    frame = make_customer_frame(id_column)

    dataset = load_frame(tmp_path, frame, drop=drop)

    assert compute_leaked_fraction(dataset, frame[id_column].to_numpy(str)) == 0
    assert dataset.holdout_description == f"60 values of '{id_column}' that it never saw"
    assert dataset.kind.columns.names == FEATURE_COLUMNS
    assert len(dataset.train) == len(frame)


def test_table_entities_are_inferred_from_similarity(tmp_path):
    frame = make_customer_frame()
    customer_ids = frame.pop("customer_id").to_numpy(str)

    dataset = load_frame(tmp_path, frame)

    assert compute_leaked_fraction(dataset, customer_ids) == 0


def test_array_entities_are_inferred_from_similarity(tmp_path):
    frame = make_customer_frame()
    path = tmp_path / "rows.npz"
    np.savez(path, x_train=frame[FEATURE_COLUMNS].to_numpy(), y_train=frame["y"].to_numpy(str))

    dataset = load_arrays(ArrayDataConfig(path=str(path), validation_size=None), tmp_path)

    assert compute_leaked_fraction(dataset, frame["customer_id"].to_numpy(str)) == 0


def test_random_split_groups_only_duplicates(tmp_path):
    frame = make_customer_frame()
    frame = pd.concat([frame, frame[::2]])

    dataset = load_frame(tmp_path, frame, split="random")

    assert compute_leaked_fraction(dataset, frame.index.to_numpy()) == 0
    assert compute_leaked_fraction(dataset, frame["customer_id"].to_numpy(str)) > 0


def test_oversampled_rows_stay_together_without_id_feature(tmp_path):
    frame = make_loans_table(300).drop(columns="opened").rename(columns={"repaid": "y"})
    frame["loan_id"] = [f"L{number}" for number in frame["loan_id"]]
    negative_rows = frame[frame["y"] == "no"]
    frame = pd.concat([frame, negative_rows, negative_rows])

    dataset = load_frame(tmp_path, frame)

    assert compute_leaked_fraction(dataset, frame.index.to_numpy()) == 0
    assert "loan_id" not in dataset.kind.columns.names


@pytest.mark.parametrize("drop", [[], ["day"]])
def test_drifting_rows_are_tested_on_later_days(tmp_path, drop):
    frame = make_dated_frame(total_rotation=3)

    dataset = load_frame(tmp_path, frame, drop=drop)

    assert len(dataset.train) == len(frame)
    assert len(dataset.folds) == 3
    assert_folds_are_chronological(dataset, frame["day"].to_numpy())
    assert "to 2024-10-26" in dataset.holdout_description


def test_date_without_drift_adds_no_constraint(tmp_path):
    dataset = load_frame(tmp_path, make_dated_frame(total_rotation=0))

    assert dataset.train.constraints is None


def test_time_key_applies_without_drift(tmp_path):
    dataset = load_frame(tmp_path, make_dated_frame(total_rotation=0), time="day")

    assert dataset.train.constraints.time_column == "day"


def test_column_without_leakage_adds_no_constraint(tmp_path):
    dataset = load_frame(tmp_path, make_branch_frame(), target="repaid")

    assert dataset.train.constraints is None


def test_group_key_applies_without_leakage(tmp_path):
    frame = make_branch_frame()

    dataset = load_frame(tmp_path, frame, target="repaid", group="branch")

    assert compute_leaked_fraction(dataset, frame["branch"].to_numpy()) == 0


@pytest.mark.parametrize(
    ("options", "code", "pattern"),
    [
        ({"group": "nobody"}, "missing_column", "'nobody'"),
        ({"time": "customer_id"}, "invalid_split_column", r"'customer_id'.*data\.time"),
        (
            {"group": "customer_id", "split": "random"},
            "conflicting_settings",
            r"data\.group.*data\.split=random",
        ),
    ],
)
def test_invalid_split_key_raises(tmp_path, options, code, pattern):
    with raises_user_error(code, pattern):
        load_frame(tmp_path, make_customer_frame(), **options)


def test_split_drops_test_rows_of_training_groups(tmp_path):
    train = make_customer_frame()
    modified_training_rows = train[:40].assign(a=0.0)
    test = pd.concat([modified_training_rows, make_customer_frame(customer_count=10, seed=1)])

    with diagnostics.collect_findings() as findings:
        dataset = load_frame(tmp_path, train, test=test, group="customer_id")

    messages = {finding.code: finding.sentence for finding in findings}
    assert dataset.test.row_indices.tolist() == list(range(40, 120))
    assert "40 of the 120 rows" in messages["overlapping_rows"]


def test_split_drops_test_rows_duplicated_in_train(tmp_path):
    train = make_customer_frame()
    new_rows = make_customer_frame(customer_count=10, seed=1)[:8]

    dataset = load_frame(tmp_path, train, test=pd.concat([train, new_rows]), split="random")

    assert len(dataset.test) == 8


def test_split_raises_without_unseen_test_rows(tmp_path):
    train = make_customer_frame()

    with raises_user_error("no_unseen_rows", r"data\.test"):
        load_frame(tmp_path, train, test=train, split="random")


def test_user_holdout_files_replace_cross_validation(tmp_path):
    validation = make_customer_frame(customer_count=5, seed=1)
    test = make_customer_frame(customer_count=7, seed=2)

    dataset = load_frame(tmp_path, make_customer_frame(), validation=validation, test=test)

    assert len(dataset.train) == 480
    assert len(dataset.validation) == 40
    assert len(dataset.test) == 56
    assert dataset.folds == []


def test_fold_target_encoding_ignores_test_targets(tmp_path):
    generator = np.random.default_rng(0)
    categories = generator.choice(list("abcdefghijklmnopqrst"), 600)
    frame = pd.DataFrame({"kind": categories, "y": generator.normal(size=600)})
    expected = load_frame(tmp_path, frame, task="regression", split="random").folds[0]

    frame.loc[expected.test.row_indices.numpy(), "y"] *= -1
    actual = load_frame(tmp_path, frame, task="regression", split="random").folds[0]

    assert torch.equal(actual.test.row_indices, expected.test.row_indices)
    torch.testing.assert_close(actual.train.inputs[:], expected.train.inputs[:])
    torch.testing.assert_close(actual.test.inputs[:], expected.test.inputs[:])


def test_near_duplicate_texts_stay_together(tmp_path):
    dataset = load_frame(
        tmp_path, make_text_frame(), load_text, TextDataConfig, validation_size=0.1
    )

    assert compute_leaked_fraction(dataset, np.arange(400) // 4) == 0
    assert len(dataset.test.constraints.group_ids.unique()) == 20


def test_distinct_texts_add_no_constraint(tmp_path):
    frame = make_text_frame()[::4]

    dataset = load_frame(tmp_path, frame, load_text, TextDataConfig, validation_size=0.1)

    assert dataset.train.constraints is None


@pytest.mark.parametrize("photos_per_scene", [1, 5])
def test_scene_photos_stay_together(tmp_path, photos_per_scene):
    # A scene is a palette of six colors, which each of its photos arranges at random.
    generator = np.random.default_rng(0)
    palettes = generator.integers(256, size=(120 // photos_per_scene, 6, 3), dtype=np.uint8)
    scene_ids = np.arange(120) // photos_per_scene
    for index, scene_id in enumerate(scene_ids):
        class_directory = tmp_path / f"class{index // 40}"
        class_directory.mkdir(exist_ok=True)
        color_indices = generator.integers(6, size=(16, 16))
        image = Image.fromarray(palettes[scene_id][color_indices])
        image.save(class_directory / f"{index:03}.png")
    config = ImageDataConfig(path=str(tmp_path), image_size=16, validation_size=0.1)

    dataset = load_images(config, tmp_path)

    is_unconstrained = dataset.train.constraints is None
    assert compute_leaked_fraction(dataset, scene_ids) == 0
    assert is_unconstrained == (photos_per_scene == 1)
