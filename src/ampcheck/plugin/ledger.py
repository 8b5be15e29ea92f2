"""Verdicts gathered from pytest's reports: of every selected amp test, and of any that failed."""

import shlex
from typing import Any

import pytest

from ampcheck.checks.verdict import Finding, Verdict
from ampcheck.report import digest
from ampcheck.report.recording import NOT_REACHED
from ampcheck.report.results import verdict_from_json

_WORST_LAST = ("skip", "pass", "known-bug", "inconclusive", "fail", "error")


def severity(verdict: Verdict) -> int:
    return _WORST_LAST.index(verdict.verdict)


class Ledger:
    """A report's `amp` may have "verdicts", "facts" of the run, and the "selected" amp tests."""

    def __init__(self) -> None:
        self.facts: dict[str, Any] = {}
        self.selected: dict[str, dict[str, Any]] = {}
        """The fields of a blank Verdict, by the id of its test."""
        self._started: set[str] = set()
        self._verdicts: dict[str, list[Verdict]] = {}

    def note(self, report: pytest.TestReport | pytest.CollectReport) -> None:
        amp, test = getattr(report, "amp", {}), report.nodeid
        self.selected |= amp.get("selected", {})
        self.facts |= amp.get("facts", {})
        self._started.add(test)
        if "verdicts" in amp:
            self._verdicts[test] = [verdict_from_json(verdict) for verdict in amp["verdicts"]]
        known = self._verdicts.get(test, [])
        # An inconclusive verdict explains the failure of the report that carries it, and no other.
        causes = digest.problems(known) if "verdicts" in amp else digest.failures(known)
        if report.failed and not causes:
            self._verdicts[test] = [*known, self._failed(report, has_verdict=bool(known))]
        elif known or test not in self.selected:
            return
        elif report.skipped:
            reason = report.longrepr[2] if isinstance(report.longrepr, tuple) else "xfail"
            self._verdicts[test] = [self._skipped(test, reason.removeprefix("Skipped: "))]
        elif report.when == "call" and self.selected[test].get("kind") == "test":
            self._verdicts[test] = [Verdict(verdict="pass", **self.selected[test])]

    @property
    def open_tests(self) -> list[str]:
        return [test for test in self.selected if test not in self._verdicts]

    def verdicts(self, *, is_over: bool, was_stopped: bool = False) -> list[Verdict]:
        """One for each name. A test without a verdict is an error, unless a stop came first."""
        found = [verdict for verdicts in self._verdicts.values() for verdict in verdicts]
        for test in self.open_tests:
            if is_over and test in self._started:
                found.append(self._lost(test, "it gave no verdict"))
            else:
                unreached = self._lost if is_over and not was_stopped else self._skipped
                found.append(unreached(test, NOT_REACHED))
        found.sort(key=lambda verdict: (verdict.case, severity(verdict)))
        return list({verdict.case: verdict for verdict in found}.values())

    def _failed(
        self, report: pytest.TestReport | pytest.CollectReport, *, has_verdict: bool
    ) -> Verdict:
        test, text = report.nodeid, str(report.longrepr)
        blank = None if has_verdict else self.selected.get(test)
        if blank and blank.get("kind") != "test":
            return self._lost(test, text)
        crash = getattr(getattr(report.longrepr, "reprcrash", None), "message", "")
        headline = crash.partition("\n")[0]
        message = (
            text if text.startswith(headline.removeprefix("Failed: ")) else f"{headline}\n{text}"
        )
        return Verdict(
            verdict="fail" if report.when == "call" else "error",
            findings=[Finding("test", "failed", message)],
            **(blank or blank_of_test(test, test)),
        )

    def _lost(self, test: str, reason: str) -> Verdict:
        findings = [Finding("run", "unfinished", reason)]
        return Verdict(verdict="error", findings=findings, **self.selected[test])

    def _skipped(self, test: str, reason: str) -> Verdict:
        return Verdict(verdict="skip", notes=[reason], **self.selected[test])


def blank_of_test(name: str, nodeid: str) -> dict[str, Any]:
    return {"case": name, "kind": "test", "command": shlex.join(["pytest", nodeid])}
