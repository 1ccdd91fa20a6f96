"""Read a corruption benchmark in the published layout of CIFAR-10-C and CIFAR-100-C (Hendrycks and Dietterich, 2019).

Its directory has one .npy file [5·N, H, W, C] for each corruption, which stacks the N test images at the severities 1
to 5, and labels.npy [5·N].
"""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from end2_lightning.data.numpy_files import VALUES_PER_CHUNK, map_array
from end2_lightning.utils.errors import UserError

LABELS_FILE = "labels.npy"
SEVERITIES = range(1, 6)
#: The corruptions over which published results are averaged.
STANDARD_CORRUPTIONS = (
    "gaussian_noise",
    "shot_noise",
    "impulse_noise",
    "defocus_blur",
    "glass_blur",
    "motion_blur",
    "zoom_blur",
    "snow",
    "frost",
    "fog",
    "brightness",
    "contrast",
    "elastic_transform",
    "pixelate",
    "jpeg_compression",
)
#: The corruptions that the benchmark reserves for validation.
VALIDATION_CORRUPTIONS = ("speckle_noise", "gaussian_blur", "spatter", "saturate")
PUBLISHED_CORRUPTIONS = STANDARD_CORRUPTIONS + VALIDATION_CORRUPTIONS


@dataclass(frozen=True)
class CorruptionSet:
    """The validated files of a corruption benchmark.

    Attributes:
        image_paths: The file of each corruption by its name, in the published order and then alphabetically.
        labels_path: The file of the labels.
        labels: The labels [N] of the images of one severity.
    """

    image_paths: dict[str, Path]
    labels_path: Path
    labels: np.ndarray

    def iterate_images(self, corruption: str, severity: int) -> Iterator[tuple[int, np.ndarray]]:
        """Yield the file's index of the first row, and the images, of each chunk of `corruption` at `severity`."""
        images = map_array(self.image_paths[corruption])
        chunk_size = max(1, VALUES_PER_CHUNK // images[0].size)
        stop = severity * len(self.labels)
        for start in range(stop - len(self.labels), stop, chunk_size):
            yield start, np.array(images[start : min(start + chunk_size, stop)])


def is_corruption_set(path: Path) -> bool:
    """Return whether `path` is the directory of a corruption benchmark, or one published corruption's file in it."""
    if not path.is_dir():
        is_corruption_file = path.suffix == ".npy" and path.stem in PUBLISHED_CORRUPTIONS
        return is_corruption_file and path.with_name(LABELS_FILE).is_file()
    image_paths = _list_image_files(path)
    if any(image_path.stem in PUBLISHED_CORRUPTIONS for image_path in image_paths):
        return True
    if not image_paths or not (path / LABELS_FILE).is_file():
        return False
    # Subdirectories would be the classes of a directory of images.
    return not any(entry.is_dir() for entry in path.iterdir())


def open_corruption_set(path: Path) -> CorruptionSet:
    """Validate the headers and read the labels of `path`, for which `is_corruption_set` is true."""
    if path.is_dir():
        image_paths = _list_image_files(path)
        labels_path = path / LABELS_FILE
    else:
        image_paths = [path]
        labels_path = path.with_name(LABELS_FILE)
    if not labels_path.is_file():
        raise UserError(
            f"{labels_path} does not exist. Copy it from the benchmark's archive.",
            code="missing_labels",
        )

    labels = _read_labels(labels_path)
    for image_path in image_paths:
        shape = map_array(image_path).shape
        if len(shape) not in (3, 4) or shape[0] != len(labels) or 0 in shape:
            raise UserError(
                f"{image_path} has the shape {shape}; expected ({len(labels)}, height, width, channels), with an "
                f"image for each label in {LABELS_FILE}. Download it again, or move it to another directory.",
                code="input_shape_mismatch",
            )
    paths_by_name = {image_path.stem: image_path for image_path in image_paths}
    return CorruptionSet(paths_by_name, labels_path, labels[: len(labels) // len(SEVERITIES)])


def _list_image_files(directory: Path) -> list[Path]:
    """Return the .npy files in `directory`, except the labels and hidden files, in the order of `image_paths`."""
    paths = []
    for path in sorted(directory.glob("*.npy")):
        if path.name != LABELS_FILE and not path.name.startswith("."):
            paths.append(path)
    ranks = {name: rank for rank, name in enumerate(PUBLISHED_CORRUPTIONS)}
    return sorted(paths, key=lambda path: ranks.get(path.stem, len(ranks)))


def _read_labels(path: Path) -> np.ndarray:
    """Return the labels [5·N] in `path`. They must repeat for each severity, which nothing else in the files marks."""
    labels = np.array(map_array(path))
    severity_count = len(SEVERITIES)
    is_vector = labels.shape in ((labels.size,), (labels.size, 1))
    if not is_vector or labels.size == 0 or labels.size % severity_count:
        raise UserError(
            f"{path} has the shape {labels.shape}; expected one label for each image at each of {severity_count} "
            "severities. Use the file as it is published.",
            code="invalid_label",
        )
    labels_by_severity = labels.reshape(severity_count, -1)
    if not (labels_by_severity == labels_by_severity[0]).all():
        raise UserError(
            f"{path} does not repeat the same labels {severity_count} times, so the files are not {severity_count} "
            "stacked severities of the same images. For a subset, take the same rows of each severity.",
            code="invalid_label",
        )
    return labels.reshape(-1)
