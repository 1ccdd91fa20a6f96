"""Describe a pretrained text model's tokenizer, prompt and pooling, and measure how well it covers a set of texts."""

import json
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from end2_lightning.pretrained import hub
from end2_lightning.pretrained.hub import BackboneDescription
from end2_lightning.pretrained.text_reader import get_unknown_token_id

if TYPE_CHECKING:
    from tokenizers import Tokenizer

# The E5 models were trained with this prefix, which their files do not record.
E5_NAME_PATTERN = r"\be5-(small|base|large)(?!-instruct)"
E5_PREFIX = "query: "
# The pooling mode that each boolean key enables in the older configs of sentence-transformers.
POOLING_MODE_BY_KEY = {
    "pooling_mode_cls_token": "cls",
    "pooling_mode_max_tokens": "max",
    "pooling_mode_mean_tokens": "mean",
    "pooling_mode_mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "pooling_mode_weightedmean_tokens": "weightedmean",
    "pooling_mode_lasttoken": "lasttoken",
}

# Coverage is measured on the first characters of a sample of the texts.
MAX_SAMPLED_TEXTS = 2000
MAX_SAMPLED_CHARACTERS = 1000
# A text is unreadable if more than this fraction of its letters map to the unknown token.
MAX_UNKNOWN_LETTER_FRACTION = 0.3
# A text with at least this many letters is in an unsupported language if most are unknown or in split words. With an
# English tokenizer, that held for at most 3% of the texts in five English sets, and over 70% in most other languages.
MIN_LETTER_COUNT = 15
# A model supports a set of texts if at most these fractions are unreadable, and in an unsupported language.
MAX_UNREADABLE_TEXT_FRACTION = 0.01
MAX_UNSUPPORTED_LANGUAGE_FRACTION = 0.08


@dataclass(frozen=True)
class _LetterCounts:
    """The number of letters in a text: in `total`, in `unknown` tokens, and in words that are `split` into subwords."""

    total: int
    unknown: int
    split: int

    @property
    def is_unreadable(self) -> bool:
        return self.unknown > MAX_UNKNOWN_LETTER_FRACTION * self.total

    @property
    def is_unsupported_language(self) -> bool:
        if self.total < MIN_LETTER_COUNT:
            return False
        return 2 * (self.unknown + self.split) > self.total


def describe_text_model(name: str, max_tokens: int) -> BackboneDescription:
    """Describe a text model.

    Args:
        name: The model's name on the Hugging Face hub, or its directory.
        max_tokens: The requested window size. It is capped at the model's maximum sequence length.

    Returns:
        `hub.describe_model(name)` with the serialized `tokenizer`, and any `pooling` modes and `layers` that
        sentence-transformers applies.
    """
    wrapped_tokenizer = hub.load_tokenizer(name)
    directory = hub.resolve_model_directory(name)
    with hub.wrap_library_errors(name):
        description = hub.describe_model(name)
        tokenizer = wrapped_tokenizer.backend_tokenizer
        with torch.device("meta"):
            meta_model = hub.build_model_from_config(description["config"])
            model_max_tokens = hub.get_max_tokens(meta_model, wrapped_tokenizer)
        if model_max_tokens is not None:
            max_tokens = min(max_tokens, model_max_tokens)

        tokenizer.no_padding()
        tokenizer.enable_truncation(max_tokens)
        _prepend_normalizers(tokenizer, name, directory)
        description["tokenizer"] = tokenizer.to_str()
        return description | _describe_pooling(directory)


def _prepend_normalizers(tokenizer: Tokenizer, name: str, directory: Path) -> None:
    """Add the model's prompt and lowercasing to `tokenizer`, so that they also apply to an exported model."""
    from tokenizers import normalizers

    steps: list[normalizers.Normalizer] = []
    prompt = _read_prompt(name, directory)
    if prompt:
        steps.append(normalizers.Prepend(prompt))
    sentence_bert_config = _read_optional_json(directory / "sentence_bert_config.json")
    if sentence_bert_config.get("do_lower_case"):
        steps.append(normalizers.Lowercase())
    if not steps:
        return

    if tokenizer.normalizer is not None:
        steps.append(tokenizer.normalizer)
    tokenizer.normalizer = normalizers.Sequence(steps)


