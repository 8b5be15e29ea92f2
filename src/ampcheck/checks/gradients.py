"""Each gradient, as the optimizer receives it, matches the baseline's by relative norm.

The baseline computes its gradients at the case's own weights of each step. Two runs that go their
own ways drift so far apart in 20 steps of bf16 that no useful bound would hold.
"""

from collections.abc import Mapping

import numpy as np

from ampcheck.checks.evidence import Errors, Evidence, Results, given, norms, shared_steps
from ampcheck.checks.needs import REPLAY, declare, readable, tensors
from ampcheck.checks.reduction import KNOWN_CLIP, as_received
from ampcheck.record.trace import Series, Trace

NEAR_ZERO = 1e-4
"""A gradient this much smaller than the model's average is rounding noise in the baseline too."""


@declare("gradients", tensors("gradient"), REPLAY, readable("rules"), KNOWN_CLIP)
def check(evidence: Evidence) -> Results:
    trace, expected = evidence.trace, as_received(given(evidence.replay), evidence.trace)
    if not any(np.any(series.values) for series in expected.values()):
        message = "the baseline's gradients are all zero, so comparing with them proves nothing"
        yield evidence.finding("gradients/near-zero", message)
        return
    yield from evidence.first_of("gradients/missing", _missing(trace, expected))
    errors, near_zero = relative_errors(trace.role("gradient"), expected)
    if near_zero:
        yield (
            f"The baseline's gradient of {', '.join(near_zero)} is near zero: it was not compared "
            "by relative norm, only required to be small."
        )
    what = "the gradient is off by {:.3g} of the baseline's norm"
    yield from evidence.judge("gradients/mismatch", "gradient", errors, what)


def relative_errors(
    gradients: Mapping[str, Series], expected: Mapping[str, Series]
) -> tuple[Errors, list[str]]:
    """Each gradient's error by step, and the parameters whose expected gradient is near zero."""
    squares: dict[int, float] = {}
    for series in expected.values():
        for step, norm in zip(series.steps, norms(series.values), strict=True):
            squares[step] = squares.get(step, 0.0) + norm**2
    elements = sum(series.values[:1].size for series in expected.values())

    errors: Errors = {}
    near_zero = []
    for name, series in expected.items():
        if name not in gradients or not (steps := shared_steps(gradients[name], series)):
            continue
        values, wanted = gradients[name].at(steps).values, series.at(steps).values
        if values.shape != wanted.shape:
            errors[name] = steps, np.full(len(steps), np.inf)
            continue
        average = np.sqrt(np.array([squares[step] for step in steps]) * wanted[0].size / elements)
        typical = float(np.median(norms(wanted) / average))
        if typical < NEAR_ZERO:
            near_zero.append(name)
        # A small parameter's gradient can nearly cancel at one step, while its rounding does not.
        floor = average * (1.0 if typical < NEAR_ZERO else typical)
        errors[name] = steps, norms(values - wanted) / np.maximum(norms(wanted), floor)
    return errors, near_zero


def _missing(trace: Trace, expected: Mapping[str, Series]) -> list[tuple[int, str, str]]:
    by_step = zip(*(rank.stepped for rank in trace.ranks), strict=True)
    applied = {step for step, flags in zip(trace.steps, by_step, strict=True) if all(flags)}
    missing = []
    for name, series in expected.items():
        received = trace.role("gradient").get(name)
        if absent := applied.intersection(series.steps) - set(received.steps if received else ()):
            missing.append((min(absent), name, "the optimizer received no gradient"))
    return missing
