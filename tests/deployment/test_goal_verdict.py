"""The verdict under costs, under an error limit and with a rare class, on simulated predictions."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from scipy import special

from end2_lightning.artifacts.deployment_record import (
    AcceptanceMetrics,
    DecisionOption,
    DecisionSummary,
    DeploymentRecord,
    RuleRecord,
)
from end2_lightning.artifacts.run_record import BaselineRecord, HoldoutRecord
from end2_lightning.deployment.evaluation_result import (
    BASELINE,
    ONE_MEMBER,
    SINGLE_MODEL,
    TEACHER,
    EvaluationResult,
    ReferenceMetrics,
    ScoredPredictions,
    score_baseline,
)
from end2_lightning.deployment.goal import compute_goal_losses
from end2_lightning.deployment.verdict import DO_NOT_SHIP, SHIP, UNDECIDED, compute_verdict
from end2_lightning.losses.prediction import Prediction
from end2_lightning.tasks.classification import ClassificationTask
from end2_lightning.utils.diagnostics import Finding, Severity

MISMATCH = Finding("mismatch", Severity.STOP, "It differs.", reason="it does not match its teacher")
DRIFT = Finding("drift", Severity.DOUBT, "The rows drift.", reason="the target changes")
PERIOD_IDS = np.arange(3000) // 1000


def simulate_model(miss_cost=None, row_count=3000, offset=-3.0, signal=1.5, bias=0.0, seed=0):
    """Return a model that predicts the logit 1.5 x + `offset` + `bias`, where the true one is `signal` x + `offset`."""
    generator = np.random.default_rng(seed)
    features = generator.normal(size=row_count)
    is_positive = generator.random(row_count) < special.expit(signal * features + offset)
    logits = 1.5 * features + offset + bias
    probabilities = torch.tensor(special.expit(np.stack([-logits, logits], 1)))
    miss_costs = [] if miss_cost is None else [1.0, miss_cost]
    task = ClassificationTask(["no", "yes"], miss_costs=miss_costs)
    return ScoredPredictions(
        Prediction(probabilities, torch.ones(row_count)), is_positive * 1, task
    )


def create_evaluation(model, **fields):
    evaluation = EvaluationResult(
        model_name="student",
        task=model.task,
        model=model,
        comparison_models={BASELINE: score_baseline(model, None)},
        metrics={},
        deployment=DeploymentRecord(),
        ood_row_count=0,
        false_alarm_rate=0.05,
        target_coverage=None,
        is_in_sample=False,
    )
    return replace(evaluation, **fields)


def create_option(max_error, accepted_fraction, error_rate=None, lower_bound=None):
    threshold = 0.0 if accepted_fraction else None
    rule = RuleRecord(
        max_error=max_error,
        confidence=0.95,
        tolerance=None,
        score="confidence",
        threshold=threshold,
    )
    metrics = AcceptanceMetrics(
        accepted_fraction=accepted_fraction,
        error_rate=error_rate,
        error_rate_lower_bound=lower_bound,
    )
    return DecisionOption(rule=rule, test_metrics=metrics)


def create_deployment(saved_option, *other_options):
    decision = DecisionSummary(
        options=[saved_option, *other_options],
        rule=saved_option.rule,
        test_metrics=saved_option.test_metrics,
    )
    return DeploymentRecord(decision=decision)


def create_reference(model):
    """Return the reference metrics of a run that was tested on the rows of `model`."""
    positive_rate = model.labels.mean()
    error = model.get_losses().estimate
    return ReferenceMetrics(
        row_count=len(model.labels),
        metrics={"error": error.mean, "cost": compute_goal_losses(model).score},
        margin=error.margin,
        baseline=BaselineRecord(probabilities=[1 - positive_rate, positive_rate]).to_json(),
        is_in_sample=False,
        rejection_message=None,
        target_columns=None,
        group_column=None,
        time_column=None,
        ece_bin_count=15,
    )


def evaluate_new_rows(model, run_model):
    reference = create_reference(run_model)
    evaluation = create_evaluation(
        model, model_name="model", are_new_rows=True, reference_metrics=reference
    )
    return compute_verdict(evaluation)


def get_codes(verdict):
    return [finding.code for finding in verdict.findings]


def test_lower_cost_is_shipped_despite_higher_error_and_teacher_mismatch():
    model = simulate_model(miss_cost=8, bias=1.8)
    evaluation = create_evaluation(model)
    baseline = evaluation.comparison_models[BASELINE]
    assert model.estimate_difference(baseline).lower_bound > 0

    verdict = compute_verdict(evaluation, run_findings=[MISMATCH])

    saving = 1 - compute_goal_losses(model).score / compute_goal_losses(baseline).score
    assert verdict.decision == SHIP
    assert f"with care: it costs {100 * saving:.1f}% less than the baseline" in verdict.headline
    assert [step.code for step in verdict.next_steps] == ["mismatch"]


def test_lower_error_is_not_shipped_if_a_constant_is_cheaper():
    model = simulate_model(miss_cost=40, offset=0, bias=-3)
    verdict = compute_verdict(create_evaluation(model))
    assert verdict.decision == DO_NOT_SHIP
    assert "saves nothing" in verdict.headline
    assert verdict.table.rows[-1][0] == "baseline (always 'yes')"


def test_costs_on_rows_of_one_label_are_undecided():
    model = simulate_model(miss_cost=5, offset=-30)
    verdict = compute_verdict(create_evaluation(model))
    assert verdict.decision == UNDECIDED
    assert "one_label" in get_codes(verdict)


def test_decision_under_costs_agrees_with_future_rows():
    generator = np.random.default_rng(0)
    savings_by_decision = {SHIP: [], UNDECIDED: [], DO_NOT_SHIP: []}
    for seed in range(120):
        settings = {
            "miss_cost": generator.choice([2, 5, 20, 100]),
            "offset": generator.choice([-4.5, -3, -1]),
            "signal": generator.choice([0, 0.7, 1.5]),
            "bias": generator.choice([-2, 0, 0, 1]),
        }
        row_count = generator.choice([300, 3000])
        model = simulate_model(row_count=row_count, seed=seed, **settings)
        decision = compute_verdict(create_evaluation(model)).decision

        future_model = simulate_model(row_count=30_000, seed=1000 + seed, **settings)
        baseline_cost = compute_goal_losses(score_baseline(future_model, None)).score
        saving = 1 - compute_goal_losses(future_model).score / baseline_cost
        savings_by_decision[decision].append(saving)

    assert len(savings_by_decision[SHIP]) > 15
    assert len(savings_by_decision[DO_NOT_SHIP]) > 15
    assert min(savings_by_decision[SHIP]) > 0
    assert max(savings_by_decision[DO_NOT_SHIP]) < 0.1


@pytest.mark.parametrize(
    ("miss_cost", "bias", "expected_decision"),
    [(None, -6, SHIP), (None, 4, UNDECIDED), (1.5, -6, DO_NOT_SHIP)],
)
def test_ranking_of_rare_class_is_always_credited(miss_cost, bias, expected_decision):
    model = simulate_model(miss_cost, bias=bias)
    evaluation = create_evaluation(model)
    assert model.estimate_difference(evaluation.comparison_models[BASELINE], "nll").lower_bound > 0

    verdict = compute_verdict(evaluation)

    assert verdict.decision == expected_decision
    assert "ranks 'yes' better than the baseline" in str(verdict)
    assert "not_above_baseline" not in get_codes(verdict)


@pytest.mark.parametrize(
    ("option", "expected_decision", "expected_text"),
    [
        (
            create_option(0.02, 0.6, 0.015, 0.01),
            SHIP,
            "accepts 60.0% of the test rows, of which 1.50%",
        ),
        (create_option(0.02, 0.01, 0, 0), SHIP, "but that is few rows"),
        (create_option(0.02, 0.6, 0.022, 0.015), UNDECIDED, "(2.20%) is above the limit of 2%"),
        (create_option(0.02, 0.6, None, 0), UNDECIDED, "cannot be measured"),
        (create_option(0.02, 0.6, 0.05, 0.04), DO_NOT_SHIP, "(5.00%) breaks the limit of 2%"),
        (create_option(0.02, 0), DO_NOT_SHIP, "it accepts nothing"),
    ],
)
def test_limit_is_judged_by_accepted_rows(option, expected_decision, expected_text):
    model = simulate_model(offset=0)
    verdict = compute_verdict(create_evaluation(model, deployment=create_deployment(option)))
    assert verdict.decision == expected_decision
    assert expected_text in verdict.headline


def test_limit_that_the_baseline_keeps_is_no_reason_to_ship():
    model = simulate_model(signal=0, offset=-4, bias=-2)
    deployment = create_deployment(create_option(0.1, 1, 0.02, 0.015))
    verdict = compute_verdict(create_evaluation(model, deployment=deployment))
    assert verdict.decision == DO_NOT_SHIP
    assert "not_above_baseline" in get_codes(verdict)


def test_lower_cost_is_shipped_with_care_if_nothing_is_accepted():
    deployment = create_deployment(create_option(0.001, 0), create_option(0.05, 0.4, 0.03, 0.02))
    verdict = compute_verdict(create_evaluation(simulate_model(10), deployment=deployment))
    assert verdict.decision == SHIP
    assert verdict.headline.endswith("but it accepts nothing.")
    assert "decision.max_error=0.05 it would accept 40%" in str(verdict)


@pytest.mark.parametrize(
    ("miss_cost", "signals", "expected_decision"),
    [
        (5, [4, 1.5, 1.5], SHIP),
        (5, [4, 4, -0.5], UNDECIDED),
        (None, [8, 1.5, 1.5], UNDECIDED),
    ],
)
def test_drift_is_tolerated_only_if_every_period_saves_cost(miss_cost, signals, expected_decision):
    model = simulate_model(miss_cost, offset=-1.5, signal=np.array(signals)[PERIOD_IDS])
    verdict = compute_verdict(create_evaluation(model, period_ids=PERIOD_IDS))
    assert "drift" in get_codes(verdict)
    assert verdict.decision == expected_decision


@pytest.mark.parametrize(("error_rate", "expected_decision"), [(0.02, SHIP), (0.09, UNDECIDED)])
def test_drift_is_tolerated_only_with_headroom_under_limit(error_rate, expected_decision):
    model = simulate_model(offset=0, signal=np.array([4, 1.5, 1.5])[PERIOD_IDS])
    deployment = create_deployment(create_option(0.1, 0.5, error_rate, error_rate - 0.01))
    evaluation = create_evaluation(
        model, period_ids=PERIOD_IDS, deployment=deployment, holdout=HoldoutRecord(drift_ratio=1.6)
    )
    assert compute_verdict(evaluation, run_findings=[DRIFT]).decision == expected_decision


@pytest.mark.parametrize("goal", ["cost", "limit"])
@pytest.mark.parametrize(
    ("drift_ratio", "expected_decision"), [(1.6, SHIP), (3.0, UNDECIDED), (None, UNDECIDED)]
)
def test_goal_must_hold_at_recorded_drift_ratio(goal, drift_ratio, expected_decision):
    """The cost is about half of the baseline's, and the accepted error half of the limit, in all tested periods."""
    evaluation = create_evaluation(simulate_model(1.2, offset=0))
    if goal == "limit":
        deployment = create_deployment(create_option(0.1, 0.5, 0.05, 0.04))
        evaluation = create_evaluation(simulate_model(offset=0), deployment=deployment)
    holdout = HoldoutRecord(drift_ratio=drift_ratio)
    evaluation = replace(evaluation, period_ids=PERIOD_IDS, holdout=holdout)
    assert compute_verdict(evaluation, run_findings=[DRIFT]).decision == expected_decision


