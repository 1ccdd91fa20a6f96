"""Tabulate the results of `+experiment=reproduction` beside the published ones.

The original paper is Malinin, Mlodozeniec and Gales (2020), and the reproduction is Liiv, Lennelöv and Norén (2021).
"""

import math
from collections.abc import Mapping
from dataclasses import replace

from end2_lightning.artifacts.run_directory import ENSEMBLE, MEMBER
from end2_lightning.metrics.schema import MISSING_TEXT, MetricFormat
from end2_lightning.metrics.specs import METRIC_FORMATS
from end2_lightning.reporting.arms import Arm, estimate_mean, estimate_ratio
from end2_lightning.reporting.figures import format_method_name
from end2_lightning.reporting.table_format import ReportTable
from end2_lightning.reporting.tables import MetricTableSpec, format_arm_label
from end2_lightning.sweeps.aggregation import Sweep

#: The columns of the published tables.
PUBLISHED_METHODS = (MEMBER, ENSEMBLE, "end", "end2", "end_aux", "end2_aux", "prior_network")
#: By source and metric, one value for each of `PUBLISHED_METHODS`, in this package's display units.
PUBLISHED_VALUES = {
    "Reproduction": {
        "error": "9.87 8.80 8.70 9.90 9.90 10.17 10.00",
        "prr": "0.698 0.803 0.787 0.770 0.784 0.772 0.566",
        "ece": "68.18 1.65 1.56 2.39 1.77 3.04 9.37",
        "nll": "1.58 0.25 0.26 0.33 0.29 0.34 0.46",
        "ood_auroc_total": "0.866 0.900 0.899 0.883 0.906 0.902 0.920",
        "ood_auroc_knowledge": "nan 0.893 nan 0.847 nan 0.881 0.910",
    },
    "Original": {
        "error": "8.0 6.2 6.7 7.3 6.7 6.9 7.5",
        "prr": "0.846 0.868 0.848 0.853 0.851 0.857 0.820",
    },
}
#: The original's other metrics, as the reproduction quotes them: divided by the ensemble's.
PUBLISHED_RATIOS = {
    "Original": {
        "ece": "1.69 1 2.00 0.77 2.00 1.69 9.23",
        "nll": "1.32 1 1.16 1.32 1.16 1.26 2.00",
        "ood_auroc_total": "0.97 1 0.94 0.97 0.94 1.00 1.01",
        "ood_auroc_knowledge": "nan 1 nan 0.98 nan 0.99 1.01",
    },
}
#: By stage of the cost table.
PUBLISHED_COSTS = {
    "Members: training": "16 min per model",
    "Members: labelling": "27 s per model",
    "Members: inference": "14 s per model",
    "end: training": "51 min per model",
    "end2: training": "51 min per model",
    "All": "11.4 days, 235 dollars",
}
PUBLISHED_COST_NOTE = (
    "The reproduction ran on an RTX 2070, and its dollars are for a device 2.89 times as fast, "
    "at 2.48 per hour."
)
RATIO_FORMAT = MetricFormat("Ratio", digits=2)
CLASSIFICATION_SPEC = MetricTableSpec(
    "published_classification",
    "Classification",
    ("error", "prr", "ece", "nll"),
    "The reproduction's code applies softmax twice to its single model, which explains that ECE and NLL, and "
    "normalizes PRR differently.",
)
OOD_SPEC = MetricTableSpec(
    "published_ood",
    "OOD detection",
    ("ood_auroc_total", "ood_auroc_knowledge"),
    "For knowledge uncertainty, the reproduction's code computes an AUPR. The published OOD set is LSUN.",
)


def build_comparison_tables(comparison: Sweep) -> list[ReportTable]:
    """Return the tables of classification and OOD detection, each also divided by the ensemble's column."""
    arms = _get_arms_by_method(comparison)
    ensemble_arm = arms[ENSEMBLE]
    ensemble_size = ensemble_arm.get_first_value("ensemble_size")
    interval_note = (
        f"Our ensemble has {ensemble_size:.0f} members, and the published ones 100. Our 95% intervals cover the test "
        "rows for a single model or ensemble, and else the seeds."
    )
    ood_note = f"Ours is {ensemble_arm.get_first_value('ood_set')}."
    header = ["Metric", "Source", *map(format_method_name, arms)]

    tables = []
    for spec, notes in ((CLASSIFICATION_SPEC, [interval_note]), (OOD_SPEC, [ood_note])):
        value_rows = []
        ratio_rows = []
        for metric in spec.metrics:
            value_rows += _build_value_rows(arms, metric)
            ratio_rows += _build_ratio_rows(arms, metric)
        note = " ".join([spec.note, *notes])
        table = ReportTable(spec.name, spec.title, header, value_rows, note, text_column_count=2)
        ratio_table = replace(
            table,
            name=f"{spec.name}_relative",
            title=f"{spec.title}, divided by the ensemble's",
            rows=ratio_rows,
            note="",
        )
        tables += [table, ratio_table]
    return tables


def _get_arms_by_method(comparison: Sweep) -> dict[str, Arm]:
    """Return the arms of `comparison` by role or variant: those of `PUBLISHED_METHODS` in order, then the others."""
    arms = {}
    for arm in comparison.arms:
        is_first_of_teacher = not arm.has_repeats and arm.role not in arms
        name = arm.role if is_first_of_teacher else format_arm_label(arm)
        arms[name] = arm
    published_arms = {name: arms[name] for name in PUBLISHED_METHODS if name in arms}
    return published_arms | arms


def _build_value_rows(arms: Mapping[str, Arm], metric: str) -> list[list[str]]:
    metric_format = METRIC_FORMATS[metric]
    cells = [metric_format.format_estimate(estimate_mean(arm, metric)) for arm in arms.values()]
    rows = [[metric_format.label, "Ours", *cells]]
    for source, values_by_metric in PUBLISHED_VALUES.items():
        if metric in values_by_metric:
            values = _parse_published_row(values_by_metric[metric])
            rows.append(["", source, *[values.get(name, MISSING_TEXT) for name in arms]])
    return rows


def _build_ratio_rows(arms: Mapping[str, Arm], metric: str) -> list[list[str]]:
    estimates = [estimate_ratio(arm, arms[ENSEMBLE], metric) for arm in arms.values()]
    label = METRIC_FORMATS[metric].label.removesuffix(" %")
    rows = [[label, "Ours", *map(RATIO_FORMAT.format_estimate, estimates)]]
    for source, values_by_metric in PUBLISHED_VALUES.items():
        rows_by_metric = values_by_metric | PUBLISHED_RATIOS.get(source, {})
        values = _parse_published_row(rows_by_metric[metric])
        ratios = [float(values.get(name, math.nan)) / float(values[ENSEMBLE]) for name in arms]
        rows.append(["", source, *map(RATIO_FORMAT.format_number, ratios)])
    return rows


def _parse_published_row(row: str) -> dict[str, str]:
    """Return the values in `row` by method, without those that were not published."""
    values = zip(PUBLISHED_METHODS, row.split(), strict=True)
    return {method: value for method, value in values if value != "nan"}


def add_published_costs(table: ReportTable) -> ReportTable:
    """Return the cost `table` of a sweep with a column for the reproduction's costs."""
    rows = [[*row, PUBLISHED_COSTS.get(row[0], MISSING_TEXT)] for row in table.rows]
    note = f"{table.note} {PUBLISHED_COST_NOTE}"
    return replace(table, header=[*table.header, "Reproduction"], rows=rows, note=note)
