"""Write the HTML report of a run, and that of `end2 evaluate`."""

import io
import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from PIL import Image

from end2_lightning.artifacts.manifest import CALIBRATION_FIGURE_NAME, list_report_files
from end2_lightning.artifacts.predictions import RunPredictions, read_model_maps, read_predictions
from end2_lightning.artifacts.run_config import DataSection
from end2_lightning.artifacts.run_directory import (
    CURVES_FILE,
    ENSEMBLE,
    FIGURES_DIRECTORY,
    ROLES,
    SHIFT_FILE,
    STUDENT,
    RunDirectory,
    get_model_roles,
    read_table,
)
from end2_lightning.deployment.evaluation_result import (
    EvaluationResult,
    load_evaluation_result,
    restore_task,
)
from end2_lightning.deployment.verdict import Verdict, compute_run_verdict, get_run_warnings
from end2_lightning.losses.prediction import Prediction
from end2_lightning.reporting.calibration_figures import CalibrationData, make_calibration_plot
from end2_lightning.reporting.curve_figures import (
    list_curve_columns,
    make_curves_plot,
    make_shift_plot,
)
from end2_lightning.reporting.deployment_tables import (
    build_class_metrics_table,
    build_deferral_table,
    build_error_limits_table,
    build_per_output_table,
    build_suspect_labels_table,
)
from end2_lightning.reporting.error_analysis import Tolerance, make_error_analysis_plots
from end2_lightning.reporting.examples import build_example_tables, make_example_plots
from end2_lightning.reporting.figures import Plot, PlottedModel, format_method_name
from end2_lightning.reporting.html import Section, write_page
from end2_lightning.reporting.output_pooling import pool_outputs
from end2_lightning.reporting.simplex_figure import make_simplex_plot
from end2_lightning.reporting.table_format import ReportTable
from end2_lightning.reporting.tables import (
    build_evaluation_table,
    build_result_tables,
    build_run_arms,
    build_serving_table,
    get_verdict_name,
)
from end2_lightning.reporting.uncertainty_figures import (
    make_fidelity_plot,
    make_histogram_plots,
    make_map_plot,
)
from end2_lightning.reporting.verdict_tables import build_verdict_tables
from end2_lightning.tabular.table import to_name_list
from end2_lightning.tasks.base import Task
from end2_lightning.utils.console import format_count, format_list
from end2_lightning.utils.diagnostics import Finding, Severity

#: The name of the table or the figure of suspected label errors among the examples.
SUSPECT_EXAMPLES = "suspect"


def write_run_report(run_directory: Path, source_directory: Path | None = None) -> None:
    """Write report.html and its figures from the files in `run_directory`.

    For a user's labeled data, everything below the verdict is collapsed. For a benchmark, the metrics and the figures
    of all models are shown.

    Args:
        run_directory: A finished run.
        source_directory: The run that it was calibrated from, whose figures are reused if no setting affects them.
    """
    run = RunDirectory(run_directory)
    config = run.config
    result = load_evaluation_result(run)
    predictions = read_predictions(run.path)
    tables = [] if result is None else build_verdict_tables(result)
    example_tables = build_example_tables(
        predictions, config.evaluation.has_labels, config.data.task
    )

    main_sections: list[Section] = []
    is_user_data = bool(run.record.holdout.description)
    if result is not None and config.evaluation.has_labels and is_user_data:
        title = _format_user_data_title(config.data)
        main_sections = _build_main_sections(
            result, predictions, config.decision.tolerance, example_tables
        )
        tables += _build_metric_tables_by_role(run)
        tables += [table for table in example_tables if table not in main_sections]
        ensemble_title = "Ensemble" if run.record.student is None else "Teacher"
        all_plots = _make_plots(run, predictions, {ENSEMBLE: ensemble_title, STUDENT: "Student"})
        plots = [plot for plot in all_plots if plot.name != SUSPECT_EXAMPLES]
    else:
        title = f"{config.model.name} on {config.data.name}"
        tables += build_result_tables(
            build_run_arms(run), config.data.task, config.evaluation.ece_bin_count
        )
        tables.append(build_serving_table(run))
        tables += example_tables
        titles = {ENSEMBLE: "Ensemble", STUDENT: format_method_name(config.model.name)}
        plots = _make_plots(run, predictions, titles)
    if source_directory is not None:
        plots = _reuse_figures(plots, source_directory)

    write_page(
        run_directory,
        title=title,
        introduction=_describe_user_data_run(run) if is_user_data else _describe_benchmark_run(run),
        main_sections=main_sections,
        is_collapsed=bool(main_sections),
        tables=tables,
        plots=plots,
        verdict=compute_run_verdict(run),
        warnings=get_run_warnings(run),
        notices=[finding for finding in run.record.findings if finding.severity < Severity.CARE],
        details={
            "Settings": _format_json(run.record.settings),
            "Versions": _format_json(run.record.versions),
            "Hardware": _format_json(run.record.hardware.to_json()),
        },
    )


