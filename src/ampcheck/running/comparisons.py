"""Trains a case and everything that it is compared with."""

import contextlib
import copy
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from ampcheck import thresholds
from ampcheck.cases.case import Case
from ampcheck.cases.model_refs import MODELS
from ampcheck.cases.orders import NoiseOrders, NoisyBaselineOrders, ReferenceOrders
from ampcheck.cases.recipe import RunSpec
from ampcheck.checks.evidence import Evidence, Pinned, given
from ampcheck.checks.floors import rounds_its_loss
from ampcheck.checks.optimizers import OPTIMIZERS
from ampcheck.checks.review import doubts, review
from ampcheck.checks.scaling import skipped_steps
from ampcheck.checks.verdict import Verdict
from ampcheck.known_bugs import BUGS_BY_ID
from ampcheck.launch import RankFailure
from ampcheck.record.halves import rounded
from ampcheck.record.trace import Trace
from ampcheck.running import looks, replays
from ampcheck.running.resume import train_with_checkpoints
from ampcheck.running.runs import Runs
from ampcheck.running.traits import adapted


@dataclass
class Comparisons:
    runs: Runs
    logs: Path
    splits_batches: bool = False
    """Whether the fp32 references take the case's micro-batches, in place of whole batches."""

    def gather(self, spec: RunSpec, bounds: Mapping[str, float]) -> Evidence:
        spec = self.with_baseline_weights(spec)
        return self._settled(spec, self._first_look(spec, bounds))

    def judge(
        self,
        spec: RunSpec,
        bounds: Mapping[str, float],
        verdict: Verdict,
        is_final: Callable[[Verdict], bool],
    ) -> None:
        """Most cases are clear at the first look, and are then reviewed only once.

        `is_final` tells a verdict that better floors could not change, whatever its doubts.
        """
        spec, blank = self.with_baseline_weights(spec), copy.deepcopy(verdict)
        is_settled = review(evidence := self._first_look(spec, bounds), verdict)
        if is_final(verdict):
            return
        differs = any(finding.check in ("gradients", "loss") for finding in verdict.findings)
        if differs and not self._adds_up(spec, evidence):
            self.splits_batches, is_settled = True, False
            evidence = self._with_references(spec, bounds, evidence.trace, dict(evidence.twins))
        if not is_settled:
            vars(verdict).update(vars(blank))
            review(self._settled(spec, evidence), verdict)

    def _adds_up(self, spec: RunSpec, evidence: Evidence) -> bool:
        """Return whether micro-batches give the whole batch's loss in fp32, at every step.

        With batch norm or a mean over a mask they do not. Where they do, whole batches are the
        better reference, because they share no accumulation code with the case.
        """
        if spec.case.micro_batches == 1:
            return True
        split = replace(self, splits_batches=True).replay(spec, evidence.trace)
        whole, close = given(evidence.replay), thresholds.FP32_MATCH_RTOL
        return np.allclose(split.losses, whole.losses, rtol=close, atol=close, equal_nan=True)

    def _first_look(self, spec: RunSpec, bounds: Mapping[str, float]) -> Evidence:
        return self._with_references(spec, bounds, self._train(spec, self.logs), self._twins(spec))

    def _with_references(
        self, spec: RunSpec, bounds: Mapping[str, float], trace: Trace, twins: dict[str, Trace]
    ) -> Evidence:
        case, steps = spec.case, replays.replayed_steps(trace)
        noise = replays.noise(trace, case.dtype, steps, draws=int(case.dtype != "fp32"), seed=0)
        orders = replays.replay(trace, steps, noise)
        probe = replays.headroom(case, trace, steps[-1]) if case.dtype == "fp16" and steps else None
        is_alone = _reference(spec, "fp32", self.splits_batches).case.ranks == 1
        orders.headroom = probe if is_alone else None
        replay, *noisy = self._replay(spec, orders)
        baseline = self.baseline(spec, trace)
        # One rank serves where the masks of dropout do not count.
        alone = replace(spec, case=Case(case.model))
        if probe and not is_alone:  # Paddle's tensor checker takes no distributed tensor
            orders = replays.replay(trace, steps[-1:])
            orders.headroom = probe
            (probed,) = self._replay(alone, orders)
            replay.ranks[0].probes.headroom = probed.ranks[0].probes.headroom
        if case.has("ref64"):
            twins |= {"fp32 baseline": baseline, "fp32 replay": replay}
            baseline, replay = self.baseline(spec, trace, "fp64"), self.replay(spec, trace, "fp64")
        evidence = Evidence(case, spec.recipe, bounds, trace, baseline, replay, twins, noisy)
        if any(rule.kind not in OPTIMIZERS for rule in trace.setup.rules.values()):
            evidence = replace(evidence, own_steps=self._replay(alone, replays.own_step(trace))[0])
        return evidence

    def with_baseline_weights(self, spec: RunSpec) -> RunSpec:
        """The one-rank fp32 run chooses the initial weights and the clip's threshold."""
        with _blaming("the baseline"):
            first = self._shared(_one_rank(spec), spec, self.logs / "baseline")
        # The ellipsis keeps a parameter without dims an array.
        weights = {name: series.values[0, ...] for name, series in first.role("weight").items()}
        return replace(adapted(spec, first), weights=weights, clip_norm=first.setup.clip_norm)

    def baseline(self, spec: RunSpec, trace: Trace, dtype: str = "fp32") -> Trace:
        with _blaming("the baseline"):
            return self._shared(
                _baseline(spec, trace, dtype, self.splits_batches),
                spec,
                self.logs / f"baseline-{dtype}",
            )

    def replay(self, spec: RunSpec, trace: Trace, dtype: str = "fp32") -> Trace:
        """The baseline's gradients at the weights that `trace` had at each step."""
        return self._replay(spec, replays.replay(trace, replays.replayed_steps(trace)), dtype)[0]

    def watched(self, spec: RunSpec, step: int) -> tuple[RunSpec, Trace]:
        """The case again, up to a step at which every layer's output is recorded."""
        spec = replace(spec, case=spec.case.without("resume"), watch_step=step, checkpoint=None)
        return spec, self.runs.fresh(spec, self.logs / "layers")

    def _settled(self, spec: RunSpec, evidence: Evidence) -> Evidence:
        """Measure a floor better where a verdict hangs on it. A clear case costs nothing more."""
        trace, dtype = evidence.trace, spec.case.dtype
        steps = replays.replayed_steps(trace)

        def look(at: Sequence[int], draws: int, seed: int) -> list[Trace]:
            noise = replays.noise(trace, dtype, at, draws, seed, thresholds.CLOSER_STRENGTH)
            noise.in_loss, noise.is_detailed = rounds_its_loss(trace, spec.case.level), True
            return self._replay(spec, replays.replay(trace, steps[: at[-1] + 1], noise))[1:]

        evidence, doubted = looks.with_closer_looks(evidence, steps, look, looks.FOR_CASES)
        if "curve" in doubted:
            runs = [
                self._noisy_baseline(spec, trace, draw)
                for draw in range(thresholds.NOISY_BASELINES)
            ]
            evidence = replace(evidence, noisy_baselines=runs)
        # A unit that flips is as rare in a whole training as in one step. A step that is still
        # above its own bound fails the case whatever the curve does.
        if "curve" in doubted and not doubted & {"steps", "all steps"}:
            for draw in range(len(runs), len(runs) + thresholds.CLOSER_BASELINES):
                if "curve" not in doubts(evidence):
                    break
                run = self._noisy_baseline(spec, trace, draw, thresholds.CLOSER_STRENGTH)
                evidence = replace(evidence, closer_baselines=(*evidence.closer_baselines, run))
        if "pinned" in doubted:
            evidence = replace(evidence, pinned=self._pinned(spec, trace))
        return evidence

    def _noisy_baseline(self, spec: RunSpec, trace: Trace, draw: int, strength: float = 1) -> Trace:
        dtype = spec.case.dtype
        orders = NoisyBaselineOrders(NoiseOrders(dtype, strength * thresholds.NOISE[dtype]), draw)
        with _blaming("the baseline"):
            run = replace(_baseline(spec, trace, "fp32", self.splits_batches), replay=orders)
            return self.runs.shared(run, self.logs / "baseline-noisy")

    def _pinned(self, spec: RunSpec, trace: Trace) -> Pinned | None:
        """At the second update, when weights that start at zero have left it."""
        applied = [step for step in trace.steps[:-1] if trace.ranks[0].stepped[step]]
        applied = [step for step in applied[:2] if step in replays.replayed_steps(trace)]
        if spec.case.has("static") or spec.case.micro_batches > 1 or not applied:
            return None  # a static graph runs no layer hooks, and micro-batches run them often
        watched, run = self.watched(spec, applied[-1])
        steps = replays.replayed_steps(run)
        noise = replays.noise(run, spec.case.dtype, steps[-1:], thresholds.PINNED_DRAWS, seed=1)
        noise.in_loss = rounds_its_loss(trace, spec.case.level)
        outputs = run.role("output").items()
        pins = {name: one.values[0, ...].astype(np.float32) for name, one in outputs if one.steps}
        orders = replays.replay(run, steps, noise)
        orders.pins = pins
        # The pins come from the rounded weights that O1 multiplies by, and so must the gradients.
        for name, values in orders.weights.items():
            if values.ndim > 2:  # a row for each step, of a matrix or a filter
                orders.weights[name] = rounded(values, spec.case.dtype)
        replay, *noisy = self._replay(replace(watched, watch_step=None), orders)
        return Pinned(run, replay, noisy)

    def _replay(self, spec: RunSpec, orders: ReferenceOrders, dtype: str = "fp32") -> list[Trace]:
        """The run itself, and then each draw of noise."""
        reference = replace(_reference(spec, dtype, self.splits_batches), replay=orders)
        with _blaming("the baseline"):
            records = self.runs.records(reference, self.logs / f"replay-{dtype}")
        noisy = zip(*(record.get("noisy", ()) for record in records), strict=True)
        return [Trace.from_records(by_rank) for by_rank in (records, *noisy)]

    def _shared(self, reference: RunSpec, spec: RunSpec, logs: Path) -> Trace:
        if spec.checkpoint:  # or else each restart of a long run would train its baseline anew
            return self._train(replace(reference, checkpoint=spec.checkpoint), logs)
        return self.runs.shared(reference, logs)

    def _train(self, spec: RunSpec, logs: Path) -> Trace:
        if spec.case.has("resume") or spec.checkpoint:
            return train_with_checkpoints(self.runs, spec, logs)
        return self.runs.fresh(spec, logs)

    def _twins(self, spec: RunSpec) -> dict[str, Trace]:
        twins = {}
        for kind, twin in spec.case.twins().items():
            with _blaming(f"the twin {twin}"):
                logs = self.logs / f"twin-{kind.name}"
                twins[kind.name] = self._train(replace(spec, case=twin, checkpoint=None), logs)
        return twins


