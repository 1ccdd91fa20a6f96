"""The commands that prepare and check a replacement for a deployed model: `calibrate` and `compare`."""

import sys
from contextlib import ExitStack
from dataclasses import fields

from end2_lightning.artifacts import manifest
from end2_lightning.artifacts.run_directory import REPORT_FILE
from end2_lightning.cli.options import find_output_path, parse_options
from end2_lightning.config import CalibrationConfig, DecisionConfig
from end2_lightning.tabular.parse_options import PARSE_OPTION_KEYS
from end2_lightning.utils import console
from end2_lightning.utils.errors import UserError

DECISION_KEYS = tuple(f"decision.{field.name}" for field in fields(DecisionConfig))
CALIBRATION_KEYS = tuple(f"calibration.{field.name}" for field in fields(CalibrationConfig))
#: The exit status of `end2 compare` if the new model is clearly worse.
WORSE_EXIT_CODE = 1


def calibrate_run(arguments: list[str]) -> None:
    """Run `end2 calibrate` with `arguments`: write a run again, with another calibration or decision rule."""
    options = parse_options(
        "calibrate",
        arguments,
        required={"run": "DIR", "output": "DIR"},
        optional=[*DECISION_KEYS, *CALIBRATION_KEYS],
    )
    run_path = options.pop("run")
    output_directory = options.pop("output")

    from end2_lightning.experiment import recalibration
    from end2_lightning.hydra_app.sections import override_section
    from end2_lightning.reporting.run_report import write_run_report
    from end2_lightning.reporting.tables import print_run_summary

    source = recalibration.open_source_run(run_path)
    recalibration.check_output_directory(output_directory, source)
    calibration = CalibrationConfig(**source.record.settings["calibration"])
    decision = DecisionConfig(**source.record.settings["decision"])
    settings = recalibration.CalibrationSettings(
        calibration=override_section(calibration, "calibration", options),
        decision=override_section(decision, "decision", options),
        overrides=[f"{key}={text}" for key, text in options.items()],
    )

    published_run = recalibration.recalibrate_run(source, settings, output_directory)
    write_run_report(published_run.directory, source.path)
    print_run_summary(published_run.directory)
    if published_run.rejection:
        raise UserError(published_run.rejection, code="gate_failed")


def compare_runs(arguments: list[str]) -> None:
    """Run `end2 compare` with `arguments`, and exit with `WORSE_EXIT_CODE` if the new model is clearly worse."""
    with ExitStack() as stack:
        output_directory = find_output_path(arguments)
        if output_directory is not None:
            stack.enter_context(manifest.back_up_comparison(output_directory))
        is_worse = _run_comparison(arguments)
    if is_worse:
        sys.exit(WORSE_EXIT_CODE)


def _run_comparison(arguments: list[str]) -> bool:
    """Write and print the comparison that `arguments` specify, and return whether the new model is clearly worse."""
    options = parse_options(
        "compare",
        arguments,
        required={"run": "NEW", "baseline": "OLD", "input": "FILE", "output": "DIR"},
        optional=["target", "group", "tolerance", "trust", *PARSE_OPTION_KEYS],
    )
    output_directory = options["output"]
    read_options = {key: options[key] for key in PARSE_OPTION_KEYS if key in options}
    manifest.check_comparison_directory(output_directory, [options["input"]])

    from end2_lightning.deployment.model_comparison import DEFAULT_TOLERANCE, WORSE
    from end2_lightning.experiment.comparison import ComparisonRequest, compare_saved_models
    from end2_lightning.experiment.saved_model import open_saved_model
    from end2_lightning.serving.loading import load_predictor

    models = []
    for path in (options["run"], options["baseline"]):
        predictor = load_predictor(path, options.get("trust", False))
        models.append(open_saved_model(predictor, path, read_options))
    new, baseline = models
    request = ComparisonRequest(
        input_path=options["input"],
        output_directory=output_directory,
        target=options.get("target"),
        group_column=options.get("group"),
        tolerance=options.get("tolerance", DEFAULT_TOLERANCE),
    )

    comparison, verdict = compare_saved_models(new, baseline, request)
    console.print_message(f"\n{verdict.to_text(console.get_wrap_width())}\n")
    console.print_message(f"Report: {output_directory / REPORT_FILE}")
    return comparison.outcome == WORSE