def _read_optional_json(path: Path) -> Any:
    if not path.is_file():
        return {}
    return json.loads(path.read_bytes())


def _read_prompt(name: str, directory: Path) -> str:
    """Return the prefix that the model `name` in `directory` expects before each text, which may be empty."""
    config = _read_optional_json(directory / "config_sentence_transformers.json")
    prompt_name = config.get("default_prompt_name")
    if prompt_name:
        return config["prompts"][prompt_name]
    if re.search(E5_NAME_PATTERN, Path(name).name):
        return E5_PREFIX
    return ""


def _describe_pooling(directory: Path) -> BackboneDescription:
    """Return the `pooling` modes and the subsequent `layers` from the sentence-transformers modules in `directory`."""
    description: BackboneDescription = {}
    for module in _read_optional_json(directory / "modules.json"):
        _, _, module_type = module["type"].rpartition(".")
        module_config = _read_optional_json(directory / module["path"] / "config.json")
        if module_type == "Transformer":
            continue

        if module_type == "Pooling":
            description["pooling"] = _list_pooling_modes(module_config)
        elif module_type in ("Dense", "Normalize") and not module_config.get("use_residual"):
            layer_config = module_config | {"kind": module_type, "path": module["path"]}
            description.setdefault("layers", []).append(layer_config)
        else:
            raise ValueError(f"its module {module['path']} has the unsupported type {module_type}")
    return description


def _list_pooling_modes(pooling_config: dict[str, Any]) -> list[str]:
    modes = pooling_config.get("pooling_mode")
    if not modes:
        return [mode for key, mode in POOLING_MODE_BY_KEY.items() if pooling_config.get(key)]
    if isinstance(modes, str):
        return [modes]
    return modes


def measure_tokenizer_coverage(name: str, texts: Sequence[str]) -> tuple[float, float]:
    """Measure how well the tokenizer of the model `name` covers a sample of `texts`.

    Returns:
        The fraction of the texts that are unreadable, and the fraction that are in an unsupported language.
    """
    tokenizer = hub.load_tokenizer(name).backend_tokenizer
    tokenizer.no_padding()
    tokenizer.no_truncation()
    unknown_token_id = get_unknown_token_id(tokenizer)

    stride = len(texts) // MAX_SAMPLED_TEXTS + 1
    sample = texts[::stride]
    unreadable_count = 0
    unsupported_count = 0
    for text in sample:
        counts = _count_letters_by_token_type(
            text[:MAX_SAMPLED_CHARACTERS], tokenizer, unknown_token_id
        )
        unreadable_count += counts.is_unreadable
        unsupported_count += counts.is_unsupported_language
    return unreadable_count / len(sample), unsupported_count / len(sample)


def _count_letters_by_token_type(
    text: str, tokenizer: Tokenizer, unknown_token_id: int
) -> _LetterCounts:
    encoding = tokenizer.encode(text, add_special_tokens=False)
    token_count_by_word = Counter(encoding.word_ids)
    tokens = zip(encoding.ids, encoding.word_ids, encoding.offsets, strict=True)

    unknown_count = 0
    split_count = 0
    for token_id, word_id, (start, end) in tokens:
        letter_count = _count_letters(text[start:end])
        if token_id == unknown_token_id:
            unknown_count += letter_count
        if token_count_by_word[word_id] > 1:
            split_count += letter_count
    return _LetterCounts(_count_letters(text), unknown_count, split_count)


def _count_letters(text: str) -> int:
    return sum(map(str.isalpha, text))


def supports_texts(name: str, texts: Sequence[str]) -> bool:
    """Return whether the tokenizer of the model `name` covers the scripts and the languages of `texts`."""
    unreadable_fraction, unsupported_fraction = measure_tokenizer_coverage(name, texts)
    if unreadable_fraction > MAX_UNREADABLE_TEXT_FRACTION:
        return False
    return unsupported_fraction <= MAX_UNSUPPORTED_LANGUAGE_FRACTION
