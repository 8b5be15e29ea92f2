"""One interface to the runs that a training is compared with, for cases and scripts alike."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import ClassVar

from ampcheck import thresholds
from ampcheck.cases.description import RunDescription
from ampcheck.checks.evidence import EXTRA_SAMPLES, PINNED_REPLAY, Evidence, Pinned, given
from ampcheck.checks.review import sample_requests
from ampcheck.checks.verdict import Verdict
from ampcheck.record.trace import Trace


@dataclass(frozen=True)
class SampleBudget:
    """Limits the extra noise samples for steps whose error is above its bound."""

    passes: int
    rounds: int
    """The passes are split into launches, so that most runs can stop after the first."""
    passes_per_round: int
    steps_per_round: int | None = None


class References(ABC):
    """Trains the fp32 references of one run. The costly ones are made only on request."""

    budget: ClassVar[SampleBudget]
    run: RunDescription

    @abstractmethod
    def first_evidence(self) -> Evidence:
        """Return the run's trace, with its fp32 replay, one noisy replay and any twins."""

    def corrected(self, evidence: Evidence, verdict: Verdict) -> Evidence | None:
        """Return new first evidence if `verdict` came from references that do not fit the run."""
        return None

    @abstractmethod
    def noisy_replays(
        self, evidence: Evidence, steps: Sequence[int], draws: int, seed: int
    ) -> list[Trace]:
        """Return `draws` replays with stronger noise at these steps, or none if that failed."""

    def noisy_baseline(self, evidence: Evidence, draw: int, strength: float) -> Trace | None:
        """Return a whole fp32 training under noise, or None if the run has no baseline."""
        return None

    @abstractmethod
    def pinned(self, evidence: Evidence) -> Pinned | str | None:
        """Return replays whose layers give the run's own outputs, or why they failed.

        Return None for a kind of run that cannot be pinned.
        """


def add_requested_samples(evidence: Evidence, references: References) -> Evidence:
    """Add the references that the checks request before they judge."""
    evidence, requested = _with_noisy_replays(evidence, references)
    if "curve" in requested:
        # A step that is still above its bound fails the run, whatever the loss curve does.
        has_failed = bool(requested & {"steps", "all steps"})
        evidence = _with_noisy_baselines(evidence, references, may_add_stronger=not has_failed)
    pinned = references.pinned(evidence) if "pinned" in requested else None
    if isinstance(pinned, str):
        return _without(evidence, PINNED_REPLAY, pinned)
    return replace(evidence, pinned=pinned)


def _without(evidence: Evidence, missing: str, reason: str) -> Evidence:
    return replace(evidence, unavailable={**evidence.unavailable, missing: reason})


def _with_noisy_replays(evidence: Evidence, references: References) -> tuple[Evidence, set[str]]:
    """Sample until no check asks for more or the budget is spent. Also return the open requests."""
    budget, rounds, passes, whole_draws = references.budget, 0, 0, 0
    while True:
        requested = sample_requests(evidence)
        has_budget = rounds < budget.rounds and passes < budget.passes
        if "all steps" in requested and whole_draws < thresholds.DRAWS_AT_ALL_STEPS:
            raw = given(evidence.replay).role("raw").values()
            steps = sorted({step for series in raw for step in series.steps})
            draws = min(thresholds.DRAWS_AT_ALL_STEPS, budget.passes_per_round)
            whole_draws += draws
        elif requested.get("steps") and "all steps" not in requested and has_budget:
            steps = sorted(requested["steps"][: budget.steps_per_round])
            draws = max(budget.passes_per_round // len(steps), 1)
            rounds, passes = rounds + 1, passes + draws * len(steps)
        else:
            return evidence, set(requested)
        replays = references.noisy_replays(evidence, steps, draws, 1 + len(evidence.extra_noisy))
        if not replays:
            reason = "a rerun with more noise failed, or did not repeat the first run's steps"
            return _without(evidence, EXTRA_SAMPLES, reason), set(requested)
        evidence = replace(evidence, extra_noisy=(*evidence.extra_noisy, *replays))


def _with_noisy_baselines(
    evidence: Evidence, references: References, may_add_stronger: bool
) -> Evidence:
    """A few baselines seldom show a flipped ReLU or router, so more follow while they can help."""
    count = thresholds.NOISY_BASELINES
    runs = [run for draw in range(count) if (run := references.noisy_baseline(evidence, draw, 1))]
    evidence = replace(evidence, noisy_baselines=runs)
    for draw in range(count, count + thresholds.EXTRA_BASELINES) if may_add_stronger else ():
        if "curve" not in sample_requests(evidence):
            break
        if run := references.noisy_baseline(evidence, draw, thresholds.EXTRA_STRENGTH):
            evidence = replace(evidence, extra_baselines=(*evidence.extra_baselines, run))
    return evidence
