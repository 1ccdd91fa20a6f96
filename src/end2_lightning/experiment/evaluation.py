"""Evaluate the ensemble, its members, the students and the controls on the held-out rows, on one device."""

import math
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from torch import Tensor

from end2_lightning.artifacts.bundle import Bundle
from end2_lightning.cache.keys import STAGE_VERSIONS, compute_digest
from end2_lightning.cache.store import Cache, CacheEntry
from end2_lightning.config import EvaluationConfig
from end2_lightning.data.sources import TensorSource
from end2_lightning.experiment.bundles import build_ensemble_bundle
from end2_lightning.experiment.cross_validation import Split
from end2_lightning.experiment.ood_baselines import compute_ood_baseline_scores
from end2_lightning.experiment.plan import ExperimentPlan
from end2_lightning.experiment.students import ModelsBySplit, StudentPlan
from end2_lightning.experiment.text_baseline import predict_text_baseline
from end2_lightning.losses.categorical import SupervisedLoss
from end2_lightning.losses.prediction import Prediction, concatenate_predictions
from end2_lightning.metrics.predictive import score_predictions
from end2_lightning.metrics.scorer import ModelScorer, SplitPredictions
from end2_lightning.serving.inference_model import InferenceModel
from end2_lightning.tasks.base import Task
from end2_lightning.teachers.ensemble import EnsembleOutputs
from end2_lightning.training.spec import TrainedModel
from end2_lightning.utils import console
from end2_lightning.utils.chunks import compute_chunk_size
from end2_lightning.utils.sample_weights import compute_weighted_mean

#: The corruption strengths of `evaluation.shift`.
SHIFT_STRENGTHS = range(6)
#: One row of a result table, by column name.
ResultRow = dict[str, Any]
#: By split name, the members' outputs from each of `Split.predicting_splits`.
OutputsBySplitName = Mapping[str, Sequence[EnsembleOutputs]]


@dataclass
class ModelEvaluation:
    """The metrics and predictions of an ensemble with its members, or of all repeats of a student, on one split.

    Attributes:
        result_rows: One row of results.csv for each model.
        jackknife_rows: The same metrics with each fold of the test rows left out, for confidence intervals.
        retention_rows: The points of each model's retention curves.
        predictions: The held-out predictions that figures show, by model role.
        inference_seconds: One model's time for the test rows.
        saved_repeat: The index of the repeat that is shown and saved.
        bundles: That repeat's bundle on the split and on each fold.
        repeats: The students or controls whose learning curves are reported.
        is_cached: Whether this evaluation was loaded from the cache. Only an ensemble's can be.
    """

    result_rows: list[ResultRow] = field(default_factory=list)
    jackknife_rows: list[ResultRow] = field(default_factory=list)
    retention_rows: list[ResultRow] = field(default_factory=list)
    predictions: dict[str, SplitPredictions] = field(default_factory=dict)
    inference_seconds: float | None = None
    saved_repeat: int | None = None
    bundles: dict[Split, Bundle] = field(default_factory=dict)
    repeats: Sequence[TrainedModel] = ()
    is_cached: bool = False

    def add_model(
        self, keys: ResultRow, scorer: ModelScorer, predictions: SplitPredictions, with_folds: bool
    ) -> None:
        """Score one model, and append its rows.

        Args:
            keys: The columns that identify the model, such as `method`.
            scorer: Holds the labels.
            predictions: The model's predictions, by split name.
            with_folds: Whether to compute `jackknife_rows`.
        """
        metrics = scorer.compute_metrics(predictions)
        self.result_rows.append({"diverged": 0} | keys | metrics)
        for point in scorer.compute_retention_curves(predictions):
            self.retention_rows.append(keys | point)
        if with_folds:
            jackknife_metrics = scorer.compute_jackknife_metrics(predictions)
            for fold_index, fold_metrics in enumerate(jackknife_metrics):
                self.jackknife_rows.append(keys | {"fold": fold_index} | fold_metrics)

    def add_diverged_model(self, keys: ResultRow) -> None:
        """Append a row without metrics for the model that `keys` identify."""
        self.result_rows.append(keys | {"diverged": 1})

    def to_cache_entry(self) -> CacheEntry:
        """Return the fields that an ensemble's evaluation has, as `evaluate_ensemble` stores them."""
        metadata = {
            "rows": self.result_rows,
            "folds": self.jackknife_rows,
            "retention": self.retention_rows,
            "inference_seconds": self.inference_seconds,
        }
        return CacheEntry(self.flatten_predictions(), metadata)

    def flatten_predictions(self) -> dict[str, Tensor]:
        """Return the tensors of `predictions`, each named `<role>/<split name>/<field>`."""
        tensors = {}
        for role, split_predictions in self.predictions.items():
            for split_name, prediction in split_predictions.items():
                for field_name, tensor in prediction.get_tensors().items():
                    tensors[f"{role}/{split_name}/{field_name}"] = tensor
        return tensors


