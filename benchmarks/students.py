"""The speed of a student's training step and of its inference."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import torch

from benchmarks.context import BenchmarkContext, BenchmarkResult
from end2_lightning.cache.store import Cache
from end2_lightning.experiment.bundles import build_ensemble_bundle
from end2_lightning.experiment.plan import ExperimentPlan
from end2_lightning.experiment.students import compute_teacher_outputs, train_students
from end2_lightning.serving.inference_model import InferenceModel
from end2_lightning.teachers.ensemble import train_ensembles
from end2_lightning.training.spec import TrainedModel

# The latency does not depend on the weights, so the training is minimal.
SHORT_TRAINING_OVERRIDES = [
    "ensemble.epochs=1",
    "model.epochs=1",
    "data.train_size=200",
    "auxiliary.size=50",
]
SERVING_CASES = {
    "convnet": ["data=cifar10", "ensemble.size=5"],
    "MLP": ["ensemble.size=100"],
}
REPEAT_COUNTS_BY_BATCH_SIZE = {1: 100, 1024: 3}


def benchmark_step(context: BenchmarkContext) -> Iterator[BenchmarkResult]:
    """Compare a student's step time with 100 and with 5 members, including the one-time computation of its targets."""
    overrides = ["model=end2", "ensemble.epochs=1"]
    small_plan = context.prepare_plan(*overrides, "ensemble.size=5")
    large_plan = context.prepare_plan(*overrides, "ensemble.size=100")
    _train_ensemble(context, small_plan)
    _train_ensemble(context, large_plan)

    spec = small_plan.students.spec
    step_count = small_plan.data.plan_batches(spec.training, spec.method).total_steps
    small_seconds, large_seconds = context.measure_min_seconds(
        3, partial(train_student, small_plan), partial(train_student, large_plan)
    )
    small_step_ms = 1000 * small_seconds / step_count
    large_step_ms = 1000 * large_seconds / step_count
    yield BenchmarkResult(
        workload="A student's step, M = 100",
        baseline="M = 5",
        comparison=f"{large_step_ms / small_step_ms:.2f}× the time",
        measurements=f"{large_step_ms:.2f} and {small_step_ms:.2f} ms",
    )


def benchmark_serving(context: BenchmarkContext) -> Iterator[BenchmarkResult]:
    """Compare the latency of `InferenceModel.predict` for a student and for its ensemble."""
    device = torch.device(context.device)
    for name, overrides in SERVING_CASES.items():
        plan = context.prepare_plan(*SHORT_TRAINING_OVERRIDES, *overrides)
        _train_ensemble(context, plan)
        _, trained_student = context.time_call(partial(train_student, plan))
        student_bundle = plan.students.build_bundle(plan.data, trained_student)
        ensemble_bundle = build_ensemble_bundle(plan.ensemble, plan.data)
        student = InferenceModel(student_bundle, device)
        ensemble = InferenceModel(ensemble_bundle, device)

        for batch_size, repeat_count in REPEAT_COUNTS_BY_BATCH_SIZE.items():
            inputs = plan.data.dataset.test.inputs[:batch_size]
            student_seconds, ensemble_seconds = context.measure_min_seconds(
                repeat_count, partial(student.predict, inputs), partial(ensemble.predict, inputs)
            )
            yield BenchmarkResult(
                workload=f"Serving the {name} student, batch size {batch_size:,}",
                baseline=f"its {len(plan.ensemble.members)} members, run sequentially",
                comparison=f"{ensemble_seconds / student_seconds:.1f}× as fast",
                measurements=f"{1000 * student_seconds:.2f} and {1000 * ensemble_seconds:.2f} ms",
            )


def _train_ensemble(context: BenchmarkContext, plan: ExperimentPlan) -> None:
    """Train the ensemble of `plan`, with its progress output suppressed by `context`."""
    context.time_call(partial(train_ensembles, [plan.ensemble]))


def train_student(plan: ExperimentPlan) -> TrainedModel:
    """Train and return the student of `plan`, even if it is cached. The ensemble must be trained."""
    cache = Cache(plan.resources.cache.root, refresh="student")
    resources = replace(plan.resources, cache=cache)
    student_plan = replace(plan.students, resources=resources)
    teacher_outputs = compute_teacher_outputs(student_plan)
    models_by_split = train_students(student_plan, teacher_outputs)
    return models_by_split[plan.splits[0]][0]
