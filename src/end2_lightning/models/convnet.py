"""Convolutional networks for small images: a fast `ConvNet`, and the `VGG16` of the published EnD² experiments."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional

from end2_lightning.models.layers import FullPrecisionHead, build_pooling, check_image_shape

# Max-pooled features are large. Without this factor, the first updates of the head overshoot.
FEATURE_SCALE = 1 / 3
WHITENING_KERNEL_SIZE = 2
# Added to each eigenvalue of the patch covariance, so that whitening does not amplify noise.
WHITENING_EPSILON = 5e-4
BATCH_NORM_MOMENTUM = 0.4

VGG16_BLOCK_WIDTHS = (
    (64, 64),
    (128, 128),
    (256, 256, 256),
    (512, 512, 512),
    (512, 512, 512),
)
VGG16_DENSE_WIDTH = 512
VGG16_NEGATIVE_SLOPE = 0.1


class ConvNet(nn.Module):
    """A frozen whitening convolution, convolutional blocks and global max pooling. It trains in a few epochs.

    It maps images [B, C, H, W] to outputs [B, O].

    Args:
        input_shape: (C, H, W).
        output_size: O.
        widths: The number of channels of each block. A block has two convolutions, and halves the resolution.
        dropout: The dropout probability after each block.

    Reference:
        Jordan (2024), "94% on CIFAR-10 in 3.29 Seconds on a Single GPU".

    >>> ConvNet((3, 32, 32), output_size=10, widths=(32, 32))(torch.randn(2, 3, 32, 32)).shape
    torch.Size([2, 10])
    """

    def __init__(
        self,
        input_shape: Sequence[int],
        output_size: int,
        widths: Sequence[int] = (64, 128, 128),
        dropout: float = 0.0,
    ) -> None:
        super().__init__()
        check_image_shape(input_shape)
        if not widths or min(widths) < 1:
            raise ValueError(f"widths must be a non-empty list of positive integers, got {widths}")

        image_channels, image_height, image_width = input_shape
        self.whiten = build_whitening(image_channels)
        channel_count = self.whiten.out_channels

        resolution = min(image_height, image_width) - WHITENING_KERNEL_SIZE + 1
        layers: list[nn.Module] = []
        for width in widths:
            layers += [
                build_convolution(channel_count, width),
                build_pooling(resolution),
                build_batch_norm(width),
                nn.ReLU(inplace=True),
                build_convolution(width, width),
                build_batch_norm(width),
                nn.ReLU(inplace=True),
                nn.Dropout(dropout),
            ]
            channel_count = width
            resolution //= 2
        self.blocks = nn.Sequential(*layers)
        self.head = FullPrecisionHead(channel_count, output_size)
        self.to(memory_format=torch.channels_last)

    def prepare(self, sample: Tensor) -> None:
        """Fit the whitening filters to the training images in `sample` [N, C, H, W]."""
        fit_whitening(self.whiten, sample)

    def forward(self, images: Tensor) -> Tensor:
        feature_maps = self.whiten(images).relu_()
        feature_maps = self.blocks(feature_maps)
        pooled_maps = functional.max_pool2d(feature_maps, feature_maps.shape[2:])
        features = pooled_maps.flatten(1).to(images.dtype)  # [B, widths[-1]]
        return self.head(features * FEATURE_SCALE)


def build_whitening(image_channels: int) -> nn.Conv2d:
    """Build a frozen convolution with one filter for each eigenvector of a patch, and one for its negative."""
    filter_count = 2 * image_channels * WHITENING_KERNEL_SIZE**2
    convolution = nn.Conv2d(image_channels, filter_count, WHITENING_KERNEL_SIZE, bias=False)
    return convolution.requires_grad_(False)


@torch.no_grad()
def fit_whitening(convolution: nn.Conv2d, sample: Tensor) -> None:
    """Fit `convolution`, from `build_whitening`, to the patches of the images in `sample` [N, C, H, W]."""
    patches = functional.unfold(sample, WHITENING_KERNEL_SIZE)
    patches = patches.transpose(1, 2).flatten(0, 1)  # [patch_count, 4C]
    covariance = patches.T @ patches / len(patches)
    eigenvalues, eigenvectors = torch.linalg.eigh(covariance)
    whitening_matrix = eigenvectors / (eigenvalues + WHITENING_EPSILON).sqrt()
    filters = whitening_matrix.T.reshape(
        -1, sample.shape[1], WHITENING_KERNEL_SIZE, WHITENING_KERNEL_SIZE
    )
    convolution.weight.copy_(torch.cat([filters, -filters]))


def build_convolution(input_channels: int, output_channels: int) -> nn.Conv2d:
    """Build a 3×3 convolution whose first `input_channels` filters are initialized to the identity."""
    convolution = nn.Conv2d(input_channels, output_channels, 3, padding=1, bias=False)
    nn.init.dirac_(convolution.weight.data[:input_channels])
    return convolution


def build_batch_norm(channel_count: int) -> nn.BatchNorm2d:
    """Build a batch norm with a frozen scale."""
    batch_norm = nn.BatchNorm2d(channel_count, momentum=BATCH_NORM_MOMENTUM)
    batch_norm.weight.requires_grad_(False)
    return batch_norm


class VGG16(nn.Module):
    """13 convolutions and one dense layer, each followed by LeakyReLU and batch norm.

    It maps images [B, C, H, W] to outputs [B, O].

    Args:
        input_shape: (C, H, W).
        output_size: O.
        dropout: The dropout probability within each block, and before and after the dense layer.

    Reference:
        Liiv, Lennelöv and Norén (2021), the reproduction of "Ensemble Distribution Distillation".
    """

    def __init__(self, input_shape: Sequence[int], output_size: int, dropout: float = 0.5) -> None:
        super().__init__()
        check_image_shape(input_shape)
        channel_count, height, width = input_shape

        layers: list[nn.Module] = []
        for block_widths in VGG16_BLOCK_WIDTHS:
            resolution = min(height, width)
            layers += _build_vgg_block(channel_count, block_widths, resolution, dropout)
            channel_count = block_widths[-1]
            if resolution >= 2:
                height //= 2
                width //= 2
        self.body = nn.Sequential(
            *layers,
            nn.Flatten(),
            nn.Dropout(dropout),
            nn.Linear(channel_count * height * width, VGG16_DENSE_WIDTH),
            nn.LeakyReLU(VGG16_NEGATIVE_SLOPE),
            nn.BatchNorm1d(VGG16_DENSE_WIDTH),
            nn.Dropout(dropout),
        )
        self.head = FullPrecisionHead(VGG16_DENSE_WIDTH, output_size)

        for layer in self.modules():
            if isinstance(layer, nn.Conv2d | nn.Linear) and layer.bias is not None:
                nn.init.kaiming_normal_(layer.weight, nonlinearity="relu")
                nn.init.zeros_(layer.bias)
        self.to(memory_format=torch.channels_last)

    def forward(self, images: Tensor) -> Tensor:
        features = self.body(images)  # [B, VGG16_DENSE_WIDTH]
        return self.head(features)


def _build_vgg_block(
    channel_count: int, widths: Sequence[int], resolution: int, dropout: float
) -> list[nn.Module]:
    """Build one convolution for each of `widths`, with dropout between them and pooling after the last."""
    layers: list[nn.Module] = []
    for width in widths:
        if layers:
            layers.append(nn.Dropout(dropout))
        layers.append(nn.Conv2d(channel_count, width, 3, padding=1))
        layers.append(nn.LeakyReLU(VGG16_NEGATIVE_SLOPE))
        layers.append(nn.BatchNorm2d(width))
        channel_count = width
    layers.append(build_pooling(resolution))
    return layers
