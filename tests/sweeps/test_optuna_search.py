"""A job's objective, and an Optuna search that optimizes it."""

import math
from dataclasses import replace

import pandas as pd
import pytest
import yaml
from helpers import TINY, raises_user_error
from hydra.core.override_parser.overrides_parser import OverridesParser
from optuna.distributions import CategoricalDistribution, FloatDistribution, IntDistribution

from end2_lightning.artifacts.job_records import JobRecord
from end2_lightning.artifacts.run_directory import METRIC_COLUMNS, RunDirectory
from end2_lightning.config import ExperimentConfig, ModelConfig
from end2_lightning.hydra_app.objective import check_objective, compute_objective, get_sweeper_value
from end2_lightning.metrics.specs import PER_CLASS_COLUMNS
from end2_lightning.sweeps.optuna_sweeper import build_distribution

pytestmark = pytest.mark.usefixtures("short_detector_training")

SEARCH = ["-m", *TINY, "hydra/sweeper=optuna", "hydra.sweeper.n_jobs=1"]
# Like the members, this student's method is called "individual".
STUDENT_CONFIG = ExperimentConfig(model=ModelConfig(name="individual", _target_="a.Method"))
REGRESSION_METRICS = ["rmse", "scaled_rmse", "crps", "coverage_95"]
CLASSIFICATION_METRICS = [
    "error",
    "brier",
    "ece",
    "ece_adaptive",
    "prr",
    "aurc",
    "agreement",
    "agreement_in",
    "agreement_out",
    *PER_CLASS_COLUMNS,
]


@pytest.fixture
def run_directory(tmp_path):
    """A run with an ensemble, one member, two students and a control."""
    results = {
        "method": ["ensemble", "individual", "individual", "individual", "control"],
        "repeat": [None, None, 0, 1, 0],
        "val_nll": [1, 9, 2, 3, 9],
        "diverged": 0,
    }
    run = RunDirectory(tmp_path)
    vars(run)["results"] = pd.DataFrame(results)
    return run


def test_compute_objective_averages_only_student_rows(run_directory):
    assert compute_objective(STUDENT_CONFIG, run_directory) == 2.5


def test_compute_objective_uses_ensemble_without_student(run_directory):
    assert compute_objective(ExperimentConfig(), run_directory) == 1


def test_compute_objective_is_none_after_divergence(run_directory):
    run_directory.results.loc[3, "diverged"] = 1
    assert compute_objective(STUDENT_CONFIG, run_directory) is None


@pytest.mark.parametrize(
    ("objective", "expected"), [("val_nll", math.inf), ("val_ood_auroc_total", -math.inf)]
)
def test_sweeper_value_is_worst_without_objective(objective, expected):
    assert get_sweeper_value(JobRecord([]), objective) == expected


@pytest.mark.parametrize(
    ("data", "unmeasured_metrics"),
    [
        ("spiral", REGRESSION_METRICS),
        ("cubic", ["scaled_rmse", *CLASSIFICATION_METRICS]),
    ],
)
def test_check_objective_raises_on_metric_of_other_task(workspace, data, unmeasured_metrics):
    base_config = workspace.compose_config(f"data={data}")
    for metric in METRIC_COLUMNS:
        config = replace(base_config, objective=f"val_{metric}")
        if metric in unmeasured_metrics:
            with raises_user_error("invalid_objective", match=f"val_{metric} is measured only for"):
                check_objective(config)
        else:
            check_objective(config)


def test_search_skips_failed_and_diverged_jobs(workspace):
    run = workspace.run_command(
        *SEARCH, "hydra/sweeper/sampler=grid", "model.lr=1e30,-1.0,0.01,0.02", "repeats=2"
    )
    results_paths = list(run.directory.glob("*/results.csv"))
    objectives_by_job = {}
    for path in results_paths:
        students = pd.read_csv(path).dropna(subset="repeat")
        if not students["diverged"].any():
            objectives_by_job[path.parent.name] = students["val_nll"].mean()
    assert len(results_paths) == 3
    assert len(objectives_by_job) == 2

    best_job = min(objectives_by_job, key=objectives_by_job.get)
    search_result = yaml.safe_load((run.directory / "optimization_results.yaml").read_text())
    assert search_result["best_value"] == pytest.approx(objectives_by_job[best_job])
    best_lr = search_result["best_params"]["model.lr"]
    assert f"The best trial is job {best_job} (model.lr={best_lr})" in run.stdout
    assert "1 of 4 jobs failed" in run.stderr
    assert (run.directory / "report.html").exists()


@pytest.mark.parametrize(
    ("override", "code", "expected_text"),
    [
        ("objective=error", "invalid_objective", "objective=val_error?"),
        (
            "objective=val_ood_auroc_total",
            "invalid_search_direction",
            "hydra.sweeper.direction=maximize",
        ),
        ("data.validation_size=0", "missing_validation_rows", "data.validation_size"),
        ("model.rl=interval(0,1)", "unknown_setting", "model.lr?"),
        ("hydra/sweeper/sampler=grid", "invalid_value", "model.lr=interval(0.01,0.1)"),
        ("model.lr=tag(log,interval(0,1))", "invalid_value", "model.lr=tag(log,interval(0,1))"),
        ("hydra.sweeper.n_trials=0", "invalid_value", "hydra.sweeper.n_trials=0"),
    ],
)
def test_invalid_search_raises_before_any_output(workspace, override, code, expected_text):
    run = workspace.run_command(*SEARCH, "model.lr=interval(0.01,0.1)", override)
    assert expected_text in run.assert_user_error(code)
    assert not run.directory.exists()


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        ("interval(1,8)", FloatDistribution(1, 8)),
        ("int(interval(1,8))", IntDistribution(1, 8)),
        ("tag(log,interval(0.002,0.05))", FloatDistribution(0.002, 0.05, log=True)),
        ("range(2,10,2)", IntDistribution(2, 8, step=2)),
        ("range(0.5,2.0,0.5)", FloatDistribution(0.5, 1.5, step=0.5)),
        ("0.1,end2,[4,8],null", CategoricalDistribution([0.1, "end2", "[4,8]", "null"])),
    ],
)
def test_build_distribution_covers_override_values(values, expected):
    override = OverridesParser.create().parse_override(f"key={values}")
    assert build_distribution(override) == expected
