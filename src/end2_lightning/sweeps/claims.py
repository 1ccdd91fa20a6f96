"""Evaluate the five claims of the EnD² papers on a sweep. docs/claims.md lists the conditions of each."""

import math
from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace

import pandas as pd

from end2_lightning.metrics.confidence_intervals import SEEDS, TEACHERS, TEST_ROWS
from end2_lightning.metrics.specs import is_higher_better
from end2_lightning.reporting.arms import Arm
from end2_lightning.reporting.figures import format_method_name
from end2_lightning.reporting.tables import format_value
from end2_lightning.sweeps.aggregation import Sweep, have_equal_settings
from end2_lightning.sweeps.figures import format_legend_label
from end2_lightning.sweeps.hypotheses import (
    Hypothesis,
    combine_verdicts,
    compute_combined_estimate,
    compute_fixed_teacher_estimate,
)

# Smaller differences count as equivalent.
ERROR_MARGIN = 0.005
AUROC_MARGIN = 0.01
NATS_MARGIN = 0.05
EQUIVALENCE_MARGINS = {
    "error": ERROR_MARGIN,
    "ood_auroc_total": AUROC_MARGIN,
    "ood_auroc_knowledge": AUROC_MARGIN,
}

SUFFICIENT_ENSEMBLE_SIZE = 20
MIN_SMALL_ENSEMBLE_SIZE = 4
MAX_SMALL_ENSEMBLE_SIZE = 6
MIN_INITIAL_TEMPERATURE = 5

CLAIM_NUMBERS = (1, 2, 3, 4, 5)
#: The statements of the claims, except claim 3, which has one for each of its conditions.
STATEMENTS = {
    1: "Classifies worse than the ensemble, as well as EnD and a Prior Network, and better than one model",
    2: "Detects OOD inputs as well as the ensemble, and better than EnD",
    4: "The initial temperature must be at least 5",
    5: "Recovers the ensemble's data and knowledge uncertainty",
}
#: The claims that each built-in study is designed to decide. Any other sweep reports all that it can test.
CLAIMS_BY_STUDY: dict[str | None, tuple[int, ...]] = {
    "size_ablation": (3,),
    "temperature_ablation": (4,),
    "auxiliary_ablation": (2, 5),
    "three_class": (),
    "knowledge_size": (),
    "knowledge_noise": (),
}


@dataclass(frozen=True)
class ClaimTest:
    """One claim, or one part of it, evaluated for one student.

    Attributes:
        number: One of `CLAIM_NUMBERS`.
        statement: What is claimed.
        arm_label: The student's label.
        hypotheses: The conditions that the sweep can test.
        is_supplementary: Whether it tests the claim on another metric than the one that determines its verdict.
    """

    number: int
    statement: str
    arm_label: str
    hypotheses: list[Hypothesis]
    is_supplementary: bool = False

    @property
    def verdict(self) -> str:
        return combine_verdicts(self.hypotheses)

    @property
    def is_decidable(self) -> bool:
        """Whether the sweep has every variance source that the conditions require."""
        return not any(hypothesis.missing_sources for hypothesis in self.hypotheses)


def evaluate_claims(sweep: Sweep, numbers: Collection[int] | None = None) -> list[ClaimTest]:
    """Test the claims for each EnD² classifier of `sweep`.

    Args:
        sweep: The results.
        numbers: The claims to test. None selects those of the sweep's study.

    Returns:
        The tests in the order of the claims. If a statement can be decided for one student, those for which the sweep
        lacks a variance source are omitted.
    """
    if numbers is None:
        numbers = CLAIMS_BY_STUDY.get(sweep.study, CLAIM_NUMBERS)
    tests = list(_iterate_claim_tests(sweep, numbers))
    decidable_statements = {test.statement for test in tests if test.is_decidable}
    tests = [
        test for test in tests if test.is_decidable or test.statement not in decidable_statements
    ]
    return sorted(tests, key=lambda test: test.number)


def _iterate_claim_tests(sweep: Sweep, numbers: Collection[int]) -> Iterator[ClaimTest]:
    end2_arms = []
    for arm in sweep.student_arms:
        if arm.family == "end2" and not math.isnan(arm.get_mean("error")):
            end2_arms.append(arm)

    for arm in end2_arms:
        label = format_legend_label(arm)
        is_full_scale = _is_full_scale(arm, end2_arms)
        has_all_auxiliary_rows = is_full_scale and arm.get_first_value("auxiliary_size") > 0
        has_ood_rows = not math.isnan(arm.get_mean("ood_auroc_total"))
        if 1 in numbers and is_full_scale:
            yield ClaimTest(1, STATEMENTS[1], label, _build_classification_hypotheses(sweep, arm))
        if 2 in numbers and has_all_auxiliary_rows and has_ood_rows:
            yield ClaimTest(2, STATEMENTS[2], label, _build_ood_detection_hypotheses(sweep, arm))
        if 3 in numbers:
            yield from _iterate_size_tests(arm, end2_arms)
        temperature_hypotheses = _build_temperature_hypotheses(arm, end2_arms)
        if 4 in numbers and temperature_hypotheses:
            series_label = format_legend_label(arm, ignored_axis="temperature")
            yield ClaimTest(4, STATEMENTS[4], series_label, temperature_hypotheses)
        if 5 in numbers and has_all_auxiliary_rows:
            yield ClaimTest(5, STATEMENTS[5], label, _build_fidelity_hypotheses(arm))


