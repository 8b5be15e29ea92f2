"""Trains a case, its twins, and its fp32 baselines and replays."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path

import numpy as np

from ampcheck import thresholds
from ampcheck.cases.case import Case
from ampcheck.cases.features import FEATURES
from ampcheck.cases.model_refs import ABILITIES, BUILT_IN_SOURCES, MODELS
from ampcheck.cases.orders import NoiseOrders, NoisyBaselineOrders, ReferenceOrders
from ampcheck.cases.recipe import RunSpec
from ampcheck.cases.support import uneven_batches
from ampcheck.checks.evidence import Evidence, Pinned, given
from ampcheck.checks.optimizers import OPTIMIZERS
from ampcheck.checks.scaling import skipped_steps
from ampcheck.checks.systematic import needs_moved_pins
from ampcheck.checks.verdict import Verdict
from ampcheck.known_bugs import BUGS_BY_ID
from ampcheck.launch import RankFailure, Unavailable
from ampcheck.record.trace import Trace
from ampcheck.running import replays
from ampcheck.running.references import References, SampleBudget
from ampcheck.running.resume import train_with_checkpoints
from ampcheck.running.runs import Runs

BASELINE = "the baseline"
"""The fact "run" of a crash in any fp32 reference."""


class CaseReferences(References):
    budget = SampleBudget(thresholds.CASE_PASSES, rounds=4, passes_per_round=32, steps_per_round=4)

    def __init__(self, runs: Runs, logs: Path, spec: RunSpec, bounds: Mapping[str, float]) -> None:
        self.run, self.runs, self.logs = spec.case, runs, logs
        self._requested, self._bounds = spec, bounds
        self.splits_batches = False
        """Whether the fp32 references take the case's micro-batches, in place of whole batches."""

    @cached_property
    def spec(self) -> RunSpec:
        """The requested run, with the initial weights and clip threshold of the baseline."""
        first = self._first_baseline
        # The ellipsis keeps a parameter without dims an array.
        weights = {name: series.values[0, ...] for name, series in first.role("weight").items()}
        spec = _adapted_to_model(self._requested, first)
        return replace(spec, weights=weights, clip_norm=first.setup.clip_norm)

    def first_evidence(self) -> Evidence:
        if self._requested.source not in BUILT_IN_SOURCES:
            self.run = replace(self.run, observed_traits=self._first_baseline.setup.traits)
        trace, twins = self._train(self.spec), {}
        for kind, twin in self.spec.case.twins().items():
            with _naming_failed_run(f"the twin {twin}"):
                twin_spec = replace(self.spec, case=twin, checkpoint=None)
                twins[kind.name] = self._train(twin_spec, f"twin-{kind.name}")
        return self._evidence(trace, twins)

    def corrected(self, evidence: Evidence, verdict: Verdict) -> Evidence | None:
        """Give the references micro-batches, if in fp32 those do not add up to the whole batch.

        That is so with batch norm, or a mean over a mask. Otherwise whole batches are the better
        reference, because they share no accumulation code with the case.
        """
        differs = any(finding.check in ("gradients", "loss") for finding in verdict.findings)
        if not differs or self.run.micro_batches == 1:
            return None
        self.splits_batches, close = True, thresholds.FP32_MATCH_RTOL
        split, whole = self.replay(evidence.trace), given(evidence.replay)
        if np.allclose(split.losses, whole.losses, rtol=close, atol=close, equal_nan=True):
            self.splits_batches = False
            return None
        return self._evidence(evidence.trace, dict(evidence.twins))

    def noisy_replays(
        self, evidence: Evidence, steps: Sequence[int], draws: int, seed: int
    ) -> list[Trace]:
        trace, strength = evidence.trace, thresholds.EXTRA_STRENGTH
        noise = replays.extra_noise(trace, self.run, steps, seed, draws, strength)
        noise.is_detailed = True
        orders = replays.replay(trace, replays.replayed_steps(trace)[: steps[-1] + 1], noise)
        return self._replays(self._in_full_precision(self.spec), orders)[1:]

    def noisy_baseline(self, evidence: Evidence, draw: int, strength: float) -> Trace:
        dtype = self.run.dtype
        orders = NoisyBaselineOrders(NoiseOrders(dtype, strength * thresholds.NOISE[dtype]), draw)
        noisy = replace(self._baseline_spec(evidence.trace), replay=orders)
        with _naming_failed_run(BASELINE):
            return self.runs.shared(noisy, self.logs / "baseline-noisy")

    def pinned(self, evidence: Evidence) -> Pinned | None:
        """Pin the second update, when weights that start at zero are no longer zero."""
        trace = evidence.trace
        applied = [step for step in trace.steps[:-1] if trace.ranks[0].stepped[step]]
        applied = [step for step in applied[:2] if step in replays.replayed_steps(trace)]
        if self.run.has("static") or self.run.micro_batches > 1 or not applied:
            return None  # a static graph runs no layer hooks, and micro-batches repeat them
        watched = self.watched(applied[-1])
        spec, orders = self._in_full_precision(self.spec), replays.pinned(watched, self.run)
        replay, *noisy = self._replays(spec, orders)
        pinned = Pinned(watched, replay, noisy)
        if not needs_moved_pins(replace(evidence, pinned=pinned)):
            return pinned
        given(orders.noise).moves_pins = True
        return replace(pinned, moved=self._replays(spec, orders)[1:])

    def watched(self, step: int) -> Trace:
        """Train the case again, up to a step at which every layer's output is recorded."""
        case = self.spec.case.without("resume")
        spec = replace(self.spec, case=case, watch_step=step, checkpoint=None)
        return self.runs.fresh(spec, self.logs / "layers")

    def replay(self, trace: Trace, dtype: str = "fp32", watch_step: int | None = None) -> Trace:
        """Compute the baseline's gradients at the weights that `trace` had at each step."""
        spec = replace(self._in_full_precision(self.spec, dtype), watch_step=watch_step)
        return self._replays(spec, replays.replay(trace, replays.replayed_steps(trace)))[0]

    def _evidence(self, trace: Trace, twins: dict[str, Trace]) -> Evidence:
        spec, steps = self.spec, replays.replayed_steps(trace)
        orders = replays.replay(trace, steps, replays.first_noise(self.run, steps))
        replay, *noisy = self._replays(self._in_full_precision(spec), orders)
        baseline = self._baseline(self._baseline_spec(trace), "baseline-fp32")
        if self.run.has("ref64"):
            twins |= {"fp32 baseline": baseline, "fp32 replay": replay}
            baseline = self._baseline(self._baseline_spec(trace, "fp64"), "baseline-fp64")
            replay = self.replay(trace, "fp64")
        evidence = Evidence(
            self.run, spec.recipe, self._bounds, trace, baseline, replay, twins, noisy
        )
        if all(rule.kind in OPTIMIZERS for rule in trace.setup.rules.values()):
            return evidence
        # The optimizer's steps do not depend on dropout masks, so one rank is always enough.
        on_one_rank = self._in_full_precision(replace(spec, case=Case(self.run.model)))
        return replace(evidence, own_steps=self._replays(on_one_rank, replays.own_step(trace))[0])

    def _train(self, spec: RunSpec, log_name: str = "") -> Trace:
        if spec.case.has("resume") or spec.checkpoint:
            return train_with_checkpoints(self.runs, spec, self.logs / log_name)
        return self.runs.fresh(spec, self.logs / log_name)

    @cached_property
    def _first_baseline(self) -> Trace:
        return self._baseline(_plain_baseline(self._requested), "baseline")

    def _baseline(self, spec: RunSpec, log_name: str) -> Trace:
        with _naming_failed_run(BASELINE):
            if checkpoint := self._requested.checkpoint:  # so that a restart need not repeat it
                return self._train(replace(spec, checkpoint=checkpoint), log_name)
            return self.runs.shared(spec, self.logs / log_name)

    def _baseline_spec(self, trace: Trace, dtype: str = "fp32") -> RunSpec:
        """The baseline skips the steps that overflowed in `trace`."""
        spec = self.spec
        if spec.case.dtype == "fp16":
            skips = tuple(skipped_steps(trace))
            spec = replace(spec, recipe=replace(spec.recipe, planted_overflows=skips))
        reference = self._in_full_precision(spec, dtype)
        is_plain = reference.case == Case(spec.case.model) and not spec.recipe.dropout
        return _plain_baseline(spec) if is_plain else reference

    def _replays(self, spec: RunSpec, orders: ReferenceOrders) -> list[Trace]:
        """Return the replay without noise, and then each of its noisy draws."""
        logs = self.logs / f"replay-{spec.case.dtype}"
        with _naming_failed_run(BASELINE):
            records = self.runs.records(replace(spec, replay=orders), logs)
        noisy = zip(*(record.noisy for record in records), strict=True)
        return [Trace.from_records(by_rank) for by_rank in (records, *noisy)]

    def _in_full_precision(self, spec: RunSpec, dtype: str = "fp32") -> RunSpec:
        """Return the same computation without AMP, on one rank where that is possible."""
        case = Case(spec.case.model, dtype=dtype)
        if spec.case.micro_batches > 1 and self.splits_batches:
            case = replace(case, features=frozenset({"accum"}))
        if spec.recipe.dropout or spec.is_random:  # each rank draws its own masks: keep the layout
            kept = spec.case.features & {"accum", "parallelize", "submesh"}
            case = replace(spec.case.in_fp32(), features=kept, zero=0)
        return replace(spec, case=case, is_baseline=True, checkpoint=None)


