"""Protect a user's files: a command may replace only files that this library wrote, and never one of its inputs.

A directory's manifest lists those managed files. A name is added before its file is written, so that a killed run does
not block the next one. A bare bundle and an exported file have no manifest, and are recognized by their content.
"""

import os
import shutil
import tempfile
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import yaml

from end2_lightning.artifacts import run_directory
from end2_lightning.artifacts.job_records import (
    HYDRA_SWEEP_FILE,
    JOB_FILE,
    JOB_LOG_FILE,
    SEARCH_RESULT_FILE,
    SWEEP_FILE,
    SweepRecord,
)
from end2_lightning.artifacts.migrations.manifests import UNLISTED_REPORT, infer_manifest
from end2_lightning.artifacts.run_directory import (
    CONFIG_FILE,
    FIGURES_DIRECTORY,
    MODEL_DIRECTORY,
    PREVIOUS_CURVES_FILE,
    REPORT_FILE,
    RESULTS_FILE,
    RUN_RECORD_FILE,
    TABLES_DIRECTORY,
)
from end2_lightning.utils import diagnostics
from end2_lightning.utils.errors import UserError
from end2_lightning.utils.file_io import is_file_containing, read_relative_paths, write_atomically

MANIFEST_FILE = ".end2-files"
EVALUATION_FILE = "evaluation.json"
COMPARISON_FILE = "comparison.json"
CALIBRATION_FIGURE_NAME = "calibration"
DIFFERENCES_FIGURE_NAME = "differences"
BUNDLE_METADATA_FILE = "bundle.json"
BUNDLE_WEIGHTS_FILE = "weights.safetensors"
BUNDLE_FILES = (BUNDLE_METADATA_FILE, BUNDLE_WEIGHTS_FILE)
# Bytes that each file of a bundle contains, in every released format.
BUNDLE_SIGNATURES = {
    BUNDLE_METADATA_FILE: b'"calibrations"',
    BUNDLE_WEIGHTS_FILE: rb'"facts":"{\"format\":',
}
# Bytes that the metadata of every exported file contains.
EXPORT_SIGNATURE = b"end2_lightning"
EXPORT_SUFFIXES = (".onnx", ".pt2")

RUN_TABLE_FILES = (
    RESULTS_FILE,
    run_directory.CURVES_FILE,
    run_directory.FOLDS_FILE,
    run_directory.SHIFT_FILE,
    run_directory.RETENTION_FILE,
)
RUN_FILES = (
    RUN_RECORD_FILE,
    *RUN_TABLE_FILES,
    run_directory.PREDICTIONS_FILE,
    run_directory.HELD_OUT_FILE,
    run_directory.MAPS_FILE,
    CONFIG_FILE,
    JOB_FILE,
    JOB_LOG_FILE,
    REPORT_FILE,
    f"{MODEL_DIRECTORY}/{BUNDLE_METADATA_FILE}",
    f"{MODEL_DIRECTORY}/{BUNDLE_WEIGHTS_FILE}",
)
SWEEP_FILES = (SWEEP_FILE, RESULTS_FILE, HYDRA_SWEEP_FILE, SEARCH_RESULT_FILE, REPORT_FILE)
EVALUATION_FILES = (
    EVALUATION_FILE,
    RESULTS_FILE,
    REPORT_FILE,
    f"{FIGURES_DIRECTORY}/{CALIBRATION_FIGURE_NAME}.png",
)
COMPARISON_FILES = (
    COMPARISON_FILE,
    REPORT_FILE,
    f"{FIGURES_DIRECTORY}/{DIFFERENCES_FIGURE_NAME}.png",
)
#: The reserved name of each file of an earlier comparison, until the next comparison has finished.
COMPARISON_BACKUP_NAMES = {
    COMPARISON_FILE: ".earlier-comparison.json",
    REPORT_FILE: ".earlier-report.html",
}
# A directory with one of these record files is reserved for the same type of writer.
WRITER_BY_RECORD_FILE = {
    SWEEP_FILE: "a sweep",
    RUN_RECORD_FILE: "a run",
    JOB_FILE: "a run",
    EVALUATION_FILE: "an evaluation",
    COMPARISON_FILE: "a comparison",
}
OTHER_DIRECTORY_HINT = "Choose another output directory"
# Every config key that names an input file or directory, or a list of them.
INPUT_PATH_KEYS = (
    "auxiliary.path",
    "ensemble.outputs",
    "data.path",
    "data.test",
    "data.validation",
    "data.ood",
)

