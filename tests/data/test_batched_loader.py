"""The targets and the sharding of `BatchedLoader`."""

import pytest
import torch
from helpers import TINY, TINY_IMAGES
from row_sets import to_row_set

from end2_lightning.config import TemperatureConfig, TrainingConfig
from end2_lightning.data.batched_loader import BatchedLoader, TransferSet
from end2_lightning.losses.categorical import DistillationLoss, SupervisedLoss


@pytest.mark.parametrize("target_mode", ["view", "clean"])
def test_targets_match_augmented_inputs_only_in_view_mode(workspace, image_sets, target_mode):
    plan = workspace.prepare_trained_experiment(
        *TINY_IMAGES,
        "data=cifar10",
        "net.widths=[4]",
        "trainer.precision=32",
        "model.epochs=3",
        "augmentation.rotation=10",
        f"augmentation.targets={target_mode}",
    )
    transfer_set = TransferSet(plan.data, plan.ensemble.get_transfer_outputs(view_count=3))
    architecture = plan.ensemble.teachers[0].spec.architecture
    training_config = TrainingConfig(epochs=3, batch_size=1000)
    loader = BatchedLoader(
        [transfer_set], [1], architecture, DistillationLoss(), training_config, TemperatureConfig()
    )
    networks = [architecture.restore_network(member.weights) for member in plan.ensemble.members]

    batches = [next(loader.iterate_epoch(epoch)) for epoch in range(3)]

    for batch in batches:
        logits = torch.stack([network(batch.inputs[0]) for network in networks], 1)
        mean_probabilities = logits.double().softmax(-1).mean(1)
        targets_match = torch.allclose(batch.targets[0], mean_probabilities, atol=1e-4)
        assert targets_match == (target_mode == "view")
        assert batch.is_auxiliary.double().mean().item() == pytest.approx(0.15, abs=0.01)
    first_epoch_rows = to_row_set(batches[0].inputs[0])
    second_epoch_rows = to_row_set(batches[1].inputs[0])
    assert first_epoch_rows.isdisjoint(second_epoch_rows)


def test_ranks_partition_each_batch(workspace):
    plan = workspace.prepare_experiment(*TINY)
    transfer_sets = [TransferSet(plan.data)] * 2
    architecture = plan.ensemble.teachers[0].spec.architecture
    training_config = TrainingConfig(epochs=1, batch_size=77)
    loader = BatchedLoader(
        transfer_sets, [1, 2], architecture, SupervisedLoss(), training_config, TemperatureConfig()
    )

    global_batches = loader.iterate_epoch(0)
    first_shards = loader.iterate_epoch(0, rank=0, world_size=2)
    second_shards = loader.iterate_epoch(0, rank=1, world_size=2)

    for global_batch, first_shard, second_shard in zip(
        global_batches, first_shards, second_shards, strict=True
    ):
        global_rows = to_row_set(global_batch.inputs[1])
        first_rows = to_row_set(first_shard.inputs[1])
        second_rows = to_row_set(second_shard.inputs[1])
        assert first_rows.isdisjoint(second_rows)
        assert first_rows | second_rows == global_rows
        assert global_rows != to_row_set(global_batch.inputs[0])  # each model has its own order
