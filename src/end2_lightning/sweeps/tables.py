"""Build the tables that only a sweep has: the table for a paper, published results, serving and training costs."""

import math
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np
import pandas as pd

from end2_lightning.artifacts.run_directory import CONTROL, ENSEMBLE
from end2_lightning.config import ReportConfig
from end2_lightning.metrics.confidence_intervals import Estimate
from end2_lightning.metrics.schema import MISSING_TEXT, MetricFormat
from end2_lightning.metrics.specs import (
    HEADLINE_COLUMNS,
    METRIC_FORMATS,
    UNCERTAINTY_COLUMNS,
    get_metric_format,
    is_higher_better,
)
from end2_lightning.reporting.arms import Arm, estimate_mean
from end2_lightning.reporting.table_format import ReportTable
from end2_lightning.reporting.tables import (
    build_serving_table,
    format_arm_label,
    format_covered_sources,
    format_serving_rows,
    format_value,
    select_measured_metrics,
)
from end2_lightning.sweeps.aggregation import Job, Sweep
from end2_lightning.sweeps.figures import AXIS_TITLES, format_legend_label, format_method_label

#: The error in percent on the spiral: in the reproduction (Liiv, Lennelöv and Norén, 2021) with 95% intervals, and in
#: the original (Malinin, Mlodozeniec and Gales, 2020).
PUBLISHED_SPIRAL_ERRORS = {
    "individual (members)": ("8.20 ± 0.67", "13.21"),
    "ensemble": ("2.3", "12.37"),
    "end": ("3.90 ± 0.65", "12.39"),
    "end2": ("3.86 ± 0.70", "12.47"),
    "end_aux": ("2.61 ± 0.11", "12.41"),
    "end2_aux": ("4.67 ± 3.26", "12.40"),
    "end2_aux_annealed": ("3.30 ± 0.59", MISSING_TEXT),
    "end2_aux_t2.5": ("3.45 ± 0.96", MISSING_TEXT),
    "end2_aux20": ("5.0 ± 1.54", MISSING_TEXT),
}
#: RMSE / NLL by dataset: of Deep Ensembles (Lakshminarayanan, Pritzel and Blundell, 2017), and of MC dropout tuned by
#: grid search (Gal, 2018).
PUBLISHED_UCI_RESULTS = {
    "boston": {"ensemble": "3.28 / 2.41"},
    "concrete": {"ensemble": "6.03 / 3.06", "mc_dropout": "4.82 / 2.93"},
    "energy": {"ensemble": "2.09 / 1.38", "mc_dropout": "0.54 / 1.21"},
    "kin8nm": {"ensemble": "0.09 / −1.20", "mc_dropout": "0.08 / −1.14"},
    "naval": {"ensemble": "0.00 / −5.63"},
    "power": {"ensemble": "4.11 / 2.79", "mc_dropout": "4.01 / 2.80"},
    "protein": {"ensemble": "4.71 / 2.83"},
    "wine": {"ensemble": "0.64 / 0.94", "mc_dropout": "0.62 / 0.93"},
    "yacht": {"ensemble": "1.58 / 1.18", "mc_dropout": "0.67 / 1.25"},
}
#: For these metrics, neither a higher nor a lower value is better.
UNRANKED_METRICS = (*UNCERTAINTY_COLUMNS, "coverage_95")
SECONDS_PER_HOUR = 3600
#: The units of a duration, with their lengths in seconds, in ascending order.
DURATION_UNITS = {"ms": 0.001, "s": 1, "min": 60, "h": SECONDS_PER_HOUR, "days": 86_400}


