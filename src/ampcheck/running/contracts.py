"""An experiment that hangs or kills the ranks costs only itself: the case runs again without it."""

import re
from dataclasses import replace
from pathlib import Path

from ampcheck.cases.recipe import CONTRACT_MARK, RunSpec
from ampcheck.launch import RankFailure
from ampcheck.record.trace import Trace
from ampcheck.running.runs import Runs

_MOST_LOST = 4


def train_with_contracts(runs: Runs, spec: RunSpec, logs: Path) -> Trace:
    folder = logs
    while True:
        try:
            return runs.fresh(spec, folder)
        except RankFailure as failure:
            name = _unfinished_experiment(folder)
            if not name or len(spec.lost_contracts) == _MOST_LOST:
                raise
            spec = replace(spec, lost_contracts={**spec.lost_contracts, name: failure.summary})
            folder = logs / f"without-{name}"


def _unfinished_experiment(logs: Path) -> str | None:
    """That of the rank that got least far. One that raised alone has gone on without the others."""
    begun: list[list[str]] = [
        re.findall(f"{CONTRACT_MARK}([\\w-]+)", file.read_text(errors="replace"))
        for file in logs.glob("rank*.log")
    ]
    return min(begun, key=len)[-1] if begun and all(begun) else None
