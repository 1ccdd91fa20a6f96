"""Gaussian and Student-t predictions: ensemble moments, likelihoods, prediction intervals and the CRPS."""

import math

import numpy as np
import torch
from scipy import special
from torch import Tensor

from end2_lightning.losses.prediction import Prediction

# No method predicts a Student-t with fewer degrees of freedom.
MIN_DEGREES_OF_FREEDOM = 3
# A smaller variance of the members' means is the rounding error of identical members.
MIN_KNOWLEDGE_VARIANCE = 1e-24


def predict_single(moments: Tensor) -> Prediction:
    """Return the prediction of one network from `moments` [..., 2], its mean and its variance."""
    return Prediction(
        mean=moments[..., :1].double(),
        total=moments[..., 1].double(),
    )


def predict_ensemble(moments: Tensor) -> Prediction:
    """Return the moments of an ensemble's Gaussian mixture, from each member's mean and variance [..., M, 2].

    The data variance is mean_m σ_m², and the knowledge variance is mean_m (μ_m − μ̄)². The equivalent E[μ²] − E[μ]²
    would lose precision by cancellation.
    """
    means, variances = moments.double().unbind(-1)
    mean = means.mean(-1, keepdim=True)
    data = variances.mean(-1)
    knowledge = (means - mean).square().mean(-1)
    knowledge = knowledge.masked_fill(knowledge < MIN_KNOWLEDGE_VARIANCE, 0)
    return Prediction(mean=mean, total=data + knowledge, data=data, knowledge=knowledge)


def compute_gaussian_nll(mean: Tensor, variance: Tensor, targets: Tensor) -> Tensor:
    """Return the negative log likelihood of `targets` under N(`mean`, `variance`), elementwise."""
    log_normalizer = (2 * math.pi * variance).log()
    squared_z_scores = (targets - mean).square() / variance
    return 0.5 * (log_normalizer + squared_z_scores)


def compute_student_t_nll(
    mean: Tensor, variance: Tensor, degrees: Tensor, targets: Tensor
) -> Tensor:
    """Return the negative log likelihood of `targets` under Student-t distributions, elementwise.

    Args:
        mean: The locations.
        variance: The variances, which are scale² · ν / (ν − 2).
        degrees: The degrees of freedom ν, above 2.
        targets: The observed values.
    """
    denominator = variance * (degrees - 2)  # ν · scale²
    log_gamma_ratio = torch.lgamma(degrees / 2) - torch.lgamma((degrees + 1) / 2)
    log_normalizer = log_gamma_ratio + 0.5 * (math.pi * denominator).log()
    exponent = (degrees + 1) / 2
    scaled_errors = (targets - mean).square() / denominator
    return log_normalizer + exponent * scaled_errors.log1p()


def compute_gaussian_kl(
    mean: Tensor, variance: Tensor, other_mean: Tensor, other_variance: Tensor
) -> Tensor:
    """Return KL(N(`mean`, `variance`) ‖ N(`other_mean`, `other_variance`)), elementwise."""
    variance_ratio = variance / other_variance
    variance_term = variance_ratio - variance_ratio.log() - 1
    mean_term = (mean - other_mean).square() / other_variance
    return 0.5 * (variance_term + mean_term)


def compute_z_scores(prediction: Prediction, targets: Tensor) -> Tensor:
    """Return the smallest `z_score` [N] at which `compute_interval` of `prediction` contains each of `targets` [N]."""
    symmetric = _to_symmetric_scale(prediction)
    if prediction.offset is not None:
        targets = (targets.clamp(min=0) + prediction.offset).log()
    errors = targets - symmetric.mean[..., 0]
    return errors.abs() / symmetric.total.sqrt()


def compute_interval(prediction: Prediction, z_score: float | None) -> tuple[Tensor, Tensor]:
    """Compute prediction intervals.

    Args:
        prediction: The prediction for N rows. If it has an `offset`, the interval is symmetric in ln(target + offset).
        z_score: The half-width in standard deviations, or None for the central 95% interval.

    Returns:
        The lower bounds [N] and the upper bounds [N].
    """
    symmetric = _to_symmetric_scale(prediction)
    half_width = _compute_half_width(symmetric, z_score)
    center = symmetric.mean[..., 0]
    lower = center - half_width
    upper = center + half_width
    if prediction.offset is None:
        return lower, upper

    lower = lower.exp() - prediction.offset
    upper = upper.exp() - prediction.offset
    # The center is the median. With a heavy tail, the mean would otherwise lie above the interval.
    return lower.clamp(min=0), torch.maximum(upper, prediction.mean[..., 0])


def _compute_half_width(prediction: Prediction, z_score: float | None) -> Tensor:
    if z_score is None:
        return compute_half_width_95(prediction)
    return z_score * prediction.total.sqrt()


