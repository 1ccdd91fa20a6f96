"""The keys of the `trainer` config, and their validation. This module imports no torch."""

from collections.abc import Mapping
from typing import Any

from end2_lightning.utils.errors import UserError, create_invalid_choice_error, find_closest_match

MAX_JOBS_PER_DEVICE = 32
#: The jobs of these launchers lock GPUs for themselves. Slurm and Ray assign GPUs to theirs.
SINGLE_MACHINE_LAUNCHERS = (".JoblibLauncher", ".LocalLauncher")
#: The directory of a run that receives the profiler's reports.
PROFILES_DIRECTORY = "profiles"
PROFILERS = ("simple", "advanced", "pytorch")

#: The keys that this package applies itself. Lightning's Trainer has no such arguments.
PACKAGE_OPTIONS = ("compile", "cuda_graphs", "jobs_per_device")
#: The arguments of Lightning's Trainer that act on every fit of a run.
SUPPORTED_OPTIONS = (
    "accelerator",
    "accumulate_grad_batches",
    "benchmark",
    "check_val_every_n_epoch",
    "detect_anomaly",
    "deterministic",
    "devices",
    "enable_progress_bar",
    "fast_dev_run",
    "limit_train_batches",
    "limit_val_batches",
    "log_every_n_steps",
    "max_steps",
    "num_sanity_val_steps",
    "overfit_batches",
    "precision",
    "profiler",
    "strategy",
)
_CLIP_HINT = "Use ensemble.clip and model.clip, which clip each model separately."
_PATIENCE_HINT = "Use ensemble.epochs and model.epochs, or callbacks.early_stopping.patience."
_EVALUATION_HINT = "Evaluation does not use the Trainer. Use data.test_size."
#: The Trainer's other arguments, each with the remedy.
REFUSED_OPTIONS = {
    "barebones": "Remove it: the Trainer already runs without a logger or a summary.",
    "callbacks": "Use the callbacks group, as in callbacks=early_stopping.",
    "default_root_dir": "Use hydra.run.dir.",
    "enable_autolog_hparams": "Remove it: config.yaml and the loggers get the entire config.",
    "enable_checkpointing": "Remove it: checkpoints for resuming are in paths.cache.",
    "enable_model_summary": "Remove it: the report lists the size of each model.",
    "gradient_clip_algorithm": _CLIP_HINT,
    "gradient_clip_val": _CLIP_HINT,
    "inference_mode": "Remove it: Lightning ignores it during a fit.",
    "limit_predict_batches": _EVALUATION_HINT,
    "limit_test_batches": _EVALUATION_HINT,
    "logger": "Use logger=csv, logger=tensorboard or logger=wandb.",
    "max_epochs": "Use ensemble.epochs and model.epochs.",
    "max_time": "Cached models would depend on the machine's load. Use ensemble.epochs and model.epochs.",
    "min_epochs": _PATIENCE_HINT,
    "min_steps": _PATIENCE_HINT,
    "model_registry": "Use logger=wandb logger.log_model=true.",
    "num_nodes": "A job runs on one machine. Use launcher=slurm or launcher=ray for a sweep.",
    "plugins": "Use the LightningModules with your own Trainer.",
    "reload_dataloaders_every_n_epochs": "Remove it: each epoch already draws new batches.",
    "sync_batchnorm": "Batch norm acts on each process's shard. Use trainer.devices=1.",
    "use_distributed_sampler": "Remove it: the loader already shards each batch.",
    "val_check_interval": "Curves have one value per epoch. Use trainer.check_val_every_n_epoch.",
}
#: Lightning silently replaces the listed options if the key is set.
_REPLACED_OPTIONS = {
    "overfit_batches": ("limit_train_batches", "limit_val_batches"),
    "fast_dev_run": (
        "check_val_every_n_epoch",
        "limit_train_batches",
        "limit_val_batches",
        "max_steps",
        "num_sanity_val_steps",
        "overfit_batches",
    ),
}
_POSITIVE_INTEGER_OPTIONS = (
    "accumulate_grad_batches",
    "check_val_every_n_epoch",
    "log_every_n_steps",
)
_BOOLEAN_OPTIONS = ("benchmark", "detect_anomaly", "enable_progress_bar")


