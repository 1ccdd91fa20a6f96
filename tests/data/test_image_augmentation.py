"""Image augmentation and image corruptions."""

import numpy as np
import pytest
import torch
from torch.nn import functional

from end2_lightning.config import AugmentationConfig
from end2_lightning.data.augmentation import CORRUPTIONS, FLIP, ImageAugmentation, corrupt_images

AUGMENTATION = ImageAugmentation(AugmentationConfig(flip=True), view_count=2)


def test_apply_params_shifts_with_reflection_and_flips():
    images = torch.arange(2 * 5 * 6 * 3).view(2, 5, 6, 3)
    shift_params = [0.0, 1, -2, 0]
    flip_params = [1.0, 0, 0, 0]
    params = AUGMENTATION.upload_params(torch.tensor([shift_params, flip_params]), images.device)

    shifted, flipped = AUGMENTATION.apply_params(images[[1, 0]], params)

    padded = np.pad(images[1], [(2, 2), (2, 2), (0, 0)], "reflect")
    assert np.array_equal(shifted, padded[3:8, 0:6])
    assert torch.equal(flipped, images[0].flip(1))


def test_flip_alternates_between_views():
    first_flips = AUGMENTATION.draw_params(50, view_index=0, seed=0)[:, FLIP]
    second_flips = AUGMENTATION.draw_params(50, view_index=1, seed=0)[:, FLIP]
    assert (first_flips + second_flips == 1).all()


@pytest.mark.parametrize("name", CORRUPTIONS)
def test_corruption_distance_increases_with_strength(name):
    coarse_images = torch.rand(8, 3, 3, 3, generator=torch.Generator().manual_seed(0))
    smooth_images = functional.interpolate(coarse_images, 32, mode="bilinear")
    images = (255 * smooth_images).movedim(1, -1).byte()

    distances = []
    for strength in range(6):
        corrupted = corrupt_images(name, images, strength).float()
        distances.append((corrupted - images).abs().mean().item())

    assert distances[0] == 0
    assert distances == sorted(set(distances))
