"""The accumulators of a LightningModule: curves per model, and all metrics of a validation or test epoch."""

import math
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import fields

import torch
from torch import Tensor
from torchmetrics import Metric
from torchmetrics.utilities import dim_zero_cat

from end2_lightning.config import EvaluationConfig
from end2_lightning.data.batch import Batch
from end2_lightning.losses.prediction import Prediction, concatenate_predictions
from end2_lightning.metrics.predictive import score_predictions
from end2_lightning.metrics.scorer import compute_detection_metrics, compute_fidelity_metrics
from end2_lightning.tasks.base import Task
from end2_lightning.utils.seeds import create_generator

#: The maximum number of pixels or tokens that are scored per input, which bounds the memory.
MAX_SCORED_POSITIONS = 1024
PREDICTION_FIELDS = tuple(entry.name for entry in fields(Prediction))
BATCH_FIELDS = ("labels", "indices", "teacher")


class CurveAccumulator:
    """Averages named values over an epoch, separately for each of R models."""

    def __init__(self) -> None:
        self._values: dict[str, list[Tensor]] = defaultdict(list)

    def update(self, values: Mapping[str, Tensor]) -> None:
        """Add one batch's `values`, each [R, n], by curve name."""
        for name, tensor in values.items():
            self._values[name].append(tensor.detach())

    def pop_means(self, reduce: Callable[[Tensor], Tensor]) -> dict[str, Tensor]:
        """Return each curve's means [R] and reset. `reduce` averages a tensor over the processes."""
        means = {}
        for name, tensors in self._values.items():
            local_means = torch.cat(tensors, 1).mean(1)
            means[name] = reduce(local_means)
        self._values.clear()
        return means


class EvaluationMetrics:
    """Holds one `LoaderMetrics` per loader of an epoch. It is not an `nn.Module`, so their state stays on the CPU."""

    def __init__(self) -> None:
        self._loaders: dict[int, LoaderMetrics] = {}

    def get_loader_metrics(
        self, dataloader_idx: int, task: Task, is_distributed: bool
    ) -> LoaderMetrics:
        """Return the accumulator of `dataloader_idx`. The first call creates it from `task` and `is_distributed`."""
        if dataloader_idx not in self._loaders:
            self._loaders[dataloader_idx] = LoaderMetrics(task, is_distributed)
        return self._loaders[dataloader_idx]

    def pop_metrics(self, ood_names: Sequence[str]) -> dict[str, float]:
        """Return the metrics of the epoch and reset. The loaders of `ood_names` follow the first loader."""
        metrics = compute_epoch_metrics(self._loaders, ood_names)
        self._loaders.clear()
        return metrics


class LoaderMetrics(Metric):
    """Accumulates the predictions for one loader on the CPU, and scores all rows at once.

    Most metrics are not means over batches. Each row counts once, even if a distributed sampler repeats it.

    Args:
        task: The task, which selects the metrics.
        is_distributed: Whether the rows of all processes are gathered before scoring.
    """

    full_state_update = False

    def __init__(self, task: Task, is_distributed: bool) -> None:
        super().__init__(
            dist_sync_fn=_gather_cpu_tensor, distributed_available_fn=lambda: is_distributed
        )
        self.task = task
        for name in (*PREDICTION_FIELDS, *BATCH_FIELDS):
            self.add_state(name, [], dist_reduce_fx="cat")

    def update(self, prediction: Prediction, batch: Batch, ignore_index: float) -> None:
        """Store the `prediction` for `batch`.

        For dense predictions, store a fixed sample of each input's positions, without those labeled `ignore_index`.
        """
        spatial_shape = prediction.total.shape[1:]
        if batch.split_name.startswith("ood"):  # The labels of an OOD set are ignored.
            unknown_labels = prediction.total.new_full((len(batch.inputs),), torch.nan)
            batch = batch._replace(labels=unknown_labels)
        batch = batch.flatten_positions(ignore_index, spatial_shape)

        row_indices = torch.arange(len(prediction.total))
        if batch.is_ignored is not None:
            row_indices = _sample_positions(row_indices, spatial_shape.numel())
            row_indices = row_indices[~batch.is_ignored.cpu()[row_indices]]

        tensors = {}
        for name, tensor in prediction.get_tensors().items():
            tensors[name] = tensor.flatten(0, len(spatial_shape))
        for name in BATCH_FIELDS:
            tensors[name] = getattr(batch, name)
        for name, tensor in tensors.items():
            if tensor is not None:
                getattr(self, name).append(tensor[row_indices].cpu())

    def compute(self) -> dict[str, float]:
        """Return the predictive metrics if the rows have labels, and the fidelity metrics if they have a teacher."""
        prediction, labels, teacher_outputs = self._concatenate_rows()
        metrics: dict[str, float] = {}
        if not labels.isnan().all():
            labels = self.task.validate_labels(labels)
            metrics |= score_predictions(self.task, EvaluationConfig.ece_bins, prediction, labels)
        if teacher_outputs is not None:
            standardized_outputs = self.task.standardize_outputs(teacher_outputs.double())
            standardized_prediction = self.task.predict_ensemble(standardized_outputs)
            teacher_prediction = self.task.restore_units(standardized_prediction)
            metrics |= compute_fidelity_metrics(self.task, prediction, teacher_prediction)
        return metrics

    def gather_prediction(self) -> Prediction:
        """Return the prediction for the rows of all processes."""
        with self.sync_context(self.dist_sync_fn):
            prediction, _, _ = self._concatenate_rows()
            return prediction

    def _concatenate_rows(self) -> tuple[Prediction, Tensor, Tensor | None]:
        """Return the stored prediction, labels and teacher outputs, with one row for each row index."""
        tensors = {}
        for name, state in self.metric_state.items():
            if len(state):
                tensors[name] = dim_zero_cat(state)
        if "indices" in tensors:
            positions = _find_unique_positions(tensors["indices"])
            tensors = {name: tensor[positions] for name, tensor in tensors.items()}
        prediction_tensors = {name: tensors[name] for name in PREDICTION_FIELDS if name in tensors}
        return Prediction(**prediction_tensors), tensors["labels"], tensors.get("teacher")


