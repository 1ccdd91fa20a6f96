"""`BatchedModels`, the interface through which every network is trained. Its leading tensor axis indexes R models."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from end2_lightning.models.protocols import SupportsPenalty
from end2_lightning.utils.named_inputs import Inputs

#: The state dict of one network.
Weights = dict[str, Tensor]

# The value that `torch.nn.utils.clip_grad_norm_` adds to a norm.
CLIP_EPSILON = 1e-6


class BatchedModels(nn.Module, ABC):
    """R independent networks that train in one step. It maps inputs [R, B, ...] to outputs [R, B, O].

    No operation mixes the models, so each learns what it would learn if it were trained separately.

    Args:
        model_count: R.
    """

    def __init__(self, model_count: int) -> None:
        super().__init__()
        self.model_count = model_count

    @abstractmethod
    def seed_dropout(self, seeds: Sequence[int]) -> None:
        """Seed the dropout masks of each network with the corresponding element of `seeds`."""

    @abstractmethod
    def get_model_weights(self) -> list[Weights]:
        """Return the state dict of each network, with the keys and shapes of the unbatched module."""

    def compute_penalty(self) -> Tensor | float:
        """Return the sum of the networks' regularization terms, which the config key `sparsity` weights."""
        return 0.0

    @property
    def dropout_generators(self) -> Sequence[torch.Generator]:
        """The generators of the dropout masks, if they are not the device's default. `seed_dropout` reseeds them."""
        return ()

    def clip_gradients(self, max_norm: float | None) -> Tensor:
        """Clip the gradient of each network to `max_norm`, unless that is None, and return the norms [R] before.

        The first axis of every parameter must index the models.
        """
        gradients = []
        for parameter in self.parameters():
            if parameter.grad is not None:
                gradients.append(parameter.grad.view(self.model_count, -1))

        parameter_norms = [torch.linalg.vector_norm(gradient, dim=1) for gradient in gradients]
        model_norms = torch.stack(parameter_norms).norm(dim=0)
        if max_norm is None:
            return model_norms
        scales = max_norm / (model_norms + CLIP_EPSILON)
        scales = scales.clamp(max=1).unsqueeze(1)  # [R, 1]
        # Most steps need no clipping. On a GPU, this test would synchronize the device.
        if scales.is_cpu and scales.eq(1).all():
            return model_norms
        for gradient in gradients:
            gradient.mul_(scales)
        return model_norms


class SingleModelAdapter(BatchedModels):
    """Presents any `network` as a batch of one model. It maps inputs [1, B, ...] to outputs [1, B, O]."""

    def __init__(self, network: nn.Module) -> None:
        super().__init__(model_count=1)
        self.network = network

    def forward(self, inputs: Inputs) -> Tensor:
        outputs = self.network(inputs[0])
        return outputs.unsqueeze(0)

    def seed_dropout(self, seeds: Sequence[int]) -> None:
        torch.manual_seed(seeds[0])

    def get_model_weights(self) -> list[Weights]:
        return [self.network.state_dict()]

    def compute_penalty(self) -> Tensor | float:
        if isinstance(self.network, SupportsPenalty):
            return self.network.compute_penalty()
        return 0.0

    def clip_gradients(self, max_norm: float | None) -> Tensor:
        gradients = []
        for parameter in self.parameters():
            gradient = parameter.grad
            if gradient is not None:
                gradients.append(gradient.coalesce().values() if gradient.is_sparse else gradient)
        norm = nn.utils.get_total_norm(gradients)
        if max_norm is not None:
            nn.utils.clip_grads_with_norm_(self.parameters(), max_norm, norm)
        return norm.reshape(1)
