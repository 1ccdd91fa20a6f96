"""`UserError`, and the conversion of expected exceptions to one-line messages without a traceback."""

import errno
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from difflib import get_close_matches

# torch raises a plain RuntimeError with one of these phrases when an allocation fails.
OUT_OF_MEMORY_PHRASES = ("allocate memory", "out of memory")


class UserError(Exception):
    """Invalid input or configuration.

    Args:
        message: One line that names the file, key or row, and the remedy.
        code: A stable identifier of the error's category, such as `"missing_column"`, for programs to branch on.
    """

    def __init__(self, message: str = "", *, code: str = "invalid_input") -> None:
        super().__init__(message)
        self.code = code


def find_closest_match(value: str, choices: Iterable[str]) -> str:
    """Return the element of `choices` that is most similar to `value` in lowercase."""
    matches = get_close_matches(value.lower(), list(choices), n=1, cutoff=0)
    return matches[0]


def create_invalid_choice_error(key: str, value: object, choices: Iterable[str]) -> UserError:
    """Return the error for a config `key` whose `value` is not in `choices`. It suggests the closest one."""
    sorted_choices = sorted(choices)
    suggestion = find_closest_match(str(value), sorted_choices)
    return UserError(
        f"{key}={value} is not a valid choice. Did you mean {key}={suggestion}? "
        f"The choices are {', '.join(sorted_choices)}.",
        code="invalid_choice",
    )


def is_out_of_memory(error: Exception) -> bool:
    """Return whether `error` reports a failed allocation, in Python or in torch."""
    if isinstance(error, MemoryError):
        return True
    message = str(error)
    return any(phrase in message for phrase in OUT_OF_MEMORY_PHRASES)


def format_error(error: Exception) -> str:
    """Return a one-line message for `error`, with a remedy if one is known."""
    if isinstance(error, UserError):
        message = str(error)
    elif isinstance(error, OSError) and error.errno == errno.ENOLCK:
        message = "The file system does not support locks. Put paths.cache and paths.data on one that does."
    elif isinstance(error, OSError) and error.strerror:
        message = _format_os_error(error)
    elif is_out_of_memory(error):
        message = "There is not enough memory. Lower the batch sizes or data.train_size, or choose a smaller net."
    else:
        message = f"{type(error).__name__}: {error}"
    return " ".join(message.splitlines())


def _format_os_error(error: OSError) -> str:
    hint = "Free disk space or grant write access there, or change paths.cache or the output directory."
    message = f"{error.strerror}. {hint}"
    if error.filename:
        return f"{error.filename}: {message}"
    return message


@contextmanager
def exit_on_user_error() -> Iterator[None]:
    """Convert a `UserError`, an `OSError` or an out-of-memory error in the block to a one-line `SystemExit`."""
    try:
        yield
    except (UserError, OSError, MemoryError, RuntimeError) as error:
        if isinstance(error, RuntimeError) and not is_out_of_memory(error):
            raise
        raise SystemExit(f"Error: {format_error(error)}") from error
