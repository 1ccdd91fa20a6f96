"""Map the fields of a dataclass to the names under which they are stored, so that a field can be renamed safely.

>>> from typing import Annotated
>>> @dataclass
... class Split:
...     row_count: Annotated[int, StoredAs("rows")]
>>> serialize_record(Split(row_count=3))
{'rows': 3}
>>> deserialize_record(Split, {"rows": 3})
Split(row_count=3)
"""

import functools
from collections.abc import Mapping
from dataclasses import dataclass, fields, is_dataclass
from typing import Annotated, Any, get_args, get_origin


@dataclass(frozen=True)
class StoredAs:
    """Annotates a dataclass field with its JSON key or tensor name. Released files hold `name`, so never change it."""

    name: str | None


#: Annotates a field that is omitted from the stored form.
NOT_STORED = StoredAs(None)


@dataclass(frozen=True)
class StoredField:
    """A dataclass field that is part of the stored form.

    Attributes:
        attribute_name: The field's name in Python.
        stored_name: Its JSON key or tensor name.
        annotation: Its type, without the `Annotated` wrapper.
        record_type: The dataclass that occurs in `annotation`, as in `list[Column]`, or None.
    """

    attribute_name: str
    stored_name: str
    annotation: Any
    record_type: type | None


@functools.cache
def get_stored_fields(record_type: type[Any]) -> tuple[StoredField, ...]:
    """Return the stored fields of the dataclass `record_type`, in the order of their declaration.

    A field without `StoredAs`, such as one that a plugin's subclass adds, is stored under its Python name.
    """
    stored_fields = []
    for field in fields(record_type):
        annotation: Any = field.type
        stored_name: str | None = field.name
        if get_origin(annotation) is Annotated:
            annotation, *markers = get_args(annotation)
            for marker in markers:
                if isinstance(marker, StoredAs):
                    stored_name = marker.name
        if stored_name is None:
            continue
        nested_type = _find_record_type(annotation)
        stored_fields.append(StoredField(field.name, stored_name, annotation, nested_type))
    return tuple(stored_fields)


def serialize_record(record: Any) -> dict[str, Any]:
    """Return the fields of the dataclass instance `record` by their stored names. Nested records become dicts."""
    record_type: type = type(record)
    stored = {}
    for field in get_stored_fields(record_type):
        value = getattr(record, field.attribute_name)
        stored[field.stored_name] = _serialize_value(value)
    return stored


def deserialize_record[Record](record_type: type[Record], stored: Mapping[str, Any]) -> Record:
    """Build a `record_type` from the output of `serialize_record`. An absent key takes its field's default.

    Raises:
        TypeError: If `stored` has an unknown key, or lacks the key of a required field.
    """
    return record_type(**deserialize_arguments(record_type, stored))


def deserialize_arguments(record_type: type, stored: Mapping[str, Any]) -> dict[str, Any]:
    """Return the keyword arguments of `record_type` for `stored`. An unknown key is kept, for the call to reject."""
    fields_by_stored_name = {field.stored_name: field for field in get_stored_fields(record_type)}
    arguments = {}
    for stored_name, value in stored.items():
        field = fields_by_stored_name.get(stored_name)
        if field is None:
            arguments[stored_name] = value
        else:
            arguments[field.attribute_name] = _deserialize_value(field.record_type, value)
    return arguments


def _find_record_type(annotation: Any) -> type | None:
    if isinstance(annotation, type) and is_dataclass(annotation):
        return annotation
    for argument in get_args(annotation):
        if isinstance(argument, type) and is_dataclass(argument):
            return argument
    return None


def _serialize_value(value: Any) -> Any:
    if isinstance(value, list):
        return [_serialize_value(item) for item in value]
    if isinstance(value, tuple):
        return tuple(_serialize_value(item) for item in value)
    if isinstance(value, dict):
        return {key: _serialize_value(item) for key, item in value.items()}
    if is_dataclass(value):
        return serialize_record(value)
    return value


def _deserialize_value(record_type: type | None, value: Any) -> Any:
    if record_type is None or value is None:
        return value
    if isinstance(value, list):
        return [deserialize_record(record_type, item) for item in value]
    return deserialize_record(record_type, value)