def _reuse_figures(plots: Sequence[Plot], source_directory: Path) -> list[Plot]:
    """Return `plots`, each with its image from the report in `source_directory` if that has an intact one."""
    report_files = list_report_files(source_directory)
    reused_plots = []
    for plot in plots:
        name = f"{FIGURES_DIRECTORY}/{plot.name}.png"
        png = None
        if name in report_files:
            with suppress(OSError, SyntaxError):  # Pillow raises SyntaxError for a wrong checksum
                content = (source_directory / name).read_bytes()
                Image.open(io.BytesIO(content)).verify()
                png = content
        reused_plots.append(replace(plot, png=png))
    return reused_plots


def write_evaluation_report(
    output_directory: Path,
    source_name: str,
    result: EvaluationResult | None,
    drift_table: ReportTable,
    verdict: Verdict,
    notices: Sequence[Finding],
    bin_count: int,
) -> None:
    """Write the report of a saved model on new rows.

    Args:
        output_directory: Receives report.html and its figure.
        source_name: The name of the file with the new rows.
        result: The evaluation on those rows, or None if they have no labels.
        drift_table: The result of `build_drift_table`.
        verdict: The verdict on the model.
        notices: The findings on how the file was parsed.
        bin_count: The number of confidence bins in the reliability diagram.
    """
    if result is None:
        introduction = f"A saved model, on the rows of {source_name}, which have no labels."
        tables = [drift_table]
        plots = []
    else:
        introduction = (
            f"A saved model, on the labelled rows of {source_name}. They are the test rows below."
        )
        tables = [
            build_evaluation_table(result),
            drift_table,
            build_class_metrics_table(result),
            build_per_output_table(result),
            *build_verdict_tables(result),
        ]
        model = result.model
        data = _pool_test_rows(
            result.task, {STUDENT: model.prediction}, model.labels, model.weights
        )
        calibration_plot = make_calibration_plot(
            result.task.name, data, {STUDENT: "Model"}, bin_count
        )
        plots = [replace(calibration_plot, name=CALIBRATION_FIGURE_NAME)]
    title = f"Evaluation on {source_name}"
    write_page(
        output_directory,
        title,
        introduction,
        tables,
        plots,
        verdict,
        notices=notices,
        is_collapsed=result is not None,
    )


def _build_main_sections(
    result: EvaluationResult,
    predictions: RunPredictions,
    tolerance: Tolerance,
    example_tables: list[ReportTable],
) -> list[Section]:
    """Return the error analysis in page order. Suspected label errors are shown as texts or photos if possible."""
    plots = make_error_analysis_plots(result, predictions.column_importance, tolerance)
    example_plots = make_example_plots(predictions, has_labels=True, task_name=result.task.name)
    examples: list[Section] = [*example_tables, *example_plots]
    suspect_sections = [section for section in examples if section.name == SUSPECT_EXAMPLES]
    if not suspect_sections:
        suspect_sections = [build_suspect_labels_table(result, predictions.test_row_numbers)]
    # The first plot is the risk-coverage curve, and the second is the task's main figure.
    return [
        *plots[:1],
        build_error_limits_table(result),
        *plots[1:2],
        build_class_metrics_table(result),
        build_per_output_table(result),
        *plots[2:],
        *suspect_sections,
        build_deferral_table(result),
    ]


def _build_metric_tables_by_role(run: RunDirectory) -> list[ReportTable]:
    """Return the result and serving tables of `run`, with the verdict's names instead of the methods' names."""
    arms = build_run_arms(run)
    names = {arm.name: get_verdict_name(run, arm) for arm in arms}
    tables = build_result_tables(arms, run.config.data.task, run.config.evaluation.ece_bin_count)
    tables.append(build_serving_table(run))

    renamed_tables = []
    for table in tables:
        rows = [[names.get(name, name), *cells] for name, *cells in table.rows]
        renamed_tables.append(replace(table, rows=rows))
    return renamed_tables


