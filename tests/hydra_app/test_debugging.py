"""`debug=`, `trainer.profiler`, and several loggers at once."""

from pathlib import Path

import pandas as pd
import pytest
import yaml
from helpers import SMALL_DATA, TINY, raises_user_error

pytestmark = pytest.mark.usefixtures("short_detector_training", "without_figures")

SMALL_RUN = [*SMALL_DATA[:3], "evaluation.map_points=8", "auxiliary.size=60", "control=false"]


@pytest.mark.parametrize("flags", [[], ["-m"]])
def test_debug_run_uses_a_temporary_cache(workspace, flags):
    run = workspace.run_command(*flags, *SMALL_RUN, "debug=default", "paths.cache=real_cache")
    assert run.exit_code == 0, run.stderr
    assert run.trained_counts == (2, 1)
    assert not (workspace.directory / "real_cache").exists()

    (config_path,) = run.directory.rglob("config.yaml")
    config = yaml.safe_load(config_path.read_text())
    assert not Path(config["paths"]["cache"]).exists()
    assert "debug_run" in config_path.with_name("run.json").read_text()


def test_debug_overrides_an_experiment_but_not_the_command_line(workspace):
    config = workspace.compose_config("+experiment=knowledge_size", "debug=default", "repeats=2")
    assert config.ensemble.size == 2
    assert config.ensemble.epochs == 1
    assert config.repeats == 2


def test_overfit_memorizes_random_labels(workspace):
    """Only a model that sees the same few rows in every epoch can fit their labels."""
    overrides = [
        "data.label_noise=1.0",
        "ensemble.batch_size=2",
        "ensemble.lr=0.03",
        "model=ensemble",
    ]
    run = workspace.run_command(*SMALL_DATA[:3], *overrides, "debug=overfit")
    assert run.exit_code == 0, run.stderr
    losses = pd.read_csv(run.directory / "curves.csv")["loss"]
    assert len(losses) == 50
    assert losses.iloc[-1] < 0.3  # Guessing one of three classes has a loss of 1.1.


@pytest.mark.parametrize(
    "profiler",
    [
        "simple",
        pytest.param("advanced", marks=pytest.mark.slow),
        pytest.param("pytorch", marks=pytest.mark.slow),
    ],
)
def test_profiler_writes_a_report_for_each_fit(workspace, profiler):
    run = workspace.run_command(*SMALL_RUN, "debug=profiler", f"trainer.profiler={profiler}")
    assert run.exit_code == 0, run.stderr
    assert f"Profiles: {run.directory / 'profiles'}" in run.stdout
    for role in ("member", "student"):
        report = (run.directory / "profiles" / f"fit-{role}-0.txt").read_text()
        assert "Profile" in report
        assert len(report.splitlines()) > 10


def test_profiler_shares_the_cache_and_warns_if_nothing_trains(workspace):
    overrides = [*TINY, "model=ensemble"]
    workspace.run_command(*overrides)
    run = workspace.run_command(*overrides, "+trainer.profiler=simple")
    assert run.trained_counts == (0, 0)
    assert "trainer.profiler has no effect" in run.stderr


@pytest.mark.parametrize(
    ("override", "expected_names"),
    [
        ("logger=wandb", ["wandb"]),
        ("logger=[wandb,tensorboard]", ["wandb", "tensorboard"]),
        ("logger=[tensorboard,csv]", ["tensorboard", "csv"]),
        ("logger.name=[csv,wandb]", ["csv", "wandb"]),
    ],
)
def test_logger_names_are_combined(workspace, override, expected_names):
    assert workspace.compose_config(override).logger.names == expected_names


@pytest.mark.parametrize(
    ("value", "expected_tags"), [("first", ["first"]), ("[a,2027]", ["a", "2027"]), ("null", [])]
)
def test_tags_become_a_list_of_strings(workspace, value, expected_tags):
    assert workspace.compose_config(f"logger.tags={value}").logger.tags == expected_tags


@pytest.mark.parametrize(
    ("override", "code"),
    [
        ("logger.name=[wandb,mlflow]", "invalid_choice"),
        (f"logger.tags={'a' * 65}", "invalid_value"),
    ],
)
def test_invalid_logger_value_is_refused(workspace, override, code):
    with raises_user_error(code, match=override.partition("=")[0]):
        workspace.compose_config(override)
