"""Extract the input features of the OOD detector. Export traces this code."""

import torch
from torch import Tensor

from end2_lightning.data.arrays import RowKind
from end2_lightning.data.images import ImageKind
from end2_lightning.data.input_kind import InputKind
from end2_lightning.deployment.feature_layout import has_sharpness_feature
from end2_lightning.pretrained.text_input import TextInputKind
from end2_lightning.utils.named_inputs import Inputs, get_components

#: Without hidden features, distances are measured in about this many of an input's values.
SAMPLED_VALUE_COUNT = 1024
MIN_SHARPNESS_RATIO = 1e-6
MIN_PIXEL_VARIANCE = 1e-30


def extract_ood_features(
    input_kind: InputKind, raw_inputs: Inputs, hidden_features: Tensor | None
) -> tuple[Tensor, Tensor]:
    """Return the features of a batch, on the device of `input_kind`.

    Args:
        input_kind: The model's input kind.
        raw_inputs: The raw rows [N, ...].
        hidden_features: The input [N, E] of the network's last layer, if the layout uses it and the network has one.

    Returns:
        The features [N, F] of the column checks, as `build_feature_layout` describes them, and the embeddings [N, E]
        in which distances are measured.
    """
    match input_kind:
        case RowKind():
            features = raw_inputs.to(input_kind.device).flatten(1).double()
            return features, features
        case TextInputKind():  # A text has no numeric range, so its column features are constant.
            assert hidden_features is not None
            extremes = torch.zeros_like(hidden_features[:, :2], dtype=torch.float64)
            return extremes, hidden_features
        case ImageKind() if has_sharpness_feature(input_kind):
            extremes, embeddings = _extract_array_features(
                raw_inputs, hidden_features, input_kind.device
            )
            sharpness = compute_sharpness(raw_inputs.to(input_kind.device))
            return torch.cat([extremes, sharpness.unsqueeze(1)], 1), embeddings
        case _:
            return _extract_array_features(raw_inputs, hidden_features, input_kind.device)


def _extract_array_features(
    raw_inputs: Inputs, hidden_features: Tensor | None, device: torch.device
) -> tuple[Tensor, Tensor]:
    """Return each row's minimum and maximum [N, 2], and `hidden_features` or else a sample [N, E] of its values."""
    components = [tensor.flatten(1) for tensor in get_components(raw_inputs)]
    values = torch.cat(components, 1).to(device)
    embeddings = hidden_features
    if embeddings is None:
        # The stride is odd, as an even one would sample only certain columns of a 32×32 image.
        stride = (values.shape[1] // SAMPLED_VALUE_COUNT) | 1
        embeddings = values[:, ::stride]
    extremes = torch.stack([values.amin(1), values.amax(1)], 1)
    return extremes.double(), embeddings


def compute_sharpness(images: Tensor) -> Tensor:
    """Return the log ratio [N] of the Laplacian's energy to the variance of `images` [N, H, W, C].

    It does not depend on brightness or contrast. Blur lowers it, and noise raises it.
    """
    gray = images.float().sum(-1)
    center = gray[:, 1:-1, 1:-1]
    above = gray[:, :-2, 1:-1]
    below = gray[:, 2:, 1:-1]
    left = gray[:, 1:-1, :-2]
    right = gray[:, 1:-1, 2:]
    vertical = (center - above) + (center - below)
    horizontal = (center - left) + (center - right)
    energy = (vertical + horizontal).square().mean((1, 2))

    centered = gray - gray.mean((1, 2), keepdim=True)
    variance = centered.square().mean((1, 2))
    ratio = energy / variance.clamp(min=MIN_PIXEL_VARIANCE)
    return ratio.clamp(min=MIN_SHARPNESS_RATIO).log().double()
