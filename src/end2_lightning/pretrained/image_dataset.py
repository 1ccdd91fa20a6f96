"""`ImageDirectory`, a torch Dataset that streams a directory of images to `TransferDataModule`."""

import os
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset

from end2_lightning.pretrained.image_directories import (
    detect_split_directories,
    list_image_paths,
    split_labeled_path,
)
from end2_lightning.pretrained.image_files import decode_image
from end2_lightning.pretrained.image_source import PackedPaths
from end2_lightning.utils.errors import UserError

MAX_PIXEL_VALUE = 255


class ImageDirectory(Dataset[Tensor | tuple[Tensor, int]]):
    """Decodes the images of a directory on demand, as `data=images` does. It holds only their paths and labels.

    An item is an image [3, S, S] from 0 to 1 with its class index or, if there are no subdirectories, the image alone.
    A corrupt file raises a `UserError` that names it.

    Args:
        path: A directory with a subdirectory of images for each class, or with unlabeled images.
        image_size: S. Images are resized without cropping.
        transform: Applied to each image tensor, as torchvision's transforms are.
        classes: The class names in the order of their indices. The default is the sorted subdirectory names. Pass those
            of the training set for a directory that may lack a class.

    Attributes:
        classes: The class names, or an empty list for unlabeled images.
        class_to_idx: The index of each name, as in torchvision's `ImageFolder`.
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        image_size: int = 224,
        transform: Callable[[Tensor], Tensor] | None = None,
        classes: Sequence[str] | None = None,
    ) -> None:
        if not isinstance(image_size, int) or image_size < 1:
            raise UserError(
                f"image_size={image_size!r} is not valid; expected a positive integer.",
                code="invalid_value",
            )
        directory = Path(path).expanduser()
        image_paths = list_image_paths(directory)
        class_names = _read_class_names(directory, image_paths)
        self.classes = sorted(set(class_names)) if classes is None else list(classes)
        self.class_to_idx = {name: index for index, name in enumerate(self.classes)}
        unknown_names = set(class_names).difference(self.classes)
        if unknown_names:
            raise UserError(
                f"{directory / min(unknown_names)} is not one of classes. Add it to them, or move it.",
                code="class_mismatch",
            )

        self.transform = transform
        self._image_shape = (image_size, image_size, 3)
        self._paths = PackedPaths(image_paths)
        self._labels = np.array([self.class_to_idx[name] for name in class_names], np.int64)

    def __len__(self) -> int:
        return len(self._paths)

    def __getitem__(self, index: int) -> Tensor | tuple[Tensor, int]:
        pixels = decode_image(self._paths[index], self._image_shape)
        channels_first = np.ascontiguousarray(pixels.transpose(2, 0, 1), np.float32)
        image = torch.from_numpy(channels_first) / MAX_PIXEL_VALUE
        if self.transform is not None:
            image = self.transform(image)
        if len(self._labels) == 0:
            return image
        return image, int(self._labels[index])


def _read_class_names(directory: Path, image_paths: Sequence[Path]) -> list[str]:
    """Return the class of each of `image_paths`, or an empty list if all are directly in `directory`."""
    if all(path.parent == directory for path in image_paths):
        return []
    split_directories = detect_split_directories(directory)
    if split_directories:
        raise UserError(
            f"{directory} has a subdirectory for each split, not for each class. Pass one of them, such as "
            f"{max(split_directories)}.",
            code="invalid_value",
        )
    return [split_labeled_path(path, directory)[0] for path in image_paths]
