"""The validity of verdicts, of the error limit and of privacy, on generated tables whose future rows are known."""

import json
import tempfile
import time
import warnings
from collections.abc import Iterator
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import pandas as pd

from benchmarks.context import BenchmarkContext, BenchmarkResult
from benchmarks.table_generator import Draw, generate_draw, sample_scenario
from end2_lightning import EnD2Warning, load
from end2_lightning.artifacts.run_directory import MODEL_DIRECTORY, RunDirectory
from end2_lightning.config import TableDataConfig
from end2_lightning.deployment import ood_discriminator
from end2_lightning.deployment.evaluation_result import load_evaluation_result
from end2_lightning.deployment.verdict import SHIP, compute_run_verdict
from end2_lightning.ingestion.loaders import load_table
from end2_lightning.metrics.confidence_intervals import SquaredErrors, ZeroOneLosses
from end2_lightning.utils import diagnostics
from end2_lightning.utils.errors import UserError

#: The reported error is an underestimate if the future error is significantly above this multiple of it.
MAX_ERROR_RATIO = 1.5
MAX_ACCEPTED_ERROR = 0.15
#: `decision.tolerance` of each target, in its standard deviations.
TOLERANCE = 0.8
#: With fewer groups per distinct row, a split has grouped more than the duplicates.
MIN_GROUPS_PER_ROW = 0.9
MAX_LISTED_SEEDS = 12
SHORT_TRAINING_OVERRIDES = [
    "control=false",
    "data.folds=3",
    "teacher=trees",
    "ensemble.size=2",
    "teacher.learning_rate=0.15",
    "net.width=32",
    "net.depth=2",
    "net.bins=8",
    "net.embedding=4",
    "auxiliary.synthetic_rows=2000",
    "model.steps=150",
    "model.min_epochs=1",
    "model.lr=0.02",
]
#: No config key shortens the training of the OOD discriminator, which would take a third of a draw's time.
OOD_DISCRIMINATOR_STEPS = 30
#: The target and the task of each real table with independent rows.
INDEPENDENT_TABLES = {
    "adult": ("income", "classification"),
    "california": ("median_house_value", "regression"),
    "telco": ("Churn", "classification"),
    "diamonds": ("price", "regression"),
}

#: The measurements of one draw, as stored in one line of `generated_tables.jsonl`.
Record = dict[str, Any]


def benchmark_generated_tables(context: BenchmarkContext) -> Iterator[BenchmarkResult]:
    """Train on the draw of each of `context.seeds`. Records are cached, so that an interrupted benchmark resumes."""
    context.cache_directory.mkdir(parents=True, exist_ok=True)
    records_path = context.cache_directory / "generated_tables.jsonl"
    records_path.touch()
    records_by_seed = _read_records(records_path, context.user_overrides)

    records = []
    for seed in context.seeds:
        record = records_by_seed.get(seed)
        if record is None:
            record = {"seed": seed, "settings": context.user_overrides}
            record.update(_run_draw(context, seed))
            with records_path.open("a") as file:
                print(json.dumps(record), file=file)
        records.append(record)
    yield from _summarize_records(pd.DataFrame(records))


def benchmark_independent_tables(context: BenchmarkContext) -> Iterator[BenchmarkResult]:
    """Report spurious split constraints on the independent draws of `context.seeds` and on real tables."""
    seeds = [seed for seed in context.seeds if sample_scenario(seed).is_independent]
    path = context.scratch_directory / "past.csv"
    spurious_seeds = []
    for seed in seeds:
        if _has_spurious_constraint(generate_draw(seed), path):
            spurious_seeds.append(seed)
    spurious_rate = len(spurious_seeds) / max(len(seeds), 1)
    yield BenchmarkResult(
        workload="spurious group or time constraint",
        baseline=f"{len(spurious_seeds)} of {len(seeds)} independent draws",
        comparison=f"{spurious_rate:.1%}",
        measurements=f"seeds: {spurious_seeds}",
    )
    for name in context.select_cases(INDEPENDENT_TABLES):
        yield _describe_inferred_constraints(context, name)


def _read_records(path: Path, user_overrides: list[str]) -> dict[int, Record]:
    """Return the records in `path` that were measured with `user_overrides`, by seed."""
    records_by_seed = {}
    for line in path.read_text().splitlines():
        record = json.loads(line)
        if record["settings"] == user_overrides:
            records_by_seed[record["seed"]] = record
    return records_by_seed


def _describe_inferred_constraints(context: BenchmarkContext, name: str) -> BenchmarkResult:
    """Report the split constraints that are inferred for `INDEPENDENT_TABLES[name]`."""
    target, task = INDEPENDENT_TABLES[name]
    path = context.data_directory / "tables" / name / "train.csv"
    plan = context.prepare_plan(
        "data=table", f"data.path='{path}'", f"data.target={target}", f"data.task={task}"
    )
    train = plan.data.dataset.train
    constraints = train.constraints
    if constraints is None:
        description = "group None, time None"
        grouped_count = 0
    else:
        description = f"group {constraints.group_column}, time {constraints.time_column}"
        grouped_count = len(train) - len(constraints.group_ids.unique())
    return BenchmarkResult(
        workload=f"{name}: {description}",
        measurements=f"{grouped_count:,} of {len(train):,} rows are grouped with another",
    )