def _unflatten_predictions(tensors: Mapping[str, Tensor]) -> dict[str, SplitPredictions]:
    """Invert `ModelEvaluation.flatten_predictions`."""
    fields_by_role: dict[str, dict[str, dict[str, Tensor]]] = {}
    for path, tensor in tensors.items():
        role, split_name, field_name = path.split("/")
        fields_by_split = fields_by_role.setdefault(role, {})
        fields_by_split.setdefault(split_name, {})[field_name] = tensor

    predictions: dict[str, SplitPredictions] = {}
    for role, fields_by_split in fields_by_role.items():
        predictions[role] = {name: Prediction(**fields) for name, fields in fields_by_split.items()}
    return predictions


@dataclass(frozen=True)
class SplitEvaluation:
    """The evaluations of all models on one split.

    Attributes:
        split: The data and its ensemble.
        ensemble: The ensemble and its members.
        students: Empty for `model=ensemble`.
        controls: Empty without `control=true`.
        bundles: The model to save, on the split and on each fold: a student, or the ensemble of a run without
            students. Empty if there is no such model.
        text_baseline: The character SVM's prediction for the test rows, if the run has one.
    """

    split: Split
    ensemble: ModelEvaluation
    students: ModelEvaluation
    controls: ModelEvaluation
    bundles: Mapping[Split, Bundle]
    text_baseline: Prediction | None = None


def evaluate_models(
    plan: ExperimentPlan, students: ModelsBySplit, controls: ModelsBySplit
) -> list[SplitEvaluation]:
    """Evaluate the trained ensemble, `students` and `controls` on the held-out rows of each of `plan.splits`."""
    # With several splits, confidence intervals need no jackknife.
    with_folds = len(plan.splits) == 1
    evaluations = []
    for split in plan.splits:
        ensemble_evaluation = evaluate_ensemble(
            split, plan.config.evaluation, plan.resources.cache, with_folds
        )
        teacher_predictions = ensemble_evaluation.predictions["ensemble"]
        student_evaluation = evaluate_students(
            plan.students, split, students, teacher_predictions, with_folds
        )
        control_evaluation = evaluate_students(
            plan.controls, split, controls, teacher_predictions, with_folds
        )
        bundles = student_evaluation.bundles
        if plan.students is None:
            bundles = _build_ensemble_bundles(split)
        text_baseline = None
        if plan.config.evaluation.labels:
            text_baseline = predict_text_baseline(split, plan.resources.cache)
        evaluations.append(
            SplitEvaluation(
                split,
                ensemble_evaluation,
                student_evaluation,
                control_evaluation,
                bundles,
                text_baseline,
            )
        )
    return evaluations


def _build_ensemble_bundles(split: Split) -> dict[Split, Bundle]:
    """Return the ensemble of `split` and of each fold as a bundle. The result is empty if any cannot be one."""
    bundles = {}
    for split_or_fold in split.self_and_folds:
        bundle = build_ensemble_bundle(split_or_fold.ensemble, split_or_fold.data)
        if bundle is None:
            return {}
        bundles[split_or_fold] = bundle
    return bundles


def _build_scorer(
    split: Split, config: EvaluationConfig, teacher_predictions: SplitPredictions | None = None
) -> ModelScorer:
    """Return a scorer for the held-out rows of `split`. With `teacher_predictions`, it also measures fidelity."""
    labels = {}
    weights = {}
    for split_name, dataset in split.labeled_rows.items():
        if config.labels:
            labels[split_name] = dataset.labels
        if dataset.weights is not None:
            weights[split_name] = dataset.weights
    return ModelScorer(
        split.data.task,
        labels,
        config.ece_bins,
        teacher_predictions,
        constraints=split.labeled_rows["test"].constraints,
        weights=weights,
        ood_set_masks=split.ood_set_masks,
    )


