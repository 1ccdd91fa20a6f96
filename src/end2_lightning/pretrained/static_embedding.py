"""`student_net=small` for texts: a pretrained model's token embeddings, frozen in int8, under one convolution."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from end2_lightning.data.input_kind import InputKind
from end2_lightning.models.layers import FullPrecisionHead
from end2_lightning.pretrained.backbone_selection import choose_backbone, describe_backbone
from end2_lightning.pretrained.character_ngrams import CharacterNgramEncoder, compute_spellings
from end2_lightning.pretrained.network import validate_backbone_spec
from end2_lightning.pretrained.text_input import MAX_TOKENS
from end2_lightning.pretrained.text_reader import TextReader
from end2_lightning.pretrained.token_vectors import encode_vocabulary, load_input_embeddings
from end2_lightning.pretrained.token_windows import TokenWindows
from end2_lightning.utils.devices import move_to_device
from end2_lightning.utils.errors import UserError
from end2_lightning.utils.named_inputs import Inputs, Named

# The L2 norm of every token vector, so that one learning rate suits those of any model.
VECTOR_NORM = 12.0
# The int8 step as a fraction of the components' standard deviation. 127 steps cover five standard deviations.
RELATIVE_QUANTIZATION_STEP = 1 / 25
MAX_INT8 = 127
KERNEL_SIZE = 3


class StaticEmbeddingNetwork(nn.Module):
    """Maps `input_ids` and `attention_mask` [B, T] to outputs [B, O].

    A convolution maps each token trigram to `width` features. The head receives their maximum and their mean over the
    text, and the mean token vector. The vectors are frozen, so a token that is absent from the training texts stays
    close to related ones. The constructor reads no files; `prepare` loads the vectors.

    Args:
        input_shape: The shape of one encoded input, which is not used.
        output_size: The number of outputs, O.
        name: The model that supplies the tokenizer and the vectors. Of `A|B`, the first that supports the data is used.
        backbone: The model's description, from `infer_settings`.
        dimensions: The number of principal components of the vectors to keep. Each takes one byte per token.
        width: The number of output channels of the convolution.
        dropout: The dropout rate before the head.
        max_tokens: The window size for texts. `infer_settings` applies it to `backbone`.
    """

    preparation_row_count = 1
    vectors: Tensor

    def __init__(
        self,
        input_shape: Sequence[int],
        output_size: int,
        name: str,
        backbone: Mapping[str, Any],
        dimensions: int = 192,
        width: int = 384,
        dropout: float = 0.2,
        max_tokens: int = MAX_TOKENS,
    ) -> None:
        super().__init__()
        if min(dimensions, width) < 1:
            raise ValueError(
                f"dimensions and width must be at least 1; got {dimensions} and {width}"
            )
        self.name = name
        self.backbone = backbone

        window_size, prefix_length, suffix_length = backbone["windows"]
        ending_length = backbone.get("ending", 0)
        self.windows = TokenWindows(window_size, prefix_length, suffix_length, ending_length)

        vocabulary_size = backbone["words"]
        self.quantization_step = RELATIVE_QUANTIZATION_STEP * VECTOR_NORM / dimensions**0.5
        self.register_buffer("vectors", torch.zeros(vocabulary_size, dimensions, dtype=torch.int8))
        self.convolution = nn.Linear(KERNEL_SIZE * dimensions, width)
        self.dropout = nn.Dropout(dropout)

        feature_count = 2 * width + dimensions
        if ending_length:
            feature_count *= 2
        self.head = FullPrecisionHead(feature_count, output_size)

    @classmethod
    def infer_settings(
        cls, spec: Mapping[str, Any], key: str, kind: InputKind, sample: Inputs
    ) -> dict[str, Any]:
        """Return the constructor arguments `name` and `backbone`, which depend on the training data.

        Args:
            spec: The network's configuration.
            key: The config key of `spec`, for messages.
            kind: The fitted input kind.
            sample: Raw training inputs.
        """
        candidate_names = validate_backbone_spec(spec, key).split("|")
        name = choose_backbone(kind, candidate_names, sample)
        backbone = describe_backbone(kind, name, spec, sample, key)
        if "tokenizer" not in backbone:
            raise UserError(
                f"{key} (words) cannot read {kind.display_name}. Use {key}=pretrained.",
                code="modality_mismatch",
            )

        reader = TextReader(tokenizer=backbone["tokenizer"])
        backbone["words"] = len(reader.token_scores)
        backbone["windows"] = [reader.window_size, *reader.special_token_counts]
        return {"name": name, "backbone": backbone}

    @torch.no_grad()
    def prepare(self, sample: Named) -> None:
        """Load the pretrained token embeddings, reduce them by PCA, and quantize them. `sample` is not used."""
        self._store_vectors(load_input_embeddings(self.name, self.backbone))

    def _store_vectors(self, embeddings: Tensor) -> None:
        """Fill `vectors` with the quantized principal components of `embeddings` [V, E]."""
        max_dimensions = self.vectors.shape[1]
        centered = functional.normalize(embeddings - embeddings.mean(0), dim=1)
        _, eigenvectors = torch.linalg.eigh(centered.T @ centered)
        principal_axes = eigenvectors.flip(1)[:, :max_dimensions]
        projected = functional.normalize(centered @ principal_axes, dim=1)

        quantized = (projected * VECTOR_NORM / self.quantization_step).round()
        token_count, dimension_count = quantized.shape
        self.vectors[:token_count, :dimension_count] = quantized.clamp(-MAX_INT8, MAX_INT8)

    def forward(self, inputs: Named) -> Tensor:
        tokens, mask, is_used = self.windows.split_tokens(
            inputs["input_ids"], inputs["attention_mask"]
        )

        window_features = self._compute_window_features(tokens, mask)
        is_used = move_to_device(is_used, self.vectors.device)
        text_features = self.windows.pool_embeddings(window_features, is_used)
        return self.head(self.dropout(text_features))

    def _compute_window_features(self, tokens: Tensor, mask: Tensor) -> Tensor:
        """Map the windows `tokens` [W, L] under `mask` [W, L] to features [W, E] on the network's device."""
        # More than half of a batch is padding, so only the P unmasked tokens are convolved.
        window_indices, positions = mask.nonzero().unbind(1)
        # `torch.export` cannot infer these bounds.
        torch._check(window_indices.shape[0] >= 1)
        torch._check(window_indices.shape[0] < 2**31)

        kernel_offsets = torch.arange(KERNEL_SIZE, device=window_indices.device)
        trigram_indices = (window_indices[:, None], positions[:, None] + kernel_offsets)
        trigrams = functional.pad(tokens, (1, 1))[trigram_indices]
        trigram_mask = functional.pad(mask, (1, 1))[trigram_indices]

        device = self.vectors.device
        trigrams = move_to_device(trigrams, device)
        trigram_mask = move_to_device(trigram_mask, device)
        window_indices = move_to_device(window_indices, device)
        positions = move_to_device(positions, device)
        mask = move_to_device(mask, device)

        token_features = self._compute_token_features(trigrams, trigram_mask)
        states = token_features.new_zeros(*mask.shape, token_features.shape[1])
        states = states.index_put((window_indices, positions), token_features)
        return self._pool_tokens(states, mask)

    def _compute_token_features(self, trigrams: Tensor, trigram_mask: Tensor) -> Tensor:
        """Map `trigrams` [P, 3] to their convolution and their middle vector, [P, width + dimensions]."""
        quantized = functional.embedding(trigrams, self.vectors)
        float_mask = trigram_mask[..., None].to(self.head.weight.dtype)
        vectors = quantized * (self.quantization_step * float_mask)
        convolved = self.convolution(vectors.flatten(1)).relu()
        return torch.cat([convolved, vectors[:, 1]], 1)

    def _pool_tokens(self, states: Tensor, mask: Tensor) -> Tensor:
        """Pool `states` [W, L, width + dimensions], which are 0 outside `mask`, to [W, 2 * width + dimensions]."""
        convolved = states[..., : self.convolution.out_features]
        max_features = convolved.max(1).values
        mean_features = states.sum(1) / mask.sum(1, keepdim=True)
        return torch.cat([max_features, mean_features], 1)


