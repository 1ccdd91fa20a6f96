"""A command replaces only the files that this library wrote, and never an input."""

import shutil
import subprocess
import sys

import pytest
from helpers import ROOT, make_loans_table, raises_user_error

from end2_lightning.artifacts.job_records import SweepRecord
from end2_lightning.artifacts.manifest import (
    add_to_manifest,
    check_bundle_directory,
    check_evaluation_directory,
    check_export_file,
    check_run_directory,
    check_sweep_directory,
    replace_report,
    replace_run,
    replace_sweep,
)

FIXTURES = ROOT / "tests" / "fixtures" / "v1"
RUN_FILES = {
    "run.json": b'{"format": 1, "settings": {}}',
    "results.csv": b"new",
    "model/bundle.json": b"{}",
}
REPORT_FILES = {"figures/maps.png": b"png", "report.html": b"page"}
USER_CONTENT = b"user content"


def write_files(directory, content, *names):
    """Write `content` to each of the relative paths `names`, without adding them to the manifest."""
    for name in names:
        path = directory / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content)


def read_files(directory):
    """Return the content of each file below `directory`, by relative path."""
    paths = [path for path in directory.rglob("*") if path.is_file()]
    return {path.relative_to(directory).as_posix(): path.read_bytes() for path in paths}


@pytest.mark.parametrize("has_earlier_run", [False, True])
@pytest.mark.parametrize(
    "name", ["config.yaml", "shift.csv", "maps.npz", "job.json", "model/weights.safetensors"]
)
def test_run_does_not_replace_user_file(tmp_path, name, has_earlier_run):
    if has_earlier_run:
        replace_run(tmp_path, RUN_FILES)
    write_files(tmp_path, USER_CONTENT, name)
    expected = read_files(tmp_path)

    with raises_user_error(
        "output_exists", match=f"{name} would be replaced, and a run did not write it"
    ):
        check_run_directory(tmp_path, [])
    with raises_user_error("output_exists", match=name):
        replace_run(tmp_path, RUN_FILES | {name: b"new"})

    assert read_files(tmp_path) == expected


@pytest.mark.parametrize("name", ["run.json", "report.html", "model"])
def test_matching_file_name_does_not_identify_run(tmp_path, name):
    (tmp_path / name).write_text('{"format": 1}')
    with raises_user_error("output_exists", match=f"{name} would be replaced"):
        check_run_directory(tmp_path, [])


def test_run_does_not_replace_input_under_any_path(tmp_path):
    run_directory = tmp_path / "run"
    image_directory = tmp_path / "photos"
    replace_run(run_directory, RUN_FILES)
    replace_report(run_directory, {"figures/maps.png": b"png"})
    write_files(run_directory, USER_CONTENT, "train.csv")
    (image_directory / "cats").mkdir(parents=True)
    (image_directory / "loop").symlink_to(image_directory)
    check_run_directory(
        run_directory, [run_directory / "train.csv", image_directory, tmp_path / "absent.csv"]
    )

    (tmp_path / "link.csv").symlink_to(run_directory / "results.csv")
    (tmp_path / "alias").symlink_to(run_directory)
    (image_directory / "cats" / "link.png").symlink_to(run_directory / "figures" / "maps.png")
    input_paths = [
        run_directory / "results.csv",
        tmp_path / "link.csv",
        tmp_path / "alias" / "results.csv",
        run_directory,
        image_directory,
    ]
    for input_path in input_paths:
        with raises_user_error("output_overwrites_input", match="input"):
            check_run_directory(run_directory, [input_path])


def test_directories_of_first_release_are_recognized(tmp_path):
    sweep_directory = shutil.copytree(FIXTURES / "sweep", tmp_path / "sweep")
    run_directory = sweep_directory / "0"
    write_files(run_directory, USER_CONTENT, "notes.txt")
    check_sweep_directory(sweep_directory, [])
    check_run_directory(run_directory, [])

    replace_run(run_directory, RUN_FILES)

    assert set(read_files(run_directory)) == {*RUN_FILES, "job.json", "notes.txt", ".end2-files"}
    with raises_user_error("output_exists", match="holds a sweep"):
        check_run_directory(sweep_directory, [])
    with raises_user_error("output_exists", match="holds a run"):
        check_sweep_directory(run_directory, [])


