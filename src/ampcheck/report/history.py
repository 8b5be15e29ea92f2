"""The store of past runs: one small file for each run or shard, in a folder for each commit.

Writers never share a file, so two stores merge by copying one into the other.
"""

import hashlib
import math
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from datetime import timedelta
from pathlib import Path
from statistics import median
from typing import get_args

import filelock

from ampcheck.checks.verdict import Outcome
from ampcheck.errors import SetupError, UsageError
from ampcheck.files import write_atomically
from ampcheck.report.digest import short_commit, worst_bound
from ampcheck.report.documents import dump_document, read_document
from ampcheck.report.results import Run, Status, status_of
from ampcheck.report.shards import final_results, missing_shards, parse_shard, start_time

OUTCOME_LETTERS = {outcome: outcome[0] for outcome in get_args(Outcome)}
_USUAL_RUNS = 10
_SHARDS_START_WITHIN = timedelta(hours=12)


@dataclass
class HistoryEntry:
    """One run or shard, with a column for each measure. None is a missing or non-finite value."""

    run_id: str
    started: str
    commit: str
    device: str
    paddle_version: str
    tier: str
    shard: str
    seed: int
    seconds: float
    scores: dict[str, float]
    cases: list[str]
    outcomes: str
    """One of OUTCOME_LETTERS for each case."""
    usage: list[float | None]
    case_seconds: list[float | None]
    errors: dict[str, list[float | None]]
    unfinished: str = ""
    has_judged: bool = False
    paddle_commit: str = ""
    jitter: int = 0
    reports: list[list[str]] = field(default_factory=list)
    """For each report that merged it with other entries, the file names of them all."""

    def __post_init__(self) -> None:
        start_time(self.started)
        missing_shards([self.shard])
        columns = [self.usage, self.case_seconds, *self.errors.values()]
        if {len(self.outcomes), *map(len, columns)} != {len(self.cases)}:
            raise ValueError("its columns differ in length")
        if not set(self.outcomes) <= set(OUTCOME_LETTERS.values()):
            raise ValueError("it holds an unknown outcome")
        # Migration: the first release did not store `has_judged`.
        self.has_judged |= "p" in self.outcomes or "f" in self.outcomes


Point = list[HistoryEntry]
"""One run in a trend: its only entry, or one for each of its shards."""


def outcomes_by_case(point: Point) -> dict[str, str]:
    return final_results(
        (case, outcome == OUTCOME_LETTERS["skip"], outcome)
        for entry in point
        for case, outcome in zip(entry.cases, entry.outcomes, strict=True)
    )


def last_tries(point: Point) -> Point:
    """Return the last entry of each shard, which differs from the first if it was repeated."""
    return list({entry.shard or entry.run_id: entry for entry in point}.values())


def is_whole(point: Point) -> bool:
    """Whether every shard is present and finished, and some case was judged."""
    has_stopped = any(entry.unfinished for entry in last_tries(point))
    has_judged = any(entry.has_judged for entry in point)
    return has_judged and not has_stopped and not missing_shards(entry.shard for entry in point)


def are_typical(points: Sequence[Point]) -> list[bool]:
    """Whether each run is whole, and has at least half the cases that are usual for its tier.

    A few cases chosen with `-k` are quick and have small errors, and would look like the best run.
    """
    sizes: dict[str, list[int]] = {}
    typical = []
    for point in points:
        earlier, size = sizes.setdefault(point[0].tier, []), len(outcomes_by_case(point))
        typical.append(is_whole(point) and 2 * size >= median(earlier[-_USUAL_RUNS:] or [0]))
        if is_whole(point):
            earlier.append(size)
    return typical


def point_status(point: Point) -> Status:
    letters = set(outcomes_by_case(point).values())
    has_failed = not letters.isdisjoint("fe")
    return status_of(has_failed=has_failed, is_whole=is_whole(point) and "i" not in letters)


def point_name(point: Point) -> str:
    """Return a text such as "commit 3fa9c1d07b, 2025-01-31 12:00"."""
    first = point[0]
    commit = f"commit {short_commit(first.commit)}, " if first.commit else "the run of "
    return f"{commit}{start_time(first.started):%Y-%m-%d %H:%M}"


def make_entry(run: Run, scores: dict[str, float]) -> HistoryEntry:
    cases = run.cases
    bounds = dict.fromkeys(bound for case in cases for bound in case.errors)
    return HistoryEntry(
        run_id=run.run_id,
        started=run.started,
        commit=run.commit,
        device=run.device,
        paddle_version=run.paddle_version,
        tier=run.tier,
        shard=run.shard,
        seed=run.seed,
        seconds=run.seconds,
        scores=dict(scores),
        cases=[case.case for case in cases],
        outcomes="".join(OUTCOME_LETTERS[case.verdict] for case in cases),
        usage=_column(worst_bound(case)[1] if case.usage else None for case in cases),
        case_seconds=_column(None if c.verdict == "skip" else c.seconds for c in cases),
        errors={bound: _column(case.errors.get(bound) for case in cases) for bound in bounds},
        unfinished=run.unfinished,
        has_judged=run.has_judged,
        paddle_commit=run.paddle_commit,
        jitter=run.jitter,
    )