def check_trainer_options(trainer_config: Mapping[str, Any]) -> None:
    """Raise `UserError` if a key of `trainer_config` is unknown or would have no effect, or its value is invalid."""
    valid_keys = (*SUPPORTED_OPTIONS, *PACKAGE_OPTIONS)
    for key, value in trainer_config.items():
        if key in REFUSED_OPTIONS:
            raise UserError(
                f"trainer.{key} cannot be set. {REFUSED_OPTIONS[key]}", code="unsupported_setting"
            )
        if key not in valid_keys:
            raise UserError(
                f"trainer.{key} is not a setting. Did you mean trainer.{find_closest_match(key, valid_keys)}?",
                code="unknown_setting",
            )
        _check_option_value(key, value)

    for key, replaced_keys in _REPLACED_OPTIONS.items():
        for replaced_key in replaced_keys:
            if trainer_config.get(key) and replaced_key in trainer_config:
                raise UserError(
                    f"trainer.{key} replaces trainer.{replaced_key}. Remove one of them.",
                    code="unsupported_setting",
                )


def _check_option_value(key: str, value: object) -> None:
    """Check the values that Lightning accepts, and then misreads or fails on."""
    if key == "profiler" and value not in (None, *PROFILERS):
        raise create_invalid_choice_error("trainer.profiler", value, PROFILERS)
    if key in _BOOLEAN_OPTIONS and not isinstance(value, bool):
        expectation = "true or false"
    elif key == "deterministic" and value not in (True, False, "warn"):
        expectation = "true, false or warn"
    elif key in _POSITIVE_INTEGER_OPTIONS and (type(value) is not int or value < 1):
        expectation = "an integer of at least 1"
    elif key in ("max_steps", "limit_train_batches") and value == 0:
        expectation = "a number above 0"
    else:
        return
    raise UserError(
        f"trainer.{key}={value} is not valid; expected {expectation}.", code="invalid_value"
    )


def check_callback_options(
    trainer_config: Mapping[str, Any], has_callbacks: bool, has_early_stopping: bool
) -> None:
    """Raise `UserError` if an option of `trainer_config` needs callbacks that the run lacks, or disables one it has."""
    if "log_every_n_steps" in trainer_config and not has_callbacks:
        raise UserError(
            "trainer.log_every_n_steps applies only to the logs of callbacks. Remove it: curves are logged per epoch.",
            code="unsupported_setting",
        )
    skips_epochs = trainer_config.get("check_val_every_n_epoch", 1) != 1
    skips_validation = trainer_config.get("limit_val_batches") == 0
    if has_early_stopping and (skips_epochs or skips_validation):
        key = "check_val_every_n_epoch" if skips_epochs else "limit_val_batches"
        raise UserError(
            f"callbacks=early_stopping needs validation in every epoch. Remove trainer.{key}.",
            code="unsupported_setting",
        )


def check_jobs_per_device(trainer_config: Mapping[str, Any], launcher_target: str) -> None:
    """Raise `UserError` if `trainer.jobs_per_device` is invalid, or has no effect with the launcher's class."""
    job_count = trainer_config.get("jobs_per_device", "auto")
    if job_count == "auto":
        return
    if type(job_count) is not int or not 1 <= job_count <= MAX_JOBS_PER_DEVICE:
        raise UserError(
            f"trainer.jobs_per_device={job_count} is not valid; expected auto, or 1 to {MAX_JOBS_PER_DEVICE}.",
            code="invalid_value",
        )
    can_use_gpus = trainer_config.get("accelerator", "cpu") != "cpu"
    can_share_gpus = can_use_gpus and launcher_target.endswith(SINGLE_MACHINE_LAUNCHERS)
    if job_count > 1 and not can_share_gpus:
        raise UserError(
            f"trainer.jobs_per_device={job_count} needs a sweep on this machine's GPUs. "
            "Add -m trainer=gpu launcher=joblib, or remove the key.",
            code="unsupported_setting",
        )


def is_progress_enabled(trainer_config: Mapping[str, Any]) -> bool:
    """Return whether `trainer_config` leaves the progress display on."""
    return bool(trainer_config.get("enable_progress_bar", True))
