"""The verdict of every selected case, gathered from pytest's reports, whatever became of it."""

from typing import Any

import pytest

from ampcheck.report.results import verdict_from_json
from ampcheck.verdict import Finding, Verdict

_WORST_LAST = ("skip", "pass", "known-bug", "fail", "error")


class Ledger:
    """A report's `amp` may have a "verdict", "facts" of the run, and the "selected" cases."""

    def __init__(self) -> None:
        self.facts: dict[str, str] = {}
        self._selected: dict[str, dict[str, Any]] = {}
        self._verdicts: dict[str, Verdict] = {}

    def note(self, report: pytest.TestReport) -> None:
        """A case counts as an error from its start until its verdict arrives."""
        amp, test = getattr(report, "amp", {}), report.nodeid
        self._selected |= amp.get("selected", {})
        self.facts |= amp.get("facts", {})
        if "verdict" in amp:
            self._verdicts[test] = verdict_from_json(amp["verdict"])
        elif test not in self._selected or report.when == "teardown":
            return
        elif report.skipped:
            reason = report.longrepr[2] if isinstance(report.longrepr, tuple) else "xfail"
            self._verdicts[test] = self._skipped(test, reason.removeprefix("Skipped: "))
        else:
            self._verdicts[test] = self._lost(test, report.longreprtext or "it gave no verdict")

    def verdicts(self, was_stopped: bool) -> list[Verdict]:
        """One for each name. A case that never started is an error, unless the run was stopped."""
        found = dict(self._verdicts)
        for test in self._selected.keys() - found.keys():
            unreached = self._skipped if was_stopped else self._lost
            found[test] = unreached(test, "the run ended early")
        ordered = sorted(found.values(), key=lambda v: (v.case, _WORST_LAST.index(v.verdict)))
        return list({verdict.case: verdict for verdict in ordered}.values())

    def _lost(self, test: str, reason: str) -> Verdict:
        findings = [Finding("run", "unfinished", reason)]
        return Verdict(verdict="error", findings=findings, **self._selected[test])

    def _skipped(self, test: str, reason: str) -> Verdict:
        return Verdict(verdict="skip", notes=[reason], **self._selected[test])