def _make_plots(
    run: RunDirectory, predictions: RunPredictions, titles: Mapping[str, str]
) -> list[Plot]:
    """Return the figures of `run` other than the error analysis. `titles` names the ensemble and the student."""
    student_title = titles[STUDENT]
    evaluation = run.config.evaluation
    task_name = run.config.data.task
    plots = []
    if evaluation.has_labels:
        data = _build_calibration_data(run, predictions)
        plots.append(make_calibration_plot(task_name, data, titles, evaluation.ece_bin_count))

    models = {titles[ENSEMBLE]: PlottedModel(ENSEMBLE, predictions)}
    if predictions.get_prediction(STUDENT) is not None:
        models[student_title] = PlottedModel(STUDENT, predictions)
        plots.append(make_fidelity_plot(task_name, predictions, titles))
    plots += make_histogram_plots(task_name, models)

    if (run.path / CURVES_FILE).exists() and list_curve_columns(run.curves):
        is_student = get_model_roles(run.curves) == STUDENT
        method_names = run.curves["method"].mask(is_student, student_title)
        plots.append(make_curves_plot(run.curves.assign(method=method_names)))
    if (run.path / SHIFT_FILE).exists():
        plots.append(make_shift_plot(read_table(run.path / SHIFT_FILE)))

    maps_by_title = {}
    for title, model in models.items():
        maps = read_model_maps(run.path, model.name, len(predictions.classes))
        if maps is not None:
            maps_by_title[title] = maps
    if maps_by_title:
        plots.append(make_map_plot(task_name, maps_by_title))
    elif predictions.simplex_examples is not None:
        plots.append(make_simplex_plot(predictions, predictions.simplex_examples, student_title))
    return plots + make_example_plots(predictions, evaluation.has_labels, task_name)


def _build_calibration_data(run: RunDirectory, predictions: RunPredictions) -> CalibrationData:
    test_predictions = {}
    for role in ROLES:
        prediction = predictions.get_prediction(role)
        if prediction is not None:
            test_predictions[role] = prediction
    task = restore_task(run, predictions.classes)
    return _pool_test_rows(
        task, test_predictions, predictions.test_labels, predictions.test_weights
    )


def _pool_test_rows(
    task: Task,
    predictions: Mapping[str, Prediction],
    test_labels: np.ndarray,
    test_weights: np.ndarray | None,
) -> CalibrationData:
    """Pool the outputs of `task` into one. `predictions` must contain at least one role."""
    labels = torch.tensor(test_labels)
    pooled_predictions = {}
    for role, prediction in predictions.items():
        pooled_prediction, pooled_labels, row_indices = pool_outputs(task, prediction, labels)
        pooled_predictions[role] = pooled_prediction
    weights = None
    if test_weights is not None:
        weights = torch.tensor(test_weights)[row_indices]
    return CalibrationData(pooled_predictions, pooled_labels, weights)


def _format_json(content: Mapping[str, object]) -> str:
    return json.dumps(content, indent=2, ensure_ascii=False)


def _format_user_data_title(data: DataSection) -> str:
    source_name = Path(data.path).name if data.path else "your rows"
    if not data.target:
        return f"A model of {source_name}"
    target_names = format_list(to_name_list(data.target))
    return f"Predicting {target_names} from {source_name}"


def _describe_members(run: RunDirectory) -> str:
    if run.record.teacher.description:
        return run.record.teacher.description
    # The oldest format of run.json has no description.
    member_count = int(run.results["members_used"].iloc[0])
    return format_count(member_count, "member")


def _describe_user_data_run(run: RunDirectory) -> str:
    row_counts = run.record.row_counts
    members = _describe_members(run)
    if run.record.student is None:
        model_sentence = f"The model is an ensemble of {members}."
    else:
        model_sentence = (
            f"The student is one small network, distilled from an ensemble of {members}."
        )
    train_sentence = f"It was trained on {format_count(row_counts.train, 'row')}."
    return f"{model_sentence} {train_sentence}"


def _describe_benchmark_run(run: RunDirectory) -> str:
    record = run.record
    row_counts = record.row_counts
    members = _describe_members(run)
    if record.teacher.parameter_count:
        members += f", each with {record.teacher.parameter_count:,} parameters"
    sentences = [
        f"The ensemble consists of {members}.",
        f"There are {row_counts.train:,} training rows and {row_counts.test:,} test rows.",
    ]
    split_count = run.results["split"].nunique()
    if split_count > 1:
        sentences.append(
            f"The tables cover {split_count} splits; the figures and the saved model are from the first."
        )
    if record.student is not None:
        sentences.append(f"The student has {record.student.parameter_count:,} parameters.")
        if row_counts.auxiliary:
            auxiliary_rows = format_count(row_counts.auxiliary, "auxiliary row")
            sentences.append(f"It was also trained on {auxiliary_rows} ({record.auxiliary_set}).")
        if record.student.saved_repeat is not None:
            sentences.append(
                f"The figures show repeat {record.student.saved_repeat}, which is saved in model/."
            )
    if run.config.recipe_source:
        sentences.append(f"The recipe is that of {run.config.recipe_source}.")
    return " ".join(sentences)
