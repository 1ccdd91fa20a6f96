"""The progress display: one line that a terminal redraws, or plain lines at an interval in a pipe or a file.

A background thread writes it, so it also advances during imports and long library calls. `console.py` opens it.
"""

import shutil
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from enum import Enum
from typing import Self, TextIO

from tqdm import tqdm

REFRESH_SECONDS = 0.2
PLAIN_BAR_FORMAT = "{desc}, {percentage:.0f}%"
LIVE_BAR_FORMAT = "{desc} {percentage:3.0f}% |{bar:15}|"


class Stage(Enum):
    """The stages of a run, in order. A value is the stage's description."""

    DATA = "Loading the libraries and the data"
    TEACHER = "Training the teacher"
    TEACHER_OUTPUTS = "Computing the teacher's outputs"
    STUDENTS = "Training the students"
    EVALUATION = "Evaluating the models"
    CALIBRATION = "Calibrating the saved model"
    RESULTS = "Writing the results"


class ProgressDisplay:
    """Shows the elapsed time, the stage and the innermost progress bar.

    Args:
        stream: The stream to write to, or None to show nothing. A terminal gets one line that is redrawn.
        interval_seconds: Any other stream gets a plain line after this many seconds without output.
        delay_seconds: The time before the first plain line.

    Attributes:
        stage: The current stage, or None outside a run.
        bars: The open progress bars, from the outermost.
    """

    def __init__(
        self, stream: TextIO | None, interval_seconds: float, delay_seconds: float
    ) -> None:
        self.stage: Stage | None = None
        self.bars: list[ProgressBar] = []
        self._stream = stream
        self._is_live = stream is not None and stream.isatty()
        self._interval_seconds = REFRESH_SECONDS if self._is_live else interval_seconds
        self._start_time = time.monotonic()
        self._next_write_time = self._start_time + (0 if self._is_live else delay_seconds)
        self._drawn_length = 0
        self._lock = threading.RLock()
        self._is_stopped = threading.Event()
        self._thread = threading.Thread(target=self._write_until_stopped, daemon=True)
        self._thread.start()

    def close(self) -> None:
        """Stop the thread, and erase the line on a terminal."""
        self._is_stopped.set()
        self._thread.join()
        self._erase_line()

    @contextmanager
    def hide(self) -> Iterator[None]:
        """Erase the line on a terminal, and keep it off the screen while the block writes there."""
        if not self._is_live:
            yield
            return
        with self._lock:
            self._erase_line()
            yield
            self._next_write_time = time.monotonic() + self._interval_seconds

    @contextmanager
    def interrupt(self) -> Iterator[None]:
        """Let the block print a message, which replaces the next update."""
        with self._lock, self.hide():
            yield
            self._next_write_time = time.monotonic() + self._interval_seconds

    def _write_until_stopped(self) -> None:
        if self._stream is None:
            return
        # A closed stream ends the display. The main thread reports it at its own next write.
        with suppress(OSError, ValueError):
            while not self._is_stopped.wait(REFRESH_SECONDS):
                with self._lock:
                    if time.monotonic() >= self._next_write_time:
                        self._write_line(self._stream)

    def _write_line(self, stream: TextIO) -> None:
        line = self._format_line()
        if self._is_live:
            line = line[: shutil.get_terminal_size().columns - 1]
            stream.write(f"\r{line:<{self._drawn_length}}")
            self._drawn_length = len(line)
        else:
            stream.write(f"{line}\n")
            self._next_write_time = time.monotonic() + self._interval_seconds
        stream.flush()

    def _erase_line(self) -> None:
        if self._stream is not None and self._drawn_length:
            self._stream.write(f"\r{'':<{self._drawn_length}}\r")
            self._stream.flush()
            self._drawn_length = 0

    def _format_line(self) -> str:
        """Return a line such as "[00:32] Stage 2/7: Training 5 members, 43%, 00:12 left"."""
        prefix = f"[{tqdm.format_interval(time.monotonic() - self._start_time)}]"
        description = ""
        if self.stage is not None:
            stages = list(Stage)
            prefix += f" Stage {stages.index(self.stage) + 1}/{len(stages)}:"
            description = self.stage.value
        for bar in self.bars[-1:]:  # a copy, as the main thread may close the bar
            description = bar.format(self._is_live)
        return f"{prefix} {description}"


class ProgressBar:
    """The steps of one task, which a display shows until the bar is closed.

    Args:
        display: The display. If it shows no stage, it serves only this bar, and is closed with it.
        description: The task.
        total: The number of steps.
        initial: The number of steps that are already complete.
    """

    def __init__(
        self, display: ProgressDisplay, description: str, total: int, initial: int
    ) -> None:
        self._display = display
        self._description = description
        self._total = max(total, 1)
        self._initial = initial
        self._completed = initial
        self._start_time = time.monotonic()
        display.bars.append(self)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def update(self, step_count: int = 1) -> None:
        """Count `step_count` more steps as complete."""
        self._completed += step_count

    def close(self) -> None:
        """Remove the bar from its display. A second call has no effect."""
        if self in self._display.bars:
            self._display.bars.remove(self)
        if self._display.stage is None:
            self._display.close()

    def format(self, is_live: bool) -> str:
        """Return the description, the percentage, a bar if `is_live`, and the remaining time after the first step."""
        bar_format = LIVE_BAR_FORMAT if is_live else PLAIN_BAR_FORMAT
        if self._completed > self._initial:
            bar_format += " {remaining} left" if is_live else ", {remaining} left"
        line = tqdm.format_meter(
            n=min(self._completed, self._total),
            total=self._total,
            elapsed=time.monotonic() - self._start_time,
            prefix=self._description,
            ascii=" #",
            bar_format=bar_format,
            initial=self._initial,
        )
        return str(line)
