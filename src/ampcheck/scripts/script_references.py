"""The references of one training in a script, which come from rerunning the script."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from ampcheck import thresholds
from ampcheck.cases.description import RunDescription
from ampcheck.checks.evidence import Evidence, Pinned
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

    # A script cannot repeat a step, so each draw costs a whole run.
    budget = SampleBudget(
        rounds=thresholds.SCRIPT_ROUNDS,
        passes_per_round=1,
        steps_per_round=thresholds.SCRIPT_PASSES,
        passes=thresholds.SCRIPT_PASSES,
    )

    def first_evidence(self) -> Evidence:
        if self.number not in self.reruns.first:
            reasons = dict.fromkeys(("replay", "noisy replay"), self.reruns.unusable[self.number])
            return Evidence(self.run, None, self.bounds, self.trace, unavailable=reasons)
        replay, noisy = self.reruns.first[self.number]
        return Evidence(self.run, None, self.bounds, self.trace, replay=replay, noisy=[noisy])

    def noisy_replays(
        self, evidence: Evidence, steps: Sequence[int], draws: int, seed: int
    ) -> list[Trace]:
        replays = []
        for draw in range(draws):
            if (replay := self.reruns.closer(self.number, seed + draw, steps[-1])) is None:
                return []
            replays.append(replay)
        return replays

    def pinned(self, evidence: Evidence) -> Pinned | None:
        return self.reruns.pinned.get(self.number)
