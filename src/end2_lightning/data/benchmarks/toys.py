"""The two toy datasets.

The spiral (Malinin et al., 2020) has three noisy arms in the plane, with a distant ring as auxiliary and OOD data.
The cubic is the regression of Lakshminarayanan, Pritzel and Blundell (2017): y = x³ + N(0, 3²) on [−4, 4].
"""

import math
from pathlib import Path

import torch
from torch import Generator, Tensor

from end2_lightning.config import BaseDataConfig
from end2_lightning.data.dataset import AuxiliarySet, Dataset, Labelled
from end2_lightning.data.splitting import resolve_row_count
from end2_lightning.utils.seeds import create_generator

#: The default number of points in a spiral arm, an OOD set, an auxiliary set, and the cubic's test set.
POINT_COUNT = 1000

ARM_COUNT = 3
SPIRAL_MAX_ANGLE = 6 * math.pi
SPIRAL_NOISE_SCALE = 0.25
SPIRAL_NOISE_EXPONENT = 1.5
SPIRAL_MAP_EXTENT = 2000.0
RING_RADIUS = 800
RING_NOISE_STD = 100

CUBIC_TRAINING_POINTS = 20
CUBIC_TRAINING_EXTENT = 4.0
CUBIC_OOD_EXTENT = 6.0
CUBIC_NOISE_STD = 3


def draw_spiral(count: int, generator: Generator) -> Labelled:
    """Draw `count` points [count, 2] on the spiral from `generator`, each labeled by its arm."""
    labels = torch.arange(count) % ARM_COUNT
    uniforms = torch.rand(count, 1, generator=generator, dtype=torch.float64)
    arm_angles = SPIRAL_MAX_ANGLE * uniforms.sqrt()
    angles = arm_angles + 2 * math.pi * labels.unsqueeze(1) / ARM_COUNT
    directions = torch.cat([-angles.cos(), angles.sin()], 1)
    noise = torch.randn(count, 2, generator=generator, dtype=torch.float64)
    radii = arm_angles**2
    noise_std = SPIRAL_NOISE_SCALE * arm_angles**SPIRAL_NOISE_EXPONENT
    points = radii * directions + noise_std * noise
    return Labelled(points.float(), labels)


def draw_ring(count: int, generator: Generator) -> Tensor:
    """Draw `count` points [count, 2] from `generator`, on a ring far outside the spiral."""
    angles = 2 * math.pi * torch.rand(count, 1, generator=generator, dtype=torch.float64)
    directions = torch.cat([angles.cos(), angles.sin()], 1)
    noise = torch.randn(count, 2, generator=generator, dtype=torch.float64)
    points = RING_RADIUS * directions + RING_NOISE_STD * noise
    return points.float()


def load_spiral(config: BaseDataConfig, data_directory: Path) -> Dataset:
    """Generate the spiral with the sizes and the seed in `config`. `data_directory` is unused."""
    seed = config.seed
    default_size = ARM_COUNT * POINT_COUNT
    train_size = config.train_size if config.train_size else default_size
    validation_size, test_size = _resolve_held_out_sizes(config, default_size)
    return Dataset(
        classes=list(range(ARM_COUNT)),
        train=draw_spiral(train_size, create_generator(seed, "train")),
        validation=draw_spiral(validation_size, create_generator(seed, "validation")),
        test=draw_spiral(test_size, create_generator(seed, "test")),
        ood=draw_ring(POINT_COUNT, create_generator(seed, "ood")),
        ood_name="ring",
        load_auxiliary=lambda: AuxiliarySet.from_generator("ring", POINT_COUNT, draw_ring, seed),
        map_extent=SPIRAL_MAP_EXTENT,
    )


def draw_cubic(count: int, generator: Generator) -> Labelled:
    """Draw `count` inputs [count, 1] in [−4, 4] from `generator`, with noisy targets on the cubic."""
    x = CUBIC_TRAINING_EXTENT * _draw_signed_uniform(count, generator)
    noise = torch.randn(count, generator=generator, dtype=torch.float64)
    return Labelled(x, x[:, 0] ** 3 + CUBIC_NOISE_STD * noise)


def draw_line(count: int, generator: Generator) -> Tensor:
    """Draw `count` inputs [count, 1] in [−6, 6] from `generator`."""
    return CUBIC_OOD_EXTENT * _draw_signed_uniform(count, generator)


def load_cubic(config: BaseDataConfig, data_directory: Path) -> Dataset:
    """Generate the cubic with the sizes and the seed in `config`. `data_directory` is unused."""
    seed = config.seed
    train_size = config.train_size if config.train_size else CUBIC_TRAINING_POINTS
    validation_size, test_size = _resolve_held_out_sizes(config, POINT_COUNT)

    # Magnitudes from 0 to 6 are mapped onto those from 4 to 6.
    line = draw_line(POINT_COUNT, create_generator(seed, "ood"))
    compression = 1 - CUBIC_TRAINING_EXTENT / CUBIC_OOD_EXTENT
    ood_inputs = line.sign() * (CUBIC_TRAINING_EXTENT + line.abs() * compression)
    return Dataset(
        classes=[],
        train=draw_cubic(train_size, create_generator(seed, "train")),
        validation=draw_cubic(validation_size, create_generator(seed, "validation")),
        test=draw_cubic(test_size, create_generator(seed, "test")),
        ood=ood_inputs,
        ood_name="beyond ±4",
        load_auxiliary=lambda: AuxiliarySet.from_generator("line", POINT_COUNT, draw_line, seed),
        map_extent=CUBIC_OOD_EXTENT,
    )


def _draw_signed_uniform(count: int, generator: Generator) -> Tensor:
    """Draw values [count, 1] in [−1, 1]."""
    return 2 * torch.rand(count, 1, generator=generator, dtype=torch.float64) - 1


def _resolve_held_out_sizes(config: BaseDataConfig, default_size: int) -> tuple[int, int]:
    """Return the validation and test row counts, by default 0 and `default_size`. A float is a fraction of it."""
    validation_size = 0
    if config.validation_size:
        validation_size = resolve_row_count(config.validation_size, default_size)
    test_size = default_size
    if config.test_size:
        test_size = resolve_row_count(config.test_size, default_size)
    return validation_size, test_size
