"""The OOD detector's distance: the squared distance to the nearest prototype, after partial whitening.

A prototype is the mean of at least `MIN_SUPPORT_ROWS` training rows, so a bundle stores no individual row.
"""

from dataclasses import dataclass, replace
from typing import Annotated

import numpy as np
import torch
from torch import Tensor

from end2_lightning.deployment.ood_discriminator import SwapDiscriminator, fit_swap_discriminator
from end2_lightning.utils.privacy import MIN_SUPPORT_ROWS, partition_rows
from end2_lightning.utils.seeds import create_generator
from end2_lightning.utils.stored_names import StoredAs

#: Scaled features are clamped to this magnitude, which keeps the distance finite.
MAX_SCALED_VALUE = 1e4

#: The limits on the projection, which bound the detector's size and its time per row.
MAX_AXES = 256
MIN_AXES = 16
MAX_PROJECTION_VALUES = 2**20
MAX_PROTOTYPE_AXES = 64

#: Full whitening (1) detects broken correlations, and the Euclidean distance (0) detects new classes.
WHITENING_POWER = 0.8
#: Added to each variance: `MIN_SHRINKAGE` + `SHRINKAGE_SLOPE` · min(features / rows, 1).
MIN_SHRINKAGE = 0.0005
SHRINKAGE_SLOPE = 0.03
#: Added to a cluster's variance along each whitened axis.
MIN_CLUSTER_VARIANCE = 0.03
#: The maximum relative perturbation of a variance, which makes the order of equal variances deterministic.
VARIANCE_PERTURBATION = 1e-3
#: Scaled rows that differ by less are duplicates.
DUPLICATE_TOLERANCE = 1e-5

#: One unit of the discriminator's log odds counts as this many standard deviations of the log distance.
DISCRIMINATOR_WEIGHT = 0.7
#: The minimum standard deviation of the log distance, which is estimated on `DEVIATION_SAMPLE_SIZE` rows.
MIN_LOG_DEVIATION = 0.1
DEVIATION_SAMPLE_SIZE = 1000


@dataclass(frozen=True)
class PrototypeDistance:
    """The squared distance of rows with F features to the nearest of P prototypes.

    A row x is scaled to z = (x − center) · gain, and projected on R axes. The prototypes lie in the span of the first
    D axes. The last three attributes are None in the bundles of earlier releases.

    Attributes:
        center: The mean [F] of the training rows.
        gain: The weight [F] of each feature.
        axes: The principal axes [F, R], scaled by the whitening weights.
        prototypes: The prototypes [P, D].
        squared_norms: Their squared norms [P].
        residual_weight: If R < F, the scalar weight of the component of z that is orthogonal to the axes.
        residual_overlap: The weights [R] that convert squared projections to their contribution to ‖z‖².
        inverse_deviations: About 1 / σ of each prototype's rows, [P, D].
        discriminator: Computes a factor on each row's distance.
        factor: A scalar factor on all distances.
    """

    center: Annotated[Tensor, StoredAs("centre")]
    gain: Annotated[Tensor, StoredAs("gain")]
    axes: Annotated[Tensor, StoredAs("axes")]
    prototypes: Annotated[Tensor, StoredAs("prototypes")]
    squared_norms: Annotated[Tensor, StoredAs("offsets")]
    residual_weight: Annotated[Tensor, StoredAs("rest_weight")]
    residual_overlap: Annotated[Tensor, StoredAs("rest_overlap")]
    inverse_deviations: Annotated[Tensor | None, StoredAs("tightness")] = None
    discriminator: Annotated[SwapDiscriminator | None, StoredAs("learned")] = None
    factor: Annotated[Tensor | None, StoredAs("factor")] = None

    def __call__(self, features: Tensor) -> Tensor:
        """Return the float64 distances [N] of `features` [N, F]."""
        scaled = (features - self.center).mul_(self.gain).float()
        scaled = scaled.nan_to_num_().clamp_(-MAX_SCALED_VALUE, MAX_SCALED_VALUE)
        projected = scaled @ self.axes
        prototype_axis_count = self.prototypes.shape[1]
        leading = projected[:, :prototype_axis_count]
        trailing = projected[:, prototype_axis_count:]

        # ‖p‖² − 2 p·x ranks the prototypes, but it is imprecise near one. So the distance is computed separately.
        ranking_scores = torch.addmm(self.squared_norms, leading, self.prototypes.T, alpha=-2)
        nearest_indices = _compute_row_argmin(ranking_scores)
        offsets = leading - self.prototypes.index_select(0, nearest_indices)
        if self.inverse_deviations is not None:
            offsets = offsets * self.inverse_deviations.index_select(0, nearest_indices)

        distances = offsets.square_().sum(1)
        if trailing.shape[1]:
            distances = distances + trailing.square().sum(1)
        feature_count, axis_count = self.axes.shape
        if axis_count < feature_count:
            residuals = scaled.square().sum(1) - projected.square() @ self.residual_overlap
            distances = distances + self.residual_weight * residuals
        if self.discriminator is not None:
            distances = distances * self.discriminator(scaled)
        if self.factor is not None:
            distances = distances * self.factor
        return distances.double()


