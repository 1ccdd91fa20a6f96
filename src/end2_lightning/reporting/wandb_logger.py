"""Log to Weights & Biases: one W&B run for each job, and one that summarizes a sweep."""

import os
import subprocess
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from typing import Any

import pandas as pd
import wandb

from end2_lightning.artifacts.job_records import SweepRecord
from end2_lightning.artifacts.manifest import BUNDLE_FILES, BUNDLE_METADATA_FILE, list_report_files
from end2_lightning.artifacts.run_directory import (
    ENSEMBLE,
    METRIC_COLUMNS,
    MODEL_DIRECTORY,
    REPORT_FILE,
    STUDENT,
    RunDirectory,
    get_model_roles,
)
from end2_lightning.cache.keys import compute_digest
from end2_lightning.config import MAX_TAG_LENGTH, ExperimentConfig, LoggerConfig
from end2_lightning.reporting.ablation_charts import (
    SWEEP_PREFIX,
    AblationChart,
    iterate_chart_steps,
)
from end2_lightning.reporting.tracking import compute_curve_scalars, compute_final_metrics
from end2_lightning.training.epoch_records import EpochRecord
from end2_lightning.utils import console
from end2_lightning.utils.errors import UserError

#: The figures that show only aggregate metrics. The others show individual rows, so they require `logger.log_model`.
AGGREGATE_FIGURE_PREFIXES = (
    "curves",
    "reliability_and_rejection",
    "histograms",
    "shift",
    "automation",
    "roc_and_precision",
    "methods",
    "retention",
    "against_",
    "entropy_and_",
)
RESULTS_KEY = "results"
INIT_TIMEOUT_SECONDS = 15
#: By default, W&B records the hostname, paths, the command line and the console output.
PRIVACY_SETTINGS: dict[str, Any] = {
    "console": "off",
    "host": "",
    "save_code": False,
    "disable_git": True,
    "x_disable_meta": True,
    "x_disable_stats": True,
    "x_save_requirements": False,
}


@dataclass(frozen=True)
class WandbTracker:
    """A tracker that logs to one W&B run.

    Attributes:
        wandb_run: The open run. When it is pickled for a spawned process, it attaches to the same run there.
        log_model: Whether to upload the model, and the figures that show individual rows.
    """

    wandb_run: wandb.Run
    log_model: bool

    def write(self, record: EpochRecord) -> None:
        """Log the mean curve values of the epoch in `record`."""
        self.wandb_run.log({"epoch": record.epoch, **compute_curve_scalars(record)})

    def write_cached(self, record: EpochRecord) -> None:
        """Log the `record` of a cached epoch like any other."""
        self.write(record)

    def finish(self, run: RunDirectory) -> None:
        """Log the config, the metrics, the figures and optionally the model of `run`."""
        # W&B interprets a dot as nesting, so these axes of custom panels have names without one.
        axis_values = {
            "ensemble_size": run.config.ensemble.size,
            "initial_temperature": run.config.temperature.initial,
            "auxiliary_size": run.record.row_counts.auxiliary,
            "train_size": run.record.row_counts.train,
            "label_noise": run.config.data.label_noise,
        }
        wandb_config = _flatten_config(run.record.settings) | axis_values
        self.wandb_run.config.update(wandb_config, allow_val_change=True)

        roles = get_model_roles(run.results)
        self._log_models(run.results[roles == STUDENT], "repeat", axis_values)
        self._log_models(run.results[roles == ENSEMBLE], "teacher", axis_values)
        self.wandb_run.summary.update(compute_final_metrics(run))
        self.log_report(run.path, run.results)

        model_directory = run.path / MODEL_DIRECTORY
        if self.log_model and (model_directory / BUNDLE_METADATA_FILE).exists():
            self._log_bundle(model_directory)

    def log_report(self, directory: Path, results: pd.DataFrame, prefix: str = "") -> None:
        """Log the results as a table, and the figures that `log_model` permits.

        Args:
            directory: The directory of a run or a sweep, with its report.
            results: The rows of results.csv.
            prefix: The prefix of every logged key.
        """
        images = {}
        for key, path in list_logged_figures(directory, self.log_model).items():
            images[prefix + key] = wandb.Image(os.fspath(path))

        cells = results.astype(object).where(results.notna(), None)
        rows = _strip_directories(cells.to_numpy().tolist())
        table = wandb.Table(list(cells.columns), rows)
        table_key = prefix + RESULTS_KEY
        # An unbound table also becomes an artifact, which is staged in the user's home and records that path.
        table.bind_to_run(self.wandb_run, table_key, self.wandb_run.step)
        self.wandb_run.log({table_key: table, **images})

    def _log_models(
        self, results: pd.DataFrame, prefix: str, axis_values: Mapping[str, object]
    ) -> None:
        """Log each row of `results` as a separate step, because W&B computes a line's error band over steps."""
        for _, row in results.iterrows():
            metrics = row.reindex(["repeat", *METRIC_COLUMNS]).dropna()
            scalars = dict(axis_values)
            for name, value in metrics.items():
                scalars[f"{prefix}/{name}"] = value
            self.wandb_run.log(scalars)

    def _log_bundle(self, model_directory: Path) -> None:
        artifact = wandb.Artifact(f"model-{self.wandb_run.id}", type="model")
        for name in BUNDLE_FILES:
            # These options keep W&B from copying the file out of the run's directory.
            artifact.add_file(
                os.fspath(model_directory / name), skip_cache=True, policy="immutable"
            )
        self.wandb_run.log_artifact(artifact)


