"""Append to a run's curves.csv after each training epoch."""

import csv
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import pandas as pd

from end2_lightning.artifacts.manifest import add_to_manifest
from end2_lightning.artifacts.run_directory import (
    CONTROL,
    CURVES_FILE,
    MEMBER,
    PREVIOUS_CURVES_FILE,
    RUN_RECORD_FILE,
    STUDENT,
    RunDirectory,
    escape_formulas,
)
from end2_lightning.reporting.tracking import average_epoch_values, split_by_role
from end2_lightning.training.epoch_records import EpochRecord

CURVE_COLUMNS = (
    "epoch",
    "loss",
    "val_nll",
    "method",
    "repeat",
    "temperature",
    "val_knowledge",
    "val_error",
    "val_rmse",
    "learning_rate",
    "gradient_norm",
)


@dataclass(frozen=True)
class CSVCurveWriter:
    """Appends one row per epoch for each student, and one with the mean of each batch of members.

    All its state is in files, because under DDP another process calls `write`.

    Attributes:
        output_directory: The run's directory.
        started_models_path: A temporary file with a line `<role>,<index>` for each model whose epoch 0 was written.
        method_names: The value of the `method` column for each role.
    """

    output_directory: Path
    started_models_path: Path
    method_names: Mapping[str, str]

    def write(self, record: EpochRecord) -> None:
        """Append the epoch in `record` to curves.csv."""
        if not self.started_models_path.exists():
            self._create_files()
        if record.epoch == 0:
            with self.started_models_path.open("a", encoding="utf-8") as file:
                for model_index in record.model_indices:
                    file.write(f"{record.role},{model_index}\n")

        repeats: Sequence[int | None] = [None]
        if record.role != MEMBER:
            repeats = sorted(set(record.model_indices))
        curves_path = self.output_directory / CURVES_FILE
        with curves_path.open("a", encoding="utf-8", newline="") as file:
            writer = csv.DictWriter(file, CURVE_COLUMNS, extrasaction="ignore", lineterminator="\n")
            for repeat in repeats:
                key_columns = {
                    "epoch": record.epoch,
                    "method": self.method_names[record.role],
                    "repeat": repeat,
                }
                writer.writerow(average_epoch_values(record, repeat) | key_columns)

    def iterate_cached_records(self, run: RunDirectory) -> Iterator[EpochRecord]:
        """Yield the epochs of the finished `run`, for each role with a model that was cached or resumed."""
        started_models = self._read_started_models()
        for role, curves in split_by_role(run.curves).items():
            model_indices = run.results["member"] if role == MEMBER else curves["repeat"]
            models = {f"{role},{int(index)}" for index in model_indices.dropna()}
            if not models.issubset(started_models):
                yield from _iterate_epoch_records(role, curves)

    def _read_started_models(self) -> list[str]:
        if not self.started_models_path.exists():
            return []
        return self.started_models_path.read_text("utf-8").splitlines()

    def _create_files(self) -> None:
        """Start an empty curves.csv, after moving that of a finished run to a backup."""
        curves_path = self.output_directory / CURVES_FILE
        backup_path = self.output_directory / PREVIOUS_CURVES_FILE
        add_to_manifest(self.output_directory, [CURVES_FILE])
        has_finished_run = (self.output_directory / RUN_RECORD_FILE).exists()
        # If a backup exists already, curves.csv belongs to a run that was killed.
        if has_finished_run and curves_path.exists() and not backup_path.exists():
            curves_path.rename(backup_path)
        curves_path.write_text(",".join(CURVE_COLUMNS) + "\n")
        self.started_models_path.touch()


@contextmanager
def open_curve_writer(
    output_directory: Path, method_name: str, temporary_directory: Path
) -> Iterator[CSVCurveWriter]:
    """Yield the writer of curves.csv. On exit, restore the curves of a previous run that was not replaced.

    Args:
        output_directory: The run's directory.
        method_name: The student's method.
        temporary_directory: Holds the writer's state.
    """
    escaped_name = escape_formulas(pd.DataFrame([[method_name]])).iloc[0, 0]
    method_names = {MEMBER: "individual", STUDENT: escaped_name, CONTROL: "control"}
    try:
        yield CSVCurveWriter(output_directory, temporary_directory / "started", method_names)
    finally:
        backup_path = output_directory / PREVIOUS_CURVES_FILE
        if backup_path.exists():
            backup_path.replace(output_directory / CURVES_FILE)


def _iterate_epoch_records(role: str, curves: pd.DataFrame) -> Iterator[EpochRecord]:
    for epoch, epoch_curves in curves.groupby("epoch"):
        model_indices = epoch_curves["repeat"].fillna(0).astype(int)
        values = epoch_curves.drop(columns=["epoch", "method", "repeat"])
        yield EpochRecord(role, model_indices.tolist(), int(epoch), values.to_dict("list"))
