"""The commands that train nothing. They take `KEY=VALUE` options, but do not start Hydra.

Each imports its dependencies as late as possible: predicting with an exported file must not import torch.
"""

from dataclasses import replace
from pathlib import Path

from end2_lightning.artifacts import manifest
from end2_lightning.artifacts.job_records import SWEEP_FILE
from end2_lightning.artifacts.run_directory import (
    REPORT_FILE,
    RESULTS_FILE,
    RUN_RECORD_FILE,
    write_table_chunks,
)
from end2_lightning.cache.maintenance import NAMESPACE_DESCRIPTIONS, get_cache_usage, prune_cache
from end2_lightning.cli.model_updates import calibrate_run, compare_runs
from end2_lightning.cli.options import REPORT_KEYS, parse_options
from end2_lightning.config import LoggerConfig, PathsConfig
from end2_lightning.tabular.parse_options import PARSE_OPTION_KEYS
from end2_lightning.utils import console, diagnostics
from end2_lightning.utils.errors import UserError, create_invalid_choice_error
from end2_lightning.utils.extras import require_extra

SERVER_KEYS = ("port", "host", "max_body_mb", "max_rows", "threads", "trust")
#: The keys of `PARSE_OPTION_KEYS` that apply to a cell, and not to a file.
CELL_OPTION_KEYS = ("decimal", "day_first", "missing", "timezone")


def write_predictions(arguments: list[str]) -> None:
    """Run `end2 predict` with `arguments`: write a saved model's predictions for the rows of a file."""
    from end2_lightning.serving.loading import load_predictor

    options = parse_options(
        "predict",
        arguments,
        required={"run": "DIR", "input": "FILE", "output": "FILE.csv"},
        optional=["trust", *PARSE_OPTION_KEYS],
    )
    run_path = options.pop("run")
    input_path = options.pop("input")
    output_path = options.pop("output")
    trust = options.pop("trust", False)
    if output_path.suffix.lower() != ".csv":
        raise UserError(f"output={output_path} must end in .csv.", code="invalid_output_path")
    manifest.check_output_file(output_path, run_path, input_path)

    predictor = load_predictor(run_path, trust)
    chunks = predictor.predict_chunks(input_path, **options)
    row_count = write_table_chunks(output_path, chunks)
    console.print_message(f"Wrote {console.format_count(row_count, 'prediction')} to {output_path}")


def evaluate_run(arguments: list[str]) -> None:
    """Run `end2 evaluate` with `arguments`: test a saved model or a sweep on new rows, or check them for drift."""
    options = parse_options(
        "evaluate",
        arguments,
        required={"run": "DIR", "input": "FILE", "output": "DIR"},
        optional=["ood", "target", "trust", *PARSE_OPTION_KEYS],
    )
    run_path = options["run"]
    input_path = options["input"]
    output_directory = options["output"]
    ood_path = options.get("ood")
    target = options.get("target")
    trust = options.get("trust", False)
    read_options = {key: options[key] for key in PARSE_OPTION_KEYS if key in options}

    if (run_path / SWEEP_FILE).is_file():
        from end2_lightning.ingestion.holdout_file import HoldoutFile
        from end2_lightning.reporting.language_report import find_language_runs
        from end2_lightning.sweeps.rescoring import rescore_sweep

        if find_language_runs(run_path):
            raise UserError(
                f"evaluate does not support data=language. Repeat the command of {run_path} with another "
                "data.test.",
                code="unsupported_run_format",
            )
        holdout = HoldoutFile(input_path, ood_path, target, read_options)
        rescore_sweep(run_path, holdout, output_directory, trust)
        return

    input_paths = [input_path] if ood_path is None else [input_path, ood_path]
    manifest.check_evaluation_directory(output_directory, input_paths)

    from end2_lightning.experiment.reevaluation import evaluate_saved_model
    from end2_lightning.serving.loading import load_predictor

    predictor = load_predictor(run_path, trust)
    drift_table, verdict = evaluate_saved_model(
        predictor, run_path, read_options, input_path, ood_path, target, output_directory
    )
    console.print_message(f"\n{verdict.to_text(console.get_wrap_width())}\n")
    if verdict.table is None and drift_table.rows:
        console.print_message(f"{drift_table.to_text()}\n")
    console.print_message(f"Report: {output_directory / REPORT_FILE}")


def export_model(arguments: list[str]) -> None:
    """Run `end2 export` with `arguments`: write a saved model as an ONNX or PT2 file."""
    from end2_lightning.serving.loading import load_predictor

    options = parse_options(
        "export",
        arguments,
        required={"run": "DIR", "output": "FILE.onnx"},
        optional=["trust", "inputs", "quantize", "input", *PARSE_OPTION_KEYS],
    )
    run_path = options.pop("run")
    output_path = options.pop("output")
    trust = options.pop("trust", False)
    manifest.check_output_file(output_path, run_path, options.get("input"))

    predictor = load_predictor(run_path, trust)
    quantization_report = predictor.export(output_path, **options)
    file_size = console.format_byte_count(output_path.stat().st_size)
    message = f"Wrote {output_path} ({file_size})"
    if quantization_report is None:
        message += ", which agrees with the torch model"
    console.print_message(message)


