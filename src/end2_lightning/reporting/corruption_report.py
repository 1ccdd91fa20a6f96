"""The report of a saved model on a corruption benchmark such as CIFAR-10-C.

`results` has a row for each `corruption` and `severity`. The means cover the rows whose `in_mean` is 1.
"""

from collections.abc import Sequence
from functools import partial
from pathlib import Path

import pandas as pd
from matplotlib.figure import Figure

from end2_lightning.metrics.schema import MetricFormat
from end2_lightning.metrics.specs import METRIC_FORMATS
from end2_lightning.reporting.figures import COLORS, GRAY, Plot
from end2_lightning.reporting.html import write_page
from end2_lightning.reporting.table_format import ReportTable
from end2_lightning.utils import console
from end2_lightning.utils.diagnostics import Finding

COLUMN_FORMATS = {
    "error": METRIC_FORMATS["error"],
    "ece": METRIC_FORMATS["ece"],
    "nll": METRIC_FORMATS["nll"],
    "brier": METRIC_FORMATS["brier"],
    "knowledge_uncertainty": MetricFormat("Knowledge uncertainty"),
    "ood_caught": MetricFormat("Flagged as OOD %", factor=100, digits=1),
    "accepted_share": METRIC_FORMATS["accepted_share"],
}
#: The metrics that get a table by corruption.
TABULATED_COLUMNS = ("error", "ece", "nll")
PLOTTED_COLUMNS = ("error", "ece", "knowledge_uncertainty", "ood_caught")
PANEL_INCHES = 2.4


def write_corruption_report(
    output_directory: Path, source_name: str, results: pd.DataFrame, notices: Sequence[Finding]
) -> None:
    """Write the report of `results` on the benchmark `source_name`, with its `notices`, to `output_directory`."""
    tables = [build_severity_table(results)]
    for column in TABULATED_COLUMNS:
        tables.append(_build_corruption_table(results, column))
    caption = "Each gray line is one corruption, and the blue line is their mean."
    plot = Plot("corruptions", caption, partial(_draw_corruptions, results))
    title = f"Evaluation on {source_name}"
    write_page(
        output_directory, title, summarize_corruptions(results), tables, [plot], notices=notices
    )


def summarize_corruptions(results: pd.DataFrame) -> str:
    """Return one sentence with the mean error and the mean ECE of `results`."""
    averaged_rows = _select_averaged_rows(results)
    corruptions = console.format_count(averaged_rows["corruption"].nunique(), "corruption")
    return (
        f"Over {corruptions} at {results['severity'].nunique()} severities, the mean error is "
        f"{averaged_rows['error'].mean():.1%}, and the mean ECE {averaged_rows['ece'].mean():.1%}."
    )


def build_severity_table(results: pd.DataFrame) -> ReportTable:
    """Return the mean over the corruptions of each metric in `results`, for each severity and for all."""
    columns = _select_present_columns(results, list(COLUMN_FORMATS))
    means = _select_averaged_rows(results).groupby("severity")[columns].mean()
    means.loc["Mean"] = means.mean()
    rows = []
    for severity, values in means.iterrows():
        cells = [COLUMN_FORMATS[column].format_number(values[column]) for column in columns]
        rows.append([str(severity), *cells])

    note = f"Each corruption has {results['rows'].iloc[0]:,} images at each severity."
    excluded_names = results.loc[results["in_mean"] == 0, "corruption"].unique()
    if len(excluded_names):
        note += (
            f" As in published results, means and the figure exclude {', '.join(excluded_names)}."
        )
    header = ["Severity", *(COLUMN_FORMATS[column].label for column in columns)]
    return ReportTable("severities", "Mean over the corruptions", header, rows, note)


def _build_corruption_table(results: pd.DataFrame, column: str) -> ReportTable:
    """Return the metric `column` with a row for each corruption, and a column for each severity."""
    metric_format = COLUMN_FORMATS[column]
    values = results.pivot_table(column, "corruption", "severity", sort=False)
    header = ["Corruption", *(f"Severity {severity}" for severity in values.columns), "Mean"]
    values["mean"] = values.mean(axis=1)
    rows = []
    for corruption, row in values.iterrows():
        rows.append([str(corruption), *map(metric_format.format_number, row)])
    title = f"{metric_format.label}, by corruption"
    return ReportTable(f"{column}_by_corruption", title, header, rows)


def _draw_corruptions(results: pd.DataFrame) -> Figure:
    averaged_rows = _select_averaged_rows(results)
    columns = _select_present_columns(results, PLOTTED_COLUMNS)
    figure = Figure((PANEL_INCHES * len(columns), PANEL_INCHES))
    for axes, column in zip(figure.subplots(1, len(columns)), columns, strict=True):
        metric_format = COLUMN_FORMATS[column]
        values = metric_format.factor * averaged_rows.pivot_table(column, "severity", "corruption")
        axes.plot(values, color=GRAY, linewidth=0.7)
        axes.plot(values.mean(axis=1), "o-", color=COLORS[0], markersize=4, linewidth=2)
        axes.set(title=metric_format.label, xlabel="Severity", xticks=values.index, ylim=(0, None))
    return figure


def _select_averaged_rows(results: pd.DataFrame) -> pd.DataFrame:
    return results[results["in_mean"] == 1]


def _select_present_columns(results: pd.DataFrame, columns: Sequence[str]) -> list[str]:
    """Return those of `columns` that have a value. A single network has no knowledge uncertainty, for example."""
    return [column for column in columns if column in results and results[column].notna().any()]
