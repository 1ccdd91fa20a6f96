"""The base class of the typed JSON records of results."""

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, PlainSerializer, ValidationError

from end2_lightning.utils.diagnostics import Finding
from end2_lightning.utils.file_io import create_corrupt_run_error

#: A number that keeps its type, so that 0 is not written as 0.0.
type Number = int | float


class ResultRecord(BaseModel):
    """A JSON object with typed fields.

    A field's `alias` is its stored key, which must never change. A field without an alias is stored under its own
    name. A field that was neither passed to the constructor nor assigned is omitted from the file.
    """

    model_config = ConfigDict(validate_by_name=True, defer_build=True)

    @classmethod
    def from_json(cls, content: Mapping[str, Any]) -> Self:
        """Parse a JSON object that has the stored keys. Unknown keys are ignored.

        Raises:
            pydantic.ValidationError: If a required key is missing, or a value has the wrong type.
        """
        return cls.model_validate(content, by_alias=True, by_name=False)

    @classmethod
    def from_file_content(cls, content: Mapping[str, Any], path: Path) -> Self:
        """Parse a JSON object that was read from the file `path`.

        Raises:
            UserError: With the code `corrupt_run` and the first invalid key, if `content` is not a valid record.
        """
        try:
            return cls.from_json(content)
        except ValidationError as error:
            first_error = error.errors()[0]
            key = ".".join(str(name) for name in first_error["loc"])
            cause = ValueError(f"{key}: {first_error['msg']}")
            raise create_corrupt_run_error(path, cause) from error

    def to_json(self) -> dict[str, Any]:
        """Return the JSON object, with the stored keys."""
        return self.model_dump(by_alias=True, exclude_unset=True)


def _parse_finding(value: object) -> object:
    if not isinstance(value, Mapping):
        return value
    try:
        return Finding.from_json(value)
    except (AttributeError, KeyError, TypeError) as error:
        raise ValueError(
            f"expected a finding with a code, a severity and a sentence, got {value!r:.80}"
        ) from error


StoredFinding = Annotated[
    Finding, BeforeValidator(_parse_finding), PlainSerializer(Finding.to_json)
]
