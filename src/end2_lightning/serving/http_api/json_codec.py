"""Decode and encode JSON. Rows are msgspec structs where possible, which take half the time of dicts."""

import json
from collections.abc import Sequence
from contextlib import suppress
from functools import lru_cache
from typing import Any

import msgspec

from end2_lightning.utils.errors import UserError

#: A JSON Schema, or a part of an OpenAPI document.
JsonSchema = dict[str, Any]


def decode_json(body: bytes) -> object:
    """Return the value of the JSON document `body`, or raise `UserError`."""
    with suppress(ValueError, RecursionError):
        return msgspec.json.decode(body)

    # msgspec rejects a whole document for one NaN, 1e999 or lone surrogate, which concerns only one row.
    try:
        return json.loads(body)
    except (ValueError, RecursionError) as error:
        raise UserError(
            f"The request body is not valid JSON ({error}). Send one row, or a list of rows.",
            code="invalid_json",
        ) from error


@lru_cache(maxsize=16)
def create_record_type(keys: tuple[str, ...]) -> type[msgspec.Struct] | None:
    """Return the struct type of JSON objects with these required `keys`.

    The result is None if a key has a quote, a backslash or a control character, which msgspec does not support.
    """
    keys_by_field = {f"field_{index}": key for index, key in enumerate(keys)}
    try:
        return msgspec.defstruct("Record", list(keys_by_field), rename=keys_by_field, gc=False)
    except ValueError:
        return None


def build_records(keys: tuple[str, ...], columns: Sequence[Sequence[object]]) -> list[object]:
    """Return one encodable object for each row of `columns`, whose names are `keys`."""
    record_type = create_record_type(keys)
    if record_type is not None:
        return list(map(record_type, *columns))
    return [dict(zip(keys, values, strict=True)) for values in zip(*columns, strict=True)]


def encode_json(value: object) -> bytes:
    """Return `value` as JSON. NaN and infinite numbers become null."""
    return msgspec.json.encode(value)
