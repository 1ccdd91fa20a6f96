"""Load the jobs of a sweep, merge their results into one table, and group its rows into arms."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import pandas as pd

from end2_lightning.artifacts.job_records import (
    SWEEP_FILE,
    JobRecord,
    SweepRecord,
    read_job_records,
)
from end2_lightning.artifacts.run_directory import (
    CONTROL,
    REJECTED_DIRECTORY,
    ROLES,
    STUDENT,
    RunDirectory,
    get_model_roles,
    read_table,
)
from end2_lightning.config import ReportConfig
from end2_lightning.hydra_app.overrides import STUDENT_GROUPS
from end2_lightning.reporting.arms import Arm

#: The config keys that have a column in a job's results.csv. Any other swept key gets a column of the same name.
COLUMNS_BY_KEY = {
    "model": "method",
    "data.name": "data",
    "ensemble.size": "ensemble_size",
    "ensemble.seed": "ensemble_seed",
    "auxiliary.size": "auxiliary_size",
    "temperature": "temperature_schedule",
    "temperature.schedule": "temperature_schedule",
    "temperature.initial": "temperature",
}
#: Like `STUDENT_GROUPS`, these keys do not affect the teacher.
STUDENT_KEYS = ("augmentation.views", "augmentation.targets")
#: Rows that differ only in these columns are replicates of one arm.
REPLICATE_COLUMNS = ("ensemble_seed", "seed", "repeats")
TASKS_BY_GENERALITY = ("classification", "multilabel", "regression", "multi_regression")

# The internal columns of `Sweep.annotated_results`.
#: The index of the row's job in `Sweep.jobs`.
JOB_INDEX = "_job_index"
TEACHER_ID = "_teacher_id"
#: The ID of a student or a control.
MODEL_ID = "_model_id"
#: For a control that would otherwise be ambiguous, its student's method. It is empty for other rows.
STUDENT_METHOD = "_student_method"


@dataclass(frozen=True)
class Job:
    """One job of a sweep.

    Attributes:
        run: The job's output directory.
        record: The content of its job.json.
    """

    run: RunDirectory
    record: JobRecord

    @cached_property
    def override_values(self) -> dict[str, str]:
        """The values of the job's overrides, by key."""
        values = {}
        for override in self.record.overrides:
            key, _, value = override.partition("=")
            values[key.lstrip("+~")] = value
        return values

    @cached_property
    def folds_by_role(self) -> dict[str, pd.DataFrame]:
        """The rows of folds.csv for each role."""
        roles = get_model_roles(self.run.folds)
        return {role: self.run.folds[roles == role] for role in ROLES}

    @property
    def directory_name(self) -> str:
        """The name of the job's directory, such as `3`, or `3/rejected` if the run failed a gate."""
        path = self.run.path
        if path.name == REJECTED_DIRECTORY:
            return f"{path.parent.name}/{REJECTED_DIRECTORY}"
        return path.name

    def get_value(self, key: str) -> str:
        """Return the override of `key`, or else its value in the run's config. A config group is `default`."""
        if key in self.override_values:
            return self.override_values[key]
        value: object = self.run.record.settings
        for name in key.split("."):
            if not isinstance(value, dict):
                return "default"
            value = value.get(name, {})
        return "default" if isinstance(value, dict) else str(value)

    def get_model_id(self, role: str) -> str | None:
        """Return the ID of the job's model with `role`, which is student or control, or None if it has none."""
        model = self.run.record.control if role == CONTROL else self.run.record.student
        return None if model is None else model.id

    def format_name(self, keys: list[str]) -> str:
        """Return the job's directory name, followed by its overrides of `keys`."""
        values = self.override_values
        overrides = [f"{key}={values[key]}" for key in keys if key in values]
        if not overrides:
            return self.directory_name
        return f"{self.directory_name} ({' '.join(overrides)})"


