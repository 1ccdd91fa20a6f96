"""Build the tables of results and of serving costs, for reports and for the terminal."""

import math
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from end2_lightning.artifacts.run_directory import (
    ENSEMBLE,
    MEMBER,
    REPORT_FILE,
    ROLES,
    RunDirectory,
    get_model_roles,
    select_saved_model_rows,
)
from end2_lightning.deployment.evaluation_result import TEACHER, EvaluationResult, ReferenceMetrics
from end2_lightning.deployment.headline_metric import HEADLINE_METRICS
from end2_lightning.deployment.verdict import compute_run_verdict, get_run_warnings
from end2_lightning.metrics.confidence_intervals import Estimate
from end2_lightning.metrics.schema import MISSING_TEXT, MetricFormat
from end2_lightning.metrics.specs import (
    DEPLOYMENT_REPORT_COLUMNS,
    FIDELITY_COLUMNS,
    HEADLINE_COLUMNS,
    METRIC_FORMATS,
    OOD_COLUMNS,
    PREDICTIVE_COLUMNS,
    UNCERTAINTY_COLUMNS,
    get_macro_averaged_metric_names,
    get_metric_format,
)
from end2_lightning.reporting.arms import Arm, estimate_mean, estimate_ratio
from end2_lightning.reporting.table_format import ReportTable
from end2_lightning.reporting.uncertainty_units import UNCERTAINTY_UNITS
from end2_lightning.utils import console, diagnostics


@dataclass(frozen=True)
class MetricTableSpec:
    """The metrics of one result table, with its file name, its title and its note."""

    name: str
    title: str
    metrics: Sequence[str]
    note: str = ""


def build_run_arms(run: RunDirectory) -> list[Arm]:
    """Return the arms of `run`: the ensemble, its members, and then the student and the control if it has them."""
    result_roles = get_model_roles(run.results)
    fold_roles = get_model_roles(run.folds)
    arms = []
    for role in ROLES:
        results = run.results[result_roles == role]
        folds = run.folds[fold_roles == role]
        if len(results) > 0:
            method = results["method"].iloc[0]
            arms.append(Arm(method, {}, results, folds))
    return arms


def format_value(value: object) -> str:
    """Format a config `value`. None and NaN are shown as missing."""
    is_nan = value != value  # math.isnan would reject a string
    if value is None or is_nan:
        return MISSING_TEXT
    if isinstance(value, float):
        return f"{value:.10g}"
    return str(value)


def format_arm_label(arm: Arm, ignored_axis: str = "") -> str:
    """Return the variant or the method of `arm`, followed by its axis values except that of `ignored_axis`."""
    variant = arm.axis_values.get("variant")
    if not variant:
        name = arm.name
    elif arm.is_student or variant == arm.name:
        name = variant
    else:
        name = f"{arm.name} of {variant}"

    labels = [name]
    for axis, value in arm.axis_values.items():
        if axis not in ("variant", ignored_axis):
            labels.append(f"{axis}={format_value(value)}")
    return ", ".join(labels)


def select_measured_metrics(arms: Sequence[Arm], metrics: Sequence[str]) -> list[str]:
    """Return the `metrics` that have a value in at least one of the `arms`."""
    measured_metrics = []
    for metric in metrics:
        if any(not math.isnan(arm.get_mean(metric)) for arm in arms):
            measured_metrics.append(metric)
    return measured_metrics


def format_covered_sources(estimates: Iterable[Estimate]) -> str:
    """Return the distinct variance sources of `estimates`, separated by commas."""
    sources = [estimate.variance_source for estimate in estimates if estimate.variance_source]
    if not sources:
        return MISSING_TEXT
    return ", ".join(dict.fromkeys(sources))


def list_metric_labels(metrics: Sequence[str]) -> list[str]:
    """Return the column heading of each of the `metrics`."""
    return [METRIC_FORMATS[metric].label for metric in metrics]


def build_interval_table(
    spec: MetricTableSpec,
    arms: Sequence[Arm],
    get_reference_arm: Callable[[Arm], Arm] | None = None,
) -> ReportTable:
    """Return a table of means with their intervals.

    Args:
        spec: The table's metrics. Those that no arm has are omitted.
        arms: One per row. An arm without any of the metrics is omitted, unless it has diverged models.
        get_reference_arm: If not None, each arm's metrics are divided by those of the arm that this returns.
    """
    axes = _list_axes(arms)
    metrics = select_measured_metrics(arms, spec.metrics)
    if get_reference_arm is None:
        metric_formats = [get_metric_format(metric) for metric in metrics]
    else:
        metric_formats = [_get_ratio_format(metric) for metric in metrics]

    rows = []
    for arm in arms:
        diverged_count = int(arm.results["diverged"].sum())
        is_measured = bool(select_measured_metrics([arm], metrics))
        has_content = is_measured or diverged_count > 0
        if not metrics or not has_content:
            continue
        if get_reference_arm is None:
            estimates = [estimate_mean(arm, metric) for metric in metrics]
        else:
            reference_arm = get_reference_arm(arm)
            estimates = [estimate_ratio(arm, reference_arm, metric) for metric in metrics]

        row = [arm.name]
        for axis in axes:
            row.append(format_value(arm.axis_values.get(axis)))
        for metric_format, estimate in zip(metric_formats, estimates, strict=True):
            row.append(metric_format.format_estimate(estimate))
        row.append(_format_run_count(len(arm.results), diverged_count))
        row.append(format_covered_sources(estimates))
        rows.append(row)

    metric_labels = [metric_format.label for metric_format in metric_formats]
    header = ["Method", *axes, *metric_labels, "Runs", "Interval covers"]
    return ReportTable(
        spec.name, spec.title, header, rows, spec.note, text_column_count=1 + len(axes)
    )