def list_logged_figures(directory: Path, log_model: bool) -> dict[str, Path]:
    """Return the figures of the report in `directory` that `log_model` permits, by their W&B key."""
    paths = {}
    for name in sorted(list_report_files(directory)):
        path = directory / name
        is_permitted = log_model or path.stem.startswith(AGGREGATE_FIGURE_PREFIXES)
        if path.suffix == ".png" and is_permitted:
            paths[f"figures/{path.stem}"] = path
    return paths


@contextmanager
def open_wandb_tracker(
    output_directory: Path,
    config: ExperimentConfig,
    sweep: SweepRecord | None,
    swept_overrides: list[str],
) -> Iterator[WandbTracker]:
    """Open the W&B run of one job, and finish it on exit.

    Args:
        output_directory: The job's directory.
        config: The job's config.
        sweep: The job's sweep, or None for a single run.
        swept_overrides: The job's overrides that vary over the sweep. They become part of its name and its tags.
    """
    sections = asdict(config)
    del sections["paths"]
    del sections["logger"]
    method_name = config.variant if config.variant else config.model.name
    wandb_config = _flatten_config(sections)
    wandb_config["method"] = config.model.name
    wandb_config["line"] = method_name
    wandb_config.update(_read_git_state())

    override_labels = _format_override_labels(swept_overrides)
    labels = [config.study, config.data.name, method_name, *override_labels]
    if config.debug is not None:
        labels.append("debug")
    tags = [label[:MAX_TAG_LENGTH] for label in labels if label]
    name = f"{method_name} on {config.data.name}"
    if sweep is not None:
        name = " ".join([method_name, *override_labels])

    with _open_run(
        output_directory, config.logger, sweep, name, "job", wandb_config, tags
    ) as wandb_run:
        wandb_run.define_metric("curve/*", step_metric="epoch")
        is_offline = wandb_run.offline
        yield WandbTracker(wandb_run, config.logger.log_model)
    if is_offline and sweep is None:
        _print_sync_command([str(output_directory)])


@dataclass(frozen=True)
class SweepSummary:
    """The content of the W&B run that summarizes a sweep.

    Attributes:
        directory: The sweep's output directory, which holds its report.
        record: The content of sweep.json, or None for a directory of separate runs.
        results: The rows of the sweep's results.csv.
        charts: The metrics against each numeric swept key.
        swept_keys: The override keys in which the jobs differ.
        finished_job_count: The number of jobs that finished.
        failed_job_count: The number of jobs that failed.
    """

    directory: Path
    record: SweepRecord | None
    results: pd.DataFrame
    charts: list[AblationChart]
    swept_keys: list[str]
    finished_job_count: int
    failed_job_count: int


def log_sweep(summary: SweepSummary, logger: LoggerConfig) -> None:
    """Log `summary` as a separate W&B run. The page embeds every figure, so it requires `logger.log_model`."""
    directory = summary.directory
    wandb_config = {
        "swept": summary.swept_keys,
        "jobs": summary.finished_job_count,
        "failed_jobs": summary.failed_job_count,
    }
    with _open_run(
        directory, logger, summary.record, "summary", "summary", wandb_config, ["summary"]
    ) as wandb_run:
        for step in iterate_chart_steps(summary.charts):
            wandb_run.log(step)
        tracker = WandbTracker(wandb_run, logger.log_model)
        tracker.log_report(directory, summary.results, SWEEP_PREFIX)
        if logger.log_model:
            page = (directory / REPORT_FILE).read_text("utf-8")
            wandb_run.log({f"{SWEEP_PREFIX}report": wandb.Html(page, inject=False)})
    if wandb_run.offline:
        _print_sync_command([str(directory), f"{directory}/*"])


