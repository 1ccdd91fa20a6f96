"""Terminal output: messages, the progress display, and the formats of numbers and tables."""

import shutil
import sys
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar

from tqdm import tqdm

from end2_lightning.utils.progress import ProgressBar, ProgressDisplay, Stage

# Windows encodes redirected output in a code page, which may lack these characters.
ASCII_REPLACEMENTS = {
    "ρ": "rho",
    "−": "-",
    "–": "-",
    "±": "+/-",
    "²": "2",
    "₀": "0",
    "×": "x",
    "…": "...",
}
# If the output is not a terminal, a run prints its progress after this many seconds without another line.
RUN_PROGRESS_SECONDS = 3
FIRST_PROGRESS_SECONDS = 1
# The same for a progress bar outside a run, as in `predict`, which may be part of a user's service.
BAR_PROGRESS_SECONDS = 30
# Durations of at least this many seconds are formatted in minutes.
MINUTES_THRESHOLD_SECONDS = 120

_is_suppressed: ContextVar[bool] = ContextVar("is_suppressed", default=False)
_display: ContextVar[ProgressDisplay | None] = ContextVar("display", default=None)


def print_message(message: str) -> None:
    """Print `message` to standard output. Characters that its encoding lacks are replaced or escaped."""
    if _is_suppressed.get():
        return

    encoding = getattr(sys.stdout, "encoding", None)
    if not encoding:
        encoding = "utf-8"

    for character, replacement in ASCII_REPLACEMENTS.items():
        if not character.encode(encoding, "ignore"):
            message = message.replace(character, replacement)
    encoded = message.encode(encoding, "backslashreplace")
    with _interrupt_progress():
        print(encoded.decode(encoding), flush=True)


def print_warning(message: str) -> None:
    """Print `message` to standard error, as a warning."""
    with _interrupt_progress():
        print(f"Warning: {message}", file=sys.stderr, flush=True)


@contextmanager
def suppress_messages() -> Iterator[None]:
    """Disable `print_message` inside the block, in the calling thread only. `sys.stdout` is not replaced."""
    token = _is_suppressed.set(True)
    try:
        yield
    finally:
        _is_suppressed.reset(token)


@contextmanager
def show_progress(is_enabled: bool = True) -> Iterator[None]:
    """Show the stages and the progress bars of the run inside the block in one display, if `is_enabled`.

    If standard error is a terminal, the display is one line there. Otherwise it is plain lines on standard output,
    which `suppress_messages` disables.
    """
    stream = None
    if is_enabled and sys.stderr.isatty():
        stream = sys.stderr
    elif is_enabled and not _is_suppressed.get():
        stream = sys.stdout

    display = ProgressDisplay(stream, RUN_PROGRESS_SECONDS, FIRST_PROGRESS_SECONDS)
    display.stage = Stage.DATA
    token = _display.set(display)
    try:
        yield
    finally:
        _display.reset(token)
        display.close()


def start_stage(stage: Stage) -> None:
    """Show `stage` as the current one. Outside `show_progress`, this has no effect."""
    display = _display.get()
    if display is not None:
        display.stage = stage


def hide_progress() -> AbstractContextManager[None]:
    """Return a context in which another process can draw its own progress on the terminal."""
    display = _display.get()
    return nullcontext() if display is None else display.hide()


def _interrupt_progress() -> AbstractContextManager[None]:
    display = _display.get()
    return nullcontext() if display is None else display.interrupt()


def create_progress_bar(description: str, total: int, initial: int = 0) -> ProgressBar:
    """Create a progress bar in the display of `show_progress`, or else in its own display on standard error.

    Args:
        description: The label in front of the bar.
        total: The number of steps.
        initial: The number of steps that are already complete.
    """
    display = _display.get()
    if display is None:
        display = ProgressDisplay(sys.stderr, BAR_PROGRESS_SECONDS, BAR_PROGRESS_SECONDS)
    return ProgressBar(display, description, total, initial)


def format_count(count: int, noun: str) -> str:
    """Return `count` followed by `noun`, in the plural unless `count` is 1.

    >>> format_count(1200, "row")
    '1,200 rows'
    """
    if count == 1:
        return f"{count:,} {noun}"
    return f"{count:,} {noun}s"


def format_duration(seconds: float) -> str:
    """Return `seconds` as text, in minutes if it is at least `MINUTES_THRESHOLD_SECONDS`."""
    if seconds < MINUTES_THRESHOLD_SECONDS:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.1f} min"


def format_byte_count(byte_count: int) -> str:
    """Return `byte_count` with a decimal prefix, such as `1.50MB`."""
    return str(tqdm.format_sizeof(byte_count, "B"))


def get_wrap_width() -> int | None:
    """Return the width of the terminal, or None if standard output is redirected."""
    if not sys.stdout.isatty():
        return None
    return shutil.get_terminal_size().columns


def format_table(rows: Sequence[Sequence[str]], text_column_count: int = 1) -> str:
    """Return `rows` as lines. The first `text_column_count` columns are aligned left, and the others right."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = []
    for row in rows:
        cells = []
        for index, cell in enumerate(row):
            alignment = "<" if index < text_column_count else ">"
            cells.append(f"{cell:{alignment}{widths[index]}}")
        lines.append("  ".join(cells))
    return "\n".join(lines)


def format_list(names: Sequence[str], max_count: int = 5, separator: str = ", ") -> str:
    """Join the first `max_count` of `names` with `separator`, and count the remainder.

    >>> format_list(["a", "b", "c"], max_count=2)
    'a, b, and 1 more'
    """
    if len(names) <= max_count:
        return separator.join(names)
    omitted_count = len(names) - max_count
    return separator.join([*names[:max_count], f"and {omitted_count:,} more"])
