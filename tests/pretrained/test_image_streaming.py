"""Image directories that are decoded on each pass, on the command line and in `TransferDataModule`."""

import multiprocessing
import pickle
import random
import shutil
import tempfile
import tracemalloc
from unittest import mock

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import raises_user_error
from PIL import Image
from pytorch_lightning import Trainer
from torch import nn
from torchvision.datasets import ImageFolder
from torchvision.transforms import ToTensor

from end2_lightning import EnD2Module, ImageDirectory, TransferDataModule
from end2_lightning.data import input_kind, worker_loading
from end2_lightning.data.sources import TensorSource
from end2_lightning.ingestion import image_ingestor
from end2_lightning.pretrained import image_files, image_source, photos
from end2_lightning.pretrained.image_directories import list_image_paths
from end2_lightning.pretrained.image_source import ImageFileSource, should_stream

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

FORK_CONTEXT = multiprocessing.get_context("fork")
IMAGE_SIZE = 8
IMAGE_SHAPE = (IMAGE_SIZE, IMAGE_SIZE, 3)
CLASS_NAMES = ["blue", "green", "red"]
IMAGES_PER_CLASS = 30
DATA_OVERRIDES = [
    "data=images",
    "data.path=images",
    f"data.image_size={IMAGE_SIZE}",
    "data.validation_size=20",
    "data.test_size=20",
    "auxiliary.synthetic_rows=16",
]
RUN_OVERRIDES = [
    *DATA_OVERRIDES,
    "net.widths=[4]",
    "ensemble.size=2",
    "ensemble.epochs=1",
    "ensemble.batch_size=16",
    "model.epochs=2",
    "model.batch_size=16",
    "augmentation.views=1",
    "control=false",
    "refresh=all",
]


def write_images(directory, images_per_class=IMAGES_PER_CLASS):
    """Write noise images to a subdirectory of `directory` for each class, in which one channel is brighter."""
    generator = np.random.default_rng(0)
    for class_index, class_name in enumerate(CLASS_NAMES):
        (directory / class_name).mkdir(parents=True)
        for index in range(images_per_class):
            pixels = generator.integers(0, 200, IMAGE_SHAPE, np.uint8)
            pixels[..., class_index] += 50
            Image.fromarray(pixels).save(directory / class_name / f"{index:03}.png")


@pytest.fixture
def image_directory(workspace):
    directory = workspace.directory / "images"
    write_images(directory)
    return directory


@pytest.fixture
def small_chunks(monkeypatch):
    """Every pass has several batches, and so starts its workers."""
    monkeypatch.setattr(input_kind, "VALUES_PER_CHUNK", 16 * IMAGE_SIZE**2 * 3)


def open_source(directory, worker_count=0, is_streamed=True, image_shape=IMAGE_SHAPE):
    paths = list_image_paths(directory)
    return ImageFileSource(paths, image_shape, False, is_streamed, worker_count)


def truncate_file(path):
    path.write_bytes(path.read_bytes()[:60])


@pytest.mark.parametrize("is_streamed", [True, False])
@pytest.mark.parametrize("has_16_bit_image", [False, True])
def test_source_equals_decoded_files(image_directory, monkeypatch, is_streamed, has_16_bit_image):
    monkeypatch.setattr(image_files, "ELEMENTS_PER_BATCH", 1000)
    if has_16_bit_image:
        pixels = np.arange(64, dtype=np.uint16).reshape(8, 8) * 1001
        Image.fromarray(pixels).save(image_directory / "green" / "deep.png")
    batches = image_files.decode_images(list_image_paths(image_directory), IMAGE_SHAPE)
    expected = torch.from_numpy(np.concatenate(list(batches)))

    source = open_source(image_directory, worker_count=2, is_streamed=is_streamed)

    indices = torch.randperm(len(source), generator=torch.Generator().manual_seed(0))
    actual = torch.cat(list(source.iterate_batches(indices.split(16))))
    torch.testing.assert_close(actual, expected[indices], rtol=0, atol=0)
    assert torch.equal(pickle.loads(pickle.dumps(source))[:], expected)
    assert source[:0].shape == (0, *IMAGE_SHAPE)


def test_streamed_source_holds_no_pixels(image_directory):
    image_shape = (128, 128, 3)
    tracemalloc.start()
    source = open_source(image_directory, image_shape=image_shape)
    retained_bytes, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert retained_bytes < source.shape.numel() / 10


