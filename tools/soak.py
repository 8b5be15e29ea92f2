#!/usr/bin/env python3
"""Launches a small job many times, and fails on a hang, a wrong result or a resource leak."""

import argparse
import dataclasses
import os
import statistics
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

import psutil

from ampcheck.errors import AmpcheckError
from ampcheck.launch import Job, Launcher, open_launcher, trial
from ampcheck.options import add_options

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
    processes = [psutil.Process(), *psutil.Process().children(recursive=True)]
    memories = [process.memory_info() for process in processes]
    return Usage(
        sum(memory.rss - memory.shared for memory in memories) // 1024,
        sum(process.num_fds() for process in processes),
        len(processes),
        len(list(temporary.rglob("*"))),
    )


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
    add_options(parser.add_argument, ["device", "launcher"])
    arguments = parser.parse_args(argv)
    if arguments.launches < 1:
        parser.error("--launches must be at least 1")
    with tempfile.TemporaryDirectory() as folder:
        os.environ["TMPDIR"] = folder  # so that the ranks' files are counted, and only theirs
        job = Job(trial.TARGET, None, arguments.ranks, Path(folder, "logs"))
        try:
            with open_launcher(arguments.device or "auto", arguments.launcher) as launcher:
                problems = soak(launcher, job, arguments.launches, Path(folder))
        except AmpcheckError as error:
            parser.exit(2, f"{error}\n")
    print("\n".join(problems) or "no hang, flake or growth")
    return 1 if problems else 0


if __name__ == "__main__":
    sys.exit(main())