def _is_full_scale(arm: Arm, end2_arms: list[Arm]) -> bool:
    """Return whether `arm` has its dataset's largest ensemble, and none or all of the auxiliary rows."""
    dataset_name = arm.get_first_value("data")
    dataset_arms = [other for other in end2_arms if other.get_first_value("data") == dataset_name]
    max_ensemble_size = max(other.get_first_value("ensemble_size") for other in dataset_arms)
    max_auxiliary_size = max(other.get_first_value("auxiliary_size") for other in dataset_arms)
    if arm.get_first_value("ensemble_size") != max_ensemble_size:
        return False
    return arm.get_first_value("auxiliary_size") in (0, max_auxiliary_size)


def _build_classification_hypotheses(sweep: Sweep, arm: Arm) -> list[Hypothesis]:
    """Return the conditions of claim 1."""
    ensemble_arm = sweep.find_teacher_arm(arm)
    hypotheses = [_compare_arms(arm, ensemble_arm, "error", "minus the ensemble's", minimum=0)]

    for method in ("end", "prior_network"):
        for baseline_arm in _find_baseline_arms(sweep, arm, method):
            description = f"minus that of {format_method_name(method)}"
            hypotheses.append(
                _compare_arms(arm, baseline_arm, "error", description, -ERROR_MARGIN, ERROR_MARGIN)
            )

    members_arm = sweep.find_teacher_arm(arm, "individual")
    hypotheses.append(_compare_arms(arm, members_arm, "error", "minus one model's", maximum=0))
    for baseline_arm in _find_baseline_arms(sweep, arm, "individual"):
        hypotheses.append(
            _compare_arms(arm, baseline_arm, "error", "minus that of model=individual", maximum=0)
        )

    control_arm = sweep.find_control_arm(arm)
    if control_arm is not None:
        hypotheses.append(
            _compare_arms(arm, control_arm, "error", "minus its control's", maximum=0)
        )
    return hypotheses


def _build_ood_detection_hypotheses(sweep: Sweep, arm: Arm) -> list[Hypothesis]:
    """Return the conditions of claim 2."""
    ensemble_arm = sweep.find_teacher_arm(arm)
    hypotheses = []
    for metric in ("ood_auroc_total", "ood_auroc_knowledge"):
        hypotheses.append(
            _compare_arms(arm, ensemble_arm, metric, "minus the ensemble's", minimum=-AUROC_MARGIN)
        )
    for baseline_arm in _find_baseline_arms(sweep, arm, "end"):
        hypotheses.append(
            _compare_arms(arm, baseline_arm, "ood_auroc_total", "minus that of EnD", minimum=0)
        )
    return hypotheses


def _iterate_size_tests(arm: Arm, end2_arms: list[Arm]) -> Iterator[ClaimTest]:
    """Yield both parts of claim 3 by error and by OOD detection, if `arm` has `SUFFICIENT_ENSEMBLE_SIZE` members."""
    arms_by_size = _find_arms_along_axis(arm, end2_arms, "ensemble_size")
    small_sizes = [
        size for size in arms_by_size if MIN_SMALL_ENSEMBLE_SIZE <= size <= MAX_SMALL_ENSEMBLE_SIZE
    ]
    if arms_by_size.get(SUFFICIENT_ENSEMBLE_SIZE) is not arm or not small_sizes:
        return
    label = format_legend_label(arm, ignored_axis="ensemble_size")
    max_size = max(arms_by_size)
    small_arms = {size: arms_by_size[size] for size in sorted(small_sizes)}

    for metric, aspect in (("error", "error"), ("ood_auroc_knowledge", "OOD detection")):
        if math.isnan(arm.get_mean(metric)):
            continue
        is_supplementary = metric != "error"
        gain = _compare_sizes(arm, small_arms, metric, tolerance=0)
        yield ClaimTest(3, f"20 members beat 5 in {aspect}", label, [gain], is_supplementary)
        if max_size > SUFFICIENT_ENSEMBLE_SIZE:
            largest_arm = {max_size: arms_by_size[max_size]}
            loss = _compare_sizes(arm, largest_arm, metric, EQUIVALENCE_MARGINS[metric])
            statement = f"More than 20 gain little in {aspect}"
            yield ClaimTest(3, statement, label, [loss], is_supplementary)


