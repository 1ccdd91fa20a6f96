"""The network of the CIFAR speed runs, which `recipe=gpu` and `recipe=gpu_large` train."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional

from end2_lightning.models.convnet import (
    WHITENING_KERNEL_SIZE,
    build_batch_norm,
    build_convolution,
    build_whitening,
    fit_whitening,
)
from end2_lightning.models.layers import FullPrecisionHead, build_pooling, check_image_shape

# Adam's steps have a fixed size, so this factor sets the head's effective learning rate.
FEATURE_SCALE = 1 / 16
# The learning rate of the batch norm biases, as a multiple of `lr`.
BIAS_RATE_FACTOR = 4.0


class SpeedrunNet(nn.Module):
    """`ConvNet` with GELU, faster biases and an optional residual connection in each block.

    It maps images [B, C, H, W] to outputs [B, O].

    Args:
        input_shape: (C, H, W).
        output_size: O.
        widths: The number of channels of each block. A block halves the resolution.
        residual: Whether a block has three convolutions, with a shortcut around the last two, instead of two.

    Reference:
        Jordan (2024), "94% on CIFAR-10 in 3.29 Seconds on a Single GPU".

    >>> SpeedrunNet((3, 32, 32), output_size=10, widths=(32, 32))(torch.randn(2, 3, 32, 32)).shape
    torch.Size([2, 10])
    """

    #: Each image has about a thousand patches, so few images determine the whitening.
    preparation_row_count = 500

    def __init__(
        self,
        input_shape: Sequence[int],
        output_size: int,
        widths: Sequence[int] = (64, 256, 256),
        residual: bool = False,
    ) -> None:
        super().__init__()
        check_image_shape(input_shape)
        if not widths or min(widths) < 1:
            raise ValueError(f"widths must be a non-empty list of positive integers, got {widths}")

        self.whiten = build_whitening(input_shape[0])
        channel_count = self.whiten.out_channels
        resolution = min(input_shape[1:]) - WHITENING_KERNEL_SIZE + 1
        self.blocks = nn.Sequential()
        for width in widths:
            self.blocks.append(_Block(channel_count, width, resolution, residual))
            channel_count = width
            resolution //= 2
        self.head = FullPrecisionHead(channel_count, output_size)
        self.to(memory_format=torch.channels_last)

    def prepare(self, sample: Tensor) -> None:
        """Fit the whitening filters to the training images in `sample` [N, C, H, W]."""
        fit_whitening(self.whiten, sample)

    def forward(self, images: Tensor) -> Tensor:
        feature_maps = functional.gelu(self.whiten(images))
        feature_maps = self.blocks(feature_maps)
        pooled_maps = functional.max_pool2d(feature_maps, feature_maps.shape[2:])
        features = pooled_maps.flatten(1).to(images.dtype)  # [B, widths[-1]]
        return self.head(features * FEATURE_SCALE)


class _Block(nn.Module):
    """Maps [B, input_channels, H, W] to [B, width, H / 2, W / 2], where `resolution` is the smaller of H and W."""

    def __init__(self, input_channels: int, width: int, resolution: int, residual: bool) -> None:
        super().__init__()
        self.residual = residual
        self.reduction = nn.Sequential(
            build_convolution(input_channels, width),
            build_pooling(resolution),
            *_build_activation(width),
        )
        self.body = nn.Sequential()
        for _ in range(2 if residual else 1):
            self.body.append(build_convolution(width, width))
            self.body.extend(_build_activation(width))

    def forward(self, feature_maps: Tensor) -> Tensor:
        reduced_maps = self.reduction(feature_maps)
        outputs = self.body(reduced_maps)
        if self.residual:
            return reduced_maps + outputs
        return outputs


def _build_activation(channel_count: int) -> list[nn.Module]:
    """Build a batch norm and a GELU."""
    batch_norm = build_batch_norm(channel_count)
    batch_norm.bias.rate_factor = BIAS_RATE_FACTOR  # type: ignore[attr-defined]
    return [batch_norm, nn.GELU()]
