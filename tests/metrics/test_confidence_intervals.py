"""Confidence intervals over test rows, seeds, teachers and splits, and their display."""

import numpy as np
import pandas as pd
import pytest
import torch
from scipy import stats

from end2_lightning.losses import categorical
from end2_lightning.metrics.confidence_intervals import (
    ROW_LOSS_TYPES,
    Estimate,
    compute_wilson_interval,
)
from end2_lightning.metrics.scorer import ModelScorer
from end2_lightning.metrics.specs import METRIC_FORMATS
from end2_lightning.reporting.arms import Arm, estimate_difference, estimate_mean
from end2_lightning.reporting.figures import format_method_name
from end2_lightning.sweeps.figures import get_metric_range
from end2_lightning.tasks.classification import ClassificationTask

EMPTY_FOLDS = pd.DataFrame(columns=["repeat", "fold", "error"])
FIRST_ERRORS = [0.1, 0.2, 0.4, 0.25]
SECOND_ERRORS = [0.12, 0.21, 0.43, 0.3]


def build_arm(errors, folds=EMPTY_FOLDS, **columns):
    """Return an arm with one model for each of `errors`. `columns` override the defaults of its results."""
    default_columns = {
        "method": "end",
        "error": errors,
        "repeat": range(len(errors)),
        "member": np.nan,
        "split": np.nan,
        "ensemble_seed": 0,
        "diverged": 0,
    }
    return Arm("end", {}, pd.DataFrame(default_columns | columns), folds)


def assert_matches_interval(estimate, t_test_result):
    expected = tuple(t_test_result.confidence_interval())
    assert (estimate.lower_bound, estimate.upper_bound) == pytest.approx(expected)


def test_seed_interval_matches_one_sample_t_test():
    estimate = estimate_mean(build_arm(FIRST_ERRORS), "error")
    assert_matches_interval(estimate, stats.ttest_1samp(FIRST_ERRORS, 0))


def test_seed_difference_is_paired_by_repeat():
    reversed_arm = build_arm(SECOND_ERRORS[::-1], repeat=[3, 2, 1, 0])
    estimate = estimate_difference(build_arm(FIRST_ERRORS), reversed_arm, "error")
    assert_matches_interval(estimate, stats.ttest_rel(FIRST_ERRORS, SECOND_ERRORS))
    assert estimate.variance_source == "seeds"


def test_difference_from_teacher_treats_it_as_constant():
    teacher_arm = build_arm([0.2], repeat=np.nan)
    estimate = estimate_difference(build_arm(FIRST_ERRORS), teacher_arm, "error")
    assert_matches_interval(estimate, stats.ttest_1samp(np.array(FIRST_ERRORS) - 0.2, 0))


def test_repeats_are_averaged_per_teacher():
    arm = build_arm(
        [0.1, 0.2, 0.3, 0.4, 0.2, 0.3], ensemble_seed=[0, 0, 1, 1, 2, 2], repeat=[0, 1] * 3
    )
    estimate = estimate_mean(arm, "error")
    assert_matches_interval(estimate, stats.ttest_1samp([0.15, 0.35, 0.25], 0))
    assert estimate.variance_source == "teachers and seeds"


def test_single_repeat_uses_jackknife_over_test_rows():
    generator = torch.Generator().manual_seed(0)
    prediction = categorical.predict_single(torch.randn(2000, 2, generator=generator))
    labels = torch.multinomial(prediction.mean, 1, generator=generator)[:, 0]
    is_wrong = prediction.mean.argmax(1) != labels
    error = is_wrong.double().mean().item()

    scorer = ModelScorer(ClassificationTask([0, 1]), {"test": labels}, bin_count=15)
    folds = pd.DataFrame(scorer.compute_jackknife_metrics({"test": prediction}))
    arm = build_arm([error], folds.reset_index(names="fold"))
    estimate = estimate_mean(arm, "error")

    binomial_margin = 1.96 * np.sqrt(error * (1 - error) / 2000)
    assert estimate.mean == pytest.approx(error)
    assert estimate.variance_source == "test rows"
    assert estimate.margin == pytest.approx(binomial_margin, rel=0.35)
    assert estimate_difference(arm, arm, "error").margin == 0


