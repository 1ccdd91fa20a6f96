"""Group the images that show one scene: by thumbnail, by color histogram, and by subdirectory.

Photos of one scene have similar color histograms, regardless of the camera angle.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, islice

import numpy as np
import pandas as pd
import torch
from torch import Tensor
from torch.nn import functional

from end2_lightning.data.sources import Source
from end2_lightning.ingestion.clustering import (
    compute_group_sizes,
    find_tight_clusters,
    merge_groupings,
)
from end2_lightning.ingestion.duplicates import assign_singleton_ids

THUMBNAIL_SIZE = 8
#: The lower bound of the standard deviation by which the thumbnails are divided.
MIN_THUMBNAIL_STD = 1e-9
#: The number of values of an 8-bit color channel.
CHANNEL_VALUE_COUNT = 256
#: The number of histogram bins for each color channel.
LEVEL_COUNT = 8
#: An image is subsampled to about this height before its histogram is computed.
HISTOGRAM_IMAGE_SIZE = 64
#: The distance threshold of a scene is this quantile of the distances to the nearest image of another class.
BETWEEN_CLASS_QUANTILE = 0.1
#: That quantile is estimated from this many images.
SAMPLE_SIZE = 500
#: The distance threshold is also at most this multiple of the median distance within the class.
MAX_WITHIN_CLASS_RATIO = 0.8
#: If that median is below this multiple of the between-class threshold, the class is homogeneous and has no scenes.
MIN_WITHIN_CLASS_RATIO = 0.5
#: Histogram clusters are used only if more than this fraction of the images are in one.
MIN_CLUSTERED_FRACTION = 0.4
#: The images of a class are clustered in chunks of at most this size, in the order of their file names.
MAX_CHUNK_SIZE = 2000
#: With this many distinct subdirectory names, the same name under two classes is one group.
MIN_GLOBAL_NAME_COUNT = 10


def find_scene_clusters(
    images: Source,
    batch_size: int,
    class_ids: np.ndarray,
    group_ids: np.ndarray | None = None,
) -> np.ndarray:
    """Cluster the near duplicates, and the photos of one scene, in one pass that keeps only a thumbnail of each image.

    Args:
        images: The images [N, H, W, C].
        batch_size: The number of images to read at a time.
        class_ids: The class [N] of each image.
        group_ids: The subdirectory groups [N], if any. Images in a group of several are not clustered by histogram.

    Returns:
        The cluster IDs [N].
    """
    order = np.random.default_rng(0).permutation(len(class_ids))
    sample_indices = order[:SAMPLE_SIZE]
    [(_, sample_histograms)] = _iterate_descriptors(images, [sample_indices], batch_size)
    clusterer = _HistogramClusterer(class_ids, sample_indices, sample_histograms)

    chunks = _split_by_class(class_ids)
    descriptors = _iterate_descriptors(images, chunks, batch_size)
    thumbnails = torch.empty(len(images), images.shape[3] * THUMBNAIL_SIZE**2, dtype=torch.float32)
    for row_indices, (chunk_thumbnails, histograms) in zip(chunks, descriptors, strict=True):
        thumbnails[torch.from_numpy(row_indices)] = chunk_thumbnails
        clusterer.add_chunk(row_indices, histograms)

    scene_ids = clusterer.compute_cluster_ids()
    if scene_ids is not None and group_ids is not None:
        is_grouped = compute_group_sizes(group_ids) > 1
        scene_ids = assign_singleton_ids(scene_ids, is_grouped)

    thumbnails /= thumbnails.std().clamp(min=MIN_THUMBNAIL_STD)
    near_duplicate_ids = find_tight_clusters(thumbnails.numpy())

    groupings: list[np.ndarray] = [np.arange(len(class_ids))]
    for cluster_ids in (near_duplicate_ids, scene_ids):
        if cluster_ids is not None:
            groupings.append(cluster_ids)
    return merge_groupings(*groupings)


def find_directory_groups(relative_paths: Sequence[tuple[str, ...]]) -> np.ndarray | None:
    """Group images by their subdirectory, as in class/specimen/photo.jpg.

    >>> paths = ["a/img/x/1", "a/img/x/2", "a/img/y/3", "b/img/4", "b/img/5"]
    >>> find_directory_groups([tuple(path.split("/")) for path in paths]).tolist()
    [0, 0, 1, 2, 3]

    Args:
        relative_paths: The components of each of N paths, starting with the class. A directory that contains all
            images of its class is ignored.

    Returns:
        The group IDs [N], or None if no image is in a subdirectory.
    """
    class_names = [components[0] for components in relative_paths]
    keys = pd.DataFrame({"class": class_names, "subdirectory": None})
    for row_indices in keys.groupby("class").indices.values():
        directories = [relative_paths[index][:-1] for index in row_indices]
        keys.loc[row_indices, "subdirectory"] = _find_first_distinct_components(directories)

    is_ungrouped = keys["subdirectory"].isna().to_numpy()
    if is_ungrouped.all():
        return None

    key_columns = ["class", "subdirectory"]
    if keys["subdirectory"].nunique() >= MIN_GLOBAL_NAME_COUNT:
        key_columns = ["subdirectory"]
    group_ids = keys.groupby(key_columns, dropna=False).ngroup().to_numpy()
    group_ids = assign_singleton_ids(group_ids, is_ungrouped)
    consecutive_ids, _ = pd.factorize(group_ids)
    return consecutive_ids


def _find_first_distinct_components(directories: list[tuple[str, ...]]) -> list[str | None]:
    """Return the component of each of `directories` that follows their common prefix, or None if it has none."""
    prefix_length = 0
    for components in zip(*directories, strict=False):
        if len(set(components)) > 1:
            break
        prefix_length += 1

    names: list[str | None] = []
    for directory in directories:
        if len(directory) > prefix_length:
            names.append(directory[prefix_length])
        else:
            names.append(None)
    return names


def _split_by_class(class_ids: np.ndarray) -> list[np.ndarray]:
    """Return the row indices of each class in `class_ids` [N], in chunks of at most `MAX_CHUNK_SIZE`."""
    chunks = []
    for class_id in np.unique(class_ids):
        class_indices = np.flatnonzero(class_ids == class_id)
        chunk_count = math.ceil(len(class_indices) / MAX_CHUNK_SIZE)
        chunks += np.array_split(class_indices, chunk_count)
    return chunks


def _iterate_descriptors(
    images: Source, chunks: Sequence[np.ndarray], batch_size: int
) -> Iterator[tuple[Tensor, Tensor]]:
    """Yield the thumbnails and the color histograms of the rows of `images` in each of `chunks`."""
    batches_by_chunk = [torch.from_numpy(chunk).split(batch_size) for chunk in chunks]
    all_batches = list(chain.from_iterable(batches_by_chunk))
    descriptors = images.map_batches(_compute_descriptors, all_batches)
    for batches in batches_by_chunk:
        thumbnails, histograms = zip(*islice(descriptors, len(batches)), strict=True)
        yield torch.from_numpy(np.vstack(thumbnails)), torch.from_numpy(np.vstack(histograms))


def _compute_descriptors(images: Tensor) -> tuple[np.ndarray, np.ndarray]:
    """Return the thumbnails and the histograms of `images`. A tensor from a worker would keep a file open."""
    return _compute_thumbnails(images).numpy(), _compute_color_histograms(images).numpy()


def _compute_thumbnails(images: Tensor) -> Tensor:
    """Return the flattened thumbnails [B, C * THUMBNAIL_SIZE²] of `images` [B, H, W, C]."""
    channels_first = images.movedim(-1, 1).float()
    thumbnails = functional.adaptive_avg_pool2d(channels_first, THUMBNAIL_SIZE)
    return thumbnails.flatten(1)


def _compute_color_histograms(images: Tensor) -> Tensor:
    """Return the square roots [B, LEVEL_COUNT³] of the color histograms of `images`, or [B, 0] unless 8-bit RGB.

    The Euclidean distance between these is proportional to the Hellinger distance between the histograms.
    """
    image_count = len(images)
    if images.dtype != torch.uint8 or images.shape[3] != 3:
        return torch.zeros(image_count, 0)

    stride = max(1, images.shape[1] // HISTOGRAM_IMAGE_SIZE)
    pixels = images[:, ::stride, ::stride].flatten(1, 2)
    levels = pixels.long() * LEVEL_COUNT // CHANNEL_VALUE_COUNT
    channel_strides = LEVEL_COUNT ** torch.arange(3)
    bin_indices = (levels * channel_strides).sum(2)

    counts = torch.zeros(image_count, LEVEL_COUNT**3)
    counts = counts.scatter_add(1, bin_indices, torch.ones(bin_indices.shape))
    pixel_count = bin_indices.shape[1]
    return (counts / pixel_count).sqrt()


@dataclass(frozen=True)
class _Dendrogram:
    """The average linkage of the histograms of one class's `row_indices`, and the `median_distance` between them."""

    row_indices: np.ndarray
    linkage: np.ndarray
    median_distance: float


