"""Load models from the cache, and train those that are missing. Members, students and controls all use this."""

import itertools
import time
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

from torch import nn

from end2_lightning.acceleration.accelerated_step import Acceleration
from end2_lightning.cache.keys import compute_digest
from end2_lightning.cache.store import CacheDirectory, CacheEntry
from end2_lightning.data.batch_transform import BatchTeacher
from end2_lightning.data.batched_loader import TeacherOutputs, TransferSet
from end2_lightning.data.preparation import PreparedData
from end2_lightning.models.batched import Weights
from end2_lightning.models.factory import load_initial_weights
from end2_lightning.models.protocols import (
    get_preparation_row_count,
    prepare_network,
    supports_prepare,
)
from end2_lightning.training.spec import TrainedModel, TrainingResources, TrainingSpec
from end2_lightning.training.step_policy import choose_acceleration
from end2_lightning.utils import console
from end2_lightning.utils.errors import UserError
from end2_lightning.utils.seeds import derive_seed

if TYPE_CHECKING:
    from end2_lightning.training.trainer import FitJob


@dataclass(frozen=True, eq=False)
class ModelGroup:
    """The models of one `TrainingSpec` on one split of the data.

    Attributes:
        cache_directory: Stores each model under its index.
        data: The split.
        teacher_outputs: The teacher's outputs for each augmented view, if the method uses a teacher.
        initial_weights: The weights for a warm start. Model i starts from element i, cyclically.
        sampled_teacher: Replaces `teacher_outputs` if the spec has a `teacher_sample`.
    """

    cache_directory: CacheDirectory
    data: PreparedData
    teacher_outputs: Sequence[Sequence[TeacherOutputs]] = ()
    initial_weights: Sequence[Weights] = ()
    sampled_teacher: BatchTeacher | None = None


class ModelId(NamedTuple):
    """Identifies a model by its group, and its index within the group."""

    group: ModelGroup
    model_index: int


def train_models(
    spec: TrainingSpec,
    groups: list[ModelGroup],
    resources: TrainingResources,
    model_count: int,
    max_model_count: int = 0,
) -> list[list[TrainedModel]]:
    """Load the first `model_count` models of each group from the cache, and train those that are missing.

    Concurrent processes that need the same models divide the work.

    Args:
        spec: The architecture, the method and the training config.
        groups: One group per split of the data.
        resources: The hardware, the cache and the callbacks.
        model_count: The number of models per group.
        max_model_count: The largest `model_count` in the sweep. Rounding depends on which models train together, so
            the last model batch is filled up to this count. The batches are then the same whichever job runs first.

    Returns:
        The `model_count` models of each group.
    """
    model_ids = _list_model_ids(groups, range(model_count))
    models: dict[ModelId, TrainedModel] = {}
    missing_ids = set(_load_cached_models(model_ids, models))
    if models:
        total_description = console.format_count(len(model_ids), spec.role)
        console.print_message(f"From the cache: {len(models)} of {total_description}")

    if missing_ids:
        planned_count = max(model_count, max_model_count)
        model_batch_size = _get_model_batch_size(spec, resources)
        model_batches = _plan_model_batches(groups, planned_count, model_batch_size)
        missing_batches = {
            name: ids for name, ids in model_batches.items() if not missing_ids.isdisjoint(ids)
        }
        plan = groups[0].data.plan_batches(spec.training, spec.method)
        acceleration = choose_acceleration(spec, resources, plan, len(groups) * planned_count)
        _train_model_batches(spec, groups, resources, acceleration, missing_batches, models)

    group_models = []
    for group in groups:
        group_models.append([models[ModelId(group, index)] for index in range(model_count)])
    return group_models


