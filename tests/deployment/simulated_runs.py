"""Write run directories with simulated predictions, for which the correct verdict is known."""

import json
import shutil

import numpy as np
import pandas as pd
from helpers import ROOT
from scipy import special

from end2_lightning.artifacts.run_directory import RESULT_COLUMNS, RunDirectory, write_table

FIRST_RELEASE_RUN = ROOT / "tests" / "fixtures" / "v1" / "sweep" / "0"
#: The columns of results.csv that identify each model, in the order of its rows.
MODEL_COLUMNS = {
    "ensemble": {"method": "ensemble"},
    "member": {"method": "individual", "member": 0},
    "control": {"method": "control", "repeat": 0},
    "student": {"method": "end2_matched", "repeat": 0},
}
COMMON_COLUMNS = {
    "data": "simulated",
    "diverged": 0,
    "in_sample": 0,
    "members_used": 1,
    "ensemble_seed": 0,
    "train_seconds": 60,
}
DEFAULT_NOISE_SCALES = {"ensemble": 0.1, "member": 0.7, "control": None, "student": 0.15}


def read_template_record():
    return json.loads((FIRST_RELEASE_RUN / "run.json").read_text())


def write_simulated_run(
    directory,
    row_count=2000,
    signal_scale=3.0,
    offset=0.0,
    is_regression=False,
    noise_scales=None,
    student_results=None,
    record_fields=None,
):
    """Write a run in which each model predicts the true logit, or the true mean, plus Gaussian noise.

    Args:
        directory: The run directory to create.
        row_count: The number of test rows.
        signal_scale: The standard deviation of the true logits or means.
        offset: The mean of the true logits or means.
        is_regression: Whether the task is regression, or binary classification.
        noise_scales: Overrides `DEFAULT_NOISE_SCALES`. A model whose scale is None is omitted.
        student_results: Overrides columns in the last row of results.csv.
        record_fields: Overrides fields of run.json.

    Returns:
        The `RunDirectory` of `directory`.
    """
    if noise_scales is None:
        noise_scales = {}
    generator = np.random.default_rng(0)
    true_values = signal_scale * generator.normal(size=row_count) + offset
    if is_regression:
        labels = true_values + generator.normal(size=row_count)
        classes = []
        baseline = {"mean": offset, "variance": signal_scale**2 + 1}
    else:
        probabilities = special.expit(true_values)
        labels = (generator.random(row_count) < probabilities).astype(int)
        classes = ["no", "<yes>"]
        baseline = {"probabilities": [1 - probabilities.mean(), probabilities.mean()]}

    arrays = {"test_labels": labels, "val_labels": labels[:50], "classes": np.array(classes, str)}
    results = []
    for model_name, noise_scale in (DEFAULT_NOISE_SCALES | noise_scales).items():
        if noise_scale is None:
            continue
        outputs = true_values + noise_scale * generator.normal(size=row_count)
        mean, metrics = _score_outputs(outputs, labels, is_regression)
        arrays[f"{model_name}_test_mean"] = mean
        arrays[f"{model_name}_test_total"] = np.ones(row_count)
        if model_name in MODEL_COLUMNS:  # the character SVM has no row
            results.append(MODEL_COLUMNS[model_name] | COMMON_COLUMNS | metrics)
    if student_results is not None:
        results[-1] |= student_results

    record = read_template_record()
    record["settings"]["data"]["task"] = "regression" if is_regression else "classification"
    record |= {"warnings": [], "baseline": baseline, "deployment": {"false_alarms": 0.05}}
    if record_fields is not None:
        record |= record_fields

    shutil.copytree(FIRST_RELEASE_RUN, directory, ignore=shutil.ignore_patterns("maps.npz"))
    np.savez(directory / "predictions.npz", **arrays)
    write_table(directory / "results.csv", pd.DataFrame(results, columns=list(RESULT_COLUMNS)))
    (directory / "run.json").write_text(json.dumps(record))
    return RunDirectory(directory)


def _score_outputs(outputs, labels, is_regression):
    """Return the `Prediction.mean` of the means or logits `outputs` [N], and their RMSE or error by name."""
    if is_regression:
        return outputs[:, None], {"rmse": np.std(outputs - labels)}
    probabilities = special.expit(np.stack([-outputs, outputs], 1))
    is_wrong = (outputs > 0) != labels
    return probabilities, {"error": is_wrong.mean()}
