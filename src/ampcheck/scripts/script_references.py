"""The references of one training in a script, which come from rerunning the script."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from ampcheck import thresholds
from ampcheck.cases.description import RunDescription
from ampcheck.checks.evidence import Evidence, Pinned
from ampcheck.checks.needs import BASELINE, FLOOR
from ampcheck.checks.review import CHECKS, run_checks, sample_requests
from ampcheck.checks.verdict import Verdict
from ampcheck.record.trace import Trace
from ampcheck.running.references import References, SampleBudget
from ampcheck.scripts.reruns import Reruns


@dataclass
class ScriptReferences(References):
    run: RunDescription
    trace: Trace
    bounds: Mapping[str, float]
    reruns: Reruns
    number: int

    # A script cannot repeat a step, so each round is a whole run, with one pass at each step.
    budget = SampleBudget(thresholds.SCRIPT_PASSES, rounds=32, passes_per_round=1)

    def first_evidence(self) -> Evidence:
        evidence = Evidence(self.run, None, self.bounds, self.trace)
        if replay := self.reruns.fp32.get(self.number):
            # Noise only widens the bounds, so a run within the narrowest needs no noisy replay.
            if _is_within_bounds(exact := replace(evidence, replay=replay, noisy=[replay])):
                return exact
            if noisy := self.reruns.noisy.get(self.number):
                return replace(evidence, replay=replay, noisy=[noisy])
        reasons = dict.fromkeys(("replay", "noisy replay"), self.reruns.failures[self.number])
        return replace(evidence, unavailable=reasons)

    def noisy_replays(
        self, evidence: Evidence, steps: Sequence[int], draws: int, seed: int
    ) -> list[Trace]:
        """The budget allows one draw at a time."""
        replay = self.reruns.extra_noisy(self.number, seed, steps[-1])
        return [replay] if replay else []

    def pinned(self, evidence: Evidence) -> Pinned | str | None:
        """Each kind of noise costs another run, so it is added only on request."""
        reruns, number = self.reruns, self.number
        if not reruns.can_pin(number):
            return None
        if not (replay := reruns.pinned.get(number)):
            return reruns.failures.get(number, "no compared step updated the weights")
        pinned = Pinned(reruns.with_outputs[number].sketched(), replay.sketched(), [])
        requested = sample_requests(replace(evidence, pinned=pinned))
        if "pinned" in requested:
            if not (noisy := reruns.pinned_noisy.get(number)):
                return reruns.failures[number]
            pinned = replace(pinned, noisy=[noisy.sketched()])
        if "moved pins" in requested:
            if not (moved := reruns.pinned_moved.get(number)):
                return reruns.failures[number]
            pinned = replace(pinned, moved=[moved.sketched()])
        return pinned


def _is_within_bounds(evidence: Evidence) -> bool:
    """Return whether the checks whose bounds follow the noise find nothing."""
    verdict = Verdict("", "pass")
    chosen = [check for check in CHECKS if FLOOR in check.needs and BASELINE not in check.needs]
    return run_checks(chosen, evidence, verdict) and not verdict.findings