def combine_member_outputs(task: Task, outputs: EnsembleOutputs) -> Prediction:
    """Return the ensemble's prediction from its members' `outputs`, in the original units of the `task`'s targets."""
    chunk_predictions = [task.predict_ensemble(chunk) for chunk in outputs.iterate_chunks()]
    return task.restore_units(concatenate_predictions(chunk_predictions))


def _predict_member(task: Task, outputs: EnsembleOutputs, finite_index: int) -> Prediction:
    """Return the prediction of the member at `finite_index` among the finite members, in the targets' units."""
    member_outputs = outputs.read_member(finite_index)
    chunks = member_outputs.split(compute_chunk_size(task.output_size))
    chunk_predictions = [task.predict_single(chunk) for chunk in chunks]
    return task.restore_units(concatenate_predictions(chunk_predictions))


def evaluate_ensemble(
    split: Split, config: EvaluationConfig, cache: Cache, with_folds: bool
) -> ModelEvaluation:
    """Score the ensemble and its members, or load the result from the cache.

    Args:
        split: The data and its trained ensemble.
        config: The `evaluation` section.
        cache: Stores the result, which all students of this ensemble share.
        with_folds: Whether to compute the jackknife metrics.
    """
    ensemble = split.ensemble
    if ensemble.top_k is not None:
        # The predictions [N, K] would be by far the largest part of the cache.
        return _score_ensemble(split, config, _get_held_out_outputs(split), with_folds)

    split_keys = [
        [source.ensemble.key, source.data.evaluation_key] for source in split.self_and_folds
    ]
    options = [
        config.ece_bins,
        config.labels,
        len(ensemble.all_members),
        with_folds,
        split.data.task.miss_costs,
    ]
    entry_name = compute_digest(
        split_keys, options, STAGE_VERSIONS["outputs"], STAGE_VERSIONS["evaluation"]
    )
    cache_directory = cache.get_directory("teachers", ensemble.key.name)

    entry = cache_directory.read_entry(entry_name)
    is_cached = entry is not None
    if entry is None:
        # The outputs are computed before the entry is locked, so that other processes can share that work.
        outputs = _get_held_out_outputs(split)
        entry = cache_directory.get_or_compute(
            entry_name, lambda: _score_ensemble(split, config, outputs, with_folds).to_cache_entry()
        )

    return ModelEvaluation(
        result_rows=entry.metadata["rows"],
        jackknife_rows=entry.metadata["folds"],
        retention_rows=entry.metadata["retention"],
        predictions=_unflatten_predictions(entry.tensors),
        inference_seconds=entry.metadata["inference_seconds"],
        is_cached=is_cached,
    )


def _get_held_out_outputs(split: Split) -> OutputsBySplitName:
    outputs = {}
    for split_name, sources in split.predicting_splits.items():
        outputs[split_name] = [source.ensemble.get_split_outputs(split_name) for source in sources]
    return outputs


def _score_ensemble(
    split: Split, config: EvaluationConfig, outputs: OutputsBySplitName, with_folds: bool
) -> ModelEvaluation:
    """Return the evaluation of the ensemble and of its members."""
    scorer = _build_scorer(split, config)
    ensemble_predictions = {}
    for split_name, source_outputs in outputs.items():
        predictions = [
            combine_member_outputs(scorer.task, member_outputs) for member_outputs in source_outputs
        ]
        ensemble_predictions[split_name] = concatenate_predictions(predictions)

    evaluation = ModelEvaluation()
    train_seconds = sum(member.seconds for member in split.ensemble.all_members)
    keys = {"method": "ensemble", "train_seconds": _replace_zero_with_none(train_seconds)}
    evaluation.add_model(keys, scorer, ensemble_predictions, with_folds)
    evaluation.predictions["ensemble"] = ensemble_predictions

    member_scorer = replace(scorer, teacher_predictions=ensemble_predictions)
    _add_members(evaluation, split, member_scorer, outputs, with_folds)
    evaluation.inference_seconds = sum(member_outputs.seconds for member_outputs in outputs["test"])
    return evaluation


def _replace_zero_with_none(train_seconds: float) -> float | None:
    """Return None if `train_seconds` is 0, as for a pretrained model, so that its cell in results.csv is empty."""
    return train_seconds if train_seconds else None


