"""The source and the input kind of texts. A raw batch holds strings, which are encoded as token IDs and a mask."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any, Self

import torch
from torch import Generator, Tensor

from end2_lightning import registry
from end2_lightning.cache.keys import compute_digest
from end2_lightning.config import AugmentationConfig, AuxiliaryConfig, ExperimentConfig
from end2_lightning.data.input_kind import CorruptedInputs, FeatureRanges, InputKind
from end2_lightning.data.sources import Source
from end2_lightning.pretrained.synthetic_texts import synthesize_texts
from end2_lightning.pretrained.text_reader import TextReader, create_text_batch
from end2_lightning.pretrained.typos import TypoAugmentation
from end2_lightning.utils.errors import UserError
from end2_lightning.utils.named_inputs import Named, map_tensors

#: The default window size.
MAX_TOKENS = 128
# A text of this many bytes fits in one default window, together with its special tokens.
MAX_SHORT_TEXT_BYTES = MAX_TOKENS - 8
# With `auxiliary.synthetic_rows=null`, the number of synthetic texts for each training text, and the bounds of their
# total. They only recombine the training words, so more of them do not improve the student of a small dataset.
SYNTHETIC_TEXTS_PER_TRAINING_TEXT = 4
MIN_SYNTHETIC_TEXT_COUNT = 2000
MAX_SYNTHETIC_TEXT_COUNT = 20_000


class TextSource(Source):
    """An in-memory `Source` of `texts`."""

    def __init__(self, texts: Sequence[str]) -> None:
        self.texts = list(texts)

    def __len__(self) -> int:
        return len(self.texts)

    @cached_property
    def _digest(self) -> str:
        byte_counts = (len(text.encode(errors="replace")) for text in self.texts)
        if any(byte_count > MAX_SHORT_TEXT_BYTES for byte_count in byte_counts):
            # Older caches hold results for truncated texts under the digest of `texts` alone, so the key must differ.
            return compute_digest(self.texts, "whole")
        return compute_digest(self.texts)

    def fingerprint(self) -> str:
        """Return a digest of the texts."""
        return self._digest

    def read(self, indices: Tensor) -> Named:
        """Return the raw batch of the texts at `indices` [B]."""
        return create_text_batch(self.select_rows(indices).texts)

    def select_rows(self, indices: Tensor) -> TextSource:
        """Return a source of the texts at `indices`."""
        return TextSource([self.texts[index] for index in indices.tolist()])


class TextInputKind(InputKind):
    """Tokenizes texts. The tokenizer belongs to the network, so only the result of `adapt_to_network` can encode."""

    reader: TextReader
    display_name = "text"
    modality = "text"
    is_expensive_to_label = True
    uses_near_share = True

    def check_config(self, config: ExperimentConfig) -> None:
        """Raise `UserError` if `config` enables an option that needs numeric inputs."""
        super().check_config(config)
        numeric_options = {
            "ensemble.adversarial": config.ensemble.adversarial,
            "model.adversarial": config.model.adversarial,
            "data.scaling": config.data.scaling != "none",
        }
        for key, is_enabled in numeric_options.items():
            if is_enabled:
                raise UserError(
                    f"{key} needs numeric inputs, and data={config.data.name} is text. Remove {key}.",
                    code="unsupported_setting",
                )

    def unpack_arrays(self, arrays: Named) -> tuple[Named, Tensor | None]:
        """Return `arrays`, and a missing-value mask [N, 1] of the texts that the tokenizer cannot represent."""
        if not self.reader.tokenizer:
            return arrays, None
        tokens = self(arrays)
        return arrays, self.mark_unreadable(tokens["input_ids"], tokens["attention_mask"])

    def mark_unreadable(self, input_ids: Tensor, attention_mask: Tensor) -> Tensor:
        """Mark the texts that have more unknown tokens than tokens with letters.

        Args:
            input_ids: Token IDs [N, T].
            attention_mask: 1 for a token and 0 for padding, [N, T].

        Returns:
            A boolean mask [N, 1].
        """
        vocabulary_scores = torch.from_numpy(self.reader.token_scores)
        token_scores = vocabulary_scores[input_ids].long() * attention_mask
        text_scores = token_scores.sum(1, keepdim=True) - self.reader.special_token_score
        has_negative_score = text_scores < 0
        has_unknown_token = (token_scores < 0).any(1, keepdim=True)
        return has_negative_score & has_unknown_token

    def to(self, device: torch.device) -> Self:
        """Ignore `device`. Tokens stay on the CPU until the network has grouped them by length."""
        return self

    def __call__(self, raw: Named) -> Named:
        """Return `input_ids` and `attention_mask` [B, T] for `raw`. During export, `raw` is already tokenized."""
        if "input_ids" in raw.components:
            return raw
        arrays = Named(**self.reader.build_input_feed(raw))
        return map_tensors(arrays, torch.from_numpy)

    def make_dummy_batch(self, row_count: int) -> Named:
        """Return the tokens of `row_count` empty texts."""
        return self(create_text_batch([""] * row_count))

    def adapt_to_network(self, spec: Mapping[str, Any], key: str = "net") -> Self:
        """Return a copy with the tokenizer of the network `spec`, whose config key is `key`."""
        if "backbone" not in spec:
            network_class = registry.import_target(spec[registry.TARGET], key)
            raise UserError(
                f"{key} ({network_class.__name__}) cannot read text. Use {key}=pretrained.",
                code="modality_mismatch",
            )
        reader = replace(self.reader, tokenizer=spec["backbone"]["tokenizer"])
        return replace(self, reader=reader)

    def build_augmentation(self, config: AugmentationConfig) -> TypoAugmentation | None:
        if not config.typos:
            return None
        return TypoAugmentation(config.typos, config.views)

    def compute_synthetic_count(
        self, config: AuxiliaryConfig, inputs: Source, class_count: int
    ) -> int:
        """Scale the count with `inputs` if `config.synthetic_rows` is None. The base class describes `class_count`."""
        if config.synthetic_rows is not None:
            return super().compute_synthetic_count(config, inputs, class_count)
        scaled_count = SYNTHETIC_TEXTS_PER_TRAINING_TEXT * len(inputs)
        return min(max(scaled_count, MIN_SYNTHETIC_TEXT_COUNT), MAX_SYNTHETIC_TEXT_COUNT)

    def synthesise(
        self, inputs: Source, count: int, generator: Generator, near_share: float
    ) -> TextSource:
        """Apply `synthesize_texts` to `inputs`, with that `count` and `near_share` and a seed from `generator`."""
        if isinstance(inputs, TextSource):
            texts = inputs.texts
        else:
            raw_batch = inputs[:]
            texts = raw_batch["text"].tolist()
        seed = int(torch.randint(2**62, (), generator=generator))
        return TextSource(synthesize_texts(texts, count, seed, near_share))

    def corrupted(
        self, sample: Named, checks: FeatureRanges, generator: Generator
    ) -> CorruptedInputs:
        # No corruptions are defined for texts.
        return iter(())