def test_default_streams_only_large_sets_that_are_quick_to_decode(image_directory, monkeypatch):
    paths = list_image_paths(image_directory)
    assert not should_stream(paths, row_size=224 * 224 * 3)
    monkeypatch.setattr(image_source, "MAX_UNSTREAMED_VALUES", 0)
    assert should_stream(paths, row_size=224 * 224 * 3)
    assert not should_stream(paths, row_size=12)
    monkeypatch.setattr(image_source.limits, "get_memory_limit", lambda: 1000)
    assert should_stream(paths, row_size=12)


@pytest.mark.parametrize("worker_count", [0, 2])
def test_file_that_changes_during_run_raises(image_directory, worker_count):
    source = open_source(image_directory, worker_count)
    path = image_directory / "red" / "007.png"

    shutil.copy(image_directory / "red" / "008.png", path)
    with raises_user_error("input_changed", r"^\S+red/007.png changed [^\n]+$"):
        list(source.split(16))

    truncate_file(path)
    with raises_user_error("unreadable_file", r"^\S+red/007.png cannot be read [^\n]+$"):
        list(source.split(16))


def test_worker_count_is_limited_by_shared_memory(monkeypatch, tmp_path):
    monkeypatch.setattr(worker_loading, "SHARED_MEMORY_DIRECTORY", tmp_path)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: mock.Mock(free=64_000_000))
    counts = [worker_loading.limit_worker_count(8, size) for size in (10**6, 10**7, 10**8)]
    assert counts == [8, 2, 0]


def test_large_synthetic_set_equals_one_in_memory(monkeypatch):
    images = torch.randint(256, (10, *IMAGE_SHAPE), generator=torch.Generator()).byte()
    expected = photos.SyntheticPhotoSource(TensorSource(images), 40, seed=0)
    monkeypatch.setattr(photos, "MAX_SYNTHETIC_BYTES_IN_MEMORY", 0)
    actual = photos.SyntheticPhotoSource(TensorSource(images), 40, seed=0)
    assert torch.equal(actual[:], expected[:])
    assert actual.fingerprint() == expected.fingerprint()


@pytest.mark.usefixtures("small_chunks")
def test_streamed_split_keeps_copies_together(workspace, image_directory):
    for path in sorted(image_directory.rglob("00*.png")):
        shutil.copy(path, path.with_name(f"copy_{path.name}"))
    expected = workspace.prepare_experiment(*DATA_OVERRIDES).data.dataset

    overrides = [*DATA_OVERRIDES, "data.stream=true", "data.num_workers=2"]
    dataset = workspace.prepare_experiment(*overrides).data.dataset

    training_images = {image.numpy().tobytes() for image in dataset.train.inputs[:]}
    assert len(training_images) < len(dataset.train)
    for held_out in (dataset.validation, dataset.test):
        assert training_images.isdisjoint(image.numpy().tobytes() for image in held_out.inputs[:])
    assert torch.equal(dataset.train.row_indices, expected.train.row_indices)
    assert torch.equal(dataset.test.row_indices, expected.test.row_indices)


@pytest.mark.usefixtures("small_chunks", "tables_only", "short_detector_training")
def test_run_is_independent_of_worker_count(workspace, image_directory, monkeypatch):
    monkeypatch.setattr(image_ingestor, "MAX_TENSOR_VALUES", 0)
    monkeypatch.setattr(tempfile, "TemporaryFile", mock.Mock(side_effect=AssertionError))
    loading_overrides = [
        ["data.stream=false"],
        ["data.stream=true", "data.num_workers=0"],
        ["data.stream=true", "data.num_workers=2"],
    ]

    runs = [workspace.run_command(*RUN_OVERRIDES, *overrides) for overrides in loading_overrides]

    assert "are streamed, with data.num_workers=2" in runs[2].stdout + runs[2].stderr
    assert runs[0].results["false_alarms"].notna().any()
    for run in runs[1:]:
        assert run.trained_counts == (2, 1)
        pd.testing.assert_frame_equal(
            run.deterministic_results, runs[0].deterministic_results, check_exact=True
        )


def test_corrupt_image_stops_run_before_training(workspace, image_directory):
    truncate_file(image_directory / "green" / "011.png")
    result = workspace.run_command(*RUN_OVERRIDES, "data.stream=true", "data.num_workers=2")
    assert "green/011.png cannot be read" in result.assert_user_error("unreadable_file")
    assert result.trained_counts == (0, 0)