def build_paper_table(sweep: Sweep) -> ReportTable:
    """Return the metrics of `report.columns` for each arm of `sweep`, with each teacher's best network in bold."""
    results = sweep.annotated_results
    columns = sweep.report_config.columns
    if not columns:
        columns = HEADLINE_COLUMNS
    present_columns = [column for column in columns if column in results]
    metrics = select_measured_metrics(sweep.arms, present_columns)
    axes = [axis for axis in sweep.axes if axis != "variant"]

    rows: list[list[str]] = []
    bold_cells = set()
    arms_by_source: dict[str, list[Arm]] = {}
    arm_groups = _group_by_teacher_settings(sweep)
    for arms in arm_groups:
        best_arms = {metric: _find_best_arms(arms, metric) for metric in metrics}
        for arm in arms:
            row = [format_value(arm.axis_values.get(axis)) for axis in axes]
            row.append(format_method_label(arm))
            estimates = []
            for metric in metrics:
                metric_format = get_metric_format(metric)
                estimates.append(estimate_mean(arm, metric))
                row.append(_format_aligned_estimate(estimates[-1], metric_format))
                if arm in best_arms[metric]:
                    bold_cells.add((len(rows), metric_format.label))
            rows.append(row)
            arms_by_source.setdefault(format_covered_sources(estimates), []).append(arm)

    scope = " for each ensemble" if len(arm_groups) > 1 else ""
    note = (
        f"The best mean of a single network{scope} is in bold, whether or not the difference is significant. "
        f"{_describe_intervals(arms_by_source)}"
    )
    diverged_count = int(results["diverged"].sum())
    if diverged_count > 0:
        note += f" {diverged_count} of {len(results)} runs diverged, and are included if they have finite metrics."
    header = [*[AXIS_TITLES.get(axis, axis) for axis in axes], "Method"]
    header += [get_metric_format(metric).label for metric in metrics]
    return ReportTable(
        "paper",
        "Results",
        header,
        rows,
        note,
        text_column_count=len(axes) + 1,
        bold_cells=frozenset(bold_cells),
    )


def _format_aligned_estimate(estimate: Estimate, metric_format: MetricFormat) -> str:
    """Format `estimate` so that a small margin has the decimals of its mean, and not three significant digits."""
    fixed_format = replace(metric_format, has_units=False)
    if fixed_format.format_number(estimate.mean) == metric_format.format_number(estimate.mean):
        return fixed_format.format_estimate(estimate)
    return metric_format.format_estimate(estimate)


def _group_by_teacher_settings(sweep: Sweep) -> list[list[Arm]]:
    """Group the arms of `sweep` by the axis values of their ensembles. Those of different variants compete."""
    groups: dict[Hashable, list[Arm]] = {}
    for arm in sweep.arms:
        settings = dict(sweep.find_teacher_arm(arm).axis_values)
        settings.pop("variant", None)
        group_key = (arm.get_first_value("data"), *settings.items())
        groups.setdefault(group_key, []).append(arm)
    return list(groups.values())


def _describe_intervals(arms_by_source: Mapping[str, list[Arm]]) -> str:
    """Return a sentence that names the rows of each variance source, except those of the most frequent."""
    sources = sorted(arms_by_source, key=lambda source: len(arms_by_source[source]))
    sources = [source for source in sources if source != MISSING_TEXT]
    if not sources:
        return ""
    if len(sources) == 1:
        return f"Intervals cover the {sources[0]}."

    main_labels = {format_method_label(arm) for arm in arms_by_source[sources[-1]]}
    phrases = []
    for source in sources[:-1]:
        labels = []
        for arm in arms_by_source[source]:
            label = format_method_label(arm)
            labels.append(format_legend_label(arm) if label in main_labels else label)
        phrases.append(f"the {source} for {' and '.join(dict.fromkeys(labels))}")
    return f"Intervals cover {'; '.join(phrases)}; in the other rows, the {sources[-1]}."


def _find_best_arms(arms: Sequence[Arm], metric: str) -> list[Arm]:
    """Return the single networks among `arms` that have the best displayed `metric`."""
    means = {}
    for arm in arms:
        mean = estimate_mean(arm, metric).mean
        if arm.role != ENSEMBLE and not math.isnan(mean):
            means[arm] = mean
    if not means or metric in UNRANKED_METRICS:
        return []
    format_number = get_metric_format(metric).format_number
    select_best = max if is_higher_better(metric) else min
    best_text = format_number(select_best(means.values()))
    return [arm for arm, mean in means.items() if format_number(mean) == best_text]