#: A file's device and inode number, which are the same for every link to it.
FileId = tuple[int, int]


def list_managed_files(directory: Path) -> set[str]:
    """Return the relative paths of the files below `directory` that this library wrote or is about to write."""
    manifest_path = directory / MANIFEST_FILE
    if manifest_path.is_file():
        return read_relative_paths(manifest_path)
    return infer_manifest(directory)


def list_report_files(directory: Path) -> set[str]:
    """Return the relative paths of the report page, the figures and the tables among `directory`'s managed files."""
    prefixes = (f"{FIGURES_DIRECTORY}/", f"{TABLES_DIRECTORY}/")
    managed_names = list_managed_files(directory)
    return {name for name in managed_names if name == REPORT_FILE or name.startswith(prefixes)}


def add_to_manifest(directory: Path, names: Iterable[str]) -> None:
    """Record that the files `names` are about to be written. `directory` must have passed its `check_` function."""
    _write_manifest(directory, list_managed_files(directory) | set(names))


def check_run_directory(directory: Path, inputs: Iterable[Path]) -> None:
    """Raise `UserError` if a run in `directory` would replace an unmanaged file, or a file of `inputs`."""
    _check_no_bundle(directory)  # `load` could not distinguish it from the run's model
    _check_directory(directory, "a run", RUN_FILES, list_managed_files(directory), inputs)


def check_sweep_directory(directory: Path, inputs: Iterable[Path]) -> None:
    """Raise `UserError` if a sweep in `directory` would replace an unmanaged file, or a file of `inputs`.

    The subdirectories of its jobs are not checked.
    """
    _check_directory(directory, "a sweep", SWEEP_FILES, list_managed_files(directory), inputs)


def check_evaluation_directory(directory: Path, inputs: Collection[Path]) -> None:
    """Raise `UserError` if `directory` is inside one of `inputs`, or has results other than an earlier evaluation."""
    _check_report_directory(directory, "an evaluation", EVALUATION_FILES, inputs)


def check_comparison_directory(directory: Path, inputs: Collection[Path]) -> None:
    """Raise `UserError` if `directory` is inside one of `inputs`, or has results other than an earlier comparison."""
    _check_report_directory(directory, "a comparison", COMPARISON_FILES, inputs)


def _check_report_directory(
    directory: Path, writer: str, new_names: Collection[str], inputs: Collection[Path]
) -> None:
    _check_no_bundle(directory)
    for input_path in inputs:
        if input_path.is_dir() and directory.resolve().is_relative_to(input_path.resolve()):
            raise UserError(
                f"{directory} is inside the input {input_path}. {OTHER_DIRECTORY_HINT}.",
                code="output_overwrites_input",
            )
    managed_names = list_managed_files(directory)
    if managed_names.isdisjoint(WRITER_BY_RECORD_FILE):
        # Without a record file, the managed files are a report on separate runs, which must not be replaced.
        managed_names = set()
    _check_directory(directory, writer, new_names, managed_names, inputs)


def check_bundle_directory(directory: Path) -> None:
    """Raise `UserError` if a bundle in `directory` would replace or shadow anything but another bare bundle."""
    resolved = directory.resolve()
    is_run = (resolved / RUN_RECORD_FILE).is_file()
    is_run_model = (
        resolved.name == MODEL_DIRECTORY and (resolved.parent / RUN_RECORD_FILE).is_file()
    )
    contains_model = (resolved / MODEL_DIRECTORY / BUNDLE_METADATA_FILE).is_file()
    if is_run or is_run_model or contains_model:
        raise UserError(
            f"{directory} belongs to a run, which keeps its own model. Save into another directory.",
            code="output_exists",
        )

    managed_names = set()
    for name, signature in BUNDLE_SIGNATURES.items():
        if is_file_containing(directory / name, signature):
            managed_names.add(name)
    _check_directory(directory, ".save", BUNDLE_FILES, managed_names, inputs=[])


def check_export_file(path: Path) -> None:
    """Raise `UserError` if `path` exists, and is neither an earlier export nor an empty file."""
    if not path.exists() or is_file_containing(path, EXPORT_SIGNATURE):
        return
    if path.is_file() and path.stat().st_size == 0:
        return
    raise UserError(
        f"{path} exists, and is not a model that end2 exported. Move it, or name another file.",
        code="output_exists",
    )