def _compare_sizes(
    arm: Arm, arms_by_size: dict[float, Arm], metric: str, tolerance: float
) -> Hypothesis:
    """Return the hypothesis that `metric` of `arm` is worse than the mean of `arms_by_size` by under `tolerance`."""
    other_arms = list(arms_by_size.values())
    pooled_arm = replace(
        other_arms[0],
        results=pd.concat(other.results for other in other_arms),
        folds=pd.concat(other.folds for other in other_arms),
    )
    sizes = " and ".join(format_value(size) for size in arms_by_size)
    description = f"at {SUFFICIENT_ENSEMBLE_SIZE} minus at {sizes}"
    if is_higher_better(metric):
        hypothesis = _compare_arms(arm, pooled_arm, metric, description, minimum=0 - tolerance)
    else:
        hypothesis = _compare_arms(arm, pooled_arm, metric, description, maximum=tolerance)

    # A large ensemble varies least with its seed and costs most, so the studies train only one.
    is_larger = min(arms_by_size) > SUFFICIENT_ENSEMBLE_SIZE
    if is_larger and _count_teachers(pooled_arm) == 1 and _count_teachers(arm) > 1:
        estimate = compute_fixed_teacher_estimate(arm, pooled_arm, metric)
        hypothesis = replace(hypothesis, estimate=estimate)
    # The sizes have different teachers, and all the students of a teacher inherit its sampling error.
    return replace(hypothesis, required_sources=(TEST_ROWS, SEEDS, TEACHERS))


def _count_teachers(arm: Arm) -> int:
    return int(arm.results["ensemble_seed"].nunique())


def _build_temperature_hypotheses(arm: Arm, end2_arms: list[Arm]) -> list[Hypothesis]:
    """Return the conditions of claim 4, if `arm` has the lowest temperature of at least `MIN_INITIAL_TEMPERATURE`."""
    arms_by_temperature = _find_arms_along_axis(arm, end2_arms, "temperature")
    high_temperatures = [
        temperature for temperature in arms_by_temperature if temperature >= MIN_INITIAL_TEMPERATURE
    ]
    if not high_temperatures:
        return []
    reference_temperature = min(high_temperatures)
    if arms_by_temperature[reference_temperature] is not arm:
        return []

    hypotheses = []
    for temperature, other in arms_by_temperature.items():
        if temperature < MIN_INITIAL_TEMPERATURE:
            description = (
                f"at {format_value(temperature)} minus at {format_value(reference_temperature)}"
            )
            hypotheses.append(_compare_arms(other, arm, "error", description, minimum=ERROR_MARGIN))
    return hypotheses


def _build_fidelity_hypotheses(arm: Arm) -> list[Hypothesis]:
    """Return the conditions of claim 5."""
    hypotheses = []
    for metric in ("data_mae", "knowledge_mae"):
        estimate = compute_combined_estimate(arm, None, metric)
        hypotheses.append(Hypothesis("to the ensemble", metric, estimate, maximum=NATS_MARGIN))
    return hypotheses


def _compare_arms(
    arm: Arm,
    other: Arm,
    metric: str,
    description: str,
    minimum: float = -math.inf,
    maximum: float = math.inf,
) -> Hypothesis:
    """Return the hypothesis that `metric` of `arm` minus that of `other` is between `minimum` and `maximum`."""
    estimate = compute_combined_estimate(arm, other, metric)
    claims_difference = 0 in (minimum, maximum)
    min_effect = EQUIVALENCE_MARGINS[metric] if claims_difference else 0
    return Hypothesis(description, metric, estimate, minimum, maximum, min_effect=min_effect)


def _find_baseline_arms(sweep: Sweep, arm: Arm, method: str) -> list[Arm]:
    """Return the students of `method` with the teacher and the axis values of `arm`.

    If auxiliary data is optional for `method`, the number of auxiliary rows must be equal too.
    """
    is_auxiliary_optional = method not in ("prior_network", "individual")
    auxiliary_size = arm.get_first_value("auxiliary_size")
    baseline_arms = []
    for other in sweep.student_arms:
        if other.method != method or other.teacher_ids.isdisjoint(arm.teacher_ids):
            continue
        if is_auxiliary_optional and other.get_first_value("auxiliary_size") != auxiliary_size:
            continue
        if have_equal_settings(arm, other, ignored_key="variant"):
            baseline_arms.append(other)
    return baseline_arms


def _find_arms_along_axis(arm: Arm, candidates: list[Arm], axis: str) -> dict[float, Arm]:
    """Return `arm` and the `candidates` that differ from it only in `axis`, by their value on that axis."""
    arms_by_value = {}
    for other in candidates:
        if other.method != arm.method or axis not in other.axis_values:
            continue
        if have_equal_settings(arm, other, ignored_key=axis):
            arms_by_value[other.axis_values[axis]] = other
    return arms_by_value
