"""A student of a sampled teacher, compared with one that reads the cached outputs of all members."""

import time
from collections.abc import Iterator
from functools import partial

from benchmarks.context import BenchmarkContext, BenchmarkResult
from benchmarks.students import train_student
from end2_lightning.experiment.plan import ExperimentPlan
from end2_lightning.teachers.ensemble import train_ensembles

NARROW_OVERRIDES = [
    "data=cifar10",
    "net.widths=[16,32,64]",
    "ensemble.batch_size=100",
    "model.batch_size=100",
    "model.label_weight=0",
]
STUDY_OVERRIDES = [
    *NARROW_OVERRIDES,
    "data.train_size=12000",
    "data.validation_size=4000",
    "auxiliary.size=5000",
    "ensemble.size=30",
    "model.epochs=10",
]
# A step's time does not depend on the weights, so the members train on few rows.
STEP_OVERRIDES = [
    *NARROW_OVERRIDES,
    "data.train_size=200",
    "data.validation_size=0",
    "auxiliary.size=100",
    "ensemble.epochs=1",
    "model.epochs=40",
]
SAMPLING_OVERRIDE = "teacher.sample_size=4"


def benchmark_sampled_teacher(context: BenchmarkContext) -> Iterator[BenchmarkResult]:
    """Compare the two students' accuracy, and their time for labeling and training. No outputs may be cached yet."""
    seconds = []
    descriptions = []
    for name, teacher_overrides in {"sampled": [SAMPLING_OVERRIDE], "cached": []}.items():
        overrides = [*STUDY_OVERRIDES, *context.user_overrides, *teacher_overrides]
        plan = context.prepare_plan(*overrides, use_cache=True)
        context.time_call(partial(train_ensembles, [plan.ensemble]))
        seconds.append(_measure_student_seconds(context, plan))
        results = context.run_experiment(name, *overrides).results
        student = results.iloc[-1]
        descriptions.append(
            f"{name}: {seconds[-1]:.0f} s, error {student['error']:.2%}, NLL {student['nll']:.3f}, "
            f"knowledge ρ {student['knowledge_spearman']:.3f}"
        )
    yield BenchmarkResult(
        workload="Labeling and training with a sample of 4 of 30 narrow CIFAR-10 members",
        baseline="the cached outputs of all, for 6 views",
        comparison=f"{seconds[0] / seconds[1]:.2f}× the time",
        measurements="; ".join(descriptions),
    )


def _measure_student_seconds(context: BenchmarkContext, plan: ExperimentPlan) -> float:
    """Return the time to label and train the student of `plan`: CPU time on a CPU, and elapsed time on a GPU."""
    start_time = time.process_time()
    elapsed_seconds, _ = context.time_call(partial(train_student, plan))
    if context.device == "cuda":
        return elapsed_seconds
    return time.process_time() - start_time


def benchmark_sampled_step(context: BenchmarkContext) -> Iterator[BenchmarkResult]:
    """Compare a sampled student's training time with 100 and with 10 members."""
    plans = []
    for member_count in (100, 10):
        size_override = f"ensemble.size={member_count}"
        plan = context.prepare_plan(
            *STEP_OVERRIDES, SAMPLING_OVERRIDE, size_override, use_cache=True
        )
        context.time_call(partial(train_ensembles, [plan.ensemble]))
        plans.append(plan)
    train_functions = [partial(train_student, plan) for plan in plans]
    large_seconds, small_seconds = context.measure_min_seconds(2, *train_functions)
    yield BenchmarkResult(
        workload="A sampled student's training, M = 100",
        baseline="M = 10",
        comparison=f"{large_seconds / small_seconds:.2f}× the time",
        measurements=f"{large_seconds:.2f} and {small_seconds:.2f} s",
    )
