"""Decode a text file, which may be compressed, and split delimited text into records."""

import codecs
import importlib.util
import io
import math
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING

import charset_normalizer
from pandas.io.common import IOHandles, get_handle

from end2_lightning.tabular.parse_options import ParseOptions
from end2_lightning.utils import diagnostics
from end2_lightning.utils.errors import UserError

if TYPE_CHECKING:
    from _csv import Reader as CsvReader

COMPRESSED_SUFFIXES = (".gz", ".bz2", ".xz", ".zip")
UNICODE_ENCODINGS = ["utf_8", "utf_16"]
#: With a second candidate code page, detectors misidentify ordinary Western files, such as one with £ or España.
DEFAULT_CODE_PAGE = "cp1252"
#: The detector needs its input in memory, and a file may not fit.
MAX_DETECTION_BYTES = 2**24
#: From this charset-normalizer mess ratio on, text decoded with `DEFAULT_CODE_PAGE` is rejected as garbled.
MAX_MESS_RATIO = 0.8
#: The mess ratio is unstable on fewer bytes.
MIN_SAMPLE_BYTES = 64
MAX_LISTED_CHARACTERS = 100
MAX_CELL_CHARACTERS = 2**28

#: A word with at least three non-ASCII bytes. With two, short French words such as "été" would count as garbled.
_NON_ASCII_WORD = re.compile(rb"(?<![@-\xff])(?:[@-\x7f]*+[\x80-\xff]){3}[@-\xff]*+")


def _load_csv_module() -> ModuleType:
    """Return a private instance of `_csv`, as `csv.field_size_limit` would change the limit for the entire process."""
    spec = importlib.util.find_spec("_csv")
    assert spec is not None
    assert spec.loader is not None
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    module.field_size_limit(MAX_CELL_CHARACTERS)
    return module


_csv_module = _load_csv_module()
CsvError: type[Exception] = _csv_module.Error


def _open_file(path: Path, mode: str, encoding: str | None = None) -> IOHandles:
    """Open `path`, and decompress it as `pd.read_csv` would. An absolute path is never interpreted as a URL."""
    is_compressed = path.suffix.lower() in COMPRESSED_SUFFIXES
    compression = "infer" if is_compressed else None
    return get_handle(
        path.absolute(), mode, encoding=encoding, compression=compression, is_text=bool(encoding)
    )


def choose_encoding(path: Path, parse_options: ParseOptions) -> str:
    """Return `parse_options.encoding` if it is set, and otherwise the encoding detected in the file `path`."""
    key = f"{parse_options.key_prefix}encoding"
    if parse_options.encoding:
        return _validate_encoding(parse_options.encoding, key)
    return _detect_encoding(path, parse_options.training_encoding, key)


def _validate_encoding(encoding: str, key: str) -> str:
    """Return the canonical name of `encoding`, the value of the option `key`."""
    try:
        io.TextIOWrapper(io.BytesIO(), encoding)
    except (LookupError, TypeError, ValueError) as error:
        raise UserError(
            f"{key}={encoding} is not a text encoding. Use a name such as utf-8, cp1250 or shift_jis.",
            code="invalid_value",
        ) from error
    return codecs.lookup(encoding).name


def _detect_encoding(path: Path, training_encoding: str | None, key: str) -> str:
    """Choose among UTF-8, UTF-16 and one code page: `training_encoding` if it is set, or `DEFAULT_CODE_PAGE`."""
    content = _read_leading_bytes(path)
    if training_encoding:
        code_page = codecs.lookup(training_encoding).name
        sample = b""
    else:
        code_page = codecs.lookup(DEFAULT_CODE_PAGE).name
        sample = _sample_non_ascii_words(content)

    candidates = [*UNICODE_ENCODINGS, code_page]
    detector_input = sample if sample else content
    matches = charset_normalizer.from_bytes(
        detector_input, cp_isolation=candidates, threshold=math.inf
    )
    # A Unicode encoding takes precedence over the code page.
    match = min(matches, key=_is_code_page_match, default=None)
    if match is None or (sample and _is_garbled(match, code_page)):
        raise UserError(
            f"{path} cannot be read as a table (it is not text in UTF-8, UTF-16 or {code_page}). "
            f"Set its encoding with {key}, or save it again as UTF-8 CSV, xlsx or Parquet.",
            code="unreadable_file",
        )

    encoding = codecs.lookup(match.encoding).name
    if encoding == code_page and not encoding.startswith("utf"):
        _report_assumed_encoding(path, content, encoding, key)
    return encoding


