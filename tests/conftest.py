import os

# These must be set before torch and wandb are imported. Every command that a test starts inherits them.
os.environ |= {"OMP_NUM_THREADS": "1", "WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false"}

import functools
import gc
import secrets
import shutil
import subprocess
import sys
import tempfile
from unittest import mock

import numpy as np
import pytest
import torch
from fork_server import ForkServer
from helpers import Workspace, disable_figures
from hypothesis import settings
from lightning_fabric.utilities import registry

from end2_lightning.deployment import ood_discriminator
from end2_lightning.reporting import html

settings.register_profile("quick", max_examples=40, derandomize=True, deadline=None, database=None)
settings.load_profile("quick")

# Checks that Ray would contact no other host in this environment. The functions that would do so are mocked.
RAY_ISOLATION_CHECK = """
import os
from unittest import mock
from ray._common.usage import usage_lib
from ray._private import services

with mock.patch.object(usage_lib, "get_cloud_from_metadata_requests") as request_metadata:
    usage_lib.get_cluster_config_to_report(os.path.expanduser("~/ray_bootstrap_config.yaml"))
assert not request_metadata.called and not usage_lib.usage_stats_enabled()
assert usage_lib._usage_stats_report_url() == "nowhere:"
with mock.patch.object(services, "node_ip_address_from_perspective"):
    assert services.get_node_ip_address() == "127.0.0.1"
"""


# The slowest test files start first, so that the xdist workers finish at about the same time.
SLOW_FILES = (
    "launchers",
    "sweeps",
    "pretrained",
    "decision_runs",
    "command_line",
    "docs",
    "packaging",
    "wandb",
)


def pytest_collection_modifyitems(items):
    items.sort(key=lambda item: item.path.stem.removeprefix("test_") not in SLOW_FILES)


def pytest_collection_finish():
    gc.freeze()  # Otherwise every full collection traverses all imported objects.
    gc.set_threshold(100_000)  # Collect less often than by default.


def pytest_unconfigure():
    gc.unfreeze()  # Otherwise Triton reports its frozen objects as leaks, below the test results.


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")
    if item.get_closest_marker("real_data") and not os.environ.get("END2_TEST_DATA"):
        pytest.skip("set END2_TEST_DATA to the directory of the image datasets")
    if item.get_closest_marker("slurm") and not shutil.which("slurmctld"):
        pytest.skip("needs Slurm and munge")


@pytest.fixture
def workspace(tmp_path):
    """A workspace with an empty cache, for one test."""
    return Workspace(tmp_path)


@pytest.fixture(scope="module")
def shared_workspace(tmp_path_factory):
    """One workspace for all tests of a file, so that they share cached members."""
    return Workspace(tmp_path_factory.mktemp("shared"))


@pytest.fixture(scope="session")
def forks():
    """A `ForkServer`, for tests that need a real process without the cost of its imports."""
    server = ForkServer()
    yield server
    server.stop()


@pytest.fixture
def loopback_only(workspace):
    """The environment for every process that starts or joins Ray, in which Ray uses only the loopback interface.

    Even with usage statistics disabled, Ray queries the cloud metadata addresses unless HOME contains a cluster
    config, and `ray start` sends a report unless the report URL is invalid. A subprocess checks the environment
    first, so a Ray version that behaves differently fails before it starts.
    """
    (workspace.directory / "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
    with (
        tempfile.TemporaryDirectory() as short_path
    ):  # the path of a socket has at most 107 characters
        base_environment = workspace.get_environment()
        inherited = {
            name: value for name, value in base_environment.items() if not name.startswith("RAY_")
        }
        environment = inherited | {
            "HOME": str(workspace.directory),
            "RAY_ADDRESS": "local",
            "RAY_AUTH_TOKEN": secrets.token_hex(32),
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
            "RAY_TMPDIR": short_path,
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_USAGE_STATS_REPORT_URL": "nowhere:",
            "RAY_worker_niceness": "0",
        }
        subprocess.run([sys.executable, "-c", RAY_ISOLATION_CHECK], env=environment, check=True)
        yield environment


@pytest.fixture(scope="session", autouse=True)
def rendered_figures():
    """Every figure is built, but only the first of each name is rendered, at a low resolution. Later ones reuse it.

    A test that depends on how its own figures render calls `rendered_figures.clear()` first.
    """
    files_by_name = {}
    encode_figure = html._encode_figure
    render_figure = html.render_figure

    def render_once(figure, name, for_print):
        if (name, for_print) not in files_by_name:
            files_by_name[name, for_print] = render_figure(figure, name, for_print)
        return files_by_name[name, for_print]

    def encode_at_low_resolution(figure, file_format, dpi):
        return encode_figure(figure, file_format, dpi // 4)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(html, "_encode_figure", encode_at_low_resolution)
        patch.setattr(html, "render_figure", render_once)
        yield files_by_name


@pytest.fixture(scope="session", autouse=True)
def cached_entry_points():
    """Each Trainer would search the metadata of all installed packages for callbacks."""
    with mock.patch.object(registry, "entry_points", functools.cache(registry.entry_points)):
        yield


@pytest.fixture(scope="module")
def short_detector_training():
    """The OOD detector's network trains for few steps, in test files that do not measure what it detects."""
    with mock.patch.object(ood_discriminator, "MAX_STEPS", 5):
        yield


@pytest.fixture(scope="module")
def without_figures():
    """The reports of a whole test file contain only tables."""
    with pytest.MonkeyPatch.context() as monkeypatch:
        disable_figures(monkeypatch)
        yield


@pytest.fixture
def tables_only(monkeypatch):
    """The reports of one test contain only tables."""
    disable_figures(monkeypatch)


def make_image_split(generator, split_name, row_count):
    """Return the arrays of one split of a synthetic image dataset. Pixel row k is brighter in class k."""
    row_indices = np.arange(row_count)
    labels = row_indices % 10
    images = generator.integers(0, 100, (row_count, 10, 10, 3), dtype=np.uint8)
    images[row_indices, labels] += 150
    return {f"x_{split_name}": images, f"y_{split_name}": labels}


@pytest.fixture
def image_sets(tmp_path):
    """A data directory with tiny synthetic versions of CIFAR-10, CIFAR-100 and Tiny ImageNet."""
    data_directory = tmp_path / "data"
    data_directory.mkdir()
    generator = np.random.default_rng(0)

    train_arrays = make_image_split(generator, "train", 200)
    test_arrays = make_image_split(generator, "test", 50)
    np.savez(
        data_directory / "cifar10.npz", **train_arrays, **test_arrays, classes=list("abcdefghij")
    )
    np.savez(data_directory / "cifar100.npz", **make_image_split(generator, "train", 40))
    np.savez(data_directory / "tinyimagenet.npz", **make_image_split(generator, "test", 30))
    return data_directory
