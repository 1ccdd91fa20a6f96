"""The sweep that every launcher is tested with, and assertions on its results."""

import shutil

import job_hooks
import pandas as pd
from helpers import TINY, merge_overrides

# Members train in batches of 50, so both ensemble sizes need the same two batches.
SWEEP = merge_overrides(
    "-m",
    *TINY,
    "ensemble.size=51,53",
    "ensemble.epochs=1",
    "model.epochs=3",
    "net.width=8",
    "repeats=2",
    "threads=1",
)


def install_hooks(workspace, **job_indices_by_hook):
    """Copy job_hooks.py into `workspace`, and return the overrides that run each named hook in its jobs."""
    shutil.copy(job_hooks.__file__, workspace.directory)
    overrides = []
    for hook_name, job_indices in job_indices_by_hook.items():
        callback = f"{{_target_:job_hooks.{hook_name},job_indices:{job_indices}}}"
        overrides.append(f"+hydra.callbacks.{hook_name}={callback}")
    return overrides


def assert_same_results(run, expected_run):
    pd.testing.assert_frame_equal(
        run.deterministic_results, expected_run.deterministic_results, check_exact=True
    )


def assert_failures_reported(run, *failures):
    """Assert that each of the `failures` is in the error message of `run`, and in its report."""
    message = run.assert_user_error()
    page = (run.directory / "report.html").read_text("utf-8")
    for failure in failures:
        assert failure in message
        assert failure in page