def test_workers_without_streaming_warn(workspace, image_directory):
    plan = workspace.prepare_experiment(*DATA_OVERRIDES, "data.num_workers=2")
    assert "unused_workers" in [finding.code for finding in plan.findings]


def test_image_directory_equals_image_folder(image_directory):
    actual = ImageDirectory(image_directory, IMAGE_SIZE)
    expected = ImageFolder(image_directory, ToTensor())
    assert actual.classes == expected.classes
    for (image, label), (expected_image, expected_label) in zip(actual, expected, strict=True):
        assert torch.equal(image, expected_image)
        assert label == expected_label


def test_image_directory_without_classes_yields_images(image_directory):
    item = ImageDirectory(image_directory / "red", 4)[0]
    assert isinstance(item, torch.Tensor)
    assert item.shape == (3, 4, 4)


def test_image_directory_rejects_split_directories(tmp_path):
    write_images(tmp_path / "train", 1)
    write_images(tmp_path / "test", 1)
    with raises_user_error("invalid_value", "for each split"):
        ImageDirectory(tmp_path)


def test_validation_directory_without_class_needs_training_classes(image_directory, tmp_path):
    shutil.copytree(image_directory / "red", tmp_path / "validation" / "red")
    train = ImageDirectory(image_directory, IMAGE_SIZE)
    with raises_user_error("class_mismatch", "'red' the index 0"):
        TransferDataModule(train, val=ImageDirectory(tmp_path / "validation", IMAGE_SIZE))

    validation = ImageDirectory(tmp_path / "validation", IMAGE_SIZE, classes=train.classes)
    TransferDataModule(train, val=validation)
    assert validation[0][1] == CLASS_NAMES.index("red")
    with raises_user_error("class_mismatch", "blue is not one of classes"):
        ImageDirectory(image_directory, classes=["red"])


def add_noise(image):
    return image + torch.randn_like(image) + np.random.normal() + random.random()


def build_network(output_size):
    return nn.Sequential(nn.Flatten(), nn.Dropout(), nn.Linear(3 * IMAGE_SIZE**2, output_size))


@pytest.fixture
def forked_workers(monkeypatch):
    """Workers start by forking, which saves the imports of a fork server."""
    monkeypatch.setattr(torch.multiprocessing, "Process", FORK_CONTEXT.Process)
    monkeypatch.setattr(torch.multiprocessing, "Queue", FORK_CONTEXT.Queue)
    monkeypatch.setattr(torch.multiprocessing, "Event", FORK_CONTEXT.Event)


def fit_student(dataset, **arguments):
    """Return the weights of a student of three members on `dataset`, and the sum of each training batch."""
    torch.manual_seed(0)
    members = [build_network(3) for _ in range(3)]
    network = build_network(4)
    batch_sums = []

    def record_batch(module, inputs):
        if module.training:
            batch_sums.append(float(inputs[0].sum()))

    network.register_forward_pre_hook(record_batch)
    data = TransferDataModule(dataset, members, batch_size=45, **arguments)
    Trainer(max_epochs=2, barebones=True).fit(EnD2Module(network, classes=3), data)
    return network[-1].weight, batch_sums


@pytest.mark.usefixtures("forked_workers")
def test_random_transforms_are_independent_of_worker_count(image_directory):
    dataset = ImageDirectory(image_directory, IMAGE_SIZE, add_noise)

    expected_weights, batch_sums = fit_student(dataset, val=dataset)
    weights, _ = fit_student(dataset, val=dataset, num_workers=2)

    assert torch.equal(weights, expected_weights)
    assert len(set(batch_sums)) == 4


@pytest.mark.usefixtures("forked_workers")
@pytest.mark.parametrize("uses_cache", [False, True])
def test_corrupt_image_in_worker_raises_one_line(image_directory, monkeypatch, uses_cache):
    monkeypatch.setattr("end2_lightning.data.teacher_outputs.MAX_SAMPLE_ROWS", 8)
    truncate_file(image_directory / "blue" / "001.png")
    dataset = ImageDirectory(image_directory, IMAGE_SIZE)
    cache_directory = image_directory.parent / "cache" if uses_cache else None
    with raises_user_error("unreadable_file", r"^\S+blue/001.png cannot be read [^\n]+$"):
        fit_student(dataset, num_workers=1, cache=cache_directory)
