"""The verdict on a hypothesis, and the coverage of the combined confidence interval."""

import numpy as np
import pandas as pd
import pytest
from scipy import stats

from end2_lightning.metrics.confidence_intervals import SEEDS, TEACHERS, TEST_ROWS
from end2_lightning.reporting.arms import Arm, estimate_difference
from end2_lightning.sweeps.hypotheses import (
    CombinedEstimate,
    Hypothesis,
    combine_verdicts,
    compute_combined_estimate,
    compute_fixed_teacher_estimate,
)

FOLD_COUNT = 20
NO_FOLDS = pd.DataFrame(columns=["repeat", "fold", "error"])


def make_arm(error_rates, folds=NO_FOLDS, **columns):
    """Return an arm with one student for each of the `error_rates`. `columns` replace the default result columns."""
    default_columns = {
        "error": error_rates,
        "repeat": range(len(error_rates)),
        "member": np.nan,
        "ensemble_seed": 0,
        "diverged": 0,
        "split": np.nan,
        "method": "end",
    }
    return Arm("end", {}, pd.DataFrame(default_columns | columns), folds)


def make_arm_with_folds(is_error, **columns):
    """Return an arm with jackknife folds, from `is_error` [models, test rows]."""
    fold_ids = np.arange(is_error.shape[1]) % FOLD_COUNT
    folds = []
    for model_errors in is_error:
        for fold in range(FOLD_COUNT):
            folds.append({"fold": fold, "error": model_errors[fold_ids != fold].mean()})
    return make_arm(is_error.mean(1), pd.DataFrame(folds), **columns)


def make_hypothesis(mean, margin):
    return Hypothesis("", "error", CombinedEstimate(mean, margin), minimum=-1, maximum=1)


def estimate_error(arm):
    return compute_combined_estimate(arm, None, "error")


@pytest.fixture
def is_error():
    """Whether each of 4 models is wrong on each of 200 test rows."""
    return np.random.default_rng(0).random((4, 200)) < 0.2


@pytest.mark.parametrize(
    ("mean", "margin", "expected"),
    [
        (0.2, 0.5, "supported"),
        (0.8, 0.5, "undecided"),
        (-2, 0.5, "contradicted"),
        (0, np.nan, "undecided"),
    ],
)
def test_verdict_compares_interval_with_range(mean, margin, expected):
    hypothesis = make_hypothesis(mean, margin)
    assert hypothesis.verdict == expected
    supported_hypothesis = make_hypothesis(0.2, 0.5)
    assert combine_verdicts([supported_hypothesis, hypothesis]) == expected


@pytest.mark.parametrize(
    ("mean", "margin", "expected"),
    [
        (-0.2, 0.1, "supported"),
        (0.2, 0.1, "contradicted"),
        (-0.1, 0.3, "negligible effect"),
        (0.3, 0.7, "negligible effect"),
        (-0.3, 0.4, "undecided"),
        (0, np.nan, "undecided"),
    ],
)
@pytest.mark.parametrize("sign", [1, -1])
def test_claimed_difference_is_negligible_below_min_effect(mean, margin, expected, sign):
    limits = {"maximum": 0} if sign == 1 else {"minimum": 0}
    estimate = CombinedEstimate(sign * mean, margin)
    assert Hypothesis("", "error", estimate, min_effect=0.5, **limits).verdict == expected


def test_fixed_teacher_margin_combines_teachers_seeds_and_test_rows():
    is_error = np.random.default_rng(0).random((7, 200)) < 0.2
    arm = make_arm_with_folds(is_error[:4], repeat=0, ensemble_seed=range(4))
    other = make_arm_with_folds(is_error[4:])
    row_differences = is_error[:4].mean(0) - is_error[4:].mean(0)
    fold_differences = row_differences.reshape(-1, FOLD_COUNT).mean(0)
    margins = []
    for samples in (is_error[:4].mean(1), is_error[4:].mean(1), fold_differences):
        margins.append(stats.t.ppf(0.975, len(samples) - 1) * stats.sem(samples))

    estimate = compute_fixed_teacher_estimate(arm, other, "error")
    assert estimate.mean == pytest.approx(row_differences.mean())
    assert estimate.margin == pytest.approx(np.linalg.norm(margins))
    single_seed = make_arm_with_folds(is_error[4:5])
    assert compute_fixed_teacher_estimate(arm, single_seed, "error").missing_sources == {SEEDS}


