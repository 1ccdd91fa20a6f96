"""Report on a sweep: write its results.csv and report.html, and print its summary."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from itertools import combinations

from end2_lightning.artifacts.run_directory import REPORT_FILE, RESULTS_FILE, write_table
from end2_lightning.deployment.verdict import get_run_warnings
from end2_lightning.metrics.specs import METRIC_FORMATS, OOD_COLUMNS, PREDICTIVE_COLUMNS
from end2_lightning.reporting.arms import Arm, estimate_difference
from end2_lightning.reporting.html import MAX_SHORT_TABLE_ROWS, Section, write_page
from end2_lightning.reporting.table_format import ReportTable
from end2_lightning.reporting.tables import (
    MetricTableSpec,
    build_interval_table,
    build_means_table,
    build_result_tables,
    format_arm_label,
    format_covered_sources,
    list_metric_labels,
    select_measured_metrics,
)
from end2_lightning.sweeps.aggregation import (
    Job,
    Sweep,
    describe_best_trial,
    have_equal_settings,
)
from end2_lightning.sweeps.claim_tables import build_claims_table, build_conditions_table
from end2_lightning.sweeps.claims import evaluate_claims
from end2_lightning.sweeps.fairness import describe_config_differences
from end2_lightning.sweeps.plots import list_numeric_axes, make_sweep_plots
from end2_lightning.sweeps.report_content import ReportContent
from end2_lightning.sweeps.reproduction_report import build_reproduction_content
from end2_lightning.sweeps.shift import build_shift_tables, compute_shift_means, make_shift_plots
from end2_lightning.sweeps.studies import select_main_sweep
from end2_lightning.sweeps.summary import describe_ablation
from end2_lightning.sweeps.tables import (
    build_cost_table,
    build_paper_table,
    build_published_tables,
    build_student_serving_tables,
)
from end2_lightning.utils import console, diagnostics
from end2_lightning.utils.diagnostics import Finding, Severity
from end2_lightning.utils.errors import UserError

MAX_PRINTED_ARMS = 30
#: A warning names at most this many jobs.
MAX_NAMED_JOBS = 3
DIFFERENCE_METRICS = (
    "error",
    "rmse",
    "scaled_rmse",
    "nll",
    "ece",
    "ood_auroc_total",
    "ood_auroc_knowledge",
    "knowledge_mae",
)
RATIO_TABLE_SPECS = (
    MetricTableSpec(
        "classification_relative", "Classification, divided by the ensemble's", PREDICTIVE_COLUMNS
    ),
    MetricTableSpec("ood_relative", "OOD detection, divided by the ensemble's", OOD_COLUMNS),
)


def write_sweep_report(sweep: Sweep) -> None:
    """Write results.csv, report.html, and the figure and table files of `sweep` into its directory."""
    if not sweep.jobs:
        raise make_no_finished_run_error(sweep)
    write_table(sweep.directory / RESULTS_FILE, sweep.results)
    build_content = build_reproduction_content if sweep.study == "reproduction" else _build_content
    content = build_content(sweep)

    warnings = []
    for failure in sweep.describe_failures():
        warnings.append(Finding("job_failed", Severity.STOP, f"Failed: {failure}"))
    warnings.extend(_iterate_common_warnings(sweep))
    details = {}
    job_warnings = [str(warning) for warning in _iterate_job_warnings(sweep)]
    if job_warnings:
        heading = f"{console.format_count(len(job_warnings), 'warning')} about single jobs"
        details[heading] = "\n\n".join(job_warnings)
    if sweep.record is not None:
        details["Command line"] = " ".join(sweep.record.cli_overrides)

    study_name = sweep.study.replace("_", " ").capitalize() if sweep.study else "Sweep"
    dataset_names = ", ".join(sweep.annotated_results["data"].unique())
    write_page(
        sweep.directory,
        title=f"{study_name} on {dataset_names}",
        introduction=content.introduction,
        tables=content.collapsed_tables,
        plots=[],
        warnings=warnings,
        details=details,
        for_print=True,
        is_collapsed=True,
        lead_sections=content.sections,
    )


def make_no_finished_run_error(sweep: Sweep) -> UserError:
    """Return the error for a `sweep` without a finished job."""
    return UserError(
        f"run={sweep.directory} contains no finished run. Set run to the output directory of a run or a sweep.",
        code="run_not_found",
    )


def print_sweep(sweep: Sweep) -> None:
    """Print the headline metrics of `sweep`, the numbers of models that it trained, and its warnings."""
    main_sweep = select_main_sweep(sweep)
    if len(main_sweep.arms) <= MAX_PRINTED_ARMS:
        arms_by_label = {format_arm_label(arm): arm for arm in main_sweep.arms}
        console.print_message(f"\n{build_means_table(arms_by_label).to_text()}")
    else:
        console.print_message(f"\n{_describe_sweep(sweep)}")
    config_differences = describe_config_differences(main_sweep)
    if config_differences:
        console.print_message(config_differences)

    trained_counts: Counter[str] = Counter()
    for job in sweep.jobs + sweep.failed_jobs:
        trained_counts.update(job.record.trained_counts)
    members = console.format_count(trained_counts["member"], "member")
    students = console.format_count(trained_counts["student"], "student")
    jobs = console.format_count(len(sweep.jobs), "job")
    cached_count = sum(job.record.is_reused for job in sweep.jobs)
    console.print_message(
        f"\nThe sweep trained {members} and {students}; {cached_count} of {jobs} came from the cache."
    )

    for warning in (*_iterate_common_warnings(sweep), *_iterate_job_warnings(sweep)):
        diagnostics.emit_finding(warning)
    console.print_message(f"Report: {sweep.directory / REPORT_FILE}")


def _describe_sweep(sweep: Sweep) -> str:
    """Return what the first ablation of `sweep` shows, or else its number of jobs and its swept keys."""
    numeric_axes = list_numeric_axes(sweep)
    is_search = sweep.record is not None and sweep.record.objective is not None
    if numeric_axes and not is_search:
        description = describe_ablation(sweep, numeric_axes[0])
        if description:
            return description
    jobs = console.format_count(len(sweep.jobs), "job")
    swept_keys = ", ".join(sweep.swept_keys) if sweep.swept_keys else "one setting"
    return f"{jobs} over {swept_keys}."


def _iterate_common_warnings(sweep: Sweep) -> Iterator[Finding]:
    """Yield a warning for each override that affects no job, and the warnings that every job has."""
    # Each message starts with its override, whose value may differ between the jobs.
    keys_by_job = []
    for job in sweep.jobs:
        keys_by_job.append({message.partition("=")[0] for message in job.record.warnings})
    for message in sweep.jobs[0].record.warnings:
        key = message.partition("=")[0]
        if all(key in keys for keys in keys_by_job):
            yield Finding("no_effect", Severity.WARNING, message)

    for finding, jobs in _group_jobs_by_warning(sweep).items():
        if len(jobs) == len(sweep.jobs):
            yield finding


def _iterate_job_warnings(sweep: Sweep) -> Iterator[Finding]:
    """Yield each warning that only some jobs of `sweep` have, with their names."""
    for finding, jobs in _group_jobs_by_warning(sweep).items():
        if len(jobs) < len(sweep.jobs):
            job_names = [job.format_name(sweep.swept_keys) for job in jobs]
            names_text = console.format_list(job_names, MAX_NAMED_JOBS)
            yield replace(finding, sentence=f"Job {names_text}: {finding.sentence}")


def _group_jobs_by_warning(sweep: Sweep) -> dict[Finding, list[Job]]:
    jobs_by_finding: dict[Finding, list[Job]] = {}
    for job in sweep.jobs:
        for finding in dict.fromkeys(get_run_warnings(job.run)):
            jobs_by_finding.setdefault(finding, []).append(job)
    return jobs_by_finding


def _build_content(full_sweep: Sweep) -> ReportContent:
    """Return the report of any sweep but the reproduction: its main figure, its claims, and then the rest."""
    sweep = select_main_sweep(full_sweep)
    plots = list(make_sweep_plots(sweep, full_sweep))
    claim_tests = evaluate_claims(full_sweep)
    shift_means = compute_shift_means(sweep)
    bin_count = sweep.jobs[0].run.config.evaluation.ece_bin_count

    main_tables = [
        build_claims_table(full_sweep, claim_tests),
        build_paper_table(sweep),
        *build_published_tables(sweep),
        *build_student_serving_tables(sweep),
    ]
    final_tables = [
        *build_shift_tables(shift_means),
        build_cost_table(full_sweep, sweep.report_config),
    ]
    detailed_tables = [
        build_conditions_table(claim_tests),
        *build_result_tables(sweep.arms, sweep.task_name, bin_count),
        *_build_ratio_tables(sweep),
        build_differences_table(sweep),
    ]
    sections: list[Section] = [*plots[:1], *main_tables, *plots[1:]]
    sections += [*make_shift_plots(shift_means), *final_tables]

    # Each table is also a separate file, so each states how the methods' configs differ.
    config_differences = describe_config_differences(sweep)
    visible_sections: list[Section] = []
    collapsed_tables = []
    for section in sections:
        if not isinstance(section, ReportTable):
            visible_sections.append(section)
        elif len(section.rows) > MAX_SHORT_TABLE_ROWS:
            collapsed_tables.append(_append_note(section, config_differences))
        else:
            visible_sections.append(_append_note(section, config_differences))
    collapsed_tables += [_append_note(table, config_differences) for table in detailed_tables]
    introduction = f"{describe_best_trial(sweep)} {_describe_sweep(full_sweep)}".lstrip()
    return ReportContent(introduction, visible_sections, collapsed_tables)


def _append_note(table: ReportTable, text: str) -> ReportTable:
    return replace(table, note=f"{table.note} {text}".strip())


def build_differences_table(sweep: Sweep) -> ReportTable:
    """Compare each student of `sweep` with its ensemble, its members, its control and its teacher's other students."""
    metrics = select_measured_metrics(sweep.student_arms, DIFFERENCE_METRICS)
    rows = []
    for arm, other in _list_compared_arms(sweep):
        row = [format_arm_label(arm), format_arm_label(other)]
        differences = []
        for metric in metrics:
            difference = estimate_difference(arm, other, metric)
            differences.append(difference)
            row.append(METRIC_FORMATS[metric].format_estimate(difference, "+"))
        row.append(format_covered_sources(differences))
        rows.append(row)
    header = ["Method", "Minus", *list_metric_labels(metrics), "Interval covers"]
    note = "Paired 95% intervals. Over seeds, a single teacher and the mean of its members are held fixed."
    return ReportTable(
        "differences", "Differences between methods", header, rows, note, text_column_count=2
    )


def _list_compared_arms(sweep: Sweep) -> list[tuple[Arm, Arm]]:
    pairs = []
    for arm in sweep.student_arms:
        pairs.append((arm, sweep.find_teacher_arm(arm, "ensemble")))
        pairs.append((arm, sweep.find_teacher_arm(arm, "individual")))
    for arm in sweep.student_arms:
        control_arm = sweep.find_control_arm(arm)
        if control_arm is not None:
            pairs.append((arm, control_arm))
    for first, second in combinations(sweep.student_arms, 2):
        has_common_teacher = not first.teacher_ids.isdisjoint(second.teacher_ids)
        if has_common_teacher and have_equal_settings(first, second, ignored_key="variant"):
            pairs.append((second, first))
    return pairs


def _build_ratio_tables(sweep: Sweep) -> list[ReportTable]:
    # Ratios are meaningless for other tasks: the NLL of a density, for example, has no natural zero.
    if sweep.task_name != "classification" or list_numeric_axes(sweep):
        return []
    return [
        build_interval_table(spec, sweep.arms, sweep.find_teacher_arm) for spec in RATIO_TABLE_SPECS
    ]
