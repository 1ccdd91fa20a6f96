"""Layers that the built-in networks share, and functions that handle the dropout and the outputs of any network."""

import copy
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from end2_lightning.utils.errors import UserError
from end2_lightning.utils.named_inputs import Inputs

DROPOUT_CLASSES = (nn.Dropout, nn.Dropout1d, nn.Dropout2d)
# The keys under which the models of transformers and of torchvision return their outputs.
OUTPUT_KEYS = ("logits", "out")


class FullPrecisionHead(nn.Linear):
    """A last layer that ignores autocast, because the losses exponentiate its outputs. It maps [B, E] to [B, O]."""

    def forward(self, features: Tensor) -> Tensor:
        with torch.autocast(features.device.type, enabled=False):
            return super().forward(features.to(self.weight.dtype))


def check_image_shape(input_shape: Sequence[int]) -> None:
    """Raise `ValueError` unless `input_shape` is (C, H, W)."""
    if len(input_shape) != 3:
        raise ValueError(
            f"expected images of shape (C, H, W), got shape {tuple(input_shape)}; use net=mlp"
        )


def build_pooling(resolution: int) -> nn.Module:
    """Return 2×2 max pooling, or the identity if `resolution`, the shorter side of the feature maps, is below 2."""
    if resolution < 2:
        return nn.Identity()
    return nn.MaxPool2d(2)


class FixedDropoutMask(nn.Module):
    """Replaces the layer `dropout`. It samples one mask [1, ...] on its first call, and applies that to every row."""

    mask: Tensor | None

    def __init__(self, dropout: nn.Module) -> None:
        super().__init__()
        # A tuple is not registered as a submodule, so `eval` and `modules` do not reach the layer.
        self._unregistered_dropout = (dropout,)
        self.register_buffer("mask", None)

    def forward(self, features: Tensor) -> Tensor:
        if self.mask is None:
            (dropout,) = self._unregistered_dropout
            dropout.train()
            self.mask = dropout(features.new_ones(1, *features.shape[1:]))
        return features * self.mask


def has_dropout(network: nn.Module) -> bool:
    """Return whether `network` has a dropout layer with a probability above 0."""
    return any(isinstance(module, DROPOUT_CLASSES) and module.p > 0 for module in network.modules())


@torch.no_grad()
def fix_dropout_masks(network: nn.Module, example: Inputs, seed: int) -> nn.Module:
    """Return a copy of `network` for one pass of MC dropout. A row's outputs do not depend on the rest of its batch.

    Args:
        network: Any network. It is not modified.
        example: Encoded inputs [B, ...], whose forward pass determines the shapes of the masks.
        seed: The seed of the masks.

    Returns:
        A network in evaluation mode, in which each dropout layer is a `FixedDropoutMask`.
    """
    masked_network = copy.deepcopy(network).eval()
    for name, module in list(masked_network.named_modules()):
        if isinstance(module, DROPOUT_CLASSES):
            masked_network.set_submodule(name, FixedDropoutMask(module))
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        masked_network(example)
    return masked_network


def extract_logits(outputs: Any) -> Any:
    """Return the value under one of `OUTPUT_KEYS` if `outputs` is a mapping, and otherwise `outputs` itself."""
    if not isinstance(outputs, Mapping):
        return outputs
    for key in OUTPUT_KEYS:
        if key in outputs:
            return outputs[key]
    raise UserError(
        f"A network returned a dict with the keys {list(outputs)}; expected its outputs under the key 'logits'.",
        code="output_shape_mismatch",
    )


def move_classes_last(outputs: Tensor) -> Tensor:
    """Permute per-pixel `outputs` [B, K, H, W] to [B, H, W, K]. The shapes [B, K] and [B, T, K] are unchanged."""
    if outputs.ndim > 3:
        return outputs.movedim(1, -1)
    return outputs
