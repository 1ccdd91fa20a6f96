"""Distinguish image files and image directories from tables."""

from pathlib import Path

from end2_lightning.tabular.file_reader import is_table_directory

_PILLOW_SUFFIXES = {
    ".avif",
    ".bmp",
    ".gif",
    ".jfif",
    ".jpeg",
    ".jpg",
    ".pgm",
    ".png",
    ".ppm",
    ".tif",
    ".tiff",
    ".webp",
}
#: Pillow needs a plugin for these. They count as images, so that they are rejected with an error and never skipped.
_PLUGIN_SUFFIXES = {
    ".arw",
    ".cr2",
    ".cr3",
    ".dcm",
    ".dng",
    ".heic",
    ".heif",
    ".jxl",
    ".nef",
    ".orf",
    ".raf",
    ".rw2",
}
IMAGE_SUFFIXES = _PILLOW_SUFFIXES | _PLUGIN_SUFFIXES


def is_image_path(path: Path) -> bool:
    """Return whether `path` is an image file, or a directory that is not a partitioned table."""
    if path.is_dir():
        return not is_table_directory(path)
    return path.suffix.lower() in IMAGE_SUFFIXES