def _sample_positions(input_indices: Tensor, position_count: int) -> Tensor:
    """Sample from `position_count` positions, and return their flat indices for each of `input_indices` [n]."""
    generator = create_generator(0, "places")
    positions = torch.randperm(position_count, generator=generator)[:MAX_SCORED_POSITIONS]
    return (position_count * input_indices[:, None] + positions).flatten()


def _find_unique_positions(row_indices: Tensor) -> Tensor:
    """Return the position of the last occurrence of each distinct value of `row_indices` [N], by ascending value."""
    position_by_index = {index: position for position, index in enumerate(row_indices.tolist())}
    return torch.tensor([position_by_index[index] for index in sorted(position_by_index)])


def _gather_cpu_tensor(
    tensor: Tensor, group: torch.distributed.ProcessGroup | None = None
) -> list[Tensor]:
    """Return the `tensor` of each process. The default of torchmetrics cannot send CPU tensors through NCCL."""
    tensors = [tensor] * torch.distributed.get_world_size(group)
    torch.distributed.all_gather_object(tensors, tensor, group)
    return tensors


def compute_epoch_metrics(
    loaders: Mapping[int, LoaderMetrics], ood_names: Sequence[str]
) -> dict[str, float]:
    """Compute the applicable columns of results.csv for one epoch.

    Args:
        loaders: The accumulators by `dataloader_idx`.
        ood_names: The names of the OOD loaders, which follow the first loader. If it is empty, all are in-domain.
    """
    sorted_loaders = [loaders[index] for index in sorted(loaders)]
    in_domain_loaders = sorted_loaders[:1] if ood_names else sorted_loaders

    metrics: dict[str, float] = {}
    for index, loader in enumerate(in_domain_loaders):
        suffix = f"/dataloader_idx_{index}" if len(in_domain_loaders) > 1 else ""
        for name, value in loader.compute().items():
            metrics[name + suffix] = value

    ood_loaders = dict(zip(ood_names, sorted_loaders[1:], strict=False))
    if ood_loaders:
        metrics |= _compute_ood_metrics(sorted_loaders[0], ood_loaders)

    # PRR and ρ are undefined without errors or without variance, and are dropped. A NaN in the NLL must be reported.
    return {
        name: value
        for name, value in metrics.items()
        if name.startswith("nll") or not math.isnan(value)
    }


def _compute_ood_metrics(
    in_domain_loader: LoaderMetrics, ood_loaders: Mapping[str, LoaderMetrics]
) -> dict[str, float]:
    """Return the detection metrics against `in_domain_loader`, for each of `ood_loaders` and for their union."""
    ood_predictions = {name: loader.gather_prediction() for name, loader in ood_loaders.items()}
    in_domain_prediction = in_domain_loader.gather_prediction()
    ood_predictions["ood"] = concatenate_predictions(list(ood_predictions.values()))

    metrics = {}
    for set_name, ood_prediction in ood_predictions.items():
        suffix = set_name.removeprefix("ood")
        for name, value in compute_detection_metrics(in_domain_prediction, ood_prediction).items():
            metrics[name + suffix] = value
    return metrics
