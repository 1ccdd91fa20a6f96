"""ResNet-18 for small images."""

from collections.abc import Sequence

import torch
from torch import nn
from torchvision.models.resnet import BasicBlock, ResNet

from end2_lightning.models.layers import FullPrecisionHead, check_image_shape

BLOCK_COUNTS = (2, 2, 2, 2)
STEM_WIDTH = 64
FEATURE_COUNT = 512


class ResNet18(ResNet):
    """torchvision's ResNet-18, with a 3×3 first convolution and no initial pooling, as is usual for CIFAR.

    It maps images [B, C, H, W] to outputs [B, O].

    Args:
        input_shape: (C, H, W).
        output_size: O.
        dropout: The dropout probability before the last layer.

    Reference:
        He et al. (2016), "Deep Residual Learning for Image Recognition".
    """

    def __init__(self, input_shape: Sequence[int], output_size: int, dropout: float = 0.0) -> None:
        check_image_shape(input_shape)
        super().__init__(BasicBlock, list(BLOCK_COUNTS))
        self.conv1 = nn.Conv2d(input_shape[0], STEM_WIDTH, 3, padding=1, bias=False)
        self.maxpool = nn.Identity()
        self.fc = nn.Sequential(
            nn.Dropout(dropout),
            FullPrecisionHead(FEATURE_COUNT, output_size),
        )
        self.to(memory_format=torch.channels_last)
