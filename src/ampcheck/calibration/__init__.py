"""Trains healthy cases on many seeds: to measure their errors, or to count false alarms."""

import itertools
import queue
import random
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path

from ampcheck.cases.case import Case
from ampcheck.cases.model_refs import ModelRef
from ampcheck.checks.verdict import Finding, Verdict
from ampcheck.known_bugs import due_in
from ampcheck.running.session import open_runner
from ampcheck.settings import Settings
from ampcheck.tolerances import table_name

FIRST_CALIBRATION_SEED = 1_000
FIRST_HOLDOUT_SEED = 1_000_000_000
_WITH_MEASURED_BOUNDS = (
    *("loss/mismatch", "loss/validation"),
    *("gradients/mismatch", "static/loss", "static/gradient"),
)
"""Findings that a tolerance which is too tight can cause. Any other means an unhealthy run."""

Trial = tuple[Case, int]


@dataclass(frozen=True)
class JudgedTrial:
    """A case that was trained on one seed, and its verdict."""

    case: Case
    seed: int
    verdict: Verdict

    @property
    def table(self) -> str:
        return table_name(self.case.dtype, self.case.level)

    @property
    def exact_findings(self) -> list[Finding]:
        findings = self.verdict.findings
        return [finding for finding in findings if finding.code not in _WITH_MEASURED_BOUNDS]


def healthy(cases: Iterable[Case], version: str) -> list[Case]:
    return [case for case in cases if not due_in(case, version)]


def calibration_trials(cases: Sequence[Case], seeds: int, offset: int = 0) -> list[Trial]:
    """Return every case, and at least `seeds` runs for each model and table, each on a new seed."""
    groups: dict[tuple[str, str], list[Case]] = defaultdict(list)
    for case in cases:
        groups[case.model, table_name(case.dtype, case.level)].append(case)
    chosen = (
        case for group in groups.values() for case in _repeated(group, max(seeds, len(group)))
    )
    return list(zip(chosen, itertools.count(FIRST_CALIBRATION_SEED + offset)))


def holdout_trials(cases: Sequence[Case], runs: int, offset: int = 0) -> list[Trial]:
    shuffled = random.Random(offset).sample(cases, len(cases))
    return list(zip(_repeated(shuffled, runs), itertools.count(FIRST_HOLDOUT_SEED + offset)))


def run_trials(
    trials: Sequence[Trial],
    settings: Settings,
    models: Mapping[str, ModelRef],
    folder: Path,
    jobs: int,
    on_done: Callable[[int], None],
    patches: tuple[str, ...] = (),
    preload: Sequence[str] = (),
) -> list[JudgedTrial]:
    """Judge each trial, `jobs` at a time. Ranks do the work, so threads are enough."""
    waiting: queue.SimpleQueue[Trial | None] = queue.SimpleQueue()
    for trial in (*trials, *[None] * jobs):
        waiting.put(trial)
    runs: list[JudgedTrial] = []
    stopping = False

    def work() -> None:
        with open_runner(settings, folder, preload=preload) as runner:
            runner.diagnose, runner.patches = False, patches
            while not stopping and (trial := waiting.get()):
                case, seed = trial
                runner.settings = replace(settings, seed=seed, chosen=settings.chosen | {"seed"})
                runner.log_root = folder / "logs" / f"seed{seed}"
                runs.append(JudgedTrial(case, seed, runner.judge(case, models[case.model])))
                on_done(len(runs))

    with ThreadPoolExecutor(jobs) as pool:
        try:
            for future in [pool.submit(work) for _ in range(min(jobs, len(trials)))]:
                future.result()
        finally:
            stopping = True
    return sorted(runs, key=lambda run: run.seed)


def _repeated(cases: Sequence[Case], count: int) -> Iterable[Case]:
    return itertools.islice(itertools.cycle(cases), count)
