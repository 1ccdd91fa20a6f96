"""Select the comparable jobs of the built-in studies that have multiple grids."""

from collections import Counter
from dataclasses import dataclass, replace

from end2_lightning.reporting.figures import format_method_name
from end2_lightning.sweeps.aggregation import Job, Sweep

THREE_CLASS_DATASET = "cifar10_3class"


def select_main_sweep(sweep: Sweep) -> Sweep:
    """Return the jobs of `sweep` that its main tables and figures compare."""
    if sweep.study == "size_ablation":
        return drop_partial_teachers(sweep)
    if sweep.study == "reproduction":
        comparison = split_studies(sweep).comparison
        return comparison if comparison.jobs else sweep
    return sweep


def list_ablation_sweeps(sweep: Sweep) -> list[Sweep]:
    """Return the sets of jobs of `sweep` whose metrics can be plotted against their axes."""
    if sweep.study != "reproduction":
        return [select_main_sweep(sweep)]
    studies = split_studies(sweep)
    ablations = (studies.size_ablation, studies.temperature_ablation)
    return [drop_partial_teachers(ablation) for ablation in ablations if ablation.jobs]


def drop_partial_teachers(sweep: Sweep) -> Sweep:
    """Return `sweep` without each `ensemble.seed` that has fewer jobs than another.

    Means over different sets of teachers would not be comparable.
    """
    all_jobs = sweep.jobs + sweep.failed_jobs
    job_counts = Counter(job.override_values.get("ensemble.seed") for job in all_jobs)
    max_count = max(job_counts.values())
    jobs = []
    for job in sweep.jobs:
        if job_counts[job.override_values.get("ensemble.seed")] == max_count:
            jobs.append(job)
    if len(jobs) in (0, len(sweep.jobs)):
        return sweep
    return replace(sweep, jobs=jobs, failed_jobs=[])


@dataclass(frozen=True)
class ReproductionStudies:
    """The studies of a reproduction sweep. They share jobs, and one has none if all of its jobs failed.

    The main student is the variant and the temperature that most jobs have. By default that is `end2_aux`.

    Attributes:
        comparison: Each variant, with the largest ensemble.
        size_ablation: The main student at each ensemble size.
        temperature_ablation: The main student at each initial temperature.
        three_classes: The main student on `THREE_CLASS_DATASET`.
    """

    comparison: Sweep
    size_ablation: Sweep
    temperature_ablation: Sweep
    three_classes: Sweep


def split_studies(sweep: Sweep) -> ReproductionStudies:
    """Return the studies of `sweep`, which ran conf/experiment/reproduction.yaml."""
    three_class_jobs = []
    ten_class_jobs = []
    for job in sweep.jobs:
        if job.get_value("data.name") == THREE_CLASS_DATASET:
            three_class_jobs.append(job)
        else:
            ten_class_jobs.append(job)

    main_teacher = max(map(_rank_teacher, ten_class_jobs), default=None)
    student_counts = Counter(map(_identify_student, ten_class_jobs))
    main_student = max(student_counts, key=student_counts.__getitem__, default=("", 0.0))
    comparison_jobs = []
    size_jobs = []
    temperature_jobs = []
    for job in ten_class_jobs:
        has_main_teacher = _rank_teacher(job) == main_teacher
        is_main_variant = job.get_value("variant") == main_student[0]
        is_main_student = _identify_student(job) == main_student
        if is_main_student:
            size_jobs.append(job)
        if has_main_teacher and is_main_variant:
            temperature_jobs.append(job)
        if has_main_teacher and (is_main_student or not is_main_variant):
            comparison_jobs.append(job)

    size_jobs.sort(key=lambda job: int(job.get_value("ensemble.size")))
    temperature_jobs.sort(key=lambda job: float(job.get_value("temperature.initial")))
    return ReproductionStudies(
        comparison=_select_jobs(sweep, comparison_jobs, "variant"),
        size_ablation=_select_jobs(sweep, size_jobs, "ensemble.size"),
        temperature_ablation=_select_jobs(sweep, temperature_jobs, "temperature.initial"),
        three_classes=_select_jobs(sweep, three_class_jobs, "variant"),
    )


def _rank_teacher(job: Job) -> tuple[int, int]:
    """Return a key that is highest for the largest ensemble, and among those for the lowest `ensemble.seed`."""
    return int(job.get_value("ensemble.size")), -int(job.get_value("ensemble.seed"))


def _identify_student(job: Job) -> tuple[str, float]:
    return job.get_value("variant"), float(job.get_value("temperature.initial"))


def _select_jobs(sweep: Sweep, jobs: list[Job], varied_key: str) -> Sweep:
    """Return a sweep of `jobs` over `varied_key`, and over any other key that the command line sweeps."""
    ignored_keys = {"variant", "ensemble.size", "temperature.initial", "temperature.schedule"}
    ignored_keys.remove(varied_key)
    study = replace(sweep, jobs=jobs, failed_jobs=[], ignored_keys=frozenset(ignored_keys))
    if not jobs or "variant" in study.swept_keys:
        return study

    # The label of a single variant would be that of its method, which does not mention the auxiliary data.
    names = dict(sweep.report_config.names) if sweep.report_config.names else {}
    variant = jobs[0].get_value("variant")
    names[jobs[0].run.config.model.name] = names.get(variant, format_method_name(variant))
    return replace(study, report_overrides={**sweep.report_overrides, "names": names})
