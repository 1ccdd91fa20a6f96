"""Findings: the notes, warnings and failed gates that a run reports about its data, configuration or model."""

import os
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from enum import IntEnum
from functools import partial
from pathlib import Path
from typing import Annotated

from end2_lightning.utils import console
from end2_lightning.utils.stored_names import StoredAs, deserialize_record, serialize_record

PACKAGE_PREFIX = f"{Path(__file__).parents[1]}{os.sep}"


class Severity(IntEnum):
    """The severity of a finding. The highest one from `CARE` upwards determines the verdict."""

    NOTE = 0  # informational
    WARNING = 1  # needs the user's attention, but does not affect the verdict
    CARE = 2  # the model can be deployed if the user accepts the finding
    DOUBT = 3  # the evaluation is inconclusive
    STOP = 4  # the model should not be deployed


@dataclass(frozen=True)
class Finding:
    """One diagnostic of a run. Programs should branch on `code` and `severity`, as the texts may change.

    >>> print(Finding("lone_class", Severity.WARNING, "The class 'b' has one row.", "Add more rows."))
    The class 'b' has one row. Add more rows.

    Attributes:
        code: A stable identifier.
        severity: Its effect on the verdict.
        sentence: The message.
        next_step: The recommended action, if there is one.
        reason: The clause that refers to this finding in the first sentence of the verdict.
    """

    code: Annotated[str, StoredAs("code")]
    severity: Annotated[Severity, StoredAs("severity")]
    sentence: Annotated[str, StoredAs("sentence")]
    next_step: Annotated[str, StoredAs("next_step")] = ""
    reason: Annotated[str, StoredAs("reason")] = ""

    def __str__(self) -> str:
        return f"{self.sentence} {self.next_step}".strip()

    def to_json(self) -> dict[str, str]:
        """Return the fields by their stored names, with the severity as its lowercase name."""
        fields = serialize_record(self)
        fields["severity"] = self.severity.name.lower()
        return fields

    @classmethod
    def from_json(cls, fields: Mapping[str, str]) -> Finding:
        """Build a finding from the `fields` that `to_json` returned."""
        severity = Severity[fields["severity"].upper()]
        return deserialize_record(cls, {**fields, "severity": severity})


class EnD2Warning(UserWarning):
    """The warning category under which a `Finding` reaches a Python program.

    The message starts with the finding's code, so `warnings.filterwarnings("ignore", CODE, EnD2Warning)` selects it.

    >>> print(EnD2Warning(Finding("lone_class", Severity.WARNING, "The class 'b' has one row.")))
    lone_class: The class 'b' has one row.

    Attributes:
        code: A stable identifier, such as `"column_left_out"`.
        finding: The finding, with its `severity`, `sentence` and `next_step`.
    """

    def __init__(self, finding: Finding) -> None:
        super().__init__(finding)
        self.finding = finding
        self.code = finding.code

    def __str__(self) -> str:
        return f"{self.code}: {self.finding}"


def _issue_python_warning(finding: Finding) -> None:
    warnings.warn(EnD2Warning(finding), stacklevel=2, skip_file_prefixes=(PACKAGE_PREFIX,))


def _print_finding(printed_warnings: set[str], finding: Finding) -> None:
    message = str(finding)
    if finding.severity == Severity.NOTE:
        console.print_message(message)
    elif message not in printed_warnings:
        printed_warnings.add(message)
        console.print_warning(message)


def _ignore_finding(finding: Finding) -> None:
    pass


FindingHandler = Callable[[Finding], None]

_handler: ContextVar[FindingHandler] = ContextVar("handler", default=_issue_python_warning)
_collected_findings: ContextVar[list[Finding] | None] = ContextVar(
    "collected_findings", default=None
)


@contextmanager
def collect_findings() -> Iterator[list[Finding]]:
    """Yield a list to which each finding that is emitted inside the block is appended."""
    findings: list[Finding] = []
    token = _collected_findings.set(findings)
    try:
        yield findings
    finally:
        _collected_findings.reset(token)


@contextmanager
def _use_handler(handler: FindingHandler) -> Iterator[None]:
    token = _handler.set(handler)
    try:
        yield
    finally:
        _handler.reset(token)


@contextmanager
def print_findings() -> Iterator[None]:
    """Print the block's findings: notes to standard output, and each distinct warning to standard error."""
    printed_warnings: set[str] = set()
    with _use_handler(partial(_print_finding, printed_warnings)):
        yield


@contextmanager
def suppress_findings() -> Iterator[None]:
    """Discard the block's findings, and disable `console.print_message`. Other threads are not affected."""
    with _use_handler(_ignore_finding), console.suppress_messages(), collect_findings():
        yield


def emit_finding(finding: Finding) -> None:
    """Report `finding` as an `EnD2Warning`, or as a printed line inside `print_findings`."""
    handler = _handler.get()
    handler(finding)

    findings = _collected_findings.get()
    if findings is not None:
        findings.append(finding)


def emit_note(code: str, message: str, next_step: str = "") -> None:
    """Emit a finding of severity `NOTE`, with that `code`, `message` and `next_step`."""
    emit_finding(Finding(code, Severity.NOTE, message, next_step))


def emit_warning(code: str, message: str, next_step: str = "") -> None:
    """Emit a finding of severity `WARNING`, with that `code`, `message` and `next_step`."""
    emit_finding(Finding(code, Severity.WARNING, message, next_step))


def create_care_finding(code: str, message: str, next_step: str = "") -> Finding:
    """Return a finding of severity `CARE`, with that `code`, `message` and `next_step`. It is not emitted."""
    return Finding(code, Severity.CARE, message, next_step, reason="the run gave a warning")
