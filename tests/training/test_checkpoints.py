"""The checkpoint of an unfinished fit."""

import time
from fractions import Fraction

import numpy as np
import pytest
import torch

from end2_lightning import EnD2Warning
from end2_lightning.cache.maintenance import get_cache_usage, prune_cache
from end2_lightning.cache.store import Cache, CacheDirectory
from end2_lightning.training.checkpoints import CacheCheckpointIO


@pytest.fixture
def checkpoint(tmp_path):
    return CacheCheckpointIO(Cache(tmp_path).get_directory("members", "a" * 24), "unfinished-test")


def test_checkpoint_preserves_values_and_memory_format(checkpoint):
    # A fused optimizer needs each moment in the memory format of its weight.
    moment = torch.randn(2, 3, 4, 4).contiguous(memory_format=torch.channels_last)
    checkpoint.save_checkpoint({"epoch": 2, "moment": moment}, checkpoint.path)
    loaded_moment = checkpoint.load_checkpoint(checkpoint.path)["moment"]
    assert checkpoint.count_finished_epochs() == 3
    assert torch.equal(loaded_moment, moment)
    assert loaded_moment.stride() == moment.stride()


@pytest.mark.parametrize("damage", ["flipped_bit", "truncated", "pickled_object"])
def test_unreadable_checkpoint_is_deleted_with_warning(checkpoint, damage):
    payload = Fraction(1, 3) if damage == "pickled_object" else torch.zeros(10_000)
    checkpoint.save_checkpoint({"epoch": 2, "payload": payload}, checkpoint.path)
    content = bytearray(checkpoint.path.read_bytes())
    if damage == "flipped_bit":
        content[len(content) // 2] ^= 1
    elif damage == "truncated":
        del content[len(content) // 2 :]
    checkpoint.path.write_bytes(content)
    with pytest.warns(EnD2Warning, match="damaged"):
        assert checkpoint.count_finished_epochs() == 0
    assert not checkpoint.path.exists()


def test_checkpoint_preserves_numpy_learning_rate(checkpoint):
    checkpoint.save_checkpoint({"epoch": 2, "lr": np.cos(0.5)}, checkpoint.path)
    assert checkpoint.count_finished_epochs() == 3
    assert checkpoint.load_checkpoint(checkpoint.path)["lr"] == np.cos(0.5)


def test_unpicklable_state_skips_checkpoint(checkpoint):
    checkpoint.save_checkpoint({"epoch": 2, "schedule": lambda step: 1.0}, checkpoint.path)
    assert checkpoint.count_finished_epochs() == 0


def test_checkpoint_of_earlier_release_is_ignored(checkpoint):
    checkpoint.cache_directory.write_entry(
        checkpoint.name, {"0": torch.zeros(1)}, {"layout": {}, "epochs": 3}
    )
    assert checkpoint.count_finished_epochs() == 0
    checkpoint.delete()
    assert not list(checkpoint.cache_directory.location.iterdir())


def test_refresh_ignores_older_checkpoint(checkpoint):
    checkpoint.save_checkpoint({"epoch": 2}, checkpoint.path)
    refreshed_directory = CacheDirectory(
        checkpoint.cache_directory.location, min_write_time=time.time() + 1
    )
    assert CacheCheckpointIO(refreshed_directory, checkpoint.name).count_finished_epochs() == 0


def test_cache_maintenance_includes_checkpoints(checkpoint, tmp_path):
    checkpoint.save_checkpoint({"epoch": 2}, checkpoint.path)
    size = checkpoint.path.stat().st_size
    assert get_cache_usage(tmp_path)["members"] == (1, size)
    assert prune_cache(tmp_path, ["members"], min_age_days=0) == size
