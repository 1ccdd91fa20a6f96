"""Read NumPy files without unpickling, and validate input arrays."""

import math
import zipfile
import zlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from tokenize import TokenError
from typing import IO, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from end2_lightning.utils import limits
from end2_lightning.utils.errors import UserError

VALUES_PER_CHUNK = 2**21
# Narrower rows count as this many values, which bounds the rows of a chunk.
MIN_VALUES_PER_ROW = 32
#: RGBA has the most channels of any color format.
MAX_COLOR_CHANNELS = 4
GRAYSCALE_OR_RGB_CHANNELS = (1, 3)
# What NumPy and zipfile raise for a corrupt file.
_FORMAT_ERRORS = (
    ValueError,
    EOFError,
    NotImplementedError,
    SyntaxError,
    TokenError,
    zipfile.BadZipFile,
    zlib.error,
)


class _ArrayHeader(NamedTuple):
    shape: tuple[int, ...]
    is_column_major: bool
    dtype: np.dtype


@contextmanager
def _translate_read_errors(path: Path) -> Iterator[None]:
    """Convert an error from reading `path` to a `UserError`."""
    try:
        yield
    except OSError as error:
        reason = error.strerror if error.strerror else error
        raise UserError(
            f"{path} cannot be read ({reason}). Check the path.", code="unreadable_file"
        ) from error
    except _FORMAT_ERRORS as error:
        raise UserError(
            f"{path} is damaged, or is not a NumPy file of plain numbers and text. "
            "Save it again with numpy.savez, without object arrays.",
            code="unreadable_file",
        ) from error


def read_arrays(path: Path) -> dict[str, np.ndarray]:
    """Return the arrays of the .npz file at `path` by name. The single array of an .npy file is named `x`."""
    with _translate_read_errors(path), path.open("rb") as file:
        content = np.load(file, allow_pickle=False)
        if isinstance(content, np.ndarray):
            return {"x": content}
        return {name: np.asarray(array) for name, array in content.items()}


def map_array(path: Path) -> np.ndarray:
    """Return the array of the .npy file at `path` as a read-only memory map."""
    with _translate_read_errors(path):
        return np.lib.format.open_memmap(path, mode="r")


def read_array_shapes(path: Path) -> dict[str, tuple[int, ...]]:
    """Return the shapes of the arrays in the .npz file at `path` by lower-case name. Only the headers are read."""
    shapes = {}
    with _translate_read_errors(path), zipfile.ZipFile(path) as archive:
        for file_name in archive.namelist():
            array_name = file_name.removesuffix(".npy").lower()
            with archive.open(file_name) as file:
                shapes[array_name] = _read_header(file).shape
    return shapes


def iterate_array_chunks(
    path: Path, candidate_names: Sequence[str]
) -> Iterator[tuple[int, np.ndarray]]:
    """Yield the index of the first row and the rows of each chunk of one array.

    Args:
        path: An .npy or .npz file.
        candidate_names: The names to look for, in order, in an .npz file that has several arrays.
    """
    with _translate_read_errors(path), ExitStack() as exit_stack:
        file: IO[bytes] = exit_stack.enter_context(path.open("rb"))
        if path.suffix.lower() == ".npz":
            archive = exit_stack.enter_context(zipfile.ZipFile(file))
            file_names = {name.removesuffix(".npy"): name for name in archive.namelist()}
            if len(file_names) == 1:
                candidate_names = list(file_names)
            file_name = select_array(file_names, candidate_names, path)
            file = exit_stack.enter_context(archive.open(file_name))
        yield from _iterate_npy_chunks(file)


