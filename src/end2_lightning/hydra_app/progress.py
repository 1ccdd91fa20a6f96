"""Describe one job of a sweep: the overrides that distinguish it, and its progress line."""

import time

from hydra.core.override_parser.overrides_parser import OverridesParser

from end2_lightning.artifacts.job_records import JobRecord, SweepRecord
from end2_lightning.utils import console


def list_swept_overrides(record: JobRecord, sweep: SweepRecord) -> list[str]:
    """Return the overrides in `record` that the command line of `sweep` does not fix."""
    fixed_overrides = set()
    for override in OverridesParser.create().parse_overrides(sweep.cli_overrides):
        if not override.is_sweep_override():
            # Sweepers reformat a value in this way.
            value = override.get_value_element_as_str()
            fixed_overrides.add(f"{override.get_key_element()}={value}")
    return [override for override in record.overrides if override not in fixed_overrides]


def format_progress_line(record: JobRecord, sweep: SweepRecord, duration_seconds: float) -> str:
    """Return the line that is printed when a job ends.

    Args:
        record: The job's record, with its outcome.
        sweep: The job's sweep, whose remaining time is estimated.
        duration_seconds: The job's wall-clock time.
    """
    overrides = list_swept_overrides(record, sweep)
    if not overrides:
        overrides = record.overrides

    if record.failure:
        details = ["failed"]
    elif record.is_reused:
        details = ["from the cache"]
    else:
        details = [console.format_duration(duration_seconds)]

    if sweep.objective and not record.failure:
        value_text = "diverged or not measured"
        if record.objective is not None:
            value_text = f"{record.objective:.4g}"
        details.append(f"{sweep.objective} {value_text}")

    finished_count = record.job_index + 1
    if finished_count < sweep.job_count and not record.is_reused:
        seconds_per_job = (time.time() - sweep.start_time) / finished_count
        remaining_seconds = seconds_per_job * (sweep.job_count - finished_count)
        details.append(f"about {console.format_duration(remaining_seconds)} left")
    return f"Job {record.job_index}: {' '.join(overrides)} ({'; '.join(details)})"
