"""The command line, which runs the selected benchmarks and prints their results as a Markdown table."""

import argparse
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

from benchmarks import (
    decisions,
    end_to_end,
    generated_tables,
    held_out_error,
    http_service,
    language,
    lifecycle,
    many_classes,
    members,
    multi_output,
    ood_detection,
    pretrained,
    sampled_teacher,
    scaling,
    serving,
    short_texts,
    streaming,
    students,
    tables,
    verdicts,
)
from benchmarks.context import BenchmarkContext
from end2_lightning.experiment.environment import describe_hardware
from end2_lightning.reporting.table_format import ReportTable
from end2_lightning.utils.errors import create_invalid_choice_error, exit_on_user_error
from end2_lightning.utils.process_state import silence_lightning

BENCHMARKS = {
    "spiral": members.benchmark_spiral,
    "mnist": members.benchmark_mnist,
    "cifar10": members.benchmark_cifar10,
    "gpu_members": members.benchmark_gpu_members,
    "sampled_teacher": sampled_teacher.benchmark_sampled_teacher,
    "sampled_step": sampled_teacher.benchmark_sampled_step,
    "step": students.benchmark_step,
    "language_step": language.benchmark_language_step,
    "serving": students.benchmark_serving,
    "requests": serving.benchmark_requests,
    "http": http_service.benchmark_http_service,
    "small_texts": pretrained.benchmark_small_texts,
    "short_texts": short_texts.benchmark_short_texts,
    "small_photos": pretrained.benchmark_small_photos,
    "unlabelled_texts": pretrained.benchmark_unlabeled_texts,
    "few_texts": pretrained.benchmark_few_shot_texts,
    "few_photos": pretrained.benchmark_few_shot_photos,
    "reviews": multi_output.benchmark_reviews,
    "emotions": multi_output.benchmark_emotions,
    "targets": multi_output.benchmark_targets,
    "tables": tables.benchmark_tables,
    "table_runs": tables.benchmark_table_runs,
    "honest_splits": held_out_error.benchmark_held_out_error,
    "generated_tables": generated_tables.benchmark_generated_tables,
    "independent_tables": generated_tables.benchmark_independent_tables,
    "decisions": decisions.benchmark_decisions,
    "verdicts": verdicts.benchmark_verdicts,
    "own_trees": tables.benchmark_user_trees,
    "guard": ood_detection.benchmark_ood_detection,
    "whole_runs": end_to_end.benchmark_end_to_end,
    "lifecycle": lifecycle.benchmark_lifecycle,
    "growth": scaling.benchmark_scaling,
    "memory": scaling.benchmark_memory,
    "many_classes": many_classes.benchmark_many_classes,
    "top_k": many_classes.benchmark_top_k,
    "streaming": streaming.benchmark_streaming,
}
TABLE_HEADER = ["Workload", "Baseline", "Comparison", "Measurements"]


def parse_arguments() -> argparse.Namespace:
    """Return the command-line arguments, after validating the benchmark names."""
    parser = argparse.ArgumentParser(
        "python -m benchmarks", description="Run the benchmarks on an idle machine."
    )
    parser.add_argument("names", nargs="*", help=f"any of {', '.join(BENCHMARKS)}; default: all")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument(
        "--data", type=Path, default=Path("data"), help="the directory of the datasets"
    )
    parser.add_argument(
        "--cache", type=Path, help="the cache directory for models whose training is not timed"
    )
    parser.add_argument(
        "--set", nargs="+", default=[], metavar="KEY=VALUE", help="config overrides for each run"
    )
    parser.add_argument(
        "--only", nargs="+", default=[], metavar="DATASET", help="the datasets to use; default: all"
    )
    parser.add_argument(
        "--seeds",
        nargs=2,
        type=int,
        default=[0, 200],
        metavar=("START", "STOP"),
        help="the seed range of the generated tables",
    )
    parser.add_argument(
        "--baseline-commit",
        metavar="REV",
        help="the git revision that whole_runs, table_runs and short_texts compare with",
    )
    arguments = parser.parse_args()
    for name in arguments.names:
        if name not in BENCHMARKS:
            raise create_invalid_choice_error("benchmark", name, BENCHMARKS)
    return arguments


def create_context(arguments: argparse.Namespace, scratch_directory: Path) -> BenchmarkContext:
    """Return the context of one benchmark, from the command-line `arguments` and its empty `scratch_directory`."""
    cache_directory = arguments.cache
    if cache_directory is None:
        cache_directory = scratch_directory / "cache"
    return BenchmarkContext(
        device=arguments.device,
        data_directory=arguments.data.absolute(),
        scratch_directory=scratch_directory,
        cache_directory=cache_directory,
        user_overrides=arguments.set,
        dataset_names=arguments.only,
        seeds=range(*arguments.seeds),
        baseline_commit=arguments.baseline_commit,
    )


def format_hardware(context: BenchmarkContext) -> str:
    """Return a one-line description of the hardware that a run in `context` uses."""
    default_context = replace(context, user_overrides=[])
    plan = default_context.prepare_plan()
    properties = describe_hardware(plan.resources.hardware).to_json()
    return ", ".join(f"{key}: {value}" for key, value in properties.items())


def main() -> None:
    """Run the selected benchmarks. Print each result to stderr as it arrives, and the final table to stdout."""
    arguments = parse_arguments()
    names = arguments.names
    if not names:
        names = list(BENCHMARKS)
    silence_lightning()

    table_rows = []
    for name in names:
        with tempfile.TemporaryDirectory() as scratch_directory:
            context = create_context(arguments, Path(scratch_directory))
            for result in BENCHMARKS[name](context):
                print(*result, sep=" | ", file=sys.stderr, flush=True)
                table_rows.append(list(result))
            hardware_note = format_hardware(context)

    table = ReportTable(
        name="",
        title="Benchmarks",
        header=TABLE_HEADER,
        rows=table_rows,
        note=hardware_note,
        text_column_count=len(TABLE_HEADER),
    )
    print(table.to_markdown())


if __name__ == "__main__":
    with exit_on_user_error():
        main()
