"""Trains a case and everything that it is compared with."""

import contextlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path

from ampcheck.cases.case import Case
from ampcheck.cases.model_refs import MODELS
from ampcheck.cases.recipe import RunSpec
from ampcheck.checks.evidence import Evidence, shared_steps
from ampcheck.checks.scaling import skipped_steps
from ampcheck.launch import RankFailure
from ampcheck.record.trace import Trace
from ampcheck.running.resume import train_with_checkpoints
from ampcheck.running.runs import Runs
from ampcheck.running.traits import adapted


@dataclass
class Comparisons:
    runs: Runs
    logs: Path

    def gather(self, spec: RunSpec, bounds: Mapping[str, float]) -> Evidence:
        spec = self.with_baseline_weights(spec)
        trace = self._train(spec, self.logs)
        twins = self._twins(spec)
        dtype = "fp64" if spec.case.has("ref64") else "fp32"
        baseline, replay = self.baseline(spec, trace, dtype), self.replay(spec, trace, dtype)
        if dtype == "fp64":
            twins["fp32 baseline"] = self.baseline(spec, trace)
            twins["fp32 replay"] = self.replay(spec, trace)
        return Evidence(spec.case, spec.recipe, bounds, trace, baseline, replay, twins)

    def with_baseline_weights(self, spec: RunSpec) -> RunSpec:
        """The one-rank fp32 run chooses the initial weights and the clip's threshold."""
        with _blaming("the baseline"):
            first = self._shared(_one_rank(spec), spec, self.logs / "baseline")
        # The ellipsis keeps a parameter without dims an array.
        weights = {name: series.values[0, ...] for name, series in first.role("weight").items()}
        return replace(adapted(spec, first), weights=weights, clip_norm=first.setup.clip_norm)

    def baseline(self, spec: RunSpec, trace: Trace, dtype: str = "fp32") -> Trace:
        """It skips the steps that overflowed in `trace`."""
        if spec.case.dtype == "fp16":
            skips = tuple(skipped_steps(trace))
            spec = replace(spec, recipe=replace(spec.recipe, planted_overflows=skips))
        reference = _reference(spec, dtype)
        if reference.case == Case(spec.case.model) and not spec.recipe.dropout:
            reference = _one_rank(spec)
        with _blaming("the baseline"):
            return self._shared(reference, spec, self.logs / f"baseline-{dtype}")

    def replay(self, spec: RunSpec, trace: Trace, dtype: str = "fp32") -> Trace:
        """The baseline's gradients at the weights that `trace` had at each step."""
        weights = trace.role("weight")
        known = set(shared_steps(*weights.values()))
        steps = [step for step in trace.steps if {step, step + 1} <= known]
        values = {name: one.at(steps).values.astype("float32") for name, one in weights.items()}
        reference = replace(_reference(spec, dtype), replay={"steps": steps, "weights": values})
        with _blaming("the baseline"):
            return self.runs.fresh(reference, self.logs / f"replay-{dtype}")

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
                twins[kind.name] = self._train(replace(spec, case=twin, checkpoint={}), logs)
        return twins


def _one_rank(spec: RunSpec) -> RunSpec:
    recipe = replace(spec.recipe, dropout=0.0)
    return RunSpec(
        Case(spec.case.model), recipe, spec.source, is_baseline=True, patches=spec.patches
    )


def _reference(spec: RunSpec, dtype: str) -> RunSpec:
    case = Case(spec.case.model, dtype=dtype)
    if spec.case.micro_batches > 1 and spec.case.model not in MODELS:
        # With batch norm, or a mean over a mask, a user's micro-batches do not add up to a batch.
        case = replace(case, features=frozenset({"accum"}))
    if spec.recipe.dropout or spec.is_random:  # each rank draws its own masks: keep the layout
        kept = spec.case.features & {"accum", "parallelize", "submesh"}
        case = replace(spec.case.in_fp32(), features=kept, zero=0)
    return replace(spec, case=case, is_baseline=True, checkpoint={})


@contextlib.contextmanager
def _blaming(run: str) -> Iterator[None]:
    try:
        yield
    except RankFailure as failure:
        failure.summary = f"in {run}, {failure.summary}"
        raise
