"""How the peak memory of a complete run scales with the number of images in a streamed directory."""

import shutil
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from PIL import Image

from benchmarks.context import BenchmarkContext, BenchmarkResult
from benchmarks.scaling import BYTES_PER_GB, ResourceUsage, measure_command

IMAGE_SIZE = 128
CLASS_COUNT = 10
#: An image is a random pattern of this resolution, enlarged to `IMAGE_SIZE`.
PATTERN_SIZE = 4
IMAGE_COUNTS = (1_200, 12_000)
# With small networks and one epoch, held pixels would dominate the memory.
RUN_OVERRIDES = [
    "data=images",
    "data.path=images",
    f"data.image_size={IMAGE_SIZE}",
    "data.stream=true",
    "data.num_workers=2",
    "net=mlp",
    "net.width=16",
    "ensemble.size=2",
    "ensemble.epochs=1",
    "model.epochs=1",
    "auxiliary.synthetic_rows=300",
    "control=false",
    "hydra.run.dir=run",
]


def benchmark_streaming(context: BenchmarkContext) -> Iterator[BenchmarkResult]:
    """Compare the peak memory of complete runs on `IMAGE_COUNTS` streamed images."""
    reference_count, image_count = IMAGE_COUNTS
    reference = _measure_run(context, reference_count)
    usage = _measure_run(context, image_count)
    decoded_gb = image_count * IMAGE_SIZE**2 * 3 / BYTES_PER_GB
    yield BenchmarkResult(
        workload=f"A run on {image_count:,} streamed images ({decoded_gb:.2f} GB decoded)",
        baseline=f"{reference_count:,}",
        comparison=f"{usage.peak_gb / reference.peak_gb:.2f}× the memory",
        measurements=f"{usage}; baseline {reference}",
    )


def _measure_run(context: BenchmarkContext, image_count: int) -> ResourceUsage:
    directory = context.scratch_directory / "images"
    _write_images(directory, image_count)
    usage = measure_command(
        context, *context.base_overrides, *RUN_OVERRIDES, *context.user_overrides
    )
    shutil.rmtree(directory)
    return usage


def _write_images(directory: Path, image_count: int) -> None:
    """Write `image_count` JPEG files to the class subdirectories of `directory`. Each class has a mean pattern."""
    generator = np.random.default_rng(0)
    class_patterns = generator.uniform(64, 192, (CLASS_COUNT, PATTERN_SIZE, PATTERN_SIZE, 3))
    for class_index, class_pattern in enumerate(class_patterns):
        class_directory = directory / f"class{class_index}"
        class_directory.mkdir(parents=True)
        for index in range(image_count // CLASS_COUNT):
            pattern = generator.normal(class_pattern, 60).clip(0, 255).astype(np.uint8)
            image = Image.fromarray(pattern).resize((IMAGE_SIZE, IMAGE_SIZE))
            image.save(class_directory / f"{index}.jpg")
