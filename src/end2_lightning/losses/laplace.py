"""The last-layer Laplace approximation, a baseline that adds knowledge uncertainty to one trained network."""

from collections.abc import Iterable, Mapping

import torch
from torch import Tensor
from torch.nn import functional

from end2_lightning.losses import categorical
from end2_lightning.losses.prediction import Prediction

MIN_PRIOR_PRECISION = 1e-4
FIXED_POINT_ITERATION_COUNT = 100
# The pseudoinverse treats an eigenvalue below this fraction of the largest as 0.
PSEUDOINVERSE_RTOL = 1e-9
# Prevents a division by 0 if all weights are 0.
NORM_EPSILON = 1e-12


class LastLayerLaplace(categorical.SupervisedLoss):
    """Trains with the cross-entropy, and then fits a Gaussian posterior to the last layer's weights (`model=laplace`).

    The posterior precision is a Kronecker-factored Gauss–Newton matrix plus the prior precision. With the last layer's
    input h [N, E + 1], which includes a constant for the bias, and the predicted probabilities p [N, K]:

        precision = (Σ_n h_n h_nᵀ) ⊗ mean_n (diag(p_n) − p_n p_nᵀ) + prior_precision · I

    The model predicts as an ensemble of `draws` samples of its logits.

    Args:
        prior_precision: The precision of the prior on each weight. None maximizes the marginal likelihood.
        draws: The number of samples per prediction. The noise is fixed, so predictions are deterministic.

    Reference:
        Kristiadi, Hein and Hennig (2020), "Being Bayesian, Even Just a Bit, Fixes Overconfidence in ReLU Networks".
    """

    uses_features = True

    def __init__(self, prior_precision: float | None = None, draws: int = 64) -> None:
        super().__init__()
        if draws < 2:
            raise ValueError(f"draws must be at least 2, got {draws}")
        if prior_precision is not None and not prior_precision > 0:
            raise ValueError(f"prior_precision must be above 0, got {prior_precision}")
        self.prior_precision = prior_precision
        self.draws = draws

    def finish(self, batches: Iterable[tuple[Tensor, Tensor]]) -> dict[str, Tensor]:
        """Fit the posterior to `batches` of the last layer's input [B, E] and output [B, K].

        Returns:
            The eigenvectors of the two factors, `feature_axes` [E + 1, E + 1] and `class_axes` [K, K], and the
            posterior `variances` [E + 1, K] in that basis.
        """
        row_count = 0
        feature_factor = torch.zeros(())
        class_factor = torch.zeros(())
        cross_products = torch.zeros(())
        for features, logits in batches:
            features = _append_bias_column(features)
            probabilities = logits.softmax(-1)
            row_count += len(logits)
            feature_factor = feature_factor + features.T @ features
            class_factor = class_factor + probabilities.sum(0).diag()
            class_factor = class_factor - probabilities.T @ probabilities
            cross_products = cross_products + features.T @ logits

        feature_eigenvalues, feature_axes = torch.linalg.eigh(feature_factor)
        class_eigenvalues, class_axes = torch.linalg.eigh(class_factor / row_count)
        curvatures = torch.outer(feature_eigenvalues, class_eigenvalues).clamp(min=0)

        prior_precision = self.prior_precision
        if prior_precision is None:
            # The layer is linear, so least squares recovers its weights from its inputs and outputs.
            inverse = torch.linalg.pinv(feature_factor, rtol=PSEUDOINVERSE_RTOL, hermitian=True)
            weights = inverse @ cross_products
            prior_precision = _fit_prior_precision(curvatures, weights.square().sum())
        return {
            "feature_axes": feature_axes,
            "class_axes": class_axes,
            "variances": 1 / (curvatures + prior_precision),
        }

    def predict_finished(
        self, outputs: Tensor, features: Tensor, fitted: Mapping[str, Tensor]
    ) -> Prediction:
        projections = _append_bias_column(features) @ fitted["feature_axes"]
        variances = projections.square() @ fitted["variances"]  # [B, K], along the class axes
        standard_deviations = variances.sqrt().unsqueeze(-2)
        standard_noise = categorical.get_fixed_noise(outputs, self.draws)
        noise = standard_deviations * standard_noise  # [B, draws, K]
        sampled_logits = outputs.unsqueeze(-2) + noise @ fitted["class_axes"].T
        return categorical.predict_ensemble(sampled_logits)


def _append_bias_column(features: Tensor) -> Tensor:
    return functional.pad(features, (0, 1), value=1.0)


def _fit_prior_precision(curvatures: Tensor, squared_weight_norm: Tensor) -> float:
    """Return the prior precision that maximizes the marginal likelihood, by MacKay's (1992) fixed-point iteration."""
    precision = 1.0
    for _ in range(FIXED_POINT_ITERATION_COUNT):
        effective_parameter_count = (curvatures / (curvatures + precision)).sum()
        estimate = float(effective_parameter_count / (squared_weight_norm + NORM_EPSILON))
        precision = max(MIN_PRIOR_PRECISION, estimate)
    return precision
