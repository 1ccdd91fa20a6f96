"""Ingest images, from arrays or from directories of files."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from end2_lightning.config import ImageDataConfig, UserDataConfig
from end2_lightning.data.dataset import Labelled
from end2_lightning.data.images import ImageKind
from end2_lightning.data.reader import DEFAULT_ARRAY_SUFFIXES
from end2_lightning.data.sources import Source, as_source
from end2_lightning.data.worker_loading import get_default_worker_count
from end2_lightning.ingestion.clustering import merge_groupings
from end2_lightning.ingestion.duplicates import DuplicateIndex
from end2_lightning.ingestion.image_duplicates import find_directory_groups, find_scene_clusters
from end2_lightning.ingestion.ingestor import FittedInputs, Ingestor
from end2_lightning.ingestion.input_hashes import compute_row_digests
from end2_lightning.ingestion.labeled_files import read_image_dataset
from end2_lightning.ingestion.raw_dataset import RawDataset
from end2_lightning.pretrained.image_directories import find_train_test_directories
from end2_lightning.pretrained.image_files import decode_images
from end2_lightning.pretrained.image_reader import ImageFiles, ImageReader
from end2_lightning.pretrained.image_source import ImageFileSource, should_stream
from end2_lightning.pretrained.photos import PhotoInputKind
from end2_lightning.tabular.preprocessing import EmbedFunction
from end2_lightning.tasks.base import Task
from end2_lightning.utils import console, diagnostics
from end2_lightning.utils.errors import UserError

#: Images with more pixel values in total are a source, of which splits and folds make no copies.
MAX_TENSOR_VALUES = 2**27
#: From this side length on, synthetic images are generated in chunks.
MIN_PHOTO_SIZE = 96
#: The number of images that are compared at a time in the check for identical images.
COMPARISON_CHUNK_SIZE = 64


class ImageIngestor(Ingestor):
    """The `Ingestor` of images [N, H, W, C]."""

    input_kind: ImageKind

    def read_inputs(
        self,
        x: Any,
        source_name: str = "x",
        suffixes: Sequence[str] = DEFAULT_ARRAY_SUFFIXES,
    ) -> Tensor | Source:
        """Return the images in `x`. For a large directory they are a source, which may stream them.

        `source_name` and `suffixes` are as in `Ingestor.read_inputs`.
        """
        reader = self.input_kind.reader
        assert isinstance(reader, ImageReader)
        if reader.is_path(x) and Path(x).is_dir():
            x = ImageFiles(reader.list_files(Path(x)))
        if not isinstance(x, ImageFiles):
            return super().read_inputs(x, source_name, suffixes)

        if x.raw_inputs is None:
            x.raw_inputs = self._read_files(x, reader)
        return x.raw_inputs

    def _read_files(self, paths: Sequence[Path], reader: ImageReader) -> Tensor | Source:
        is_streamed = self.input_kind.stream
        if is_streamed is None:
            is_streamed = should_stream(paths, reader.row_size)
        if not is_streamed and len(paths) * reader.row_size <= MAX_TENSOR_VALUES:
            batches = list(decode_images(paths, reader.shape, reader.center_crops))
            return torch.from_numpy(np.concatenate(batches))

        worker_count = self.input_kind.worker_count
        if worker_count is None:
            worker_count = get_default_worker_count()
        return ImageFileSource(paths, reader.shape, reader.center_crops, is_streamed, worker_count)

    def find_duplicates(self, raw_dataset: RawDataset, config: UserDataConfig) -> DuplicateIndex:
        """Index the equal images of `raw_dataset`, its scenes and, if `config.split` is auto, its subdirectories."""
        images = self.read_inputs(raw_dataset.inputs, raw_dataset.inputs_source_name)
        digests = compute_row_digests(self.input_kind, images)
        exact_duplicates = DuplicateIndex.from_contents(digests)

        label_codes, _ = pd.factorize(raw_dataset.labels)
        class_ids = np.full(len(images), -1)
        class_ids[raw_dataset.labeled_indices] = label_codes

        group_ids = None
        if isinstance(raw_dataset.inputs, ImageFiles) and config.split == "auto":
            group_ids = find_directory_groups(raw_dataset.inputs.relative_paths)

        batch_size = self.input_kind.get_chunk_size()
        scene_ids = find_scene_clusters(as_source(images), batch_size, class_ids, group_ids)
        group_name = "scene" if group_ids is None else "subdirectory"
        return replace(
            exact_duplicates,
            duplicate_ids=merge_groupings(exact_duplicates.duplicate_ids, scene_ids),
            duplicate_description=f"copies and photos of one {group_name}",
            group_ids=group_ids,
        )

    def fit(
        self,
        raw_dataset: RawDataset,
        train: Labelled,
        task: Task,
        config: UserDataConfig,
        embed: EmbedFunction | None = None,
    ) -> FittedInputs:
        """Read the images of `raw_dataset`, and raise `UserError` if they are identical.

        Images need no fitting, so `train`, `task`, `config` and `embed` are unused.
        """
        images = self.read_inputs(raw_dataset.inputs, raw_dataset.inputs_source_name)
        if isinstance(raw_dataset.inputs, ImageFiles):
            self._report_streaming(images, raw_dataset.inputs_source_name)
        for start in range(0, len(images), COMPARISON_CHUNK_SIZE):
            chunk = images[start : start + COMPARISON_CHUNK_SIZE]
            if not (chunk == images[:1]).all():
                return FittedInputs(self.input_kind, images)
        raise UserError(
            f"The images in {raw_dataset.inputs_source_name} are all identical after decoding. "
            "Save them as plain PNG files.",
            code="no_usable_features",
        )

    def _report_streaming(self, images: Tensor | Source, source_name: str) -> None:
        """Emit a note if the training `images` are streamed, or a warning if `data.num_workers` has no effect."""
        if isinstance(images, ImageFileSource) and images.is_streamed:
            decoded_size = console.format_byte_count(images.shape.numel())
            diagnostics.emit_note(
                "streamed_images",
                f"The images of {source_name} ({decoded_size} decoded) are streamed, with "
                f"data.num_workers={images.workers}. If they fit in memory, data.stream=false is faster.",
            )
        elif self.input_kind.worker_count:
            diagnostics.emit_warning(
                "unused_workers",
                f"data.num_workers has no effect on {source_name}, whose images are held in memory.",
                "Remove it, or set data.stream=true.",
            )


def set_default_test_directory(config: ImageDataConfig) -> ImageDataConfig:
    """Return `config` with `test` set to `path`, if `test` is unset and `path` has an unused test subdirectory."""
    root = Path(str(config.path))
    if not root.is_dir():
        return config

    _, test_directories = find_train_test_directories(root)
    if config.test or not _exclude_held_out(test_directories, config):
        return config
    return replace(config, test=config.path)


def open_image_directory(
    path: Path, config: ImageDataConfig, task: Task
) -> tuple[ImageKind, RawDataset]:
    """List the training images of a directory, without decoding them.

    Args:
        path: A directory with a subdirectory for each class, or for each split. Test splits are skipped.
        config: The keys under `data`.
        task: The task that the labels are for.

    Returns:
        The input kind, and the files with their labels.
    """
    if not path.is_dir():
        raise UserError(
            f"{path} is not a directory. Set data.path to a directory of images.",
            code="file_not_found",
        )

    reader = ImageReader((config.image_size, config.image_size, 3))
    directories, _ = find_train_test_directories(path)
    training_directories = directories[:1] + _exclude_held_out(directories[1:], config)
    raw_dataset = read_image_dataset(reader, training_directories, task)
    if directories != [path]:
        diagnostics.emit_note(
            "split_folders",
            f"{path} has a subdirectory for each split. Training reads {raw_dataset.labels_source_name}.",
        )

    value_count = raw_dataset.row_count * reader.row_size
    are_photos = config.image_size >= MIN_PHOTO_SIZE or value_count > MAX_TENSOR_VALUES
    kind_class = PhotoInputKind if are_photos else ImageKind
    return kind_class(reader, stream=config.stream, worker_count=config.num_workers), raw_dataset


def _exclude_held_out(directories: list[Path], config: ImageDataConfig) -> list[Path]:
    """Return the `directories` that neither `config.test` nor `config.validation` names."""
    held_out_directories = []
    for path in (config.test, config.validation):
        if path:
            held_out_directories.append(Path(path).resolve())
    return [
        directory for directory in directories if directory.resolve() not in held_out_directories
    ]
