"""The report of one or more runs with `data=language`, built from their result files."""

from collections.abc import Mapping
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from end2_lightning.artifacts import manifest, run_directory
from end2_lightning.artifacts.job_records import (
    SWEEP_FILE,
    JobRecord,
    SweepRecord,
    read_job_records,
)
from end2_lightning.artifacts.language_files import (
    LANGUAGE_RUN_FILE,
    TOKEN_SCORES_FILE,
    is_language_run,
)
from end2_lightning.artifacts.run_directory import REPORT_FILE, RESULTS_FILE
from end2_lightning.metrics.confidence_intervals import Estimate
from end2_lightning.metrics.schema import MetricFormat
from end2_lightning.reporting import figures
from end2_lightning.reporting.figures import Plot
from end2_lightning.reporting.html import write_page
from end2_lightning.reporting.table_format import ReportTable
from end2_lightning.utils import console
from end2_lightning.utils.errors import UserError
from end2_lightning.utils.file_io import create_corrupt_run_error, read_json

COLUMN_FORMATS = {
    "perplexity": MetricFormat("Perplexity", digits=2),
    "perplexity_ratio_in": MetricFormat("Over the ensemble's"),
    "knowledge_spearman_in": MetricFormat("Token knowledge ρ"),
    "sequence_knowledge_spearman_in": MetricFormat("Text knowledge ρ"),
    "knowledge_spearman_out": MetricFormat("Token knowledge ρ, OOD"),
    "ood_auroc_total": MetricFormat("AUROC, total"),
    "ood_auroc_knowledge": MetricFormat("AUROC, knowledge"),
}
TABLE_NOTE = (
    "On the test texts. ρ is the rank correlation with the ensemble's knowledge uncertainty. An AUROC separates the "
    "OOD texts from the test texts by their mean uncertainty per token. A row is the mean of its members or repeats, "
    "and ± is the mean of their 95% margins over the texts, which do not cover training seeds."
)
#: The figure shows smaller knowledge uncertainties at this value, in nats.
MIN_PLOTTED_KNOWLEDGE = 1e-4
MAX_PLOTTED_STUDENTS = 8


def find_language_runs(directory: Path) -> dict[Path, JobRecord]:
    """Return the record of each finished run with `data=language` in or below `directory`, by its directory.

    Raises:
        UserError: If there are also finished runs on other data, as no table can hold both.
    """
    sweep = SweepRecord.read(directory) if (directory / SWEEP_FILE).exists() else None
    finished_runs = {}
    for path, record in read_job_records(directory, sweep):
        if not record.failure:
            finished_runs[path] = record
    language_runs = {path: finished_runs[path] for path in finished_runs if is_language_run(path)}
    if language_runs and len(language_runs) < len(finished_runs):
        raise UserError(
            f"{directory} has runs with data=language and runs on other data. Report on each job with end2 report.",
            code="unsupported_setting",
        )
    return language_runs


def write_language_report(directory: Path, runs: Mapping[Path, JobRecord]) -> None:
    """Write and print the report on `runs`. Unless `directory` is itself a run, also merge their results.csv there."""
    run_names = _name_runs(runs)
    results = _merge_results(run_names)
    if not is_language_run(directory):
        manifest.check_sweep_directory(directory, [])
        manifest.add_to_manifest(directory, [RESULTS_FILE])
        run_directory.write_table(directory / RESULTS_FILE, results)

    plots = []
    for index, (path, name) in enumerate(list(run_names.items())[:MAX_PLOTTED_STUDENTS]):
        arrays = _read_token_scores(path)
        if "student/test/knowledge" in arrays:
            caption = f"The knowledge uncertainty of the saved student and of its ensemble. {name}"
            plots.append(Plot(f"knowledge_{index}", caption, partial(_draw_knowledge, arrays)))

    first_path = next(iter(runs))
    record = read_json(first_path / LANGUAGE_RUN_FILE)
    counts = ", ".join(f"{count:,} {name}" for name, count in record["text_counts"].items())
    table = _build_table(results)
    write_page(
        directory,
        title=f"LoRA ensemble of {record['base_model']}",
        introduction=f"Texts of the first run: {counts}.",
        tables=[table],
        plots=plots,
        for_print=True,
    )
    console.print_message(f"\n{table.to_text()}\n\nReport: {directory / REPORT_FILE}")


