"""Synthesize auxiliary images from the training images.

Each synthesizer takes `sample_batch`, which returns a new random batch [B, H, W, C] of training images as floats, and
returns a batch of the same shape.
"""

import math
from collections.abc import Iterator

import numpy as np
import torch
from torch import Generator, Tensor
from torch.nn import functional

from end2_lightning.data.sources import Source
from end2_lightning.data.synthetic_rows import BatchSampler, draw_uniform, mix_inputs

PHOTOS_PER_DRAW = 8
# The strength of `warp_images` is at least this. A uniform draw is raised to the exponent, which favors mild warps.
MIN_WARP_STRENGTH = 0.1
WARP_STRENGTH_EXPONENT = 3
# The ranges of `warp_images` at full strength.
ZOOM_OFFSET_RANGE = (-0.6, 0.2)
AFFINE_JITTER_STD = 0.15
# The resolution of the random field of `draw_blobs`, and the ranges of its sigmoid.
BLOB_GRID_SIZE = 6
BLOB_SHARPNESS_RANGE = (2, 10)
BLOB_THRESHOLD_RANGE = (-0.3, 1)
# The ranges of the rectangle of `paste_patches`, as fractions of the image's side.
PATCH_CENTER_RANGE = (0.2, 0.8)
PATCH_RADIUS_RANGE = (0.2, 0.45)


def overlay_images(sample_batch: BatchSampler, generator: Generator) -> Tensor:
    """Return the pixelwise maximum of three batches from `sample_batch`."""
    first = sample_batch()
    second = sample_batch()
    third = sample_batch()
    return torch.maximum(first, torch.maximum(second, third))


def warp_images(sample_batch: BatchSampler, generator: Generator) -> Tensor:
    """Apply a random affine transform to each image of a batch from `sample_batch`.

    Most transforms are mild: members agree on their training images, and begin to disagree close to them.
    """
    images = sample_batch().movedim(-1, 1)
    uniforms = torch.rand(len(images), 1, generator=generator)
    strengths = MIN_WARP_STRENGTH + (1 - MIN_WARP_STRENGTH) * uniforms**WARP_STRENGTH_EXPONENT

    angles = math.pi * strengths * draw_uniform(strengths, -1, 1, generator)
    cos = angles.cos()
    sin = angles.sin()
    zero = 0 * angles
    rotations = torch.cat([cos, -sin, zero, sin, cos, zero], 1)
    zooms = 1 + strengths * draw_uniform(strengths, *ZOOM_OFFSET_RANGE, generator)
    noise = torch.randn(rotations.shape, generator=generator)
    jitter = AFFINE_JITTER_STD * strengths.sqrt() * noise
    matrices = (zooms * rotations + jitter).view(-1, 2, 3)

    grid = functional.affine_grid(matrices.to(images), list(images.shape), align_corners=False)
    warped = functional.grid_sample(images, grid, padding_mode="border", align_corners=False)
    return warped.movedim(1, -1)


def draw_blobs(sample_batch: BatchSampler, generator: Generator) -> Tensor:
    """Return smooth random blobs with the shape and the value range of a batch from `sample_batch`."""
    images = sample_batch()
    image_count, height, width, channel_count = images.shape
    noise = torch.randn(
        image_count, channel_count, BLOB_GRID_SIZE, BLOB_GRID_SIZE, generator=generator
    )
    field = functional.interpolate(noise, (height, width), mode="bicubic").movedim(1, -1)
    sharpness = draw_uniform(images, *BLOB_SHARPNESS_RANGE, generator)
    thresholds = draw_uniform(images, *BLOB_THRESHOLD_RANGE, generator)
    intensities = torch.sigmoid(sharpness * (field - thresholds))
    value_range = images.max() - images.min()
    return images.min() + intensities * value_range


def paste_patches(sample_batch: BatchSampler, generator: Generator) -> Tensor:
    """Paste a random rectangle of one batch from `sample_batch` over another, as in CutMix (Yun et al., 2019)."""
    images = sample_batch()
    is_inside = torch.ones(*images.shape[:3], 1, dtype=torch.bool)
    for axis in (1, 2):
        broadcast_shape = [1] * images.ndim
        broadcast_shape[axis] = -1
        coordinates = torch.linspace(0, 1, images.shape[axis]).view(broadcast_shape)
        centers = draw_uniform(images, *PATCH_CENTER_RANGE, generator)
        radii = draw_uniform(images, *PATCH_RADIUS_RANGE, generator)
        is_inside &= (coordinates - centers).abs() < radii
    return torch.where(is_inside, sample_batch(), images)


def synthesize_photos(inputs: Source, count: int, seed: int) -> Iterator[np.ndarray]:
    """Yield synthetic images in small chunks, so that they need not fit in memory.

    Args:
        inputs: The training images [N, H, W, C]. If they are integers, the results are uint8.
        count: The total number of images.
        seed: The seed of all randomness.
    """
    generator = torch.Generator().manual_seed(seed)
    synthesizers = (warp_images, mix_inputs, paste_patches, warp_images)

    def sample_batch() -> Tensor:
        indices = torch.randint(len(inputs), (PHOTOS_PER_DRAW,), generator=generator)
        return inputs[indices].float()

    remaining_count = count
    while remaining_count > 0:
        batches = [synthesize(sample_batch, generator) for synthesize in synthesizers]
        images = torch.stack(batches, 1).flatten(0, 1)[:remaining_count]
        remaining_count -= len(images)
        if not inputs[:1].is_floating_point():
            images = images.round().clamp(0, 255).byte()
        yield images.numpy()
