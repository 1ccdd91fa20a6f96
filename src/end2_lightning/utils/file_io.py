"""Write files atomically, and read the versioned JSON files of runs and sweeps. This module does not import torch."""

import json
import os
import uuid
import zipfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from end2_lightning.utils.errors import UserError

RESULTS_FORMAT = 1


@contextmanager
def open_atomically(path: Path) -> Iterator[BinaryIO]:
    """Yield a temporary file that replaces `path` when the block completes. Missing directories are created.

    If the writer is interrupted, a reader of `path` sees either the previous content or the complete new content.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = path.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        with temporary_path.open("wb") as file:
            yield file
        temporary_path.replace(path)
    except OSError as error:
        # The message should name `path`, and not the temporary file.
        raise OSError(error.errno, error.strerror, os.fspath(path)) from error
    finally:
        with suppress(OSError):
            temporary_path.unlink()


def write_atomically(path: Path, content: bytes) -> None:
    """Write `content` to `path` through `open_atomically`."""
    with open_atomically(path) as file:
        file.write(content)


def write_json(path: Path, content: object) -> None:
    """Write `content` to `path` as indented JSON, atomically."""
    text = json.dumps(content, indent=2) + "\n"
    write_atomically(path, text.encode())


def write_arrays(path: Path, arrays: Mapping[str, np.ndarray]) -> None:
    """Write `arrays` to the .npz file `path`, atomically and without pickles.

    `np.savez` is not used, as it cannot store an array named `file` or `allow_pickle`.
    """
    with open_atomically(path) as file, zipfile.ZipFile(file, "w") as archive:
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as entry:
                np.save(entry, array, allow_pickle=False)


def read_json(path: Path) -> dict[str, Any]:
    """Return the content of `path`, a JSON file of a run or a sweep.

    Raises:
        UserError: If the file is missing or corrupt, or its `format` exceeds `RESULTS_FORMAT`.
    """
    try:
        content = json.loads(path.read_bytes())
        is_newer = content["format"] > RESULTS_FORMAT
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise create_corrupt_run_error(path, error) from error

    if is_newer:
        raise UserError(
            f"{path} has format {content['format']}, which is newer than {RESULTS_FORMAT}. Upgrade end2-lightning.",
            code="newer_format",
        )
    return content


def create_corrupt_run_error(path: Path, error: Exception) -> UserError:
    """Return the error for the result file `path`, whose reader raised `error`."""
    reason = getattr(error, "strerror", None)
    if not reason:
        reason = str(error).strip()
    return UserError(
        f"{path} is missing or corrupt ({reason}). Run the command again to restore it.",
        code="corrupt_run",
    )


def read_relative_paths(path: Path) -> set[str]:
    """Return the paths that the file `path` lists, one per line, or an empty set if it does not exist.

    Absolute paths and those with `..` are dropped, as they may lead out of the file's directory.
    """
    if not path.is_file():
        return set()

    relative_paths = set()
    for line in path.read_text("utf-8").splitlines():
        listed_path = Path(line)
        if not line or listed_path.is_absolute():
            continue
        if ".." not in listed_path.parts:
            relative_paths.add(line)
    return relative_paths


def is_file_containing(path: Path, marker: bytes) -> bool:
    """Return whether `path` is a file whose content includes `marker`."""
    return path.is_file() and marker in path.read_bytes()