def _name_runs(runs: Mapping[Path, JobRecord]) -> dict[Path, str]:
    """Return the overrides that distinguish each of `runs`, except the choice of the method."""
    shared_overrides = set.intersection(*(set(record.overrides) for record in runs.values()))
    names = {}
    for path, record in runs.items():
        overrides = [override for override in record.overrides if override not in shared_overrides]
        names[path] = " ".join(
            override for override in overrides if not override.startswith(("variant=", "model="))
        )
    return names


def _merge_results(run_names: Mapping[Path, str]) -> pd.DataFrame:
    """Return one row for each distinct model. Its `variant` has the overrides that all of its runs share."""
    tables = []
    for path, name in run_names.items():
        table = run_directory.read_table(path / RESULTS_FILE)
        model_ids = read_json(path / LANGUAGE_RUN_FILE)["model_ids"]
        tables.append(table.assign(variant=name, model_id=model_ids))
    results = pd.concat(tables, ignore_index=True)
    variants = results.groupby("model_id")["variant"].transform(_intersect_overrides)
    results = results.assign(variant=variants).drop_duplicates("model_id")

    role_indices = run_directory.get_model_roles(results).map(run_directory.ROLES.index)
    other_columns = results.columns.drop(["method", "variant", "model_id"])
    row_order = role_indices.sort_values(kind="stable").index
    return results.loc[row_order, ["method", "variant", *other_columns]]


def _intersect_overrides(run_names: pd.Series) -> str:
    override_lists = [name.split(" ") for name in run_names]
    shared_overrides = set(override_lists[0]).intersection(*override_lists)
    return " ".join(override for override in override_lists[0] if override in shared_overrides)


def _build_table(results: pd.DataFrame) -> ReportTable:
    columns = [column for column in COLUMN_FORMATS if column in results]
    rows = []
    for (method, variant), group in results.groupby(["method", "variant"], sort=False):
        means = group.mean(numeric_only=True)
        method_name = "member" if method == "individual" else method
        row = [f"{method_name} {variant}".strip()]
        for column in columns:
            estimate = Estimate(means[column], means.get(f"{column}_margin", np.nan))
            row.append(COLUMN_FORMATS[column].format_estimate(estimate))
        rows.append(row)
    header = ["Model", *(COLUMN_FORMATS[column].label for column in columns)]
    return ReportTable("language", "Perplexity and uncertainty", header, rows, TABLE_NOTE)


def _read_token_scores(directory: Path) -> dict[str, np.ndarray]:
    path = directory / TOKEN_SCORES_FILE
    try:
        with np.load(path, allow_pickle=False) as arrays:
            return dict(arrays)
    except Exception as error:  # The errors of zipfile and NumPy have no common base class.
        raise create_corrupt_run_error(path, error) from error


def _draw_knowledge(arrays: Mapping[str, np.ndarray]) -> Figure:
    """Plot the student's knowledge uncertainty against the ensemble's, for tokens and for whole texts."""
    figure = Figure(figsize=(8, 3.8))
    token_axes, text_axes = figure.subplots(1, 2)
    for split_name, color in figures.SPLIT_COLORS.items():
        if f"student/{split_name}/knowledge" not in arrays:
            continue
        text_ids = arrays[f"student/{split_name}/sequence_ids"]
        token_values = []
        text_values = []
        for role in ("ensemble", "student"):
            knowledge = arrays[f"{role}/{split_name}/knowledge"].clip(min=MIN_PLOTTED_KNOWLEDGE)
            token_values.append(_subsample(knowledge))
            text_values.append(_subsample(np.bincount(text_ids, knowledge) / np.bincount(text_ids)))
        label = figures.SPLIT_LABELS[split_name]
        token_axes.scatter(*token_values, s=4, alpha=0.35, linewidths=0, color=color)
        text_axes.scatter(*text_values, s=10, alpha=0.7, linewidths=0, color=color, label=label)

    token_axes.set(title="Each token", xscale="log", yscale="log")
    for axis in (token_axes.xaxis, token_axes.yaxis):
        figures.set_plain_tick_labels(axis)
    text_axes.set(title="The mean of each text")
    text_axes.legend()
    for axes in (token_axes, text_axes):
        limits = (*axes.get_xlim(), *axes.get_ylim())
        diagonal = [min(limits), max(limits)]
        axes.plot(diagonal, diagonal, color=figures.GRAY, linewidth=0.8, zorder=0)
        axes.set(xlabel="Ensemble (nats)", ylabel="Student (nats)", xlim=diagonal, ylim=diagonal)
    return figure


def _subsample(values: np.ndarray) -> np.ndarray:
    step = 1 + len(values) // figures.MAX_SCATTER_POINTS
    return values[::step]