def test_saving_under_drift_must_be_significant():
    model = simulate_model(1.2, offset=0)
    baseline_cost = compute_goal_losses(score_baseline(model, None)).score
    break_even_ratio = baseline_cost / compute_goal_losses(model).score
    evaluation = create_evaluation(
        model, holdout=HoldoutRecord(drift_ratio=0.99 * break_even_ratio)
    )
    assert compute_verdict(evaluation, run_findings=[DRIFT]).decision == UNDECIDED


@pytest.mark.parametrize("bias", [-9, 0])
@pytest.mark.parametrize("miss_cost", [None, 3])
def test_rarer_class_is_not_reported_as_improvement(miss_cost, bias):
    run_model = simulate_model(miss_cost, offset=-2, bias=bias)
    model = simulate_model(miss_cost, row_count=9000, offset=-2, bias=bias, seed=1)
    is_kept = (model.labels == 0) | (np.arange(9000) % 3 == 0)
    model = ScoredPredictions(
        model.prediction[torch.tensor(is_kept)], model.labels[is_kept], model.task
    )
    sentences = " ".join(evaluate_new_rows(model, run_model).sentences)
    assert "is lower, but these rows may only be easier" in sentences


def test_better_separation_is_reported_as_improvement():
    verdict = evaluate_new_rows(
        simulate_model(offset=0, signal=4), simulate_model(offset=0, seed=1)
    )
    assert "It has got better" in " ".join(verdict.sentences)


