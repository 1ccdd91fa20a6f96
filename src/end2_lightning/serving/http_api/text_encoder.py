"""Encode the rows of a request for a text model."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from end2_lightning.data.reader import InputChunk
from end2_lightning.pretrained.text_reader import TextReader, create_text_batch
from end2_lightning.serving.http_api.encoder import (
    SOURCE_NAME,
    RequestEncoder,
    RowErrors,
    capture_row_error,
)
from end2_lightning.serving.http_api.json_codec import JsonSchema

EXAMPLE_TEXT = "An example text."


class TextEncoder(RequestEncoder):
    """Encodes texts for `reader`. A row is a string, or an object with the text column."""

    def __init__(self, reader: TextReader) -> None:
        self._reader = reader

    def encode_rows(self, rows: list[Any], errors: RowErrors) -> Iterator[InputChunk]:
        texts_by_row = {}
        for row_index, row in enumerate(rows):
            if isinstance(row, str):
                texts_by_row[row_index] = row
                continue
            with capture_row_error(errors, row_index):
                texts = self._reader.extract_texts([row], SOURCE_NAME, row_index)
                texts_by_row[row_index] = texts[0]

        if texts_by_row:
            inputs = create_text_batch(list(texts_by_row.values()))
            yield InputChunk(inputs, np.array(list(texts_by_row)))

    def build_row_schema(self) -> JsonSchema:
        text_schema = {
            "type": "string",
            "description": f"A text. The model reads {self._reader.truncation_description} at most.",
            "examples": [EXAMPLE_TEXT],
        }
        column = self._reader.column
        if not column:
            return text_schema
        object_schema = {
            "type": "object",
            "properties": {column: text_schema},
            "required": [column],
        }
        return {"anyOf": [text_schema, object_schema]}

    def create_example_row(self) -> object:
        return EXAMPLE_TEXT
