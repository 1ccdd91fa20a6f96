"""Write the files of a run's output directory."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import pandas as pd

from end2_lightning.artifacts import run_directory
from end2_lightning.artifacts.bundle import Bundle
from end2_lightning.artifacts.deployment_record import DeploymentRecord
from end2_lightning.artifacts.drift_reference import DriftReference
from end2_lightning.artifacts.predictions import ColumnImportance, write_predictions
from end2_lightning.artifacts.run_directory import (
    METRIC_COLUMNS,
    MODEL_KEY_COLUMNS,
    OOD_BASELINE_COLUMNS,
    RESULT_COLUMNS,
    write_table,
)
from end2_lightning.artifacts.run_record import (
    BaselineRecord,
    HoldoutRecord,
    RowCounts,
    RunRecord,
    StudentRecord,
    TaskRecord,
    TeacherRecord,
    list_notices,
    list_warnings,
)
from end2_lightning.cache.keys import compute_digest
from end2_lightning.data.preparation import PreparedData
from end2_lightning.deployment.constant_baseline import fit_constant_baseline
from end2_lightning.experiment.cross_validation import Split
from end2_lightning.experiment.environment import describe_hardware, get_package_versions
from end2_lightning.experiment.evaluation import (
    ModelEvaluation,
    ResultRow,
    SplitEvaluation,
    compute_random_split_score,
    evaluate_shift,
)
from end2_lightning.experiment.figure_data import collect_predictions, compute_uncertainty_maps
from end2_lightning.experiment.held_out_outputs import (
    HeldOutRecord,
    compute_weights_digest,
    drop_inputs,
    write_held_out_record,
)
from end2_lightning.experiment.plan import ExperimentPlan
from end2_lightning.experiment.postprocessing import PostprocessingResult
from end2_lightning.experiment.publishing import write_saved_model
from end2_lightning.experiment.student_checks import check_student_quality
from end2_lightning.experiment.students import StudentPlan, get_labeling_seconds
from end2_lightning.experiment.training_overlap import add_row_digests
from end2_lightning.serving.inference_model import InferenceModel
from end2_lightning.training.spec import TrainedModel
from end2_lightning.utils.diagnostics import Finding
from end2_lightning.utils.file_io import RESULTS_FORMAT, write_arrays, write_json

# The columns of curves.csv, in order. An optional column is omitted if no model has it.
REQUIRED_CURVE_COLUMNS = ("epoch", "loss", "val_nll", "method", "repeat")
OPTIONAL_CURVE_COLUMNS = (
    "temperature",
    "val_knowledge",
    "val_error",
    "val_rmse",
    "learning_rate",
    "gradient_norm",
)


def write_results(
    directory: Path,
    plan: ExperimentPlan,
    evaluations: Sequence[SplitEvaluation],
    postprocessing: PostprocessingResult,
) -> None:
    """Write the metrics, the predictions, the learning curves, run.json and the saved model.

    Args:
        directory: An empty staging directory.
        plan: The experiment, after training.
        evaluations: One for each split. The figures and the saved model are those of the first.
        postprocessing: The saved model with its calibration, its OOD detector and its decision rule.
    """
    config = plan.config
    evaluation = evaluations[0]
    split = evaluation.split
    _add_saved_model_metrics(evaluation, plan.students, postprocessing.metrics)
    results = _write_metric_tables(directory, evaluations, plan.students)

    student = None
    if evaluation.students.bundles:
        student = InferenceModel(evaluation.students.bundles[split], plan.resources.hardware.device)

    predictions = collect_predictions(evaluation, config.evaluation.labels)
    write_predictions(directory, predictions)
    maps = compute_uncertainty_maps(
        split, student, config.evaluation.map_points, plan.resources.cache
    )
    if maps:
        map_arrays = {name: tensor.numpy() for name, tensor in maps.items()}
        write_arrays(directory / run_directory.MAPS_FILE, map_arrays)

    if config.evaluation.shift:
        shift_rows = evaluate_shift(
            split, config.evaluation, student, evaluation.students.saved_repeat
        )
        write_table(directory / run_directory.SHIFT_FILE, pd.DataFrame(shift_rows))

    members = split.predicting_splits["test"][0].ensemble.members
    repeats_by_method = {
        "control": evaluation.controls.repeats,
        config.model.name: evaluation.students.repeats,
    }
    _write_curves(directory, members, repeats_by_method)

    has_model = postprocessing.bundle is not None
    findings = [
        *plan.ensemble.collect_findings(),
        *plan.findings,
        *check_student_quality(evaluation, plan.students, results, student, has_model),
        *postprocessing.findings,
    ]
    _write_run_record(directory, plan, evaluation, postprocessing.record, findings)

    if postprocessing.bundle is not None:
        bundle = add_row_digests(postprocessing.bundle, split.data, predictions.train_row_hashes)
        bundle = _add_column_importance(bundle, predictions.column_importance)
        write_saved_model(directory, bundle)
        training_finding_count = len(findings) - len(postprocessing.findings)
        _write_held_out_record(directory, split, postprocessing, training_finding_count)


def _add_column_importance(bundle: Bundle, importance: ColumnImportance | None) -> Bundle:
    """Return `bundle` with `importance` in its drift reference, if both exist."""
    if bundle.metadata.drift_reference is None or importance is None:
        return bundle
    reference = DriftReference.from_json(bundle.metadata.drift_reference)
    reference.column_importance = importance.compute_fractions()
    return bundle.replace_metadata(drift_reference=reference.to_json())


def _write_held_out_record(
    directory: Path, split: Split, postprocessing: PostprocessingResult, training_finding_count: int
) -> None:
    """Write the file from which `end2 calibrate` repeats `postprocessing` with other settings."""
    assert postprocessing.bundle is not None
    assert postprocessing.held_out_outputs is not None
    record = HeldOutRecord(
        outputs=postprocessing.held_out_outputs,
        weights_digest=compute_weights_digest(postprocessing.bundle),
        training_labels=split.data.dataset.train.labels,
        scored_test_rows=drop_inputs(split.labeled_rows["test"]),
        scored_validation_rows=drop_inputs(split.labeled_rows["val"]),
        baseline_member_index=split.predicting_splits["test"][0].ensemble.baseline_index,
        training_finding_count=training_finding_count,
    )
    write_held_out_record(directory, record)


def _add_saved_model_metrics(
    evaluation: SplitEvaluation, students: StudentPlan | None, metrics: Mapping[str, float]
) -> None:
    """Add `metrics` to the result row of the saved model, in place. Without `students`, that is the ensemble."""
    candidate_rows = evaluation.students.result_rows
    if students is None:
        candidate_rows = evaluation.ensemble.result_rows[:1]
    for row in candidate_rows:
        if row.get("repeat") == evaluation.students.saved_repeat:
            row.update(metrics)


def _write_metric_tables(
    directory: Path, evaluations: Sequence[SplitEvaluation], students: StudentPlan | None
) -> pd.DataFrame:
    """Write results.csv, folds.csv and retention.csv, and return the content of results.csv."""
    result_rows = []
    retention_rows = []
    for evaluation in evaluations:
        result_rows += _build_result_rows(evaluation, students)
        for model_evaluation in (evaluation.ensemble, evaluation.controls, evaluation.students):
            retention_rows += model_evaluation.retention_rows

    per_output_columns = _list_per_output_columns(result_rows)
    results = pd.DataFrame(result_rows, columns=[*RESULT_COLUMNS, *per_output_columns])
    write_table(directory / run_directory.RESULTS_FILE, results)

    first_evaluation = evaluations[0]
    jackknife_rows = (
        first_evaluation.ensemble.jackknife_rows
        + first_evaluation.controls.jackknife_rows
        + first_evaluation.students.jackknife_rows
    )
    test_output_columns = [name for name in per_output_columns if not name.startswith("val_")]
    jackknife_columns = [
        *MODEL_KEY_COLUMNS,
        "fold",
        *METRIC_COLUMNS,
        *OOD_BASELINE_COLUMNS,
        *test_output_columns,
    ]
    write_table(
        directory / run_directory.FOLDS_FILE,
        pd.DataFrame(jackknife_rows, columns=jackknife_columns),
    )

    retention_columns = [*MODEL_KEY_COLUMNS, "by", "kept", "value"]
    write_table(
        directory / run_directory.RETENTION_FILE,
        pd.DataFrame(retention_rows, columns=retention_columns),
    )
    return results


def _list_per_output_columns(rows: Sequence[ResultRow]) -> list[str]:
    """Return the `<metric>/<name>` columns of `rows`, for single labels, targets or OOD sets, in order of first use."""
    columns = []
    for row in rows:
        columns += [name for name in row if "/" in name]
    return list(dict.fromkeys(columns))


def _build_result_rows(
    evaluation: SplitEvaluation, students: StudentPlan | None
) -> list[ResultRow]:
    """Return the rows of results.csv for one split: the ensemble, its members, the controls and the students."""
    data = evaluation.split.data
    ensemble = evaluation.split.ensemble
    split_columns: ResultRow = {
        "data": data.config.name,
        "ood_set": data.dataset.ood_name,
        "split": data.dataset.split_index,
        "in_sample": int(ensemble.is_in_sample),
        "ensemble_size": ensemble.config.size,
        "members_used": len(ensemble.members),
        "ensemble_seed": ensemble.config.seed,
    }
    rows = [
        split_columns | row
        for row in evaluation.ensemble.result_rows + evaluation.controls.result_rows
    ]
    if students is None:
        return rows

    student_columns: ResultRow = {"variant": students.config.variant}
    if students.spec.method.uses_auxiliary:
        student_columns["auxiliary_size"] = len(data.auxiliary_inputs)
    if students.spec.method.uses_temperature:
        student_columns["temperature_schedule"] = students.spec.temperature.schedule
        student_columns["temperature"] = students.spec.temperature.initial
    for row in evaluation.students.result_rows:
        rows.append(split_columns | student_columns | row)
    return rows


def _write_curves(
    directory: Path,
    members: Sequence[TrainedModel],
    repeats_by_method: Mapping[str, Sequence[TrainedModel]],
) -> None:
    """Write curves.csv: the mean learning curves of `members`, and the curves of each repeat."""
    member_curves = pd.concat(pd.DataFrame(member.curves) for member in members)
    mean_curves = member_curves.groupby(level=0).mean()
    tables = [mean_curves.assign(method="individual", repeat=None)]
    for method_name, repeats in repeats_by_method.items():
        for model in repeats:
            tables.append(pd.DataFrame(model.curves).assign(method=method_name, repeat=model.index))

    curves = pd.concat(tables).reset_index(names="epoch")
    optional_columns = [name for name in OPTIONAL_CURVE_COLUMNS if name in curves]
    curves = curves.reindex(columns=[*REQUIRED_CURVE_COLUMNS, *optional_columns])
    write_table(directory / run_directory.CURVES_FILE, curves)


def _fit_baseline(data: PreparedData) -> BaselineRecord:
    """Fit the constant prediction to the training rows, without duplicates, as the test rows have none either."""
    train = data.dataset.train
    if train.constraints is None or train.constraints.is_duplicate is None:
        return fit_constant_baseline(data.task, train.labels, train.weights)
    is_first_occurrence = ~train.constraints.is_duplicate
    weights = None if train.weights is None else train.weights[is_first_occurrence]
    return fit_constant_baseline(data.task, train.labels[is_first_occurrence], weights)


def _write_run_record(
    directory: Path,
    plan: ExperimentPlan,
    evaluation: SplitEvaluation,
    deployment: DeploymentRecord,
    findings: list[Finding],
) -> None:
    """Write run.json for the first split's `evaluation`. Its `notices` and `warnings` are the `findings` as text."""
    split = evaluation.split
    data = split.data
    ensemble = split.ensemble
    row_counts = {"train": len(data.dataset.train), "auxiliary": len(data.auxiliary_inputs)}
    for split_name in split.predicting_splits:
        row_counts[split_name] = split.count_rows(split_name)
    single_model_description = None
    if ensemble.baseline_index is not None:
        single_model_description = ensemble.teachers[ensemble.baseline_index].describe_members(1)
    task_record = TaskRecord(
        miss_costs=data.task.miss_costs,
        positive_class=data.task.positive_class,
        target_scalings=data.task.target_scalings,
    )

    record = RunRecord(
        format_version=RESULTS_FORMAT,
        settings=plan.get_scientific_config(),
        findings=findings,
        notices=list_notices(findings),
        warnings=list_warnings(findings),
        row_counts=RowCounts.from_json(row_counts),
        auxiliary_set=data.auxiliary_name,
        holdout=_build_holdout_record(split, plan.random_split),
        single_model_description=single_model_description,
        baseline=_fit_baseline(data),
        task=task_record,
        teacher=_build_teacher_record(plan, evaluation),
        student=_build_student_record(plan.students, evaluation.students),
        control=_build_student_record(plan.controls, evaluation.controls),
        deployment=deployment,
        versions=get_package_versions(),
        hardware=describe_hardware(plan.resources.hardware),
    )
    write_json(directory / run_directory.RUN_RECORD_FILE, record.to_json())


