"""The loader of experiments, which gathers the batches of several models from a `Source` in one indexing step.

In the shapes, R counts models, S data splits, N rows, B the rows of a batch, M members and K outputs.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Protocol

import torch
from torch import Tensor

from end2_lightning.config import TemperatureConfig, TrainingConfig
from end2_lightning.data.batch import Batch, StepCounter
from end2_lightning.data.batch_transform import BatchTeacher, BatchTransform
from end2_lightning.data.preparation import PreparedData
from end2_lightning.data.row_sampler import RowSampler
from end2_lightning.data.sources import Source, concatenate_sources, get_source_device
from end2_lightning.data.targets import compute_step_scalars, compute_targets, encode_labels
from end2_lightning.losses.method import Method
from end2_lightning.losses.top_k import TopKMethod, TopKSummary
from end2_lightning.models.factory import Architecture
from end2_lightning.utils.chunks import compute_chunk_size
from end2_lightning.utils.devices import CPU, move_to_device
from end2_lightning.utils.seeds import create_generator

# An evaluation batch holds at most this many chunks of rows, summed over all models.
MAX_EVALUATION_CHUNKS = 4
# A mixed image is mostly the row that was drawn.
MAX_MIXUP_WEIGHT = 0.5


class TeacherOutputs(Protocol):
    """The cached outputs of all members for one set of inputs."""

    def iterate_chunks(self) -> Iterable[Tensor | TopKSummary]:
        """Yield the outputs [n, M, K] for consecutive rows, or their summary for a `TopKMethod`."""


@dataclass(frozen=True)
class GeneratorLoader:
    """A sized iterable, which is all that Lightning needs of a DataLoader, without a DataLoader's per-row cost."""

    generate_batches: Callable[[], Iterator[object]]
    batch_count: int

    def __iter__(self) -> Iterator[object]:
        return self.generate_batches()

    def __len__(self) -> int:
        return self.batch_count


@dataclass(frozen=True, eq=False)
class TransferSet:
    """The data that one model trains on.

    Attributes:
        data: One split of the dataset.
        teacher_outputs: For each augmentation view, the outputs for the training rows and then for the auxiliary rows.
        sampled_teacher: Labels each batch of fresh views, in place of `teacher_outputs`. It serves a single model.
    """

    data: PreparedData
    teacher_outputs: Sequence[Sequence[TeacherOutputs]] = ()
    sampled_teacher: BatchTeacher | None = None