def _read_leading_bytes(path: Path) -> bytes:
    """Return at most `MAX_DETECTION_BYTES` of `path`, truncated at a line feed so that no character is split."""
    with _open_file(path, "rb") as file:
        content = file.handle.read(MAX_DETECTION_BYTES)
    if len(content) == MAX_DETECTION_BYTES:
        content, _, _ = content.rpartition(b"\n")
    return content


def _sample_non_ascii_words(content: bytes) -> bytes:
    """Return the distinct words of `content` that have at least three non-ASCII bytes, or `b""` for UTF-16.

    The detector reads only a few chunks of its input, in which a table's ASCII cells would hide garbled ones.
    """
    has_utf16_bom = content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    if has_utf16_bom or content.isascii():
        return b""
    words = dict.fromkeys(match[0] for match in _NON_ASCII_WORD.finditer(content))
    sample = b"".join(word + b" " for word in words)
    repeat_count = 1 + MIN_SAMPLE_BYTES // max(len(sample), 1)
    return sample * repeat_count


def _is_code_page_match(match: charset_normalizer.CharsetMatch) -> bool:
    return match.encoding not in UNICODE_ENCODINGS


def _is_garbled(match: charset_normalizer.CharsetMatch, code_page: str) -> bool:
    return match.encoding == code_page and match.chaos >= MAX_MESS_RATIO


def _report_assumed_encoding(path: Path, content: bytes, encoding: str, key: str) -> None:
    """List the non-ASCII characters of `content`, as text in another code page also decodes without an error."""
    characters = set(content.decode(encoding, "replace"))
    non_ascii_characters = sorted(character for character in characters if not character.isascii())
    preview = "".join(non_ascii_characters[:MAX_LISTED_CHARACTERS])
    diagnostics.emit_note(
        "assumed_encoding",
        f"{path} is not UTF-8, so it is read as {encoding}, which decodes to the characters {preview!r}.",
        f"If those are wrong, set its encoding with {key}.",
    )


def read_lines(path: Path, encoding: str) -> Iterator[str]:
    """Yield the lines of `path`, decoded with `encoding`, with their line endings and without a byte-order mark."""
    with _open_file(path, "r", encoding) as file:
        yield file.handle.readline().removeprefix("\ufeff")
        yield from file.handle


def split_lines(lines: Iterable[str], separator: str, strict: bool = False) -> CsvReader:
    """Return a CSV reader that splits `lines` at `separator`. If `strict` is true, bad quoting raises `CsvError`."""
    return _csv_module.reader(lines, delimiter=separator, skipinitialspace=True, strict=strict)


def read_records(
    lines: Iterable[str], separator: str, path: Path
) -> Iterator[tuple[int, list[str]]]:
    """Split the `lines` of the file `path` at `separator`, and yield each record's last line number and cells.

    Raises:
        UserError: If an unbalanced quote merges several rows into one record.
    """
    record_lines: list[str] = []

    def track_lines() -> Iterator[str]:
        for line in lines:
            record_lines.append(line)
            yield line

    reader = split_lines(track_lines(), separator)
    for cells in reader:
        if len(record_lines) > 1 and _has_unbalanced_quote(record_lines, separator, len(cells)):
            first_line_number = reader.line_num - len(record_lines) + 1
            raise UserError(
                f"{path}, row {first_line_number}, has an unclosed quote that spans the rows below. Close it.",
                code="unclosed_quote",
            )
        record_lines.clear()
        yield reader.line_num, cells


def _has_unbalanced_quote(lines: list[str], separator: str, cell_count: int) -> bool:
    """Return whether the `lines` of one record are invalid CSV, or are complete rows between two unrelated quotes."""
    stripped_lines = [line.rstrip() + "\n" for line in lines]
    try:
        list(split_lines(stripped_lines, separator, strict=True))
    except CsvError:
        return True
    if len(lines) <= 2 or cell_count <= 1 or separator == " ":
        return False
    return all(_is_complete_row(line, separator, cell_count) for line in lines)


def _is_complete_row(line: str, separator: str, cell_count: int) -> bool:
    """Return whether `line` has `cell_count` cells. Prose has a space after a comma, so it does not qualify."""
    if f"{separator} " in line:
        return False
    return line.count(separator) == cell_count - 1