def test_legacy_file_lists_define_managed_files(tmp_path):
    directory = tmp_path / "run"
    user_names = ["figures/maps.png", "notes.txt", "../outside"]
    write_files(directory, RUN_FILES["run.json"], "run.json")
    write_files(directory, b"run.json\nresults.csv\n../outside", ".run-files")
    write_files(directory, b"report.html\nfigures/old.png", ".report-files")
    write_files(directory, b"old", "results.csv", "report.html", "figures/old.png")
    write_files(directory, USER_CONTENT, *user_names)

    copy_directory = shutil.copytree(directory, tmp_path / "copy")
    write_files(copy_directory, USER_CONTENT, "maps.npz")
    with raises_user_error("output_exists", match=r"maps\.npz would be replaced"):
        check_run_directory(copy_directory, [])

    check_run_directory(directory, [])
    replace_report(directory, REPORT_FILES)
    assert not (directory / "figures" / "old.png").exists()

    replace_run(directory, RUN_FILES)
    assert set(read_files(directory)) == {
        *RUN_FILES,
        "figures/maps.png",
        "notes.txt",
        ".end2-files",
    }
    for name in user_names:
        assert (directory / name).read_bytes() == USER_CONTENT


@pytest.mark.parametrize("is_rerun", [False, True])
def test_unlisted_report_is_overwritten_once_and_other_files_stay(tmp_path, is_rerun):
    replace_run(tmp_path, RUN_FILES)
    write_files(tmp_path, b"old", *REPORT_FILES, "figures/user.png")
    (tmp_path / ".end2-files").unlink()
    if is_rerun:
        check_run_directory(tmp_path, [])
        replace_run(tmp_path, RUN_FILES)

    replace_report(tmp_path, REPORT_FILES)
    assert read_files(tmp_path).items() >= REPORT_FILES.items()

    replace_report(tmp_path, {"figures/user.png": b"new"})
    assert (tmp_path / "figures" / "user.png").read_bytes() == b"old"


def test_replace_run_deletes_nothing_through_symlink(tmp_path):
    run_directory = tmp_path / "run"
    linked_directory = tmp_path / "linked"
    write_files(linked_directory, USER_CONTENT, "notes.txt")
    add_to_manifest(run_directory, ["link/notes.txt"])
    (run_directory / "link").symlink_to(linked_directory)

    replace_run(run_directory, RUN_FILES)

    assert read_files(linked_directory) == {"notes.txt": USER_CONTENT}


def test_replace_sweep_deletes_report_and_manages_search_result_only_for_search(tmp_path):
    replace_sweep(tmp_path, SweepRecord("search", None, 0, [], 0, objective="val_nll"))
    write_files(tmp_path, b"best", "optimization_results.yaml")
    replace_report(tmp_path, REPORT_FILES)
    check_sweep_directory(tmp_path, [])

    replace_sweep(tmp_path, SweepRecord("grid", None, 0, [], 0))
    assert set(read_files(tmp_path)) == {"sweep.json", ".end2-files"}

    write_files(tmp_path, USER_CONTENT, "optimization_results.yaml")
    with raises_user_error("output_exists", match="a sweep did not write it"):
        check_sweep_directory(tmp_path, [])


@pytest.mark.parametrize("has_manifest", [False, True])
def test_only_evaluation_replaces_evaluation(tmp_path, has_manifest):
    write_files(tmp_path, b"old", "results.csv", "report.html")
    write_files(tmp_path, b'{"format": 1, "verdict": {}}', "evaluation.json")
    if has_manifest:
        replace_report(tmp_path, {"report.html": b"page"})

    check_evaluation_directory(tmp_path, [])
    for check_directory in (check_run_directory, check_sweep_directory):
        with raises_user_error("output_exists", match="holds an evaluation"):
            check_directory(tmp_path, [])
    replace_report(tmp_path, {"report.html": b"page"})


