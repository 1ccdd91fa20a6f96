"""Checks of new rows that need no labels: input drift, and changes in the acceptance rate and the OOD rate."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from end2_lightning.artifacts.bundle import BundleMetadata
from end2_lightning.artifacts.drift_reference import DriftReference
from end2_lightning.artifacts.evaluation_record import DriftRecord
from end2_lightning.deployment.drift import detect_drift
from end2_lightning.deployment.evaluation_result import ReferenceMetrics
from end2_lightning.deployment.task_outputs import OutputColumns
from end2_lightning.deployment.verdict import UNDECIDED, Verdict
from end2_lightning.ingestion.candidate_columns import get_timestamps
from end2_lightning.ingestion.clustering import merge_groupings
from end2_lightning.metrics.confidence_intervals import RowLosses, compute_wilson_interval
from end2_lightning.metrics.specs import join_phrases
from end2_lightning.tabular.entity_columns import get_entity_ids
from end2_lightning.tabular.table import Table
from end2_lightning.utils import console
from end2_lightning.utils.diagnostics import Finding, Severity

MAX_LISTED_COLUMN_COUNT = 5
#: With fewer rows than this, only a large drift is detectable.
SMALL_SAMPLE_THRESHOLD = 100
#: A rate has changed if its confidence interval is this far from that of the model's run.
MIN_RATE_CHANGE = 0.03
#: A drift that begins in the first of this many equal segments of the rows has no meaningful onset.
ONSET_SEGMENT_COUNT = 20
#: The boolean output column whose mean is each monitored rate, by result column.
FLAG_COLUMNS = {"accepted_share": "accept", "false_alarms": "is_ood"}
#: How a message describes the rows in which that column is true.
FLAG_DESCRIPTIONS = {"accepted_share": "accepted", "false_alarms": "flagged as OOD"}


@dataclass(frozen=True)
class MonitoredRows:
    """A saved model's outputs for N new rows, with the references that they are compared with.

    Attributes:
        metadata: The saved model's metadata.
        drift_reference: The histograms of the training data, if the model has them.
        reference_metrics: The metrics of the model's run, if it has one.
        output_columns: The model's outputs, each [N, ...].
        bin_indices: Each row's bin [N, C] in the C histograms of `drift_reference`.
        table: The rows' cells, if they were read from a table.
        column_importance: The importance to the model of each column of `drift_reference`, if it is known.
    """

    metadata: BundleMetadata
    drift_reference: DriftReference | None
    reference_metrics: ReferenceMetrics | None
    output_columns: OutputColumns
    bin_indices: np.ndarray | None
    table: Table | None
    column_importance: Mapping[str, float]

    def __len__(self) -> int:
        return len(self.output_columns["is_ood"])

    @property
    def group_ids(self) -> np.ndarray | None:
        """The group [N] of each row, if the run held out groups and the table has their columns."""
        if self.reference_metrics is None or not self.table:
            return None
        column_names = [
            self.reference_metrics.group_column,
            *self.reference_metrics.other_group_columns,
        ]
        groupings = []
        for name in column_names:
            if name and self.table.has_column(name):
                groupings.append(get_entity_ids(self.table, name))
        if not groupings:
            return None
        return merge_groupings(*groupings)

    @property
    def independent_row_count(self) -> int:
        """The number of groups, or of rows if there are no groups."""
        group_ids = self.group_ids
        if group_ids is None:
            return len(self)
        return len(np.unique(group_ids))

    def compute_flag_rates(self) -> dict[str, float]:
        """Return the OOD rate and, if the model has a decision rule, the acceptance rate, by result column."""
        rates = {}
        for metric_name, column_name in FLAG_COLUMNS.items():
            if column_name in self.output_columns:
                flags = self.output_columns[column_name]
                rates[metric_name] = float(flags.double().mean())
        return rates

    def find_drifts(self) -> list[DriftRecord]:
        """Return the columns that have drifted, in descending order of importance and then of distance."""
        if self.drift_reference is None or self.bin_indices is None:
            return []
        time_column = self._find_time_column()
        row_order = np.arange(len(self))
        if self.table and time_column:
            timestamps = get_timestamps(self.table, time_column)
            row_order = np.argsort(timestamps, kind="stable")

        ordered_bins = self.bin_indices[row_order]
        drifts = detect_drift(
            self.drift_reference, ordered_bins, self.independent_row_count, bool(time_column)
        )
        importance = self.column_importance
        ranked_drifts = sorted(
            drifts, key=lambda drift: (-importance.get(drift.column_name, 0), -drift.distance)
        )
        records = []
        for drift in ranked_drifts:
            record = DriftRecord(
                column_name=drift.column_name,
                description=drift.description,
                onset=self._describe_onset(row_order, drift.start_index, time_column),
                distance_percent=f"{100 * drift.distance:.0f}",
            )
            if importance:
                record.importance = importance[drift.column_name]
            records.append(record)
        return records

    def _find_time_column(self) -> str | None:
        """Return the run's time column if the table has it, or else the table's only date column."""
        table = self.table
        if not table:
            return None
        if self.reference_metrics is not None:
            time_column = self.reference_metrics.time_column
            if (
                time_column
                and table.has_column(time_column)
                and table.get_column_type(time_column) != "category"
            ):
                return time_column
        date_columns = [name for name in table.cells if table.get_column_type(name) == "date"]
        if len(date_columns) == 1:
            return date_columns[0]
        return None

    def _describe_onset(
        self, row_order: np.ndarray, start_index: int, time_column: str | None
    ) -> str:
        """Describe the row `row_order[start_index]` by its value in `time_column`, or else by its row number."""
        if start_index < len(row_order) / ONSET_SEGMENT_COUNT:
            return "the first rows"
        if not self.table:
            return f"about row {start_index + 1:,}"
        if not time_column:
            return f"about row {self.table.cells.index[start_index]:,}"
        time_texts = self.table.get_texts(time_column)
        return f"about {time_texts.iloc[row_order[start_index]]}"


def build_drift_finding(
    rows: MonitoredRows, drifts: list[DriftRecord], severity: Severity
) -> Finding:
    """Return a finding of `severity` that lists the `drifts` of `rows`, or a note if there are none."""
    if not drifts:
        return _build_no_drift_finding(rows)

    phrases = []
    for drift in drifts[:MAX_LISTED_COLUMN_COUNT]:
        phrases.append(f"{drift.column_name} {drift.description} since {drift.onset}")
    unlisted_count = len(drifts) - MAX_LISTED_COLUMN_COUNT
    if unlisted_count > 0:
        phrases.append(f"{unlisted_count} more have drifted")

    message = f"The inputs have drifted: {join_phrases(phrases)}."
    hint = ""
    if severity > Severity.NOTE:
        hint = "Label some recent rows, and evaluate on those."
    return Finding("inputs_moved", severity, message, hint, "the inputs have drifted")


def _build_no_drift_finding(rows: MonitoredRows) -> Finding:
    if rows.drift_reference is None:
        message = (
            "This model stores no distribution of its training rows, so drift cannot be detected."
        )
        return Finding(
            "no_reference", Severity.NOTE, message, "A new run on your own data stores one."
        )
    caveat = ""
    if len(rows) < SMALL_SAMPLE_THRESHOLD:
        caveat = f", though {console.format_count(len(rows), 'row')} would show only a large drift"
    return Finding(
        "inputs_steady",
        Severity.NOTE,
        f"No column has drifted significantly since training{caveat}.",
    )


def build_rate_finding(rows: MonitoredRows, metric_name: str, rate: float) -> Finding:
    """Compare `rate`, the value of `metric_name` on `rows`, with its value in the model's run."""
    description = FLAG_DESCRIPTIONS[metric_name]
    summary = f"{rate:.1%} of the rows are {description}"
    reference_metrics = rows.reference_metrics
    if reference_metrics is None or math.isnan(reference_metrics.get_metric(metric_name)):
        return Finding(metric_name, Severity.NOTE, f"{summary}.")

    reference_rate = reference_metrics.get_metric(metric_name)
    reference_lower, reference_upper = compute_wilson_interval(
        reference_rate, reference_metrics.row_count
    )
    flags = rows.output_columns[FLAG_COLUMNS[metric_name]]
    estimate = RowLosses(flags.double().numpy(), rows.group_ids).estimate
    # The interval of `estimate` accounts for groups, but has no width if all flags are equal.
    wilson_lower, wilson_upper = compute_wilson_interval(rate, rows.independent_row_count)
    has_increased = min(estimate.lower_bound, wilson_lower) > reference_upper + MIN_RATE_CHANGE
    has_decreased = max(estimate.upper_bound, wilson_upper) < reference_lower - MIN_RATE_CHANGE

    message = f"{summary}, where its run had {reference_rate:.1%}."
    if has_increased or has_decreased:
        reason = f"the fraction of rows that are {description} has changed"
        hint = "Check the report for drifted columns."
        return Finding(f"{metric_name}_changed", Severity.CARE, message, hint, reason)
    return Finding(metric_name, Severity.NOTE, message)


def build_unlabeled_verdict(
    rows: MonitoredRows, drifts: list[DriftRecord], source_name: str
) -> Verdict:
    """Return the verdict on rows without labels. Their error is unknown, so the decision is always `UNDECIDED`.

    Args:
        rows: The model's outputs for the new rows.
        drifts: The result of `rows.find_drifts`.
        source_name: The name of the input file, for messages.
    """
    findings = [build_drift_finding(rows, drifts, Severity.CARE)]
    for metric_name, rate in rows.compute_flag_rates().items():
        findings.append(build_rate_finding(rows, metric_name, rate))
    reasons = [finding.reason for finding in findings if finding.severity > Severity.NOTE]

    message = (
        f"No labels were found in {source_name}, and the error can rise even without input drift."
    )
    findings.append(
        Finding("no_labels", Severity.NOTE, message, "If a column holds labels, add target=COLUMN.")
    )

    changes = join_phrases(reasons) if reasons else "no change is detected"
    headline = f"On {console.format_count(len(rows), 'row')} without labels, {changes}. The error is unknown."
    return Verdict(UNDECIDED, headline, findings)
