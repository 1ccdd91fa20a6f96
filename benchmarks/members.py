"""The speed of ensemble training, compared with the implementations in `baselines.py`."""

import copy
import math
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

from benchmarks import baselines
from benchmarks.context import BenchmarkContext, BenchmarkResult
from end2_lightning.cache.store import Cache
from end2_lightning.experiment.plan import ExperimentPlan
from end2_lightning.utils.process_state import configure_torch

#: The configuration that every baseline supports: plain Adam, and no validation.
COMMON_OVERRIDES = [
    "ensemble.optimizer=adam",
    "ensemble.schedule=constant",
    "ensemble.weight_decay=0",
    "ensemble.clip=null",
    "model=ensemble",
    "ensemble.lr=0.002",
    "data.validation_size=0",
]
SPIRAL_OVERRIDES = ["ensemble.size=100", "ensemble.batch_size=32", "ensemble.epochs=8"]
# The sequential baselines train this many members, and their time is extrapolated to the ensemble's size.
LIGHTNING_MEMBER_COUNT = 2
TORCHENSEMBLE_MEMBER_COUNT = 4
COMPILED_LOOP_MEMBER_COUNT = 2
MATRIX_SIZE = 2048
LIBRARY_NAME = "end2_lightning"

#: Trains members and returns their networks.
TrainFunction = Callable[[], list[nn.Module]]


@dataclass(frozen=True)
class TrainingMeasurement:
    """The speed and the accuracy of one implementation.

    Attributes:
        seconds: The best time, extrapolated to `ensemble_size` members.
        error: The mean test error of the members.
        trained_count: The number of members that were trained.
        ensemble_size: The number of members in the plan.
    """

    seconds: float
    error: float
    trained_count: int
    ensemble_size: int

    def __str__(self) -> str:
        duration = f"{self.seconds:.1f} s"
        if self.trained_count != self.ensemble_size:
            duration += f" (extrapolated from {self.trained_count})"
        return f"{duration}, error {self.error:.1%}"


def benchmark_spiral(context: BenchmarkContext) -> Iterator[BenchmarkResult]:
    """Time 100 small members, whose sequential training is dominated by Python overhead."""
    plan = context.prepare_plan(*COMMON_OVERRIDES, *SPIRAL_OVERRIDES)
    vmap_baseline = partial(baselines.train_with_vmap, plan, member_count=100)
    _, results = _compare_with_baselines(
        context, "100 spiral members", plan, {"a bare vmap loop": vmap_baseline}
    )
    yield from results


def benchmark_mnist(context: BenchmarkContext) -> Iterator[BenchmarkResult]:
    """Time 10 MNIST members, and compare their FLOP rate with that of a large matrix product."""
    workload = "10 MNIST members"
    plan = context.prepare_plan(
        *COMMON_OVERRIDES, "data=mnist", "ensemble.size=10", "ensemble.epochs=1"
    )
    seconds, results = _compare_with_baselines(context, workload, plan, extra_baselines={})
    yield from results

    row_count = len(plan.data.dataset.train)
    total_flops = _count_flops_per_row(plan) * row_count * plan.config.ensemble.size
    training_gflops = total_flops / seconds / 1e9
    matrix = torch.randn(MATRIX_SIZE, MATRIX_SIZE, device=context.device)
    (matmul_seconds,) = context.measure_min_seconds(10, lambda: matrix @ matrix)
    matmul_gflops = 2 * MATRIX_SIZE**3 / matmul_seconds / 1e9
    yield BenchmarkResult(
        workload=workload,
        baseline=f"a {MATRIX_SIZE}² matrix product",
        comparison=f"{training_gflops / matmul_gflops:.0%} of its rate",
        measurements=f"{training_gflops:.0f} and {matmul_gflops:.0f} GFLOP/s",
    )


