"""The jobs of the studies that have multiple grids."""

import hydra
import pytest
from helpers import raises_user_error

from end2_lightning.hydra_app import get_config_directory
from end2_lightning.hydra_app.hydra_compat import (
    get_config_loader,
    isolate_hydra_state,
    use_layered_config_loader,
)
from end2_lightning.hydra_app.schema import register_schema_plugins
from end2_lightning.sweeps.multi_grid import list_multi_grid_jobs

PUBLISHED_SIZES = [1, 2, 3, 4, 6, 8, 10, 13, 16, 20, 25, 30, 45, 60, 75, 100]
PUBLISHED_TEMPERATURES = [1, 2, 3, 4, 5, 7.5, 10, 15, 20]


def list_jobs(study, *overrides):
    """Return the overrides of each job of `study`, by key."""
    overrides = [f"+experiment={study}", *overrides]
    with isolate_hydra_state(), use_layered_config_loader():
        register_schema_plugins()
        with hydra.initialize_config_dir(str(get_config_directory()), version_base="1.3"):
            config = get_config_loader().load_configuration(
                "config", overrides, hydra.types.RunMode.MULTIRUN
            )
            jobs = list_multi_grid_jobs(config.hydra.sweeper, overrides)
    return [dict(override.split("=", 1) for override in job) for job in jobs]


def list_values(jobs, key):
    return sorted({float(job[key]) for job in jobs if key in job})


@pytest.mark.parametrize(("recipe", "network"), [("fast", None), ("paper", "vgg16")])
def test_reproduction_has_published_points_and_no_duplicates(recipe, network):
    jobs = list_jobs("reproduction", f"recipe={recipe}")
    assert list_values(jobs, "ensemble.size") == PUBLISHED_SIZES
    assert list_values(jobs, "temperature.initial") == PUBLISHED_TEMPERATURES
    assert {job.get("net") for job in jobs} == {network}
    # 6 variants, 3 classes, 15 more sizes, 3 more teachers at 3 sizes, and 8 more temperatures.
    assert len(jobs) == 6 + 1 + 15 + 9 + 8
    assert jobs[0]["repeats"] == "5"


def test_single_size_limits_every_grid():
    jobs = list_jobs("reproduction", "ensemble.size=28", "model.epochs=3")
    assert list_values(jobs, "ensemble.size") == [*PUBLISHED_SIZES[:11], 28]
    assert jobs[0]["ensemble.size"] == "28"
    assert {job["model.epochs"] for job in jobs} == {"3"}


def test_listed_values_replace_only_swept_values():
    jobs = list_jobs("reproduction", "temperature.initial=1,5", "variant=end,laplace")
    assert list_values(jobs, "temperature.initial") == [1, 3, 5]
    baseline_jobs = [job for job in jobs if job["variant"] in ("end", "laplace")]
    assert len(baseline_jobs) == 2
    assert not list_values(baseline_jobs, "temperature.initial")


@pytest.mark.parametrize(
    ("override", "expected_seeds"),
    [
        ("ensemble.size=2,4,20", [0]),
        ("ensemble.size=2,4,6,20", [0, 1, 2, 3]),
        ("ensemble.seed=7", [7]),
    ],
)
def test_size_ablation_teachers_follow_overrides(override, expected_seeds):
    assert list_values(list_jobs("size_ablation", override), "ensemble.seed") == expected_seeds


def test_additional_teachers_train_only_their_own_sizes():
    max_sizes = set()
    for job in list_jobs("size_ablation"):
        max_sizes.add((job["ensemble.seed"], job["+hydra.sweeper.max_ensemble_size"]))
    assert max_sizes == {("0", "100"), ("1", "20"), ("2", "20"), ("3", "20")}


def test_invalid_size_raises():
    with raises_user_error("invalid_value", "ensemble.size=0"):
        list_jobs("reproduction", "ensemble.size=0,4")
