"""Encode the rows of a request for a model of numeric arrays or of images."""

import base64
from collections.abc import Iterator
from contextlib import suppress
from typing import TYPE_CHECKING, Any

import numpy as np

from end2_lightning.data.reader import InputChunk, Reader
from end2_lightning.serving.http_api.encoder import (
    SOURCE_NAME,
    RequestEncoder,
    RowErrors,
    capture_row_error,
)
from end2_lightning.serving.http_api.json_codec import JsonSchema
from end2_lightning.utils.errors import UserError
from end2_lightning.utils.named_inputs import Inputs, concatenate_batches

if TYPE_CHECKING:
    from end2_lightning.pretrained.image_reader import ImageReader

#: A chunk has about this many input values, which bounds the memory of decoded images.
ELEMENTS_PER_CHUNK = 2**22


class ArrayEncoder(RequestEncoder):
    """Encodes nested JSON arrays of numbers, which have the shape of `reader`."""

    def __init__(self, reader: Reader) -> None:
        self._reader = reader

    def is_single_row(self, values: list[Any]) -> bool:
        if not values:
            return False
        return not any(map(self._is_row, values))

    def _is_row(self, value: object) -> bool:
        """Return whether `value` has at least the number of axes of one row."""
        return len(_get_leading_shape(value)) >= len(self._reader.exported_shape)

    def encode_rows(self, rows: list[Any], errors: RowErrors) -> Iterator[InputChunk]:
        chunk_size = max(1, ELEMENTS_PER_CHUNK // self._reader.row_size)
        for start in range(0, len(rows), chunk_size):
            chunk = self._encode_chunk(rows[start : start + chunk_size], start, errors)
            if chunk is not None:
                yield chunk

    def _encode_chunk(
        self, rows: list[Any], first_row: int, errors: RowErrors
    ) -> InputChunk | None:
        """Encode `rows` at once, or one by one if that fails. Return None if none of them is valid."""
        with suppress(UserError):
            inputs = self._encode_numbers(rows, first_row)
            return InputChunk(inputs, first_row + np.arange(len(rows)))

        inputs_by_row = {}
        for row_index, row in enumerate(rows, first_row):
            with capture_row_error(errors, row_index):
                inputs_by_row[row_index] = self._encode_row(row, row_index)
        if not inputs_by_row:
            return None
        inputs = concatenate_batches(list(inputs_by_row.values()))
        return InputChunk(inputs, np.array(list(inputs_by_row)))

    def _encode_row(self, row: object, row_index: int) -> Inputs:
        return self._encode_numbers([row], row_index)

    def _encode_numbers(self, rows: list[Any], first_row: int) -> Inputs:
        try:
            values = np.array(rows, float)
        except (ValueError, TypeError, OverflowError) as error:
            raise UserError(
                f"{SOURCE_NAME}, row {first_row}, is not an array of numbers. "
                f"Send one of shape {self._reader.exported_shape}.",
                code="invalid_array",
            ) from error
        return self._reader.encode_inputs(values, SOURCE_NAME, first_row)

    def build_row_schema(self) -> JsonSchema:
        schema: JsonSchema = {"type": "number"}
        for length in reversed(self._reader.exported_shape):
            schema = {"type": "array", "items": schema, "minItems": length, "maxItems": length}
        return schema

    def create_example_row(self) -> object:
        return np.zeros(self._reader.exported_shape).tolist()


class ImageEncoder(ArrayEncoder):
    """Encodes images for `reader`. A row is an image file in Base64, or an array of pixels."""

    def __init__(self, reader: ImageReader) -> None:
        super().__init__(reader)
        self._image_reader = reader

    def is_single_row(self, values: list[Any]) -> bool:
        # One grayscale image [H, W, 1] has as many axes as a list of images [N, H, W].
        if _get_leading_shape(values) == self._reader.shape:
            return True
        return super().is_single_row(values)

    def _is_row(self, value: object) -> bool:
        return isinstance(value, str) or super()._is_row(value)

    def _encode_row(self, row: object, row_index: int) -> Inputs:
        if not isinstance(row, str):
            return super()._encode_row(row, row_index)
        source_name = f"{SOURCE_NAME}, row {row_index},"
        content = _decode_base64(row, source_name)
        return self._image_reader.decode_content(content, source_name)

    def build_row_schema(self) -> JsonSchema:
        pixel_schema = super().build_row_schema()
        pixel_schema["description"] = "The pixels of one image, in the range of the training data."
        if not self._image_reader.accepts_files:
            return pixel_schema
        file_schema = {
            "type": "string",
            "contentEncoding": "base64",
            "description": "An image file of any size, such as a JPEG or PNG, in Base64 or as a data URL.",
        }
        return {"anyOf": [file_schema, pixel_schema]}


def _get_leading_shape(value: object) -> tuple[int, ...]:
    """Return the shape of the nested lists `value`, from the first element at each depth."""
    shape = []
    while isinstance(value, list) and value:
        shape.append(len(value))
        value = value[0]
    return tuple(shape)


def _decode_base64(text: str, source_name: str) -> bytes:
    """Decode `text`, which may be a data URL and may have line breaks. It is `source_name` in messages."""
    if text.startswith("data:"):
        _, _, text = text.partition(",")
    try:
        return base64.b64decode("".join(text.split()), validate=True)
    except ValueError as error:
        raise UserError(
            f"{source_name} is not Base64. Send the content of an image file, and not its path or URL.",
            code="invalid_input_type",
        ) from error
