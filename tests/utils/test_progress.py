"""The progress display, on a terminal and in a pipe."""

import io
import re
import threading
import time
from contextlib import redirect_stderr, redirect_stdout

import pytest

from end2_lightning.utils import console, progress
from end2_lightning.utils.progress import Stage

TIMEOUT_SECONDS = 30


class Terminal(io.StringIO):
    def isatty(self):
        return True

    def render_lines(self):
        """Return the lines on the screen, where a carriage return overwrites the current line."""
        lines = []
        for text in self.getvalue().split("\n"):
            line = ""
            for segment in text.split("\r"):
                line = segment + line[len(segment) :]
            lines.append(line.rstrip())
        return lines


@pytest.fixture(autouse=True)
def short_intervals(monkeypatch):
    monkeypatch.setattr(progress, "REFRESH_SECONDS", 0.002)
    monkeypatch.setattr(console, "RUN_PROGRESS_SECONDS", 0.01)
    monkeypatch.setattr(console, "FIRST_PROGRESS_SECONDS", 0)


def wait_for_output(stream, pattern):
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while not re.search(pattern, stream.getvalue()):
        assert time.monotonic() < deadline, stream.getvalue()
        time.sleep(0.002)


def test_pipe_gets_plain_lines_while_main_thread_is_silent():
    stdout = io.StringIO()
    stderr = io.StringIO()
    with redirect_stdout(stdout), redirect_stderr(stderr), console.show_progress():
        wait_for_output(stdout, r"(\[00:\d\d\] Stage 1/7: Loading .*\n){2}")
        console.start_stage(Stage.TEACHER)
        with console.create_progress_bar("Training 2 members", total=10, initial=1) as bar:
            wait_for_output(stdout, r"Stage 2/7: Training 2 members, 10%\n")
            bar.update(3)
            wait_for_output(stdout, r"Stage 2/7: Training 2 members, 40%, \d\d:\d\d left\n")
        wait_for_output(stdout, r"left\n.*Stage 2/7: Training the teacher\n")
    assert all(line.isprintable() for line in stdout.getvalue().split("\n"))
    assert stderr.getvalue() == ""


def test_terminal_keeps_only_messages(monkeypatch):
    monkeypatch.setenv("COLUMNS", "40")
    terminal = Terminal()
    with redirect_stdout(terminal), redirect_stderr(terminal), console.show_progress():
        wait_for_output(terminal, "Loading")
        assert len(terminal.render_lines()[-1]) < 40
        console.print_message("One")
        with console.create_progress_bar("Scoring", total=4) as bar:
            bar.update()
            wait_for_output(terminal, "Scoring  25%")
            console.print_warning("Two")
        wait_for_output(terminal, "(?s)Two.*Loading")
    assert terminal.render_lines() == ["One", "Warning: Two", ""]


@pytest.mark.parametrize("is_enabled", [True, False])
def test_suppressed_or_disabled_display_writes_nothing(is_enabled):
    stream = io.StringIO() if is_enabled else Terminal()
    with (
        redirect_stdout(stream),
        redirect_stderr(stream),
        console.suppress_messages(),
        console.show_progress(is_enabled),
        console.create_progress_bar("Scoring", total=4),
    ):
        time.sleep(0.05)
    assert stream.getvalue() == ""


def test_exception_stops_thread_and_erases_line():
    threads = set(threading.enumerate())
    terminal = Terminal()
    with pytest.raises(KeyError), redirect_stderr(terminal), console.show_progress():
        wait_for_output(terminal, "Loading")
        raise KeyError
    assert set(threading.enumerate()) <= threads
    assert terminal.render_lines() == [""]


def test_bar_outside_run_has_its_own_display():
    threads = set(threading.enumerate())
    terminal = Terminal()
    with redirect_stderr(terminal), console.create_progress_bar("Reading images", total=4):
        wait_for_output(terminal, r"\] Reading images")
    assert set(threading.enumerate()) <= threads
    assert terminal.render_lines() == [""]
