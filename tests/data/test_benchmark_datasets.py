"""The spiral and the named image datasets. Downloads come from a local HTTP server."""

import functools
import gzip
import hashlib
import http.server
import struct
import threading

import numpy as np
import pytest
import torch
import torchvision
from helpers import TINY_IMAGES

from end2_lightning.data.benchmarks import toys
from end2_lightning.data.benchmarks.images import load_first_available
from end2_lightning.data.numpy_files import read_arrays

pytestmark = pytest.mark.usefixtures("without_figures")

CIFAR10_OVERRIDES = ["data=cifar10", *TINY_IMAGES]
# The magic number of an IDX file of uint8 values, to which its number of axes is added.
IDX_UINT8_MAGIC = 2048


@pytest.fixture
def mirror_directory(tmp_path, monkeypatch):
    """Replace MNIST's mirrors by a loopback server, and return the empty directory that it serves."""
    directory = tmp_path / "mirror"
    directory.mkdir()
    monkeypatch.setattr(http.server.SimpleHTTPRequestHandler, "log_message", lambda *_: None)
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=directory)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setattr(
            torchvision.datasets.MNIST, "mirrors", [f"http://127.0.0.1:{server.server_port}/"]
        )
        yield directory
        server.shutdown()


def encode_idx_file(array):
    """Return the uint8 `array` in MNIST's gzipped IDX format."""
    header = struct.pack(f">{1 + array.ndim}i", IDX_UINT8_MAGIC + array.ndim, *array.shape)
    return gzip.compress(header + array.tobytes())


def test_spiral_and_ring_match_published_statistics():
    generator = torch.Generator().manual_seed(0)
    spiral = toys.draw_spiral(30_000, generator)
    ring = toys.draw_ring(10_000, generator)

    spiral_radii = spiral.inputs.norm(dim=1)
    ring_radii = ring.norm(dim=1)
    assert spiral.labels.bincount().tolist() == [10_000] * 3
    assert spiral_radii.mean().item() == pytest.approx((6 * np.pi) ** 2 / 2, rel=0.02)
    assert ring_radii.mean().item() == pytest.approx(806, rel=0.01)
    assert ring_radii.std().item() == pytest.approx(100, rel=0.05)


def test_first_available_ood_set_is_loaded(workspace, image_sets):
    dataset = workspace.prepare_experiment(*CIFAR10_OVERRIDES).data.dataset
    assert dataset.ood_name == "tinyimagenet"

    np.savez(image_sets / "lsun.npz", x_test=np.zeros((5, 10, 10, 3), np.uint8))
    dataset = workspace.prepare_experiment(*CIFAR10_OVERRIDES).data.dataset
    assert dataset.ood_name == "lsun"


def test_class_subset_keeps_order_and_makes_other_classes_ood(workspace, image_sets):
    dataset = workspace.prepare_experiment("data=cifar10_3class", *TINY_IMAGES).data.dataset

    assert dataset.classes == ["e", "h", "f"]
    # In the fixture, the brightest pixel row of an image is its original class.
    original_labels = dataset.test.inputs.sum((2, 3)).argmax(1)
    assert torch.equal(original_labels, torch.tensor([4, 7, 5])[dataset.test.labels])
    assert len(dataset.test) == 15
    assert len(dataset.ood) == 35


def test_download_is_saved_as_npz(workspace, mirror_directory, monkeypatch):
    images = np.arange(4 * 784).astype(np.uint8).reshape(4, 28, 28)
    labels = np.uint8([3, 1, 4, 1])
    resources = []
    for file_name, _ in torchvision.datasets.MNIST.resources:
        content = encode_idx_file(images if "images" in file_name else labels)
        (mirror_directory / file_name).write_bytes(content)
        resources.append((file_name, hashlib.md5(content).hexdigest()))
    monkeypatch.setattr(torchvision.datasets.MNIST, "resources", resources)
    data_directory = workspace.directory / "sets"

    path, _ = load_first_available(["notmnist", "mnist"], data_directory, expected_contents="")

    assert path == data_directory / "mnist.npz"
    arrays = read_arrays(path)
    assert np.array_equal(arrays["x_train"], images)
    assert arrays["y_test"].tolist() == [3, 1, 4, 1]


def test_failed_download_names_file_directory_and_arrays(workspace, mirror_directory):
    message = workspace.run_command("data=mnist").assert_user_error("dataset_not_found")

    assert "mnist.npz" in message
    assert str(workspace.directory / "data") in message
    assert "x_train" in message


@pytest.mark.parametrize(
    ("corrupt_arrays", "code", "expected_text"),
    [
        (lambda arrays: arrays.pop("y_test"), "missing_array", "y_test"),
        (
            lambda arrays: arrays.update(y_train=arrays["y_train"][:-1]),
            "invalid_label",
            "200 inputs",
        ),
        (
            lambda arrays: arrays.update(x_test=arrays["x_test"][:, :5]),
            "input_shape_mismatch",
            "x_test",
        ),
        (
            lambda arrays: arrays.update(x_train=arrays["x_train"] / 255),
            "invalid_pixel_range",
            "0 to 255",
        ),
        (
            lambda arrays: arrays.update(classes=np.array([{}], dtype=object)),
            "unreadable_file",
            "object arrays",
        ),
    ],
)
def test_invalid_dataset_file_raises(workspace, image_sets, corrupt_arrays, code, expected_text):
    path = image_sets / "cifar10.npz"
    arrays = read_arrays(path)
    corrupt_arrays(arrays)
    np.savez(path, **arrays)

    message = workspace.run_command(*CIFAR10_OVERRIDES).assert_user_error(code)

    assert "cifar10.npz" in message
    assert expected_text in message


def test_training_key_is_independent_of_array_encoding(workspace, image_sets):
    expected_key = workspace.prepare_experiment(*CIFAR10_OVERRIDES).data.training_key
    path = image_sets / "cifar10.npz"
    arrays = read_arrays(path)
    big_endian_images = arrays.pop("x_train").astype(">f4")
    arrays["X_train"] = np.asfortranarray(big_endian_images)
    arrays["y_train"] = arrays["y_train"][:, None] * 1.0
    np.savez_compressed(path, **arrays)

    actual_key = workspace.prepare_experiment(*CIFAR10_OVERRIDES).data.training_key

    assert actual_key.name == expected_key.name
