"""Ingest texts, from one column of a table or from a sequence of strings."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from end2_lightning.config import TextDataConfig, UserDataConfig
from end2_lightning.data.reader import DEFAULT_ARRAY_SUFFIXES
from end2_lightning.ingestion.duplicates import DuplicateIndex
from end2_lightning.ingestion.ingestor import Ingestor
from end2_lightning.ingestion.label_reader import create_label_reader
from end2_lightning.ingestion.raw_dataset import RawDataset
from end2_lightning.ingestion.text_duplicates import build_text_duplicate_index
from end2_lightning.pretrained.text_input import TextInputKind, TextSource
from end2_lightning.pretrained.text_reader import TextReader
from end2_lightning.tabular.file_reader import read_table
from end2_lightning.tabular.parse_options import ParseOptions
from end2_lightning.tabular.table import Table, to_name_list
from end2_lightning.tabular.type_inference import (
    ID_NAME_PATTERN,
    ROW_NUMBER_NAME_PATTERN,
    is_free_text,
)
from end2_lightning.tasks.base import Task
from end2_lightning.utils import console, diagnostics
from end2_lightning.utils.errors import UserError
from end2_lightning.utils.text_normalization import normalize_name

#: A column is inferred to contain the texts only if more than this fraction of its cells are nonempty.
MIN_NONEMPTY_FRACTION = 0.2


@dataclass(frozen=True, eq=False)
class TextIngestor(Ingestor):
    """The `Ingestor` of texts, which remain strings until a network's tokenizer encodes them."""

    input_kind: TextInputKind

    def read_inputs(
        self,
        x: Any,
        source_name: str = "x",
        suffixes: Sequence[str] = DEFAULT_ARRAY_SUFFIXES,
    ) -> TextSource:
        """Return the texts in `x`, which is a file, or an object that is named `source_name` in messages."""
        reader = self.input_kind.reader
        if not reader.is_path(x):
            return TextSource(reader.extract_texts(x, source_name))

        texts: list[str] = []
        for chunk, _ in reader.read_file_texts(Path(x)):
            texts.extend(chunk)
        return TextSource(texts)

    def find_duplicates(self, raw_dataset: RawDataset, config: UserDataConfig) -> DuplicateIndex:
        """Index the equal and nearly equal texts of `raw_dataset`."""
        source = self.read_inputs(raw_dataset.inputs, raw_dataset.inputs_source_name)
        duplicate_index = build_text_duplicate_index(source.texts)
        return replace(duplicate_index, table=raw_dataset.table)


def open_texts(
    path: Path,
    config: TextDataConfig,
    task: Task,
    is_categorical: bool,
) -> tuple[TextInputKind, RawDataset]:
    """Read a table with a column of texts and a column of labels.

    Args:
        path: The table file.
        config: The keys under `data`. Without `config.text`, the text column is inferred.
        task: The task that the labels are for.
        is_categorical: Whether `data.categorical` lists the target.

    Returns:
        The input kind, and the rows.
    """
    target_names = to_name_list(config.target)
    text_names = to_name_list(config.text)
    parse_options = ParseOptions(
        config.decimal,
        missing=config.missing,
        training_header=config.header,
        encoding=config.encoding,
        declared_roles=dict.fromkeys(map(normalize_name, target_names), "target"),
    )
    if len(text_names) > 1:
        raise UserError(
            "data=text reads one column, and data.text lists several. Name one, or use data=table.",
            code="unsupported_setting",
        )

    table = read_table(path, [*text_names, *target_names], parse_options, config.sheet)
    target = table.resolve_target(config.target)
    input_columns = list(table.cells.columns.drop(target))
    text_column = _resolve_text_column(table, input_columns, config)

    reader = TextReader(
        column=text_column,
        parse_options=parse_options,
        sheet=config.sheet,
        encoding=config.encoding,
    )
    texts = reader.get_table_texts(table)
    _report_texts(texts, table, text_column, path)

    raw_dataset = RawDataset.from_table(table, target, create_label_reader(task), is_categorical)
    return TextInputKind(reader), replace(raw_dataset, inputs=texts)


def _resolve_text_column(table: Table, input_columns: list[str], config: TextDataConfig) -> str:
    """Return the one of `input_columns` that `config.text` names, or else the inferred one."""
    if not config.text:
        return _infer_text_column(table, input_columns, config)

    column = table.resolve_name(config.text)
    if column not in input_columns:
        raise UserError(
            f"data.text and data.target are both {column!r}. Name two different columns.",
            code="conflicting_settings",
        )
    return column


def _infer_text_column(table: Table, input_columns: list[str], config: TextDataConfig) -> str:
    """Return the only one of `input_columns` that can contain the texts, or else the only one with free text."""
    if len(input_columns) == 1:
        return input_columns[0]

    reserved_columns = set()
    for name in (config.group, config.time, config.weight):
        if name:
            reserved_columns.add(table.resolve_name(name))

    candidates = []
    for column in input_columns:
        if column in reserved_columns:
            continue
        nonempty_count = (table.get_texts(column) != "").sum()
        if nonempty_count > MIN_NONEMPTY_FRACTION * len(table):
            candidates.append(column)

    if len(candidates) > 1:
        candidates = [column for column in candidates if not _has_identifier_name(column)]
    if len(candidates) > 1:
        candidates = [column for column in candidates if _is_free_text_column(table, column)]
    if len(candidates) != 1 or table.get_column_type(candidates[0]) != "category":
        raise UserError(
            f"data=text needs the column of {table.source_name} that contains the texts. Add data.text=COLUMN.",
            code="missing_setting",
        )
    return candidates[0]


def _has_identifier_name(column: str) -> bool:
    return bool(ID_NAME_PATTERN.search(column) or ROW_NUMBER_NAME_PATTERN.search(column))


def _is_free_text_column(table: Table, column: str) -> bool:
    return table.get_column_type(column) == "category" and is_free_text(table, column)


def _report_texts(texts: Sequence[str], table: Table, column: str, path: Path) -> None:
    """Print a summary of the `texts` in `column`, or raise `UserError` if all are empty."""
    empty_count = sum(not text.strip() for text in texts)
    if empty_count == len(texts):
        raise UserError(
            f"The column {column!r} of {path} is empty. Choose another data.text.",
            code="empty_input",
        )

    formatted_count = console.format_count(len(table), "text")
    console.print_message(f"Read {formatted_count} from the column {column!r} of {path}")
    if table.encoding:
        console.print_message(f"  Encoding: {table.encoding}")
    if empty_count:
        empty_texts = console.format_count(empty_count, "empty text")
        diagnostics.emit_note("empty_texts", f"{path} has {empty_texts}. Such rows are kept.")