def _train_model_batches(
    spec: TrainingSpec,
    groups: list[ModelGroup],
    resources: TrainingResources,
    acceleration: Acceleration,
    model_batches: dict[str, list[ModelId]],
    models: dict[ModelId, TrainedModel],
) -> None:
    """Train each of `model_batches` while holding its lock, and add the results to the cache and to `models`."""
    # Lightning takes seconds to import, which a fully cached run avoids.
    from end2_lightning.training.trainer import fit_model_batch

    shared_arguments = (spec, _build_transfer_sets(spec, groups), resources)
    process_count = resources.hardware.process_count
    start_time = time.perf_counter()
    total_count = 0
    for batch_ids in model_batches.values():
        missing_ids = _load_cached_models(batch_ids, models)
        total_count += len(missing_ids)
    cached_count = len(models)
    trained_count = 0

    with resources.process_pool.keep_alive():
        for lock_name in groups[0].cache_directory.iterate_locked(list(model_batches)):
            # Another process may have trained these models in the meantime.
            model_ids = _load_cached_models(model_batches[lock_name], models)
            if not model_ids:
                continue
            completed_count = len(models) - cached_count
            job = _build_job(spec, groups, model_ids, completed_count, total_count, acceleration)
            if job.start_epoch:
                _report_resuming(spec, model_ids, job.start_epoch)

            if process_count > 1:
                entries = resources.process_pool.run_on_all_ranks(
                    process_count, fit_model_batch, shared_arguments, job
                )
            else:
                entries = fit_model_batch(*shared_arguments, job)

            numerics = resources.hardware.get_numerics(job.networks[0]).values
            for model_id, entry in zip(model_ids, entries, strict=True):
                metadata = entry.metadata | {"numerics": numerics}
                models[model_id] = _store_model(model_id, CacheEntry(entry.tensors, metadata))
            job.checkpoint.delete()
            trained_count += len(model_ids)
            resources.trained_counts[spec.role] += len(model_ids)

    duration = console.format_duration(time.perf_counter() - start_time)
    console.print_message(f"Trained {console.format_count(trained_count, spec.role)} in {duration}")


def _build_job(
    spec: TrainingSpec,
    groups: list[ModelGroup],
    model_ids: list[ModelId],
    completed_count: int,
    total_count: int,
    acceleration: Acceleration,
) -> FitJob:
    """Initialize the networks of `model_ids`, and look for a checkpoint from which to resume them."""
    from end2_lightning.training.checkpoints import CacheCheckpointIO
    from end2_lightning.training.trainer import FitJob

    cache_directory = model_ids[0].group.cache_directory
    checkpoint = CacheCheckpointIO(cache_directory, _get_checkpoint_name(model_ids))
    seeds = []
    networks = []
    for model_id in model_ids:
        seed = _derive_model_seed(spec, model_id)
        seeds.append(seed)
        networks.append(initialize_network(spec, model_id.group, model_id.model_index, seed))
    return FitJob(
        networks=networks,
        model_indices=[model_id.model_index for model_id in model_ids],
        split_indices=[groups.index(model_id.group) for model_id in model_ids],
        seeds=seeds,
        checkpoint=checkpoint,
        start_epoch=checkpoint.count_finished_epochs(),
        completed_model_count=completed_count,
        total_model_count=total_count,
        acceleration=acceleration,
    )


def _build_transfer_sets(spec: TrainingSpec, groups: list[ModelGroup]) -> list[TransferSet]:
    has_teachers = all(group.teacher_outputs or group.sampled_teacher for group in groups)
    if spec.method.uses_teacher and not has_teachers:
        raise UserError(
            f"A {spec.role} was removed from the cache while this run was using it. Run the command again.",
            code="teacher_outputs_unavailable",
        )
    return [
        TransferSet(group.data, group.teacher_outputs, group.sampled_teacher) for group in groups
    ]


def _list_model_ids(groups: Sequence[ModelGroup], model_indices: range) -> list[ModelId]:
    return [ModelId(group, index) for group, index in itertools.product(groups, model_indices)]


def _load_cached_models(
    model_ids: list[ModelId], models: dict[ModelId, TrainedModel]
) -> list[ModelId]:
    """Add the cached models among `model_ids` to `models`. Return the IDs that are still missing."""
    missing_ids = []
    for model_id in model_ids:
        if model_id in models:
            continue
        entry = model_id.group.cache_directory.read_entry(model_id.model_index)
        if entry is None:
            missing_ids.append(model_id)
        else:
            models[model_id] = TrainedModel.from_cache_entry(model_id.model_index, entry)
    return missing_ids


