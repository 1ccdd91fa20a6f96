"""Convert the reader that an earlier bundle or exported file describes."""

from typing import Any

from end2_lightning.registry import TARGET

# A model whose reader lacks these keys was trained on center crops of images, or on truncated texts.
LEGACY_READER_DEFAULTS = {"reader/images": {"crops": True}, "reader/text": {"cuts": True}}


def pop_reader_spec(metadata: dict[str, Any], columns: dict[str, Any] | None) -> dict[str, Any]:
    """Remove the keys of formats 1 and 2 that describe the inputs from `metadata`, and return their reader's spec.

    Args:
        metadata: The content of a bundle.json, or an exported file's metadata. It is modified in place.
        columns: The stored columns of a table, or None for another modality.
    """
    modality = metadata.pop("input_kind")
    shape = metadata.pop("raw_shape")
    takes_files = metadata.pop("takes_image_files")
    text_column = metadata.pop("text_column", None)
    if modality == "text":
        return {
            TARGET: "reader/text",
            "shape": [],
            "column": text_column,
            "tokenizer": metadata.get("tokenizer"),
        }
    if modality == "images":
        return {TARGET: "reader/images", "shape": shape, "takes_files": takes_files}
    if columns:
        return {TARGET: "reader/table", "shape": shape, "columns": columns}
    return {TARGET: "reader/arrays", "shape": shape}


def add_reader_defaults(reader_spec: dict[str, Any]) -> dict[str, Any]:
    """Return `reader_spec` with the `LEGACY_READER_DEFAULTS` that it lacks."""
    defaults = LEGACY_READER_DEFAULTS.get(reader_spec[TARGET], {})
    return defaults | reader_spec
