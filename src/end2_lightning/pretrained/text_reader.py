"""Read texts from a user's files and objects, and tokenize them. This module does not import torch."""

import itertools
import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import numpy as np
import pandas as pd

from end2_lightning.data.reader import InputChunk
from end2_lightning.tabular.array_reader import ArrayReader
from end2_lightning.tabular.file_reader import READERS_BY_SUFFIX, read_chunks, read_table, read_text
from end2_lightning.tabular.file_types import is_image_path
from end2_lightning.tabular.parse_options import ParseOptions
from end2_lightning.tabular.table import (
    Table,
    Target,
    index_by_normalized_name,
    match_names,
    to_name_list,
)
from end2_lightning.utils import console, diagnostics
from end2_lightning.utils.errors import UserError
from end2_lightning.utils.extras import require_extra
from end2_lightning.utils.named_inputs import Named
from end2_lightning.utils.stored_names import StoredAs

if TYPE_CHECKING:
    from tokenizers import Tokenizer

#: The maximum number of windows into which a long text is split.
MAX_WINDOWS = 8
# Only this many characters at each end of a text are tokenized, which is more than its windows hold.
MAX_CHARACTERS_PER_END = 2**16
# The number of UTF-8 bytes of a text that a reader with `truncates` tokenizes.
TRUNCATED_TEXT_BYTES = 4096
MAX_BYTES_PER_CHARACTER = 4
TEXTS_PER_CHUNK = 1024
FILE_SUFFIXES = (".csv", ".tsv", ".txt", *READERS_BY_SUFFIX)

# The limits on the padding tokens and on all tokens of one forward pass. A GPU has far more overhead per call.
MAX_CPU_GROUP_PADDING = 96
MAX_CPU_GROUP_TOKENS = 4096
MAX_GPU_GROUP_PADDING = 8192
MAX_GPU_GROUP_TOKENS = 32_768


def create_text_batch(texts: Sequence[str]) -> Named:
    """Return a batch whose component `text` holds `texts` [N], stripped and without NULs or lone surrogates."""
    cleaned_texts = []
    for text in texts:
        stripped = text.strip().replace("\0", " ")
        cleaned_texts.append(stripped.encode(errors="replace").decode())
    return Named(text=np.array(cleaned_texts, object))


def get_unknown_token_id(tokenizer: Tokenizer) -> int:
    """Return the ID of the unknown token of `tokenizer`, or -1 if it has none, as in byte-level tokenizers."""
    model_config = json.loads(tokenizer.to_str())["model"]
    unknown_token = model_config.get("unk_token")
    token_id = model_config.get("unk_id")
    if unknown_token:
        token_id = tokenizer.token_to_id(unknown_token)
    return -1 if token_id is None else token_id