def _store_model(model_id: ModelId, entry: CacheEntry) -> TrainedModel:
    """Write a model to the cache, and return it exactly as a later run would load it."""
    stored_entry = model_id.group.cache_directory.write_entry(
        model_id.model_index, entry.tensors, entry.metadata
    )
    return TrainedModel.from_cache_entry(model_id.model_index, stored_entry)


def _get_model_batch_size(spec: TrainingSpec, resources: TrainingResources) -> int:
    """Return the maximum number of models that train together."""
    # A custom optimizer, schedule or callback may read all weights or losses, which would couple the models.
    if spec.training.custom_components or not resources.callbacks.allows_model_batching:
        return 1
    if resources.hardware.scales_loss:
        return 1  # One model's overflow would skip the step of all.
    if spec.teacher_sample is not None:
        return 1  # Each model draws its own members.
    return spec.architecture.get_max_model_batch_size()


def _plan_model_batches(
    groups: list[ModelGroup], model_count: int, batch_size: int
) -> dict[str, list[ModelId]]:
    """Divide `model_count` models per group into batches of at most `batch_size`, keyed by the name of their lock."""
    compatible_groups: dict[Hashable, list[ModelGroup]] = {}
    for group in groups:
        compatible_groups.setdefault(_get_compatibility_key(group), []).append(group)

    groups_per_batch = max(1, batch_size // model_count)
    model_batches = {}
    for candidates in compatible_groups.values():
        for batch_groups in itertools.batched(candidates, groups_per_batch):
            first_group_index = groups.index(batch_groups[0])
            for start in range(0, model_count, batch_size):
                stop = min(start + batch_size, model_count)
                lock_name = f"block-{first_group_index}-{start}"
                model_batches[lock_name] = _list_model_ids(batch_groups, range(start, stop))
    return model_batches


def _get_compatibility_key(group: ModelGroup) -> Hashable:
    """Return a key that is equal for groups that may train together: folds of one dataset, or splits of one size."""
    data = group.data
    if data.augmentation:
        return group
    if data.full_data:
        return id(data.full_data)
    dataset = data.dataset
    return len(dataset.train), len(dataset.validation), len(data.auxiliary_inputs)


def _get_checkpoint_name(model_ids: list[ModelId]) -> str:
    locations = [(group.cache_directory.location.name, index) for group, index in model_ids]
    return f"unfinished-{compute_digest(locations, 'lightning')}"


def _derive_model_seed(spec: TrainingSpec, model_id: ModelId) -> int:
    split_index = model_id.group.data.dataset.split_index
    purpose = f"{spec.role}{split_index}" if split_index else spec.role
    return derive_seed(spec.seed, purpose, model_id.model_index)


def _report_resuming(spec: TrainingSpec, model_ids: list[ModelId], start_epoch: int) -> None:
    plan = model_ids[0].group.data.plan_batches(spec.training, spec.method)
    description = console.format_count(len(model_ids), spec.role)
    console.print_message(f"Resuming {description} after epoch {start_epoch} of {plan.epoch_count}")


def initialize_network(
    spec: TrainingSpec, group: ModelGroup, model_index: int, seed: int
) -> nn.Module:
    """Build a network, and then load its warm-start weights or call its `prepare` method.

    Args:
        spec: Provides the architecture.
        group: Provides the warm-start weights and the training rows for `prepare`.
        model_index: The model's index within `group`.
        seed: The seed of the initial weights.
    """
    network = spec.architecture.build_network(seed)
    if group.initial_weights:
        weights = group.initial_weights[model_index % len(group.initial_weights)]
        load_initial_weights(network, weights)
    elif supports_prepare(network):
        data = group.data
        row_count = get_preparation_row_count(network)
        encode = data.input_kind.adapt_to_network(spec.architecture.spec)
        sample = encode(data.training_inputs.sample[:row_count])
        prepare_network(network, sample, data.sample_group_ids)
    return network