class BatchedLoader:
    """Yields batches [R, B, ...] for R models, each with its own seed and transfer set.

    The rows of the distinct transfer sets are concatenated. All models follow the first set's batch plan, so rows of
    the other sets are repeated or dropped to match it.

    Args:
        transfer_sets: The transfer set of each model. Models may share one.
        seeds: The seed of each model.
        architecture: The models' network, which may need its own encoding of the inputs.
        method: Computes the targets.
        training_config: Sets the batch plan, the holdout, the bootstrap, mixup and adversarial training.
        temperature_config: Sets the temperature of each step.
        with_labels: Whether training batches include the labels.

    Attributes:
        splits: The data of each distinct transfer set.
        split_indices: [R], the index in `splits` of each model's data.
        transform: Finishes the batches of `iterate_raw_epoch`.
    """

    def __init__(
        self,
        transfer_sets: Sequence[TransferSet],
        seeds: Sequence[int],
        architecture: Architecture,
        method: Method,
        training_config: TrainingConfig,
        temperature_config: TemperatureConfig,
        with_labels: bool = False,
    ) -> None:
        self.transfer_sets = list(dict.fromkeys(transfer_sets))
        self.seeds = seeds
        self.method = method
        self.temperature_config = temperature_config
        self.splits = [transfer_set.data for transfer_set in self.transfer_sets]
        self.first_split = self.splits[0]
        self.plan = self.first_split.plan_batches(training_config, method)
        split_indices = [self.transfer_sets.index(transfer_set) for transfer_set in transfer_sets]
        self.split_indices = torch.tensor(split_indices)
        self.label_smoothing = (
            training_config.label_smoothing if method.family == "individual" else 0.0
        )

        self._mixup_fraction = training_config.mixup
        self._sampled_teacher = self.transfer_sets[0].sampled_teacher
        self._host_inputs = self._concatenate_inputs()
        self._labeled_counts = torch.tensor([len(data.dataset.train) for data in self.splits])
        auxiliary_counts = torch.tensor([self._count_auxiliary_rows(data) for data in self.splits])
        self._row_counts = self._labeled_counts + auxiliary_counts
        self._input_kinds = [
            data.input_kind.adapt_to_network(architecture.spec) for data in self.splits
        ]

        self.adversarial_step: Tensor | None = None
        if training_config.adversarial:
            self.adversarial_step = training_config.epsilon * self._compute_input_ranges()
        self.labels: Tensor | None = None
        if with_labels:
            self.labels = self._concatenate_labels()

        self._samplers = []
        for transfer_set, seed in zip(transfer_sets, seeds, strict=True):
            data = transfer_set.data
            auxiliary_count = self._count_auxiliary_rows(data)
            sampler = RowSampler(
                data.dataset.train, auxiliary_count, training_config, self.plan, seed
            )
            self._samplers.append(sampler)
        self.move_to(CPU)

    def _count_auxiliary_rows(self, data: PreparedData) -> int:
        return len(data.auxiliary_inputs) if self.method.uses_auxiliary else 0

    def _concatenate_inputs(self) -> Source:
        """Return the training inputs of each split, followed by its auxiliary inputs if the method uses them."""
        sources: list[Source] = []
        for data in self.splits:
            if self.method.uses_auxiliary:
                sources.extend(data.transfer_inputs.values())
            else:
                sources.append(data.training_inputs)
        return concatenate_sources(sources)

    def _concatenate_labels(self) -> Tensor:
        """Return the standardized label of each row of `_concatenate_inputs`."""
        labels_by_split = []
        for data in self.splits:
            labels = data.task.standardize_labels(data.dataset.train.labels)
            labels_by_split.append(self._pad_labels(labels, data))
        return torch.cat(labels_by_split)

    def _pad_labels(self, labels: Tensor, data: PreparedData) -> Tensor:
        """Append a zero to the training `labels` [n, ...] for each auxiliary row of `data`."""
        padding = labels.new_zeros(self._count_auxiliary_rows(data), *labels.shape[1:])
        return torch.cat([labels, padding])

    def _compute_input_ranges(self) -> Tensor:
        """Return the range [R, 1, *input_shape] of each model's encoded training inputs."""
        ranges = [
            data.input_kind.compute_input_ranges(data.training_inputs.sample)
            for data in self.splits
        ]
        return torch.stack(ranges)[self.split_indices].double()

    def _compute_row_offsets(self, split_sizes: Tensor) -> Tensor:
        """Return the index [R, 1] of the first row of each model's split, given the `split_sizes` [S]."""
        offsets = split_sizes.cumsum(0) - split_sizes
        return offsets[self.split_indices, None]

    def move_to(self, device: torch.device) -> None:
        """Move the inputs, the labels and the encoders to `device`. Moving back to the CPU frees the GPU's memory."""
        split_kinds = [input_kind.to(device) for input_kind in self._input_kinds]
        model_kinds = [split_kinds[index] for index in self.split_indices.tolist()]
        self.encode_inputs = split_kinds[0].build_batched_encoder(model_kinds)
        teacher = None
        if self._sampled_teacher is not None:
            teacher = self._sampled_teacher.to(device)
        self.transform = BatchTransform(
            self.first_split.augmentation, self.encode_inputs, self.method, teacher
        )
        self.device = device
        self.inputs = self._host_inputs.to(split_kinds[0].device)
        if self.adversarial_step is not None:
            self.adversarial_step = self.adversarial_step.to(device)
        if self.labels is not None:
            self.labels = self.labels.to(device)
        self._targets: dict[tuple[float, int], Tensor] = {}

    # Training.

    def iterate_epoch(self, epoch: int, rank: int = 0, world_size: int = 1) -> Iterator[Batch]:
        """Yield the training batches of an epoch, on `device` and with their targets. See `iterate_raw_epoch`."""
        return map(self.transform, self.iterate_raw_epoch(epoch, rank, world_size))

    def iterate_raw_epoch(
        self, epoch: int, rank: int = 0, world_size: int = 1, steps: StepCounter | None = None
    ) -> Iterator[Batch]:
        """Yield the raw rows of each batch of an epoch, with all the random draws that `transform` needs.

        Args:
            epoch: With a model's seed, this determines its row order.
            rank: The index of this process, which gets every `world_size`-th row of each batch.
            world_size: The number of processes.
            steps: The Trainer's optimizer steps. By default, each batch of `plan` is one step.
        """
        plan = self.plan
        if steps is None:
            steps = StepCounter(epoch * plan.steps_per_epoch, plan.total_steps)
        augmentation_params = self._draw_augmentation_params(epoch)
        mixup_weights = self._draw_mixup_weights(epoch)
        member_samples = self._draw_member_samples(epoch)
        view_index = self._get_view_index(epoch)
        auxiliary_fraction = plan.auxiliary_count / (plan.labeled_count + plan.auxiliary_count)

        model_orders = [sampler.draw_epoch(epoch) for sampler in self._samplers]
        row_order = torch.stack(model_orders)  # [R, rows_per_epoch]
        labeled_counts = move_to_device(self._labeled_counts[self.split_indices, None], self.device)
        model_indices = torch.arange(len(self.seeds), device=self.device)[:, None]
        device_order = move_to_device(row_order, self.device)
        global_batches = device_order.tensor_split(plan.steps_per_epoch, dim=1)

        flat_batches = self._split_row_order(row_order, rank, world_size, self.device)
        source_batches = flat_batches
        source_device = get_source_device(self.inputs)
        if source_device != self.device:
            source_batches = self._split_row_order(row_order, rank, world_size, source_device)
        raw_batches = self.inputs.iterate_batches(source_batches)

        batches = zip(global_batches, flat_batches, raw_batches, strict=True)
        for batch_index, (global_indices, flat_indices, raw) in enumerate(batches):
            row_indices = global_indices[:, rank::world_size]  # [R, B], within each model's split
            temperature, progress = compute_step_scalars(
                self.temperature_config, steps.get_step(batch_index), steps.total_steps
            )
            tensors: dict[str, Any] = {}
            if self.labels is not None:
                tensors["labels"] = _gather_rows(self.labels, flat_indices, row_indices.shape)
            if augmentation_params is not None:
                batch_params = augmentation_params[model_indices, row_indices]
                tensors["augmentation_params"] = batch_params.flatten(0, 1)
            if mixup_weights is not None:
                tensors["mixup_weights"] = mixup_weights[batch_index][:, rank::world_size]
            if member_samples is not None:
                tensors["member_indices"] = member_samples[batch_index]
            else:
                all_targets = self.get_targets(temperature, view_index)
                tensors["targets"] = _gather_rows(all_targets, flat_indices, row_indices.shape)
            yield Batch(
                inputs=raw,
                is_auxiliary=row_indices >= labeled_counts,
                auxiliary_fraction=auxiliary_fraction,
                temperature=temperature,
                progress=progress,
                row_weight=world_size / global_indices.shape[1],
                adversarial_step=self.adversarial_step,
                **tensors,
            )

    def _split_row_order(
        self, row_order: Tensor, rank: int, world_size: int, device: torch.device
    ) -> list[Tensor]:
        """Return the indices [R·B] into the concatenated rows of each of process `rank`'s batches, on `device`."""
        flat_order = row_order + self._compute_row_offsets(self._row_counts)
        flat_order = move_to_device(flat_order, device)
        global_batches = flat_order.tensor_split(self.plan.steps_per_epoch, dim=1)
        return [indices[:, rank::world_size].flatten() for indices in global_batches]

    def _get_view_index(self, epoch: int) -> int:
        view_count = len(self.transfer_sets[0].teacher_outputs)
        return epoch % max(1, view_count)

    def _draw_augmentation_params(self, epoch: int) -> Tensor | None:
        """Return the parameters [R, N, E] for `epoch`, or None without augmentation.

        Targets that depend on the view restrict training to the teacher's views. Otherwise each model draws its own.
        """
        data = self.first_split
        augmentation = data.augmentation
        if augmentation is None:
            return None

        if self.transfer_sets[0].teacher_outputs and data.teacher_view_count:
            view_index = self._get_view_index(epoch)
            params_by_split = []
            for split_name in data.transfer_inputs:
                split_params = data.draw_view_params(split_name, view_index)
                assert split_params is not None
                params_by_split.append(split_params)
            shared_params = augmentation.upload_params(torch.cat(params_by_split), self.device)
            return shared_params.expand(len(self.seeds), -1, -1)

        row_count = int(self._row_counts[0])
        params_by_model = [augmentation.draw_params(row_count, epoch, seed) for seed in self.seeds]
        return augmentation.upload_params(torch.stack(params_by_model), self.device)

    def _draw_mixup_weights(self, epoch: int) -> Sequence[Tensor] | None:
        """Return the weights [R, B] of each global batch of `epoch`, or None without `mixup`."""
        if not self._mixup_fraction:
            return None
        model_weights = []
        for seed in self.seeds:
            generator = create_generator(seed, "mixup", epoch)
            uniforms = torch.rand(2, self.plan.rows_per_epoch, generator=generator)
            is_mixed = uniforms[0] < self._mixup_fraction
            model_weights.append(MAX_MIXUP_WEIGHT * uniforms[1] * is_mixed)
        weights = move_to_device(torch.stack(model_weights), self.device)
        return weights.tensor_split(self.plan.steps_per_epoch, dim=1)

    def _draw_member_samples(self, epoch: int) -> Tensor | None:
        """Return the distinct members [steps_per_epoch, m] of each step of `epoch`, or None with cached outputs."""
        teacher = self._sampled_teacher
        if teacher is None:
            return None
        (seed,) = self.seeds
        generator = create_generator(seed, "members", epoch)
        uniforms = torch.rand(self.plan.steps_per_epoch, teacher.member_count, generator=generator)
        return move_to_device(uniforms.topk(teacher.sample_size).indices, self.device)

    def get_targets(self, temperature: float, view_index: int = 0) -> Tensor:
        """Return the method's targets [N, T] at `temperature`, for the teacher's view `view_index`.

        They are cached until the temperature changes, so the cost of a step does not grow with M.
        """
        key = (temperature, view_index)
        if key not in self._targets:
            targets = self._compute_targets(temperature, view_index)
            stale_keys = [
                cached_key for cached_key in self._targets if cached_key[0] != temperature
            ]
            for stale_key in stale_keys:
                del self._targets[stale_key]
            self._targets[key] = targets
        return self._targets[key]

    def _compute_targets(self, temperature: float, view_index: int) -> Tensor:
        """Compute the targets on `device`, which holds the members' outputs only one chunk at a time."""
        target_chunks = []
        for transfer_set in self.transfer_sets:
            for supervision in self._iterate_supervision(transfer_set, view_index):
                target_chunks.append(self._reduce_supervision(supervision, temperature))
        return torch.cat(target_chunks)

    def _reduce_supervision(self, supervision: Tensor | TopKSummary, temperature: float) -> Tensor:
        if isinstance(supervision, TopKSummary):
            assert isinstance(self.method, TopKMethod)
            return move_to_device(self.method.top_k_targets(supervision), self.device)
        return compute_targets(self.method, move_to_device(supervision, self.device), temperature)

    def _iterate_supervision(
        self, transfer_set: TransferSet, view_index: int
    ) -> Iterator[Tensor | TopKSummary]:
        """Yield the teacher's outputs [n, M, K] or, for a method without a teacher, the encoded labels [n, K]."""
        if self.method.uses_teacher:
            for outputs in transfer_set.teacher_outputs[view_index]:
                yield from outputs.iterate_chunks()
            return
        data = transfer_set.data
        train = data.dataset.train
        labels = self._pad_labels(train.labels, data)
        is_auxiliary = torch.arange(len(labels)) >= len(train)
        chunk_size = compute_chunk_size(data.task.output_size)
        for chunk, mask in zip(
            labels.split(chunk_size), is_auxiliary.split(chunk_size), strict=True
        ):
            yield encode_labels(data.task, chunk, mask, self.label_smoothing)

    # Evaluation.

    @property
    def held_out_indices(self) -> list[Tensor] | None:
        """The row indices that each model holds out, or None without `holdout`."""
        indices = [
            sampler.held_out_indices
            for sampler in self._samplers
            if sampler.held_out_indices is not None
        ]
        return indices if indices else None

    def build_validation_loader(self) -> GeneratorLoader:
        """Return a loader of all validation rows. It is not sharded, as that would pad the shards with duplicates."""
        labels = [data.dataset.validation.labels for data in self.splits]
        row_indices = [torch.arange(len(labels[index])) for index in self.split_indices]
        inputs = concatenate_sources([data.evaluation_inputs["val"] for data in self.splits])
        max_row_count = max(map(len, row_indices))
        batch_count = math.ceil(max_row_count / self._evaluation_batch_size)
        generate_batches = partial(self._iterate_evaluation_batches, inputs, labels, row_indices)
        return GeneratorLoader(generate_batches, batch_count)

    def iterate_held_out_batches(self) -> Iterator[Batch]:
        """Return an iterator over the training rows that each model holds out."""
        row_indices = self.held_out_indices
        assert row_indices is not None
        inputs = concatenate_sources([data.training_inputs for data in self.splits])
        labels = [data.dataset.train.labels for data in self.splits]
        return self._iterate_evaluation_batches(inputs, labels, row_indices)

    @property
    def _evaluation_batch_size(self) -> int:
        """The rows per model: one chunk for a single model, and at most `MAX_EVALUATION_CHUNKS` over all models."""
        chunk_size = self.first_split.input_kind.get_chunk_size(self.device)
        model_count = len(self.seeds)
        max_total_rows = MAX_EVALUATION_CHUNKS * chunk_size
        return max(1, max_total_rows // (model_count + MAX_EVALUATION_CHUNKS - 1))

    def _iterate_evaluation_batches(
        self, inputs: Source, labels_by_split: list[Tensor], indices_by_model: Sequence[Tensor]
    ) -> Iterator[Batch]:
        """Yield batches of inputs and standardized labels. A model with fewer rows than another repeats them.

        Args:
            inputs: The concatenated inputs of all splits.
            labels_by_split: The labels of each split.
            indices_by_model: The rows [n] of each model, within its split.
        """
        standardized_labels = []
        for data, split_labels in zip(self.splits, labels_by_split, strict=True):
            standardized_labels.append(data.task.standardize_labels(split_labels))
        labels = torch.cat(standardized_labels)

        max_row_count = max(map(len, indices_by_model))
        positions = torch.arange(max_row_count)
        padded_indices = [indices[positions % len(indices)] for indices in indices_by_model]
        split_sizes = torch.tensor([len(split_labels) for split_labels in labels_by_split])
        row_indices = torch.stack(padded_indices) + self._compute_row_offsets(split_sizes)

        index_batches = row_indices.split(self._evaluation_batch_size, 1)
        raw_batches = inputs.iterate_batches([indices.flatten() for indices in index_batches])
        for batch_indices, raw in zip(index_batches, raw_batches, strict=True):
            batch_inputs = self.encode_inputs(raw)
            batch_labels = move_to_device(labels[batch_indices], self.device)
            yield Batch(batch_inputs, batch_labels)


def _gather_rows(values: Tensor, flat_indices: Tensor, batch_shape: torch.Size) -> Tensor:
    """Return `values[flat_indices]`, with its first axis unflattened to `batch_shape`."""
    return values.index_select(0, flat_indices).unflatten(0, batch_shape)
