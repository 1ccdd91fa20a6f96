"""OOD scores that need only a single classifier. They show whether an ensemble improves OOD detection at all."""

import math

import torch
from torch import Tensor
from torch.nn import functional

from end2_lightning.data.preparation import PreparedData
from end2_lightning.data.sources import Source
from end2_lightning.metrics.feature_density import compute_negative_log_density
from end2_lightning.models.features import forward_with_features
from end2_lightning.serving.inference_model import InferenceModel

# Each reference row costs a forward pass.
MAX_REFERENCE_ROW_COUNT = 5000
DISTANCE_CHUNK_SIZE = 1024


@torch.no_grad()
def compute_ood_baseline_scores(
    model: InferenceModel, data: PreparedData
) -> dict[str, dict[str, Tensor]]:
    """Score the test and OOD rows by energy (Liu et al., 2020), feature distance (Sun et al., 2022) and density.

    Args:
        model: A classifier. If its network has no hidden features, only the energy is computed.
        data: The data, with an OOD set.

    Returns:
        The scores [N] by baseline name and then by split name. A higher score is more likely out of distribution.
    """
    stride = math.ceil(len(data.dataset.train) / MAX_REFERENCE_ROW_COUNT)
    reference_rows = data.dataset.train[::stride]
    model.enable_feature_extraction(reference_rows.inputs[:2])

    scores: dict[str, dict[str, Tensor]] = {"energy": {}}
    reference_features = None
    if model.feature_layer is not None:
        _, reference_features = _compute_logits_and_features(model, reference_rows.inputs)
        scores["distance"] = {}
        scores["density"] = {}

    for split_name in ("test", "ood"):
        logits, features = _compute_logits_and_features(model, data.evaluation_inputs[split_name])
        scores["energy"][split_name] = -logits.logsumexp(-1).cpu()
        if features is None or reference_features is None:
            continue
        distances = compute_nearest_cosine_distance(features, reference_features)
        scores["distance"][split_name] = distances.cpu()
        neg_log_density = compute_negative_log_density(
            features.cpu(), reference_features.cpu(), reference_rows.labels
        )
        scores["density"][split_name] = neg_log_density
    return scores


def compute_nearest_cosine_distance(features: Tensor, reference_features: Tensor) -> Tensor:
    """Return the cosine distance [N] from each of `features` [N, E] to the nearest of `reference_features` [R, E]."""
    reference_directions = functional.normalize(reference_features).T
    max_similarities = []
    for chunk in features.split(DISTANCE_CHUNK_SIZE):
        similarities = functional.normalize(chunk) @ reference_directions
        max_similarities.append(similarities.amax(1))
    return 1 - torch.cat(max_similarities)


def _compute_logits_and_features(
    model: InferenceModel, inputs: Tensor | Source
) -> tuple[Tensor, Tensor | None]:
    """Return the first network's logits [N, K] for raw `inputs`, and its hidden features [N, E] if it has any."""
    logit_chunks = []
    feature_chunks = []
    chunk_size = model.input_kind.get_chunk_size(model.input_kind.device)
    for start in range(0, len(inputs), chunk_size):
        encoded_inputs = model.input_kind(inputs[start : start + chunk_size])
        logits, features = forward_with_features(model.networks[0], encoded_inputs)
        logit_chunks.append(logits)
        if features is not None:
            feature_chunks.append(features)
    if not feature_chunks:
        return torch.cat(logit_chunks), None
    return torch.cat(logit_chunks), torch.cat(feature_chunks)