def build_published_tables(sweep: Sweep) -> list[ReportTable]:
    """Return a table that compares `sweep` with the published results of its study, if there are any."""
    if sweep.study == "spiral" and (sweep.annotated_results["data"] == "spiral").all():
        return [_build_spiral_table(sweep)]
    if sweep.study == "uci":
        return [_build_uci_table(sweep)]
    return []


def _build_uci_table(sweep: Sweep) -> ReportTable:
    rows = []
    for arm in sorted(sweep.arms, key=lambda arm: arm.get_first_value("data")):
        dataset_name = arm.get_first_value("data")
        row = [dataset_name, format_arm_label(arm, ignored_axis="data")]
        for metric in ("rmse", "nll", "coverage_95"):
            row.append(_format_mean(arm, metric))
        published_results = PUBLISHED_UCI_RESULTS.get(dataset_name, {})
        row.append(published_results.get(arm.method, MISSING_TEXT))
        rows.append(row)
    note = (
        "Means ± standard errors over the splits. The published ensemble is that of Lakshminarayanan, Pritzel and "
        "Blundell (2017); the published MC dropout was tuned by grid search (Gal, 2018)."
    )
    header = ["Set", "Method", "RMSE", "NLL", "Coverage %", "Published RMSE / NLL"]
    return ReportTable(
        "published",
        "Comparison with the published results",
        header,
        rows,
        note,
        text_column_count=2,
    )


def _build_spiral_table(sweep: Sweep) -> ReportTable:
    rows = []
    for arm in sweep.arms:
        converged_arm = arm.drop_diverged()
        run_count = len(arm.results)
        diverged_count = run_count - len(converged_arm.results)
        variant = arm.get_first_value("variant") if arm.is_student else arm.name
        published_errors = PUBLISHED_SPIRAL_ERRORS.get(variant, (MISSING_TEXT, MISSING_TEXT))
        row = [
            format_arm_label(arm),
            _format_mean(arm, "error"),
            _format_mean(converged_arm, "error"),
            f"{diverged_count} of {run_count}",
            *published_errors,
        ]
        rows.append(row)
    header = [
        "Variant",
        "All runs",
        "Without diverged runs",
        "Diverged",
        "Reproduction",
        "Original",
    ]
    note = (
        "The reproduction (Liiv, Lennelöv and Norén, 2021) excluded its diverged runs. The original is Malinin, "
        "Mlodozeniec and Gales (2020). Each sampled its dataset independently."
    )
    return ReportTable(
        "published", "Error %, compared with the published results", header, rows, note
    )


def _format_mean(arm: Arm, metric: str) -> str:
    if len(arm.results) == 0:
        return MISSING_TEXT
    return METRIC_FORMATS[metric].format_estimate(estimate_mean(arm, metric))


def build_student_serving_tables(sweep: Sweep) -> list[ReportTable]:
    """Return a table with the score, size and latency of each student and teacher, if `sweep` varies a network."""
    swept_groups = {key.partition(".")[0] for key in sweep.swept_keys}
    if swept_groups.isdisjoint(["net", "student_net"]) or not sweep.student_arms:
        return []

    cells_by_label: dict[str, list[str]] = {}
    for arm in sweep.student_arms:
        for name, cells in format_serving_rows(sweep.get_run(arm)).items():
            served_arm = sweep.find_teacher_arm(arm) if name == ENSEMBLE else arm
            cells_by_label.setdefault(format_arm_label(served_arm), cells)
    rows = [[label, *cells] for label, cells in cells_by_label.items()]

    first_run = sweep.get_run(sweep.student_arms[0])
    header = build_serving_table(first_run).header
    note = "Each row is one saved model. Latencies include preprocessing, and were measured at the end of its job."
    return [ReportTable("serving", "Serving", header, rows, note)]