def link(entries: Sequence[HistoryEntry]) -> None:
    """Mark these entries as one run, so that later reports do not mix its shards with others."""
    names = sorted(map(_file_name, entries))
    for entry in entries:
        entry.reports = [names] if len(names) > 1 else []


def record(store: Path, entry: HistoryEntry) -> None:
    """Add a run. Recording it again adds new scores and reports, and keeps those that it had."""
    commit = re.sub(r"[^\w-]", "_", entry.commit, flags=re.ASCII)[:64] or "unknown"
    path = store / commit / _file_name(entry)
    try:
        store.mkdir(parents=True, exist_ok=True)
        with filelock.FileLock(store / ".ampcheck.lock", timeout=120):
            if path.exists():
                stored = read_document(path, "history", HistoryEntry)
                entry.scores = stored.scores | entry.scores
                entry.reports += [names for names in stored.reports if names not in entry.reports]
            write_atomically(path, dump_document("history", entry))
    except OSError as error:
        raise SetupError(
            f"cannot add to the history in {store}: {error.strerror or error}. "
            "Choose a folder that you can write, or pass --no-record."
        ) from error


def read_earlier(
    store: Path, current: Sequence[HistoryEntry], limit: int
) -> tuple[list[Point], list[str]]:
    """Return up to `limit` earlier runs on the same device, oldest first, and any warnings.

    Runs with a jitter count as a device of their own.
    """
    ours = {_file_name(entry) for entry in current}
    cutoff = max(_stamp(entry) for entry in current)
    paths = {path.name: path for path in store.glob("*/[0-9]*.json")}
    entries, runs_read, warnings = list(current), 0.0, []
    for name in sorted(paths.keys() - ours, reverse=True):
        if name[: len(cutoff)] > cutoff:
            continue
        try:
            entry = read_document(paths[name], "history", HistoryEntry)
        except UsageError as error:
            warnings.append(f"Left out of the history: {error}")
            continue
        if (entry.device, bool(entry.jitter)) == (current[0].device, bool(current[0].jitter)):
            entries.append(entry)
            shards = parse_shard(entry.shard)[1] if entry.shard else 1
            runs_read += 1 / max([shards, *map(len, entry.reports)])
        if runs_read > limit + 1:  # the oldest may lack shards, and is then left out
            break
    points = sorted([*_as_reported(entries), *_from_lone_shards(entries)], key=_last_name)
    earlier = [point for point in points if not ours <= set(map(_file_name, point))]
    return earlier[-limit:], warnings


def _as_reported(entries: Sequence[HistoryEntry]) -> list[Point]:
    """Return a point for each report of several entries, unless another report replaces it."""
    by_name = {_file_name(entry): entry for entry in entries}

    def reports_of(some: Iterable[HistoryEntry]) -> list[Point]:
        reports = {tuple(names) for entry in some for names in entry.reports}
        return [[by_name[name] for name in names if name in by_name] for names in sorted(reports)]

    return [
        point
        for point in reports_of(entries)
        if point and not any(_replaces(other, point) for other in reports_of(point))
    ]


def _replaces(other: Point, point: Point) -> bool:
    """Of two reports that share an entry, the later or fuller one counts if it lacks no shard."""
    shards, own = ({entry.shard or entry.run_id for entry in side} for side in (other, point))
    return own <= shards and (_last_name(other), len(other)) > (_last_name(point), len(point))


def _from_lone_shards(entries: Sequence[HistoryEntry]) -> list[Point]:
    """Shards that were each reported alone are one run, if they started at about the same time."""
    points: list[Point] = []
    latest: dict[tuple[object, ...], Point] = {}
    for entry in sorted(entries, key=_file_name):
        point = latest.pop(_run_key(entry), [])
        if entry.reports:
            continue
        if (
            not point
            or any(other.shard == entry.shard for other in point)
            or start_time(entry.started) - start_time(point[0].started) > _SHARDS_START_WITHIN
        ):
            points.append(point := [])
        point.append(entry)
        latest[_run_key(entry)] = point
    return points


def _last_name(point: Point) -> str:
    return _file_name(point[-1])


def _run_key(entry: HistoryEntry) -> tuple[object, ...]:
    shards = entry.shard.partition("/")[2]
    return entry.commit, entry.paddle_version, entry.tier, entry.seed, entry.jitter, shards


def _stamp(entry: HistoryEntry) -> str:
    return f"{start_time(entry.started):%Y%m%dT%H%M%S%f}"


def _file_name(entry: HistoryEntry) -> str:
    """The name starts with the time, so the newest runs are found without opening the rest."""
    identity = repr((entry.run_id, entry.shard, entry.commit, entry.device)).encode()
    return f"{_stamp(entry)}-{hashlib.sha256(identity).hexdigest()[:12]}.json"


def _column(values: Iterable[float | None]) -> list[float | None]:
    return [float(f"{v:.4g}") if v is not None and math.isfinite(v) else None for v in values]
