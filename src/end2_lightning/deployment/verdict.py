"""Combine the findings on a model into a verdict, and check the limits `gate.<metric>=LIMIT`."""

import math
import textwrap
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from end2_lightning.artifacts.run_directory import (
    DEPLOYMENT_COLUMNS,
    METRIC_COLUMNS,
    RunDirectory,
    select_saved_model_rows,
)
from end2_lightning.deployment.accuracy_checks import (
    check_accuracy,
    describe_passed_checks,
)
from end2_lightning.deployment.decision_checks import check_decision_rule
from end2_lightning.deployment.evaluation_result import EvaluationResult, load_evaluation_result
from end2_lightning.deployment.model_table import ModelTable, build_model_table
from end2_lightning.deployment.reliability_checks import check_reliability
from end2_lightning.deployment.stability_checks import check_temporal_stability, tolerates_drift
from end2_lightning.metrics.specs import is_higher_better, join_phrases
from end2_lightning.utils import console
from end2_lightning.utils.diagnostics import Finding, Severity
from end2_lightning.utils.errors import UserError, find_closest_match

SHIP = "ship"
UNDECIDED = "undecided"
DO_NOT_SHIP = "do not ship"

#: The decision and the template of the headline, by the maximum severity of the findings.
DECISIONS = {
    Severity.NOTE: (SHIP, "Ship this {model_name}: {passed_checks}."),
    Severity.CARE: (SHIP, "Ship this {model_name} with care: {passed_checks}, but {reasons}."),
    Severity.DOUBT: (UNDECIDED, "Undecided whether to ship this {model_name}: {reasons}."),
    Severity.STOP: (DO_NOT_SHIP, "Do not ship this {model_name}: {reasons}."),
}
MAX_HEADLINE_REASONS = 3
MAX_NEXT_STEPS = 3
#: The findings that compare a student with its ensemble. If the user has set a goal, they are only warnings.
FIDELITY_CODES = ("mismatch", "behind_teacher", "behind_members")


@dataclass(frozen=True)
class Verdict:
    """Whether a model can be shipped, and why.

    Attributes:
        decision: `SHIP`, `UNDECIDED` or `DO_NOT_SHIP`.
        headline: One sentence with the decision and its main reasons.
        findings: The findings, in order of descending severity.
        run_findings: Findings that the run has recorded. They are not among `sentences` or `warnings`.
        table: The comparison of the models, if the rows have labels.
    """

    decision: str
    headline: str
    findings: Sequence[Finding] = ()
    run_findings: Sequence[Finding] = ()
    table: ModelTable | None = None

    @property
    def max_severity(self) -> Severity:
        """The highest severity among `findings` and `run_findings`."""
        severities = [finding.severity for finding in (*self.findings, *self.run_findings)]
        return max(severities, default=Severity.NOTE)

    @property
    def sentences(self) -> list[str]:
        """The headline, followed by the texts of the notes."""
        notes = [str(finding) for finding in self.findings if finding.severity == Severity.NOTE]
        return [self.headline, *notes]

    @property
    def warnings(self) -> list[str]:
        """The texts of the `findings` that are more severe than a note."""
        return [str(finding) for finding in self.findings if finding.severity > Severity.NOTE]

    @property
    def next_steps(self) -> list[Finding]:
        """The `MAX_NEXT_STEPS` most severe findings, without those that repeat a remedy."""
        steps_by_hint: dict[str, Finding] = {}
        for finding in _sort_decisive_findings([*self.run_findings, *self.findings]):
            steps_by_hint.setdefault(finding.next_step or finding.sentence, finding)
        return list(steps_by_hint.values())[:MAX_NEXT_STEPS]

    def to_text(self, width: int | None = None) -> str:
        """Return the headline, the table or else the notes, and the next steps. Sentences wrap at `width`."""
        lines = [_wrap_text(self.headline, width)]
        if self.table is None:
            lines += [_wrap_text(note, width) for note in self.sentences[1:]]
        else:
            lines += ["", _wrap_text(self.table.caption, width)]
            lines.append(console.format_table([self.table.header, *self.table.rows]))

        if self.next_steps:
            lines += ["", "Next steps:"]
        for number, finding in enumerate(self.next_steps, 1):
            lines.append(_wrap_text(f"{number}. {finding}", width, indent="   "))
        return "\n".join(lines)

    def __str__(self) -> str:
        return self.to_text()


def _wrap_text(text: str, width: int | None, indent: str = "") -> str:
    if width is None:
        return text
    return textwrap.fill(text, width, subsequent_indent=indent, break_on_hyphens=False)


def _sort_decisive_findings(findings: Sequence[Finding]) -> list[Finding]:
    """Return the `findings` that affect the decision, in order of descending severity."""
    decisive_findings = [finding for finding in findings if finding.severity >= Severity.CARE]
    return sorted(decisive_findings, key=lambda finding: -finding.severity)


def _demote_finding(finding: Finding, is_drift_tolerated: bool) -> Finding:
    """Return `finding` as a warning if the user's goal outranks it, and otherwise unchanged."""
    if finding.code == "drift" and is_drift_tolerated:
        return replace(finding, severity=Severity.CARE, reason="the rows drift")
    if finding.code in FIDELITY_CODES:
        return replace(finding, severity=min(finding.severity, Severity.CARE))
    return finding


