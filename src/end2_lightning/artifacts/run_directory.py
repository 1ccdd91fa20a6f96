"""The file names and the result tables of a run's output directory, from which alone its report is built."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from end2_lightning.artifacts.migrations.results import add_missing_columns, migrate_run_metadata
from end2_lightning.metrics.schema import MetricGroup
from end2_lightning.metrics.specs import get_result_columns
from end2_lightning.utils.file_io import (
    create_corrupt_run_error,
    open_atomically,
    read_json,
    write_atomically,
)

if TYPE_CHECKING:  # these import pydantic, which `end2 --help` does not need
    from end2_lightning.artifacts.run_config import RunConfig
    from end2_lightning.artifacts.run_record import RunRecord, StudentRecord

RUN_RECORD_FILE = "run.json"
REPORT_FILE = "report.html"
RESULTS_FILE = "results.csv"
FOLDS_FILE = "folds.csv"
CURVES_FILE = "curves.csv"
PREDICTIONS_FILE = "predictions.npz"
HELD_OUT_FILE = "held_out.safetensors"
MAPS_FILE = "maps.npz"
FIGURES_DIRECTORY = "figures"
MODEL_DIRECTORY = "model"
TABLES_DIRECTORY = "tables"
SHIFT_FILE = "shift.csv"
RETENTION_FILE = "retention.csv"
CONFIG_FILE = "config.yaml"
# The finished run's curves, while a later run in the same directory writes its own to curves.csv.
PREVIOUS_CURVES_FILE = ".earlier-curves.csv"
# The subdirectory for a run that may not replace the model in its output directory.
REJECTED_DIRECTORY = "rejected"

TEXT_COLUMNS = ("method", "variant", "data", "ood_set", "temperature_schedule", "corruption", "by")
INTEGER_COLUMNS = (
    "split",
    "member",
    "repeat",
    "diverged",
    "in_sample",
    "fold",
    "epoch",
    "ensemble_size",
    "members_used",
    "ensemble_seed",
    "auxiliary_size",
)
KEY_COLUMNS = (
    "method",
    "variant",
    "data",
    "ood_set",
    "split",
    "member",
    "repeat",
    "diverged",
    "in_sample",
    "ensemble_size",
    "members_used",
    "ensemble_seed",
    "auxiliary_size",
    "temperature_schedule",
    "temperature",
)
# The columns that identify a model in folds.csv and retention.csv.
MODEL_KEY_COLUMNS = ("method", "member", "repeat")
# The metric columns of the first release, which every results file has.
_REQUIRED_METRIC_COLUMNS = (
    "error",
    "nll",
    "brier",
    "ece",
    "ece_adaptive",
    "prr",
    "aurc",
    "rmse",
    "crps",
    "coverage_95",
    "ood_auroc_total",
    "ood_auroc_knowledge",
    "ood_aupr_total",
    "ood_aupr_knowledge",
    "ood_fpr95_total",
    "ood_fpr95_knowledge",
    "agreement",
    "mean_kl",
    "total_mae",
    "data_mae",
    "knowledge_mae",
    "total_spearman",
    "data_spearman",
    "knowledge_spearman",
    "agreement_in",
    "mean_kl_in",
    "total_mae_in",
    "data_mae_in",
    "knowledge_mae_in",
    "total_spearman_in",
    "data_spearman_in",
    "knowledge_spearman_in",
    "agreement_out",
    "mean_kl_out",
    "total_mae_out",
    "data_mae_out",
    "knowledge_mae_out",
    "total_spearman_out",
    "data_spearman_out",
    "knowledge_spearman_out",
)
# The released column order of results.csv. A new metric needs no entry here: its column follows these.
_RELEASED_COLUMN_ORDER = (
    *_REQUIRED_METRIC_COLUMNS,
    "roc_auc",
    "average_precision",
    "precision",
    "recall",
    "f1",
    "cost",
    "data_uncertainty",
    "knowledge_uncertainty",
    "entanglement",
    "scaled_rmse",
    "ood_auroc_novelty",
    "ood_caught",
    "false_alarms",
    "accepted_share",
    "accepted_error",
)


def _get_ordered_columns(*groups: MetricGroup) -> tuple[str, ...]:
    """Return the metric columns of `groups` in the order of results.csv."""
    columns = get_result_columns(*groups)
    released_columns = [name for name in _RELEASED_COLUMN_ORDER if name in columns]
    other_columns = [name for name in columns if name not in _RELEASED_COLUMN_ORDER]
    return (*released_columns, *other_columns)


METRIC_COLUMNS = _get_ordered_columns(
    MetricGroup.PREDICTIVE,
    MetricGroup.PER_CLASS,
    MetricGroup.OOD_DETECTION,
    MetricGroup.FIDELITY,
    MetricGroup.UNCERTAINTY,
)
DEPLOYMENT_COLUMNS = _get_ordered_columns(MetricGroup.DEPLOYMENT)
OOD_BASELINE_COLUMNS = _get_ordered_columns(MetricGroup.OOD_BASELINE)
_VALIDATION_COLUMNS = tuple(f"val_{name}" for name in METRIC_COLUMNS)
RESULT_COLUMNS = (
    *KEY_COLUMNS,
    "train_seconds",
    *METRIC_COLUMNS,
    *_VALIDATION_COLUMNS,
    *DEPLOYMENT_COLUMNS,
    *OOD_BASELINE_COLUMNS,
)

# To prevent CSV injection, a cell that a spreadsheet would evaluate is prefixed with an apostrophe, which `read_table`
# removes. Files of earlier releases have that prefix on every cell that starts like a formula.
_FORMULA_PREFIX = r"'*(?:[=+@\t\r]|-(?!\d+(?:\.\d+)?$))"
# In a formula, only an operator can follow a number. So "-5 to 0", "+3°C" and "++" are not formulas.
_SIGNED_NUMBER = r"[+-](?>(?:\d+(?:[.,]\d+)?|\.\d+)(?:[eE][+-]?\d+)?%?)"
_PLAIN_TEXT = rf"(?:[+-]+|{_SIGNED_NUMBER}(?: *[^-+*/^&%=<>:(),;!\s][^!=\t\r\n]*)?)\Z"
_NEEDS_APOSTROPHE = re.compile(rf"^(?={_FORMULA_PREFIX})(?!{_PLAIN_TEXT})")
_ADDED_APOSTROPHE = re.compile(rf"^'(?={_FORMULA_PREFIX})")


def escape_formulas(table: pd.DataFrame) -> pd.DataFrame:
    """Return `table` with an apostrophe before each formula-like cell, to prevent CSV injection."""
    return table.replace(_NEEDS_APOSTROPHE, "'", regex=True)


def write_table(path: Path, table: pd.DataFrame) -> None:
    """Write the result `table` to the CSV file `path`, with ten significant digits."""
    integer_columns = {
        name: table[name].astype("Int64") for name in INTEGER_COLUMNS if name in table
    }
    table = escape_formulas(table.assign(**integer_columns))
    content = table.to_csv(index=False, float_format="%.10g", lineterminator="\n")
    write_atomically(path, content.encode())


def write_table_chunks(path: Path, tables: Iterable[pd.DataFrame]) -> int:
    """Write the rows of all `tables` to the CSV file `path`, at full precision, and return their number."""
    row_count = 0
    with open_atomically(path) as file:
        for table in tables:
            needs_header = row_count == 0
            escaped_table = escape_formulas(table)
            escaped_table.to_csv(file, index=False, header=needs_header, lineterminator="\n")
            row_count += len(table)
    return row_count


def read_table(path: Path, required_columns: tuple[str, ...] = ("method",)) -> pd.DataFrame:
    """Read the result table in the CSV file `path`. All columns except `TEXT_COLUMNS` become floats.

    Raises:
        UserError: If the file is unreadable, or lacks one of `required_columns`.
    """
    try:
        table = pd.read_csv(path, dtype=object, keep_default_na=False, na_values=[""])
        # All cells go into one array, because pandas is slow on a hundred separate columns.
        table = pd.DataFrame(table.to_numpy(), table.index, table.columns, dtype=object)
        table = table.dropna(how="all")
        for name in required_columns:
            if name not in table:
                raise ValueError(f"it has no column {name}")
        text_columns = [name for name in table if name in TEXT_COLUMNS]
        numbers = table.drop(columns=text_columns)
        numbers = pd.DataFrame(numbers.to_numpy(float), numbers.index, numbers.columns)
    except (OSError, ValueError) as error:
        raise create_corrupt_run_error(path, error) from error
    texts = table[text_columns].replace(_ADDED_APOSTROPHE, "", regex=True)
    return pd.concat([texts, numbers], axis=1)[table.columns]


@dataclass(frozen=True)
class RunDirectory:
    """The finished run in the directory `path`. Each of its files is read when it is first needed."""

    path: Path

    @cached_property
    def record(self) -> RunRecord:
        """The content of run.json, in the current format."""
        from end2_lightning.artifacts.run_record import RunRecord

        path = self.path / RUN_RECORD_FILE
        stored_content = read_json(path)
        try:
            content = migrate_run_metadata(stored_content)
        except (AttributeError, KeyError, TypeError) as error:
            raise create_corrupt_run_error(
                path, ValueError("it has no valid findings or warnings")
            ) from error
        return RunRecord.from_file_content(content, path)

    @cached_property
    def config(self) -> RunConfig:
        """The config values in run.json that verdicts and reports read."""
        from end2_lightning.artifacts.run_config import RunConfig

        return RunConfig.from_file_content(self.record.settings, self.path / RUN_RECORD_FILE)

    @cached_property
    def results(self) -> pd.DataFrame:
        """The content of results.csv, with every current metric column."""
        table = read_table(self.path / RESULTS_FILE, (*KEY_COLUMNS, *_REQUIRED_METRIC_COLUMNS))
        return add_missing_columns(table, (*METRIC_COLUMNS, *OOD_BASELINE_COLUMNS))

    @cached_property
    def folds(self) -> pd.DataFrame:
        """The jackknife metrics in folds.csv, with every current metric column."""
        table = read_table(self.path / FOLDS_FILE)
        return add_missing_columns(table, (*METRIC_COLUMNS, *OOD_BASELINE_COLUMNS))

    @property
    def curves_path(self) -> Path:
        """The file with the curves of the finished run, even while a later run is overwriting curves.csv."""
        previous_path = self.path / PREVIOUS_CURVES_FILE
        if previous_path.exists():
            return previous_path
        return self.path / CURVES_FILE

    @cached_property
    def curves(self) -> pd.DataFrame:
        """The learning curves of the finished run."""
        return read_table(self.curves_path)


def find_run_directory(path: Path) -> RunDirectory | None:
    """Return the finished run at `path`, or the one whose `model/` subdirectory it is, or else None."""
    if (path / RUN_RECORD_FILE).is_file():
        return RunDirectory(path)
    resolved_path = path.resolve()
    if resolved_path.name == MODEL_DIRECTORY and (resolved_path.parent / RUN_RECORD_FILE).is_file():
        return RunDirectory(resolved_path.parent)
    return None


# The roles of the models in results.csv.
ENSEMBLE = "ensemble"
MEMBER = "member"
STUDENT = "student"
CONTROL = "control"
ROLES = (ENSEMBLE, MEMBER, STUDENT, CONTROL)


def get_model_roles(results: pd.DataFrame) -> pd.Series:
    """Return one of `ROLES` for each row of `results`.

    Only students and controls have a `repeat`, which distinguishes a student with `model=individual` from a member.
    """
    has_repeat = results["repeat"].notna()
    is_control = has_repeat & (results["method"] == CONTROL)
    is_ensemble = results["method"] == ENSEMBLE
    roles = np.select([is_control, has_repeat, is_ensemble], [CONTROL, STUDENT, ENSEMBLE], MEMBER)
    return pd.Series(roles, results.index, dtype=object)


def select_saved_model_rows(results: pd.DataFrame, student: StudentRecord | None) -> pd.DataFrame:
    """Return the saved model's rows of `results`, one for each split. Without a `student`, that is the ensemble."""
    roles = get_model_roles(results)
    if student is None:
        return results[roles == ENSEMBLE]
    is_saved_repeat = results["repeat"] == student.saved_repeat
    return results[is_saved_repeat & (roles == STUDENT)]
