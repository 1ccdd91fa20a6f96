"""A run with 1,000 classes against one with 10, and the savings and the cost of `teacher.top_k`."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np

from benchmarks.context import BenchmarkContext, BenchmarkResult
from benchmarks.scaling import measure_command

ROW_COUNT = 20_000
CLASS_COUNT = 1000
REFERENCE_CLASS_COUNT = 10
IMAGE_SHAPE = (8, 8, 3)
FEATURE_COUNT = 32
TEST_ROW_COUNT = 5000
BYTES_PER_MB = 1e6
#: The epochs are fixed, so that both runs take equally many steps. They are few, so that scoring weighs much.
RUN_OVERRIDES = ["data=arrays", "ensemble.size=3", "ensemble.epochs=2", "model.epochs=2"]
TOP_K_OVERRIDES = [
    "data=arrays",
    "net=mlp",
    "net.width=128",
    "net.depth=1",
    "control=false",
    "auxiliary.synthetic_rows=20000",
    "ensemble.size=3",
    "ensemble.epochs=4",
    "ensemble.holdout=0",
    "model.epochs=8",
]


def benchmark_many_classes(context: BenchmarkContext) -> Iterator[BenchmarkResult]:
    """Compare complete commands on `ROW_COUNT` small images that differ only in their number of classes."""
    usages = []
    for class_count in (REFERENCE_CLASS_COUNT, CLASS_COUNT):
        path = context.scratch_directory / f"images_{class_count}.npz"
        _write_images(path, class_count)
        overrides = [*context.base_overrides, *RUN_OVERRIDES, *context.user_overrides]
        usages.append(measure_command(context, *overrides, f"data.path={path.name}"))
    reference, usage = usages
    yield BenchmarkResult(
        workload=f"A run on {ROW_COUNT:,} images of {CLASS_COUNT:,} classes",
        baseline=f"{REFERENCE_CLASS_COUNT} classes",
        comparison=f"{usage.cpu_seconds / reference.cpu_seconds:.2f}× the CPU time, in {usage.peak_gb:.2f} GB",
        measurements=f"{usage.cpu_seconds:.0f} and {reference.cpu_seconds:.0f} CPU seconds; baseline {reference}",
    )


def benchmark_top_k(context: BenchmarkContext) -> Iterator[BenchmarkResult]:
    """Distill the same members with `teacher.top_k=auto` and with `null`, and compare the cache and the students."""
    path = context.scratch_directory / "clusters.npz"
    _write_clusters(path)
    context = replace(context, cache_directory=context.scratch_directory / "cache")

    sizes = []
    errors = []
    correlations = []
    for top_k in ("auto", "null"):
        initial_size = _measure_teacher_cache(context.cache_directory)
        overrides = [*TOP_K_OVERRIDES, f"data.path='{path}'", f"teacher.top_k={top_k}"]
        results = context.run_experiment(top_k, *overrides).results
        students = results.dropna(subset="repeat")
        sizes.append(_measure_teacher_cache(context.cache_directory) - initial_size)
        errors.append(100 * students["error"].mean())
        correlations.append(students["knowledge_spearman"].mean())

    yield BenchmarkResult(
        workload=f"`teacher.top_k=auto` with {CLASS_COUNT:,} classes",
        baseline="`null`",
        comparison=(
            f"1/{sizes[1] / sizes[0]:.0f} of the cache, {errors[0] - errors[1]:+.2f} points of error, "
            f"{correlations[0] - correlations[1]:+.3f} knowledge ρ"
        ),
        measurements=(
            f"{sizes[0]:.1f} and {sizes[1]:.1f} MB; {errors[0]:.2f}% and {errors[1]:.2f}%; "
            f"ρ {correlations[0]:.3f} and {correlations[1]:.3f}"
        ),
    )


def _measure_teacher_cache(cache_directory: Path) -> float:
    """Return the size, in MB, of the teacher's outputs and of its evaluations in `cache_directory`."""
    paths = [*cache_directory.glob("*/outputs/*/*"), *cache_directory.glob("*/teachers/*/*")]
    return sum(path.stat().st_size for path in paths) / BYTES_PER_MB


def _write_images(path: Path, class_count: int) -> None:
    """Write `ROW_COUNT` images to `path`, each a noisy copy of one of `class_count` random images."""
    generator = np.random.default_rng(0)
    labels = np.arange(ROW_COUNT) % class_count
    prototypes = generator.normal(128, 25, (class_count, *IMAGE_SHAPE))
    images = generator.normal(prototypes[labels], 45).clip(0, 255)
    np.savez(path, x_train=images.astype(np.uint8), y_train=labels)


def _write_clusters(path: Path) -> None:
    """Write training and test rows from `CLASS_COUNT` overlapping Gaussian clusters to `path`."""
    generator = np.random.default_rng(0)
    labels = np.arange(ROW_COUNT + TEST_ROW_COUNT) % CLASS_COUNT
    means = generator.normal(size=(CLASS_COUNT, FEATURE_COUNT))
    features = generator.normal(means[labels], 1.1).astype(np.float32)
    np.savez(
        path,
        x_train=features[:ROW_COUNT],
        y_train=labels[:ROW_COUNT],
        x_test=features[ROW_COUNT:],
        y_test=labels[ROW_COUNT:],
    )
