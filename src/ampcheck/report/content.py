"""Gathers what the Markdown summary and the page both say."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from ampcheck.report import digest, history
from ampcheck.report.names import Renames
from ampcheck.report.results import Run
from ampcheck.report.scores import Scores
from ampcheck.report.shards import in_order, merge_shards, missing_shards
from ampcheck.report.trends import Jump, Trends

_EARLIER_RUNS_SHOWN = 500


@dataclass
class Report:
    run: Run
    scores: Scores
    trends: Trends
    jumps: list[Jump]
    missing_shards: list[str]
    warnings: list[str]

    @property
    def status(self) -> str:
        """A run with a hole in it is never "passed", nor is one that trained nothing."""
        if digest.failures(self.run.cases):
            return "failed"
        if self.missing_shards or all(case.verdict == "skip" for case in self.run.cases):
            return "incomplete"
        return "passed"


def gather(
    runs: Sequence[Run],
    scores: Scores,
    renames: Renames,
    store: Path | None = None,
    *,
    record: bool = True,
) -> Report:
    """Merge the shards, and set them against the history in `store`, which gains them."""
    shards = in_order(runs)
    run, warnings = merge_shards(shards)
    if missing := missing_shards(shards):
        warnings.insert(
            0, f"No results from shard {digest.abridge(missing, 10)}: those cases are missing here."
        )
    current = [history.make_entry(shard, scores.percentages()) for shard in shards]
    earlier: list[history.Point] = []
    if store:
        for entry in current if record else []:
            history.record(store, entry)
        earlier, unreadable = history.read_earlier(store, current, _EARLIER_RUNS_SHOWN)
        warnings += unreadable[:3]
        if len(unreadable) > 3:
            warnings.append(f"Left out of the history: {len(unreadable) - 3} more files.")
    trends = Trends([*earlier, current], run.cases, renames.resolve)
    return Report(run, scores, trends, trends.jumps(), missing, warnings)
