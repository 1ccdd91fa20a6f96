"""The verdict and the gates, on simulated runs."""

import pytest
from simulated_runs import FIRST_RELEASE_RUN, write_simulated_run

from end2_lightning.artifacts.run_directory import RunDirectory
from end2_lightning.deployment.verdict import (
    DO_NOT_SHIP,
    SHIP,
    UNDECIDED,
    check_gate_names,
    check_gates,
    compute_run_verdict,
    describe_failed_gates,
)
from end2_lightning.utils.diagnostics import Finding, Severity, create_care_finding

STRESS_TEST_RECORD = {
    "deployment": {
        "false_alarms": 0.05,
        "stress": {"one column far out": 1.0, "columns shuffled": 0.4},
    },
}
ENSEMBLE_ONLY_RUN = {"noise_scales": {"student": None}, "record_fields": {"student": None}}
RARE_CLASS_RUN = {"signal_scale": 1, "offset": -3.5}
NEGLIGIBLE_NOISE_SCALES = {"ensemble": 1e-9, "student": 1e-9}
MISMATCH_MESSAGE = "The student does not match its teacher."


def compute_simulated_verdict(tmp_path, run_options):
    verdict = compute_run_verdict(write_simulated_run(tmp_path / "run", **run_options))
    assert "nan" not in str(verdict)
    return verdict


def compute_verdict_with_findings(tmp_path, *findings):
    record_fields = {"findings": [finding.to_json() for finding in findings]}
    return compute_simulated_verdict(tmp_path, {"record_fields": record_fields})


def assert_has_finding(verdict, code, expected_text):
    """Assert that a finding of `verdict` has the `code`, and `expected_text` in its message or its reason."""
    texts = []
    for finding in (*verdict.findings, *verdict.run_findings):
        if finding.code == code:
            texts.append(f"{finding} {finding.reason}")
    assert texts, str(verdict)
    assert expected_text in " ".join(texts)


@pytest.mark.parametrize(
    ("run_options", "model_name", "code", "expected_text"),
    [
        ({}, "student", "accuracy", "against the baseline (always"),
        ({"is_regression": True}, "student", "coverage", "95% intervals"),
        (
            {"record_fields": STRESS_TEST_RECORD},
            "student",
            "stress_test",
            "one column far out, 100%; columns shuffled, 40%",
        ),
        (
            {"student_results": {"ood_caught": 0.9}},
            "student",
            "flags",
            "90.0% of the 1,000 OOD rows",
        ),
        (ENSEMBLE_ONLY_RUN, "ensemble", "accuracy", "against one member"),
        ({"noise_scales": {"control": 0.15}}, "student", "level_with_control", "control"),
    ],
)
def test_verdict_is_ship_with_only_notes(tmp_path, run_options, model_name, code, expected_text):
    verdict = compute_simulated_verdict(tmp_path, run_options)
    assert verdict.decision == SHIP
    assert verdict.sentences[0].startswith(f"Ship this {model_name}:")
    assert not verdict.warnings
    assert_has_finding(verdict, code, expected_text)


@pytest.mark.parametrize(
    ("run_options", "code", "expected_text"),
    [
        (
            {"is_regression": True, "noise_scales": {"student": 0.3, "control": 0.01}},
            "behind_control",
            "RMSE",
        ),
        (
            {
                "noise_scales": {"ensemble": 2.0, "member": 4.0, "student": 2.0, "svm": 0.01},
                "row_count": 20_000,
            },
            "behind_character_svm",
            "error of the character SVM",
        ),
        (RARE_CLASS_RUN, "missed_class", "'<yes>'"),
        (RARE_CLASS_RUN, "beats_baseline_in_nll", "NLL"),
        ({"student_results": {"ood_caught": 0.1}}, "ood_unflagged", "OOD rows"),
        (
            {"student_results": {"ood_auroc_novelty": 0.99, "ood_auroc_knowledge": 0.04}},
            "backward_ranking",
            "0.04 by knowledge",
        ),
    ],
)
def test_verdict_is_ship_with_care(tmp_path, run_options, code, expected_text):
    verdict = compute_simulated_verdict(tmp_path, run_options)
    assert verdict.decision == SHIP
    assert verdict.headline.startswith("Ship this student with care")
    assert_has_finding(verdict, code, expected_text)


@pytest.mark.parametrize(
    ("run_options", "code", "expected_text"),
    [
        ({"row_count": 40, "noise_scales": NEGLIGIBLE_NOISE_SCALES}, "few_rows", "40 rows"),
        (
            {"row_count": 120, "noise_scales": NEGLIGIBLE_NOISE_SCALES},
            "behind_teacher",
            "labelled rows",
        ),
        ({"student_results": {"in_sample": 1}}, "in_sample", "in-sample"),
    ],
)
def test_verdict_is_undecided(tmp_path, run_options, code, expected_text):
    verdict = compute_simulated_verdict(tmp_path, run_options)
    assert verdict.decision == UNDECIDED
    assert verdict.headline.startswith("Undecided")
    assert_has_finding(verdict, code, expected_text)