def _has_spurious_constraint(draw: Draw, path: Path) -> bool:
    """Write the independent `draw` to `path`, and return whether its split groups more than the duplicates."""
    draw.past.to_csv(path, index=False)
    data_settings = draw.scenario.data_settings
    if draw.scenario.task == "two_targets":
        data_settings["task"] = "multi_regression"
    config = TableDataConfig(path=str(path), validation_size=None, **data_settings)
    with diagnostics.suppress_findings():
        train = load_table(config, path.parent).train

    constraints = train.constraints
    if constraints is None:
        return False
    if constraints.group_column or constraints.time_column:
        return True
    source_rows = draw.source_rows[train.row_indices]
    distinct_row_count = len(np.unique(source_rows))
    group_count = len(constraints.group_ids.unique())
    return group_count < MIN_GROUPS_PER_ROW * distinct_row_count


def _run_draw(context: BenchmarkContext, seed: int) -> Record:
    """Train on the draw of `seed` with an empty cache, and return its scenario and measurements."""
    draw = generate_draw(seed)
    record = asdict(draw.scenario)
    record["is_independent"] = draw.scenario.is_independent
    record["error_code"] = None
    tolerances = _compute_tolerances(draw)
    overrides = _build_overrides(draw, tolerances)

    start_time = time.process_time()
    with (
        tempfile.TemporaryDirectory(dir=context.scratch_directory) as directory,
        warnings.catch_warnings(),
        mock.patch.object(ood_discriminator, "MAX_STEPS", OOD_DISCRIMINATOR_STEPS),
    ):
        warnings.simplefilter("ignore", EnD2Warning)
        path = Path(directory, "past.csv")
        draw.past.to_csv(path, index=False)
        draw_context = _create_draw_context(context, Path(directory))
        try:
            run = draw_context.run_experiment(
                "run", "data=table", f"data.path='{path}'", *overrides
            )
        except UserError as error:
            record["error_code"] = error.code
            record["message"] = str(error)
            return record
        record.update(_measure_run(run, draw, tolerances))
    record["cpu_seconds"] = time.process_time() - start_time
    return record


def _compute_tolerances(draw: Draw) -> list[float]:
    """Return the tolerance of each regression target of `draw`. The list is empty for classification."""
    if draw.scenario.task == "binary":
        return []
    standard_deviations = draw.past[draw.scenario.targets].std()
    tolerances = TOLERANCE * standard_deviations
    return tolerances.round(2).tolist()


def _build_overrides(draw: Draw, tolerances: list[float]) -> list[str]:
    """Return the `data` overrides of `draw`, and the `decision` overrides with `tolerances`."""
    overrides = []
    for key, value in draw.scenario.data_settings.items():
        unquoted_value = str(value).replace("'", "")
        overrides.append(f"data.{key}={unquoted_value}")
    overrides.append(f"decision.max_error={MAX_ACCEPTED_ERROR}")
    if len(tolerances) == 1:
        overrides.append(f"decision.tolerance={tolerances[0]}")
    elif tolerances:
        overrides.append(f"decision.tolerance={tolerances}")
    return overrides


def _create_draw_context(context: BenchmarkContext, directory: Path) -> BenchmarkContext:
    """Return `context` with short training, and with its outputs and cache in `directory`."""
    overrides_by_key = {}
    for override in SHORT_TRAINING_OVERRIDES + context.user_overrides:
        key = override.partition("=")[0]
        overrides_by_key[key] = override
    return replace(
        context,
        scratch_directory=directory,
        cache_directory=directory / "cache",
        user_overrides=list(overrides_by_key.values()),
    )


def _measure_run(run: RunDirectory, draw: Draw, tolerances: list[float]) -> Record:
    """Compare what `run` reports with its saved model's errors on `draw.future`, judged by `tolerances`."""
    inputs = draw.future.drop(columns=draw.scenario.targets)
    predictions = load(run.path).predict(inputs)
    is_wrong, future_losses = _compute_future_errors(draw, predictions, tolerances)
    is_accepted = predictions["accept"].to_numpy(bool)
    accepted_error = 0.0
    if is_accepted.any():
        accepted_error = float(is_wrong[is_accepted].mean())

    verdict = compute_run_verdict(run)
    findings = [*verdict.findings, *verdict.run_findings]
    codes = {
        finding.code for finding in findings if finding.severity > diagnostics.Severity.WARNING
    }
    reported_losses = load_evaluation_result(run).model.get_losses()
    return {
        "reported": reported_losses.score,
        "real": future_losses.estimate.mean,
        "real_low": future_losses.estimate.lower_bound,
        "is_shipped": verdict.decision == SHIP,
        "codes": sorted(codes),
        "accepted_count": int(is_accepted.sum()),
        "accepted_error": accepted_error,
        "stored_name_count": _count_stored_names(run, draw.entity_names),
        "has_names": bool(draw.entity_names),
        "has_constraint": _has_split_constraint(run),
        "group": run.record.holdout.group_column,
        "time": run.record.holdout.time_column,
    }


