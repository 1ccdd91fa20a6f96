"""Real processes that are killed, run concurrently, or run out of disk space or memory."""

import ctypes
import os
import signal
import subprocess
import sys

import pandas as pd
import pytest
from helpers import TINY, TINY_IMAGES, TINY_TABLE, CommandResult, make_loans_table

from end2_lightning.modules import BaseModule
from end2_lightning.training import checkpoints

pytestmark = pytest.mark.usefixtures("without_figures")

# Makes a process write a checkpoint after every epoch, and send itself a signal at one call of a method.
SIGNAL_SCRIPT = """
import itertools, os, pkgutil
from end2_lightning.training import checkpoints

checkpoints.MIN_CHECKPOINT_INTERVAL_SECONDS = 0
class_path, _, method_name = {method_path!r}.rpartition(".")
cls = pkgutil.resolve_name("end2_lightning." + class_path)
method = getattr(cls, method_name)
call_counter = itertools.count(1)

def call_with_signal(*arguments):
    if next(call_counter) == {call_number}:
        os.kill(os.getpid(), {signal_number:d})
    return method(*arguments)

setattr(cls, method_name, call_with_signal)
"""
TRAINING_STEP_METHOD = "modules:BaseModule.training_step"
TEACHER_LABEL_METHOD = "teachers.deep_ensemble:DeepEnsembleTeacher.label"
RESOURCE_LIMIT_SCRIPT = "import resource; resource.setrlimit(resource.{name}, ({limit}, {limit}))"
SIGINT_EXIT_CODE = 130
# From <linux/prctl.h> and <linux/capability.h>.
PR_CAPBSET_DROP = 24
CAP_DAC_OVERRIDE = 1


def assert_one_line_error(result):
    """Assert that the command `result` failed with a single line on standard error, and return that line."""
    assert result.exit_code == 1, result.stderr
    assert len(result.stderr.splitlines()) == 1, result.stderr
    return result.stderr


def assert_results_equal(actual_run, expected_run):
    pd.testing.assert_frame_equal(
        actual_run.deterministic_results, expected_run.deterministic_results, check_exact=True
    )


def test_run_killed_in_every_stage_matches_uninterrupted_run(workspace, forks):
    overrides = [
        *TINY,
        "net.batch_norm=true",
        "net.dropout=0.1",
        "ensemble.holdout=0.1",
        "repeats=2",
        "model=end2",
        "temperature=annealed",
        "ensemble.epochs=8",
        "model.epochs=6",
    ]
    # Members take 2 steps in each epoch, and students 4.
    interruptions = [
        (TRAINING_STEP_METHOD, 6, signal.SIGKILL, ""),
        (TRAINING_STEP_METHOD, 5, signal.SIGINT, "Resuming 3 members after epoch 2 of 8"),
        (TEACHER_LABEL_METHOD, 3, signal.SIGTERM, "Resuming 3 members after epoch 4 of 8"),
        (TRAINING_STEP_METHOD, 10, signal.SIGTERM, "From the cache: 3 of 3 members"),
    ]
    for method_path, call_number, signal_number, expected_text in interruptions:
        script = SIGNAL_SCRIPT.format(
            method_path=method_path, call_number=call_number, signal_number=signal_number
        )
        result = forks.run(workspace, *overrides, before=script)
        assert result.exit_code in (SIGINT_EXIT_CODE, -signal_number), result.stderr
        assert expected_text in result.stdout
        assert "Traceback" not in result.stderr

    resumed_run = workspace.run_command(*overrides)
    assert "Resuming 2 students after epoch 2 of 6" in resumed_run.stdout
    assert not list(workspace.directory.rglob("unfinished-*"))

    uninterrupted_run = workspace.run_command(*overrides, "paths.cache=other")
    assert_results_equal(resumed_run, uninterrupted_run)
    expected_curves = (uninterrupted_run.directory / "curves.csv").read_text()
    assert (resumed_run.directory / "curves.csv").read_text() == expected_curves