@dataclass(frozen=True)
class Sweep:
    """The jobs in one directory.

    Attributes:
        directory: The sweep's output directory.
        record: The content of sweep.json, or None for a directory of separate runs.
        jobs: The jobs that finished.
        failed_jobs: The jobs that failed or were interrupted.
        report_overrides: Values that replace those in the jobs' `report` config.
        ignored_keys: Override keys that do not count as swept, because their values follow from other keys.
    """

    directory: Path
    record: SweepRecord | None
    jobs: list[Job]
    failed_jobs: list[Job]
    report_overrides: Mapping[str, Any] = field(default_factory=dict)
    ignored_keys: frozenset[str] = frozenset()

    @cached_property
    def report_config(self) -> ReportConfig:
        values = {**self.jobs[0].record.report, **self.report_overrides}
        return ReportConfig(**values)

    @property
    def study(self) -> str | None:
        """The name of the sweep's `+experiment`, if any."""
        return None if self.record is None else self.record.study

    @cached_property
    def task_name(self) -> str:
        """The jobs' task or, if their tasks differ, the most general of them."""
        task_names = {job.run.config.data.task for job in self.jobs}
        return max(task_names, key=TASKS_BY_GENERALITY.index)

    @cached_property
    def swept_keys(self) -> list[str]:
        """The override keys in which the jobs differ, except `paths.*`."""
        jobs = self.jobs + self.failed_jobs
        keys: list[str] = []
        for job in jobs:
            keys.extend(job.override_values)

        swept_keys = []
        for key in dict.fromkeys(keys):
            values = {job.override_values.get(key) for job in jobs}
            is_ignored = key.startswith("paths.") or key in self.ignored_keys
            if len(values) > 1 and not is_ignored:
                swept_keys.append(key)
        return swept_keys

    @cached_property
    def axes(self) -> list[str]:
        """The result columns that distinguish the arms of one method."""
        columns = [COLUMNS_BY_KEY.get(key, key) for key in self.swept_keys]
        excluded_columns = ("method", *REPLICATE_COLUMNS)
        return [column for column in dict.fromkeys(columns) if column not in excluded_columns]

    @cached_property
    def unstarted_job_indices(self) -> list[int]:
        """The jobs without a record. A search has none, because it may end before its last trial."""
        if self.record is None or self.record.objective:
            return []
        started_indices = {job.record.job_index for job in self.jobs + self.failed_jobs}
        return [index for index in range(self.record.job_count) if index not in started_indices]

    @cached_property
    def annotated_results(self) -> pd.DataFrame:
        """One row for each distinct model, with a column for each swept key, and the internal columns."""
        job_results = [job.run.results for job in self.jobs]
        results = pd.concat(job_results, keys=range(len(self.jobs)), names=[JOB_INDEX])
        results = results.reset_index(JOB_INDEX).reset_index(drop=True)
        roles = get_model_roles(results)

        swept_columns = self._build_swept_columns(results, roles)
        id_columns = self._build_id_columns(results, roles)
        results = pd.concat([results, pd.DataFrame(swept_columns | id_columns)], axis=1)
        results = self._deduplicate_controls(results, is_control=roles == CONTROL)
        model_columns = [TEACHER_ID, MODEL_ID, "method", "split", "member", "repeat", *self.axes]
        results = results.drop_duplicates(model_columns)
        return self._label_ambiguous_teachers(results)

    @property
    def results(self) -> pd.DataFrame:
        """The content of the sweep's results.csv: `annotated_results` without the internal columns."""
        columns = [column for column in self.annotated_results if not column.startswith("_")]
        return self.annotated_results[columns]

    @cached_property
    def arms(self) -> list[Arm]:
        """The arms of the ensembles, the members, the students and the controls, each in the order of the jobs."""
        results = self.annotated_results
        role_indices = get_model_roles(results).map(ROLES.index)
        groups = results.groupby(
            [role_indices, "method", STUDENT_METHOD, *self.axes], dropna=False, sort=False
        )
        arms = []
        for group_key, arm_results in groups:
            role_index, method, student_method, *values = group_key
            role = ROLES[role_index]
            arms.append(self._build_arm(arm_results, role, method, student_method, values))
        arms.sort(key=lambda arm: (ROLES.index(arm.role), arm.results.index[0]))
        return arms

    @property
    def student_arms(self) -> list[Arm]:
        return [arm for arm in self.arms if arm.is_student]

    def describe_failures(self) -> list[str]:
        """Return one message for each distinct failure, with the names of its jobs unless it is that of every job."""
        job_names_by_message: dict[str, list[str]] = {}
        for job in self.failed_jobs:
            job_name = job.format_name(self.swept_keys)
            job_names_by_message.setdefault(str(job.record.failure), []).append(job_name)
        if self.unstarted_job_indices:
            job_names = [str(index) for index in self.unstarted_job_indices]
            job_names_by_message["It has not started. Run the command again."] = job_names

        if not self.jobs and len(job_names_by_message) == 1:
            return list(job_names_by_message)
        return [
            f"Job {', '.join(names)}: {message}" for message, names in job_names_by_message.items()
        ]

    def find_teacher_arm(self, arm: Arm, method: str = "ensemble") -> Arm:
        """Return the arm of the ensemble of `arm` or, if `method` is `individual`, that of its members."""
        candidates = []
        for other in self.arms:
            has_common_teacher = not arm.teacher_ids.isdisjoint(other.teacher_ids)
            if other.method == method and not other.is_student and has_common_teacher:
                candidates.append(other)
        for candidate in candidates:
            if candidate.axis_values.items() <= arm.axis_values.items():
                return candidate
        return candidates[0]

    def find_control_arm(self, arm: Arm) -> Arm | None:
        """Return the arm of the controls that the jobs of `arm` trained, or None."""
        control_ids = {job.get_model_id(CONTROL) for job in self._get_jobs(arm.results)}
        for other in self.arms:
            if other.role == CONTROL and not control_ids.isdisjoint(other.results[MODEL_ID]):
                return other
        return None

    def read_arm_table(self, arm: Arm, file_name: str) -> pd.DataFrame:
        """Return the rows for the models of `arm` in the table `file_name` of those of its jobs that have one."""
        tables = []
        for job in self._get_jobs(arm.results):
            path = job.run.path / file_name
            if path.exists():
                table = read_table(path)
                tables.append(table[get_model_roles(table) == arm.role])
        if not tables:
            return pd.DataFrame()
        return pd.concat(tables)

    def get_run(self, arm: Arm) -> RunDirectory:
        """Return the run of the first job of `arm`."""
        job_index = arm.get_first_value(JOB_INDEX)
        return self.jobs[job_index].run

    def _get_jobs(self, results: pd.DataFrame) -> list[Job]:
        return [self.jobs[job_index] for job_index in results[JOB_INDEX].unique()]

    def _build_swept_columns(self, results: pd.DataFrame, roles: pd.Series) -> dict[str, pd.Series]:
        """Return a column for each swept key that `results` lacks. A student's key is NaN in a teacher's rows."""
        is_student_or_control = roles.isin([STUDENT, CONTROL])
        columns = {}
        for key in self.swept_keys:
            if COLUMNS_BY_KEY.get(key, key) in results:
                continue
            job_values = _parse_numbers([job.get_value(key) for job in self.jobs])
            column = _broadcast_job_values(results, job_values).infer_objects()
            group = key.partition(".")[0]
            if key in STUDENT_KEYS or group in STUDENT_GROUPS:
                column = column.where(is_student_or_control)
            columns[key] = column
        return columns

    def _build_id_columns(self, results: pd.DataFrame, roles: pd.Series) -> dict[str, pd.Series]:
        teacher_ids = [job.run.record.teacher.id for job in self.jobs]
        student_ids = [job.get_model_id(STUDENT) for job in self.jobs]
        control_ids = [job.get_model_id(CONTROL) for job in self.jobs]
        student_methods = [job.run.config.model.name for job in self.jobs]

        model_ids = _broadcast_job_values(results, student_ids).where(roles == STUDENT)
        model_ids = model_ids.mask(roles == CONTROL, _broadcast_job_values(results, control_ids))
        return {
            TEACHER_ID: _broadcast_job_values(results, teacher_ids),
            MODEL_ID: model_ids,
            STUDENT_METHOD: _broadcast_job_values(results, student_methods),
        }

    def _deduplicate_controls(self, results: pd.DataFrame, is_control: pd.Series) -> pd.DataFrame:
        """Keep each control once. An axis on which its jobs differ does not affect it, and becomes NaN."""
        for axis in self.axes:
            value_counts = results[is_control].groupby(MODEL_ID)[axis].transform("nunique")
            is_irrelevant = (value_counts > 1).reindex(results.index, fill_value=False)
            results[axis] = results[axis].mask(is_irrelevant)
        is_duplicate = results.duplicated([MODEL_ID, "method", "split", "repeat"])
        results = results[~(is_control & is_duplicate)]

        # Controls with equal axis values but different budgets are distinguished by their students' methods.
        controls = results[is_control[results.index]]
        key_columns = ("split", "repeat", *REPLICATE_COLUMNS, *self.axes)
        present_columns = [column for column in key_columns if column in controls]
        is_ambiguous = controls.duplicated(present_columns, keep=False)
        is_ambiguous = is_ambiguous.reindex(results.index, fill_value=False)
        student_methods = results[STUDENT_METHOD].where(is_ambiguous, "")
        return results.assign(**{STUDENT_METHOD: student_methods})

    def _label_ambiguous_teachers(self, results: pd.DataFrame) -> pd.DataFrame:
        """Fill in the `variant` of ensembles, and of their members, that differ in no other column."""
        ensembles = results[results["method"] == "ensemble"]
        is_ambiguous = ensembles.duplicated(["ensemble_seed", "split", *self.axes], keep=False)
        ambiguous_ids = ensembles[TEACHER_ID][is_ambiguous]
        needs_variant = results[TEACHER_ID].isin(ambiguous_ids) & results["repeat"].isna()
        job_variants = [job.run.config.variant for job in self.jobs]
        row_variants = _broadcast_job_values(results, job_variants)
        variants = results["variant"].mask(needs_variant, row_variants)
        return results.assign(variant=variants)

    def _build_arm(
        self,
        results: pd.DataFrame,
        role: str,
        method: str,
        student_method: str,
        values: Sequence[object],
    ) -> Arm:
        """Return the arm of `results`. `values` has one value for each of `axes`, or NaN where it does not apply."""
        axis_values = {}
        for axis, value in zip(self.axes, values, strict=True):
            if pd.notna(value):
                axis_values[axis] = value

        jobs = self._get_jobs(results)
        student = jobs[0].run.record.student
        family = None
        if role == STUDENT and student is not None:
            family = student.family
        display_names = self.report_config.names
        return Arm(
            method=method,
            axis_values=axis_values,
            results=results,
            folds=pd.concat(job.folds_by_role[role] for job in jobs),
            family=family,
            teacher_ids=frozenset(results[TEACHER_ID]),
            student_method=student_method,
            display_names=display_names if display_names else {},
        )


