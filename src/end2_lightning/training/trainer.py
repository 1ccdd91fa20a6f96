"""One Lightning fit of an experiment: build the DataModule, the module and the Trainer, and call `fit`."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pytorch_lightning as pl
import torch
from pytorch_lightning.loggers import CSVLogger
from pytorch_lightning.plugins import MixedPrecision
from pytorch_lightning.plugins.environments import LightningEnvironment
from pytorch_lightning.profilers import AdvancedProfiler, PyTorchProfiler, SimpleProfiler
from pytorch_lightning.utilities.exceptions import MisconfigurationException
from torch import Tensor, nn

from end2_lightning.acceleration.accelerated_step import Acceleration
from end2_lightning.cache.keys import compute_digest
from end2_lightning.cache.store import CacheEntry
from end2_lightning.data.batched_loader import BatchedLoader, TransferSet
from end2_lightning.data.loader_providers import BatchedLoaderProvider
from end2_lightning.datamodule import TransferDataModule
from end2_lightning.metrics.optimizer_curves import OPTIMIZER_CURVE_NAMES
from end2_lightning.models.batched import BatchedModels, Weights
from end2_lightning.models.factory import batch_models
from end2_lightning.module_arguments import LoopOptions
from end2_lightning.modules import MODULE_CLASSES, BaseModule
from end2_lightning.training.callbacks import PerModelEarlyStopping, SharedProgressBar
from end2_lightning.training.checkpoints import CacheCheckpointIO, EpochRecorder
from end2_lightning.training.hardware import ACCELERATION_OPTIONS, choose_thread_count
from end2_lightning.training.spec import TrainingResources, TrainingSpec
from end2_lightning.training.trainer_options import PROFILES_DIRECTORY
from end2_lightning.utils import console
from end2_lightning.utils.devices import CPU
from end2_lightning.utils.errors import UserError
from end2_lightning.utils.process_state import configure_torch, suppress_lightning_logs

# Without callbacks, a run is validated about this many times.
VALIDATION_COUNT = 5
PROFILER_CLASSES = {
    "simple": SimpleProfiler,
    "advanced": AdvancedProfiler,
    "pytorch": PyTorchProfiler,
}
NO_ACCELERATION = Acceleration()


@dataclass(frozen=True)
class FitJob:
    """The R networks that train together in one fit.

    Attributes:
        networks: The initialized networks.
        model_indices: Each network's index within its group.
        split_indices: Each network's index into the transfer sets.
        seeds: Each network's seed.
        checkpoint: The storage of the unfinished checkpoint.
        start_epoch: The number of epochs in that checkpoint, or 0 to start from the beginning.
        completed_model_count: The models that earlier fits have trained, for the progress bar.
        total_model_count: The models of all the fits, for the progress bar.
        acceleration: Whether the step is compiled, and whether it is captured.
    """

    networks: Sequence[nn.Module]
    model_indices: list[int]
    split_indices: list[int]
    seeds: list[int]
    checkpoint: CacheCheckpointIO
    start_epoch: int
    completed_model_count: int
    total_model_count: int
    acceleration: Acceleration


def fit_model_batch(
    spec: TrainingSpec,
    transfer_sets: Sequence[TransferSet],
    resources: TrainingResources,
    job: FitJob,
) -> list[CacheEntry]:
    """Train the networks of `job` together.

    Args:
        spec: The architecture, the method and the training config.
        transfer_sets: The training data of each split.
        resources: The hardware, the callbacks and the curve writers.
        job: The networks and their seeds.

    Returns:
        One cache entry per network, with its weights and curves.
    """
    model_transfer_sets = [transfer_sets[index] for index in job.split_indices]
    batches = build_batches(spec, model_transfer_sets, job.seeds)
    datamodule = TransferDataModule(BatchedLoaderProvider(batches, job.acceleration.is_enabled))
    module = build_module(spec, batch_models(job.networks), batches, job.acceleration)

    curve_names = [*module.curve_names, module.primary_curve_name, *OPTIMIZER_CURVE_NAMES]
    recorder = EpochRecorder(
        job.checkpoint.path,
        spec.role,
        job.model_indices,
        curve_names,
        batches.plan.epoch_count,
        resources.curve_writers,
    )
    callbacks = [*build_callbacks(spec, resources, job, batches), recorder]
    rows_per_step = len(job.networks) * spec.training.batch_size
    multiplications_per_step = rows_per_step * spec.architecture.count_multiplications()
    thread_count = choose_thread_count(multiplications_per_step)
    resume_path = job.checkpoint.path if job.start_epoch else None

    with (
        suppress_lightning_logs(),
        configure_torch(thread_count),
        resources.hardware.configure_kernels(),
    ):
        trainer = build_trainer(spec, resources, job, batches, callbacks)
        try:
            with _translate_fit_errors(resources):
                trainer.fit(module, datamodule, ckpt_path=resume_path)
        finally:
            # The trainer is in a reference cycle, and would hold GPU memory until that is collected.
            batches.move_to(CPU)

    return _build_entries(module, recorder, _find_early_stopping(callbacks))


def build_batches(
    spec: TrainingSpec, transfer_sets: Sequence[TransferSet], seeds: Sequence[int]
) -> BatchedLoader:
    """Build the loader of R models of `spec`, from one element of `transfer_sets` and of `seeds` per model."""
    return BatchedLoader(
        transfer_sets,
        seeds,
        spec.architecture,
        spec.method,
        spec.training,
        spec.temperature,
        with_labels=spec.label_weight > 0,
    )


def build_module(
    spec: TrainingSpec,
    model_batch: BatchedModels,
    batches: BatchedLoader,
    acceleration: Acceleration = NO_ACCELERATION,
) -> BaseModule:
    """Build the LightningModule of `spec.method` around `model_batch`, for training on `batches`."""
    training = spec.training
    task = batches.first_split.task
    loop_options = LoopOptions(
        dropout_seeds=batches.seeds,
        # As a prior, the penalty counts once for the entire training set.
        penalty_weight=training.sparsity * task.penalty_scale / batches.plan.labeled_count,
        fused_optimizer=True,
        plateau_monitor="train/loss",  # Not every epoch is validated.
        log_step_loss=False,
        validate_per_model=True,
        acceleration=acceleration,
    )
    module_class = MODULE_CLASSES[spec.method.family]
    return module_class(
        model_batch,
        len(task.classes),
        method=spec.method,
        lr=training.lr,
        optimizer=training.optimizer,
        schedule=training.schedule,
        weight_decay=training.weight_decay,
        clip=training.clip,
        label_weight=spec.label_weight,
        loop_options=loop_options,
    )


def build_callbacks(
    spec: TrainingSpec, resources: TrainingResources, job: FitJob, batches: BatchedLoader
) -> list[pl.Callback]:
    """Build the callbacks in `resources`, early stopping if `spec` holds out rows, and the progress bar of `job`."""
    callbacks = resources.callbacks.build_callbacks()
    if spec.training.holdout and _find_early_stopping(callbacks) is None:
        callbacks.append(PerModelEarlyStopping())
    if resources.hardware.trainer_options.get("enable_progress_bar", True):
        plan = batches.plan
        model_count = len(job.networks)
        completed_steps = job.completed_model_count * plan.total_steps
        resumed_steps = model_count * job.start_epoch * plan.steps_per_epoch
        progress_bar = SharedProgressBar(
            description=f"Training {console.format_count(job.total_model_count, spec.role)}",
            model_count=model_count,
            initial_steps=completed_steps + resumed_steps,
            total_steps=job.total_model_count * plan.total_steps,
        )
        callbacks.append(progress_bar)
    return callbacks


def build_trainer(
    spec: TrainingSpec,
    resources: TrainingResources,
    job: FitJob,
    batches: BatchedLoader,
    callbacks: list[pl.Callback],
) -> pl.Trainer:
    """Build the Trainer of one fit. It is quiet by default, and the user's `trainer` config overrides the defaults.

    Args:
        spec: Provides the role, which names the logs.
        resources: Provides the `trainer` config and the log directory.
        job: Provides the networks and the checkpoint plugin.
        batches: Provides the epoch count.
        callbacks: All callbacks of the fit.

    Raises:
        UserError: If Lightning rejects the `trainer` config.
    """
    epoch_count = batches.plan.epoch_count
    has_progress_bar = any(isinstance(callback, pl.callbacks.ProgressBar) for callback in callbacks)
    # Inside a Slurm job, Lightning would wait for processes that srun was never asked to start.
    plugins: list[Any] = [LightningEnvironment(), job.checkpoint]
    defaults: dict[str, Any] = {
        "logger": False,
        "enable_model_summary": False,
        "enable_progress_bar": has_progress_bar,
        "num_sanity_val_steps": 0,
        "use_distributed_sampler": False,
        "plugins": plugins,
        "check_val_every_n_epoch": _choose_validation_interval(epoch_count),
    }
    options = dict(resources.hardware.trainer_options)
    for key in ACCELERATION_OPTIONS:
        options.pop(key, None)
    options.pop("enable_progress_bar", None)  # That key controls `SharedProgressBar`.
    options["precision"] = resources.hardware.choose_precision(job.networks[0])
    if resources.hardware.scales_loss:
        # On a CPU, Lightning would replace the option by bf16-mixed.
        del options["precision"]
        plugins.append(MixedPrecision("16-mixed", resources.hardware.device.type))
    if resources.hardware.process_count > 1:
        options["strategy"] = "ddp"  # This process is already one of `resources.process_pool`.

    is_fold = batches.first_split.full_data is not None
    log_directory = _get_log_directory(resources)
    fit_name = _format_fit_name(spec, job, is_fold)
    if "profiler" in options:
        profiler_class = PROFILER_CLASSES[options["profiler"]]
        options["profiler"] = profiler_class(log_directory / PROFILES_DIRECTORY, fit_name)
    if resources.callbacks.specs:
        # A user's callbacks may need a logger, and validation metrics in every epoch.
        defaults["logger"] = CSVLogger(log_directory, "callbacks", version=fit_name)
        defaults["check_val_every_n_epoch"] = 1
        if is_fold and resources.callbacks.get_key_components():
            # A fold's validation rows are its test rows, and must not affect its weights.
            options["limit_val_batches"] = 0

    arguments: dict[str, Any] = defaults | options | {"enable_checkpointing": True}
    try:
        return pl.Trainer(**arguments, max_epochs=epoch_count, callbacks=callbacks)
    except (MisconfigurationException, TypeError, ValueError) as error:
        raise UserError(
            f"Lightning rejected the trainer config: {_format_error(error)}",
            code="invalid_trainer",
        ) from error


def _get_log_directory(resources: TrainingResources) -> Path:
    if resources.output_directory is None:
        return resources.cache.root
    return resources.output_directory


def _format_fit_name(spec: TrainingSpec, job: FitJob, is_fold: bool) -> str:
    """Return the name of the logs of `job`, from its first model."""
    name = f"{spec.role}-{job.model_indices[0]}"
    if is_fold:
        return f"fold-{job.split_indices[0]}-{name}"
    return name


def _choose_validation_interval(epoch_count: int) -> int:
    """Return a divisor of `epoch_count`, so that the last epoch is validated."""
    interval = max(1, epoch_count // VALIDATION_COUNT)
    while epoch_count % interval:
        interval += 1
    return interval


def _find_early_stopping(callbacks: Sequence[pl.Callback]) -> PerModelEarlyStopping | None:
    for callback in callbacks:
        if isinstance(callback, PerModelEarlyStopping):
            return callback
    return None


@contextmanager
def _translate_fit_errors(resources: TrainingResources) -> Iterator[None]:
    """Convert Lightning's exit on a signal to KeyboardInterrupt, and an invalid option or `monitor` to UserError."""
    try:
        yield
    except SystemExit as error:
        # Lightning exits on Ctrl-C and on SIGTERM, possibly with status 0.
        raise KeyboardInterrupt from error
    except (MisconfigurationException, RuntimeError) as error:
        message = _format_error(error)
        is_monitor_error = "monitor" in message or "Early stopping" in message
        if resources.callbacks.specs and is_monitor_error:
            raise UserError(
                f"A callback is not valid for this run: {message}", code="invalid_callback"
            ) from error
        if isinstance(error, MisconfigurationException):
            raise UserError(
                f"Lightning rejected the trainer config: {message}", code="invalid_trainer"
            ) from error
        raise


