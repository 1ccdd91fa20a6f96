"""Compute the metrics of a run with `data=language`, and write its output directory."""

import math
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd

from end2_lightning.artifacts import run_directory
from end2_lightning.artifacts.language_files import LANGUAGE_RUN_FILE, TOKEN_SCORES_FILE
from end2_lightning.artifacts.manifest import open_staging_directory
from end2_lightning.cache.keys import compute_digest
from end2_lightning.experiment.environment import describe_hardware, get_package_versions
from end2_lightning.experiment.language_plan import LanguagePlan
from end2_lightning.experiment.language_training import TrainedAdapter
from end2_lightning.language import scores
from end2_lightning.language.scores import TokenScores
from end2_lightning.language.storage import write_language_model
from end2_lightning.metrics.confidence_intervals import compute_t_margin
from end2_lightning.utils.file_io import RESULTS_FORMAT, write_arrays, write_json

JACKKNIFE_GROUP_COUNT = 20
#: Each gets a column `<metric>_margin`: the half width of its 95% interval over the held-out texts.
METRICS_WITH_MARGINS = (
    "perplexity_ratio_in",
    "knowledge_spearman_in",
    "ood_auroc_total",
    "ood_auroc_knowledge",
)

#: One model's scores, by split name.
type SplitScores = dict[str, TokenScores]


@dataclass(frozen=True)
class ScoredModel:
    """The `split_scores` of an `adapter`, or of the ensemble if that is None."""

    adapter: TrainedAdapter | None
    split_scores: SplitScores

    @property
    def role(self) -> str:
        return run_directory.ENSEMBLE if self.adapter is None else self.adapter.job.role


def write_language_results(
    output_directory: Path, plan: LanguagePlan, models: list[ScoredModel]
) -> float:
    """Replace the run in `output_directory`. It keeps the student with the lowest validation NLL.

    Args:
        output_directory: The run's directory.
        plan: The run.
        models: The ensemble, and then all other models.

    Returns:
        The students' mean of `plan.config.objective`.
    """
    ensemble = models[0]
    results = pd.DataFrame([_build_row(plan, model, ensemble) for model in models])
    student_results = results[[model.role == run_directory.STUDENT for model in models]]
    saved_student = models[student_results["val_nll"].idxmin()]
    assert saved_student.adapter is not None

    members = [model.adapter for model in models if model.role == run_directory.MEMBER]
    held_out_splits = {name: texts for name, texts in plan.splits.items() if name != "train"}
    record = {
        "format": RESULTS_FORMAT,
        "base_model": plan.member_spec.name,
        "student_model": plan.student_spec.name,
        "saved_repeat": saved_student.adapter.job.index,
        "text_counts": {name: len(texts) for name, texts in plan.splits.items()},
        "model_ids": [compute_digest(members, held_out_splits, model.adapter) for model in models],
        "versions": get_package_versions(),
        "hardware": describe_hardware(plan.hardware).to_json(),
    }
    with open_staging_directory(output_directory, "a run", LANGUAGE_RUN_FILE) as directory:
        run_directory.write_table(directory / run_directory.RESULTS_FILE, results)
        run_directory.write_table(
            directory / run_directory.CURVES_FILE, _build_curves(plan, models)
        )
        write_arrays(directory / TOKEN_SCORES_FILE, _collect_arrays([ensemble, saved_student]))
        write_json(directory / LANGUAGE_RUN_FILE, record)
        student = saved_student.adapter.build_model()
        write_language_model(student, directory / run_directory.MODEL_DIRECTORY, plan.tokenizer)
    return float(student_results[plan.config.objective].mean())


def compute_metrics(model: SplitScores, ensemble: SplitScores | None) -> dict[str, float]:
    """Return the test metrics of `model`. Those that compare it with `ensemble` end in `_in`, or in `_out` for OOD."""
    metrics = scores.compute_token_metrics(model["test"])
    if "ood" in model:
        metrics["ood_perplexity"] = scores.compute_token_metrics(model["ood"])["perplexity"]
        metrics |= scores.compute_sequence_detection(model["test"], model["ood"])
    for split_name, suffix in (("test", "in"), ("ood", "out")):
        if ensemble is not None and split_name in model:
            fidelity = scores.compute_token_fidelity(model[split_name], ensemble[split_name])
            metrics |= {f"{name}_{suffix}": value for name, value in fidelity.items()}
    return metrics


def _build_row(plan: LanguagePlan, model: ScoredModel, ensemble: ScoredModel) -> dict[str, object]:
    reference = None if model is ensemble else ensemble.split_scores
    row = _build_key_columns(plan, model)
    row["ensemble_size"] = plan.config.ensemble.size
    row["train_seconds"] = (
        None if model.adapter is None else model.adapter.entry.metadata["seconds"]
    )
    row |= compute_metrics(model.split_scores, reference)
    row |= _compute_margins(model.split_scores, reference)

    validation_reference = None if reference is None else {"test": reference["val"]}
    validation_metrics = compute_metrics({"test": model.split_scores["val"]}, validation_reference)
    return row | {f"val_{name}": value for name, value in validation_metrics.items()}


def _build_key_columns(plan: LanguagePlan, model: ScoredModel) -> dict[str, object]:
    role = model.role
    method_names = {
        run_directory.MEMBER: "individual",
        run_directory.STUDENT: plan.config.model.name,
    }
    index = None if model.adapter is None else model.adapter.job.index
    return {
        "method": method_names.get(role, role),
        "member": index if role == run_directory.MEMBER else None,
        "repeat": None if role == run_directory.MEMBER else index,
    }


def _compute_margins(model: SplitScores, ensemble: SplitScores | None) -> dict[str, float]:
    """Return the margins of `METRICS_WITH_MARGINS`, by a jackknife over groups of texts."""
    text_count = min(
        len(split.sequence_ids.unique()) for name, split in model.items() if name != "val"
    )
    group_count = min(JACKKNIFE_GROUP_COUNT, text_count)

    def drop_group(split_scores: SplitScores, group: int) -> SplitScores:
        subsets = {}
        for name, split in split_scores.items():
            subsets[name] = split.select_tokens(split.sequence_ids % group_count != group)
        return subsets

    replicates = []
    for group in range(group_count):
        reference = None if ensemble is None else drop_group(ensemble, group)
        replicates.append(compute_metrics(drop_group(model, group), reference))
    margins = {}
    for name in METRICS_WITH_MARGINS:
        values = np.array([metrics.get(name, math.nan) for metrics in replicates])
        if name in replicates[0]:
            # The jackknife's pseudo-values spread G − 1 times as far as its G replicates.
            margins[f"{name}_margin"] = compute_t_margin((group_count - 1) * values)
    return margins


def _build_curves(plan: LanguagePlan, models: list[ScoredModel]) -> pd.DataFrame:
    rows = []
    for model in models:
        if model.adapter is None:
            continue
        metadata = model.adapter.entry.metadata
        for step, loss in zip(metadata["steps"], metadata["losses"], strict=True):
            rows.append(_build_key_columns(plan, model) | {"step": step, "loss": loss})
    return pd.DataFrame(rows)


def _collect_arrays(models: list[ScoredModel]) -> dict[str, np.ndarray]:
    arrays = {}
    for model in models:
        for split_name, split in model.split_scores.items():
            for name, tensor in split.get_tensors().items():
                arrays[f"{model.role}/{split_name}/{name}"] = tensor.numpy()
    return arrays
