"""An OOD score from the density of a network's last features (Lee et al., 2018; Mukhoti et al., 2023)."""

import math

import torch
from torch import Tensor

from end2_lightning.utils.chunks import compute_chunk_size, iterate_class_groups

#: This fraction of the features' mean variance, plus `MIN_VARIANCE`, is added to each covariance's diagonal.
JITTER = 1e-4
MIN_VARIANCE = 1e-12


def compute_negative_log_density(
    features: Tensor, reference_features: Tensor, reference_labels: Tensor
) -> Tensor:
    """Score features under a mixture with one Gaussian for each class.

    score(x) = −log Σ_k (R_k / R) · N(x; μ_k, Σ_k), with Σ_k = (S_k + E · Σ_pooled) / (R_k + E) + jitter

    R_k is the row count of class k, and S_k its scatter matrix. Shrinking towards the pooled covariance keeps Σ_k
    well conditioned for a small class.

    Args:
        features: The features [N, E] to score.
        reference_features: The features [R, E] that the mixture is fitted on.
        reference_labels: Their class indices [R].

    Returns:
        The float64 scores [N].
    """
    reference_features = reference_features.double()
    reference_count, feature_count = reference_features.shape
    groups = iterate_class_groups(reference_labels, values_per_class=feature_count)
    grouped_features = [reference_features[group.row_indices] for group in groups]

    residuals = [(rows - rows.mean(1, keepdim=True)).flatten(0, 1) for rows in grouped_features]
    pooled_covariance = sum(rows.T @ rows for rows in residuals) / reference_count
    jitter = JITTER * reference_features.var(0, correction=0).mean() + MIN_VARIANCE

    # In this basis, each Σ_k is a diagonal matrix plus one of rank below R_k.
    pooled_variances, basis = torch.linalg.eigh(pooled_covariance)
    center = reference_features.mean(0)
    rotated_features = (features.double() - center) @ basis

    log_density = rotated_features.new_full((len(features),), -torch.inf)
    for rows in grouped_features:
        row_count = rows.shape[1]
        shrinkage = feature_count / (row_count + feature_count)
        scales = (shrinkage * pooled_variances.clamp(min=0) + jitter).sqrt()
        scaled_rows = (rows - center) @ basis / scales
        group_log_density = _sum_class_densities(rotated_features / scales, scaled_rows)
        log_factor = math.log(row_count / reference_count) - scales.log().sum()
        log_density = log_density.logaddexp(group_log_density + log_factor)
    return -log_density


def _sum_class_densities(features: Tensor, class_rows: Tensor) -> Tensor:
    """Return log Σ_k N(x; μ_k, I + S_k / (n + E)), [N], for each x in `features` [N, E].

    `class_rows` [C, n, E] holds the rows of C classes. Woodbury's identity inverts their covariances.
    """
    class_count, row_count, feature_count = class_rows.shape
    means = class_rows.mean(1)
    factors = (class_rows - means[:, None]) / math.sqrt(row_count + feature_count)
    _, singular_values, directions = torch.linalg.svd(factors, full_matrices=False)
    extra_variances = singular_values.square()  # [C, rank]
    projections = directions * (extra_variances / (1 + extra_variances)).sqrt()[..., None]
    projected_means = torch.einsum("ce,cre->cr", means, projections)
    log_normalizers = extra_variances.log1p().sum(1) + feature_count * math.log(2 * math.pi)

    log_densities = []
    for chunk in features.split(compute_chunk_size(class_count * projections.shape[1])):
        deviations = torch.einsum("ne,cre->ncr", chunk, projections) - projected_means
        distances = torch.cdist(chunk, means).square() - deviations.square().sum(-1)
        log_densities.append((-(distances + log_normalizers) / 2).logsumexp(1))
    return torch.cat(log_densities)
