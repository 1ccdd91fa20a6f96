"""`AcceleratedStep`, which combines compilation and CUDA graphs for a LightningModule."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from end2_lightning.acceleration.captured_step import CapturedStep
from end2_lightning.acceleration.compiled_loss import CompiledLoss, LossFunction
from end2_lightning.data.batch import Batch
from end2_lightning.losses.method import Method
from end2_lightning.models.batched import BatchedModels
from end2_lightning.utils.devices import move_to_device


@dataclass(frozen=True)
class Acceleration:
    """How a fit runs its steps.

    Attributes:
        compiles: Whether the batch's transform and both passes are compiled. See `CompiledLoss`.
        captures: Whether the entire step is replayed as a CUDA graph. See `CapturedStep`.
    """

    compiles: bool = False
    captures: bool = False

    @property
    def is_enabled(self) -> bool:
        return self.compiles or self.captures


class AcceleratedStep:
    """Trains on raw batches, with a compiled loss, a CUDA graph, or both.

    Args:
        acceleration: What to apply.
        transform: Finishes a raw batch.
        compute_loss: The loss of a finished batch.
        clip_gradients: Clips the gradients of `models`, and returns their norms [R]. Only a captured step calls it.
        models: The networks in training.
        method: Determines the scalars of a batch that the loss reads.
    """

    def __init__(
        self,
        acceleration: Acceleration,
        transform: Callable[[Batch], Batch],
        compute_loss: LossFunction,
        clip_gradients: Callable[[], Tensor],
        models: BatchedModels,
        method: Method,
    ) -> None:
        def compute_raw_loss(batch: Batch) -> tuple[Tensor, Tensor]:
            return compute_loss(transform(batch))

        self._compute_raw_loss: LossFunction = compute_raw_loss
        if acceleration.compiles:
            self._compute_raw_loss = CompiledLoss(compute_raw_loss, models)
        self._clip_gradients = clip_gradients
        self._models = models
        self._method = method
        self._captured_step: CapturedStep | None = None

    def compute_loss(self, batch: Batch) -> tuple[Tensor, Tensor]:
        """Return the scalar to minimize and each model's mean loss [R, 1], for Lightning's own optimizer step."""
        return self._compute_raw_loss(self._move_to_device(batch))

    def update_weights(self, batch: Batch, optimizer: Optimizer) -> tuple[Tensor, Tensor]:
        """Run the entire step on `batch` through a CUDA graph. Return the mean losses [R, 1] and gradient norms [R]."""
        if self._captured_step is None:
            # A bound method would form a reference cycle, which holds the graph's GPU memory after the fit.
            compute_gradients = partial(
                _compute_gradients,
                self._compute_raw_loss,
                self._clip_gradients,
                torch.is_autocast_enabled("cuda"),
            )
            self._captured_step = CapturedStep(
                compute_gradients, self._models, optimizer, self._models.dropout_generators
            )
        # Lightning's autocast would include the optimizer's update.
        with torch.autocast("cuda", enabled=False):
            step_values = self._captured_step.run(self._move_to_device(batch))
        return step_values[:, :1], step_values[:, 1]

    def _move_to_device(self, batch: Batch) -> Batch:
        """Upload any streamed rows, and the floats that change between steps: each value would need its own graph."""
        assert batch.is_auxiliary is not None
        scalars: dict[str, Any] = {"temperature": 1.0, "progress": 0.0}
        template = batch.is_auxiliary
        if self._method.uses_temperature:
            scalars["temperature"] = template.new_full((), batch.temperature, dtype=torch.float64)
        if self._method.uses_progress:
            scalars["progress"] = template.new_full((), batch.progress, dtype=torch.float64)
        inputs = move_to_device(batch.inputs, template.device)
        return batch._replace(inputs=inputs, **scalars)


def _compute_gradients(
    compute_loss: LossFunction, clip_gradients: Callable[[], Tensor], uses_bf16: bool, batch: Batch
) -> Tensor:
    """Set the clipped gradients for `batch`, and return each model's mean loss and gradient norm [R, 2]."""
    with torch.autocast("cuda", torch.bfloat16, uses_bf16, cache_enabled=False):
        loss, model_losses = compute_loss(batch)
    loss.backward()
    gradient_norms = clip_gradients()
    return torch.cat([model_losses.detach(), gradient_norms.unsqueeze(1)], dim=1)