class _HistogramClusterer:
    """Clusters the color histograms within each class. Of each chunk it keeps only a dendrogram.

    Args:
        class_ids: The class [N] of each image.
        sample_indices: The S images from which the distance between classes is estimated.
        sample_histograms: Their histograms [S, D].
    """

    def __init__(
        self, class_ids: np.ndarray, sample_indices: np.ndarray, sample_histograms: Tensor
    ) -> None:
        self._class_ids = class_ids
        self._sample_class_ids = class_ids[sample_indices]
        self._sample_histograms = sample_histograms
        self._is_enabled = sample_histograms.shape[1] > 0 and len(np.unique(class_ids)) > 1
        #: The distance [S] from each sampled image to the nearest image of another class.
        self._between_class_distances = np.full(len(sample_indices), np.inf, np.float32)
        self._dendrograms: list[_Dendrogram] = []

    def add_chunk(self, row_indices: np.ndarray, histograms: Tensor) -> None:
        """Record the `histograms` [B, D] of the images at `row_indices` [B], which have one class."""
        from scipy.cluster import hierarchy  # slow to import, and serving does not need it

        if not self._is_enabled:
            return
        nearest_distances = torch.cdist(self._sample_histograms, histograms).amin(1).numpy()
        is_same_class = self._sample_class_ids == self._class_ids[row_indices[0]]
        nearest_distances[is_same_class] = np.inf
        self._between_class_distances = np.minimum(self._between_class_distances, nearest_distances)

        if len(row_indices) > 1:
            distances = torch.pdist(histograms).double().numpy()
            linkage = hierarchy.linkage(distances, "average")
            self._dendrograms.append(_Dendrogram(row_indices, linkage, np.median(distances)))

    def compute_cluster_ids(self) -> np.ndarray | None:
        """Return the cluster IDs [N] after all chunks have been added, or None if few images are clustered."""
        if not self._is_enabled:
            return None
        max_distance = np.quantile(self._between_class_distances, BETWEEN_CLASS_QUANTILE)
        cluster_ids = np.arange(len(self._class_ids))
        for dendrogram in self._dendrograms:
            is_homogeneous = dendrogram.median_distance < MIN_WITHIN_CLASS_RATIO * max_distance
            if not is_homogeneous:
                chunk_cluster_ids = self._cut_dendrogram(dendrogram, float(max_distance))
                cluster_ids[dendrogram.row_indices] = cluster_ids.max() + chunk_cluster_ids

        is_clustered = compute_group_sizes(cluster_ids) > 1
        if is_clustered.mean() > MIN_CLUSTERED_FRACTION:
            return cluster_ids
        return None

    def _cut_dendrogram(self, dendrogram: _Dendrogram, max_distance: float) -> np.ndarray:
        """Return positive cluster IDs [B] for the rows of `dendrogram`, cut at a height of at most `max_distance`."""
        from scipy.cluster import hierarchy

        class_id = self._class_ids[dendrogram.row_indices[0]]
        class_size = np.count_nonzero(self._class_ids == class_id)
        merge_heights = dendrogram.linkage[:, 2]
        merged_sizes = dendrogram.linkage[:, 3]
        # A cluster of most of the class shows the appearance of the class, not a scene.
        merge_heights = np.where(merged_sizes > class_size / 2, np.inf, merge_heights)
        cut_height = min(max_distance, MAX_WITHIN_CLASS_RATIO * dendrogram.median_distance)
        return hierarchy.fcluster(
            dendrogram.linkage, cut_height, "monocrit", monocrit=merge_heights
        )