def _add_members(
    evaluation: ModelEvaluation,
    split: Split,
    scorer: ModelScorer,
    outputs: OutputsBySplitName,
    with_folds: bool,
) -> None:
    """Add each member's metrics to `evaluation`, and the predictions of the first member and the baseline member."""
    ensemble = split.predicting_splits["test"][0].ensemble
    with console.create_progress_bar("Scoring members", len(ensemble.all_members)) as progress_bar:
        for member in ensemble.all_members:
            keys: ResultRow = {
                "method": "individual",
                "member": member.index,
                "train_seconds": _replace_zero_with_none(member.seconds),
            }
            predictions = {}
            for split_name, source_outputs in outputs.items():
                sources = split.predicting_splits[split_name]
                prediction = _concatenate_member_predictions(
                    scorer.task, sources, source_outputs, member.index
                )
                if prediction is not None:
                    predictions[split_name] = prediction

            if "test" in predictions:
                is_first_member = "member" not in evaluation.predictions
                evaluation.add_model(keys, scorer, predictions, with_folds and is_first_member)
                evaluation.predictions.setdefault("member", predictions)
                if member.index == ensemble.baseline_index:
                    evaluation.predictions["rival"] = {"test": predictions["test"]}
            else:
                evaluation.add_diverged_model(keys)
            progress_bar.update()


def _concatenate_member_predictions(
    task: Task,
    sources: Sequence[Split],
    source_outputs: Sequence[EnsembleOutputs],
    member_index: int,
) -> Prediction | None:
    """Return one member's predictions from all `sources`, or None if it is absent or has diverged in any of them."""
    predictions = []
    for source, outputs in zip(sources, source_outputs, strict=True):
        finite_indices = [member.index for member in source.ensemble.members]
        if member_index not in finite_indices:
            return None
        predictions.append(_predict_member(task, outputs, finite_indices.index(member_index)))
    return concatenate_predictions(predictions)


def compute_random_split_score(split: Split) -> float:
    """Return the primary metric, such as the error rate, of the ensemble of `split` on its test rows."""
    task = split.data.task
    test = split.data.dataset.test
    prediction = combine_member_outputs(task, split.ensemble.get_split_outputs("test"))
    sample_errors = task.compute_sample_errors(prediction, test.labels)
    mean_error = compute_weighted_mean(sample_errors, test.weights)
    return float(task.compute_primary_metric(mean_error))


def evaluate_students(
    students: StudentPlan | None,
    split: Split,
    models: ModelsBySplit,
    teacher_predictions: SplitPredictions,
    with_folds: bool,
) -> ModelEvaluation:
    """Score each repeat, and select the one to save: the first that did not diverge, or else the first finite one.

    Args:
        students: The students or the controls. For None, the result is empty.
        split: The split to evaluate on.
        models: The trained repeats of `students`.
        teacher_predictions: The ensemble's predictions, for the fidelity metrics.
        with_folds: Whether to compute the jackknife metrics.
    """
    if students is None:
        return ModelEvaluation()
    evaluation = ModelEvaluation(repeats=models[split.predicting_splits["test"][0]])
    scorer = _build_scorer(split, students.config.evaluation, teacher_predictions)
    scorer = replace(scorer, is_distilled=students.spec.method.uses_teacher)
    trained_splits = [source for source in split.self_and_folds if source in models]
    has_converged_repeat = False

    for repeat in range(students.config.repeats):
        repeat_models = {source: models[source][repeat] for source in trained_splits}
        train_seconds = repeat_models[trained_splits[0]].seconds
        keys: ResultRow = {
            "method": students.name,
            "repeat": repeat,
            "train_seconds": train_seconds,
        }
        result = _predict_repeat(students, split, repeat_models)
        if result is None:
            evaluation.add_diverged_model(keys)
            continue

        repeat_scorer = replace(scorer, ood_baseline_scores=result.ood_baseline_scores)
        evaluation.add_model(keys, repeat_scorer, result.predictions, with_folds)
        row = evaluation.result_rows[-1]
        error_limit = split.data.config.error_limit
        has_diverged = error_limit is not None and row.get("error", 0) > error_limit
        row["diverged"] = int(has_diverged)

        is_first_converged = not has_converged_repeat and not has_diverged
        if evaluation.saved_repeat is None or is_first_converged:
            has_converged_repeat = not has_diverged
            evaluation.saved_repeat = repeat
            evaluation.bundles = result.bundles
            evaluation.predictions = {students.spec.role: result.predictions}
            evaluation.inference_seconds = result.inference_seconds
    return evaluation