def fit_prototype_distance(
    features: Tensor,
    gain: Tensor,
    group_ids: np.ndarray | None,
    feature_to_column: Tensor | None = None,
) -> PrototypeDistance:
    """Fit a distance to training rows.

    Args:
        features: The training rows [N, F], in random order.
        gain: The weight [F] of each feature.
        group_ids: The rows' privacy groups, [N] or [N, K]. A prototype averages rows of several groups.
        feature_to_column: The column index [F] of each feature. With it, a `SwapDiscriminator` is trained too.
    """
    center = features.mean(0)
    scaled = ((features - center) * gain).float()
    unique_indices = _find_unique_rows(scaled)
    unique_rows = scaled[unique_indices]
    if group_ids is not None:
        group_ids = group_ids[unique_indices.numpy()]

    variances, axes = _compute_principal_axes(unique_rows)
    axis_weights, residual_weight = _compute_whitening_weights(unique_rows, variances)
    axes = (axes * axis_weights.sqrt()).contiguous()
    projected_rows = unique_rows @ axes[:, :MAX_PROTOTYPE_AXES]
    prototypes, cluster_variances = _fit_prototypes(projected_rows, group_ids)
    # 1 / σ is rounded to a power of 2, as a cluster's mean and exact variance would disclose its outermost row.
    log_variances = (cluster_variances + MIN_CLUSTER_VARIANCE).log2()
    distance = PrototypeDistance(
        center=center,
        gain=gain,
        axes=axes,
        prototypes=prototypes,
        squared_norms=prototypes.square().sum(1),
        residual_weight=residual_weight,
        residual_overlap=1 / axis_weights,
        inverse_deviations=log_variances.div(-2).round().exp2(),
    )
    if feature_to_column is None:
        return distance

    sample_distances = distance(features[:DEVIATION_SAMPLE_SIZE])
    log_distances = sample_distances.clamp(min=DUPLICATE_TOLERANCE).log()
    log_deviation = log_distances.std(correction=0).clamp(min=MIN_LOG_DEVIATION)
    power = DISCRIMINATOR_WEIGHT * log_deviation.float()
    return replace(distance, discriminator=fit_swap_discriminator(scaled, feature_to_column, power))


def _compute_row_argmin(values: Tensor) -> Tensor:
    """Return the argmin [N] of each row of `values` [N, P]. On a CPU, NumPy is several times faster than torch."""
    if torch.compiler.is_compiling() or not values.is_cpu:
        return values.argmin(1)
    return torch.from_numpy(values.numpy().argmin(1))


def _find_unique_rows(features: Tensor) -> Tensor:
    """Return the index of one row in each set of duplicates in `features` [N, F], up to rounding errors."""
    generator = create_generator(0, "guard copies")
    direction = torch.randn(features.shape[1], generator=generator, dtype=torch.float64)
    projections = features.double() @ direction / direction.norm()
    sorted_projections, order = projections.sort()
    increments = sorted_projections.diff(prepend=sorted_projections[:1] - 1)
    return order[increments > DUPLICATE_TOLERANCE]