@dataclass(frozen=True)
class TextReader(ArrayReader):
    """Reads texts from strings, tables and .txt files, which hold one text per line.

    Attributes:
        column: The name of a table's text column. With None, a table must have only one column.
        tokenizer: The content of the network's tokenizer.json, whose truncation length is the window size.
        truncates: Whether only the first window is read. It is true only for a saved model that was trained that way.
        encoding: The value of `data.encoding`, which is assumed for a new file that is not Unicode.
    """

    shape: Annotated[tuple[int, ...], StoredAs("shape")] = ()
    column: Annotated[str | None, StoredAs("column")] = None
    tokenizer: Annotated[str | None, StoredAs("tokenizer")] = None
    truncates: Annotated[bool, StoredAs("cuts")] = False
    encoding: Annotated[str | None, StoredAs("encoding")] = None

    row_size = 4096
    non_table_suffixes = (".txt",)
    dynamic_axes = ("batch", "tokens")

    @property
    def required_columns(self) -> list[str]:
        return [self.column] if self.column else []

    @property
    def max_unlabeled_column_count(self) -> int:
        return 1

    @property
    def _file_parse_options(self) -> ParseOptions:
        return replace(self.parse_options, training_encoding=self.encoding)

    def encode_inputs(self, x: Any, source_name: str, first_row: int = 0) -> Named:
        """Return the texts of `x` as a raw batch. In messages it is `source_name`, and starts at `first_row`."""
        if isinstance(x, str) and _is_path_like(x):
            diagnostics.emit_warning(
                "text_or_path",
                f"{x!r:.80} is read as a text.",
                "To read a file, pass it as a pathlib.Path.",
            )
        texts = self.extract_texts(x, source_name, first_row)
        self._warn_about_truncation(self.count_truncated_texts(texts), source_name)
        return create_text_batch(texts)

    def iterate_file_chunks(
        self, path: Path, array_suffixes: Sequence[str]
    ) -> Iterator[InputChunk]:
        """Yield the texts of the file `path` in chunks of at most `TEXTS_PER_CHUNK`."""
        truncated_count = 0
        for texts, row_indices in self.read_file_texts(path):
            truncated_count += self.count_truncated_texts(texts)
            for start in range(0, len(texts), TEXTS_PER_CHUNK):
                stop = start + TEXTS_PER_CHUNK
                batch = create_text_batch(texts[start:stop])
                yield InputChunk(batch, row_indices[start:stop])
        self._warn_about_truncation(truncated_count, str(path))

    def _warn_about_truncation(self, truncated_count: int, source_name: str) -> None:
        if not truncated_count:
            return
        formatted_count = console.format_count(truncated_count, "text")
        diagnostics.emit_warning(
            "texts_cut",
            f"The model reads only {self.truncation_description} of {formatted_count} in {source_name}.",
        )

    def read_file_texts(self, path: Path) -> Iterator[tuple[list[str], np.ndarray]]:
        """Yield the texts of the table or .txt file `path` in chunks, each with its 0-based data row indices."""
        if not path.exists() or is_image_path(path):
            raise UserError(
                f"{path} is not a file. Name a table, or a .txt file with one text per line.",
                code="file_not_found",
            )

        if path.suffix.lower() != ".txt":
            tables = read_chunks(path, self.required_columns, self._file_parse_options, self.sheet)
            for table in tables:
                yield self.get_table_texts(table), table.data_row_indices
            return

        content = read_text(path, self._file_parse_options)
        if not content:
            raise UserError(f"{path} is empty; expected one text per line.", code="empty_input")
        lines = content.removesuffix("\n").split("\n")
        yield lines, np.arange(len(lines))

    def try_read_table(self, path: Path) -> Table | None:
        """Call `ArrayReader.try_read_table` on `path`, with the encoding of the training file as the fallback."""
        reader = replace(self, parse_options=self._file_parse_options)
        return ArrayReader.try_read_table(reader, path)

    def read_labeled_table(self, path: Path, target: Target) -> tuple[Table, list[str]]:
        """Return the table at `path`, which must have the `target` columns, and its texts."""
        target_columns = to_name_list(target)
        required_columns = [*self.required_columns, *target_columns]
        table = read_table(path, required_columns, self._file_parse_options, self.sheet)
        input_table = table.drop_columns(target_columns)
        return table, self.get_table_texts(input_table)

    def get_table_texts(self, table: Table) -> list[str]:
        """Return the texts of `table` verbatim. An empty cell is an empty text, and `NA` is an ordinary text."""
        column_name = self._find_text_column(list(table.cells), table.source_name)
        cells = table.get_column(column_name)
        filled_cells = cells.astype(object).where(cells.notna(), "")
        return [str(cell) for cell in filled_cells]

    def extract_texts(self, x: Any, source_name: str, first_row: int = 0) -> list[str]:
        """Return the texts of a Python object. A missing value becomes an empty text.

        Args:
            x: A string, a sequence of strings, or named rows: a DataFrame, a Series, a dict or a list of dicts.
            source_name: The name of `x` in messages.
            first_row: The number of the first row of `x` in messages.

        Raises:
            UserError: If `x` is empty, or has a value that is neither a string nor missing.
        """
        values = self._select_text_values(x, source_name)
        is_sequence = isinstance(values, Sequence | pd.Series | pd.Index | np.ndarray)
        if not is_sequence or len(values) == 0:
            raise UserError(
                f"{source_name} contains no texts; expected a string, a list of strings or a DataFrame.",
                code="empty_input",
            )

        texts = []
        for row_index, value in enumerate(values, first_row):
            if isinstance(value, str):
                texts.append(value)
            elif pd.isna(value) is True:
                texts.append("")
            else:
                raise UserError(
                    f"{source_name} has {type(value).__name__} in row {row_index}; expected a string for each text.",
                    code="invalid_input_type",
                )
        return texts

    def _select_text_values(self, x: Any, source_name: str) -> Any:
        """Return the text column of `x` if it has named rows, a list if it is one string, and otherwise `x`."""
        if isinstance(x, str | Mapping):
            x = [x]

        if _is_list_of_mappings(x):
            return [row[self._find_text_column(list(row), source_name)] for row in x]
        if isinstance(x, pd.DataFrame):
            return x[self._find_text_column(list(x.columns), source_name)]
        if isinstance(x, pd.Series) and self.column in x.index:
            # The Series is one row of a table.
            return [x[self.column]]
        return x

    def _find_text_column(self, column_names: list[Any], source_name: str) -> Any:
        if self.column:
            names_by_key = index_by_normalized_name(column_names, source_name)
            return match_names([self.column], names_by_key, source_name)[0]
        if len(column_names) != 1:
            raise UserError(
                f"{source_name} has {len(column_names)} columns, and the model has no text column name. "
                "Pass only the texts.",
                code="invalid_input_type",
            )
        return column_names[0]

    @cached_property
    def _loaded_tokenizer(self) -> Tokenizer:
        require_extra("pretrained", "A text model", "tokenizers")
        import tokenizers

        tokenizer = tokenizers.Tokenizer.from_str(str(self.tokenizer))
        if not self.truncates:
            tokenizer.no_truncation()
        return tokenizer

    @cached_property
    def window_size(self) -> int:
        """The number of tokens that the network reads at a time."""
        tokenizer_config = json.loads(str(self.tokenizer))
        return tokenizer_config["truncation"]["max_length"]

    @cached_property
    def special_token_counts(self) -> tuple[int, int]:
        """The numbers of tokens that the tokenizer adds before a text, including any prompt, and after it."""
        # The text "a" is one token.
        special_mask = self._loaded_tokenizer.encode("a").special_tokens_mask
        suffix_length = 0
        if 0 in special_mask:  # 0 marks a token of the text, and 1 a special token
            suffix_length = special_mask[::-1].index(0)
        prefix_length = max(len(special_mask) - suffix_length - 1, 0)
        return prefix_length, suffix_length

    @cached_property
    def token_scores(self) -> np.ndarray:
        """A score [V] for each token ID: -1 for the unknown token, 1 for any other with a letter, and otherwise 0."""
        vocabulary = self._loaded_tokenizer.get_vocab()
        scores = np.zeros(max(vocabulary.values()) + 1, np.int8)
        for token, token_id in vocabulary.items():
            if any(map(str.isalpha, token)):
                scores[token_id] = 1

        unknown_token_id = get_unknown_token_id(self._loaded_tokenizer)
        if unknown_token_id >= 0:
            scores[unknown_token_id] = -1
        return scores

    @cached_property
    def special_token_score(self) -> int:
        """The sum of `token_scores` over the tokens that the tokenizer adds to every text."""
        token_ids = self._loaded_tokenizer.encode("a").ids
        prefix_length, suffix_length = self.special_token_counts
        suffix_start = len(token_ids) - suffix_length
        special_ids = token_ids[:prefix_length] + token_ids[suffix_start:]
        return int(self.token_scores[special_ids].sum())

    @property
    def truncation_description(self) -> str:
        """What the network reads of a text that is too long, as a phrase for messages."""
        if self.truncates:
            return f"the first {self.window_size} tokens"
        return f"{MAX_WINDOWS} passages of {self.window_size} tokens, from the start to the end,"

    def tokenize_text(self, text: str) -> list[int]:
        """Return the token IDs of `text`. There is always at least one."""
        if self.truncates:
            content = text.encode(errors="replace")[:TRUNCATED_TEXT_BYTES]
            text = content.decode(errors="ignore")
        elif len(text) > 2 * MAX_CHARACTERS_PER_END:
            text = f"{text[:MAX_CHARACTERS_PER_END]} {text[-MAX_CHARACTERS_PER_END:]}"

        token_ids = self._loaded_tokenizer.encode(text).ids
        if not token_ids:
            return [0]
        return token_ids

    def count_truncated_texts(self, texts: Sequence[str]) -> int:
        """Count the `texts` that have more tokens than the network reads."""
        if not self.tokenizer:
            return 0

        special_count = sum(self.special_token_counts)
        if self.truncates:
            max_tokens = self.window_size - 1
        else:
            max_tokens = special_count + MAX_WINDOWS * (self.window_size - special_count)

        truncated_count = 0
        for text in create_text_batch(texts)["text"]:
            # A token spans at least one byte, so short texts need not be tokenized.
            upper_bound = MAX_BYTES_PER_CHARACTER * len(text) + special_count
            if upper_bound > max_tokens and len(self.tokenize_text(text)) > max_tokens:
                truncated_count += 1
        return truncated_count

    def build_export_metadata(self) -> dict[str, Any]:
        """Return the metadata of an exported model, which takes tokens."""
        return {"inputs": "tokens", "columns": [], "reader": self.to_spec()}

    def build_input_feed(self, inputs: Named, form: str = "single") -> dict[str, np.ndarray]:
        """Return the right-padded `input_ids` and `attention_mask` [N, T] of the raw batch `inputs`."""
        sequences = [self.tokenize_text(text) for text in inputs["text"]]
        lengths = np.array([len(sequence) for sequence in sequences], np.int64)
        max_length = lengths.max(initial=1)
        mask = np.arange(max_length) < lengths[:, None]

        input_ids = np.zeros(mask.shape, np.int64)
        input_ids[mask] = list(itertools.chain.from_iterable(sequences))
        return {"input_ids": input_ids, "attention_mask": mask.astype(np.int64)}