def test_higher_cost_than_in_run_is_shipped_while_it_saves():
    run_model = simulate_model(5, offset=-1.5, signal=4, seed=1)
    verdict = evaluate_new_rows(simulate_model(5, offset=-1.5), run_model)
    assert verdict.decision == SHIP
    assert verdict.headline.endswith("but it is worse than in its run.")
    assert verdict.table.rows[-1][0] == "model, on the run's test rows"


def test_text_has_one_row_per_model_and_three_next_steps():
    model = simulate_model(miss_cost=10)
    member = simulate_model(miss_cost=10, bias=0.3)
    comparison_models = {
        TEACHER: model,
        ONE_MEMBER: member,
        SINGLE_MODEL: member,
        BASELINE: score_baseline(model, None),
    }
    findings = [Finding("any", Severity.CARE, "A problem.", f"Fix {name}.") for name in "aabcd"]
    findings.append(Finding("worst", Severity.DOUBT, "A worse problem.", "Fix e.", "it is unclear"))
    evaluation = create_evaluation(model, comparison_models=comparison_models)

    lines = compute_verdict(evaluation, run_findings=findings).to_text(width=80).splitlines()

    assert lines[0] == "Undecided whether to ship this student: it is unclear."
    table_names = [line.split("  ")[0] for line in lines[3:8]]
    assert table_names == ["Model", "student", TEACHER, SINGLE_MODEL, "baseline (always 'yes')"]
    assert lines[4].count("±") == 2
    assert lines[9:] == [
        "Next steps:",
        "1. A worse problem. Fix e.",
        "2. A problem. Fix a.",
        "3. A problem. Fix b.",
    ]
    assert max(map(len, lines)) <= 80
