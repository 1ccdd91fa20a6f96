"""The input kind of image arrays."""

from dataclasses import dataclass
from functools import partial

import torch
from torch import Generator, Tensor

from end2_lightning.config import AugmentationConfig
from end2_lightning.data.arrays import ScaledArrayKind
from end2_lightning.data.augmentation import CORRUPTIONS, ImageAugmentation, corrupt_images
from end2_lightning.data.input_kind import CorruptedInputs, FeatureRanges
from end2_lightning.data.scaling import apply_scaling
from end2_lightning.data.sources import Source
from end2_lightning.data.synthetic_images import draw_blobs, overlay_images, warp_images
from end2_lightning.data.synthetic_rows import mix_inputs, synthesize_interleaved

MAX_CORRUPTION_STRENGTH = 5


@dataclass(frozen=True, eq=False)
class ImageKind(ScaledArrayKind):
    """Images [N, H, W, C], which are scaled by channel and passed to the network as [N, C, H, W].

    Attributes:
        stream: The value of `data.stream`, for the directories that are read with this input kind. It is not saved.
        worker_count: The value of `data.num_workers`. It is not saved.
    """

    stream: bool | None = None
    worker_count: int | None = None

    display_name = "images"
    modality = "image"
    shift_corruptions = {name: partial(corrupt_images, name) for name in CORRUPTIONS}  # noqa: RUF012

    def encode(self, raw: Tensor) -> Tensor:
        # The permuted view is channels-last in memory, the layout that convolutions run fastest in.
        images = raw.movedim(-1, -3)
        # Scaling follows the permutation, as onnxruntime is slow to broadcast along a last axis of size 3.
        channel_state = {}
        for name, value in self.state.items():
            channel_state[name] = value.view(*value.shape[:-3], -1, 1, 1)
        return apply_scaling(images, channel_state, self.scaling)

    def build_augmentation(self, config: AugmentationConfig) -> ImageAugmentation | None:
        transforms = config.get_enabled_transforms()
        if not transforms:
            return None
        view_count = config.views
        if transforms == ["flip"]:  # flipping has only two distinct views
            view_count = min(view_count, 2)
        return ImageAugmentation(config, view_count)

    def synthesise(
        self, inputs: Source, count: int, generator: Generator, near_share: float
    ) -> Tensor | Source:
        synthesizers = [mix_inputs, warp_images, overlay_images, warp_images, draw_blobs]
        return synthesize_interleaved(synthesizers, inputs.sample, count, generator)

    def corrupted(
        self, sample: Tensor, checks: FeatureRanges, generator: Generator
    ) -> CorruptedInputs:
        yield "heavy noise", corrupt_images("noise", sample, MAX_CORRUPTION_STRENGTH)
        yield "heavy blur", corrupt_images("blur", sample, MAX_CORRUPTION_STRENGTH)
        pixels = sample.flatten(1, 2)
        permutation = torch.randperm(pixels.shape[1], generator=generator)
        yield "pixels shuffled", pixels[:, permutation].view_as(sample)
