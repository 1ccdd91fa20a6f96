"""A command does not destroy a run's inputs, nor replace a working model with one that fails a gate."""

import shutil

import pytest
import yaml
from helpers import TINY, Workspace, raises_user_error

from end2_lightning.artifacts.job_records import read_job_records
from end2_lightning.artifacts.manifest import INPUT_PATH_KEYS, check_output_file

pytestmark = pytest.mark.usefixtures("short_detector_training", "without_figures")

RUN_OVERRIDES = [*TINY, "hydra.run.dir=run", "hydra.sweep.dir=run", "logger=tensorboard"]
FAILING_GATE = ["seed=1", "gate.error=0.0"]


def read_files(directory):
    """Return the content of each file below `directory` by relative path, except job.log and rejected runs."""
    contents = {}
    for path in directory.rglob("*"):
        is_excluded = path.name == "job.log" or "rejected" in path.parts
        if path.is_file() and not is_excluded:
            contents[path.relative_to(directory)] = path.read_bytes()
    return contents


@pytest.fixture(scope="module")
def trained_directory(tmp_path_factory, without_figures):
    workspace = Workspace(tmp_path_factory.mktemp("trained"))
    assert workspace.run_command(*RUN_OVERRIDES).exit_code == 0
    return workspace.directory


@pytest.mark.parametrize(
    ("overrides", "reason"), [(FAILING_GATE, "gate.error=0"), (["model.lr=1e30"], "diverged")]
)
def test_rejected_retraining_keeps_earlier_run(workspace, trained_directory, overrides, reason):
    shutil.copytree(trained_directory, workspace.directory, dirs_exist_ok=True)
    output_directory = workspace.directory / "run"
    expected = read_files(output_directory)
    result = workspace.run_command(*RUN_OVERRIDES, *overrides)
    assert result.error_code == "gate_failed"
    assert reason in result.stderr.splitlines()[-1]
    assert read_files(output_directory) == expected
    report_path = output_directory / "rejected" / "report.html"
    assert result.stdout.splitlines()[-1] == f"Report: {report_path}"
    assert (output_directory / "rejected" / "model").is_dir() == (overrides is FAILING_GATE)


def test_rerun_of_same_model_with_failing_gate_is_not_rejected(workspace, trained_directory):
    shutil.copytree(trained_directory, workspace.directory, dirs_exist_ok=True)
    metadata_path = workspace.directory / "run" / "model" / "bundle.json"
    expected = metadata_path.read_bytes()
    assert workspace.run_command(*RUN_OVERRIDES, "gate.error=0.0").error_code == "gate_failed"
    assert metadata_path.read_bytes() == expected
    assert not (workspace.directory / "run" / "rejected").exists()


def test_retraining_that_passes_gate_replaces_model(workspace, trained_directory):
    shutil.copytree(trained_directory, workspace.directory, dirs_exist_ok=True)
    weights_path = workspace.directory / "run" / "model" / "weights.safetensors"
    earlier_weights = weights_path.read_bytes()
    assert workspace.run_command(*RUN_OVERRIDES, *FAILING_GATE).error_code == "gate_failed"
    job_records = read_job_records(workspace.directory, None)
    assert [directory.name for directory, _ in job_records] == ["run"]
    assert workspace.run_command(*RUN_OVERRIDES, "seed=1", "gate.error=1.0").exit_code == 0
    assert weights_path.read_bytes() != earlier_weights
    assert not (workspace.directory / "run" / "rejected").exists()


def test_rejected_sweep_job_keeps_earlier_model_and_is_reported_once(workspace, trained_directory):
    shutil.copytree(trained_directory / "cache", workspace.directory / "cache")
    assert workspace.run_command("-m", *RUN_OVERRIDES).exit_code == 0
    expected = read_files(workspace.directory / "run" / "0")
    result = workspace.run_command("-m", *RUN_OVERRIDES, *FAILING_GATE)
    assert result.error_code == "gate_failed"
    assert "Job 0/rejected: gate.error=0" in result.stderr
    assert "of 1 job" in result.stdout
    assert read_files(workspace.directory / "run" / "0") == expected


@pytest.mark.parametrize("key", [*INPUT_PATH_KEYS, "paths.data"])
@pytest.mark.parametrize("value_type", ["file", "directory"])
def test_check_output_file_raises_on_every_run_input(tmp_path, key, value_type):
    input_file = tmp_path / "uci" / "rows.csv"
    input_file.parent.mkdir()
    input_file.write_text("x,y\n1,2\n")
    value = {"file": input_file, "directory": input_file.parent}[value_type]
    if key == "paths.data":
        value = tmp_path
    section, name = key.split(".")
    run_directory = tmp_path / "run"
    run_directory.mkdir()
    config = {section: {name: str(value)}}
    (run_directory / "config.yaml").write_text(yaml.safe_dump(config))
    with raises_user_error("output_overwrites_input", match="rows.csv"):
        check_output_file(input_file, run_directory)
    check_output_file(input_file.with_name("predictions.csv"), run_directory)