def get_run_warnings(run: RunDirectory) -> list[Finding]:
    """Return the recorded findings of `run` that affect its verdict."""
    return [finding for finding in run.record.findings if finding.severity >= Severity.CARE]


def compute_run_verdict(run: RunDirectory) -> Verdict:
    """Return the verdict on the model that `run` saved."""
    evaluation = load_evaluation_result(run)
    if evaluation is None:
        headline = "Do not ship: every student diverged, so no model was saved."
        return Verdict(DO_NOT_SHIP, headline, run_findings=get_run_warnings(run))

    findings = []
    if evaluation.get_metric("diverged") > 0:
        findings.append(
            Finding("diverged", Severity.STOP, "The saved student diverged.", reason="it diverged")
        )
    if run.record.student is None and run.record.deployment.is_empty:
        reason = "the run has only its outputs, and saved no model"
        findings.append(
            Finding("outputs_only", Severity.DOUBT, "The run saved no model.", reason=reason)
        )
    if evaluation.is_in_sample and evaluation.has_labels:
        message = "The teacher was fitted on the test rows."
        findings.append(
            Finding("in_sample", Severity.DOUBT, message, reason="the metrics are in-sample")
        )
    return compute_verdict(evaluation, run_findings=findings + get_run_warnings(run))


def compute_verdict(
    evaluation: EvaluationResult,
    extra_findings: Sequence[Finding] = (),
    run_findings: Sequence[Finding] = (),
) -> Verdict:
    """Run all checks on a model. The most severe findings determine the decision.

    Args:
        evaluation: The model's predictions and metrics.
        extra_findings: Further findings to list in the verdict.
        run_findings: Findings that affect the decision, but are not listed again.
    """
    findings = [
        *extra_findings,
        *check_accuracy(evaluation),
        *check_temporal_stability(evaluation),
        *check_decision_rule(evaluation),
        *check_reliability(evaluation),
    ]
    if evaluation.has_goal:
        is_drift_tolerated = tolerates_drift(evaluation)
        findings = [_demote_finding(finding, is_drift_tolerated) for finding in findings]
        # An earlier release recorded its finding `drift` without the ratio that the goal must withstand.
        is_drift_tolerated &= evaluation.holdout.drift_ratio is not None
        run_findings = [_demote_finding(finding, is_drift_tolerated) for finding in run_findings]
    findings.sort(key=lambda finding: -finding.severity)

    decisive_findings = _sort_decisive_findings([*run_findings, *findings])
    max_severity = max((finding.severity for finding in decisive_findings), default=Severity.NOTE)
    reasons = []
    for finding in decisive_findings:
        if finding.severity == max_severity and finding.reason not in reasons:
            reasons.append(finding.reason)

    decision, headline_template = DECISIONS[max_severity]
    headline = headline_template.format(
        model_name=evaluation.model_name,
        passed_checks=describe_passed_checks(evaluation) if decision == SHIP else "",
        reasons=join_phrases(reasons[:MAX_HEADLINE_REASONS]),
    )
    return Verdict(decision, headline, findings, run_findings, build_model_table(evaluation))


def check_gate_names(gates: Mapping[str, float]) -> None:
    """Raise a `UserError` if a key of `gates` is not a result column."""
    for name in gates:
        metric_name = name.removeprefix("val_").partition("/")[0]
        if metric_name in METRIC_COLUMNS or name in DEPLOYMENT_COLUMNS:
            continue
        suggestion = find_closest_match(name, (*METRIC_COLUMNS, *DEPLOYMENT_COLUMNS))
        raise UserError(
            f"gate.{name} is not a result column. Did you mean gate.{suggestion}?",
            code="unknown_metric",
        )


def check_gates(gates: Mapping[str, float], run: RunDirectory) -> Iterator[Finding]:
    """Yield a finding for each of the `gates` that the saved model of `run` fails. An unmeasured metric fails."""
    if not gates:
        return
    saved_rows = select_saved_model_rows(run.results, run.record.student)
    mean_metrics = saved_rows.mean(numeric_only=True)
    for name, limit in gates.items():
        value = mean_metrics.get(name, math.nan)
        value = run.record.deployment.tempered_metrics.get(name, value)
        if math.isnan(value):
            reason = f"gate.{name}={limit:g} fails, as this run did not measure that metric"
            if "ood_" in name:
                reason += " (it needs OOD rows: add data.ood)"
            yield Finding("gate_not_measured", Severity.STOP, f"{reason}.", reason=reason)
            continue

        has_failed = value < limit if is_higher_better(name) else value > limit
        if has_failed:
            reason = f"gate.{name}={limit:g} fails: {name} is {value:.4g}"
            yield Finding("gate_failed", Severity.STOP, f"{reason}.", reason=reason)


def describe_failed_gates(gates: Mapping[str, float], run: RunDirectory) -> str | None:
    """Return one line that lists the `gates` which `run` fails, or None if it passes all."""
    reasons = [finding.reason for finding in check_gates(gates, run)]
    if not reasons:
        return None
    return f"{'; '.join(reasons)}. The run's files are kept."