class CharacterAwareNetwork(StaticEmbeddingNetwork):
    """A `StaticEmbeddingNetwork` whose head also receives the outputs of a `CharacterNgramEncoder`.

    Its token vectors come from `encode_vocabulary`.

    Args:
        character_features: The number of those outputs. The base class describes the other arguments.
    """

    def __init__(
        self,
        input_shape: Sequence[int],
        output_size: int,
        name: str,
        backbone: Mapping[str, Any],
        dimensions: int = 192,
        width: int = 384,
        dropout: float = 0.2,
        max_tokens: int = MAX_TOKENS,
        character_features: int = 64,
    ) -> None:
        super().__init__(
            input_shape, output_size, name, backbone, dimensions, width, dropout, max_tokens
        )
        if character_features < 1:
            raise ValueError(f"character_features must be at least 1; got {character_features}")
        self.characters = CharacterNgramEncoder(backbone["words"], character_features)
        embedding_count = 2 if self.windows.ending_length else 1
        feature_count = self.head.in_features + embedding_count * character_features
        self.head = FullPrecisionHead(feature_count, output_size)

    @torch.no_grad()
    def prepare(self, sample: Named) -> None:
        """Compute the vector and the spelling of each token. `sample` is not used."""
        self._store_vectors(encode_vocabulary(self.name, self.backbone))
        spellings = compute_spellings(self.backbone["tokenizer"], self.backbone["words"])
        self.characters.spellings.copy_(spellings)

    def _compute_window_features(self, tokens: Tensor, mask: Tensor) -> Tensor:
        word_features = super()._compute_window_features(tokens, mask)
        device = word_features.device
        character_features = self.characters(
            move_to_device(tokens, device), move_to_device(mask, device)
        )
        return torch.cat([word_features, character_features], 1)
