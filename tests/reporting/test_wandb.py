"""What runs and sweeps log to W&B, read back from its offline files."""

import json
import multiprocessing
import re
import socket
import struct
import subprocess
import time
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from helpers import TINY, merge_overrides
from wandb.proto.wandb_internal_pb2 import Record, RunRecord

from end2_lightning.config import ExperimentConfig
from end2_lightning.reporting.wandb_logger import open_wandb_tracker
from end2_lightning.training.epoch_records import EpochRecord

# A .wandb file is a LevelDB log: blocks of fragments, each with a header of a checksum, a length and a type.
BLOCK_SIZE = 32768
HEADER_SIZE = 7
FULL_FRAGMENT = 1
LAST_FRAGMENT = 4


@dataclass
class OfflineRun:
    """The content of an offline W&B run."""

    files_directory: Path
    metadata: RunRecord = field(default_factory=RunRecord)
    config: dict = field(default_factory=dict)
    summary: dict = field(default_factory=dict)
    history: list = field(default_factory=list)
    artifacts: list = field(default_factory=list)
    has_exited: bool = False

    def get_steps(self, key):
        """Return the steps of the history that contain `key`."""
        return [step for step in self.history if key in step]


def read_records(path):
    """Yield the protobuf records of the .wandb file at `path`."""
    content = path.read_bytes()
    offset = HEADER_SIZE
    record_bytes = b""
    while offset + HEADER_SIZE <= len(content):
        remaining_size = BLOCK_SIZE - offset % BLOCK_SIZE
        if remaining_size < HEADER_SIZE:
            offset += remaining_size
            continue
        _, length, fragment_type = struct.unpack_from("<IHB", content, offset)
        start = offset + HEADER_SIZE
        offset = start + length
        record_bytes += content[start:offset]
        if fragment_type in (FULL_FRAGMENT, LAST_FRAGMENT):
            yield Record.FromString(record_bytes)
            record_bytes = b""


def decode_items(items):
    values = {}
    for item in items:
        key = item.key if item.key else ".".join(item.nested_key)
        values[key] = json.loads(item.value_json)
    return values


def read_offline_run(directory):
    (path,) = directory.glob("wandb/offline-run-*/*.wandb")
    run = OfflineRun(files_directory=path.parent / "files")
    for record in read_records(path):
        match record.WhichOneof("record_type"):
            case "run":
                run.metadata = record.run
                run.config = decode_items(record.run.config.update)
            case "summary":
                run.summary |= decode_items(record.summary.update)
            case "history":
                run.history.append(decode_items(record.history.item))
            case "artifact":
                run.artifacts.append(record.artifact)
            case "exit":
                run.has_exited = True
    return run


def run_git(directory, *arguments):
    process = subprocess.run(
        ["git", *arguments], cwd=directory, capture_output=True, text=True, check=True
    )
    return process.stdout.strip()


@pytest.fixture(scope="module")
def sweep(shared_workspace, forks):
    """A sweep of two methods, started in a Git repository."""
    run_git(shared_workspace.directory, "init")
    identity = ["-c", "user.name=a", "-c", "user.email=a@example.org"]
    run_git(shared_workspace.directory, *identity, "commit", "--allow-empty", "-m", "a")
    run = forks.run(
        shared_workspace,
        "-m",
        *TINY,
        "model=end,end2_matched",
        "repeats=2",
        "logger=[wandb,tensorboard]",
        "logger.tags=[first,2027]",
        "logger.project=tests",
        "logger.log_model=true",
        with_figures=True,
    )
    assert run.exit_code == 0
    assert run.filtered_stderr == ""
    return run


@pytest.mark.parametrize(("job_name", "model"), [("0", "end"), ("1", "end2_matched")])
def test_job_logs_config_and_final_metrics(sweep, job_name, model):
    wandb_run = read_offline_run(sweep.directory / job_name)
    assert wandb_run.has_exited
    assert wandb_run.config["model.name"] == model
    assert wandb_run.config["ensemble.size"] == 3
    methods_by_role = {"student": model, "ensemble": "ensemble", "individual": "individual"}
    for role, method in methods_by_role.items():
        expected_nll = sweep.get_method_rows(method)["nll"].mean()
        assert wandb_run.summary[f"{role}/nll"] == pytest.approx(expected_nll)


