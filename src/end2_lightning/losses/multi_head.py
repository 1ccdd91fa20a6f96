"""Multi-head distillation, a baseline in which one network body has an output head for each member."""

import torch
from torch import Tensor

from end2_lightning.losses import categorical
from end2_lightning.losses.method import Method
from end2_lightning.losses.prediction import Prediction


class MultiHeadLoss(Method):
    """Distills member h into head h. The H heads then predict as an ensemble (`model=multi_head`).

    The network has (H + 1) · K outputs: shared logits z₀, and a residual z_h for each head. A student that is
    initialized from a member therefore starts with every head near that member. With member logits φ [N, M, K] and
    temperature τ:

        targets = softmax(φ_h / τ) for each head           [N, H · K]
        loss = τ² · mean_h KL(targets_h ‖ softmax((z₀ + z_h) / τ))

    If H > M, head h learns member h mod M. If H < M, it learns the mean of members h, h + H, h + 2H and so on.

    Args:
        heads: The number of heads H.

    Reference:
        Tran et al. (2020), "Hydra: Preserving Ensemble Diversity for Model Distillation".
    """

    family = "end2"
    uses_temperature = True

    def __init__(self, heads: int = 5) -> None:
        if heads < 1:
            raise ValueError(f"heads must be at least 1, got {heads}")
        self.heads = heads

    def output_size(self, classes: int) -> int:
        return (self.heads + 1) * classes

    def compute_head_logits(self, outputs: Tensor) -> Tensor:
        """Convert `outputs` [..., (H + 1) · K] to the logits of each head, [..., H, K]."""
        blocks = outputs.unflatten(-1, (self.heads + 1, -1))
        shared_logits = blocks[..., :1, :]
        residuals = blocks[..., 1:, :]
        return shared_logits + residuals

    def targets(self, teacher: Tensor, temperature: float) -> Tensor:
        member_count = teacher.shape[1]
        head_targets = []
        for head_index in range(self.heads):
            first_member = head_index % member_count
            member_logits = teacher[:, first_member :: self.heads]
            head_targets.append(categorical.compute_mean_probabilities(member_logits, temperature))
        return torch.cat(head_targets, -1)

    def loss(self, outputs: Tensor, targets: Tensor, temperature: float) -> Tensor:
        scaled_logits = self.compute_head_logits(outputs) / temperature
        head_targets = targets.unflatten(-1, (self.heads, -1))
        log_probabilities = scaled_logits.log_softmax(-1)
        head_losses = categorical.compute_categorical_kl(head_targets, log_probabilities)
        return temperature**2 * head_losses.mean(-1)

    def predict(self, outputs: Tensor) -> Prediction:
        return categorical.predict_ensemble(self.compute_head_logits(outputs))
