"""What the doctor concludes. A check is found, passed or not checked; the last is never shown as a pass."""

from dataclasses import dataclass, field
from typing import Any, Literal


class DoctorError(Exception):
    """The examination cannot go on. The message tells the user what to do."""


class Inconclusive(Exception):
    """One check cannot be made. The message says why."""


@dataclass(frozen=True)
class Finding:
    id: str
    severity: Literal["wrong-answers", "slow", "note"]
    summary: str
    fix: str
    measurement: dict[str, Any]
    seconds: float | None = None  # the time that the problem has cost, where a log shows that


@dataclass(frozen=True)
class Passed:
    id: str
    summary: str
    measurement: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class NotChecked:
    id: str
    reason: str


Outcome = Finding | Passed | NotChecked


@dataclass
class Report:
    findings: list[Finding] = field(default_factory=list)
    passed: list[Passed] = field(default_factory=list)
    not_checked: list[NotChecked] = field(default_factory=list)

    def add(self, outcome: Outcome) -> None:
        if isinstance(outcome, Finding):
            self.findings.append(outcome)
            self.findings.sort(key=lambda finding: -(finding.seconds or 0))
        elif isinstance(outcome, Passed):
            self.passed.append(outcome)
        else:
            self.not_checked.append(outcome)

    def finding(self, check: str) -> Finding | None:
        return next((finding for finding in self.findings if finding.id == check), None)

    def has_passed(self, check: str) -> bool:
        return any(passed.id == check for passed in self.passed)
