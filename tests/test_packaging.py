"""The package as a user installs it: built as a wheel, and run outside the checkout."""

import json
import os
import shutil
import subprocess
import sys

import numpy as np
import pytest
from helpers import ROOT, TINY, commit_repository_copy
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

pytestmark = pytest.mark.slow

USER_SCRIPT_ROW_COUNT = 2699


@pytest.fixture(scope="module")
def site_directory(tmp_path_factory):
    """The directory into which pip has installed the package from a git URL."""
    repository = tmp_path_factory.mktemp("clone")
    url = commit_repository_copy(repository)

    directory = tmp_path_factory.mktemp("site")
    pip_options = ["-q", "--no-deps", "--no-index", "--no-build-isolation", "--target", directory]
    subprocess.run([sys.executable, "-m", "pip", "install", *pip_options, url], check=True)
    shutil.rmtree(repository)
    return directory


def test_wheel_contains_configs_and_runs_outside_checkout(site_directory, tmp_path):
    # The new name appears in the report only if the installed copy runs, and not the checkout.
    config_path = site_directory / "end2_lightning" / "conf" / "data" / "spiral.yaml"
    config_path.write_text(config_path.read_text().replace("name: spiral", "name: installed"))
    environment = os.environ | {"PYTHONPATH": str(site_directory)}

    command = [site_directory / "bin" / "end2", *TINY]
    subprocess.run(command, cwd=tmp_path, env=environment, check=True)

    (report_path,) = tmp_path.glob("outputs/*/*/report.html")
    assert "end2_matched on installed" in report_path.read_text("utf-8")


@pytest.mark.real_data
def test_user_script_runs_with_one_and_two_processes(site_directory, tmp_path):
    mnist = np.load(f"{os.environ['END2_TEST_DATA']}/mnist.npz")
    images = mnist["x_train"][:USER_SCRIPT_ROW_COUNT]
    labels = mnist["y_train"][:USER_SCRIPT_ROW_COUNT]
    images.tofile(tmp_path / "images.bin")
    labels.astype(np.uint8).tofile(tmp_path / "labels.bin")
    script_path = shutil.copy(ROOT / "tests" / "user_script.py", tmp_path)
    environment = os.environ | {"PYTHONPATH": str(site_directory)}

    for device_count in (1, 2):
        process = subprocess.run(
            [sys.executable, script_path, str(device_count)],
            cwd=tmp_path,
            env=environment,
            capture_output=True,
            text=True,
            timeout=600,
        )
        assert process.returncode == 0, process.stderr

        summary = json.loads((tmp_path / f"summary{device_count}.json").read_text())
        assert summary["package_path"].startswith(str(site_directory))
        # The test set has an odd size, so this fails if DDP pads it with a duplicate row.
        assert summary["logged_error"] == pytest.approx(summary["module_error"])
        assert summary["bundle_error"] == pytest.approx(summary["module_error"])
        assert summary["bundle_error"] < 0.2
        assert summary["max_knowledge_difference"] < 1e-4

    log_directory = tmp_path / "logs" / "lightning_logs" / "version_0"
    events = EventAccumulator(str(log_directory)).Reload()
    for metric_name in ("train/loss", "val/nll", "val/agreement"):
        assert len(events.Scalars(metric_name)) == 3