def _list_axes(arms: Sequence[Arm]) -> list[str]:
    axes: list[str] = []
    for arm in arms:
        axes.extend(arm.axis_values)
    return list(dict.fromkeys(axes))


def _get_ratio_format(metric: str) -> MetricFormat:
    label = METRIC_FORMATS[metric].label.replace(" %", "")
    return MetricFormat(label, digits=2)


def _format_run_count(run_count: int, diverged_count: int) -> str:
    if diverged_count > 0:
        return f"{run_count} ({diverged_count} diverged)"
    return str(run_count)


def build_result_tables(arms: Sequence[Arm], task_name: str, bin_count: int) -> list[ReportTable]:
    """Return the tables of predictive metrics, OOD detection, fidelity and uncertainty.

    Args:
        arms: The arms of a run or a sweep, starting with an ensemble.
        task_name: The value of `data.task`.
        bin_count: The number of bins of the ECE.

    Returns:
        The tables. If any model diverged, each is followed by a version without the diverged models.
    """
    ensemble_results = arms[0].results
    interval_note = "Means with 95% intervals."
    if ensemble_results["split"].nunique() > 1:
        interval_note = "Means ± their standard errors."
    if ensemble_results["in_sample"].any():
        interval_note += " In-sample: the ensemble was probably fitted on these rows."

    has_diverged = any(arm.results["diverged"].any() for arm in arms)
    divergence_note = ""
    converged_arms = []
    if has_diverged:
        divergence_note = " Diverged runs are included, unless they have no finite metrics."
        for arm in arms:
            if not arm.results["diverged"].all():
                converged_arms.append(arm.drop_diverged())

    tables = []
    for spec in _list_table_specs(arms, task_name, bin_count):
        note = f"{interval_note} {spec.note}{divergence_note}"
        tables.append(build_interval_table(replace(spec, note=note), arms))
        if has_diverged:
            title = f"{spec.title}, without diverged runs"
            converged_spec = MetricTableSpec(f"{spec.name}_converged", title, spec.metrics)
            tables.append(build_interval_table(converged_spec, converged_arms))
    return tables


def _list_table_specs(arms: Sequence[Arm], task_name: str, bin_count: int) -> list[MetricTableSpec]:
    predictive_metrics = list(PREDICTIVE_COLUMNS)
    for metric in get_macro_averaged_metric_names(task_name):
        if metric not in PREDICTIVE_COLUMNS:
            predictive_metrics.append(metric)
    columns = arms[0].results.columns
    per_output_metrics = [column for column in columns if column.startswith(("f1/", "rmse/"))]
    per_set_metrics = [
        column for column in columns if column.startswith("ood_auroc_") and "/" in column
    ]

    ood_set_names: list[str] = []
    for arm in arms:
        ood_set_names.extend(arm.results["ood_set"].dropna())
    unique_set_names = dict.fromkeys(ood_set_names)
    ood_title = f"OOD detection against {', '.join(unique_set_names)}"
    task_title = task_name.replace("_", "-").title()

    unit = UNCERTAINTY_UNITS[task_name].description
    ece_note = f"ECE has {bin_count} bins." if select_measured_metrics(arms, ["ece"]) else ""
    per_set_note = "Each set is scored separately against the test set."
    fidelity_note = f"Test and OOD rows are pooled; errors are in {unit}."
    return [
        MetricTableSpec(task_name, task_title, predictive_metrics, ece_note),
        MetricTableSpec("parts", "Each label or target", per_output_metrics),
        MetricTableSpec("ood", ood_title, OOD_COLUMNS, "OOD is the positive class."),
        MetricTableSpec("ood_sets", "OOD detection by set", per_set_metrics, per_set_note),
        MetricTableSpec("fidelity", "Fidelity to the teacher", FIDELITY_COLUMNS, fidelity_note),
        MetricTableSpec(
            "uncertainty",
            "Data and knowledge uncertainty",
            UNCERTAINTY_COLUMNS,
            f"They are in {unit}.",
        ),
    ]


def build_means_table(arms: Mapping[str, Arm]) -> ReportTable:
    """Return the headline metrics of `arms`, which are keyed by row label, for the terminal."""
    metrics = select_measured_metrics(list(arms.values()), HEADLINE_COLUMNS)
    rows = []
    for label, arm in arms.items():
        row = [label]
        for metric in metrics:
            row.append(METRIC_FORMATS[metric].format_number(arm.get_mean(metric)))
        rows.append(row)
    return ReportTable("means", "Means", ["", *list_metric_labels(metrics)], rows)