@pytest.mark.parametrize("job_name", ["0", "1"])
def test_job_logs_curves_during_training(sweep, job_name):
    job_directory = sweep.directory / job_name
    wandb_run = read_offline_run(job_directory)
    student_curves = pd.read_csv(job_directory / "curves.csv").dropna(subset="repeat")
    expected_losses = student_curves.groupby("epoch")["loss"].mean().tolist()

    steps = wandb_run.get_steps("curve/student_loss")
    assert [step["curve/student_loss"] for step in steps] == pytest.approx(expected_losses)
    last_step_time = max(step["_timestamp"] for step in steps)
    assert last_step_time < (job_directory / "results.csv").stat().st_mtime
    assert len(wandb_run.get_steps("curve/individual_loss")) == 2  # job 1 logs them from the cache


@pytest.mark.parametrize("job_name", ["0", "1"])
def test_job_logs_figures_and_model(sweep, job_name):
    wandb_run = read_offline_run(sweep.directory / job_name)
    assert len(list(wandb_run.files_directory.rglob("*.png"))) == 5
    (artifact,) = [artifact for artifact in wandb_run.artifacts if artifact.type == "model"]
    assert {entry.path for entry in artifact.manifest.contents} == {
        "bundle.json",
        "weights.safetensors",
    }


def test_job_is_named_and_tagged_by_method(sweep):
    metadata = read_offline_run(sweep.directory / "1").metadata
    assert metadata.display_name == "end2_matched"
    assert list(metadata.tags) == ["spiral", "end2_matched", "first", "2027"]
    assert list(read_offline_run(sweep.directory).metadata.tags) == ["summary", "first", "2027"]


def test_tensorboard_logs_beside_wandb(sweep):
    (path,) = sweep.directory.glob("1/tensorboard/student_0/events.*")
    for key in ("curve/student_learning_rate", "curve/student_gradient_norm"):
        assert key.encode() in path.read_bytes()
        assert len(read_offline_run(sweep.directory / "1").get_steps(key)) == 2


def test_job_logs_one_step_per_repeat(sweep):
    steps = read_offline_run(sweep.directory / "1").get_steps("repeat/nll")
    expected_nlls = sweep.get_method_rows("end2_matched")["nll"].tolist()
    assert [step["repeat/nll"] for step in steps] == pytest.approx(expected_nlls)


def test_job_logs_git_state(shared_workspace, sweep):
    config = read_offline_run(sweep.directory / "1").config
    assert config["git_commit"] == run_git(shared_workspace.directory, "rev-parse", "HEAD")
    assert config["git_dirty"] is False


def test_tracker_logs_immediately_from_spawned_process(workspace, monkeypatch):
    for name, value in workspace.get_environment().items():
        if name.startswith("WANDB_"):
            monkeypatch.setenv(name, value)
    first_record = EpochRecord("student", [0, 1], 0, {"loss": [0, 2.0]})
    second_record = EpochRecord("student", [0, 1], 1, {"loss": [1, 3.0]})

    with open_wandb_tracker(workspace.directory, ExperimentConfig(), None, []) as tracker:
        start_time = time.time()
        tracker.write(first_record)
        spawn_time = time.time()
        spawn_context = multiprocessing.get_context("spawn")
        process = spawn_context.Process(target=tracker.write, args=[second_record])
        process.start()
        process.join()
        end_time = time.time()

    first_step, second_step = read_offline_run(workspace.directory).history
    assert first_step["epoch"] == 0
    assert first_step["curve/student_loss"] == 1
    assert second_step["epoch"] == 1
    assert second_step["curve/student_loss"] == 2
    assert start_time <= first_step["_timestamp"] <= spawn_time
    assert spawn_time <= second_step["_timestamp"] <= end_time


def test_summary_run_uses_sweep_group(sweep):
    runs = [read_offline_run(sweep.directory / name).metadata for name in (".", "0", "1")]
    assert len({(run.project, run.run_group) for run in runs}) == 1
    assert runs[0].run_group.startswith("sweep-")
    assert len({run.run_id for run in runs}) == 3


def test_summary_run_logs_results_table_and_figures(sweep):
    files_directory = read_offline_run(sweep.directory).files_directory
    table_path = next(files_directory.rglob("*.table.json"))
    table = json.loads(table_path.read_text())
    logged_results = pd.DataFrame(table["data"], columns=table["columns"])
    assert logged_results["nll"].tolist() == pytest.approx(sweep.results["nll"].tolist())
    assert list(files_directory.rglob("methods*.png"))
    assert "wandb sync" in sweep.stdout


def read_dashboard(workspace, *arguments):
    """Return the sections of the view that `end2 dashboard` writes."""
    command = ["dashboard", "logger.entity=team", "output=view.json", *arguments]
    result = workspace.run_command(*command)
    assert result.exit_code == 0, result.stderr
    view = json.loads((workspace.directory / "view.json").read_text())
    sections = view["section"]["panelBankConfig"]["sections"]
    return [section for section in sections if section["name"] != "Hidden Panels"]