def build_cost_table(sweep: Sweep, config: ReportConfig) -> ReportTable:
    """Return the measured time of each stage of `sweep`, and its cost at the price and the speed in `config`."""
    rows = []
    total_seconds = 0.0
    for stage, durations in _collect_stage_durations(sweep).items():
        seconds = sum(durations)
        time_per_model = format_cost_duration(seconds / len(durations))
        cost_cells = _format_total_cost(seconds, config)
        rows.append([stage, str(len(durations)), time_per_model, *cost_cells])
        total_seconds += seconds
    if rows:
        rows.append(["All", "", "", *_format_total_cost(total_seconds, config)])

    device_names = sorted({job.run.record.hardware.device_name for job in sweep.jobs})
    priced_device = "that device"
    if config.speed_ratio != 1:
        priced_device = f"a device {config.speed_ratio:g} times as fast"
    note = (
        f"The jobs ran on {', '.join(device_names)}. Each model counts once, with the time measured when it was "
        "trained, even in another sweep. The time of a batch of models is divided evenly. Inference is one pass over "
        f"the test set. Dollars are for {priced_device}, at {config.hourly_price:g} per hour."
    )
    header = ["Stage", "Models", "Time per model", "Total time", "Dollars"]
    return ReportTable("cost", "Cost", header, rows, note)


def _collect_stage_durations(sweep: Sweep) -> dict[str, list[float]]:
    """Return the seconds of each distinct model in each stage. A model in multiple jobs counts with its maximum."""
    seconds_by_stage: dict[str, dict[Hashable, float]] = {}
    for job in sweep.jobs:
        for stage, model_key, seconds in _iterate_durations(job):
            if not seconds or pd.isna(seconds):
                continue
            seconds_by_model = seconds_by_stage.setdefault(stage, {})
            seconds_by_model[model_key] = max(seconds, seconds_by_model.get(model_key, 0))
    return {
        stage: list(seconds_by_model.values())
        for stage, seconds_by_model in seconds_by_stage.items()
    }


def _iterate_durations(job: Job) -> Iterator[tuple[str, Hashable, float | None]]:
    """Yield the stage, the model's key and the seconds of each measurement in `job`."""
    teacher = job.run.record.teacher
    student = job.run.record.student
    control_id = job.get_model_id(CONTROL)
    results = job.run.results[["method", "member", "repeat", "split", "train_seconds"]]
    for row in results.fillna({"split": 0}).itertuples():
        if pd.notna(row.member):
            member_key = (teacher.member_key, row.split, row.member)
            yield "Members: training", member_key, row.train_seconds
            yield "Members: labelling", member_key, teacher.labeling_seconds
            yield "Members: inference", member_key, teacher.inference_seconds
        elif row.method == CONTROL and control_id:
            control_key = (control_id, row.split, row.repeat)
            yield "control: training", control_key, row.train_seconds
        elif student is not None and pd.notna(row.repeat):
            student_key = (student.id, row.split, row.repeat)
            yield f"{row.method}: training", student_key, row.train_seconds
            yield f"{row.method}: inference", student_key, student.inference_seconds


def _format_total_cost(seconds: float, config: ReportConfig) -> list[str]:
    """Format `seconds` as a duration and as dollars."""
    dollars = seconds / SECONDS_PER_HOUR / config.speed_ratio * config.hourly_price
    dollars_text = "< 0.01" if 0 < dollars < 0.01 else f"{dollars:.2f}"
    return [format_cost_duration(seconds), dollars_text]


def format_cost_duration(seconds: float) -> str:
    """Format `seconds` with three significant digits, in one of `DURATION_UNITS`.

    >>> [format_cost_duration(seconds) for seconds in (0.0226, 95, 960, 985_000)]
    ['22.6 ms', '1.58 min', '16 min', '11.4 days']
    """
    unit = "ms"
    for name, unit_seconds in DURATION_UNITS.items():
        if seconds >= unit_seconds:
            unit = name
    count = seconds / DURATION_UNITS[unit]
    return f"{np.format_float_positional(count, precision=3, fractional=False, trim='-')} {unit}"