def _plain_baseline(spec: RunSpec) -> RunSpec:
    """Return the one-rank fp32 run without dropout, which draws the initial weights.

    A built-in model meets no known bug here, so cases with and without fixes share this run.
    """
    recipe, model = replace(spec.recipe, dropout=0.0), spec.case.model
    patches = tuple(name for name in spec.patches if not (model in MODELS and name in BUGS_BY_ID))
    return RunSpec(Case(model), recipe, spec.source, is_baseline=True, patches=patches)


def _adapted_to_model(spec: RunSpec, baseline: Trace) -> RunSpec:
    """Raise Unavailable for a case that this model's batches, optimizer or dropout rule out."""
    case, facts = spec.case, given(baseline.ranks[0].probes.model)
    if reason := next(uneven_batches(case, facts.rows), None):
        raise Unavailable(reason)
    if case.has("loader") and not facts.has_two_arrays:
        raise Unavailable(f"loader needs {ABILITIES['loader']}, and {case.model} has others")
    if (optimizer := facts.unshardable) and (case.zero or case.has("parallelize")):
        raise Unavailable(
            f"this case needs dist.shard_optimizer, which takes only AdamW and SGD, and "
            f"{case.model}'s optimizer is {optimizer}"
        )
    if facts.is_random and (case.schedule or case.has("static", *FEATURES["dropout"].excludes)):
        raise Unavailable(
            f"{case.model} draws random numbers, as dropout does, and in this case no fp32 run "
            "could draw the same ones"
        )
    return replace(spec, is_random=facts.is_random)


@contextlib.contextmanager
def _naming_failed_run(run: str) -> Iterator[None]:
    try:
        yield
    except RankFailure as failure:
        failure.summary = f"in {run}, {failure.summary}"
        failure.facts = {**failure.facts, "run": run}
        raise