def benchmark_cifar10(context: BenchmarkContext) -> Iterator[BenchmarkResult]:
    """Measure the overhead of training one convolutional member, relative to a bare PyTorch loop."""
    plan = context.prepare_plan(
        "data=cifar10",
        "data.train_size=5000",
        "data.validation_size=0",
        "data.test_size=1000",
        "model=ensemble",
        "ensemble.size=1",
        "ensemble.epochs=1",
        "augmentation.flip=false",
        "augmentation.shift=0",
    )
    train_baseline = partial(baselines.train_with_bare_loop, plan)
    yield _compare_times(
        context, "A CIFAR-10 member", plan, "a bare loop", train_baseline, repeat_count=3
    )


def benchmark_gpu_members(context: BenchmarkContext) -> Iterator[BenchmarkResult]:
    """Compare members on a GPU with plain loops: `vmap` for the spiral, and `torch.compile` for CIFAR-10."""
    if context.device != "cuda":
        return
    plan = context.prepare_plan(*COMMON_OVERRIDES, *SPIRAL_OVERRIDES)
    train_with_vmap = partial(baselines.train_with_vmap, plan, member_count=100)
    yield _compare_times(
        context, "100 spiral members", plan, "a bare vmap loop", train_with_vmap, repeat_count=3
    )

    plan = context.prepare_plan("data=cifar10", "recipe=gpu", "model=ensemble", "ensemble.size=20")
    train_compiled = partial(baselines.train_with_bare_loop, plan, is_compiled=True)
    train_compiled(member_count=1)  # The baseline's compilation is not timed.
    train_baseline = partial(train_compiled, member_count=COMPILED_LOOP_MEMBER_COUNT)
    yield _compare_times(
        context, "20 CIFAR-10 members", plan, "a bare compiled loop", train_baseline, repeat_count=1
    )


def _compare_times(
    context: BenchmarkContext,
    workload: str,
    plan: ExperimentPlan,
    baseline_name: str,
    train_baseline: TrainFunction,
    repeat_count: int,
) -> BenchmarkResult:
    """Return this library's time to train the members of `plan`, as a multiple of that of `train_baseline`."""
    train_functions = {LIBRARY_NAME: partial(_train_members, plan), baseline_name: train_baseline}
    measurements = _measure_training(context, plan, train_functions, repeat_count)
    library = measurements[LIBRARY_NAME]
    baseline = measurements[baseline_name]
    return BenchmarkResult(
        workload=workload,
        baseline=baseline_name,
        comparison=f"{library.seconds / baseline.seconds:.2f}× the time",
        measurements=f"{library}; baseline {baseline}",
    )


def _train_members(plan: ExperimentPlan) -> list[nn.Module]:
    """Retrain the members of `plan` with this library, including the cache writes, and return the finite ones."""
    cache = Cache(plan.resources.cache.root, refresh="all")
    resources = replace(plan.resources, cache=cache)
    # The constructor validates the network, which is part of planning and must not be timed.
    teacher = copy.copy(plan.ensemble.teachers[0])
    teacher._setup = replace(teacher._setup, resources=resources)
    teacher.cache_directory = cache.get_directory("members", teacher.key)
    teacher.fit_teachers([teacher])
    architecture = baselines.get_member_architecture(plan)
    return [
        architecture.restore_network(member.weights)
        for member in teacher.members
        if member.is_finite
    ]


def _compare_with_baselines(
    context: BenchmarkContext,
    workload: str,
    plan: ExperimentPlan,
    extra_baselines: dict[str, TrainFunction],
) -> tuple[float, list[BenchmarkResult]]:
    """Compare the training of `plan` with plain Lightning, torchensemble and `extra_baselines`.

    Returns:
        This library's seconds, and one result named `workload` for the fastest variant of each baseline.
    """
    lightning_variants = _build_lightning_variants(plan)
    torchensemble_variants = _build_torchensemble_variants(plan)
    train_functions = {
        LIBRARY_NAME: partial(_train_members, plan),
        **lightning_variants,
        **torchensemble_variants,
        **extra_baselines,
    }
    measurements = _measure_training(context, plan, train_functions, repeat_count=2)

    baseline_names = []
    for variants in (lightning_variants, torchensemble_variants):
        fastest_name = min(variants, key=lambda name: measurements[name].seconds)
        baseline_names.append(fastest_name)
    baseline_names.extend(extra_baselines)

    library = measurements[LIBRARY_NAME]
    results = []
    for name in baseline_names:
        baseline = measurements[name]
        speedup = baseline.seconds / library.seconds
        results.append(
            BenchmarkResult(
                workload, name, f"{speedup:.2f}× as fast", f"{library}; baseline {baseline}"
            )
        )
    return library.seconds, results


