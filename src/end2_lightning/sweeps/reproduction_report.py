"""Arrange the report of `+experiment=reproduction`: the verdicts, and then each table and figure of the paper."""

from collections.abc import Sequence
from dataclasses import replace

from end2_lightning.artifacts.run_directory import ENSEMBLE
from end2_lightning.reporting.figures import Plot
from end2_lightning.reporting.html import Section
from end2_lightning.reporting.table_format import ReportTable
from end2_lightning.reporting.tables import build_result_tables
from end2_lightning.reporting.uncertainty_figures import make_histogram_plots
from end2_lightning.sweeps.aggregation import Sweep
from end2_lightning.sweeps.claim_tables import build_claims_table, build_conditions_table
from end2_lightning.sweeps.claims import CLAIM_NUMBERS, ClaimTest, evaluate_claims
from end2_lightning.sweeps.fairness import describe_config_differences
from end2_lightning.sweeps.hypotheses import combine_verdicts
from end2_lightning.sweeps.plots import (
    list_numeric_axes,
    make_ablation_plot,
    make_per_arm_plots,
    read_models,
)
from end2_lightning.sweeps.report_content import ReportContent
from end2_lightning.sweeps.reproduction import (
    add_published_costs,
    build_comparison_tables,
)
from end2_lightning.sweeps.shift import build_shift_tables, compute_shift_means, make_shift_plots
from end2_lightning.sweeps.studies import ReproductionStudies, drop_partial_teachers, split_studies
from end2_lightning.sweeps.summary import describe_ablation
from end2_lightning.sweeps.tables import build_cost_table, build_paper_table


def build_reproduction_content(sweep: Sweep) -> ReportContent:
    """Return the report of `sweep`, which ran conf/experiment/reproduction.yaml. A study without jobs is omitted."""
    studies = split_studies(sweep)
    claim_tests = _evaluate_all_claims(studies)
    sections: list[Section] = [build_claims_table(sweep, claim_tests)]
    collapsed_tables = [build_conditions_table(claim_tests)]

    comparison = studies.comparison
    if comparison.jobs:
        sections += _build_comparison_sections(comparison)
        bin_count = comparison.jobs[0].run.config.evaluation.ece_bin_count
        collapsed_tables.append(build_paper_table(comparison))
        collapsed_tables += build_result_tables(comparison.arms, comparison.task_name, bin_count)

    ablations = [
        (studies.size_ablation, "ensemble_size", "Ensemble size"),
        (studies.temperature_ablation, "temperature", "Initial temperature"),
    ]
    for ablation, axis, title in ablations:
        if ablation.jobs and axis in list_numeric_axes(ablation):
            plot, table = _build_ablation_sections(ablation, axis, title)
            sections.append(plot)
            collapsed_tables.append(table)

    if studies.three_classes.jobs:
        sections += _build_three_class_sections(studies.three_classes)
    sections.append(add_published_costs(build_cost_table(sweep, sweep.report_config)))
    return ReportContent(_summarize_verdicts(claim_tests), sections, collapsed_tables)


def _evaluate_all_claims(studies: ReproductionStudies) -> list[ClaimTest]:
    claims_by_study = [
        (studies.comparison, (1, 2, 5)),
        (studies.size_ablation, (3,)),
        (studies.temperature_ablation, (4,)),
    ]
    tests = []
    for study, numbers in claims_by_study:
        if study.jobs:
            tests += evaluate_claims(study, numbers)
    return sorted(tests, key=lambda test: test.number)


def _summarize_verdicts(tests: Sequence[ClaimTest]) -> str:
    """Return a sentence with the verdict on each claim, for the student that has the most `tests`."""
    if not tests:
        return "The finished jobs test none of the five published claims."
    labels = [test.arm_label for test in tests]
    main_label = max(labels, key=labels.count)
    phrases = []
    for number in CLAIM_NUMBERS:
        hypotheses = []
        for test in tests:
            if test.number == number and test.arm_label == main_label and not test.is_supplementary:
                hypotheses += test.hypotheses
        verdict = combine_verdicts(hypotheses) if hypotheses else "not tested"
        phrases.append(f"claim {number}, {verdict}")
    return f"For {main_label}: {'; '.join(phrases)}."


def _build_comparison_sections(comparison: Sweep) -> list[Section]:
    first_table, *other_tables = build_comparison_tables(comparison)
    note = f"{first_table.note} {describe_config_differences(comparison)}".strip()
    sections: list[Section] = [replace(first_table, note=note), *other_tables]

    # Both arms are from the first job, so that the report needs the predictions of no other.
    student_arms = comparison.student_arms[:1]
    ensemble_arms = [comparison.find_teacher_arm(arm) for arm in student_arms]
    models = read_models(comparison, ensemble_arms + student_arms)
    for plot in make_histogram_plots(comparison.task_name, models):
        sections.append(replace(plot, title="Uncertainty on ten classes"))

    shift_means = compute_shift_means(comparison)
    return [*sections, *build_shift_tables(shift_means), *make_shift_plots(shift_means)]


def _build_ablation_sections(full_sweep: Sweep, axis: str, title: str) -> tuple[Plot, ReportTable]:
    ablation = drop_partial_teachers(full_sweep)
    plot = make_ablation_plot(ablation, axis, full_sweep)
    caption = f"{describe_ablation(full_sweep, axis)} {plot.caption}".lstrip()
    table = replace(build_paper_table(ablation), name=plot.name, title=title)
    return replace(plot, caption=caption, title=title), table


def _build_three_class_sections(study: Sweep) -> list[Section]:
    table = build_paper_table(study)
    note = f"The images of the other seven classes are the OOD set. {table.note}"
    sections: list[Section] = [
        replace(table, name="three_classes", title="Three classes", note=note)
    ]
    arms = [arm for arm in study.arms if arm.is_student or arm.role == ENSEMBLE]
    for plot in make_per_arm_plots(study, arms):
        sections.append(replace(plot, name=f"{plot.name}_three_classes"))
    return sections