def load_sweep(directory: Path) -> Sweep:
    """Read the records of the jobs in `directory`, which holds a sweep or separate runs."""
    sweep_record = None
    if (directory / SWEEP_FILE).exists():
        sweep_record = SweepRecord.read(directory)

    finished_jobs = []
    failed_jobs = []
    for job_directory, job_record in read_job_records(directory, sweep_record):
        job = Job(RunDirectory(job_directory), job_record)
        if job_record.failure:
            failed_jobs.append(job)
        else:
            finished_jobs.append(job)
    return Sweep(directory, sweep_record, finished_jobs, failed_jobs)


def have_equal_settings(first: Arm, second: Arm, ignored_key: str) -> bool:
    """Return whether `first` and `second` agree on every axis that both have, except `ignored_key`."""
    for axis, value in first.axis_values.items():
        if axis != ignored_key and second.axis_values.get(axis, value) != value:
            return False
    return True


def describe_best_trial(sweep: Sweep) -> str:
    """Return a sentence that names the best job of `sweep`, or an empty string if it is not a search."""
    if sweep.record is None or not sweep.record.objective:
        return ""
    objective_name = sweep.record.objective
    trials = []
    for job in sweep.jobs:
        if job.record.objective is not None:
            trials.append((job.record.objective, job))
    if not trials:
        return f"No trial is best: each diverged or has no {objective_name}."

    select_best = max if sweep.record.maximizes else min
    best_value, best_job = select_best(trials, key=lambda trial: trial[0])
    job_name = best_job.format_name(sweep.swept_keys)
    return f"The best trial is job {job_name}, with {objective_name} {best_value:.4g}."


def _broadcast_job_values(results: pd.DataFrame, job_values: Sequence[object]) -> pd.Series:
    """Return, for each row of `results`, the element of `job_values` that belongs to its job."""
    return results[JOB_INDEX].map(pd.Series(job_values, dtype=object))


def _parse_numbers(texts: list[str]) -> list[float] | list[str]:
    """Return `texts` as floats if all of them are numbers, and else unchanged."""
    try:
        return [float(text) for text in texts]
    except ValueError:
        return texts
