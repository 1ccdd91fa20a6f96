"""Derive one static vector for each token of a pretrained text model."""

import functools
import json
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from end2_lightning.pretrained import hub
from end2_lightning.pretrained.backbones import TextEncoder
from end2_lightning.pretrained.text_reader import TextReader
from end2_lightning.utils import console
from end2_lightning.utils.named_inputs import Named

#: The limit on the vocabulary size times the number of the model's other weights. MiniLM-L6 has 3.3e11.
MAX_ENCODING_COST = 4e11
TOKENS_PER_BATCH = 256


def load_input_embeddings(name: str, backbone: Mapping[str, Any]) -> Tensor:
    """Return the input embeddings [V, E] of the model `name`, whose description is `backbone`."""
    return _get_input_embeddings(_load_encoder(name, backbone), backbone)


def encode_vocabulary(name: str, backbone: Mapping[str, Any]) -> Tensor:
    """Return the model's embedding [V, E] of each token as a text of its own, as Model2Vec does.

    These vectors generalize better than the input embeddings, which replace them beyond `MAX_ENCODING_COST`.

    Args:
        name: The pretrained model.
        backbone: Its description.
    """
    return _encode_vocabulary(name, json.dumps(backbone))


@functools.lru_cache(maxsize=1)  # students, controls and folds share the result
@torch.no_grad()
def _encode_vocabulary(name: str, backbone_json: str) -> Tensor:
    backbone = json.loads(backbone_json) | {"ending": 0}
    encoder = _load_encoder(name, backbone)
    input_embeddings = _get_input_embeddings(encoder, backbone)
    vocabulary_size = len(input_embeddings)
    weight_count = sum(weight.numel() for weight in encoder.parameters()) - input_embeddings.numel()
    if vocabulary_size * weight_count > MAX_ENCODING_COST:
        return input_embeddings

    # Each token replaces the only one of the text "a", between the special tokens and any prompt.
    reader = TextReader(tokenizer=backbone["tokenizer"])
    prefix_length, _ = reader.special_token_counts
    input_ids = torch.tensor(reader.tokenize_text("a")).repeat(vocabulary_size, 1)
    input_ids[:, prefix_length] = torch.arange(vocabulary_size)

    vectors = []
    with console.create_progress_bar("Encoding the vocabulary", vocabulary_size) as progress_bar:
        for batch in input_ids.split(TOKENS_PER_BATCH):
            vectors.append(encoder(Named(input_ids=batch, attention_mask=torch.ones_like(batch))))
            progress_bar.update(len(batch))
    return torch.cat(vectors)


def _load_encoder(name: str, backbone: Mapping[str, Any]) -> TextEncoder:
    with torch.random.fork_rng(devices=[]), hub.wrap_library_errors(name):
        encoder = TextEncoder(backbone)
        encoder.load_pretrained(hub.resolve_model_directory(name))
    return encoder.eval()


def _get_input_embeddings(encoder: TextEncoder, backbone: Mapping[str, Any]) -> Tensor:
    return encoder.model.get_input_embeddings().weight[: backbone["words"]].detach()