def _compute_future_errors(
    draw: Draw, predictions: pd.DataFrame, tolerances: list[float]
) -> tuple[np.ndarray, ZeroOneLosses | SquaredErrors]:
    """Return the mask [F] of the `predictions` for `draw.future` that are wrong by `tolerances`, and their losses."""
    if draw.scenario.task == "binary":
        is_wrong = (predictions["prediction"] != draw.future["y"]).to_numpy()
        return is_wrong, ZeroOneLosses(is_wrong.astype(float), draw.future_entity_ids)

    targets = draw.scenario.targets
    if len(targets) == 1:
        columns = ["prediction"]
        scales = 1
    else:
        columns = [f"prediction_{target}" for target in targets]
        scales = draw.past[targets].std().to_numpy()
    residuals = predictions[columns].to_numpy() - draw.future[targets].to_numpy()
    exceeds_tolerance = np.abs(residuals) > tolerances
    squared_errors = np.square(residuals / scales).mean(axis=1)
    return exceeds_tolerance.any(axis=1), SquaredErrors(squared_errors, draw.future_entity_ids)


def _count_stored_names(run: RunDirectory, entity_names: list[str]) -> int:
    """Return how many of `entity_names` occur in the bundle of `run`, ignoring case."""
    bundle_directory = run.path / MODEL_DIRECTORY
    file_contents = [path.read_bytes() for path in bundle_directory.iterdir()]
    bundle_bytes = b"".join(file_contents).lower()
    return sum(name.lower().encode() in bundle_bytes for name in entity_names)


def _has_split_constraint(run: RunDirectory) -> bool:
    """Return whether `run` held out rows by group or by time."""
    holdout = run.record.holdout
    if holdout.group_column or holdout.time_column:
        return True
    # Duplicates count once, so test rows share a block only through a group or a time.
    block_ids = np.load(run.path / "predictions.npz").get("test_blocks")
    if block_ids is None:
        return False
    block_count = len(np.unique(block_ids))
    return block_count < MIN_GROUPS_PER_ROW * len(block_ids)


def _summarize_records(records: pd.DataFrame) -> Iterator[BenchmarkResult]:
    """Yield the rate of each type of failure in `records`, which has one row per draw."""

    def count_events(event: str, has_event: pd.Series, population: str) -> BenchmarkResult:
        event_indices = has_event.index[has_event]
        seeds = records.loc[event_indices, "seed"].head(MAX_LISTED_SEEDS)
        seed_list = "none"
        if len(seeds):
            seed_list = ", ".join(map(str, seeds))
        return BenchmarkResult(
            workload=event,
            baseline=f"{has_event.sum()} of {len(has_event)} {population}",
            comparison=f"{has_event.mean():.1%}",
            measurements=f"seeds: {seed_list}",
        )

    has_failed = records["error_code"].notna()
    yield count_events("rejected with an error", has_failed, "draws")

    runs = records[~has_failed]
    is_shipped = runs["is_shipped"].astype(bool)
    error_ratios = runs["real"] / runs["reported"]
    yield BenchmarkResult(
        workload="Ship",
        baseline=f"{is_shipped.sum()} of {len(runs)} runs",
        comparison=f"{error_ratios[is_shipped].median():.2f}",
        measurements="median actual / reported error",
    )

    is_underestimated = runs["real_low"] > MAX_ERROR_RATIO * runs["reported"]
    has_no_drift = runs["codes"].map(lambda codes: "drift" not in codes)
    event = f"actual error significantly above {MAX_ERROR_RATIO} times the reported"
    yield count_events(f"Ship, {event}", is_shipped & is_underestimated, "runs")
    yield count_events(
        f"any verdict, {event}", is_underestimated[has_no_drift], "runs without reported drift"
    )

    exceeds_limit = runs["accepted_error"] > MAX_ACCEPTED_ERROR
    accepts_rows = runs["accepted_count"] > 0
    event = "error limit exceeded"
    yield count_events(f"Ship, {event}", exceeds_limit[is_shipped], "shipped runs")
    yield count_events(event, exceeds_limit[has_no_drift], "runs without reported drift")
    yield count_events(
        event, exceeds_limit[has_no_drift & accepts_rows], "of those that accept any row"
    )

    has_names = runs["has_names"].astype(bool)
    stores_names = runs["stored_name_count"] > 0
    yield count_events("an entity's name in the bundle", stores_names[has_names], "runs with names")

    has_constraint = runs.loc[runs["is_independent"], "has_constraint"].astype(bool)
    yield count_events("spurious group or time constraint", has_constraint, "independent draws")
    yield BenchmarkResult("CPU seconds per draw", measurements=f"{runs['cpu_seconds'].mean():.1f}")
