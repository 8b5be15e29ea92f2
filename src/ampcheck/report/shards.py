"""Finds the results of a run's shards and merges them into one run."""

import dataclasses
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from datetime import datetime, timezone
from pathlib import Path
from typing import TypeVar

from ampcheck.errors import UsageError
from ampcheck.report.digest import abridge, failures
from ampcheck.report.results import RESULTS_FILE, Run

_MUST_AGREE = ("commit", "device", "paddle_version", "seed", "jitter", "patches")
_MUST_AGREE_IF_SHARDED = ("tier", "selection")
_MAY_BE_UNKNOWN = ("device", "paddle_version", "selection")  # if a run stopped early

Key = TypeVar("Key")
Value = TypeVar("Value")


def find_results(paths: Iterable[Path]) -> list[Path]:
    """Return the results files below each path, or the path itself if there are none."""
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
    """Return the runs oldest first, without duplicates."""
    unique = {(start_time(run.started), run.run_id, run.shard): run for run in runs}
    return [unique[key] for key in sorted(unique)]


def final_results(tries: Iterable[tuple[Key, bool, Value]]) -> dict[Key, Value]:
    """Merge (case, was skipped, result) triples, oldest first, from the shards of one run.

    The last result of a case counts, except that a skip never replaces a real result.
    """
    results: dict[Key, Value] = {}
    has_run: set[Key] = set()
    for case, was_skipped, result in tries:
        if not was_skipped:
            has_run.add(case)
        if not was_skipped or case not in has_run:
            results[case] = result
    return results


def merge_shards(shards: Sequence[Run]) -> Run:
    """Merge runs that are `in_order`. A missing or unfinished shard makes the run unfinished."""
    first = dataclasses.replace(shards[0])
    vars(first).update({fact: _agreed(fact, shards) for fact in _MUST_AGREE})
    for fact in _MUST_AGREE_IF_SHARDED:
        _agreed(fact, [shard for shard in shards if shard.shard])
    tries = [case for shard in shards for case in shard.cases]
    cases = final_results((case.case, case.verdict == "skip", case) for case in tries)
    superseded = [c for c in tries if c.verdict != "skip" and c is not cases[c.case]]
    warnings = list(dict.fromkeys(warning for shard in shards for warning in shard.warnings))
    if superseded:
        names = abridge([case.case for case in superseded])
        warnings.append(f"Ran more than once, and the latest result is shown: {names}.")
    if failed := failures(superseded):
        warnings.append(f"Failed in an earlier try: {abridge([case.case for case in failed])}.")
    return dataclasses.replace(
        first,
        tier=_distinct(shard.tier for shard in shards),
        launcher=_distinct(shard.launcher for shard in shards),
        shard=_distinct(sorted(shard.shard for shard in shards)),
        seconds=sum(shard.seconds for shard in shards),
        unfinished="; ".join(_reasons_unfinished(shards)),
        warnings=warnings,
        cases=list(cases.values()),
    )


def _agreed(fact: str, shards: Sequence[Run]) -> object:
    known = [shard for shard in shards if getattr(shard, fact) or fact not in _MAY_BE_UNKNOWN]
    values = {repr(getattr(shard, fact)): shard.run_id for shard in known}
    if len(values) > 1:
        which = ", ".join(f"{value} in run {run_id}" for value, run_id in values.items())
        raise UsageError(
            f"these results are not shards of one run: {fact} is {which}. "
            "Report them one at a time."
        )
    return getattr(known[0], fact) if known else ""


def _reasons_unfinished(shards: Sequence[Run]) -> Iterator[str]:
    if missing := missing_shards(shard.shard for shard in shards):
        yield f"there are no results from shard {abridge(missing, 10)}"
    for index, run in enumerate(shards):
        if run.unfinished and not any(_repeats(later, run) for later in shards[index + 1 :]):
            name = f"shard {run.shard}" if run.shard else f"run {run.run_id}"
            yield f"{name}: {run.unfinished}" if len(shards) > 1 else run.unfinished


def _repeats(later: Run, earlier: Run) -> bool:
    """Whether `later` is the same shard, and selected every case that `earlier` did."""
    names = {case.case for case in earlier.cases}
    is_same_part = later.shard == earlier.shard and bool(earlier.shard or names)
    return is_same_part and names <= {case.case for case in later.cases}


def missing_shards(shards: Iterable[str]) -> list[str]:
    """Return the labels of the absent shards, such as ["2/4"]."""
    present = {parse_shard(shard) for shard in shards if shard}
    counts = sorted({count for _, count in present})
    if len(counts) > 1:
        raise UsageError(
            f"these results were cut into {' and '.join(map(str, counts))} shards, so they are "
            "not of one run. Report them one at a time."
        )
    return [f"{i}/{n}" for n in counts for i in range(1, n + 1) if (i, n) not in present]


def parse_shard(text: str) -> tuple[int, int]:
    match = re.fullmatch(r"(\d{1,4})/(\d{1,4})", text.strip())
    if not match or not 1 <= int(match[1]) <= int(match[2]):
        raise UsageError(f"shard={text!r} must be I/N with I from 1 to N, such as 2/4.")
    return int(match[1]), int(match[2])


def _distinct(values: Iterable[str]) -> str:
    return " + ".join(dict.fromkeys(filter(None, values)))