def read_panel_data(panel, wandb_runs):
    """Return the data that W&B would draw for each key of `panel`: points, values or the paths of files."""
    config = panel["config"]
    data = {}
    if panel["viewType"] == "Run History Line Plot":
        for key in config["metrics"]:
            data[key] = []
            for wandb_run in wandb_runs:
                data[key] += [
                    (step[config["xAxis"]], step[key]) for step in wandb_run.get_steps(key)
                ]
    elif panel["viewType"] == "Bar Chart":
        for key in config["metrics"]:
            data[key] = [run.summary[key] for run in wandb_runs if key in run.summary]
    else:
        (key,) = config.get("mediaKeys", re.findall(r'"val": "([^"]*results)"', json.dumps(config)))
        data[key] = []
        for wandb_run in wandb_runs:
            steps = wandb_run.get_steps(f"{key}.path")
            paths = [wandb_run.files_directory / step[f"{key}.path"] for step in steps]
            data[key] += [path for path in paths if path.stat().st_size > 0]
    return data


def assert_every_panel_has_data(sections, directories):
    wandb_runs = [read_offline_run(directory) for directory in directories]
    for section in sections:
        assert section["panels"]
        for panel in section["panels"]:
            data = read_panel_data(panel, wandb_runs)
            assert data
            assert all(data.values()), data


def test_comparison_dashboard_has_data_in_every_panel(shared_workspace, sweep):
    sections = read_dashboard(shared_workspace, "logger.project=tests")
    assert sections[0]["panels"][0]["config"]["mediaKeys"] == ["sweep/figures/methods"]
    assert_every_panel_has_data(sections, [sweep.directory / name for name in (".", "0", "1")])


def test_dashboard_names_the_project_of_other_runs(shared_workspace, sweep):
    result = shared_workspace.run_command("dashboard", "logger.entity=team", "logger.project=other")
    assert "logger.project to tests" in result.assert_user_error("run_not_found")


@pytest.mark.parametrize(
    ("axis", "override"),
    [
        ("ensemble_size", "ensemble.size=2,3"),
        pytest.param("model_lr", "model.lr=0.001,0.01", marks=pytest.mark.slow),
    ],
)
def test_ablation_dashboard_opens_on_figure_line_and_table(shared_workspace, forks, axis, override):
    overrides = merge_overrides(*TINY, override, f"study={axis}", f"logger.project={axis}")
    run = forks.run(shared_workspace, "-m", *overrides, "logger=wandb", with_figures=True)
    assert run.exit_code == 0, run.stderr
    sections = read_dashboard(shared_workspace, f"logger.project={axis}")
    assert [section["name"] for section in sections] == [axis, "Metrics of each job", "Training"]
    assert [section["isOpen"] for section in sections] == [True, False, False]
    assert_every_panel_has_data(sections, [run.directory / name for name in (".", "0", "1")])

    summary_runs = [read_offline_run(run.directory)]
    figure, lines, table = [
        read_panel_data(panel, summary_runs) for panel in sections[0]["panels"][:3]
    ]
    assert list(figure) == [f"sweep/figures/against_{axis}"]
    assert list(table) == ["sweep/results"]
    expected_values = [float(value) for value in override.partition("=")[2].split(",")]
    for method in ("ensemble", "end2_matched"):
        values, errors = zip(*lines[f"sweep/error_by_{axis}/{method}"], strict=True)
        expected_errors = np.broadcast_to(run.get_method_rows(method)["error"], 2)
        assert list(values) == expected_values
        assert errors == pytest.approx(expected_errors)


def test_run_without_login_logs_offline(workspace, forks):
    environment = workspace.get_environment()
    environment.pop("WANDB_MODE", None)
    environment.pop("WANDB_API_KEY", None)
    environment["NETRC"] = str(workspace.directory / "no-netrc")
    # The server's address is a local port that this test reserves, and on which nothing listens.
    with socket.socket() as reserved_socket:
        reserved_socket.bind(("127.0.0.1", 0))
        environment["WANDB_BASE_URL"] = f"http://127.0.0.1:{reserved_socket.getsockname()[1]}"
        run = forks.run(workspace, *TINY, "logger=wandb", environment=environment)

    assert run.exit_code == 0
    assert run.filtered_stderr == ""
    assert f"wandb sync {run.directory}" in run.stdout
    expected_error = run.get_method_rows("end2_matched")["error"].item()
    assert read_offline_run(run.directory).summary["student/error"] == pytest.approx(expected_error)
    assert_every_panel_has_data(read_dashboard(workspace), [run.directory])
