"""Properties of `Splitter`: no group crosses a split, and training rows precede test rows in time."""

import torch
from hypothesis import given
from hypothesis import strategies as st

from end2_lightning.data.splitting import SplitConstraints, Splitter

SEEDS = st.integers(0, 99)


@st.composite
def draw_splitter_and_labels(draw, has_timestamps):
    """Draw a splitter of grouped rows, and their labels of three classes."""
    row_count = draw(st.integers(60, 300))
    generator = torch.Generator().manual_seed(draw(st.integers(0, 999)))
    group_count = draw(st.integers(15, row_count))
    group_ids = torch.randint(group_count, (row_count,), generator=generator)
    timestamps = None
    if has_timestamps:
        timestamp_count = draw(st.integers(3, 100))
        timestamps = torch.randint(timestamp_count, (row_count,), generator=generator).double()
    labels = torch.randint(3, (row_count,), generator=generator)
    return Splitter(row_count, SplitConstraints(group_ids, timestamps)), labels


def iterate_all_splits(splitter, labels, seed):
    """Yield both subsets, as indices or masks, of every type of split that `splitter` makes."""
    yield splitter.split_randomly(0.3, seed, "any")
    yield splitter.split_holdout(0.1, seed)
    yield splitter.split_halves()
    yield splitter.split_alternating()
    for strata in (labels, None):
        yield splitter.split_stratified(0.2, seed, "data.test_size", strata)
        yield from splitter.split_folds(4, seed, strata)

    target_encoding_folds = torch.from_numpy(splitter.assign_target_encoding_folds())
    for fold_ids in (
        target_encoding_folds,
        splitter.assign_jackknife_folds(20),
        splitter.block_ids,
    ):
        for fold_id in fold_ids.unique():
            yield fold_ids != fold_id, fold_ids == fold_id

    order, folds = splitter.split_detector_folds(splitter.row_count)
    for positions in folds:
        is_in_fold = torch.isin(torch.arange(splitter.row_count), positions)
        yield order[~is_in_fold], order[positions]


def assert_groups_are_intact(splitter, labels, seed):
    group_ids = splitter.constraints.group_ids
    for first_subset, second_subset in iterate_all_splits(splitter, labels, seed):
        assert not torch.isin(group_ids[first_subset], group_ids[second_subset]).any()


@given(st.booleans().flatmap(draw_splitter_and_labels), SEEDS)
def test_no_group_crosses_split_or_nested_split(splitter_and_labels, seed):
    splitter, labels = splitter_and_labels
    assert_groups_are_intact(splitter, labels, seed)

    subset_indices, _ = splitter.split_randomly(0.1, seed, "outer")
    nested_splitter = Splitter(len(subset_indices), splitter.constraints[subset_indices])
    assert_groups_are_intact(nested_splitter, labels[subset_indices], seed)


@given(draw_splitter_and_labels(has_timestamps=False), SEEDS)
def test_folds_test_every_row_once(splitter_and_labels, seed):
    splitter, labels = splitter_and_labels

    folds = splitter.split_folds(5, seed, labels)

    all_test_indices = torch.cat([test_indices for _, test_indices in folds])
    assert sorted(all_test_indices.tolist()) == list(range(splitter.row_count))
    for train_indices, test_indices in folds:
        assert len(train_indices) + len(test_indices) == splitter.row_count


@given(draw_splitter_and_labels(has_timestamps=True), SEEDS)
def test_training_rows_precede_test_rows(splitter_and_labels, seed):
    splitter, labels = splitter_and_labels
    timestamps = splitter.constraints.timestamps

    splits = splitter.split_folds(5, seed, labels)
    splits.append(splitter.split_stratified(0.2, seed, "data.test_size", labels))

    for train_indices, test_indices in splits:
        assert timestamps[train_indices].max() < timestamps[test_indices].min()
