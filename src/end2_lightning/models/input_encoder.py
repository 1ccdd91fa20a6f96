"""`InputEncoder`, the part of `InputKind` that `Architecture` needs to build and run a network."""

from collections.abc import Mapping
from typing import Any, Protocol, Self

import torch

from end2_lightning.utils.named_inputs import Inputs


class InputEncoder(Protocol):
    """Encodes raw rows as a network's input. `InputKind` implements it."""

    @property
    def input_shape(self) -> Any:
        """The shape of one encoded row, or a dictionary of shapes if the network's input is `Named`."""

    @property
    def device(self) -> torch.device:
        """The device of the encoded rows."""

    def __call__(self, raw: Inputs) -> Inputs:
        """Encode the rows `raw` [B, ...] as the input of a network."""

    def make_dummy_batch(self, row_count: int) -> Inputs:
        """Return an encoded dummy batch of `row_count` rows."""

    def adapt_to_network(self, spec: Mapping[str, Any], key: str = "net") -> Self:
        """Return the encoder for the network that `spec` describes. `key` is its config key, for errors."""

    def to(self, device: torch.device) -> Self:
        """Return the encoder for a network on `device`."""

    def get_chunk_size(self, device: torch.device = ...) -> int:
        """Return the number of rows that a network on `device` should receive in one call."""
