"""Infer the manifest of an output directory that has none. The file names here are those of earlier releases."""

import os
from pathlib import Path
from typing import Any

from end2_lightning.utils.errors import UserError
from end2_lightning.utils.file_io import is_file_containing, read_json, read_relative_paths

# The manifest entry for the figures and tables of a report that had no file list. The next report overwrites those
# that have the names of its own files, and nothing removes the others.
UNLISTED_REPORT = "(the figures and tables of a report without a list)"


def infer_manifest(directory: Path) -> set[str]:
    """Return the relative paths of the files that this library wrote in `directory`, which has no manifest.

    Earlier releases kept two file lists, or none. A directory of any release also has none if it was copied without
    its hidden files, and is then recognized by its JSON records.
    """
    run_list = directory / ".run-files"
    report_list = directory / ".report-files"
    run = _read_record(directory / "run.json", "settings", dict)
    job = _read_record(directory / "job.json", "overrides", list)
    sweep = _read_record(directory / "sweep.json", "typed", list)

    run_names = read_relative_paths(run_list)
    report_names = read_relative_paths(report_list)
    names = run_names | report_names | {run_list.name, report_list.name}
    if run:
        names.add("run.json")
        if run["settings"].get("evaluation", {}).get("shift"):
            names.add("shift.csv")
    if run and not run_list.exists():
        names |= {"results.csv", "folds.csv", "curves.csv", "predictions.npz", "maps.npz"}
        names |= {"model/bundle.json", "model/weights.safetensors", "held_out.safetensors"}
        if job:  # `distill` writes neither job.json nor config.yaml
            names.add("config.yaml")
    if job:
        names.add("job.json")
        if job.get("sweep"):
            names.add("job.log")
    if sweep:
        names |= {"sweep.json", "results.csv", "multirun.yaml"}
    if not run and report_names:  # `end2 report` on a directory of separate runs
        names.add("results.csv")
    # A sweep with an invalid override wrote only this file.
    if is_file_containing(directory / "multirun.yaml", b"end2_lightning"):
        names.add("multirun.yaml")
    if _read_record(directory / "evaluation.json", "verdict", object):
        names |= {"evaluation.json", "results.csv", "report.html", "figures/calibration.png"}
    if _read_record(directory / "comparison.json", "outcome", str):
        names |= {"comparison.json", "report.html", "figures/differences.png"}

    names = {name for name in names if os.path.lexists(directory / name)}
    if (run or sweep) and (directory / "report.html").exists() and not report_list.exists():
        names |= {"report.html", UNLISTED_REPORT}
    return names


def _read_record(path: Path, key: str, value_type: type) -> dict[str, Any] | None:
    """Return the content of the JSON file `path` if it has a `value_type` under `key`, and otherwise None."""
    try:
        content = read_json(path)
    except UserError:
        return None
    if key in content and isinstance(content[key], value_type):
        return content
    return None