def _baseline(spec: RunSpec, trace: Trace, dtype: str, splits_batches: bool) -> RunSpec:
    """It skips the steps that overflowed in `trace`."""
    if spec.case.dtype == "fp16":
        skips = tuple(skipped_steps(trace))
        spec = replace(spec, recipe=replace(spec.recipe, planted_overflows=skips))
    reference = _reference(spec, dtype, splits_batches)
    is_plain = reference.case == Case(spec.case.model) and not spec.recipe.dropout
    return _one_rank(spec) if is_plain else reference


def _one_rank(spec: RunSpec) -> RunSpec:
    """A built-in model meets no known bug here, so cases with and without fixes share this run."""
    recipe, model = replace(spec.recipe, dropout=0.0), spec.case.model
    patches = tuple(name for name in spec.patches if not (model in MODELS and name in BUGS_BY_ID))
    return RunSpec(Case(model), recipe, spec.source, is_baseline=True, patches=patches)


def _reference(spec: RunSpec, dtype: str, splits_batches: bool) -> RunSpec:
    case = Case(spec.case.model, dtype=dtype)
    if spec.case.micro_batches > 1 and splits_batches:
        case = replace(case, features=frozenset({"accum"}))
    if spec.recipe.dropout or spec.is_random:  # each rank draws its own masks: keep the layout
        kept = spec.case.features & {"accum", "parallelize", "submesh"}
        case = replace(spec.case.in_fp32(), features=kept, zero=0)
    return replace(spec, case=case, is_baseline=True, checkpoint=None)


@contextlib.contextmanager
def _blaming(run: str) -> Iterator[None]:
    try:
        yield
    except RankFailure as failure:
        failure.summary = f"in {run}, {failure.summary}"
        failure.facts = {**failure.facts, "run": run}
        raise
