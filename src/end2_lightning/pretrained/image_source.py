"""A `Source` that decodes image files on demand, so that a directory may exceed both memory and the free disk space."""

import hashlib
import os
import zlib
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import get_worker_info

from end2_lightning.data.sources import Source
from end2_lightning.pretrained.image_files import decode_image, decode_images, get_thread_count
from end2_lightning.utils import limits
from end2_lightning.utils.errors import UserError
from end2_lightning.utils.heap import trim_heap_periodically

#: By default, a directory with more pixel values is streamed.
MAX_UNSTREAMED_VALUES = 2**28
#: Unless its files are this many times larger than the pixels, as a camera's are. Such files are slow to decode, so
#: their pixels stay in memory if they take at most `MAX_MEMORY_FRACTION` of it.
MIN_FILE_SIZE_RATIO = 4
MAX_MEMORY_FRACTION = 1 / 8


class PackedPaths:
    """Stores `paths` in one array, which takes a fraction of the memory of `Path` objects, and which workers share."""

    def __init__(self, paths: Sequence[Path]) -> None:
        self._encoded_paths = np.array([os.fsencode(path) for path in paths])

    def __len__(self) -> int:
        return len(self._encoded_paths)

    def __getitem__(self, index: int) -> Path:
        return Path(os.fsdecode(self._encoded_paths[index]))


def should_stream(paths: Sequence[Path], row_size: int) -> bool:
    """Return the default of `data.stream` for the files `paths`, each of which is decoded to `row_size` values."""
    value_count = len(paths) * row_size
    if value_count <= MAX_UNSTREAMED_VALUES:
        return False
    if value_count > MAX_MEMORY_FRACTION * limits.get_memory_limit():
        return True
    # A broken link has no size. Decoding reports it.
    file_bytes = sum(path.stat().st_size for path in paths if path.exists())
    return file_bytes < MIN_FILE_SIZE_RATIO * value_count


class ImageFileSource(Source):
    """The images [N, H, W, C] of files, as uint8, or as float32 if any has 16-bit precision.

    The constructor decodes every file once, so that a corrupt one is reported before training starts.

    Args:
        paths: The N files.
        image_shape: (H, W, C).
        center_crop: Whether to keep the aspect ratio by cropping.
        is_streamed: Whether each read decodes the files again. Otherwise the pixels stay in memory.
        worker_count: The number of processes that decode streamed batches in advance.
    """

    def __init__(
        self,
        paths: Sequence[Path],
        image_shape: Sequence[int],
        center_crop: bool,
        is_streamed: bool,
        worker_count: int,
    ) -> None:
        self.shape = torch.Size([len(paths), *image_shape])
        self.is_streamed = is_streamed
        self.workers = worker_count if is_streamed else 0
        self._paths = PackedPaths(paths)
        self._center_crop = center_crop
        self._dtype: np.dtype = np.dtype(np.uint8)
        self._checksums = np.empty(len(paths), np.uint32)
        self._pixels: np.ndarray | None = None
        if not is_streamed:
            limits.check_memory(
                self.shape.numel(), "Holding the decoded images", "Set data.stream=true."
            )
            self._pixels = np.empty(self.shape, self._dtype)

        hasher = hashlib.sha256()
        start = 0
        for images in decode_images(paths, image_shape, center_crop):
            hasher.update(images.data)
            self._record_batch(images, slice(start, start + len(images)))
            start += len(images)
        self._digest = hasher.hexdigest()

    def _record_batch(self, images: np.ndarray, row_slice: slice) -> None:
        self._dtype = np.result_type(self._dtype, images.dtype)
        if self._pixels is None:
            self._checksums[row_slice] = [_compute_checksum(image) for image in images]
        else:
            self._pixels = self._pixels.astype(self._dtype, copy=False)
            self._pixels[row_slice] = images

    def __len__(self) -> int:
        return len(self._paths)

    def fingerprint(self) -> list[object]:
        """Return the shape of one image and the SHA-256 of all pixels."""
        return [tuple(self.shape[1:]), self._digest]

    def read(self, indices: Tensor) -> Tensor:
        """Return the images [B, H, W, C] at `indices` [B]."""
        trim_heap_periodically()
        row_indices = indices.tolist()
        if self._pixels is not None:
            return torch.from_numpy(self._pixels[row_indices])

        images = np.empty((len(row_indices), *self.shape[1:]), self._dtype)
        with ThreadPoolExecutor(get_thread_count()) as pool:
            # The workers of a DataLoader already run in parallel.
            map_rows = pool.map if get_worker_info() is None else map
            for position, image in enumerate(map_rows(self._decode_row, row_indices)):
                images[position] = image
        return torch.from_numpy(images)

    def _decode_row(self, row_index: int) -> np.ndarray:
        path = self._paths[row_index]
        image = decode_image(path, self.shape[1:], self._center_crop)
        # Otherwise results for the new pixels would be cached under the fingerprint of the old ones.
        if _compute_checksum(image) != self._checksums[row_index]:
            raise UserError(
                f"{path} changed while it was being streamed. Run the command again, and leave the images unchanged "
                "until it ends.",
                code="input_changed",
            )
        return image


def _compute_checksum(image: np.ndarray) -> int:
    """Return the CRC-32 of `image` [H, W, C], which is the same for its uint8 and its float32 form."""
    return zlib.crc32(np.ascontiguousarray(image, np.uint8).data)
