"""Tabulate the verdicts on the published claims: a summary, and every condition."""

from collections.abc import Sequence

from end2_lightning.metrics.confidence_intervals import SEEDS, TEACHERS, TEST_ROWS
from end2_lightning.metrics.specs import METRIC_FORMATS
from end2_lightning.reporting.table_format import ReportTable
from end2_lightning.reporting.tables import format_covered_sources
from end2_lightning.sweeps.aggregation import Sweep
from end2_lightning.sweeps.claims import ClaimTest
from end2_lightning.sweeps.hypotheses import SUPPORTED, Hypothesis

SUMMARY_NOTE = "The evidence is the condition that determines the verdict, with its 95% interval."
DECISION_NOTE = (
    "A condition is supported if its 95% interval is inside the claimed range, and contradicted if it is outside. "
    "Otherwise, a claimed difference has a negligible effect if the interval excludes 0.5 points of error or 0.01 of "
    "AUROC. Claims 1, 2 and 5 are tested at the largest ensemble. In claim 3, an ensemble size with a single teacher "
    "is held fixed."
)
MISSING_SOURCE_HINTS = {
    TEST_ROWS: "Missing: the test rows of each repeat; run the sweep again.",
    SEEDS: "Missing: several seeds; add repeats=3.",
    TEACHERS: "Missing: independent teachers; add ensemble.seed=0,1,2.",
}

#: The config groups and keys that affect training.
TRAINING_KEYS = (
    "model",
    "ensemble",
    "net",
    "student_net",
    "teacher",
    "temperature",
    "auxiliary",
    "augmentation",
    "callbacks",
    "trainer",
    "debug",
    "data.train_size",
    "data.scaling",
    "data.classes",
)
#: The exceptions to `TRAINING_KEYS`, which select only the method, the seed or the hardware.
NEUTRAL_KEYS = (
    "model",
    "model.name",
    "ensemble.seed",
    "trainer",
    "trainer.accelerator",
    "trainer.devices",
    "trainer.jobs_per_device",
    "trainer.strategy",
)
#: Sweeping these keys does not change the recipe, since each claim states the values at which it was tested.
ABLATION_KEYS = ("ensemble.size", "temperature.initial", "auxiliary.size")


def build_claims_table(sweep: Sweep, tests: Sequence[ClaimTest]) -> ReportTable:
    """Return a row for each of the `tests`. The note names the overrides of `sweep` that changed the recipe."""
    rows = []
    previous_statement = ""
    for test in tests:
        statement = "" if test.statement == previous_statement else test.statement
        previous_statement = test.statement
        evidence = _describe_evidence(test)
        rows.append([str(test.number), statement, test.arm_label, test.verdict, evidence])

    notes = [SUMMARY_NOTE]
    if any(job.run.config.recipe != "paper" for job in sweep.jobs):
        notes.append("The models were not trained with recipe=paper, the published settings.")
    recipe_changes = _list_recipe_changes(sweep)
    if recipe_changes:
        notes.append(f"Changed recipe: {' '.join(recipe_changes)}.")

    header = ["Claim", "Statement", "For", "Verdict", "Evidence"]
    return ReportTable(
        "claims",
        "The published claims",
        header,
        rows,
        " ".join(notes),
        text_column_count=len(header),
        bold_cells=frozenset((index, "Verdict") for index in range(len(rows))),
    )


def build_conditions_table(tests: Sequence[ClaimTest]) -> ReportTable:
    """Return a row for each condition of the `tests`."""
    rows = []
    for test in tests:
        for hypothesis in test.hypotheses:
            row = [
                str(test.number),
                test.arm_label,
                hypothesis.quantity,
                _format_estimate(hypothesis),
                hypothesis.range_text,
                hypothesis.verdict,
                format_covered_sources([hypothesis.estimate]),
            ]
            rows.append(row)
    header = ["Claim", "For", "Quantity", "Measured", "Claimed", "Verdict", "Interval covers"]
    return ReportTable(
        "claim_conditions",
        "The conditions of the claims",
        header,
        rows,
        DECISION_NOTE,
        text_column_count=3,
    )


def _describe_evidence(test: ClaimTest) -> str:
    """Describe the first condition of `test` that has its verdict, or the variance source that it lacks."""
    if test.verdict == SUPPORTED and len(test.hypotheses) > 1:
        return f"All {len(test.hypotheses)} conditions hold."
    hypothesis = next(item for item in test.hypotheses if item.verdict == test.verdict)
    if hypothesis.missing_sources:
        return MISSING_SOURCE_HINTS[hypothesis.missing_sources[-1]]
    return f"{hypothesis.quantity}: {_format_estimate(hypothesis)}"


def _format_estimate(hypothesis: Hypothesis) -> str:
    return METRIC_FORMATS[hypothesis.metric].format_estimate(hypothesis.estimate, "+")


def _list_recipe_changes(sweep: Sweep) -> list[str]:
    """Return the command-line overrides that affect training, as `KEY=VALUE`, or as `KEY=A,B` if they were swept."""
    cli_keys = None
    if sweep.record is not None:
        cli_keys = {
            override.partition("=")[0].lstrip("+~") for override in sweep.record.cli_overrides
        }

    values_by_key: dict[str, list[str]] = {}
    for job in sweep.jobs:
        for key, value in job.override_values.items():
            is_from_cli = cli_keys is None or key in cli_keys
            is_ablation = key in ABLATION_KEYS and key in sweep.swept_keys
            if _is_training_key(key) and is_from_cli and not is_ablation:
                values_by_key.setdefault(key, []).append(value)

    overrides = []
    for key, values in values_by_key.items():
        distinct_values = ",".join(dict.fromkeys(values))
        overrides.append(f"{key}={distinct_values}")
    return overrides


def _is_training_key(key: str) -> bool:
    if key in NEUTRAL_KEYS:
        return False
    group = key.partition(".")[0]
    return key in TRAINING_KEYS or group in TRAINING_KEYS
