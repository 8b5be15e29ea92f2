"""Finds the results of a run's shards and merges them into one run."""

import dataclasses
import os
import re
from collections.abc import Iterable, Sequence
from datetime import datetime, timezone
from pathlib import Path

from ampcheck.errors import UsageError
from ampcheck.report.digest import abridge, failures
from ampcheck.report.results import RESULTS_FILE, Run
from ampcheck.verdict import Verdict

_MUST_AGREE = ("commit", "device", "paddle_version", "seed")


def find_results(paths: Iterable[Path]) -> list[Path]:
    """Each path itself, or the results below it if it is a folder of shards' folders."""
    return [found for path in paths for found in _results_below(path) or [path]]


def _results_below(path: Path) -> list[Path]:
    found = []
    for folder, subfolders, _ in os.walk(path):
        subfolders.sort()
        for candidate in (Path(folder, RESULTS_FILE), Path(folder, "latest", RESULTS_FILE)):
            if os.path.isfile(candidate):
                found.append(candidate)
                subfolders.clear()
                break
    return found


def start_time(started: str) -> datetime:
    try:
        moment = datetime.fromisoformat(started.replace("Z", "+00:00"))
        return moment.replace(tzinfo=moment.tzinfo or timezone.utc).astimezone(timezone.utc)
    except (ValueError, OverflowError):
        raise UsageError(
            f"started={started!r} is not a time. Write it like 2025-01-31T12:00:00+00:00."
        ) from None


def in_order(runs: Iterable[Run]) -> list[Run]:
    """Oldest first, and each run once, however often it was named."""
    unique = {(start_time(run.started), run.run_id, run.shard): run for run in runs}
    return [unique[key] for key in sorted(unique)]


def merge_shards(shards: Sequence[Run]) -> tuple[Run, list[str]]:
    """Merge runs that are `in_order`. Also says which cases ran twice."""
    for fact in _MUST_AGREE:
        values = {getattr(shard, fact): shard.run_id for shard in shards}
        if len(values) > 1:
            which = ", ".join(f"{value!r} in run {run_id}" for value, run_id in values.items())
            raise UsageError(
                f"these results are not shards of one run: {fact} is {which}. "
                "Report them one at a time."
            )
    cases: dict[str, Verdict] = {}
    superseded = []
    for case in (case for shard in shards for case in shard.cases):
        if case.case in cases:
            superseded.append(cases[case.case])
        cases[case.case] = case
    merged = dataclasses.replace(
        shards[0],
        tier=_distinct(shard.tier for shard in shards),
        launcher=_distinct(shard.launcher for shard in shards),
        shard=_distinct(sorted(shard.shard for shard in shards)),
        seconds=sum(shard.seconds for shard in shards),
        cases=list(cases.values()),
    )
    warnings = []
    if superseded:
        names = abridge([case.case for case in superseded])
        warnings.append(f"Ran more than once, and the latest result is shown: {names}.")
    if failed := failures(superseded):
        warnings.append(f"Failed in an earlier try: {abridge([case.case for case in failed])}.")
    return merged, warnings


def missing_shards(shards: Iterable[Run]) -> list[str]:
    """Such as ["2/4"]."""
    present = {_parse_shard(shard.shard) for shard in shards if shard.shard}
    counts = sorted({count for _, count in present})
    if len(counts) > 1:
        raise UsageError(
            f"these results were cut into {' and '.join(map(str, counts))} shards, so they are "
            "not of one run. Report them one at a time."
        )
    return [f"{i}/{n}" for n in counts for i in range(1, n + 1) if (i, n) not in present]


def _parse_shard(text: str) -> tuple[int, int]:
    match = re.fullmatch(r"(\d{1,4})/(\d{1,4})", text)
    if not match or not 1 <= int(match[1]) <= int(match[2]):
        raise UsageError(f"shard={text!r} is not a shard. Write it like 2/4, counting from 1.")
    return int(match[1]), int(match[2])


def _distinct(values: Iterable[str]) -> str:
    return " + ".join(dict.fromkeys(filter(None, values)))
