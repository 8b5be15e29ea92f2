"""Turns pytest's reports into verdicts, for the plugin and for the gate."""

import shlex
from dataclasses import dataclass, field, replace

import pytest

from ampcheck.checks.outcome import conclude
from ampcheck.checks.verdict import Finding, Verdict
from ampcheck.report import digest
from ampcheck.report.documents import from_json, to_json
from ampcheck.report.recording import NOT_REACHED
from ampcheck.report.results import Run

PytestReport = pytest.TestReport | pytest.CollectReport


@dataclass
class Attachment:
    """What the plugin adds to a test's report, which xdist carries to its controller."""

    run: Run | None = None
    """The worker's run without its cases. Only a worker knows the device, for example."""
    selected: dict[str, Verdict] = field(default_factory=dict)
    """A blank verdict for each selected amp test, by the test's id."""
    verdicts: list[Verdict] = field(default_factory=list)
    """The verdicts that this test recorded."""


def attach(report: PytestReport, attachment: Attachment) -> None:
    vars(report)["amp"] = to_json(attachment)


def attachment_of(report: PytestReport) -> Attachment:
    return from_json(Attachment, getattr(report, "amp", {}))


def blank_verdict(item: pytest.Item) -> Verdict:
    """Return a verdict that only names a test which has no case."""
    return _blank_verdict(f"{item.path.name}::{item.name}", item.nodeid)


class VerdictCollector:
    """Collects the verdicts of every selected test, and of any other test that fails."""

    def __init__(self) -> None:
        self.selected: dict[str, Verdict] = {}
        """A blank verdict for each test that must give one, by the test's id."""
        self._started: set[str] = set()
        self._verdicts: dict[str, list[Verdict]] = {}

    def add(self, report: PytestReport) -> None:
        attachment, test = attachment_of(report), report.nodeid
        self.selected |= attachment.selected
        self._started.add(test)
        if attachment.verdicts:
            self._verdicts[test] = attachment.verdicts
        recorded = self._verdicts.get(test, [])
        # An inconclusive verdict explains the failure of the report that carries it, and no other.
        causes = digest.problems(recorded) if attachment.verdicts else digest.failures(recorded)
        if report.failed and not causes:
            own = None if recorded else self.selected.get(test)
            self._verdicts[test] = [*recorded, _failed(own or _blank_verdict(test, test), report)]
        elif recorded or test not in self.selected:
            return
        elif report.skipped:
            self._verdicts[test] = [_skipped(self.selected[test], _skip_reason(report))]
        elif report.when == "call" and self.selected[test].kind == "test":
            self._verdicts[test] = [conclude(replace(self.selected[test], checks_run=["test"]))]

    @property
    def pending_tests(self) -> list[str]:
        return [test for test in self.selected if test not in self._verdicts]

    def verdicts_of(
        self, test: str, *, has_ended: bool, was_stopped: bool = False
    ) -> list[Verdict]:
        """A test without a verdict is an error, unless the run may reach it or stopped first."""
        if test in self._verdicts:
            return self._verdicts[test]
        blank = self.selected[test]
        if has_ended and test in self._started:
            return [_unfinished(blank, "the test gave no verdict")]
        if has_ended and not was_stopped:
            return [_unfinished(blank, NOT_REACHED)]
        return [_skipped(blank, NOT_REACHED)]

    def verdicts(self, *, has_ended: bool, was_stopped: bool = False) -> list[Verdict]:
        """Return the worst verdict of each name, sorted by name."""
        verdicts = [
            verdict
            for test in (*self._verdicts, *self.pending_tests)
            for verdict in self.verdicts_of(test, has_ended=has_ended, was_stopped=was_stopped)
        ]
        verdicts.sort(key=lambda verdict: (verdict.case, digest.severity(verdict)))
        return list({verdict.case: verdict for verdict in verdicts}.values())


def _blank_verdict(name: str, test: str) -> Verdict:
    return Verdict(name, "skip", kind="test", command=shlex.join(["pytest", test]))


def _failed(blank: Verdict, report: PytestReport) -> Verdict:
    """Only the body of a plain test can fail. Any other failure is an error."""
    message = str(report.longrepr)
    crash = getattr(getattr(report.longrepr, "reprcrash", None), "message", "")
    headline = crash.partition("\n")[0]
    if not message.startswith(headline.removeprefix("Failed: ")):
        message = f"{headline}\n{message}"
    if blank.kind != "test" or report.when != "call":
        return _unfinished(blank, message)
    return conclude(replace(blank, findings=[Finding("test", "failed", message)]))


def _unfinished(blank: Verdict, reason: str) -> Verdict:
    return conclude(replace(blank, findings=[Finding("run", "unfinished", reason)]))


def _skipped(blank: Verdict, reason: str) -> Verdict:
    return conclude(replace(blank, notes=[]), skip_reason=reason)


def _skip_reason(report: PytestReport) -> str:
    if isinstance(report.longrepr, tuple):
        return report.longrepr[2].removeprefix("Skipped: ") or "no reason given"
    return "the test is expected to fail (xfail)"