def start_server(arguments: list[str]) -> None:
    """Run `end2 serve` with `arguments`: predict with a saved model over HTTP, until a signal stops the server."""
    options = parse_options(
        "serve", arguments, required={"run": "PATH"}, optional=[*SERVER_KEYS, *CELL_OPTION_KEYS]
    )
    require_extra("serve", "`end2 serve`", "fastapi", "uvicorn", "msgspec", "prometheus_client")
    from end2_lightning.serving.http_api.server import ServerOptions, serve_model

    server_options = {key: options[key] for key in SERVER_KEYS if key in options}
    reading_options = {key: options[key] for key in CELL_OPTION_KEYS if key in options}
    serve_model(options["run"], ServerOptions(**server_options), reading_options)


def manage_cache(arguments: list[str]) -> None:
    """Run `end2 cache` with `arguments`: optionally prune the cache, and print its usage by namespace."""
    options = parse_options(
        "cache", arguments, required={}, optional=["paths.cache", "prune", "older_than"]
    )
    cache_directory = options.get("paths.cache", Path(PathsConfig().cache))
    if "prune" in options or "older_than" in options:
        namespaces = _parse_namespaces(options.get("prune", "all"))
        min_age_days = options.get("older_than", 0)
        freed_bytes = prune_cache(cache_directory, namespaces, min_age_days)
        console.print_message(f"Freed {console.format_byte_count(freed_bytes)}")

    total_bytes = 0
    for namespace, (entry_count, byte_count) in get_cache_usage(cache_directory).items():
        size_text = console.format_byte_count(byte_count)
        description = NAMESPACE_DESCRIPTIONS[namespace]
        console.print_message(
            f"{namespace:<9}{entry_count:>8,} entries{size_text:>11}   {description}"
        )
        total_bytes += byte_count
    console.print_message(f"{console.format_byte_count(total_bytes)} in {cache_directory}")


def _parse_namespaces(text: str) -> list[str]:
    if text == "all":
        return list(NAMESPACE_DESCRIPTIONS)
    namespaces = text.split(",")
    for namespace in namespaces:
        if namespace not in NAMESPACE_DESCRIPTIONS:
            raise create_invalid_choice_error("prune", namespace, [*NAMESPACE_DESCRIPTIONS, "all"])
    return namespaces


def rebuild_report(arguments: list[str]) -> None:
    """Run `end2 report` with `arguments`: rebuild the report of a run, a sweep or a directory of separate runs."""
    options = parse_options("report", arguments, required={"run": "DIR"}, optional=REPORT_KEYS)
    directory = options.pop("run")
    if not directory.is_dir():
        raise UserError(
            f"run={directory} is not a directory. Set run to the output directory of a run or a sweep.",
            code="run_not_found",
        )
    report_overrides = {key.removeprefix("report."): value for key, value in options.items()}
    try:
        if (directory / RUN_RECORD_FILE).exists():
            _rebuild_run_report(directory)
        else:
            _rebuild_sweep_report(directory, report_overrides)
    except KeyError as error:
        raise UserError(
            f"The files in {directory} lack {error}. Run the command again to restore them.",
            code="corrupt_run",
        ) from error


def _rebuild_run_report(run_directory: Path) -> None:
    from end2_lightning.reporting.run_report import write_run_report
    from end2_lightning.reporting.tables import print_run_summary

    write_run_report(run_directory)
    print_run_summary(run_directory)


def _rebuild_sweep_report(sweep_directory: Path, report_overrides: dict[str, object]) -> None:
    from end2_lightning.reporting.language_report import find_language_runs, write_language_report
    from end2_lightning.sweeps.aggregation import load_sweep
    from end2_lightning.sweeps.report import print_sweep, write_sweep_report

    language_runs = find_language_runs(sweep_directory)
    if language_runs and report_overrides:
        raise UserError(
            f"report.{min(report_overrides)} does not apply to data=language. Omit it.",
            code="unsupported_setting",
        )
    if language_runs:
        write_language_report(sweep_directory, language_runs)
        return

    sweep = replace(load_sweep(sweep_directory), report_overrides=report_overrides)
    if sweep.jobs:
        manifest.check_sweep_directory(sweep_directory, [])
        manifest.add_to_manifest(sweep_directory, [RESULTS_FILE])
    write_sweep_report(sweep)
    print_sweep(sweep)
    for failure in sweep.describe_failures():
        diagnostics.emit_warning("failed_job", failure)


def create_dashboard(arguments: list[str]) -> None:
    """Run `end2 dashboard` with `arguments`: add a view of the logged runs to a W&B project, or write it to a file."""
    options = parse_options(
        "dashboard",
        arguments,
        required={},
        optional=["logger.entity", "logger.project", "run", "output"],
    )
    default_logger = LoggerConfig.from_environment()
    entity = options.get("logger.entity", default_logger.entity)
    project = options.get("logger.project", default_logger.project)
    if not entity:
        raise UserError(
            "dashboard requires a W&B user or team. Add logger.entity=NAME.", code="missing_setting"
        )

    from end2_lightning.reporting.wandb_dashboard import publish_dashboard
    from end2_lightning.sweeps.wandb_summary import find_logged_studies

    studies = find_logged_studies(options.get("run", Path()), project)
    location = publish_dashboard(entity, project, studies, options.get("output"))
    console.print_message(f"Dashboard: {location}")


#: The function of each command, by the command's name.
COMMAND_FUNCTIONS = {
    "predict": write_predictions,
    "evaluate": evaluate_run,
    "compare": compare_runs,
    "calibrate": calibrate_run,
    "export": export_model,
    "serve": start_server,
    "report": rebuild_report,
    "cache": manage_cache,
    "dashboard": create_dashboard,
}