def test_diverged_runs_count_unless_dropped():
    arm = build_arm([0.1, 0.2, 0.9, np.nan], diverged=[0, 0, 1, 1])
    assert estimate_mean(arm, "error").mean == pytest.approx(0.4)
    assert estimate_mean(arm.drop_diverged(), "error").mean == pytest.approx(0.15)


def test_split_margin_is_standard_error():
    errors = FIRST_ERRORS[:3]
    arm = build_arm(errors, split=[0, 1, 2], repeat=0)
    assert estimate_mean(arm, "error").margin == pytest.approx(stats.sem(errors))


def test_split_difference_is_paired_by_split():
    first_errors = FIRST_ERRORS[:3]
    second_errors = SECOND_ERRORS[:3]
    first_arm = build_arm(first_errors, split=[0, 1, 2], repeat=0)
    second_arm = build_arm(second_errors[::-1], split=[2, 1, 0], repeat=0)
    estimate = estimate_difference(first_arm, second_arm, "error")
    assert_matches_interval(estimate, stats.ttest_rel(first_errors, second_errors))


def sample_paired_losses(generator, metric_name):
    """Return two models' correlated losses on 300 rows, and the true difference of their metric `metric_name`."""
    is_hard = generator.random(300) < 0.1
    first_noise, second_noise, _ = generator.normal(size=(3, 300))
    if metric_name == "rmse":
        return (first_noise + second_noise) ** 2, first_noise**2, 2**0.5 - 1
    is_first_wrong = is_hard & (first_noise > -1)
    is_second_wrong = is_hard & (second_noise > 0)
    true_difference = 0.0341  # 0.1 * (Φ(1) − Φ(0)), where Φ is the standard normal CDF
    return is_first_wrong.astype(float), is_second_wrong.astype(float), true_difference


@pytest.mark.parametrize("metric_name", ["error", "rmse"])
def test_paired_interval_has_nominal_coverage(metric_name):
    generator = np.random.default_rng(0)
    loss_type = ROW_LOSS_TYPES[metric_name]
    is_covered = []
    for _ in range(1000):
        first_losses, second_losses, true_difference = sample_paired_losses(generator, metric_name)
        estimate = loss_type(first_losses).estimate_difference(loss_type(second_losses))
        is_covered.append(estimate.lower_bound < true_difference < estimate.upper_bound)
    assert 0.93 < np.mean(is_covered) < 0.98


def test_wilson_interval_matches_scipy():
    expected = stats.binomtest(3, 30).proportion_ci(method="wilson")
    assert compute_wilson_interval(0.1, 30) == pytest.approx(tuple(expected))


@pytest.mark.parametrize(
    ("metric_name", "expected"), [("error", (0, 50, 100)), ("prr", (-1, 0.5, 1))]
)
def test_display_interval_is_clipped_to_metric_range(metric_name, expected):
    assert METRIC_FORMATS[metric_name].get_display_interval(Estimate(0.5, 3)) == expected


@pytest.mark.parametrize(("task_name", "expected"), [("classification", 0), ("regression", -2.5)])
def test_nll_lower_bound_depends_on_task(task_name, expected):
    limits = get_metric_range(task_name, "nll")
    lower_bound, _, _ = METRIC_FORMATS["nll"].get_display_interval(Estimate(0.5, 3), limits)
    assert lower_bound == expected


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        (37501356.12, "3.75e+07"),
        (12345.678, "12,346"),
        (123.456, "123.5"),
        (0.0123, "0.0123"),
        (1.234e-9, "1.23e-09"),
        (0, "0.0000"),
    ],
)
def test_format_number_adapts_to_magnitude(value, expected):
    assert METRIC_FORMATS["knowledge_mae"].format_number(value) == expected


def test_format_estimate_uses_same_precision_for_margin():
    assert METRIC_FORMATS["rmse"].format_estimate(Estimate(-389.71, 22.801)) == "-389.7 ± 22.8"


def test_every_metric_format_has_description():
    assert all(metric_format.description for metric_format in METRIC_FORMATS.values())


@pytest.mark.parametrize(
    ("method", "expected"),
    [("end2", "EnD²"), ("end2_aux_annealed", "EnD² + aux, annealed"), ("my_aux", "my_aux")],
)
def test_format_method_name(method, expected):
    assert format_method_name(method) == expected
