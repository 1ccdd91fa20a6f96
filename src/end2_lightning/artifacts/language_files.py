"""The files of a saved language model and of a run with `data=language`. This module does not import torch."""

from pathlib import Path

from end2_lightning.artifacts.run_directory import MODEL_DIRECTORY

LANGUAGE_MODEL_FILE = "language_model.json"
LANGUAGE_RUN_FILE = "language_run.json"
#: The total and knowledge uncertainty of each held-out token, as `<model>/<split>/<field>`.
TOKEN_SCORES_FILE = "token_scores.npz"


def is_language_run(directory: Path) -> bool:
    """Return whether `directory` holds a finished run with `data=language`."""
    return (directory / LANGUAGE_RUN_FILE).is_file()


def find_language_model(path: Path) -> Path | None:
    """Return `path` or its `model/` subdirectory, whichever holds a language model, or else None."""
    for directory in (path, path / MODEL_DIRECTORY):
        if (directory / LANGUAGE_MODEL_FILE).is_file():
            return directory
    return None
