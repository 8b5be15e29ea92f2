"""Gathers the content that the Markdown summary and the page share."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from ampcheck.cases.names import Renames
from ampcheck.report import history
from ampcheck.report.results import Run
from ampcheck.report.scores import Scores
from ampcheck.report.shards import in_order, merge_shards
from ampcheck.report.trends import Jump, Trends

_EARLIER_RUNS_SHOWN = 500


@dataclass
class Report:
    run: Run
    scores: Scores
    trends: Trends
    jumps: list[Jump]
    """The new jumps in error. `trends` also has the older ones."""
    warnings: list[str]


def gather(
    runs: Sequence[Run],
    scores: Scores,
    renames: Renames,
    store: Path | None = None,
    *,
    record: bool = True,
) -> Report:
    """Merge the shards, add them to the history in `store`, and compare with earlier runs."""
    shards = in_order(runs)
    run = merge_shards(shards)
    run.cases = [replace(case, log_dir=_below_results(case.log_dir)) for case in run.cases]
    warnings = [f"This run is not complete: {run.gap}."] if run.gap else []
    if run.patches:
        warnings.append(
            f"Paddle was patched with {', '.join(run.patches)}, so this run says nothing about "
            "Paddle as it is, and is kept out of the history."
        )
    warnings += run.warnings
    current = [
        history.make_entry(replace(shard, device=run.device), scores.percentages())
        for shard in shards
    ]
    history.link(current)
    earlier: list[history.Point] = []
    if store:
        for entry in current if record and not run.patches else []:
            history.record(store, entry)
        earlier, unreadable = history.read_earlier(store, current, _EARLIER_RUNS_SHOWN)
        warnings += unreadable[:3]
        if len(unreadable) > 3:
            warnings.append(f"Left out of the history: {len(unreadable) - 3} more files.")
    trends = Trends([*earlier, current], run.cases, renames.resolve)
    return Report(run, scores, trends, [jump for jump in trends.jumps if jump.is_new], warnings)


def _below_results(path: str) -> str:
    """Cut a log path to start at `runs/`, since the rest is specific to one machine."""
    return re.sub(r"^.*/(?=runs/[^/]+/logs(/|$))", "", path)