@dataclass(frozen=True)
class _RepeatResult:
    """One repeat's `bundles`, its held-out `predictions`, and its `inference_seconds` for the test rows."""

    bundles: dict[Split, Bundle]
    predictions: SplitPredictions
    inference_seconds: float
    ood_baseline_scores: dict[str, dict[str, Tensor]]


def _predict_repeat(
    students: StudentPlan, split: Split, models: Mapping[Split, TrainedModel]
) -> _RepeatResult | None:
    """Predict the held-out rows of `split` with one repeat's `models`. Return None if any value is not finite."""
    device = students.resources.hardware.device
    bundles = {
        source: students.build_bundle(source.data, model) for source, model in models.items()
    }
    inference_models = {
        source: InferenceModel(bundle, device) for source, bundle in bundles.items()
    }

    predictions = {}
    seconds = {}
    for split_name, sources in split.predicting_splits.items():
        # A control is trained only on the splits that predict the test rows.
        if sources[0] not in models:
            continue
        start_time = time.perf_counter()
        source_predictions = []
        for source in sources:
            inputs = source.data.evaluation_inputs[split_name]
            source_predictions.append(inference_models[source].predict(inputs))
        predictions[split_name] = concatenate_predictions(source_predictions)
        seconds[split_name] = time.perf_counter() - start_time

    if not all(model.is_finite for model in models.values()):
        return None
    if not all(prediction.is_finite() for prediction in predictions.values()):
        return None

    method = students.spec.method
    is_single_classifier = isinstance(method, SupervisedLoss) and not method.samples_dropout
    ood_baseline_scores = {}
    if is_single_classifier and "ood" in predictions and not split.is_cross_tested:
        ood_baseline_scores = compute_ood_baseline_scores(inference_models[split], split.data)
    return _RepeatResult(bundles, predictions, seconds["test"], ood_baseline_scores)


def evaluate_shift(
    split: Split, config: EvaluationConfig, student: InferenceModel | None, repeat: int | None
) -> list[ResultRow]:
    """Score the ensemble, each member and the saved student under each corruption of the test inputs.

    Args:
        split: The data and its trained ensemble.
        config: The `evaluation` section. At most `shift_rows` test rows are used.
        student: The saved student, if there is one.
        repeat: The index of that student.

    Returns:
        The rows of shift.csv: one for each corruption, strength and model.
    """
    task = split.data.task
    full_test = split.data.dataset.test
    stride = math.ceil(len(full_test) / config.shift_rows)
    test = full_test[::stride]

    rows = []
    for corruption_name, corrupt_inputs in split.data.input_kind.shift_corruptions.items():
        for strength in SHIFT_STRENGTHS:
            inputs = corrupt_inputs(test.inputs[:], strength)
            description = f"{corruption_name} at strength {strength}"
            predictions = _predict_with_all_models(split, student, repeat, inputs, description)
            for keys, prediction in predictions:
                row: ResultRow = {"method": None, "member": None, "repeat": None}
                row |= keys
                row |= {"corruption": corruption_name, "strength": strength}
                row |= score_predictions(
                    task, config.ece_bins, prediction, test.labels, test.weights
                )
                for name, uncertainty in prediction.get_uncertainties().items():
                    row[f"{name}_uncertainty"] = float(uncertainty.mean())
                rows.append(row)
    return rows


def _predict_with_all_models(
    split: Split,
    student: InferenceModel | None,
    repeat: int | None,
    inputs: Tensor,
    description: str,
) -> list[tuple[ResultRow, Prediction]]:
    """Return the key columns and the prediction for `inputs` of the ensemble, of each member and of `student`."""
    task = split.data.task
    outputs = split.ensemble.get_source_outputs(TensorSource(inputs), description)
    predictions: list[tuple[ResultRow, Prediction]] = []
    predictions.append(({"method": "ensemble"}, combine_member_outputs(task, outputs)))
    for finite_index, member in enumerate(split.ensemble.members):
        keys: ResultRow = {"method": "individual", "member": member.index}
        predictions.append((keys, _predict_member(task, outputs, finite_index)))
    if student is not None:
        keys = {"method": student.metadata.model_name, "repeat": repeat}
        predictions.append((keys, student.predict(inputs)))
    return predictions
