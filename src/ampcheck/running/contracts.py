"""Runs the experiments of a `contracts` case, and gives each of them a verdict of its own."""

import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from ampcheck.cases.recipe import CONTRACT_MARK, RunSpec
from ampcheck.checks.outcome import conclude
from ampcheck.checks.verdict import Finding, Verdict
from ampcheck.launch import RankFailure
from ampcheck.record.trace import Trace
from ampcheck.running.runs import Runs

_MOST_LOST = 4


def verdict_of(name: str, cases: Sequence[Verdict], why_absent: str = "") -> Verdict:
    """One contract's verdict, from those of the cases that run all the experiments."""
    code, own = f"contracts/{name}", Verdict(f"contract-{name}", "pass", kind="test")
    if why_absent:
        return conclude(own, skip_reason=why_absent)
    for case in cases:
        found = [finding for finding in case.findings if finding.code == code]
        if case.verdict != "skip" and "contracts" not in case.checks_run:
            bugs = [finding.known_bug for finding in case.findings]
            bug = bugs[0] if bugs and all(bugs) else None
            message = f"{case.case} ran no experiment. Its own test says why"
            found.append(Finding("run", "no-evidence", message, known_bug=bug, inconclusive=True))
        own.findings += found
        own.command = case.command if found else own.command
        label = next((f" {finding.known_bug}" for finding in found if finding.known_bug), "")
        for key, result in case.results.items():
            experiment, _, claim = key.partition("|")
            if experiment == name and own.results.setdefault(claim, "right") == "right":
                own.results[claim] = result.replace(":", f"{label}:", 1)
    if any(code in case.checks_run for case in cases):
        own.checks_run.append(code)
    skipped = [case.notes[0] for case in cases if case.verdict == "skip" and not own.checks_run]
    return conclude(own, skip_reason=skipped[0] if skipped else "")


def train_with_contracts(runs: Runs, spec: RunSpec, logs: Path) -> Trace:
    """An experiment that hangs or kills the ranks costs only itself: they run again without it."""
    folder = logs
    while True:
        try:
            return runs.fresh(spec, folder)
        except RankFailure as failure:
            name = _unfinished_experiment(folder)
            if not name or len(spec.lost_contracts) == _MOST_LOST:
                raise
            spec = replace(spec, lost_contracts={**spec.lost_contracts, name: failure.summary})
            folder = logs / f"without-{name}"


def _unfinished_experiment(logs: Path) -> str | None:
    """That of the rank that got least far. One that raised alone has gone on without the others."""
    begun: list[list[str]] = [
        re.findall(f"{CONTRACT_MARK}([\\w-]+)", file.read_text(errors="replace"))
        for file in logs.glob("rank*.log")
    ]
    return min(begun, key=len)[-1] if begun and all(begun) else None
