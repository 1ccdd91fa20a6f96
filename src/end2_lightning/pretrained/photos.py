"""The input kind of photos: image sets whose synthetic auxiliary images are generated in chunks."""

import hashlib
import tempfile

import numpy as np
import torch
from torch import Generator, Tensor

from end2_lightning.data.images import ImageKind
from end2_lightning.data.sources import Source
from end2_lightning.data.synthetic_images import synthesize_photos
from end2_lightning.utils.errors import UserError

#: More synthetic pixels than this are stored in a temporary file. The presets generate fewer.
MAX_SYNTHETIC_BYTES_IN_MEMORY = 2**29


class PhotoInputKind(ImageKind):
    """Images that are too large, or too numerous, to synthesize as many as there are training images."""

    is_expensive_to_label = True

    def synthesise(
        self, inputs: Source, count: int, generator: Generator, near_share: float
    ) -> Source:
        """Return `count` synthetic photos made from `inputs`, seeded from `generator`. `near_share` is not used."""
        seed = int(torch.randint(2**62, (), generator=generator))
        return SyntheticPhotoSource(inputs, count, seed)


class SyntheticPhotoSource(Source):
    """The `count` images that `synthesize_photos` makes from `inputs` with `seed`."""

    def __init__(self, inputs: Source, count: int, seed: int) -> None:
        self._arguments = (inputs, count, seed)
        dtype = np.dtype(np.float32 if inputs[:1].is_floating_point() else np.uint8)
        self._images = _allocate_images((count, *inputs.shape[1:]), dtype)

        hasher = hashlib.sha256()
        start = 0
        for images in synthesize_photos(inputs, count, seed):
            row_slice = slice(start, start + len(images))
            self._images[row_slice] = images
            hasher.update(self._images[row_slice].data)
            start += len(images)
        self._digest = hasher.hexdigest()

    def __reduce__(self) -> tuple[type, tuple[Source, int, int]]:
        """Pickle only the arguments, from which each process that DDP spawns generates the images."""
        return type(self), self._arguments

    def __len__(self) -> int:
        return len(self._images)

    def fingerprint(self) -> list[object]:
        """Return the shape of one image and the SHA-256 of all pixels."""
        return [self._images.shape[1:], self._digest]

    def read(self, indices: Tensor) -> Tensor:
        """Return the images [B, H, W, C] at `indices` [B]."""
        return torch.from_numpy(self._images[indices.tolist()])


def _allocate_images(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    """Return a writable array of `shape` and `dtype`, which maps a temporary file if it is large."""
    if np.prod(shape) * dtype.itemsize <= MAX_SYNTHETIC_BYTES_IN_MEMORY:
        return np.empty(shape, dtype)

    blank_image = np.zeros(shape[1:], dtype)
    try:
        with tempfile.TemporaryFile() as file:
            # A sparse file would instead end the process with SIGBUS when the disk fills.
            for _ in range(shape[0]):
                file.write(blank_image.data)
            file.flush()
            return np.memmap(file, dtype, "r+", shape=shape)
    except OSError as error:
        raise UserError(
            f"{shape[0]:,} synthetic images do not fit in {tempfile.gettempdir()} ({error.strerror}). Set TMPDIR to a "
            "directory with more free space, or lower auxiliary.size and auxiliary.synthetic_rows.",
            code="disk_full",
        ) from error