def _is_path_like(text: str) -> bool:
    return text.lower().endswith(FILE_SUFFIXES) and " " not in text


def _is_list_of_mappings(x: object) -> bool:
    if not isinstance(x, list | tuple) or not x:
        return False
    return all(isinstance(row, Mapping) for row in x)


def group_by_length(lengths: np.ndarray, device_type: str = "cpu") -> list[np.ndarray]:
    """Group sequences by length. A group ends where its padding would cost more than another forward pass.

    Args:
        lengths: The token count [N] of each sequence.
        device_type: The type of the device that runs the network.

    Returns:
        The sequence indices of each group, by decreasing length.
    """
    max_padding = MAX_GPU_GROUP_PADDING
    max_tokens = MAX_GPU_GROUP_TOKENS
    if device_type == "cpu":
        max_padding = MAX_CPU_GROUP_PADDING
        max_tokens = MAX_CPU_GROUP_TOKENS

    order = np.argsort(-lengths, kind="stable")
    sorted_lengths = lengths[order].tolist()
    boundaries = []
    group_start = 0
    padding_count = 0
    for position, length in enumerate(sorted_lengths):
        padded_length = sorted_lengths[group_start]
        padding_count += padded_length - length
        group_size = position - group_start
        is_full = padding_count > max_padding or group_size * padded_length >= max_tokens
        if group_size > 0 and is_full:
            boundaries.append(position)
            group_start = position
            padding_count = 0
    return np.split(order, boundaries)
