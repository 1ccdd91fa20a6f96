"""Read images for prediction from arrays, image files or directories."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import numpy as np

from end2_lightning.data.reader import DEFAULT_ARRAY_SUFFIXES, InputChunk
from end2_lightning.pretrained.image_directories import list_image_paths
from end2_lightning.pretrained.image_files import ImageBuffer, decode_image, decode_images
from end2_lightning.tabular.array_reader import ArrayReader
from end2_lightning.tabular.file_types import is_image_path
from end2_lightning.utils.errors import UserError
from end2_lightning.utils.named_inputs import Inputs
from end2_lightning.utils.stored_names import StoredAs


class ImageFiles(list[Path]):
    """The image paths of a directory that has already been listed.

    Attributes:
        relative_paths: For labeled images, the components of each path, starting at its class directory.
        raw_inputs: The tensor or the source of the images, once ingestion has read them.
    """

    relative_paths: Sequence[tuple[str, ...]] = ()
    raw_inputs: Inputs | None = None


@dataclass(frozen=True)
class ImageReader(ArrayReader):
    """Reads images as arrays [N, H, W, C].

    Attributes:
        accepts_files: Whether image files can be read. It requires training pixels that were integers from 0 to 255.
        center_crops: Whether files are center-cropped. It is true only for a saved model that was trained on crops.
    """

    accepts_files: Annotated[bool, StoredAs("takes_files")] = True
    center_crops: Annotated[bool, StoredAs("crops")] = False

    @property
    def exported_shape(self) -> tuple[int, ...]:
        """The shape of one image of an exported model's input. Grayscale images have no channel axis."""
        channel_count = self.shape[2]
        if channel_count == 1:
            return self.shape[:2]
        return self.shape

    def list_files(self, path: Path) -> list[Path]:
        """Return the image files in the directory `path`, or `[path]` if it is a file."""
        self._check_accepts_files(str(path))
        if path.is_dir():
            return list_image_paths(path)
        return [path]

    def decode_content(self, content: bytes, source_name: str) -> np.ndarray:
        """Return the batch [1, H, W, C] of the image file with that `content`, which is `source_name` in messages."""
        self._check_accepts_files(source_name)
        buffer = ImageBuffer(content, source_name)
        return decode_image(buffer, self.shape, self.center_crops)[None]

    def _check_accepts_files(self, source_name: str) -> None:
        if not self.accepts_files:
            raise UserError(
                f"{source_name} has pixels from 0 to 255, and the training images had another range. Pass an array.",
                code="invalid_pixel_range",
            )

    def iterate_chunks(
        self,
        x: object,
        source_name: str = "x",
        suffixes: Sequence[str] = DEFAULT_ARRAY_SUFFIXES,
    ) -> Iterator[InputChunk]:
        """Decode `x` if it is `ImageFiles`. Otherwise pass it, `source_name` and `suffixes` to `ArrayReader`."""
        if not isinstance(x, ImageFiles):
            return super().iterate_chunks(x, source_name, suffixes)

        batches = decode_images(x, self.shape, self.center_crops)
        return (InputChunk(images, np.arange(len(images))) for images in batches)

    def iterate_file_chunks(
        self, path: Path, array_suffixes: Sequence[str]
    ) -> Iterator[InputChunk]:
        """Yield the images at `path` with their file names, or else the array that `array_suffixes` selects."""
        if not is_image_path(path):
            yield from super().iterate_file_chunks(path, array_suffixes)
            return

        image_paths = self.list_files(path)
        root = path if path.is_dir() else path.parent
        start = 0
        for images in decode_images(image_paths, self.shape, self.center_crops):
            stop = start + len(images)
            chunk_paths = image_paths[start:stop]
            file_names = [image_path.relative_to(root).as_posix() for image_path in chunk_paths]
            yield InputChunk(images, np.arange(start, stop), file_names)
            start = stop
