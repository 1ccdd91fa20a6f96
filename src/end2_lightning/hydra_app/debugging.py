"""The parts of `debug=` and `trainer.profiler` that config files cannot express."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

from end2_lightning.config import ExperimentConfig
from end2_lightning.training.trainer_options import PROFILES_DIRECTORY
from end2_lightning.utils import console, diagnostics
from end2_lightning.utils.diagnostics import Finding


@contextmanager
def isolate_debug_cache(config: ExperimentConfig) -> Iterator[ExperimentConfig]:
    """Yield `config`. For a debug run, `paths.cache` is replaced by a directory that is deleted on exit."""
    if config.debug is None:
        yield config
        return
    with TemporaryDirectory(prefix="end2-debug-") as cache_directory:
        yield replace(config, paths=replace(config.paths, cache=cache_directory))


def list_debug_findings(config: ExperimentConfig) -> list[Finding]:
    """Return the finding that marks a debug run's verdict and report, or no finding for another run."""
    if config.debug is None:
        return []
    message = f"debug={config.debug} shortens training, so these results test only the code."
    return [diagnostics.create_care_finding("debug_run", message, "Run again without debug.")]


def report_profiles(config: ExperimentConfig, output_directory: Path) -> None:
    """With `trainer.profiler`, print the directory of the reports in `output_directory`, or warn if there is none."""
    if not config.trainer.get("profiler"):
        return
    profiles_directory = output_directory / PROFILES_DIRECTORY
    if profiles_directory.is_dir():
        console.print_message(f"Profiles: {profiles_directory}")
    else:
        diagnostics.emit_warning(
            "no_effect",
            "trainer.profiler has no effect: no network was trained.",
            "To bypass the cache, use debug=profiler.",
        )
