"""Callbacks for batched models: early stopping per model, and one progress bar over several fits."""

from typing import Any, cast

import pytorch_lightning as pl
import torch
from torch import Tensor

from end2_lightning.data.batched_loader import BatchedLoader
from end2_lightning.data.loader_providers import BatchedLoaderProvider
from end2_lightning.datamodule import TransferDataModule
from end2_lightning.models.batched import BatchedModels
from end2_lightning.modules import BaseModule
from end2_lightning.utils import console
from end2_lightning.utils.progress import ProgressBar


class PerModelEarlyStopping(pl.Callback):
    """Restores each of R models to its best epoch, by the NLL of its held-out rows or else of the validation rows.

    Args:
        patience: The number of epochs without improvement after which a model is finished. Training stops when all
            models are finished. With None, training never stops early.

    Attributes:
        best_weights: Each model's flattened floating-point state at its best epoch, [R, P].
        best_losses: The NLL at that epoch, [R].
        best_epochs: The index of that epoch, [R].
        variance_scales: The variance factor that was fitted on the held-out rows at that epoch, [R].
    """

    best_weights: Tensor
    best_losses: Tensor
    best_epochs: Tensor
    variance_scales: Tensor

    def __init__(self, patience: int | None = None) -> None:
        if patience is not None and patience < 1:
            raise ValueError(f"patience must be at least 1, got {patience}")
        self.patience = patience
        self._has_state = False

    def state_dict(self) -> dict[str, Tensor]:
        if not self._has_state:
            return {}
        return {
            "best_weights": self.best_weights,
            "best_losses": self.best_losses,
            "best_epochs": self.best_epochs,
            "calibrations": self.variance_scales,
        }

    def load_state_dict(self, state_dict: dict[str, Tensor]) -> None:
        self.best_weights = state_dict["best_weights"]
        self.best_losses = state_dict["best_losses"]
        self.best_epochs = state_dict["best_epochs"]
        self.variance_scales = state_dict["calibrations"]
        self._has_state = True

    def get_last_epochs(self) -> Tensor:
        """Return the epoch [R] after which each model is finished, unless it improves by then."""
        if self.patience is None:
            return self.best_epochs + torch.iinfo(torch.int32).max
        return self.best_epochs + self.patience

    def on_train_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        model_batch = cast(BaseModule, pl_module).model_batch
        state = self.state_dict()
        if not state:
            model_count = model_batch.model_count
            state = {
                "best_weights": _flatten_state(model_batch),
                "best_losses": torch.full((model_count,), torch.inf, dtype=torch.float64),
                "best_epochs": torch.full((model_count,), -1),
                "calibrations": torch.ones(model_count, dtype=torch.float64),
            }
        self._load_on_device(state, pl_module.device)

    def on_train_epoch_end(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        module = cast(BaseModule, pl_module)
        loader = _get_loader(trainer)
        epoch = trainer.current_epoch
        if loader.held_out_indices is None:
            losses = module.epoch_metrics["val_nll"]
            variance_scales = self.variance_scales
        else:
            losses, variance_scales = _score_held_out_rows(module, loader)

        is_running = self.get_last_epochs() >= epoch
        is_better = is_running & (losses < self.best_losses)
        weights = _flatten_state(module.model_batch)
        self.best_weights = torch.where(is_better[:, None], weights, self.best_weights)
        self.best_losses = torch.where(is_better, losses, self.best_losses)
        self.best_epochs = self.best_epochs.masked_fill(is_better, epoch)
        self.variance_scales = torch.where(is_better, variance_scales, self.variance_scales)
        if self.patience is not None:
            are_all_finished = bool((self.get_last_epochs() <= epoch).all())
            trainer.should_stop |= trainer.strategy.broadcast(are_all_finished)

    def on_train_end(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        """Restore the best weights. A model that never had a finite loss gets NaN weights."""
        model_batch = cast(BaseModule, pl_module).model_batch
        tensors = _get_float_state(model_batch)
        has_diverged = self.best_losses.isinf()
        best_weights = self.best_weights.masked_fill(has_diverged.unsqueeze(1), torch.nan)
        sizes = [tensor.numel() // model_batch.model_count for tensor in tensors]
        for tensor, best_values in zip(tensors, best_weights.split(sizes, 1), strict=True):
            tensor.copy_(best_values.reshape(tensor.shape))
        # The trainer is in a reference cycle, and would hold GPU memory until that is collected.
        self._load_on_device(self.state_dict(), torch.device("cpu"))

    def _load_on_device(self, state: dict[str, Tensor], device: torch.device) -> None:
        self.load_state_dict({name: tensor.to(device) for name, tensor in state.items()})


def _get_loader(trainer: pl.Trainer) -> BatchedLoader:
    datamodule: TransferDataModule = trainer.datamodule  # type: ignore[attr-defined]
    assert isinstance(datamodule.provider, BatchedLoaderProvider)
    return datamodule.provider.loader


def _get_float_state(model_batch: BatchedModels) -> list[Tensor]:
    tensors = model_batch.state_dict().values()
    return [tensor for tensor in tensors if tensor.is_floating_point() and tensor.numel()]


def _flatten_state(model_batch: BatchedModels) -> Tensor:
    """Return a copy [R, P] of the floating-point weights and buffers of `model_batch`."""
    flat_tensors = [
        tensor.reshape(model_batch.model_count, -1) for tensor in _get_float_state(model_batch)
    ]
    return torch.cat(flat_tensors, 1)


@torch.no_grad()
def _score_held_out_rows(module: BaseModule, loader: BatchedLoader) -> tuple[Tensor, Tensor]:
    """Calibrate each model on its held-out rows. Return its NLL [R] on them, and its variance scale [R]."""
    assert loader.held_out_indices is not None
    output_chunks = []
    label_chunks = []
    module.model_batch.eval()
    with module.trainer.precision_plugin.forward_context():
        for batch in loader.iterate_held_out_batches():
            assert batch.labels is not None
            output_chunks.append(module.compute_outputs(batch.inputs))
            label_chunks.append(batch.labels)
    module.model_batch.train()
    outputs = torch.cat(output_chunks, 1)
    labels = torch.cat(label_chunks, 1)

    task = module.task
    losses = []
    variance_scales = []
    for model_index, row_indices in enumerate(loader.held_out_indices):
        row_count = len(row_indices)  # The rows beyond this count are padding.
        model_outputs = outputs[model_index, None, :row_count]
        prediction = module.method.predict(model_outputs)
        model_labels = labels[model_index, None, :row_count]
        variance_scale = task.fit_variance_scale(prediction, model_labels)
        calibrated_prediction = task.apply_temperature(prediction, variance_scale.unsqueeze(1))
        losses.append(task.compute_nll(calibrated_prediction, model_labels).mean(1))
        variance_scales.append(variance_scale)
    return torch.cat(losses), torch.cat(variance_scales)


class SharedProgressBar(pl.Callback):
    """Shows one fit's segment of a progress bar that spans several fits. The unit is one step of one model.

    Args:
        description: The label of the bar.
        model_count: The number of models in this fit.
        initial_steps: The model steps that were completed before this fit.
        total_steps: The model steps of all the fits.
    """

    def __init__(
        self, description: str, model_count: int, initial_steps: int, total_steps: int
    ) -> None:
        self.description = description
        self.model_count = model_count
        self.initial_steps = initial_steps
        self.total_steps = total_steps
        self._bar: ProgressBar | None = None

    def on_train_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        if trainer.is_global_zero:
            self._bar = console.create_progress_bar(
                self.description, self.total_steps, self.initial_steps
            )

    def on_train_batch_end(self, *_: Any, **__: Any) -> None:
        if self._bar is not None:
            self._bar.update(self.model_count)

    def on_train_end(self, *_: Any) -> None:
        if self._bar is not None:
            self._bar.close()

    def on_exception(self, *_: Any) -> None:
        self.on_train_end()