@pytest.mark.usefixtures("image_sets")
def test_convnet_with_muon_resumes_exactly(workspace, monkeypatch):
    def interrupt_third_epoch(module):
        if module.current_epoch == 2:
            raise KeyboardInterrupt

    overrides = [
        "data=cifar10",
        *TINY_IMAGES,
        "net.widths=[4]",
        "ensemble.epochs=3",
        "model=ensemble",
    ]
    with monkeypatch.context() as patch:
        patch.setattr(checkpoints, "MIN_CHECKPOINT_INTERVAL_SECONDS", 0)
        patch.setattr(BaseModule, "on_train_epoch_start", interrupt_third_epoch)
        assert workspace.run_command(*overrides).exit_code != 0

    resumed_run = workspace.run_command(*overrides)

    assert "Resuming 1 member after epoch 2 of 3" in resumed_run.stdout
    assert_results_equal(resumed_run, workspace.run_command(*overrides, "paths.cache=other"))


def test_concurrent_commands_train_each_member_once(workspace, forks):
    overrides = [*TINY, "net.width=8", "ensemble.size=60", "ensemble.epochs=20"]
    commands = [[*overrides, "model=end"], [*overrides, "model=end2"]]

    first_run, second_run = forks.run_together(workspace, commands)

    assert first_run.exit_code == 0
    assert second_run.exit_code == 0
    assert first_run.trained_counts[0] + second_run.trained_counts[0] == 60
    pd.testing.assert_frame_equal(
        first_run.get_method_rows("individual"), second_run.get_method_rows("individual")
    )


def test_full_disk_gives_one_line_error_and_no_partial_files(workspace, forks):
    script = RESOURCE_LIMIT_SCRIPT.format(name="RLIMIT_FSIZE", limit=60_000)
    result = forks.run(workspace, *TINY, before=script)
    assert "Free disk space" in assert_one_line_error(result)
    assert not list(workspace.directory.rglob("*.partial"))

    rerun = workspace.run_command(*TINY)
    trained_member_count, _ = rerun.trained_counts
    assert rerun.exit_code == 0
    assert rerun.filtered_stderr == ""
    assert trained_member_count == 0


def run_python_without_permission_override(workspace, *arguments):
    """Run Python in a subprocess that obeys file permissions, even as root."""

    def drop_capability():
        ctypes.CDLL(None).prctl(PR_CAPBSET_DROP, CAP_DAC_OVERRIDE, 0, 0, 0)

    process = subprocess.run(
        [sys.executable, *arguments],
        preexec_fn=drop_capability,
        cwd=workspace.directory,
        env=workspace.get_environment(),
        capture_output=True,
        text=True,
    )
    return CommandResult(process.returncode, process.stdout, process.stderr, workspace.directory)


def test_read_only_cache_gives_one_line_error(workspace):
    (workspace.directory / "cache").mkdir(mode=0o555)
    probe = run_python_without_permission_override(
        workspace, "-c", "import os; os.mkdir('cache/probe')"
    )
    if probe.exit_code == 0:
        pytest.skip("this user can write to a read-only directory")

    result = run_python_without_permission_override(workspace, "-m", "end2_lightning", *TINY)

    message = assert_one_line_error(result)
    assert "Permission denied" in message
    assert "paths.cache" in message


def test_job_above_memory_limit_fails_before_training(workspace, forks):
    script = RESOURCE_LIMIT_SCRIPT.format(name="RLIMIT_DATA", limit=3 * 10**9)

    result = forks.run(workspace, "net.width=2000", "ensemble.size=100", before=script)

    message = assert_one_line_error(result)
    assert "ensemble.size=100" in message
    assert "3.0 GB" in message
    assert not list(workspace.directory.rglob("*.safetensors"))


def test_changed_file_with_same_size_and_mtime_misses_cache(workspace):
    path = workspace.directory / "loans.csv"
    table = make_loans_table(80)
    overrides = ["data=table", "data.path=loans.csv", "data.target=repaid", *TINY_TABLE]
    table.to_csv(path, index=False)
    original_status = path.stat()
    assert workspace.run_command(*overrides).trained_counts == (6, 3)

    table["rooms"] = table["rooms"].to_numpy()[::-1]
    table.to_csv(path, index=False)
    os.utime(path, ns=(original_status.st_atime_ns, original_status.st_mtime_ns))

    assert path.stat().st_size == original_status.st_size
    assert workspace.run_command(*overrides).trained_counts == (6, 3)