def _build_lightning_variants(plan: ExperimentPlan) -> dict[str, TrainFunction]:
    """Return the Lightning baseline for `plan` on all threads and on one, which can be faster for small steps."""
    train = partial(baselines.train_with_lightning, plan, LIGHTNING_MEMBER_COUNT)
    use_one_thread = configure_torch(thread_count=1)
    return {
        "a plain LightningModule": train,
        "a plain LightningModule, one thread": use_one_thread(train),
    }


def _build_torchensemble_variants(plan: ExperimentPlan) -> dict[str, TrainFunction]:
    """Return the torchensemble baseline for `plan` with one process, with parallel processes, and on one thread."""
    cpu_count = len(os.sched_getaffinity(0))
    max_job_count = min(TORCHENSEMBLE_MEMBER_COUNT, cpu_count)
    variants: dict[str, TrainFunction] = {}
    for job_count in sorted({1, max_job_count}):
        train = partial(
            baselines.train_with_torchensemble, plan, TORCHENSEMBLE_MEMBER_COUNT, job_count
        )
        variants[f"torchensemble, n_jobs={job_count}"] = train
    use_one_thread = configure_torch(thread_count=1)
    variants["torchensemble, n_jobs=1, one thread"] = use_one_thread(
        variants["torchensemble, n_jobs=1"]
    )
    return variants


def _measure_training(
    context: BenchmarkContext,
    plan: ExperimentPlan,
    train_functions: dict[str, TrainFunction],
    repeat_count: int,
) -> dict[str, TrainingMeasurement]:
    """Call `train_functions` in turn `repeat_count` times, and return each one's best time and last error on `plan`."""
    min_seconds = dict.fromkeys(train_functions, math.inf)
    networks_by_name = {}
    for _ in range(repeat_count):
        for name, train in train_functions.items():
            use_training_config = configure_torch()
            seconds, networks = context.time_call(use_training_config(train))
            min_seconds[name] = min(min_seconds[name], seconds)
            networks_by_name[name] = networks

    ensemble_size = plan.config.ensemble.size
    measurements = {}
    for name, networks in networks_by_name.items():
        measurements[name] = TrainingMeasurement(
            seconds=min_seconds[name] * ensemble_size / len(networks),
            error=_compute_mean_error(plan, networks),
            trained_count=len(networks),
            ensemble_size=ensemble_size,
        )
    return measurements


@torch.no_grad()
def _compute_mean_error(plan: ExperimentPlan, networks: list[nn.Module]) -> float:
    """Return the mean error rate of `networks` on the test set of `plan`."""
    test = plan.data.dataset.test
    device = plan.resources.hardware.device
    inputs = plan.data.input_kind(test.inputs).to(device)
    member_logits = []
    for network in networks:
        network.to(device).eval()
        member_logits.append(network(inputs).cpu())
    predicted_labels = torch.stack(member_logits).argmax(-1)
    is_wrong = predicted_labels != test.labels
    return is_wrong.double().mean().item()


def _count_flops_per_row(plan: ExperimentPlan) -> int:
    """Return the FLOPs of one forward and backward pass of a member of `plan`, on one row."""
    first_row = plan.data.dataset.train.inputs[:1]
    with FlopCounterMode(display=False) as counter:
        network = baselines.get_member_architecture(plan).build_network().eval()
        outputs = network(plan.data.input_kind(first_row))
        outputs.sum().backward()
    return counter.get_total_flops()
