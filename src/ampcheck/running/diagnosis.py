"""Finds where a failure comes from: the layout or the precision, and the op or layer at fault."""

import contextlib
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np

from ampcheck.cases.case import Case
from ampcheck.cases.recipe import TENSOR_STEPS, RunSpec
from ampcheck.checks.evidence import ROUNDOFF
from ampcheck.checks.verdict import Finding, Verdict
from ampcheck.launch import Job
from ampcheck.record.trace import Trace
from ampcheck.running import culprits, op_warnings
from ampcheck.running.case_references import BASELINE, CaseReferences
from ampcheck.running.runs import TRAIN, Runs, payload_of

Examine = Callable[[RunSpec, Path], Verdict]
"""Trains and judges another case, with its logs in a folder."""

_LARGE_ERRORS = ("gradients/mismatch", "gradients/missing", "loss/mismatch", "recompute/differs")
_DRIFT = ("loss/mismatch", "loss/validation")
_UNKNOWN = "The cause is unknown"
_CAUSES = {
    ("fails", "passes"): "The layout is at fault",
    ("passes", "fails"): "The precision is at fault",
    ("passes", "passes"): "Only the combination is at fault",
    ("fails", "fails"): "The cause is neither AMP nor the layout",
}


def diagnose(
    runs: Runs, examine: Examine, spec: RunSpec, verdict: Verdict, logs: Path
) -> list[str]:
    """Add the culprit to the verdict, and return notes for it.

    A part that raises becomes a note, and the others still run.
    """
    faults = _faults(verdict)
    if not faults or faults[0].code == "run/unavailable":
        return []
    if faults[0].facts.get("run") == BASELINE:
        return ["The fp32 reference itself fails, so the precision is not at fault."]
    if faults[0].code == "run/hung":  # its stacks give the place, and each rerun may hang as long
        return []
    spec = replace(spec, checkpoint=None)
    references = CaseReferences(runs, logs, spec, {})
    references.splits_batches = True
    notes: list[str] = []
    fp32_fails = False
    with _noting_errors(notes, "tell the layout from the precision"):
        in_fp32, on_one_rank = _variants(examine, spec, faults, logs)
        cause, fp32_fails = _CAUSES.get((in_fp32, on_one_rank), _UNKNOWN), in_fp32 == "fails"
        notes.append(
            f"{cause}: this layout in fp32 {in_fp32}, and this precision on one rank {on_one_rank}."
        )
    if not spec.case.has("static"):
        with _noting_errors(notes, "search for the op at fault"):
            _locate(references, verdict, fp32_fails)
    with _noting_errors(notes, "watch the ops"):
        notes += op_warnings.notes_on(runs.launcher, references.spec, logs / "ops")
    if verdict.culprit:
        return notes
    steps = [f.step for f in faults if f.check in ("gradients", "loss", "recompute")]
    step = min((step for step in steps if step is not None), default=TENSOR_STEPS)
    if all(fault.code in _DRIFT for fault in faults):
        notes.append(
            "No recorded step's loss or gradient is wrong at that step's own weights, so the two "
            "runs drifted apart between steps."
        )
    elif step < TENSOR_STEPS and not spec.case.has("static"):  # a static graph has no layer hooks
        with _noting_errors(notes, "compare the layers"):
            notes.append(_first_layer(references, step, verdict))
    return notes


@contextlib.contextmanager
def _noting_errors(notes: list[str], task: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        notes.append(f"The diagnosis could not {task}: {type(error).__name__}: {error}")


def _faults(verdict: Verdict) -> list[Finding]:
    """Return the findings other than missing evidence, which has no cause to search for."""
    return [finding for finding in verdict.findings if not finding.inconclusive]


def _variants(
    examine: Examine, spec: RunSpec, faults: list[Finding], logs: Path
) -> tuple[str, str]:
    """Return how the case ends in fp32, and how it ends on one rank."""
    case, checks = spec.case, {"run", *(fault.check for fault in faults)}

    def outcome(variant: Case) -> str:
        if variant == case:
            return "fails"
        verdict = examine(replace(spec, case=variant), logs / variant.name)
        if any(not finding.known_bug for finding in _faults(verdict)):
            return "fails"
        lacks_evidence = any(f.check in checks and f.inconclusive for f in verdict.findings)
        return "is inconclusive" if lacks_evidence else "passes"

    return outcome(case.in_fp32()), outcome(case.on_one_rank())


def _locate(references: CaseReferences, verdict: Verdict, fp32_fails: bool) -> None:
    verdict.culprit = culprits.evident(verdict, references.run.dtype)
    case, logs = references.spec.case.without("resume"), references.logs / "culprit"
    spec = replace(references.spec, case=case)
    with tempfile.TemporaryDirectory() as folder:
        for orders in culprits.audits(verdict, case.dtype, Path(folder)):
            # If fp32 is wrong too, and finite, then rounding explains nothing.
            if not verdict.culprit and not (orders.is_finite and fp32_fails):
                references.runs.launcher.run(Job(TRAIN, payload_of(spec, orders), case.ranks, logs))
                culprits.report(verdict, culprits.read(orders), fp32_fails)


def _first_layer(references: CaseReferences, step: int, verdict: Verdict) -> str:
    trace = references.watched(step)
    replay = references.replay(trace, watch_step=step)
    # The worst gradient's bound already allows for the model's own noise.
    bound = verdict.bounds.get("gradient", ROUNDOFF["bf16"])
    is_slight = not any(finding.code in _LARGE_ERRORS for finding in verdict.findings)
    return first_diverging_layer(trace, replay, bound, is_slight)


def first_diverging_layer(
    trace: Trace, baseline: Trace, bound: float, is_slight: bool = False
) -> str:
    """Compare the layers at the last step of both traces, at which their outputs were recorded."""
    step, scale = trace.steps[-1], trace.ranks[-1].scales[-1]
    order = list(dict.fromkeys(baseline.ranks[-1].probes.layer_order))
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
        return (
            f"At step {step} no layer is clearly wrong: the error is smaller than one step's noise."
        )
    return (
        f"At step {step} every layer's output and its gradient match the baseline's: the fault "
        "lies in a parameter's own gradient, or comes after the backward pass."
    )
