"""Knowledge uncertainty for training: a Dirichlet's in float32, and an ensemble's from a sample of its members."""

import torch
from torch import Tensor

# exp of this value is well above the smallest float32, also after a division by it.
MIN_LOG_CONCENTRATION = -30.0
# Added to a mutual information, so that its logarithm and the gradient of its square root are finite.
KNOWLEDGE_FLOOR = 1e-6


def compute_dirichlet_knowledge(log_mean: Tensor, log_precision: Tensor) -> Tensor:
    """Return a Dirichlet's mutual information [...], in a form that is accurate in float32.

    Total minus data uncertainty cancels at a large α₀. With g(x) = ψ(x + 1) − ln x, this computes instead

        I = Σ_k p_k · g(α_k) − g(α₀)

    Args:
        log_mean: ln p, [..., K].
        log_precision: ln α₀, [...].
    """
    log_alpha = log_mean + log_precision.unsqueeze(-1)
    class_terms = log_mean.exp() * _compute_digamma_excess(log_alpha)
    knowledge = class_terms.sum(-1) - _compute_digamma_excess(log_precision)
    return knowledge.clamp(min=0)


def _compute_digamma_excess(log_x: Tensor) -> Tensor:
    """Return g(x) = ψ(x + 1) − ln x from `log_x`. Below float64 that difference cancels, and is approximated.

    The approximation is within 2e-5. The recurrence gives ψ(x + 1) = ψ(y + ½) − 1 / (x + 1) − 1 / (x + 2)
    for y = x + 2½, and DeTemple's expansion gives ψ(y + ½) ≈ ln(y + 1 / (24 y) − 37 / (5760 y³)).
    """
    x = log_x.clamp(min=MIN_LOG_CONCENTRATION).exp()
    if x.dtype == torch.float64:
        return torch.digamma(x + 1) - x.log()
    inverse_y = (x + 2.5).reciprocal()
    correction = inverse_y * (1 / 24 - 37 / 5760 * inverse_y.square())
    log_ratio = torch.log1p((2.5 + correction) / x)
    return log_ratio - 1 / (x + 1) - 1 / (x + 2)


def estimate_ensemble_knowledge(probabilities: Tensor, member_count: int) -> Tensor:
    """Estimate an ensemble's mutual information from m of its M members, drawn without replacement.

    The entropy H_m of the mean of m members is too low, by about c · (1 / m − 1 / M). The jackknife finds c from
    H_(m−1), the mean entropy with one member left out:

        total = H_m + (m − 1) · (1 − m / M) · (H_m − H_(m−1))

    Args:
        probabilities: The sampled members' probabilities [..., m, K].
        member_count: M. The result is exact if m = M.

    Returns:
        The estimates [...].
    """
    sample_size = probabilities.shape[-2]
    total = _compute_entropy(probabilities.mean(-2))
    if 1 < sample_size < member_count:
        other_sums = probabilities.sum(-2, keepdim=True) - probabilities
        other_means = other_sums.clamp(min=0) / (sample_size - 1)
        reduced_total = _compute_entropy(other_means).mean(-1)
        factor = (sample_size - 1) * (1 - sample_size / member_count)
        total = total + factor * (total - reduced_total)
    data = _compute_entropy(probabilities).mean(-1)
    return (total - data).clamp(min=0)


def estimate_ensemble_moments(logits: Tensor, member_count: int) -> Tensor:
    """Return [I + `KNOWLEDGE_FLOOR`, p̄], [..., 1 + K], from the `logits` [..., m, K] of m of `member_count` members."""
    probabilities = logits.softmax(-1)
    knowledge = estimate_ensemble_knowledge(probabilities, member_count) + KNOWLEDGE_FLOOR
    return torch.cat([knowledge.unsqueeze(-1), probabilities.mean(-2)], -1)


def _compute_entropy(probabilities: Tensor) -> Tensor:
    return -torch.xlogy(probabilities, probabilities).sum(-1)


def compute_poisson_loss(predicted: Tensor, target: Tensor) -> Tensor:
    """Return (μ − y − y · ln(μ / y)) / 2 for the positive values μ in `predicted` and y in `target`.

    Near μ = y it equals (√μ − √y)². Unlike that, its gradient is linear in y, so noise in y does not bias μ.
    """
    return (predicted - target - target * (predicted / target).log()) / 2
