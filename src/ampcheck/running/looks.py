"""Takes more noise samples where a verdict hangs on a floor, for cases and scripts alike."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from ampcheck import thresholds
from ampcheck.cases.orders import NoiseOrders
from ampcheck.checks.evidence import CLOSER_LOOK, Evidence
from ampcheck.checks.floors import rounds_its_loss
from ampcheck.checks.review import doubts
from ampcheck.record.trace import Trace
from ampcheck.running import replays

Look = Callable[[Sequence[int], int, int], Sequence[Trace]]
"""From steps, a number of draws and a seed, a noisy replay for each draw: none if that failed."""


@dataclass(frozen=True)
class Effort:
    """How many noisy passes the steps above their bound may get."""

    looks: int
    passes_a_look: int
    steps_a_look: int
    passes: int


FOR_CASES = Effort(
    looks=thresholds.CASE_LOOKS,
    passes_a_look=thresholds.CASE_PASSES_PER_LOOK,
    steps_a_look=thresholds.CASE_STEPS_PER_LOOK,
    passes=thresholds.CASE_LOOKS * thresholds.CASE_PASSES_PER_LOOK,
)
FOR_SCRIPTS = Effort(
    looks=thresholds.SCRIPT_LOOKS,
    passes_a_look=1,
    steps_a_look=thresholds.SCRIPT_PASSES,
    passes=thresholds.SCRIPT_PASSES,
)
"""A script cannot repeat a step, so each draw costs a whole run."""


def with_closer_looks(
    evidence: Evidence, steps: Sequence[int], look: Look, effort: Effort
) -> tuple[Evidence, set[str]]:
    """Look until no step is in doubt or the effort is spent. Also returns the doubts left."""
    looks, passes, has_seen_all = 0, 0, False
    while True:
        doubted = doubts(evidence)
        has_effort = looks < effort.looks and passes < effort.passes
        if "all steps" in doubted and not has_seen_all:
            at, draws, has_seen_all = steps, thresholds.DRAWS_AT_ALL_STEPS, True
        elif doubted.get("steps") and "all steps" not in doubted and has_effort:
            at = sorted(doubted["steps"][: effort.steps_a_look])
            draws = max(effort.passes_a_look // len(at), 1)
            looks, passes = looks + 1, passes + draws * len(at)
        else:
            return evidence, set(doubted)
        if not (closer := look(at, draws, 1 + len(evidence.closer))):
            reason = "a rerun with more noise failed, or did not repeat the first run's steps"
            unavailable = {**evidence.unavailable, CLOSER_LOOK: reason}
            return replace(evidence, unavailable=unavailable), set(doubted)
        evidence = replace(evidence, closer=(*evidence.closer, *closer))


def with_reruns(evidence: Evidence, rerun: Callable[[NoiseOrders, int], Trace | None]) -> Evidence:
    """The closer looks of a script. `rerun` takes the noise and the least number of steps."""
    raw = evidence.replay.role("raw") if evidence.replay else {}
    compared = {step for series in raw.values() for step in series.steps}
    steps = [step for step in evidence.trace.steps if step in compared]

    def look(at: Sequence[int], draws: int, first_seed: int) -> list[Trace]:
        runs = []
        for seed in range(first_seed, first_seed + draws):
            intent = evidence.run
            noise = replays.noise(
                evidence.trace, intent.dtype, steps, 1, seed, thresholds.CLOSER_STRENGTH
            )
            noise.in_loss = rounds_its_loss(evidence.trace, intent.level)
            if (run := rerun(noise, at[-1] + 1)) is None:
                return []
            runs.append(run)
        return runs

    return with_closer_looks(evidence, steps, look, FOR_SCRIPTS)[0]
