"""curves.csv and TensorBoard's event files, during and after training."""

import math
import pickle
import sys

import pandas as pd
import pytest
from helpers import TINY
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from end2_lightning.artifacts.manifest import check_run_directory, replace_run
from end2_lightning.artifacts.run_directory import RunDirectory
from end2_lightning.reporting.csv_logger import CSVCurveWriter, open_curve_writer
from end2_lightning.reporting.tensorboard_logger import open_tensorboard_tracker
from end2_lightning.training.epoch_records import EpochRecord

pytestmark = pytest.mark.usefixtures("short_detector_training", "without_figures")

PREVIOUS_RUN_FILES = {
    "run.json": b'{"format": 1, "settings": {}}',
    "curves.csv": b"epoch,loss,method,repeat\n0,7,individual,\n",
}


def read_scalars(event_path, tag):
    accumulator = EventAccumulator(str(event_path)).Reload()
    return [event.value for event in accumulator.Scalars(tag)]


def read_all_files(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


def test_epoch_is_readable_immediately_after_write(tmp_path):
    run_directory = tmp_path / "run"
    with (
        open_curve_writer(run_directory, "end2", tmp_path) as curve_writer,
        open_tensorboard_tracker(run_directory) as tracker,
    ):
        for epoch in range(3):
            values = {"loss": [epoch, epoch + 2.0, 5.0], "val_nll": [math.nan] * 3}
            writers = pickle.loads(pickle.dumps([curve_writer, tracker]))  # as under DDP
            for writer in writers:
                writer.write(EpochRecord("student", [0, 0, 1], epoch, values))

            expected_losses = [1, 2, 3][: epoch + 1]
            curves = pd.read_csv(run_directory / "curves.csv")
            assert (
                curves.query("method == 'end2' and repeat == 0")["loss"].tolist() == expected_losses
            )
            assert (
                read_scalars(run_directory / "tensorboard" / "student_0", "curve/student_loss")
                == expected_losses
            )
    assert curves["val_nll"].isna().all()


def test_interrupted_run_restores_previous_curves_after_killed_run(tmp_path):
    run_directory = tmp_path / "run"
    record = EpochRecord("member", [0], 0, {"loss": [1.0]})
    replace_run(run_directory, PREVIOUS_RUN_FILES)
    with open_tensorboard_tracker(run_directory) as tracker:
        tracker.write(record)
    expected_files = read_all_files(run_directory)

    # A killed run never exits the context manager.
    killed_context = open_curve_writer(run_directory, "end2", tmp_path)
    killed_writer = killed_context.__enter__()
    killed_writer.write(record)
    check_run_directory(run_directory, [])
    assert RunDirectory(run_directory).curves["loss"].tolist() == [7]
    killed_writer.started_models_path.unlink()

    with (
        pytest.raises(KeyboardInterrupt),
        open_curve_writer(run_directory, "end2", tmp_path) as curve_writer,
        open_tensorboard_tracker(run_directory) as tracker,
    ):
        curve_writer.write(record)
        tracker.write(record)
        assert pd.read_csv(run_directory / "curves.csv")["loss"].tolist() == [1]
        raise KeyboardInterrupt
    assert read_all_files(run_directory) == expected_files


def assert_tensorboard_matches_run(run_directory):
    run = RunDirectory(run_directory)
    log_directory = run_directory / "tensorboard"
    for subdirectory, role, method in [
        ("student_0", "student", "end2_matched"),
        ("members*", "individual", "individual"),
    ]:
        (event_path,) = log_directory.glob(f"{subdirectory}/*")
        expected_losses = run.curves["loss"][run.curves["method"] == method]
        assert read_scalars(event_path, f"curve/{role}_loss") == pytest.approx(expected_losses)
    ensemble_nll = run.results["nll"][0]
    assert read_scalars(log_directory / "results", "ensemble/nll") == pytest.approx([ensemble_nll])


def test_tensorboard_logs_trained_and_cached_runs(workspace, monkeypatch):
    run_directory = workspace.directory / "run"
    original_write = CSVCurveWriter.write
    row_counts = []

    def write_and_count_rows(writer, record):
        original_write(writer, record)
        row_counts.append(len(pd.read_csv(run_directory / "curves.csv")))
        assert not (run_directory / "results.csv").exists()

    monkeypatch.setattr(CSVCurveWriter, "write", write_and_count_rows)
    for _ in range(2):
        run = workspace.run_command(*TINY, "logger=tensorboard", f"hydra.run.dir={run_directory}")
        assert run.exit_code == 0, run.stderr
        assert_tensorboard_matches_run(run_directory)
    assert row_counts == [1, 2, 3, 4]


def test_missing_tensorboard_raises_before_training(workspace, monkeypatch):
    monkeypatch.setitem(sys.modules, "tensorboard", None)
    run = workspace.run_command(*TINY, "logger=tensorboard")
    assert "end2-lightning[tensorboard]" in run.assert_user_error("missing_dependency")
    assert not list(workspace.directory.rglob("*.safetensors"))