def format_serving_rows(run: RunDirectory) -> dict[str, list[str]]:
    """Return the headline metric, the size and the latencies of the ensemble and the saved model of `run`, by name."""
    metric = HEADLINE_METRICS[run.config.data.task].column
    rows = {}
    for name, cost in run.record.deployment.serving_costs.items():
        student = None if name == ENSEMBLE else run.record.student
        score = select_saved_model_rows(run.results, student)[metric].mean()
        score_text = METRIC_FORMATS[metric].format_number(score)
        size_text = console.format_byte_count(cost.byte_count) if cost.byte_count else MISSING_TEXT
        latency_texts = [f"{1000 * seconds:.2f}" for seconds in cost.seconds_by_batch_size.values()]
        rows[name] = [score_text, size_text, *latency_texts]
    return rows


def build_serving_table(run: RunDirectory) -> ReportTable:
    """Return the serving costs of the ensemble and the saved model of `run`, with a note on temperature scaling."""
    deployment = run.record.deployment
    rows = [[name, *cells] for name, cells in format_serving_rows(run).items()]
    cpu_name = run.record.hardware.cpu_name
    notes = [
        f"Latencies include preprocessing, and are the minimum of repeated calls on {cpu_name}."
    ]
    batch_sizes: list[int] = []
    for name, cost in deployment.serving_costs.items():
        batch_sizes = list(cost.seconds_by_batch_size)  # the same for every model
        if cost.extrapolated_from is not None:
            notes.append(f"That of {name} is extrapolated from {cost.extrapolated_from}.")
    if deployment.temperature is not None:
        nll = deployment.tempered_metrics["nll"]
        notes.append(
            f"The saved model has a temperature of {deployment.temperature:.3g}, at which its NLL is "
            f"{nll:.3f}; only the verdict and the first table use it."
        )

    metric = HEADLINE_METRICS[run.config.data.task].column
    latency_labels = [f"ms for {batch_size}" for batch_size in batch_sizes]
    header = ["Model", METRIC_FORMATS[metric].label, "Weights", *latency_labels]
    return ReportTable("serving", "Serving", header, rows, " ".join(notes))


def build_evaluation_table(result: EvaluationResult) -> ReportTable:
    """Return a model's metrics on the new rows of `result`, and those on the test set of its run."""
    metrics = []
    for metric in (*PREDICTIVE_COLUMNS, *OOD_COLUMNS, *DEPLOYMENT_REPORT_COLUMNS):
        if not math.isnan(result.get_metric(metric)):
            metrics.append(metric)

    rows = [_format_evaluation_row("new rows", result, metrics)]
    note = ""
    if result.reference_metrics is not None:
        rows.append(
            _format_evaluation_row("the run's test rows", result.reference_metrics, metrics)
        )
        if result.ood_row_count > 0:
            note = "The run's OOD metrics were measured on the run's OOD set."
    header = ["", "Rows", *list_metric_labels(metrics)]
    return ReportTable("metrics", "Metrics", header, rows, note)


def _format_evaluation_row(
    label: str, result: EvaluationResult | ReferenceMetrics, metrics: list[str]
) -> list[str]:
    row = [label, f"{result.row_count:,}"]
    for metric in metrics:
        row.append(METRIC_FORMATS[metric].format_number(result.get_metric(metric)))
    return row


def print_run_summary(run_directory: Path) -> None:
    """Print the warnings and the verdict of the run in `run_directory`, and the path of its report."""
    run = RunDirectory(run_directory)
    verdict = compute_run_verdict(run)
    # A terminal shows both streams, so it would repeat the warnings that are among the next steps.
    is_terminal = sys.stdout.isatty() and sys.stderr.isatty()
    step_texts = [str(finding) for finding in verdict.next_steps]
    for warning in get_run_warnings(run):
        if not (is_terminal and str(warning) in step_texts):
            diagnostics.emit_finding(warning)

    arms = build_run_arms(run)
    if any(len(arm.results) > 1 for arm in arms if arm.role != MEMBER):
        means_table = build_means_table({get_verdict_name(run, arm): arm for arm in arms})
        console.print_message(f"\nMeans over the repeats and splits:\n{means_table.to_text()}")

    console.print_message(f"\n{verdict.to_text(console.get_wrap_width())}\n")
    ood_set_names = list(run.results["ood_set"].dropna())
    if ood_set_names:
        console.print_message(f"OOD set: {ood_set_names[0]}")
    console.print_message(f"Report: {run_directory / REPORT_FILE}")


def get_verdict_name(run: RunDirectory, arm: Arm) -> str:
    """Return the name of `arm` in the verdict on `run`, or "all members", since a verdict lists only one."""
    if arm.role == MEMBER:
        return "all members"
    if arm.role == ENSEMBLE and run.record.student is not None:
        return TEACHER
    return arm.role
