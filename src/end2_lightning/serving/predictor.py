"""The base class of predictors, which map raw inputs to a DataFrame. This module does not import torch."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from typing import Annotated, Any

import numpy as np
import pandas as pd
from pandas.api.internals import create_dataframe_from_blocks

from end2_lightning.data.reader import InputChunk, Reader
from end2_lightning.serving.output_format import (
    FORMATTER_BY_TASK,
    Columns,
    OutputArrays,
    OutputFormatter,
    create_pandas_array,
)
from end2_lightning.tabular.array_reader import ArrayReader, apply_reading_options
from end2_lightning.utils.named_inputs import Inputs
from end2_lightning.utils.stored_names import StoredAs


@dataclass(frozen=True)
class OutputSignature:
    """The metadata that is needed to interpret a model's outputs.

    Attributes:
        task: A key of `FORMATTER_BY_TASK`.
        classes: The names of the classes, labels or targets.
        coverage: The nominal coverage of the prediction sets or intervals, if they are calibrated.
        ood_reasons: The texts that the output `ood_reason` indexes. The list is empty without an OOD detector.
    """

    task: Annotated[str, StoredAs("task")]
    classes: Annotated[list[Any], StoredAs("classes")]
    coverage: Annotated[float | None, StoredAs("coverage")]
    ood_reasons: Annotated[list[str], StoredAs("ood_reasons")]


class BasePredictor(ABC):
    """Reads inputs with `reader`, and formats outputs according to `signature`. A subclass runs the model."""

    def __init__(self, signature: OutputSignature, reader: Reader) -> None:
        self.signature = signature
        self.reader = reader
        formatter_class = FORMATTER_BY_TASK[signature.task]
        self.formatter = formatter_class(signature.classes)
        self._ood_reasons = create_pandas_array(signature.ood_reasons)

    @abstractmethod
    def compute_outputs(self, inputs: Inputs) -> OutputArrays:
        """Run the model on any number of `inputs` from `Reader.encode_inputs`."""

    def predict(self, x: Any, **reading: Any) -> pd.DataFrame:
        """Predict for raw inputs.

        Args:
            x: Inputs in the form of the training data: a `Path`, an array, a DataFrame, a list of dicts, or one row as
                a dict or a Series.
            **reading: The parse options of a table, as in `end2 predict`: `decimal`, `day_first`, `missing`,
                `timezone`, `header`, `sheet` and `encoding`.

        Returns:
            One row for each input, with the columns that docs/reference.md lists. A DataFrame's index is kept.
        """
        frames = list(self.predict_chunks(x, **reading))
        if len(frames) == 1:
            return frames[0]
        return pd.concat(frames, ignore_index=True)

    def predict_chunks(self, x: Any, **reading: Any) -> Iterator[pd.DataFrame]:
        """Yield the result of `predict(x, **reading)` in chunks, so that a file need not fit in memory."""
        reader = self.configure_reader(reading)
        index = x.index if isinstance(x, pd.DataFrame) else None
        for chunk in reader.iterate_chunks(x):
            yield _build_frame(self._compute_columns(chunk), index)

    def _compute_columns(self, chunk: InputChunk) -> Columns:
        outputs = self.compute_outputs(chunk.inputs)
        return build_columns(outputs, chunk, self.formatter, self._ood_reasons)

    def configure_reader(self, reading_options: dict[str, Any]) -> ArrayReader:
        """Return the reader with `reading_options`, the keyword arguments of `predict`, applied."""
        return apply_reading_options(self.reader, reading_options)


def build_columns(
    outputs: OutputArrays, chunk: InputChunk, formatter: OutputFormatter, ood_reasons: Any
) -> Columns:
    """Return the columns of `predict`.

    Args:
        outputs: The model's outputs for `chunk`.
        chunk: The inputs, with their row indices and file names.
        formatter: Formats the columns of the task.
        ood_reasons: The array of texts that the output `ood_reason` indexes.
    """
    columns = formatter.format_columns(outputs)
    if chunk.file_names is not None:
        columns["file"] = create_pandas_array(chunk.file_names)
    if "novelty" in outputs:
        columns["novelty"] = outputs["novelty"]
        columns["ood_reason"] = ood_reasons.take(outputs["ood_reason"])
    if "accept" in outputs:
        columns["accept"] = outputs["accept"]
    columns["row"] = chunk.row_indices
    return columns


def concatenate_outputs(chunks: list[OutputArrays]) -> OutputArrays:
    """Concatenate the outputs of consecutive `chunks` of rows."""
    if len(chunks) == 1:
        return chunks[0]

    outputs = {}
    for name in chunks[0]:
        outputs[name] = np.concatenate([chunk[name] for chunk in chunks])
    return outputs


def _build_frame(columns: Columns, index: pd.Index | None) -> pd.DataFrame:
    """Build a DataFrame from one block for each dtype. `pd.DataFrame(columns)` takes longer than a small model."""
    arrays = list(columns.values())
    # A pandas extension array is a separate block, so its key is its position.
    positions_by_block: dict[np.dtype | int, list[int]] = {}
    for position, array in enumerate(arrays):
        block_key = array.dtype if isinstance(array, np.ndarray) else position
        positions_by_block.setdefault(block_key, []).append(position)

    blocks = []
    for block_key, positions in positions_by_block.items():
        if isinstance(block_key, int):
            block = arrays[block_key]
        else:
            block = np.array([arrays[position] for position in positions])
        blocks.append((block, np.array(positions)))

    # With views, renaming an axis of the result affects neither the input nor later results.
    row_index = pd.RangeIndex(len(arrays[0])) if index is None else index.view()
    column_index = _get_column_index(tuple(columns)).view()
    return create_dataframe_from_blocks(blocks, row_index, column_index)


@lru_cache(maxsize=16)
def _get_column_index(names: tuple[str, ...]) -> pd.Index:
    return pd.Index(names)
