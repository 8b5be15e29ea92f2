"""The references of a case, which the suite's own loop trains."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property

import numpy as np

from ampcheck import thresholds
from ampcheck.cases.case import Case
from ampcheck.cases.orders import ReferenceOrders
from ampcheck.cases.recipe import RunSpec
from ampcheck.checks.evidence import Evidence, Pinned, given
from ampcheck.checks.optimizers import OPTIMIZERS
from ampcheck.checks.verdict import Verdict
from ampcheck.record.trace import Trace
from ampcheck.running import replays
from ampcheck.running.comparisons import Comparisons
from ampcheck.running.references import References, SampleBudget


class CaseReferences(References):
    budget = SampleBudget(
        rounds=thresholds.CASE_ROUNDS,
        passes_per_round=thresholds.CASE_PASSES_PER_ROUND,
        steps_per_round=thresholds.CASE_STEPS_PER_ROUND,
        passes=thresholds.CASE_ROUNDS * thresholds.CASE_PASSES_PER_ROUND,
    )

    def __init__(
        self, comparisons: Comparisons, spec: RunSpec, bounds: Mapping[str, float]
    ) -> None:
        self.run = spec.case
        self._comparisons, self._requested, self._bounds = comparisons, spec, bounds

    @cached_property
    def _spec(self) -> RunSpec:
        return self._comparisons.with_baseline_weights(self._requested)

    def first_evidence(self) -> Evidence:
        trace = self._comparisons.train(self._spec)
        return self._evidence(trace, self._comparisons.twins(self._spec))

    def corrected(self, evidence: Evidence, verdict: Verdict) -> Evidence | None:
        """Give the references micro-batches, if in fp32 those do not add up to the whole batch.

        That is so with batch norm, or a mean over a mask. Otherwise whole batches are the better
        reference, because they share no accumulation code with the case.
        """
        differs = any(finding.check in ("gradients", "loss") for finding in verdict.findings)
        if not differs or self.run.micro_batches == 1:
            return None
        splitting = replace(self._comparisons, splits_batches=True)
        split, whole = splitting.replay(self._spec, evidence.trace), given(evidence.replay)
        close = thresholds.FP32_MATCH_RTOL
        if np.allclose(split.losses, whole.losses, rtol=close, atol=close, equal_nan=True):
            return None
        self._comparisons = splitting
        return self._evidence(evidence.trace, dict(evidence.twins))

    def noisy_replays(
        self, evidence: Evidence, steps: Sequence[int], draws: int, seed: int
    ) -> list[Trace]:
        trace, strength = evidence.trace, thresholds.EXTRA_STRENGTH
        noise = replays.extra_noise(trace, self.run, steps, seed, draws, strength)
        noise.is_detailed = True
        orders = replays.replay(trace, replays.replayed_steps(trace)[: steps[-1] + 1], noise)
        return self._comparisons.replay_with_draws(self._spec, orders)[1:]

    def noisy_baseline(self, evidence: Evidence, draw: int, strength: float) -> Trace:
        return self._comparisons.noisy_baseline(self._spec, evidence.trace, draw, strength)

    def pinned(self, evidence: Evidence) -> Pinned | None:
        """Pin the second update, when weights that start at zero are no longer zero."""
        trace = evidence.trace
        applied = [step for step in trace.steps[:-1] if trace.ranks[0].stepped[step]]
        applied = [step for step in applied[:2] if step in replays.replayed_steps(trace)]
        if self.run.has("static") or self.run.micro_batches > 1 or not applied:
            return None  # a static graph runs no layer hooks, and micro-batches repeat them
        spec, watched = self._comparisons.watched(self._spec, applied[-1])
        orders = replays.pinned(watched, self.run)
        replay, *noisy = self._comparisons.replay_with_draws(replace(spec, watch_step=None), orders)
        return Pinned(watched, replay, noisy)

    def _evidence(self, trace: Trace, twins: dict[str, Trace]) -> Evidence:
        spec, comparisons = self._spec, self._comparisons
        steps = replays.replayed_steps(trace)
        orders = replays.replay(trace, steps, replays.first_noise(self.run, steps))
        replay, *noisy = comparisons.replay_with_draws(spec, orders)
        baseline = comparisons.baseline(spec, trace)
        if self.run.has("ref64"):
            twins |= {"fp32 baseline": baseline, "fp32 replay": replay}
            baseline = comparisons.baseline(spec, trace, "fp64")
            replay = comparisons.replay(spec, trace, "fp64")
        evidence = Evidence(
            self.run, spec.recipe, self._bounds, trace, baseline, replay, twins, noisy
        )
        if any(rule.kind not in OPTIMIZERS for rule in trace.setup.rules.values()):
            return replace(evidence, own_steps=self._on_one_rank(replays.own_step(trace)))
        return evidence

    def _on_one_rank(self, orders: ReferenceOrders) -> Trace:
        """For results that do not depend on each rank's dropout masks."""
        return self._comparisons.replay_with_draws(
            replace(self._spec, case=Case(self.run.model)), orders
        )[0]
