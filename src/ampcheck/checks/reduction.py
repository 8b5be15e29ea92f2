"""The optimizer receives the backward pass's gradients: summed, unscaled, and clipped by norm.

This needs no baseline, so it is exact to rounding at every step, and sees a fault that the
baseline shares.
"""

import numpy as np

from ampcheck.checks.evidence import (
    Errors,
    Evidence,
    Results,
    coarsest,
    in_roundings,
    norms,
    per_step,
    rounding,
    shared_steps,
)
from ampcheck.checks.needs import declare, tensors
from ampcheck.record.trace import Trace


@declare("reduction", tensors("raw"), tensors("gradient"))
def check(evidence: Evidence) -> Results:
    trace, threshold = evidence.trace, evidence.trace.setup.clip_norm
    raws, factors = trace.role("raw"), clip_factors(trace)
    norm_dtype = coarsest(*raws.values())
    errors: Errors = {}
    unmatched = []
    for name, received in trace.role("gradient").items():
        if name not in raws:
            unmatched.append(name)
            continue
        if not (steps := [step for step in shared_steps(received, raws[name]) if step in factors]):
            continue
        raw, received = raws[name].at(steps), received.at(steps)
        factor = per_step([factors[s] / _scale(trace, s, raw.ranks[0]) for s in steps], raw.values)
        # One half gradient makes the norm, and so every clipped gradient, only as exact as it is.
        unit = rounding(
            raw.magnitudes * factor, norm_dtype if threshold else coarsest(raw, received)
        )
        errors[name] = steps, in_roundings(received.values, raw.values * factor, unit)
    code, duty = ("clipping/mismatch", " and clipped") if threshold else ("reduction/mismatch", "")
    what = (
        f"the optimizer's gradient is not the backward pass's, summed over ranks, unscaled{duty}: "
        "it is off by {:.3g} rounding errors"
    )
    yield from evidence.judge(code, "reduction", errors, what)
    if unmatched:
        yield evidence.no_evidence("reduction", f"no raw gradient of {unmatched[0]}")
    replay = evidence.replay if evidence.case else None  # a script's clip may well never fire
    if threshold and replay and min(clip_factors(replay).values(), default=1) > 0.9:
        message = f"the gradient norm never clearly passed {threshold:.3g}, so no step was clipped"
        yield evidence.finding("clipping/never-fired", message)


def clip_factors(trace: Trace) -> dict[int, float]:
    """What clipping must multiply the gradients by, at each step without an overflow."""
    squares: dict[int, float] = {}
    for raw in trace.role("raw").values():
        for step, norm in zip(raw.steps, norms(raw.values), strict=True):
            squares[step] = squares.get(step, 0.0) + (norm / _scale(trace, step, raw.ranks[0])) ** 2
    overflows, threshold = set(trace.overflow_steps), trace.setup.clip_norm
    return {
        step: threshold / max(float(np.sqrt(square)), threshold) if threshold else 1.0
        for step, square in squares.items()
        if step not in overflows
    }


def _scale(trace: Trace, step: int, rank: int) -> float:
    return trace.ranks[rank].scales[step - trace.setup.first_step] or float("nan")