def compute_half_width_95(prediction: Prediction) -> Tensor:
    """Return the half-width [N] of the central 95% interval of `prediction`.

    The quantile is a polynomial in 1/ν, because ONNX has no inverse CDF.
    """
    if prediction.degrees is None:
        gaussian_quantile = _T_QUANTILE_COEFFICIENTS[-1]
        return gaussian_quantile * _compute_scale(prediction)

    inverse_degrees = 1 / prediction.degrees
    quantile = 0 * inverse_degrees
    for coefficient in _T_QUANTILE_COEFFICIENTS:  # Horner's method.
        quantile = quantile * inverse_degrees + coefficient
    return quantile * _compute_scale(prediction)


def compute_min_coverage(prediction: Prediction, targets: Tensor) -> Tensor:
    """Return the coverage [N] of the narrowest central interval of `prediction` that contains each of `targets`."""
    z_scores = compute_z_scores(prediction, targets)
    residuals = z_scores * prediction.total.sqrt() / _compute_scale(prediction)
    return 2 * _compute_cdf(residuals, prediction.degrees) - 1


def compute_crps(prediction: Prediction, targets: Tensor) -> Tensor:
    """Return the continuous ranked probability score [N] of `prediction` for `targets` [N], in closed form.

    Reference:
        Jordan, Krüger and Lerch (2019), "Evaluating Probabilistic Forecasts with scoringRules".
    """
    scale = _compute_scale(prediction)
    residuals = (targets - prediction.mean[..., 0]) / scale
    if prediction.degrees is None:
        return scale * _compute_standard_gaussian_crps(residuals)
    return scale * _compute_standard_t_crps(residuals, prediction.degrees)


def _compute_standard_gaussian_crps(z: Tensor) -> Tensor:
    """Return z · (2Φ(z) − 1) + 2φ(z) − 1/√π."""
    cdf_term = z * (2 * _compute_cdf(z, degrees=None) - 1)
    kernel = (-z.square() / 2).exp()
    density_term = math.sqrt(2 / math.pi) * kernel
    return cdf_term + density_term - 1 / math.sqrt(math.pi)


def _compute_standard_t_crps(z: Tensor, degrees: Tensor) -> Tensor:
    """Return z · (2F(z) − 1) + 2 · (f(z) · (ν + z²) − √ν · B(½, ν − ½) / B(½, ν/2)²) / (ν − 1)."""
    cdf_term = z * (2 * _compute_cdf(z, degrees) - 1)

    log_beta = _compute_log_beta(0.5, degrees / 2)
    log_base = (z.square() / degrees).log1p()
    negative_log_kernel = (degrees + 1) / 2 * log_base
    density = (-log_beta - negative_log_kernel).exp() / degrees.sqrt()
    density_term = density * (degrees + z.square())

    log_beta_ratio = _compute_log_beta(0.5, degrees - 0.5) - 2 * log_beta
    constant_term = degrees.sqrt() * log_beta_ratio.exp()
    return cdf_term + 2 * (density_term - constant_term) / (degrees - 1)


def _compute_log_beta(a: float, b: Tensor) -> Tensor:
    return torch.from_numpy(special.betaln(a, b.numpy()))


def _compute_scale(prediction: Prediction) -> Tensor:
    """Return the scale parameter [N]: σ for a Gaussian, and σ · √(1 − 2/ν) for a Student-t."""
    variance_factor: Tensor | int = 1
    if prediction.degrees is not None:
        variance_factor = 1 - 2 / prediction.degrees
    return (prediction.total * variance_factor).sqrt()


def _compute_cdf(residuals: Tensor, degrees: Tensor | None) -> Tensor:
    """Return the CDF of the standard Student-t at `residuals`, or that of the Gaussian if `degrees` is None."""
    if degrees is None:
        return torch.special.ndtr(residuals)
    probabilities = special.stdtr(degrees.numpy(), residuals.numpy())
    return torch.from_numpy(probabilities)


def _to_symmetric_scale(prediction: Prediction) -> Prediction:
    """Return the distribution of ln(target + offset), or `prediction` itself if it has no offset.

    The shifted target is modeled as a log-normal with the predicted mean and variance.
    """
    if prediction.offset is None:
        return prediction
    shifted_mean = prediction.mean[..., 0] + prediction.offset
    relative_variance = prediction.total / shifted_mean.square()
    variance = (1 + relative_variance).log()
    mean = shifted_mean.log() - variance / 2
    return Prediction(mean=mean.unsqueeze(-1), total=variance, degrees=prediction.degrees)


def _fit_t_quantile() -> list[float]:
    """Fit the Student-t's 97.5% quantile with a polynomial in 1/ν, to within 1e-9.

    Returns:
        The coefficients, from the highest power. The constant term is the Gaussian's quantile.
    """
    # The grid starts at ν = 1e9, where the Student-t is numerically a Gaussian.
    inverse_degrees = np.linspace(1e-9, 1 / MIN_DEGREES_OF_FREEDOM, num=100)
    quantiles = special.stdtrit(1 / inverse_degrees, 0.975)
    return np.polyfit(inverse_degrees, quantiles, deg=9).tolist()


_T_QUANTILE_COEFFICIENTS = _fit_t_quantile()