def is_logged_in() -> bool:
    """Return whether W&B has an API key, without prompting for one."""
    try:
        return bool(wandb.login(prompt=False, verify=False))
    except wandb.errors.Error:
        return False


@contextmanager
def _open_run(
    directory: Path,
    logger: LoggerConfig,
    sweep: SweepRecord | None,
    name: str,
    job_type: str,
    wandb_config: dict[str, Any],
    tags: list[str],
) -> Iterator[wandb.Run]:
    """Open a W&B run and always finish it. Otherwise the next job in this process would be merged into it."""
    os.environ.setdefault("WANDB_SILENT", "true")
    default_group = None
    run_id = None
    if sweep is not None:
        default_group = sweep.name
        # The ID is deterministic, so that a requeued job resumes its run.
        directory_digest = compute_digest(str(directory))
        run_id = f"{sweep.id}-{directory_digest[:8]}"

    initialize_run = partial(
        wandb.init,
        entity=logger.entity,
        project=logger.project,
        group=logger.group if logger.group else default_group,
        id=run_id,
        name=name,
        job_type=job_type,
        tags=list(dict.fromkeys([*tags, *logger.tags])),
        config=wandb_config,
        dir=directory,
        settings=PRIVACY_SETTINGS | {"init_timeout": INIT_TIMEOUT_SECONDS},
    )
    try:
        wandb_run = _start_run(initialize_run, logger.offline)
        exit_code = 1
        try:  # the context manager of `wandb.Run` would print a traceback for a UserError
            yield wandb_run
            exit_code = 0
        finally:
            wandb_run.finish(exit_code)
    except wandb.errors.Error as error:
        raise UserError(
            f"W&B failed ({error}). Try logger.offline=true; the trained models are cached.",
            code="wandb_error",
        ) from error


def _start_run(initialize_run: Callable[..., wandb.Run], is_offline: bool) -> wandb.Run:
    """Call `initialize_run`, in offline mode if `is_offline` or if W&B has no key or no connection."""
    if os.environ.get("WANDB_MODE") in ("offline", "disabled"):
        return initialize_run()
    if is_offline or not is_logged_in():
        return initialize_run(mode="offline")
    try:
        return initialize_run(resume="allow")
    except wandb.errors.CommError as error:
        reason = " ".join(str(error).split())
        console.print_message(
            f"W&B could not start the run online ({reason:.200}), so it is logged offline."
        )
        return initialize_run(mode="offline")


def _format_override_labels(overrides: list[str]) -> list[str]:
    """Return `overrides` without directories, omitting those that only select the method."""
    labels = []
    for override in overrides:
        key, _, value = override.lstrip("+").partition("=")
        if key not in ("model", "variant"):
            labels.append(f"{key}={_strip_directories(value)}")
    return labels


def _read_git_state() -> dict[str, str | bool]:
    """Return the working directory's commit and dirty flag. W&B's built-in Git record would include paths."""
    try:
        commit = _run_git("rev-parse", "HEAD")
        status = _run_git("status", "--porcelain", "--untracked-files=no")
    except (OSError, subprocess.CalledProcessError):
        return {}
    return {"git_commit": commit, "git_dirty": bool(status)}


def _run_git(*arguments: str) -> str:
    process = subprocess.run(["git", *arguments], capture_output=True, text=True, check=True)
    return process.stdout.strip()


def _flatten_config(sections: dict[str, Any]) -> dict[str, Any]:
    """Return the values of the nested `sections` by dotted key, without directories."""
    values = pd.json_normalize(sections).to_dict("records")[0]
    return {key: _strip_directories(value) for key, value in values.items()}


def _strip_directories(value: Any) -> Any:
    """Replace each absolute path in `value`, which may be a nested list, with its last component.

    >>> _strip_directories([3, "/home/ada/pay.csv", "intfloat/e5-small-v2"])
    [3, 'pay.csv', 'intfloat/e5-small-v2']
    """
    if isinstance(value, list | tuple):
        return [_strip_directories(item) for item in value]
    if not isinstance(value, str):
        return value
    if value.startswith("~") or Path(value).is_absolute():
        return Path(value).name
    return value


def _print_sync_command(directory_patterns: list[str]) -> None:
    run_patterns = " ".join(f"{pattern}/wandb/offline-run-*" for pattern in directory_patterns)
    console.print_message(f"W&B ran offline. To upload: wandb login && wandb sync {run_patterns}")