def check_output_file(output: Path, model_path: Path, input_path: Path | None = None) -> None:
    """Raise `UserError` if the output of `end2 predict` or `end2 export` would replace an input or a run's file.

    Args:
        output: The file to write. The user named it explicitly, so any other existing file may be replaced.
        model_path: The run, the bundle or the exported file that the command loads.
        input_path: The file or directory of rows that the command reads, if any.
    """
    conflict = _describe_output_conflict(output.resolve(), model_path.resolve(), input_path)
    if conflict is not None:
        raise UserError(
            f"output={output} {conflict}. Name another file.", code="output_overwrites_input"
        )


def replace_run(directory: Path, files: Mapping[str, bytes]) -> None:
    """Write `files`, by relative path, into `directory`, and delete the other files of an earlier run there."""
    managed_names = list_managed_files(directory)
    _check_directory(directory, "a run", files, managed_names, inputs=[])
    # The current job has already written its job.json and job.log.
    preserved_names = {JOB_FILE, JOB_LOG_FILE, UNLISTED_REPORT, *files}
    # run.json marks the directory as complete, so it is deleted first and written last.
    stale_names = [RUN_RECORD_FILE, *(managed_names - preserved_names), PREVIOUS_CURVES_FILE]
    _update_manifest(directory, files, stale_names)
    for name in sorted(files, key=lambda name: name == RUN_RECORD_FILE):
        write_atomically(directory / name, files[name])


@contextmanager
def open_staging_directory(directory: Path, writer: str, record_name: str) -> Iterator[Path]:
    """Yield an empty directory, whose files then replace the managed files of `directory` without being copied.

    Args:
        directory: The output directory. It is unchanged if the block raises.
        writer: The operation that writes, named for messages as in `WRITER_BY_RECORD_FILE`.
        record_name: The file that marks `directory` as complete. It is deleted first and written last.
    """
    _check_no_bundle(directory)
    managed_names = list_managed_files(directory)
    _check_directory(directory, writer, [record_name], managed_names, inputs=[])
    directory.mkdir(parents=True, exist_ok=True)
    staging_directory = Path(tempfile.mkdtemp(prefix=".", suffix=".partial", dir=directory))
    try:
        yield staging_directory
        paths = [path for path in staging_directory.rglob("*") if path.is_file()]
        names = [path.relative_to(staging_directory).as_posix() for path in paths]
        _check_directory(directory, writer, names, managed_names, inputs=[])
        stale_names = [record_name]
        if writer == "a run" or record_name in managed_names:
            # The current job has already written its job.json and job.log.
            stale_names += managed_names - {JOB_FILE, JOB_LOG_FILE, *names}
        _update_manifest(directory, names, stale_names)
        for name in sorted(names, key=lambda name: name == record_name):
            (directory / name).parent.mkdir(exist_ok=True)
            (staging_directory / name).replace(directory / name)
    finally:
        shutil.rmtree(staging_directory)


@contextmanager
def back_up_comparison(directory: Path) -> Iterator[None]:
    """Rename an earlier comparison in `directory`, so that it cannot be read as the result of the block.

    The renamed files are deleted only if the block succeeds. The figure needs no backup, as the report embeds it.
    """
    managed_names = list_managed_files(directory)
    backup_paths = [directory / name for name in COMPARISON_BACKUP_NAMES.values()]
    if managed_names.intersection(WRITER_BY_RECORD_FILE) == {COMPARISON_FILE}:
        for name, backup_name in COMPARISON_BACKUP_NAMES.items():
            if name in managed_names and (directory / name).is_file():
                (directory / name).replace(directory / backup_name)
        stale_names = [name for name in COMPARISON_FILES if name in managed_names]
        _update_manifest(directory, [], stale_names)
    try:
        yield
    except BaseException:
        existing_paths = [str(path) for path in backup_paths if path.is_file()]
        if existing_paths:
            message = f"The earlier comparison is kept as {' and '.join(existing_paths)}."
            diagnostics.emit_warning("earlier_comparison_renamed", message)
        raise
    for path in backup_paths:
        path.unlink(missing_ok=True)


def remove_rejected_run(output_directory: Path) -> None:
    """Delete the managed files of a rejected run in `output_directory`. A user's own files stay."""
    directory = output_directory / run_directory.REJECTED_DIRECTORY
    if directory.is_symlink() or not (directory / MANIFEST_FILE).is_file():
        return
    _update_manifest(directory, [], [RUN_RECORD_FILE, *list_managed_files(directory)])
    (directory / MANIFEST_FILE).unlink()
    for path in (directory / MODEL_DIRECTORY, directory / FIGURES_DIRECTORY, directory):
        with suppress(OSError):
            path.rmdir()


