"""`ampcheck curve`: prints the loss curve of a training log."""

import argparse
import sys
from pathlib import Path

from ampcheck.logs.curve import Curve
from ampcheck.logs.names import Selection
from ampcheck.logs.reader import read_curve
from ampcheck.text import notify

SELECTION_OPTIONS = {
    "column": ("NAME", "the column, key, tag or W&B run that holds the loss"),
    "pattern": ("REGEX", "what the lines look like, with the groups (?P<step>..) and (?P<loss>..)"),
    "case": ("NAME", "the case to read from the suite's own results"),
    "step": ("NAME", "the counter or column that counts training steps"),
    "restart": ("epoch|run", "what starts where steps go back and the log names no new epoch"),
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "file", type=Path, metavar="FILE", help="a log, an export, a launch's log folder, or -"
    )
    for name, (metavar, summary) in SELECTION_OPTIONS.items():
        parser.add_argument(f"--{name}", metavar=metavar, help=summary)


def run(arguments: argparse.Namespace) -> int:
    selection = Selection(**{name: getattr(arguments, name) for name in SELECTION_OPTIONS})
    curve = read_with_notices(arguments.file, selection)
    print("step,loss")
    sys.stdout.writelines(f"{step},{loss!r}\n" for step, loss in curve)
    return 0


def read_with_notices(path: Path, selection: Selection) -> Curve:
    curve = read_curve(path, selection)
    for notice in curve.notices:
        notify(f"notice: {path}: {notice}")
    return curve
