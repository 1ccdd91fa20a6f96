"""Write TensorBoard event files into a run's directory. TensorBoard is optional, so it is imported on use."""

import time
import uuid
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

from end2_lightning.artifacts.run_directory import MEMBER, RUN_RECORD_FILE, RunDirectory
from end2_lightning.reporting.tracking import compute_curve_scalars, compute_final_metrics
from end2_lightning.training.epoch_records import EpochRecord
from end2_lightning.utils.errors import UserError

TENSORBOARD_DIRECTORY = "tensorboard"
#: The suffix distinguishes this package's event files from a user's.
EVENT_FILE_PATTERN = "events.out.tfevents.*.end2"


def check_tensorboard() -> None:
    """Raise `UserError` if TensorBoard is not installed."""
    if find_spec("tensorboard") is None:
        raise UserError(
            "logger=tensorboard requires TensorBoard. Install end2-lightning[tensorboard], or use logger=csv.",
            code="missing_dependency",
        )


@dataclass(frozen=True)
class TensorBoardTracker:
    """A tracker with a subdirectory per student and per batch of members, since TensorBoard drops a repeated step.

    Each write opens and closes its file. TensorBoard's `EventFileWriter` holds a thread and an open file, which cannot
    be pickled for a spawned process, and it starts a new file each time that it is opened.

    Attributes:
        log_directory: The parent of the subdirectories.
        file_name: The name of this run's event file in each subdirectory.
    """

    log_directory: Path
    file_name: str

    def write(self, record: EpochRecord) -> None:
        """Log the epoch in `record`: the mean of its members, or each of its students."""
        if record.role == MEMBER:
            subdirectory_name = _format_member_range(record)
            self._append_event(subdirectory_name, record.epoch, compute_curve_scalars(record))
            return
        for model_index in dict.fromkeys(record.model_indices):
            scalars = compute_curve_scalars(record, model_index)
            self._append_event(f"{record.role}_{model_index}", record.epoch, scalars)

    def write_cached(self, record: EpochRecord) -> None:
        """Log a cached epoch. For members, `record` holds the mean over the entire ensemble."""
        if record.role == MEMBER:
            self._append_event("members", record.epoch, compute_curve_scalars(record))
        else:
            self.write(record)

    def finish(self, run: RunDirectory) -> None:
        """Log the final metrics of `run`."""
        self._append_event("results", 0, compute_final_metrics(run))

    def _append_event(
        self, subdirectory_name: str, step: int, scalars: Mapping[str, float]
    ) -> None:
        from tensorboard.compat.proto.event_pb2 import Event
        from tensorboard.summary.writer.record_writer import RecordWriter

        event = Event(wall_time=time.time(), step=step)
        for tag, value in scalars.items():
            event.summary.value.add(tag=tag, simple_value=value)

        path = self.log_directory / subdirectory_name / self.file_name
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("ab") as file:
            writer = RecordWriter(file)
            if file.tell() == 0:
                header = Event(wall_time=event.wall_time, file_version="brain.Event:2")
                writer.write(header.SerializeToString())
            writer.write(event.SerializeToString())


@contextmanager
def open_tensorboard_tracker(output_directory: Path) -> Iterator[TensorBoardTracker]:
    """Yield a tracker. On exit, keep only the event files of the run whose results are in `output_directory`."""
    log_directory = output_directory / TENSORBOARD_DIRECTORY
    record_path = output_directory / RUN_RECORD_FILE
    previous_write_time = _get_write_time(record_path)
    file_id = f"{int(time.time())}.{uuid.uuid4().hex[:8]}"
    file_name = EVENT_FILE_PATTERN.replace("*", file_id)
    try:
        yield TensorBoardTracker(log_directory, file_name)
    finally:
        has_new_results = _get_write_time(record_path) != previous_write_time
        if has_new_results:
            event_paths = log_directory.glob(f"*/{EVENT_FILE_PATTERN}")
            _remove_event_files([path for path in event_paths if path.name != file_name])
        elif previous_write_time is not None:
            _remove_event_files(list(log_directory.glob(f"*/{file_name}")))


def _format_member_range(record: EpochRecord) -> str:
    first_index = min(record.model_indices)
    last_index = max(record.model_indices)
    if first_index == last_index:
        return f"member_{first_index}"
    return f"members_{first_index}-{last_index}"


def _get_write_time(path: Path) -> int | None:
    if not path.exists():
        return None
    return path.stat().st_mtime_ns


def _remove_event_files(paths: list[Path]) -> None:
    """Delete `paths`, and the directories that become empty."""
    for path in paths:
        path.unlink()
        with suppress(OSError):
            path.parent.rmdir()
            path.parent.parent.rmdir()