@pytest.mark.parametrize(
    ("run_options", "code", "expected_text"),
    [
        ({"signal_scale": 0}, "not_above_baseline", "The teacher"),
        ({"noise_scales": {"student": 3}}, "behind_members", "every member"),
        (
            {"is_regression": True, "noise_scales": {"student": 0.6}},
            "behind_teacher",
            "RMSE is more than 10%",
        ),
        (
            {"student_results": {"ood_auroc_novelty": 0.3}},
            "backward_ranking",
            "Do not rely on is_ood",
        ),
        ({"student_results": {"diverged": 1}}, "diverged", "diverged"),
    ],
)
def test_verdict_is_do_not_ship(tmp_path, run_options, code, expected_text):
    verdict = compute_simulated_verdict(tmp_path, run_options)
    assert verdict.decision == DO_NOT_SHIP
    assert verdict.headline.startswith("Do not ship")
    assert_has_finding(verdict, code, expected_text)


def test_verdict_is_do_not_ship_without_saved_model(tmp_path):
    verdict = compute_simulated_verdict(tmp_path, {"noise_scales": {"student": None}})
    assert verdict.decision == DO_NOT_SHIP
    assert "no model was saved" in verdict.headline


def test_verdict_is_do_not_ship_on_legacy_mismatch_warning(tmp_path):
    record_fields = {"warnings": ["The student does not match its teacher: …"]}
    verdict = compute_simulated_verdict(tmp_path, {"record_fields": record_fields})
    assert verdict.decision == DO_NOT_SHIP
    assert "does not match its teacher" in verdict.headline


def test_verdict_ignores_run_finding_below_care_severity(tmp_path):
    verdict = compute_verdict_with_findings(
        tmp_path, Finding("notice", Severity.WARNING, MISMATCH_MESSAGE)
    )
    assert verdict.headline.startswith("Ship this student:")


def test_verdict_deduplicates_reasons_of_run_findings(tmp_path):
    first_finding = create_care_finding("first", MISMATCH_MESSAGE)
    second_finding = create_care_finding("second", "Another message.")
    verdict = compute_verdict_with_findings(tmp_path, first_finding, second_finding)
    assert verdict.headline.endswith(f"its teacher's, but {first_finding.reason}.")
    assert not verdict.warnings  # The run has already printed them.


def test_verdict_follows_most_severe_run_finding(tmp_path):
    care_finding = create_care_finding("minor", "A message.")
    stop_finding = Finding("mismatch", Severity.STOP, "Another message.", reason="it failed")
    verdict = compute_verdict_with_findings(tmp_path, care_finding, stop_finding)
    assert verdict.decision == "do not ship"
    assert verdict.headline == "Do not ship this student: it failed."


def test_verdict_without_labels_reports_only_fidelity(tmp_path):
    run = write_simulated_run(tmp_path / "run", student_results={"agreement_in": 0.99})
    run.config.evaluation.has_labels = False
    verdict = compute_run_verdict(run)
    assert verdict.decision == "undecided"
    assert_has_finding(verdict, "fidelity", "99.0%")
    assert "its error" not in str(verdict)


def test_verdict_supports_first_release_run():
    verdict = compute_run_verdict(RunDirectory(FIRST_RELEASE_RUN))
    assert verdict.decision == "do not ship"
    assert "6 test rows" in verdict.sentences[1]


@pytest.fixture
def run_with_poor_control(tmp_path):
    student_results = {"ood_caught": 0.7, "false_alarms": 0.05}
    return write_simulated_run(
        tmp_path / "run", noise_scales={"control": 5}, student_results=student_results
    )


def test_gates_apply_to_student_not_control(run_with_poor_control):
    student_error = run_with_poor_control.results["error"].iloc[-1]
    gates = {"error": student_error + 1e-6, "ood_caught": 0.6, "false_alarms": 0.06}
    check_gate_names(gates)
    assert describe_failed_gates(gates, run_with_poor_control) is None


def test_describe_failed_gates_lists_every_failure(run_with_poor_control):
    gates = {"ood_caught": 0.8, "false_alarms": 0.04, "ood_auroc_novelty": 0.5}
    description = describe_failed_gates(gates, run_with_poor_control)
    assert description.count("fails") == 3
    assert "data.ood" in description


def test_check_gates_distinguishes_failed_from_unmeasured(run_with_poor_control):
    findings = check_gates({"ood_caught": 0.8, "ood_auroc_novelty": 0.5}, run_with_poor_control)
    assert [finding.code for finding in findings] == ["gate_failed", "gate_not_measured"]
