"""`ampcheck same`: says whether two stored runs gave the same losses, gradients and weights."""

import argparse
from collections.abc import Iterator
from pathlib import Path

from ampcheck.checks.outcome import conclude
from ampcheck.checks.verdict import Finding, Verdict
from ampcheck.gate.comparing import Numbers
from ampcheck.report import digest
from ampcheck.report.results import EXIT_STATUSES, Run, read_results


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "Exits with 0 if they agree, 1 if not, and 3 if not everything was compared."
    for name in ("first", "second"):
        parser.add_argument(name, type=Path, help="a results.json, or its folder")


def run(arguments: argparse.Namespace) -> int:
    paths = arguments.first, arguments.second
    runs = [read_results(path) for path in paths]
    first, second = ({case.case: case for case in stored.cases} for stored in runs)
    numbers = Numbers()
    for name in filter(second.__contains__, first):
        pair = first[name], second[name]
        has_crashed = any(case.verdict == "error" for case in pair)
        if has_crashed or all(case.digests for case in pair):
            numbers.add(*pair)
    compared = [*numbers.same, *numbers.changed]
    verdict = Verdict("same", "inconclusive", checks_run=compared)
    verdict.findings += [Finding("same", "changed", name) for name in numbers.changed]
    for path, stored in zip(paths, runs, strict=True):
        for gap in _gaps(stored, set(compared)):
            verdict.findings.append(Finding("same", "gap", f"{path} {gap}", inconclusive=True))
    conclude(verdict)

    print(*numbers.lines(shown=len(first)), sep="\n")
    for fact in ("seed", "jitter", "device"):
        if len(values := {str(getattr(stored, fact)) for stored in runs}) > 1:
            print(f"The runs differ in their {fact}: {' and '.join(sorted(values))}.")
    for finding in verdict.findings:
        if finding.inconclusive:
            print(f"Inconclusive: {finding.message}.")
    return EXIT_STATUSES[Run(run_id="same", cases=[verdict]).status]


def _gaps(stored: Run, compared: set[str]) -> Iterator[str]:
    if stored.unfinished:
        yield f"did not finish, as {stored.unfinished}. Run it again"
    uncompared = [case for case in stored.cases if case.case not in compared]
    if names := [case.case for case in uncompared if case.digests]:
        yield f"alone has numbers for {digest.abridge(names)}. Run the same cases on both sides"
    # No numbers are expected of ops, plain tests, or cases that a skip or a known bug stopped.
    expected = [c for c in uncompared if c.kind in ("case", "script") and c.verdict != "skip"]
    expected = [case for case in expected if case.verdict != "known-bug" or digest.was_judged(case)]
    if names := [case.case for case in expected if not case.digests]:
        yield f"holds no numbers for {digest.abridge(names)}. Run it again"
