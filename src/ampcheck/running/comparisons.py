"""Trains a case, its twins and its fp32 baselines and replays."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from ampcheck import thresholds
from ampcheck.cases.case import Case
from ampcheck.cases.model_refs import MODELS
from ampcheck.cases.orders import NoiseOrders, NoisyBaselineOrders, ReferenceOrders
from ampcheck.cases.recipe import RunSpec
from ampcheck.checks.scaling import skipped_steps
from ampcheck.known_bugs import BUGS_BY_ID
from ampcheck.launch import RankFailure
from ampcheck.record.trace import Trace
from ampcheck.running import replays
from ampcheck.running.resume import train_with_checkpoints
from ampcheck.running.runs import Runs
from ampcheck.running.traits import adapted

BASELINE = "the baseline"
"""The fact "run" of a crash in any fp32 reference."""


@dataclass(frozen=True)
class Comparisons:
    runs: Runs
    logs: Path
    splits_batches: bool = False
    """Whether the fp32 references take the case's micro-batches, in place of whole batches."""

    def with_baseline_weights(self, spec: RunSpec) -> RunSpec:
        """Return `spec` with the initial weights and clip threshold of the one-rank fp32 run."""
        first = self._shared(_one_rank(spec), spec, "baseline")
        # The ellipsis keeps a parameter without dims an array.
        weights = {name: series.values[0, ...] for name, series in first.role("weight").items()}
        return replace(adapted(spec, first), weights=weights, clip_norm=first.setup.clip_norm)

    def train(self, spec: RunSpec, log_name: str = "") -> Trace:
        logs = self.logs / log_name
        if spec.case.has("resume") or spec.checkpoint:
            return train_with_checkpoints(self.runs, spec, logs)
        return self.runs.fresh(spec, logs)

    def twins(self, spec: RunSpec) -> dict[str, Trace]:
        twins = {}
        for kind, twin in spec.case.twins().items():
            with _naming_failed_run(f"the twin {twin}"):
                twin_spec = replace(spec, case=twin, checkpoint=None)
                twins[kind.name] = self.train(twin_spec, f"twin-{kind.name}")
        return twins

    def watched(self, spec: RunSpec, step: int) -> tuple[RunSpec, Trace]:
        """Train the case again, up to a step at which every layer's output is recorded."""
        spec = replace(spec, case=spec.case.without("resume"), watch_step=step, checkpoint=None)
        return spec, self.runs.fresh(spec, self.logs / "layers")

    def baseline(self, spec: RunSpec, trace: Trace, dtype: str = "fp32") -> Trace:
        return self._shared(self._baseline_spec(spec, trace, dtype), spec, f"baseline-{dtype}")

    def noisy_baseline(self, spec: RunSpec, trace: Trace, draw: int, strength: float) -> Trace:
        dtype = spec.case.dtype
        orders = NoisyBaselineOrders(NoiseOrders(dtype, strength * thresholds.NOISE[dtype]), draw)
        noisy = replace(self._baseline_spec(spec, trace, "fp32"), replay=orders)
        with _naming_failed_run(BASELINE):
            return self.runs.shared(noisy, self.logs / "baseline-noisy")

    def replay(self, spec: RunSpec, trace: Trace, dtype: str = "fp32") -> Trace:
        """Compute the baseline's gradients at the weights that `trace` had at each step."""
        orders = replays.replay(trace, replays.replayed_steps(trace))
        return self.replay_with_draws(spec, orders, dtype)[0]

    def replay_with_draws(
        self, spec: RunSpec, orders: ReferenceOrders, dtype: str = "fp32"
    ) -> list[Trace]:
        """Return the replay without noise, and then each of its noisy draws."""
        reference = replace(self.reference_spec(spec, dtype), replay=orders)
        with _naming_failed_run(BASELINE):
            records = self.runs.records(reference, self.logs / f"replay-{dtype}")
        noisy = zip(*(record.get("noisy", ()) for record in records), strict=True)
        return [Trace.from_records(by_rank) for by_rank in (records, *noisy)]

    def reference_spec(self, spec: RunSpec, dtype: str = "fp32") -> RunSpec:
        """Return the same mathematics without AMP, on one rank where that is possible."""
        case = Case(spec.case.model, dtype=dtype)
        if spec.case.micro_batches > 1 and self.splits_batches:
            case = replace(case, features=frozenset({"accum"}))
        if spec.recipe.dropout or spec.is_random:  # each rank draws its own masks: keep the layout
            kept = spec.case.features & {"accum", "parallelize", "submesh"}
            case = replace(spec.case.in_fp32(), features=kept, zero=0)
        return replace(spec, case=case, is_baseline=True, checkpoint=None)

    def _baseline_spec(self, spec: RunSpec, trace: Trace, dtype: str) -> RunSpec:
        """The baseline skips the steps that overflowed in `trace`."""
        if spec.case.dtype == "fp16":
            skips = tuple(skipped_steps(trace))
            spec = replace(spec, recipe=replace(spec.recipe, planted_overflows=skips))
        reference = self.reference_spec(spec, dtype)
        is_plain = reference.case == Case(spec.case.model) and not spec.recipe.dropout
        return _one_rank(spec) if is_plain else reference

    def _shared(self, baseline: RunSpec, spec: RunSpec, log_name: str) -> Trace:
        with _naming_failed_run(BASELINE):
            if spec.checkpoint:  # or else each restart of a long run would train its baseline again
                return self.train(replace(baseline, checkpoint=spec.checkpoint), log_name)
            return self.runs.shared(baseline, self.logs / log_name)


def _one_rank(spec: RunSpec) -> RunSpec:
    """A built-in model meets no known bug here, so cases with and without fixes share this run."""
    recipe, model = replace(spec.recipe, dropout=0.0), spec.case.model
    patches = tuple(name for name in spec.patches if not (model in MODELS and name in BUGS_BY_ID))
    return RunSpec(Case(model), recipe, spec.source, is_baseline=True, patches=patches)


@contextlib.contextmanager
def _naming_failed_run(run: str) -> Iterator[None]:
    try:
        yield
    except RankFailure as failure:
        failure.summary = f"in {run}, {failure.summary}"
        failure.facts = {**failure.facts, "run": run}
        raise
