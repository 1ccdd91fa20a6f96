"""Convert the result files of an earlier run: run.json, results.csv, folds.csv and predictions.npz."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from end2_lightning.utils.diagnostics import Finding, Severity, create_care_finding


def migrate_run_metadata(stored: dict[str, Any]) -> dict[str, Any]:
    """Return `stored`, the content of a run.json, with the keys that earlier releases did not write."""
    metadata: dict[str, Any] = {"held_out": {}, "rival": None, "task": {}} | stored
    if "findings" not in metadata:
        metadata["findings"] = [finding.to_json() for finding in _build_findings(metadata)]
    return metadata


def _build_findings(metadata: dict[str, Any]) -> list[Finding]:
    """Return the findings of a run.json that stores only their messages."""
    findings = [
        Finding("notice", Severity.NOTE, message) for message in metadata.get("notices", [])
    ]
    for message in metadata["warnings"]:
        if message.startswith("The student does not match its teacher"):
            findings.append(
                Finding("mismatch", Severity.STOP, message, reason="it does not match its teacher")
            )
        else:
            findings.append(create_care_finding("warning", message))
    return findings


def add_missing_columns(table: pd.DataFrame, column_names: Sequence[str]) -> pd.DataFrame:
    """Return `table` with an empty column appended for each of `column_names` that it lacks."""
    missing_names = [name for name in column_names if name not in table]
    return table.reindex(columns=[*table, *missing_names])


def migrate_prediction_arrays(stored: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Return `stored`, the content of a predictions.npz, in the current format.

    Earlier releases stored texts as zero-padded bytes, and the examples of every modality as `example_inputs`.
    """
    arrays = dict(stored)
    for name, values in stored.items():
        if name.endswith("_texts") and values.dtype.kind != "U":
            encoded_texts = [row.tobytes().rstrip(b"\0") for row in values]
            texts = [text.decode(errors="ignore") for text in encoded_texts]
            arrays[name] = np.array(texts, str)
    inputs = arrays.get("example_inputs")
    # Images have the shape [N, H, W, C], with 1 or 3 channels.
    if inputs is not None and inputs.ndim == 4 and inputs.shape[-1] in (1, 3):
        arrays["example_images"] = inputs
    return arrays
