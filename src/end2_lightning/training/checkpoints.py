"""Record the training curves after each epoch, and save the checkpoints from which an interrupted fit resumes."""

import io
import pickle
import time
import zipfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any, cast

import numpy as np
import pytorch_lightning as pl
import torch
from pytorch_lightning.plugins.io import TorchCheckpointIO

from end2_lightning.cache.store import CacheDirectory
from end2_lightning.modules import BaseModule
from end2_lightning.training.epoch_records import CurveWriter, EpochRecord
from end2_lightning.utils import diagnostics
from end2_lightning.utils.file_io import write_atomically

# The minimum interval between checkpoints. With 0, every epoch has one.
MIN_CHECKPOINT_INTERVAL_SECONDS = 5.0
# The interval grows if saving would otherwise take more than this fraction of the time.
MAX_SAVING_FRACTION = 0.02
# The pickle globals of a NumPy float64, which a custom scheduler often stores. The first is its constructor.
NUMPY_SCALAR_GLOBALS: list[Any] = [np.float64().__reduce__()[0], np.dtype, np.dtypes.Float64DType]


class CacheCheckpointIO(TorchCheckpointIO):
    """Stores the checkpoint of an unfinished fit in the cache. It is written atomically, and never unpickles code.

    Any other path, such as that of a user's ModelCheckpoint, is handled by the base class.

    Args:
        cache_directory: The directory of the checkpoint.
        name: Its file name, without the suffix.
    """

    def __init__(self, cache_directory: CacheDirectory, name: str) -> None:
        self.cache_directory = cache_directory
        self.name = name
        self.path = cache_directory.location / f"{name}.ckpt"

    def save_checkpoint(
        self, checkpoint: dict[str, Any], path: Any, storage_options: Any = None
    ) -> None:
        if Path(path) != self.path:
            super().save_checkpoint(checkpoint, path, storage_options)
            return
        # torch.save would report a full disk as a RuntimeError.
        buffer = io.BytesIO()
        try:
            torch.save(checkpoint | {"written": time.time()}, buffer)
        except (AttributeError, TypeError, pickle.PicklingError):
            return  # A custom scheduler or callback has unpicklable state. Training continues, but cannot resume.
        write_atomically(self.path, buffer.getvalue())

    def load_checkpoint(self, path: Any, *args: Any, **kwargs: Any) -> dict[str, Any]:
        if Path(path) != self.path:
            return super().load_checkpoint(path, *args, **kwargs)
        return _parse_checkpoint(self.path.read_bytes())

    def count_finished_epochs(self) -> int:
        """Return the checkpoint's epoch count, or 0 if it is missing, unreadable or older than a `refresh`."""
        try:
            content = self.path.read_bytes()
        except FileNotFoundError:
            return 0
        try:
            checkpoint = _parse_checkpoint(content)
        except Exception:  # The errors of zipfile and torch.load have no common base class.
            diagnostics.emit_warning(
                "damaged_cache", f"{self.path} is damaged, and will be computed again."
            )
            self.delete()
            return 0
        if checkpoint["written"] < self.cache_directory.min_write_time:
            return 0
        return checkpoint["epoch"] + 1

    def delete(self) -> None:
        """Delete the checkpoint, and any that an earlier release stored as a cache entry."""
        self.path.unlink(missing_ok=True)
        self.cache_directory.get_entry_path(self.name).unlink(missing_ok=True)


def _parse_checkpoint(content: bytes) -> dict[str, Any]:
    """Verify the archive's CRC-32 checksums, which torch.load ignores, and load it."""
    with zipfile.ZipFile(io.BytesIO(content)) as archive:
        damaged_name = archive.testzip()
    if damaged_name is not None:
        raise zipfile.BadZipFile(f"{damaged_name} does not match its checksum.")
    with torch.serialization.safe_globals(NUMPY_SCALAR_GLOBALS):
        return torch.load(io.BytesIO(content), map_location="cpu", weights_only=True)