def _format_error(error: Exception) -> str:
    """Return the message of `error` on one line."""
    return " ".join(str(error).split())


def _build_entries(
    module: BaseModule, recorder: EpochRecorder, early_stopping: PerModelEarlyStopping | None
) -> list[CacheEntry]:
    """Split the trained model batch into one cache entry per model."""
    model_weights = module.cpu().model_batch.get_model_weights()
    model_count = len(model_weights)
    curves = recorder.curves
    variance_scales = [1.0] * model_count
    if early_stopping is not None:
        # A finished model keeps training with the others, and those epochs do not count.
        epochs = torch.arange(curves.shape[1])
        is_after_stop = epochs[:, None] > early_stopping.get_last_epochs()
        curves = curves.masked_fill(is_after_stop, torch.nan)
        variance_scales = early_stopping.variance_scales.tolist()

    seconds_per_model = recorder.seconds / model_count
    entries = []
    for model_index, weights in enumerate(model_weights):
        model_curves = dict(zip(recorder.curve_names, curves[..., model_index], strict=True))
        entry = _build_entry(weights, model_curves, seconds_per_model, variance_scales[model_index])
        entries.append(entry)
    return entries


def _build_entry(
    weights: Weights, curves: dict[str, Tensor], seconds: float, variance_scale: float
) -> CacheEntry:
    """Build one model's cache entry. Its `curves`, each [epochs], are truncated after its last trained epoch."""
    has_finite_weights = all(tensor.isfinite().all() for tensor in weights.values())
    has_finite_losses = not curves["loss"].isinf().any()
    is_trained_epoch = ~curves["loss"].isnan()
    epoch_count = int(is_trained_epoch.sum())
    metadata = {
        "fingerprint": compute_digest(weights),
        "is_finite": has_finite_weights and has_finite_losses,
        "seconds": seconds,
        "calibration": variance_scale,
        "curves": {name: curve[:epoch_count].tolist() for name, curve in curves.items()},
    }
    return CacheEntry(weights, metadata)
