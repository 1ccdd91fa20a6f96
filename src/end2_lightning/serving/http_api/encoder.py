"""`RequestEncoder`, the base class that converts the rows of a request to a model's inputs."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from end2_lightning.data.reader import InputChunk
from end2_lightning.serving.http_api.json_codec import JsonSchema, decode_json
from end2_lightning.utils.errors import UserError

#: The name of a request's rows in messages.
SOURCE_NAME = "The request"


@dataclass(frozen=True)
class RowError:
    """The entry of an invalid row in a response.

    Attributes:
        row: The row's 0-based index in the request.
        error: The message.
        code: The `code` of the `UserError`.
    """

    row: int
    error: str
    code: str


#: The errors of one request, by row index.
RowErrors = dict[int, RowError]


@contextmanager
def capture_row_error(errors: RowErrors, row_index: int) -> Iterator[None]:
    """Store a `UserError` of the block as `errors[row_index]`, instead of propagating it."""
    try:
        yield
    except UserError as error:
        errors[row_index] = RowError(row_index, str(error), error.code)


class RequestEncoder(ABC):
    """Converts JSON rows of one modality to inputs. It has no mutable state, so threads may share it."""

    def parse_rows(self, body: bytes) -> list[Any]:
        """Return the rows of `body`, which is one row or a list of rows. Invalid JSON raises `UserError`."""
        value = decode_json(body)
        if isinstance(value, list) and not self.is_single_row(value):
            return value
        return [value]

    def is_single_row(self, values: list[Any]) -> bool:
        """Return whether the JSON array `values` is one row, and not a list of rows."""
        return False

    @abstractmethod
    def encode_rows(self, rows: list[Any], errors: RowErrors) -> Iterator[InputChunk]:
        """Yield the valid `rows` in non-empty chunks, and add an entry to `errors` for each other row."""

    @abstractmethod
    def build_row_schema(self) -> JsonSchema:
        """Return the JSON Schema of one row."""

    @abstractmethod
    def create_example_row(self) -> object:
        """Return a valid row. It is synthetic, and not a training row."""