def _iterate_npy_chunks(file: IO[bytes]) -> Iterator[tuple[int, np.ndarray]]:
    shape, is_column_major, dtype = _read_header(file)
    has_no_rows = not shape or 0 in shape
    if is_column_major or has_no_rows or dtype.hasobject:  # the file does not store contiguous rows
        file.seek(0)
        yield 0, np.lib.format.read_array(file, allow_pickle=False)
        return

    total_rows, *row_shape = shape
    row_size = math.prod(row_shape)
    chunk_size = max(1, VALUES_PER_CHUNK // max(row_size, MIN_VALUES_PER_ROW))
    for start in range(0, total_rows, chunk_size):
        row_count = min(chunk_size, total_rows - start)
        content = file.read(row_count * row_size * dtype.itemsize)
        yield start, np.frombuffer(content, dtype).reshape(row_count, *row_shape)


def _read_header(file: IO[bytes]) -> _ArrayHeader:
    version = np.lib.format.read_magic(file)
    if version == (1, 0):
        return _ArrayHeader(*np.lib.format.read_array_header_1_0(file))
    return _ArrayHeader(*np.lib.format.read_array_header_2_0(file))


def select_array[Value](
    arrays: Mapping[str, Value], candidate_names: Sequence[str], path: Path
) -> Value:
    """Return the value in `arrays` of the first of `candidate_names`, ignoring case. Errors name `path`."""
    for name in candidate_names:
        if name in arrays:
            return arrays[name]
        for stored_name in arrays:
            if stored_name.lower() == name:
                return arrays[stored_name]
    expected_names = " or ".join(candidate_names)
    actual_names = ", ".join(arrays) if arrays else "nothing"
    raise UserError(
        f"{path} has no array called {expected_names}; it holds {actual_names}. Save one under that name.",
        code="missing_array",
    )


def is_channels_first(shape: Sequence[int]) -> bool:
    """Return whether `shape` is that of images in torch's layout, [N, C, H, W]."""
    return len(shape) == 4 and _infer_channel_position(*shape[1:]) == "first"


def _infer_channel_position(first_size: int, middle_size: int, last_size: int) -> str | None:
    """Return `first` or `last` for an image with these three axis sizes, or None if the layout is ambiguous."""
    # An axis of up to four entries holds colors.
    if last_size <= MAX_COLOR_CHANNELS:
        is_tiny_square_image = (
            first_size in GRAYSCALE_OR_RGB_CHANNELS and first_size < middle_size == last_size
        )
        return "first" if is_tiny_square_image else "last"
    if first_size <= MAX_COLOR_CHANNELS:
        return "first"
    # Otherwise two equal axes are the height and the width.
    if middle_size == first_size:
        return "last"
    if middle_size == last_size:
        return "first"
    # Otherwise the shortest axis holds the channels.
    if last_size < min(first_size, middle_size):
        return "last"
    if first_size < min(middle_size, last_size):
        return "first"
    return None


def _move_channels_last(
    images: np.ndarray, source_name: str, expected_shape: Sequence[int] | None, channels: str | None
) -> np.ndarray:
    """Return `images` as [N, H, W, C]. Their layout follows from `expected_shape`, `channels` or their own shape."""
    transposed = np.moveaxis(images, 1, -1)
    if expected_shape is not None:
        is_channels_last = images.shape[1:] == tuple(expected_shape)
        return images if is_channels_last else transposed

    if channels == "first" and transposed.shape == images.shape:
        raise UserError(
            f"{source_name} has as many channels as rows and columns, so the layout of new inputs would be ambiguous. "
            "Save it with the channels last, by numpy.moveaxis(x, 1, -1).",
            code="ambiguous_image_layout",
        )
    if not channels:
        channels = _infer_channel_position(*images.shape[1:])
    if channels is None:
        raise UserError(
            f"{source_name} has images of shape {images.shape[1:]}, whose channels could be first or last. "
            "Set data.channels=first or data.channels=last.",
            code="ambiguous_image_layout",
        )
    return transposed if channels == "first" else images


def validate_inputs(
    values: ArrayLike,
    source_name: str,
    expected_shape: Sequence[int] | None = None,
    first_row: int = 0,
    channels: str | None = None,
) -> np.ndarray:
    """Validate numeric inputs, and convert them to the layout of raw rows.

    Args:
        values: Rows [N] or [N, F], or images [N, H, W], [N, H, W, C] or [N, C, H, W].
        source_name: The name of `values` in messages.
        expected_shape: The shape of one training row, if it is known.
        first_row: The number of the first row of `values` in messages.
        channels: The value of `data.channels`: `first`, `last`, or None to infer it.

    Returns:
        A contiguous, writable array [N, F] or [N, H, W, C] of uint8, float32 or float64.
    """
    array = _convert_to_numeric_array(values, source_name)
    original_shape = array.shape[1:]
    if array.ndim in (1, 3):
        array = array[..., None]
    elif array.ndim == 4:
        array = _move_channels_last(array, source_name, expected_shape, channels)

    if expected_shape is not None and array.shape[1:] != tuple(expected_shape):
        raise UserError(
            f"{source_name} has rows of shape {original_shape}; expected the training shape, {tuple(expected_shape)}.",
            code="input_shape_mismatch",
        )
    if array.ndim == 4:
        _, height, width, _ = array.shape
        limits.check_limit("pixels an image", height * width, source_name)

    if array.dtype not in (np.uint8, np.float32):
        array = array.astype(np.float64)
    if array.dtype != np.uint8:
        _check_finite(array, source_name, first_row)
    return np.require(array, requirements=["C", "W"])


def _convert_to_numeric_array(values: ArrayLike, source_name: str) -> np.ndarray:
    """Return `values` as a non-empty numeric array with one to four axes, or raise `UserError`."""
    try:
        array = np.asarray(values)
    except ValueError as error:
        raise UserError(
            f"{source_name} has rows of different lengths; expected a rectangular array.",
            code="ragged_input",
        ) from error
    is_numeric = array.dtype.kind in "buif"
    if not is_numeric or not 1 <= array.ndim <= 4 or array.size == 0:
        raise UserError(
            f"{source_name} holds {array.dtype} of shape {array.shape}; expected numbers of shape "
            "(rows, features), (rows, height, width) or (rows, height, width, channels).",
            code="invalid_array",
        )
    return array


def _check_finite(array: np.ndarray, source_name: str, first_row: int) -> None:
    is_invalid = ~np.isfinite(array)
    if is_invalid.any():
        row_number = first_row + np.argwhere(is_invalid)[0, 0]
        raise UserError(
            f"{source_name} has a missing or infinite value in row {row_number}. Impute it or remove the row.",
            code="missing_value",
        )