def replace_sweep(directory: Path, record: SweepRecord) -> None:
    """Write `record`, and delete an earlier sweep's report and search result from `directory`.

    `directory` must have passed `check_sweep_directory`.
    """
    new_names = [SWEEP_FILE, RESULTS_FILE, HYDRA_SWEEP_FILE]
    if record.objective:
        new_names.append(SEARCH_RESULT_FILE)
    _update_manifest(directory, new_names, [*list_report_files(directory), SEARCH_RESULT_FILE])
    record.write(directory)


def replace_report(directory: Path, files: Mapping[str, bytes]) -> None:
    """Replace the report in `directory` with `files`, by relative path. A user's own figure is kept, with a warning.

    Raises:
        UserError: If report.html exists and is not a managed file.
    """
    managed_names = list_managed_files(directory)
    unmanaged_names = []
    if UNLISTED_REPORT not in managed_names:
        unmanaged_names = _find_unmanaged_files(directory, sorted(files), managed_names)
    if REPORT_FILE in unmanaged_names:
        raise UserError(
            f"{directory / REPORT_FILE} would be replaced, and no run wrote it. Move it, or choose another directory.",
            code="output_exists",
        )
    for name in unmanaged_names:
        message = f"{directory / name} is left as it is, since no run wrote it."
        diagnostics.emit_warning(
            "users_file_kept", message, f"The report's version is only in {REPORT_FILE}."
        )

    new_names = [name for name in files if name not in unmanaged_names]
    _update_manifest(directory, new_names, [*list_report_files(directory), UNLISTED_REPORT])
    for name in new_names:
        write_atomically(directory / name, files[name])


def read_input_paths(model_path: Path) -> dict[str, Path]:
    """Return the input paths in a run's config.yaml by key, or an empty dict if there is no valid config.

    `model_path` is the run's directory, its `model/` subdirectory, or a file in the run's directory.
    """
    for directory in (model_path, model_path.parent):
        with suppress(OSError, ValueError, yaml.YAMLError, LookupError, TypeError, AttributeError):
            config = yaml.safe_load((directory / CONFIG_FILE).read_bytes())
            return _list_input_paths(config)
    return {}


def _list_input_paths(config: Mapping[str, Mapping[str, Any]]) -> dict[str, Path]:
    """Return the input paths in a run's `config` by key. The config of an earlier release lacks some keys."""
    paths: dict[str, Path] = {}
    for key in INPUT_PATH_KEYS:
        section, name = key.split(".")
        value = config.get(section, {}).get(name)
        if isinstance(value, list):
            for index, path in enumerate(value):
                paths[f"{key}[{index}]"] = Path(path)
        elif value:
            paths[key] = Path(value)
    data_directory = config.get("paths", {}).get("data")
    if data_directory:
        paths["uci"] = Path(data_directory, "uci")  # the only benchmarks that are CSV files
    return paths


def _check_directory(
    directory: Path,
    writer: str,
    new_names: Collection[str],
    managed_names: set[str],
    inputs: Iterable[Path],
) -> None:
    """Raise `UserError` unless it is safe to write `new_names` and to delete `managed_names` in `directory`.

    Args:
        directory: The output directory, which need not exist.
        writer: The operation that writes, named for messages as in `WRITER_BY_RECORD_FILE`.
        new_names: The relative paths of the files to write.
        managed_names: The relative paths of the files that may be replaced.
        inputs: The files and directories that `writer` reads.
    """
    if directory.is_file():
        raise UserError(f"{directory} is a file. {OTHER_DIRECTORY_HINT}.", code="output_exists")
    for record_file, previous_writer in WRITER_BY_RECORD_FILE.items():
        has_record = record_file in managed_names and (directory / record_file).exists()
        if has_record and previous_writer != writer:
            raise UserError(
                f"{directory} holds {previous_writer}, whose results {writer} would replace. {OTHER_DIRECTORY_HINT}.",
                code="output_exists",
            )
    _check_inputs_preserved(directory, [*new_names, *managed_names], inputs)

    blocking_names = _find_unmanaged_files(directory, new_names, managed_names)
    for name in new_names:
        # A file may also have the name of a subdirectory that is needed.
        blocking_names += [
            str(parent) for parent in Path(name).parents if (directory / parent).is_file()
        ]
    if blocking_names:
        raise UserError(
            f"{directory / blocking_names[0]} would be replaced, and {writer} did not write it. "
            f"{OTHER_DIRECTORY_HINT}, or move it.",
            code="output_exists",
        )