def _compute_principal_axes(features: Tensor) -> tuple[Tensor, Tensor]:
    """Return the descending variances [R] and the principal axes [F, R] of the centered `features` [N, F].

    No axis may disclose a row. So there is at most one per `MIN_SUPPORT_ROWS` rows, and the largest norms are clipped.
    """
    row_count, feature_count = features.shape
    norms = features.norm(dim=1, keepdim=True)
    max_norm = norms[:, 0].topk(min(MIN_SUPPORT_ROWS, row_count)).values[-1]
    features = torch.where(norms > max_norm, features * (max_norm / norms), features)

    basis = None
    if feature_count > MAX_AXES:
        basis = _find_leading_subspace(features)
        features = features @ basis

    covariance = features.double().T @ features.double() / row_count
    # Equally frequent categories have equal variances, whose axes would otherwise depend on the CPU's rounding.
    ramp = torch.linspace(0, 1, len(covariance), dtype=torch.float64)
    covariance.diagonal().mul_(1 + VARIANCE_PERTURBATION * ramp)
    eigenvalues, eigenvectors = torch.linalg.eigh(covariance)

    axis_count = max(row_count // MIN_SUPPORT_ROWS, 1)
    variances = eigenvalues.flip(0)[:axis_count].clamp(min=0).float()
    axes = eigenvectors.flip(1)[:, :axis_count].float()
    if basis is not None:
        axes = basis @ axes
    return variances, axes


def _find_leading_subspace(features: Tensor) -> Tensor:
    """Return an orthonormal basis [F, R] of the leading axes of `features` [N, F], by randomized range finding."""
    feature_count = features.shape[1]
    axis_count = min(MAX_AXES, max(MIN_AXES, MAX_PROJECTION_VALUES // feature_count))
    generator = create_generator(0, "guard axes")
    random_matrix = torch.randn(
        feature_count, axis_count, generator=generator, dtype=features.dtype
    )
    return torch.linalg.qr(features.T @ (features @ random_matrix)).Q


def _compute_whitening_weights(features: Tensor, variances: Tensor) -> tuple[Tensor, Tensor]:
    """Return the weights [R] of the axes of `features` [N, F] with `variances` [R], and that of all other directions.

    weight = (variance + shrinkage) ^ −WHITENING_POWER
    """
    row_count, feature_count = features.shape
    shrinkage = MIN_SHRINKAGE + SHRINKAGE_SLOPE * min(feature_count / row_count, 1)
    axis_weights = (variances + shrinkage) ** -WHITENING_POWER

    residual_axis_count = feature_count - len(variances)
    if residual_axis_count == 0:
        return axis_weights, torch.tensor(0.0)
    total_variance = features.square().sum() / row_count
    residual_variance = (total_variance - variances.sum()).clamp(min=0) / residual_axis_count
    return axis_weights, (residual_variance + shrinkage) ** -WHITENING_POWER


def _fit_prototypes(points: Tensor, group_ids: np.ndarray | None) -> tuple[Tensor, Tensor]:
    """Return the means [P, D] and variances [P, D] of clusters of `points` [N, D] that span several `group_ids`."""
    means = []
    variances = []
    for row_indices in partition_rows(len(points), group_ids):
        partition_means, partition_variances = _compute_cluster_moments(points[row_indices])
        means.append(partition_means)
        variances.append(partition_variances)
    return torch.cat(means), torch.cat(variances)


def _compute_cluster_moments(points: Tensor) -> tuple[Tensor, Tensor]:
    """Return the means [P, D] and variances [P, D] of the clusters of the centered `points` [N, D].

    With too few points for a cluster, the only mean is 0 and its variance is 1.
    """
    if len(points) < MIN_SUPPORT_ROWS:
        axis_count = points.shape[1]
        return points.new_zeros(1, axis_count), points.new_ones(1, axis_count)
    means = []
    variances = []
    for member_indices in _cluster_points(points.numpy()):
        variance, mean = torch.var_mean(points[member_indices], 0, correction=0)
        means.append(mean)
        variances.append(variance)
    return torch.stack(means), torch.stack(variances)


def _cluster_points(points: np.ndarray) -> list[np.ndarray]:
    """Return the indices of clusters of at least `MIN_SUPPORT_ROWS` of the centered `points` [N, D].

    This is microaggregation (Domingo-Ferrer and Mateo-Sanz, 2002). The outermost unassigned point repeatedly forms a
    cluster with its nearest unassigned neighbors. The last cluster takes all remaining points.
    """
    squared_norms = np.square(points).sum(1)  # An assigned point's entry is set to infinity.
    outermost_first = iter(np.argsort(-squared_norms))
    clusters = []
    for _ in range(len(points) // MIN_SUPPORT_ROWS - 1):
        seed_index = next(index for index in outermost_first if squared_norms[index] < np.inf)
        ranking_scores = squared_norms - 2 * (points @ points[seed_index])
        # The copy frees the full index array.
        member_indices = np.argpartition(ranking_scores, MIN_SUPPORT_ROWS)[:MIN_SUPPORT_ROWS].copy()
        squared_norms[member_indices] = np.inf
        clusters.append(member_indices)
    clusters.append(np.flatnonzero(squared_norms < np.inf))
    return clusters