def test_combined_interval_covers_test_set_variance():
    """Two methods have equal error rates, and the seeds of each make nearly the same errors."""
    generator = np.random.default_rng(0)

    def sample_arm():
        common_errors = generator.random(1000) < 0.1
        seed_noise = generator.random((3, 1000)) < 0.002
        return make_arm_with_folds(common_errors ^ seed_noise)

    is_significant_by_seeds = []
    is_significant_combined = []
    for _ in range(60):
        first_arm = sample_arm()
        second_arm = sample_arm()
        seed_estimate = estimate_difference(first_arm, second_arm, "error")
        combined_estimate = compute_combined_estimate(first_arm, second_arm, "error")
        is_significant_by_seeds.append(abs(seed_estimate.mean) > seed_estimate.margin)
        is_significant_combined.append(abs(combined_estimate.mean) > combined_estimate.margin)
    assert np.mean(is_significant_by_seeds) > 0.5
    assert np.mean(is_significant_combined) < 0.12


def test_combined_estimate_lists_missing_variance_sources(is_error):
    error_rates = is_error.mean(1)
    assert estimate_error(make_arm(error_rates)).missing_sources == {TEST_ROWS, TEACHERS}
    assert estimate_error(make_arm_with_folds(is_error[:1])).missing_sources == {SEEDS, TEACHERS}
    assert estimate_error(make_arm_with_folds(is_error)).missing_sources == {TEACHERS}

    multi_teacher_arm = make_arm_with_folds(is_error, repeat=0, ensemble_seed=range(4))
    assert not estimate_error(multi_teacher_arm).missing_sources
    multi_split_arm = make_arm(error_rates, repeat=0, split=range(4))
    assert not estimate_error(multi_split_arm).missing_sources


@pytest.mark.parametrize(("seed_count", "expected"), [(1, "undecided"), (4, "supported")])
def test_verdict_requires_multiple_seeds(is_error, seed_count, expected):
    estimate = estimate_error(make_arm_with_folds(is_error[:seed_count]))
    assert Hypothesis("", "error", estimate, maximum=0.9).verdict == expected


class SimulatedArm:
    """An arm with a true mean of 0, and with the specified sample count and standard error for each variance source."""

    def __init__(self, generator, sample_counts, standard_errors):
        self.samples = {}
        for source, sample_count in sample_counts.items():
            standard_deviation = standard_errors[source] * sample_count**0.5
            self.samples[source] = generator.normal(0, standard_deviation, sample_count)

    def get_mean(self, metric):
        return sum(samples.mean() for samples in self.samples.values())

    def compute_samples(self, metric, variance_source):
        samples = self.samples.get(variance_source, np.zeros(1))
        return dict(enumerate(samples - samples.mean() + self.get_mean(metric)))


@pytest.mark.parametrize(("source", "sample_count"), [(TEACHERS, 2), (SEEDS, 2), (TEACHERS, 3)])
@pytest.mark.parametrize("test_standard_error", [0.05, 0.3, 3.0])
def test_combined_interval_has_95_percent_coverage(source, sample_count, test_standard_error):
    """Welch's interval fails this test, because it underestimates the variance when two teachers agree by chance."""
    generator = np.random.default_rng(0)
    sample_counts = {source: sample_count, TEST_ROWS: FOLD_COUNT}
    standard_errors = {source: 1, TEST_ROWS: test_standard_error}
    is_covered = []
    for _ in range(1000):
        estimate = estimate_error(SimulatedArm(generator, sample_counts, standard_errors))
        is_covered.append(estimate.lower_bound < 0 < estimate.upper_bound)
    assert np.mean(is_covered) > 0.94  # the simulation's standard error is 0.007


def test_combined_interval_is_wider_than_teacher_interval():
    is_error = np.random.default_rng(0).random((2, 1000)) < [[0.1], [0.11]]
    arm = make_arm_with_folds(is_error, repeat=0, ensemble_seed=[0, 1])
    assert estimate_error(arm).margin > estimate_difference(arm, None, "error").margin
