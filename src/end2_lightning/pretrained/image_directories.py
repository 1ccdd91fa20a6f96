"""Find the image files in a directory, and determine whether its subdirectories are classes or splits."""

import re
from pathlib import Path

from PIL import Image

from end2_lightning.tabular.file_types import IMAGE_SUFFIXES
from end2_lightning.utils import console, diagnostics
from end2_lightning.utils.errors import UserError

IGNORED_NAMES = {"__macosx", "__pycache__", "thumbs.db", "desktop.ini"}
# A file with an unknown suffix is an image if it has the header of one of these formats.
DETECTED_FORMATS = ("JPEG", "PNG", "GIF", "TIFF", "WEBP")
# The words that identify a split in a directory name, as in Training, seg_test or val2017.
SPLIT_NAME_PATTERNS = {
    "train": "train|training",
    "validation": "val|valid|validation|dev",
    "test": "test|testing|eval|evaluation",
}


def list_image_paths(directory: Path) -> list[Path]:
    """Return the sorted paths of the images in `directory`, at any depth. Other files are skipped with a warning.

    Raises:
        UserError: If `directory` does not exist or contains no image.
    """
    if not directory.is_dir():
        raise UserError(
            f"{directory} is not a directory. Name a directory of images.", code="file_not_found"
        )

    image_paths = []
    skipped_paths = []
    for path in _list_files_recursively(directory):
        if _is_image_file(path):
            image_paths.append(path)
        else:
            skipped_paths.append(path)

    if not image_paths:
        raise UserError(
            f"{directory} contains no images. Put PNG, JPEG, AVIF, BMP, GIF, TIFF or WebP files in it.",
            code="empty_input",
        )
    if skipped_paths:
        formatted_count = console.format_count(len(skipped_paths), "file")
        diagnostics.emit_warning(
            "other_files",
            f"Skipped {formatted_count} of no known image type, such as {skipped_paths[0]}.",
        )
    return image_paths


def split_labeled_path(path: Path, directory: Path) -> tuple[str, ...]:
    """Return the components of the image `path` below `directory`, the first of which is its class.

    Raises:
        UserError: If `path` is directly in `directory`.
    """
    components = path.relative_to(directory).parts
    if len(components) == 1:
        raise UserError(
            f"{path} is not in a class directory. Move each image into a subdirectory named after its class.",
            code="unlabeled_image",
        )
    return components


def detect_split_directories(root: Path) -> dict[Path, str | None]:
    """Detect whether the subdirectories of `root` are splits, such as train/ and test/.

    Returns:
        The key of `SPLIT_NAME_PATTERNS` for each subdirectory, or None for one that matches no pattern. The dict is
        empty if the subdirectories are classes.
    """
    split_names = {path: _match_split_name(path) for path in _list_subdirectories(root)}
    train_directories = [path for path, split_name in split_names.items() if split_name == "train"]
    if not train_directories:
        return {}
    if all(split_names.values()):
        return split_names

    # Otherwise "train" may be a class, beside "car" and "bus".
    has_held_out_split = any(name in ("validation", "test") for name in split_names.values())
    if has_held_out_split and _list_subdirectories(train_directories[0]):
        return split_names
    return {}


def find_train_test_directories(root: Path) -> tuple[list[Path], list[Path]]:
    """Find the directories under `root` whose subdirectories are classes.

    Returns:
        The training directories and the test directories. If `root` has no splits, it is the only training directory.
        A validation split is used for training if there is a labeled test split, and otherwise for testing.
    """
    split_names = detect_split_directories(root)
    if not split_names:
        return [root], []

    directories: dict[str, list[Path]] = {split_name: [] for split_name in SPLIT_NAME_PATTERNS}
    for path, split_name in split_names.items():
        if split_name is None:
            continue
        class_parent = _unwrap_nested_directory(path)
        if split_name == "train" or _list_subdirectories(class_parent):
            directories[split_name].append(class_parent)

    if directories["test"]:
        return directories["train"] + directories["validation"], directories["test"]
    return directories["train"], directories["validation"]


def _list_entries(directory: Path) -> list[Path]:
    """Return the sorted entries of `directory`, except hidden ones and `IGNORED_NAMES`."""
    entries = []
    for path in directory.iterdir():
        is_hidden = path.name.startswith(".")
        if not is_hidden and path.name.casefold() not in IGNORED_NAMES:
            entries.append(path)
    return sorted(entries)


def _list_subdirectories(directory: Path) -> list[Path]:
    return [path for path in _list_entries(directory) if path.is_dir()]


def _list_files_recursively(path: Path) -> list[Path]:
    if not path.is_dir():
        return [path]

    file_paths = []
    for entry in _list_entries(path):
        file_paths.extend(_list_files_recursively(entry))
    return file_paths


def _is_image_file(path: Path) -> bool:
    if path.suffix.lower() in IMAGE_SUFFIXES:
        return True
    try:
        with Image.open(path, formats=DETECTED_FORMATS):
            return True
    except OSError:
        return False
    except Image.DecompressionBombError:
        return True


def _match_split_name(directory: Path) -> str | None:
    directory_name = directory.name.casefold()
    for split_name, words in SPLIT_NAME_PATTERNS.items():
        pattern = f"(^|[^a-z])({words})(set|data|images)?($|[^a-z])"
        if re.search(pattern, directory_name):
            return split_name
    return None


def _unwrap_nested_directory(directory: Path) -> Path:
    """Return the only subdirectory of `directory` if it has the same name. Archives often unpack to train/train/."""
    subdirectories = _list_subdirectories(directory)
    if len(subdirectories) == 1 and subdirectories[0].name == directory.name:
        return subdirectories[0]
    return directory