def _check_inputs_preserved(directory: Path, names: Iterable[str], inputs: Iterable[Path]) -> None:
    """Raise `UserError` if one of the files `names` in `directory` is, under any path, a file of `inputs`."""
    names_by_file_id = {}
    for name in names:
        if (directory / name).exists():
            names_by_file_id[_get_file_id(directory / name)] = name
    if not names_by_file_id:  # walking a directory of images can be slow
        return

    for input_path in inputs:
        for path in _walk_files(input_path, visited=set()):
            replaced_name = names_by_file_id.get(_get_file_id(path))
            if replaced_name is None:
                continue
            description = replaced_name
            if directory / replaced_name != input_path:
                description += f" (read as {input_path})"
            raise UserError(
                f"{directory} holds the input {description}, which would be replaced. {OTHER_DIRECTORY_HINT}.",
                code="output_overwrites_input",
            )


def _check_no_bundle(directory: Path) -> None:
    if (directory / BUNDLE_METADATA_FILE).exists():
        raise UserError(
            f"{directory} holds a saved model. {OTHER_DIRECTORY_HINT}, or move that model.",
            code="output_exists",
        )


def _find_unmanaged_files(
    directory: Path, names: Iterable[str], managed_names: set[str]
) -> list[str]:
    """Return those of `names` that exist in `directory` and are not among `managed_names`."""
    return [
        name for name in names if name not in managed_names and os.path.lexists(directory / name)
    ]


def _update_manifest(directory: Path, new_names: Collection[str], stale_names: list[str]) -> None:
    """Add `new_names` to the manifest, and delete the files `stale_names`, in order, with their entries."""
    # This comes first, because a directory without a manifest is recognized only by the files that are deleted next.
    add_to_manifest(directory, new_names)

    deleted_names = []
    for name in stale_names:
        # Through a symlink to another directory, only files with a run's fixed names are deleted.
        parent = (directory / name).parent
        if name in RUN_FILES or parent.resolve().is_relative_to(directory.resolve()):
            deleted_names.append(name)
    for name in deleted_names:
        (directory / name).unlink(missing_ok=True)

    remaining_names = list_managed_files(directory).difference(deleted_names)
    _write_manifest(directory, remaining_names.union(new_names))


def _write_manifest(directory: Path, names: set[str]) -> None:
    content = "\n".join(sorted(names))
    write_atomically(directory / MANIFEST_FILE, content.encode())


def _get_file_id(path: Path) -> FileId:
    status = path.stat()
    return status.st_dev, status.st_ino


def _walk_files(path: Path, visited: set[FileId]) -> Iterator[Path]:
    """Yield `path` if it is a file, or else all files below it. Symlinks are followed, except to `visited` targets."""
    if path.is_file():
        yield path
    elif path.is_dir() and _get_file_id(path) not in visited:
        visited.add(_get_file_id(path))
        for child in path.iterdir():
            yield from _walk_files(child, visited)


def _describe_output_conflict(
    output: Path, model_path: Path, input_path: Path | None
) -> str | None:
    """Return a clause on why the resolved path `output` must not be written, or None if it may be."""
    if output.is_dir():
        return "is a directory"
    if _is_reserved_by_run(output):
        return "belongs to a run's own files"
    if not output.exists():
        return None

    if input_path is not None:
        if input_path.exists() and output.samefile(input_path):
            return "is the input"
        if output.is_relative_to(input_path.resolve()):
            return "already exists inside the input directory"
    if model_path.exists() and output.samefile(model_path):
        return "is the model"
    for training_path in read_input_paths(model_path).values():
        if _contains_file(training_path, output):
            return "is one of the files that the model was trained or tested on"
    return None


def _contains_file(path: Path, file: Path) -> bool:
    """Return whether `path` is the existing `file` under any name, or a directory that contains it."""
    file_id = _get_file_id(file)
    return any(_get_file_id(candidate) == file_id for candidate in _walk_files(path, visited=set()))


def _is_reserved_by_run(path: Path) -> bool:
    """Return whether a run has, or could later write, a file at `path`. No run writes an exported model."""
    if path.name.casefold() in RUN_TABLE_FILES and _has_record_file(path.parent):
        return True
    if path.suffix.lower() in EXPORT_SUFFIXES:
        return False
    is_in_subdirectory = path.parent.name in (MODEL_DIRECTORY, FIGURES_DIRECTORY, TABLES_DIRECTORY)
    return is_in_subdirectory and _has_record_file(path.parent.parent)


def _has_record_file(directory: Path) -> bool:
    return any((directory / name).is_file() for name in WRITER_BY_RECORD_FILE)