def _build_holdout_record(split: Split, random_split: Split | None) -> HoldoutRecord:
    dataset = split.data.dataset
    # Every field is passed, since an unset field would be omitted from the file.
    record = HoldoutRecord(
        description=dataset.holdout_description,
        group_column=None,
        other_group_columns=[],
        time_column=None,
        fold_count=0,
        fold_member_count=None,
        random_split_score=None,
        drift_ratio=None,
    )
    constraints = dataset.train.constraints
    if constraints is not None:
        record.group_column = constraints.group_column
        record.other_group_columns = list(constraints.other_group_columns)
        record.time_column = constraints.time_column
        record.drift_ratio = constraints.drift_ratio
    if split.is_cross_tested:
        record.fold_count = len(split.folds)
    if split.folds:
        record.fold_member_count = len(split.folds[0].ensemble.members)
    if random_split is not None:
        record.random_split_score = compute_random_split_score(random_split)
    return record


def _build_teacher_record(plan: ExperimentPlan, evaluation: SplitEvaluation) -> TeacherRecord:
    ensemble = evaluation.split.ensemble
    spec = ensemble.teachers[0].spec if len(ensemble.teachers) == 1 else None
    return TeacherRecord(
        id=compute_digest([split.ensemble.key for split in plan.splits]),
        member_key=compute_digest(ensemble.teacher_keys),
        description=ensemble.describe_members(),
        parameter_count=None if spec is None else spec.architecture.parameter_count,
        labeling_seconds=get_labeling_seconds(plan.students),
        inference_seconds=evaluation.ensemble.inference_seconds,
    )


def _build_student_record(
    students: StudentPlan | None, model_evaluation: ModelEvaluation
) -> StudentRecord | None:
    if students is None:
        return None
    return StudentRecord(
        id=students.make_cache_key(students.splits[0]).name,
        family=students.spec.method.family,
        parameter_count=students.spec.architecture.parameter_count,
        inference_seconds=model_evaluation.inference_seconds,
        saved_repeat=model_evaluation.saved_repeat,
    )
