"""The readers of numeric arrays. They accept objects, NumPy files, and table files whose columns are in order."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Annotated, Any, ClassVar

import numpy as np
import pandas as pd

from end2_lightning.data.numpy_files import iterate_array_chunks, validate_inputs
from end2_lightning.data.reader import DEFAULT_ARRAY_SUFFIXES, InputChunk, Reader
from end2_lightning.tabular.file_reader import read_chunks, read_table
from end2_lightning.tabular.file_types import is_image_path
from end2_lightning.tabular.object_encoding import is_named_rows
from end2_lightning.tabular.parse_options import ParseOptions, build_parse_options
from end2_lightning.tabular.row_parser import RowEncoder
from end2_lightning.tabular.schema import Column
from end2_lightning.tabular.table import Table, Target, convert_to_pandas, to_name_list
from end2_lightning.tabular.total_rows import drop_total_rows
from end2_lightning.utils import diagnostics
from end2_lightning.utils.errors import UserError
from end2_lightning.utils.named_inputs import Inputs
from end2_lightning.utils.stored_names import NOT_STORED

NUMPY_SUFFIXES = (".npy", ".npz")


@dataclass(frozen=True)
class ArrayReader(Reader):
    """Reads arrays of numbers. The other built-in readers extend it, as each of them accepts table files.

    Attributes:
        parse_options: How the cells of a table file are parsed. It is not saved.
        sheet: The sheet of a workbook to read. It is not saved.
    """

    parse_options: Annotated[ParseOptions, NOT_STORED] = field(
        default=ParseOptions(key_prefix=""), kw_only=True
    )
    sheet: Annotated[str | None, NOT_STORED] = field(default=None, kw_only=True)

    #: The suffixes of the files that this reader accepts, and that are not tables.
    non_table_suffixes: ClassVar[tuple[str, ...]] = NUMPY_SUFFIXES

    def iterate_chunks(
        self, x: Any, source_name: str = "x", suffixes: Sequence[str] = DEFAULT_ARRAY_SUFFIXES
    ) -> Iterator[InputChunk]:
        if not self.is_path(x):
            inputs = self.encode_inputs(convert_to_pandas(x), source_name)
            yield InputChunk(inputs, np.arange(len(inputs)))
            return

        path = Path(x)
        if not path.exists():
            raise UserError(f"{x} does not exist. Check the path.", code="file_not_found")
        yield from self.iterate_file_chunks(path, suffixes)

    def encode_inputs(self, x: Any, source_name: str, first_row: int = 0) -> Inputs:
        reject_string(x, source_name)
        if is_named_rows(x) and isinstance(x, Mapping | list | tuple):
            raise UserError(
                f"{source_name} has named values, but the model was trained without column names. Pass an array.",
                code="modality_mismatch",
            )
        if isinstance(x, pd.Series) and x.shape == self.shape:
            x = x.to_numpy()[None]
        return validate_inputs(detach_to_cpu(x), source_name, self.shape, first_row)

    def iterate_file_chunks(
        self, path: Path, array_suffixes: Sequence[str]
    ) -> Iterator[InputChunk]:
        """Read the existing file `path` in chunks. `array_suffixes` select the array `x<suffix>` of an .npz file."""
        if is_image_path(path):
            raise UserError(
                f"{path} is for a model of images, but this model takes rows. Pass a table or an array.",
                code="modality_mismatch",
            )
        if path.suffix.lower() not in NUMPY_SUFFIXES:
            yield from self.iterate_table_chunks(path)
            return

        array_names = [f"x{suffix}" for suffix in array_suffixes]
        for first_row, array in iterate_array_chunks(path, array_names):
            inputs = self.encode_inputs(array, str(path), first_row)
            yield InputChunk(inputs, first_row + np.arange(len(array)))

    def iterate_table_chunks(self, path: Path) -> Iterator[InputChunk]:
        """Read the columns of the table file `path` by position. A missing value raises `UserError`."""
        encoder = None
        for table in read_chunks(path, [], self.parse_options, self.sheet):
            if encoder is None:
                table.require_header()
                columns = [Column(name, "number") for name in table.cells]
                encoder = RowEncoder(columns, table.parse_options, table.source_name)
            values = encoder.encode_table(table)
            _reject_missing_values(values, table)
            inputs = self.encode_inputs(values, table.source_name)
            yield InputChunk(inputs, table.data_row_indices)

    def try_read_table(self, path: Path) -> Table | None:
        """Read all cells of `path`, or return None if it is not a table. Findings are left to `iterate_chunks`."""
        if not path.exists():
            return None
        if path.suffix.lower() in self.non_table_suffixes or is_image_path(path):
            return None
        with diagnostics.suppress_findings():
            return read_table(path, self.required_columns, self.parse_options, self.sheet)

    @property
    def required_columns(self) -> list[str]:
        """The column names that identify the header row of a table."""
        return []

    @property
    def max_unlabeled_column_count(self) -> int:
        """The largest number of columns that a table without labels may have."""
        return self.row_size

    @property
    def training_target(self) -> Target | None:
        """The label column of the training table, if it is known."""
        return None

    def read_labeled_table(self, path: Path, target: Target) -> tuple[Table, Any]:
        """Read the table file `path`, which has the label column `target`.

        Returns:
            The table, and its inputs in a form that `encode_inputs` accepts: here, the other columns in order.
        """
        table = read_table(path, to_name_list(target), self.parse_options, self.sheet)
        table = drop_total_rows(table, target)
        input_names = table.cells.columns.drop(table.resolve_target(target))
        input_columns = [table.get_numbers(name, required=True) for name in input_names]
        return table, np.transpose(input_columns)


class TensorReader(ArrayReader):
    """Reads arrays of exactly the training shape, without interpreting their axes."""

    def encode_inputs(self, x: Any, source_name: str, first_row: int = 0) -> Inputs:
        reject_string(x, source_name)
        array = np.asarray(detach_to_cpu(x))
        row_shape = array.shape[1:]
        if row_shape != self.shape:
            raise UserError(
                f"{source_name} has rows of shape {row_shape}; expected the training shape, {self.shape}. Reshape it.",
                code="input_shape_mismatch",
            )
        flat_rows = array.reshape(len(array), -1)
        flat_rows = validate_inputs(flat_rows, source_name, None, first_row)
        return flat_rows.reshape(array.shape)


def apply_reading_options(reader: Reader, options: Mapping[str, object]) -> ArrayReader:
    """Return a copy of `reader` that parses tables with the user's `options`, whose keys are in `PARSE_OPTION_KEYS`."""
    assert isinstance(reader, ArrayReader)
    if not options:
        return reader
    parse_options, sheet = build_parse_options(**options)
    return replace(reader, parse_options=parse_options, sheet=sheet)


def reject_string(x: object, source_name: str) -> None:
    """Raise `UserError` if `x`, whose name in messages is `source_name`, is a string."""
    if isinstance(x, str):
        raise UserError(
            f"{source_name} is a string. Pass the rows themselves, or their file as a pathlib.Path.",
            code="invalid_input_type",
        )


def detach_to_cpu(x: Any) -> Any:
    """Return `x` detached and on the CPU if it is a tensor, and otherwise unchanged, without importing torch."""
    if hasattr(type(x), "detach"):
        return x.detach().cpu()
    return x


def _reject_missing_values(values: np.ndarray, table: Table) -> None:
    """Raise `UserError` for the first NaN in `values` [N, C], the parsed cells of `table`."""
    missing_cells = np.argwhere(np.isnan(values))
    if not len(missing_cells):
        return
    row_index, column_index = missing_cells[0]
    row = table.cells.index[row_index]
    name = table.cells.columns[column_index]
    raise UserError(
        f"{table.source_name}, row {row}, column {name!r} has no number. Enter a number in that cell.",
        code="missing_value",
    )
