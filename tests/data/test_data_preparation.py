"""The splits and the auxiliary inputs of `PreparedData`."""

import numpy as np
import pytest
from helpers import TINY_IMAGES
from row_sets import to_row_set

from end2_lightning.utils.errors import UserError


@pytest.mark.parametrize(
    "overrides", [["data=spiral"], ["auxiliary=synthetic"], ["data=cifar10", *TINY_IMAGES]]
)
def test_splits_are_disjoint(workspace, image_sets, overrides):
    data = workspace.prepare_experiment(*overrides).data

    splits = [data.dataset.train.inputs, *data.evaluation_inputs.values()]
    row_sets = [to_row_set(inputs) for inputs in splits]
    assert len(set().union(*row_sets)) == sum(map(len, row_sets))

    auxiliary_rows = to_row_set(data.auxiliary_inputs)
    for split_name in ("test", "ood", "val"):
        assert auxiliary_rows.isdisjoint(to_row_set(data.evaluation_inputs[split_name]))


def test_split_depends_only_on_data_seed(workspace):
    def get_training_key(*overrides):
        return workspace.prepare_experiment(*overrides).data.training_key.name

    default_key = get_training_key()
    assert get_training_key("seed=5", "ensemble.seed=5", "auxiliary=small") == default_key
    assert get_training_key("data.seed=1") != default_key


@pytest.mark.parametrize(
    ("override", "expected_count"),
    [
        ("auxiliary=full", 1000),
        ("auxiliary=small", 20),
        ("auxiliary=none", 0),
        ("auxiliary.size=0.5", 500),
        ("auxiliary.size=1", 1),
        ("auxiliary.size=1.0", 1000),
        ("auxiliary.size=1500", 1500),
    ],
)
def test_auxiliary_size_is_count_or_fraction(workspace, override, expected_count):
    data = workspace.prepare_experiment(override).data
    assert len(data.auxiliary_inputs) == expected_count


def test_auxiliary_file_holds_out_one_tenth(workspace):
    np.save(workspace.directory / "auxiliary.npy", np.arange(100.0).reshape(50, 2))

    data = workspace.prepare_experiment("auxiliary=file", "auxiliary.path=auxiliary.npy").data

    assert len(data.auxiliary_inputs) == 45
    assert len(data.auxiliary_set.held_out_inputs) == 5


def test_auxiliary_file_overlapping_ood_set_raises(workspace):
    ood_inputs = workspace.prepare_experiment().data.dataset.ood
    np.savez(workspace.directory / "leak.npz", X=ood_inputs[:7].numpy())

    with pytest.raises(UserError, match=r"leak\.npz.* 7 rows.*OOD"):
        workspace.prepare_experiment("auxiliary=file", "auxiliary.path=leak.npz")
