"""`ampcheck same`: whether two stored runs gave the same losses, gradients and weights."""

import argparse
from pathlib import Path

from ampcheck.errors import UsageError
from ampcheck.gate.comparing import Numbers
from ampcheck.report import digest
from ampcheck.report.results import read_results


def add_arguments(parser: argparse.ArgumentParser) -> None:
    for name in ("first", "second"):
        parser.add_argument(name, type=Path, help="a results.json, or its folder")


def run(arguments: argparse.Namespace) -> int:
    runs = read_results(arguments.first), read_results(arguments.second)
    for path, one in zip((arguments.first, arguments.second), runs, strict=True):
        if not any(case.digests for case in one.cases):
            raise UsageError(f"{path} holds no numbers to compare. Run its cases again.")
    first, second = ({c.case: c for c in one.cases if c.verdict != "skip"} for one in runs)
    numbers = Numbers()
    for name in filter(second.__contains__, first):
        numbers.add(first[name], second[name])
    if not (numbers.same or numbers.changed):
        raise UsageError("the two runs have no trained case in common.")
    print(*numbers.lines(shown=len(first)), sep="\n")
    if alone := sorted(first.keys() ^ second.keys()):
        print(f"In only one run, and not compared: {digest.abridge(alone)}.")
    for fact in ("seed", "device"):
        if len(values := {str(getattr(one, fact)) for one in runs}) > 1:
            print(f"The runs differ in their {fact}: {' and '.join(sorted(values))}.")
    return int(bool(numbers.changed))
