"""`Reader`, the base class that converts a user's files and objects to arrays.

Readers need no torch, so an exported model can use them. The implementations parse tables, texts and images. They are
extensions, which the core creates by their registered names.
"""

import math
import os
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar

import numpy as np
import pandas as pd

from end2_lightning import registry
from end2_lightning.utils.named_inputs import Inputs
from end2_lightning.utils.stored_names import StoredAs, deserialize_arguments, serialize_record

#: The inputs in an .npz file are named x with one of these suffixes. By default the first that exists is read.
DEFAULT_ARRAY_SUFFIXES = ("", "_test", "_train")


@dataclass(frozen=True)
class InputChunk:
    """Consecutive inputs of one file or object.

    Attributes:
        inputs: The N inputs, as `Reader.encode_inputs` returns them.
        row_indices: The 0-based data row [N] of each input.
        file_names: The file name of each input, if the inputs are image files.
    """

    inputs: Inputs
    row_indices: np.ndarray
    file_names: list[str] | None = None


@dataclass(frozen=True)
class Reader(ABC):
    """Converts a user's files and objects to inputs in the format of the training data.

    Attributes:
        shape: The shape of one raw row in training.
    """

    shape: Annotated[tuple[int, ...], StoredAs("shape")]

    #: The values of `inputs` that `export` accepts.
    export_forms: ClassVar[tuple[str, ...]] = ("single",)
    #: The leading axes of an exported model's inputs, which may have any length.
    dynamic_axes: ClassVar[tuple[str, ...]] = ("batch",)

    def to_spec(self) -> dict[str, Any]:
        """Return the JSON values from which `from_spec` recreates this reader."""
        return {
            registry.TARGET: registry.get_registered_name(type(self)),
            **serialize_record(self),
            "shape": list(self.shape),
        }

    @staticmethod
    def from_spec(spec: Mapping[str, Any]) -> Reader:
        """Create the reader that `spec` describes."""
        target = spec[registry.TARGET]
        stored_fields = {**registry.get_arguments(spec), "shape": tuple(spec["shape"])}
        reader_class = registry.import_target(target, "reader")
        arguments = deserialize_arguments(reader_class, stored_fields)
        return registry.instantiate_spec({registry.TARGET: target, **arguments}, "reader")

    @property
    def row_size(self) -> int:
        """The number of values in one row, from which chunk sizes and memory estimates are computed."""
        return math.prod(self.shape)

    def is_path(self, x: object) -> bool:
        """Return whether `x` names a file. Strings never do, so a request cannot make a service read its files."""
        return isinstance(x, os.PathLike)

    @abstractmethod
    def iterate_chunks(
        self, x: Any, source_name: str = "x", suffixes: Sequence[str] = DEFAULT_ARRAY_SUFFIXES
    ) -> Iterator[InputChunk]:
        """Read a file in chunks, or an object as one chunk.

        Args:
            x: A path, or an object that `encode_inputs` accepts.
            source_name: The name of an object in messages.
            suffixes: The suffixes of the array x to look for in an .npz file, in order.
        """

    @abstractmethod
    def encode_inputs(self, x: Any, source_name: str, first_row: int = 0) -> Inputs:
        """Validate an array, a tensor or a DataFrame, and return it as arrays [N, ...].

        Args:
            x: The user's object.
            source_name: The name of `x` in messages.
            first_row: The number of the first row of `x` in messages.
        """

    @property
    def exported_shape(self) -> tuple[int, ...]:
        """The shape of one row of an exported model's single input."""
        return self.shape

    def build_export_metadata(self) -> dict[str, Any]:
        """Return the metadata from which a service encodes an exported model's inputs, and `load` reads them."""
        return {
            "inputs": "single",
            "input_shape": self.exported_shape,
            "columns": [],
            "reader": self.to_spec(),
        }

    def build_input_feed(self, inputs: Inputs, form: str = "single") -> dict[str, np.ndarray]:
        """Return an exported model's inputs by name. `cast_float_input` sets their final dtype.

        Args:
            inputs: The result of `encode_inputs`.
            form: The element of `export_forms` with which the model was exported.
        """
        values = inputs.astype(np.result_type(inputs, np.float32))
        return {"input": values.reshape(len(inputs), *self.exported_shape)}


def create_reader(name: str, shape: Sequence[int], **options: object) -> Reader:
    """Create the reader that is registered as `name`, for raw rows of that `shape`. `options` are its stored fields."""
    return Reader.from_spec({registry.TARGET: name, "shape": shape, **options})


# A number beyond the range of float32 becomes infinite, and the OOD detector flags it.
@np.errstate(over="ignore")
def cast_float_input(array: np.ndarray, takes_float64: bool) -> np.ndarray:
    """Cast a floating-point `array` to float64 if the exported model `takes_float64`, and otherwise to float32."""
    if array.dtype.kind != "f":
        return array
    dtype = np.float64 if takes_float64 else np.float32
    return array.astype(dtype, copy=False)


def select_user_rows(inputs: Any, row_indices: np.ndarray) -> Any:
    """Return the rows at `row_indices` of a user's `inputs`, which are a DataFrame, a list or an array."""
    if isinstance(inputs, pd.DataFrame):
        return inputs.iloc[row_indices]
    if isinstance(inputs, list | tuple):
        return [inputs[index] for index in row_indices]
    return inputs[row_indices]
