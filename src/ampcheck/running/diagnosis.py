"""Says where a failure comes from: the layout or the precision, and the first layer."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import numpy as np

from ampcheck.cases.case import Case
from ampcheck.cases.recipe import TENSOR_STEPS, RunSpec
from ampcheck.checks.evidence import ROUNDOFF
from ampcheck.checks.verdict import Finding, Verdict
from ampcheck.launch import RankFailure, Unavailable
from ampcheck.record.trace import Trace
from ampcheck.running import op_warnings
from ampcheck.running.comparisons import Comparisons
from ampcheck.running.runs import Runs

Examine = Callable[[RunSpec, Path], Verdict]
"""Trains and judges another case, with its logs in a folder."""

_NO_PROOF = (
    *("gradients/no-proof", "gradients/near-zero", "loss/no-learning", "run/no-evidence"),
    *("clipping/never-fired", "scaling/no-underflow", "dtypes/no-matmul"),
)
_GROSS = ("gradients/mismatch", "gradients/missing", "loss/mismatch", "recompute/differs")
_BLAME = {
    (True, False): "The layout is at fault",
    (False, True): "The precision is at fault",
    (False, False): "Only the pair is at fault",
    (True, True): "Neither alone is at fault, but something that both use",
}


def diagnose(
    runs: Runs, examine: Examine, spec: RunSpec, verdict: Verdict, logs: Path
) -> list[str]:
    faults = _faults(verdict)
    if not faults:
        return []
    if faults[0].facts.get("run") == "the baseline":
        return ["The fp32 reference itself fails, so the precision is not at fault."]
    spec = replace(spec, checkpoint={})
    notes = [_blame(examine, spec, logs), *op_warnings.notes_on(runs.launcher, spec, logs / "ops")]
    steps = [f.step for f in faults if f.check in ("gradients", "loss", "recompute")]
    step = min((step for step in steps if step is not None), default=TENSOR_STEPS)
    if step < TENSOR_STEPS and not spec.case.has("static"):  # a static graph runs no layer hooks
        try:
            notes.append(_first_layer(Comparisons(runs, logs), spec, step, verdict))
        except (RankFailure, Unavailable) as failure:
            notes.append(f"The layers could not be compared: {failure}")
    return notes


def _faults(verdict: Verdict) -> list[Finding]:
    """Contracts are no part of the training, and a run that proves too little blames nobody."""
    return [f for f in verdict.findings if f.check != "contracts" and f.code not in _NO_PROOF]


def _blame(examine: Examine, spec: RunSpec, logs: Path) -> str:
    case = spec.case

    def fails(half: Case) -> bool:
        if half == case:
            return True
        verdict = examine(replace(spec, case=half), logs / half.name)
        return any(not finding.known_bug for finding in _faults(verdict))

    layout, precision = case.in_fp32(), case.on_one_rank()
    outcomes = fails(layout), fails(precision)
    in_fp32, on_one_rank = ("fails" if failed else "passes" for failed in outcomes)
    return (
        f"{_BLAME[outcomes]}: this layout in fp32 {in_fp32}, and this precision on one rank "
        f"{on_one_rank}."
    )


def _first_layer(comparisons: Comparisons, spec: RunSpec, step: int, verdict: Verdict) -> str:
    spec, trace = comparisons.watched(comparisons.with_baseline_weights(spec), step)
    replay = comparisons.replay(spec, trace)
    # The bound of the worst gradient has the model's own noise in it.
    bound = verdict.bounds.get("gradient", ROUNDOFF["bf16"])
    is_slight = not any(finding.code in _GROSS for finding in verdict.findings)
    return first_diverging_layer(trace, replay, bound, is_slight)


def first_diverging_layer(
    trace: Trace, baseline: Trace, bound: float, is_slight: bool = False
) -> str:
    """Both traces end with the step at which their layers were watched."""
    step, scale = trace.steps[-1], trace.ranks[-1].scales[-1]
    order = list(dict.fromkeys(baseline.ranks[-1].probes.get("layer_order", [])))
    passes = (("forward", "output", order, 1.0), ("backward", "output_grad", order[::-1], scale))
    for direction, role, layers, factor in passes:
        for name in layers:
            if name not in trace.role(role) or name not in baseline.role(role):
                continue
            actual, expected = (run.role(role)[name].values.ravel() for run in (trace, baseline))
            if actual.size != expected.size or not expected.any():
                continue
            error = np.linalg.norm(actual / factor - expected) / np.linalg.norm(expected)
            if not error <= bound:
                what = "its output" if direction == "forward" else "the gradient of its output"
                return (
                    f"At step {step} the {direction} pass first diverges at {name}: {what} is off "
                    f"by {error:.3g} of the baseline's norm."
                )
    if is_slight:
        return f"At step {step} no layer stands out: the error is smaller than one step's noise."
    return (
        f"At step {step} every layer's output and its gradient match the baseline's: the fault "
        "lies in a parameter's own gradient, or comes after the backward pass."
    )