def test_evaluation_does_not_replace_other_report(tmp_path):
    replace_report(tmp_path, REPORT_FILES)
    with raises_user_error("output_exists", match="an evaluation did not write it"):
        check_evaluation_directory(tmp_path, [])


def test_check_bundle_directory_accepts_bare_bundle_and_unrelated_directories(tmp_path):
    for directory in (FIXTURES / "table", FIXTURES / "sweep", tmp_path, tmp_path / "absent"):
        check_bundle_directory(directory)


@pytest.mark.parametrize(
    ("path", "expected_text"),
    [
        ("sweep/0", "belongs to a run"),
        ("sweep/0/model", "belongs to a run"),
        ("rows.csv", "is a file"),
    ],
)
def test_check_bundle_directory_raises_on_run_or_file(path, expected_text):
    with raises_user_error("output_exists", match=expected_text):
        check_bundle_directory(FIXTURES / path)


@pytest.mark.parametrize("name", ["bundle.json", "weights.safetensors"])
def test_check_bundle_directory_raises_on_user_file(tmp_path, name):
    directory = shutil.copytree(FIXTURES / "table", tmp_path / "bundle")
    write_files(directory, USER_CONTENT, name)
    with raises_user_error("output_exists", match=f"{name} would be replaced"):
        check_bundle_directory(directory)


def test_export_replaces_only_export_or_empty_file(tmp_path):
    write_files(tmp_path, b"", "empty.onnx")
    write_files(tmp_path, b"\0end2_lightning\0", "exported.onnx")
    write_files(tmp_path, USER_CONTENT, "user.onnx")
    for name in ("absent.onnx", "empty.onnx", "exported.onnx"):
        check_export_file(tmp_path / name)
    for path in (tmp_path / "user.onnx", tmp_path):
        with raises_user_error("output_exists", match="not a model that end2 exported"):
            check_export_file(path)


def test_commands_module_imports_neither_torch_nor_hydra():
    script = (
        "import sys, end2_lightning.cli.commands; assert not {'torch', 'hydra'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script], check=True)


def test_check_run_directory_raises_on_bare_bundle(tmp_path):
    directory = shutil.copytree(FIXTURES / "table", tmp_path / "bundle")
    with raises_user_error("output_exists", match="holds a saved model"):
        check_run_directory(directory, [])


def test_check_run_directory_accepts_killed_run(tmp_path):
    add_to_manifest(tmp_path, ["curves.csv"])
    (tmp_path / "curves.csv").write_text("epoch,lo")
    check_run_directory(tmp_path, [])


def test_replace_report_keeps_user_figure_with_warning(tmp_path):
    write_files(tmp_path, USER_CONTENT, "figures/maps.png")
    for _ in range(2):  # the first report must not add the figure to the manifest
        with pytest.warns(UserWarning, match=r"users_file_kept: .*maps\.png"):
            replace_report(tmp_path, REPORT_FILES)
    assert (tmp_path / "figures" / "maps.png").read_bytes() == USER_CONTENT


def test_replace_report_raises_on_user_page(tmp_path):
    write_files(tmp_path, USER_CONTENT, "report.html")
    with raises_user_error("output_exists", match="no run wrote it"):
        replace_report(tmp_path, {"report.html": b"page"})


@pytest.mark.parametrize(
    ("arguments", "name"),
    [([], "results.csv"), (["-m"], "results.csv"), (["-m", "seed=0,1"], "1/curves.csv")],
)
def test_command_writes_nothing_if_output_contains_training_file(workspace, arguments, name):
    path = workspace.directory / "project" / name
    path.parent.mkdir(parents=True)
    make_loans_table(60).to_csv(path)
    expected = read_files(workspace.directory)
    data_overrides = ["data=table", f"data.path=project/{name}", "data.target=repaid"]

    result = workspace.run_command(
        *arguments, *data_overrides, "hydra.run.dir=project", "hydra.sweep.dir=project"
    )

    assert f"holds the input {path.name}" in result.assert_user_error()
    assert read_files(workspace.directory) == expected
