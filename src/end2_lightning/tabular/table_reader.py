"""The reader of a model that was trained on a table. It converts files and objects to codes [N, C]."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import pandas as pd

from end2_lightning.data.reader import InputChunk
from end2_lightning.tabular.array_reader import ArrayReader, detach_to_cpu, reject_string
from end2_lightning.tabular.cell_parser import MissingValues
from end2_lightning.tabular.file_reader import read_chunks, read_table
from end2_lightning.tabular.object_encoding import encode_object, is_named_rows
from end2_lightning.tabular.parse_options import ParseOptions
from end2_lightning.tabular.row_parser import RowEncoder
from end2_lightning.tabular.schema import Column, TableSchema
from end2_lightning.tabular.table import Table, Target, to_name_list
from end2_lightning.tabular.total_rows import drop_total_rows
from end2_lightning.utils.errors import UserError
from end2_lightning.utils.stored_names import StoredAs

#: Represents an unseen category in the input of an exported model. U+FFFF is a noncharacter, so no category has it.
UNSEEN_CATEGORY_NAME = "\uffff"


@dataclass(frozen=True)
class TableReader(ArrayReader):
    """Matches named rows to the fitted columns by name, and an array's columns by position.

    Attributes:
        shape: The shape of one row of features, `(F,)`.
        columns: The fitted columns, and the format of the training file.
    """

    columns: Annotated[TableSchema, StoredAs("columns")]
    export_forms = ("single", "columns")

    @cached_property
    def _merged_options(self) -> ParseOptions:
        return self.columns.merge_parse_options(self.parse_options)

    def encode_inputs(self, x: Any, source_name: str, first_row: int = 0) -> np.ndarray:
        reject_string(x, source_name)
        encoder = RowEncoder(self.columns.columns, self._merged_options, source_name)
        if isinstance(x, Table):
            codes = encoder.encode_table(x)
        elif is_named_rows(x):
            codes = encode_object(encoder, x)
        else:
            frame = self._convert_array_to_frame(x, source_name)
            codes = encode_object(encoder, frame)
        encoder.emit_warnings()
        return codes

    def _convert_array_to_frame(self, x: Any, source_name: str) -> pd.DataFrame:
        """Name the columns of `x`, which are either the model's columns or all training columns but the target."""
        dtype = None if hasattr(x, "dtype") else object
        cells = np.asarray(detach_to_cpu(x), dtype)
        for names in (self.columns.names, self.columns.unlabeled_column_names):
            if cells.shape[1:] == (len(names),) and cells.size:
                native_dtype = cells.dtype.newbyteorder("=")
                native_cells = cells.astype(native_dtype, copy=False)
                return pd.DataFrame(native_cells, columns=names)

        expected_names = ", ".join(self.columns.names)
        raise UserError(
            f"{source_name} has the shape {cells.shape}; expected (N, {len(self.columns.names)}). "
            f"Pass rows of {expected_names:.200}.",
            code="input_shape_mismatch",
        )

    def iterate_table_chunks(self, path: Path) -> Iterator[InputChunk]:
        encoder = RowEncoder(self.columns.columns, self._merged_options, str(path))
        for table in read_chunks(path, self.columns.names, self._merged_options, self.sheet):
            yield InputChunk(encoder.encode_table(table), table.data_row_indices)
        encoder.emit_warnings()

    def try_read_table(self, path: Path) -> Table | None:
        reader = replace(self, parse_options=self._merged_options)
        return ArrayReader.try_read_table(reader, path)

    @property
    def required_columns(self) -> list[str]:
        return self.columns.names

    @property
    def max_unlabeled_column_count(self) -> int:
        return len(self.columns.file_column_names)

    @property
    def training_target(self) -> Target | None:
        return self.columns.target

    def read_labeled_table(self, path: Path, target: Target) -> tuple[Table, Table]:
        input_names = self.columns.names
        target_names = to_name_list(target)
        table = read_table(path, input_names + target_names, self._merged_options, self.sheet)
        table = drop_total_rows(table, target)

        target_columns = {table.resolve_name(name) for name in target_names}
        input_columns = {table.resolve_name(name) for name in input_names}
        if target_columns & input_columns:
            raise UserError(
                f"target={target} is one of the model's inputs. Set target to the column that the model predicts.",
                code="conflicting_settings",
            )
        return table, table

    @property
    def exported_shape(self) -> tuple[int, ...]:
        return (self.columns.code_count,)

    def build_export_metadata(self) -> dict[str, Any]:
        """Return an exported model's metadata. Statistics, aliases and term models are stored only in its graph."""
        missing_values = MissingValues(self.columns.missing_values)
        stripped_columns = []
        for column in self.columns:
            stripped_columns.append(replace(column, statistics=[], category_aliases={}, terms=None))
        stripped_schema = replace(self.columns, columns=stripped_columns)
        stripped_reader = replace(self, columns=stripped_schema)

        return super().build_export_metadata() | {
            "columns": [_describe_column(column, missing_values) for column in self.columns],
            "gap_words": sorted(missing_values.tokens),
            "gap_numbers": sorted(missing_values.numbers),
            "reader": stripped_reader.to_spec(),
        }

    def build_input_feed(self, inputs: np.ndarray, form: str = "single") -> dict[str, np.ndarray]:
        if form != "columns":
            return super().build_input_feed(inputs, form)

        feed = {}
        token_start = len(self.columns.names)
        for column, codes in zip(self.columns, inputs.T, strict=False):
            if column.vocabulary:
                token_stop = token_start + column.vocabulary.max_length
                feed[column.name] = inputs[:, token_start:token_stop].astype(np.int64)
                token_start = token_stop
            elif column.column_type == "category":
                category_names = self._category_names[column.name]
                feed[column.name] = category_names[codes.astype(np.intp)]
            else:
                feed[column.name] = codes.copy()
        return feed

    @cached_property
    def _category_names(self) -> dict[str, np.ndarray]:
        """Each column's categories, indexed by code. `UNSEEN_CODE` indexes the last, `UNSEEN_CATEGORY_NAME`."""
        names_by_column = {}
        for column in self.columns:
            names = [*column.category_codes, UNSEEN_CATEGORY_NAME]
            names_by_column[column.name] = np.array(names, object)
        return names_by_column


def _describe_column(column: Column, missing_values: MissingValues) -> dict[str, object]:
    """Return the entry of `column` in an exported model's metadata."""
    description: dict[str, object] = {"name": column.name, "kind": column.column_type}
    if column.vocabulary:
        description["tokens"] = column.vocabulary.max_length
    elif column.column_type == "category":
        description["exact"] = column.is_case_sensitive
        description["codes"] = column.get_codes_by_name(missing_values)
    elif column.column_type == "date":
        description["utc"] = column.has_timezone is not False
    return description
