#!/usr/bin/env python3
"""Launch a small job many times; fail on any hang, flake, or growth in what a launch uses."""

import argparse
import dataclasses
import os
import statistics
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

from ampcheck.errors import AmpcheckError
from ampcheck.launch import DEVICES, LAUNCHERS, Job, Launcher, open_launcher, trial

WARM_UP_LAUNCHES = 10
# Python takes memory a megabyte at a time. Over 2,000 launches this is a kilobyte each.
ALLOWED_GROWTH = {"memory_kb": 2048}


@dataclasses.dataclass(frozen=True)
class Usage:
    """The resources that this process and its descendants hold between launches."""

    memory_kb: int
    descriptors: int
    processes: int
    temporary_files: int


def measure(temporary: Path) -> Usage:
    folders = [Path("/proc", str(pid)) for pid in process_tree(os.getpid())]
    statuses = [(folder / "status").read_text() for folder in folders]
    return Usage(
        sum(int((s.partition("RssAnon:")[2] or "0").split()[0]) for s in statuses),
        sum(len(os.listdir(folder / "fd")) for folder in folders),
        len(folders),
        len(list(temporary.rglob("*"))),
    )


def process_tree(pid: int) -> list[int]:
    lists = Path(f"/proc/{pid}/task").glob("*/children")
    children = [int(child) for path in lists for child in path.read_text().split()]
    return [pid, *(member for child in children for member in process_tree(child))]


def growth(before: Usage, after: Usage) -> list[str]:
    return [
        f"{name} grew from {value} to {getattr(after, name)}"
        for name, value in dataclasses.asdict(before).items()
        if getattr(after, name) > value + ALLOWED_GROWTH.get(name, 0)
    ]


def soak(launcher: Launcher, job: Job, launches: int, temporary: Path) -> list[str]:
    """Print the figures, and return the problems."""
    for _ in range(min(WARM_UP_LAUNCHES, launches)):
        launcher.run(job)
    before = measure(temporary)
    problems, seconds = [], []
    for number in range(1, launches + 1):
        start = time.monotonic()
        try:
            if (results := launcher.run(job)) != trial.expected_results(job.ranks):
                problems.append(f"launch {number} gave {results}")
        except AmpcheckError as error:
            problems.append(f"launch {number}: {error}")
        seconds.append(time.monotonic() - start)
    after = measure(temporary)
    print(f"{launches} launches of {job.ranks} ranks, {len(problems)} failed")
    print(f"seconds a launch: median {statistics.median(seconds):.3f}, most {max(seconds):.3f}")
    print(f"before: {before}\nafter:  {after}")
    return problems + growth(before, after)


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--launches", type=int, default=2000)
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--device", choices=DEVICES, default="auto")
    parser.add_argument("--launcher", choices=LAUNCHERS)
    arguments = parser.parse_args(argv)
    if arguments.launches < 1:
        parser.error("--launches must be at least 1")
    with tempfile.TemporaryDirectory() as folder:
        os.environ["TMPDIR"] = folder  # so that the ranks' files are counted, and only theirs
        job = Job(trial.TARGET, None, arguments.ranks, Path(folder, "logs"))
        try:
            with open_launcher(arguments.device, arguments.launcher) as launcher:
                problems = soak(launcher, job, arguments.launches, Path(folder))
        except AmpcheckError as error:
            parser.exit(2, f"{error}\n")
    print("\n".join(problems) or "no hang, flake or growth")
    return 1 if problems else 0


if __name__ == "__main__":
    sys.exit(main())