class EpochRecorder(pl.callbacks.Checkpoint):
    """Records each epoch's curves and duration, passes them to the writers, and saves checkpoints.

    Batch order, augmentation and dropout depend only on the epoch, so resuming is exact.

    Args:
        path: The path of the checkpoint.
        role: "member", "student" or "control".
        model_indices: The index of each of the R models within its role.
        curve_names: The C keys of the module's `epoch_metrics` to record. The first is "loss".
        epoch_count: The number of epochs in the run.
        writers: The receivers of each epoch's record.

    Attributes:
        curves: [C, epoch_count, R]. NaN marks a value that was not measured, and infinity a loss that was not finite.
        seconds: The training time so far, including that before resuming.
    """

    def __init__(
        self,
        path: Path,
        role: str,
        model_indices: list[int],
        curve_names: Sequence[str],
        epoch_count: int,
        writers: Sequence[CurveWriter],
    ) -> None:
        self.path = path
        self.role = role
        self.model_indices = model_indices
        self.curve_names = curve_names
        self.writers = writers
        curves_shape = (len(curve_names), epoch_count, len(model_indices))
        self.curves = torch.full(curves_shape, torch.nan, dtype=torch.float64)
        self.seconds = 0.0
        self._epoch_start_time = 0.0
        self._last_save_time = 0.0
        self._save_seconds = 0.0

    def state_dict(self) -> dict[str, Any]:
        return {"curves": self.curves, "seconds": self.seconds}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        stored_curves = state_dict["curves"]  # Those of earlier releases lack the last curves.
        self.curves[: len(stored_curves)] = stored_curves
        self.seconds = state_dict["seconds"]

    def on_load_checkpoint(
        self, trainer: pl.Trainer, pl_module: pl.LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        """Restore `global_step`, on which annealing depends, even if only one of the two fits uses a CUDA graph.

        Lightning counts the steps of manual optimization, which a graph needs, separately from automatic ones.
        """
        fit_loop = checkpoint["loops"]["fit_loop"]
        automatic_progress = fit_loop["epoch_loop.automatic_optimization.optim_progress"]
        manual_progress = fit_loop["epoch_loop.manual_optimization.optim_step_progress"]
        step_count = checkpoint["global_step"]
        for progress in (automatic_progress["optimizer"]["step"], manual_progress):
            progress["total"] = {"ready": step_count, "completed": step_count}

    def on_train_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        self.curves = self.curves.to(pl_module.device)
        self._epoch_start_time = time.perf_counter()
        self._last_save_time = self._epoch_start_time

    def on_train_epoch_end(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        now = time.perf_counter()
        self.seconds += now - self._epoch_start_time
        self._epoch_start_time = now
        self._record_curves(trainer, cast(BaseModule, pl_module))
        self._save_if_due(trainer, now)

    def on_train_end(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        self.curves = self.curves.cpu()

    def _record_curves(self, trainer: pl.Trainer, module: BaseModule) -> None:
        epoch = trainer.current_epoch
        for curve, name in zip(self.curves, self.curve_names, strict=True):
            curve[epoch] = module.epoch_metrics.get(name, torch.nan)
        losses = self.curves[0, epoch]
        losses.nan_to_num_(nan=torch.inf, posinf=torch.inf, neginf=torch.inf)
        if self.writers and trainer.is_global_zero:
            epoch_values = self.curves[:, epoch].tolist()
            values = dict(zip(self.curve_names, epoch_values, strict=True))
            for writer in self.writers:
                writer.write(EpochRecord(self.role, self.model_indices, epoch, values))

    def _save_if_due(self, trainer: pl.Trainer, now: float) -> None:
        interval = 0.0
        if MIN_CHECKPOINT_INTERVAL_SECONDS:
            amortized_interval = self._save_seconds / MAX_SAVING_FRACTION
            interval = max(MIN_CHECKPOINT_INTERVAL_SECONDS, amortized_interval)
        elapsed_seconds = now - self._last_save_time
        is_due = trainer.strategy.broadcast(elapsed_seconds >= interval)
        is_last_epoch = trainer.should_stop or trainer.current_epoch + 1 == trainer.max_epochs
        if is_due and not is_last_epoch:
            trainer.save_checkpoint(self.path)
            self._last_save_time = time.perf_counter()
            self._save_seconds = self._last_save_time - now
