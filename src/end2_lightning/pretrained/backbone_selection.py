"""Choose a pretrained backbone for the training inputs, and describe how it preprocesses them."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from torch import Tensor

from end2_lightning.data.images import ImageKind
from end2_lightning.data.input_kind import InputKind
from end2_lightning.data.sources import Source
from end2_lightning.models.input_encoder import InputEncoder
from end2_lightning.pretrained import hub, text_backbones
from end2_lightning.pretrained.hub import BackboneDescription
from end2_lightning.pretrained.text_input import MAX_TOKENS, TextInputKind
from end2_lightning.pretrained.text_reader import MAX_WINDOWS, TextReader
from end2_lightning.utils import console, diagnostics
from end2_lightning.utils.errors import UserError
from end2_lightning.utils.named_inputs import Inputs

# If more than this fraction of the training texts need several windows, each text's last tokens are also embedded
# separately. The last sentence often holds the writer's request, and has little weight in the mean of the windows.
LONG_TEXT_FRACTION = 0.1
ENDING_TOKEN_COUNT = 48
# A backbone is rejected if its tokenizer cannot represent more than this fraction of the training texts.
MAX_UNREADABLE_FRACTION = 0.05
MAX_PIXEL_VALUE = 255


def choose_backbone(input_kind: InputKind, names: Sequence[str], sample: Inputs) -> str:
    """Choose one of several alternative pretrained models.

    Args:
        input_kind: The fitted input kind.
        names: The candidates, in order of preference.
        sample: Raw training inputs.

    Returns:
        For texts, the first name whose tokenizer supports `sample`, or else the last. Otherwise the first name.
    """
    if not isinstance(input_kind, TextInputKind):
        return names[0]

    for name in names[:-1]:
        if text_backbones.supports_texts(name, sample["text"].tolist()):
            return name
    return names[-1]


def describe_backbone(
    input_kind: InputKind,
    name: str,
    network_spec: Mapping[str, Any],
    sample: Inputs,
    config_key: str,
) -> BackboneDescription:
    """Return the JSON description of a pretrained model, which is the network's argument `backbone`.

    Args:
        input_kind: The fitted input kind.
        name: The model's name on the Hugging Face hub, or its directory.
        network_spec: The network's configuration.
        sample: Raw training inputs.
        config_key: The config key of `network_spec`, for messages.

    Raises:
        UserError: If the model cannot process these inputs.
    """
    match input_kind:
        case ImageKind():
            return _describe_image_backbone(input_kind, name, network_spec, sample, config_key)
        case TextInputKind():
            return _describe_text_backbone(name, network_spec, sample["text"], config_key)
        case _:
            raise UserError(
                f"{config_key}=pretrained cannot read {input_kind.display_name}. Use {config_key}=mlp.",
                code="modality_mismatch",
            )


def report_truncated_texts(encoder: InputEncoder, inputs: Source, network_name: str) -> None:
    """Emit a note if `encoder`, which belongs to `network_name`, truncates any of the training `inputs`."""
    if not isinstance(encoder, TextInputKind):
        return

    reader = encoder.reader
    texts = inputs[:]["text"].tolist()
    truncated_count = reader.count_truncated_texts(texts)
    if truncated_count:
        formatted_count = console.format_count(truncated_count, "training text")
        diagnostics.emit_note(
            "training_texts_cut",
            f"{network_name} reads only {reader.truncation_description} of {formatted_count}.",
            "To read more, raise net.max_tokens.",
        )


def _describe_image_backbone(
    input_kind: ImageKind,
    name: str,
    network_spec: Mapping[str, Any],
    sample: Tensor,
    config_key: str,
) -> BackboneDescription:
    """Describe the model, and the affine map that inverts `data.scaling` and yields pixels from 0 to 1."""
    description = hub.describe_image_model(name)
    minimum, maximum = map(float, sample.aminmax())
    channel_count = input_kind.reader.shape[2]
    if input_kind.scaling == "quantile":
        raise UserError(
            f"{config_key}=pretrained applies its own normalization, and data.scaling=quantile cannot be inverted. "
            "Remove data.scaling.",
            code="unsupported_setting",
        )
    if channel_count not in (1, 3) or minimum < 0 or maximum > MAX_PIXEL_VALUE:
        raise UserError(
            f"{config_key}=pretrained expects grayscale or RGB pixels from 0 to 1, or to 255; got "
            f"{console.format_count(channel_count, 'channel')} from {minimum:g} to {maximum:g}. Convert the images.",
            code="invalid_pixel_range",
        )

    is_fine_tuned = network_spec.get("tune") != "head"
    if is_fine_tuned and network_spec.get("image_size"):
        description["side"] = network_spec["image_size"]

    has_unit_range = maximum <= 1 and sample.is_floating_point()
    white_level = 1 if has_unit_range else MAX_PIXEL_VALUE
    gain = input_kind.state["scale"] / white_level
    offset = input_kind.state["shift"] / white_level
    description["pixel_gain"] = gain.tolist()
    description["pixel_offset"] = offset.tolist()
    return description


def _describe_text_backbone(
    name: str,
    network_spec: Mapping[str, Any],
    texts: Sequence[str],
    config_key: str,
) -> BackboneDescription:
    """Describe the model, and how texts that exceed its window are split."""
    max_tokens = network_spec.get("max_tokens")
    if not max_tokens:
        max_tokens = MAX_TOKENS
    description = text_backbones.describe_text_model(name, max_tokens)

    unreadable_fraction, _ = text_backbones.measure_tokenizer_coverage(name, texts)
    if unreadable_fraction > MAX_UNREADABLE_FRACTION:
        name_keys = f"{config_key}.name"
        if config_key == "net":
            name_keys = "net.name or ensemble.backbones"
        raise UserError(
            f"The vocabulary of {name} lacks the letters of {unreadable_fraction:.0%} of the training texts, which may "
            f"be in another script. Set {name_keys} to a multilingual model, such as FacebookAI/xlm-roberta-base.",
            code="unsupported_pretrained_model",
        )

    reader = TextReader(tokenizer=description["tokenizer"])
    token_counts = np.array([len(reader.tokenize_text(text)) for text in texts])
    long_fraction = np.mean(token_counts > reader.window_size)
    if reader.window_size < MAX_TOKENS:
        # This entry only changes cache keys, as the fingerprint of `TextSource` assumes windows of `MAX_TOKENS`.
        description["windows"] = MAX_WINDOWS
    if long_fraction > LONG_TEXT_FRACTION:
        description["ending"] = ENDING_TOKEN_COUNT
    return description
