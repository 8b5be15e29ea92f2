"""A run equals its twin: itself repeated, not recomputed, not interrupted, or in dygraph mode."""

import numpy as np

from ampcheck.checks.evidence import Errors, Evidence, Results, shared_steps
from ampcheck.checks.gradients import relative_errors
from ampcheck.trace import STATE_ROLES, Trace, differing_rows

_IDENTICAL = {
    "repeat": ("determinism", "a second run with the same seed"),
    "recompute": ("recompute", "the run without recompute"),
    "resume": ("checkpoint", "the unbroken run"),
}


def check(evidence: Evidence) -> Results:
    for word, twin in evidence.twins.items():
        if word == "static":
            yield from _check_close(evidence, twin)
        elif word in _IDENTICAL:
            yield from _check_identical(evidence, twin, *_IDENTICAL[word])


def _check_identical(evidence: Evidence, twin: Trace, check_name: str, label: str) -> Results:
    trace = evidence.trace
    numbers = {
        "loss": (trace.losses, twin.losses),
        "loss scale": (trace.ranks[0].scales, twin.ranks[0].scales),
    }
    found = [
        (row, "", f"the {what} is {ours[row]:.9g}, and {theirs[row]:.9g} in {label}")
        for what, (ours, theirs) in numbers.items()
        for row in differing_rows(np.array(ours), np.array(theirs))[:1]
    ]
    for role in ("gradient", *STATE_ROLES):
        for name, series in trace.role(role).items():
            other = twin.role(role).get(name)
            if other and (steps := shared_steps(series, other)):
                rows = differing_rows(series.at(steps).values, other.at(steps).values)
                message = f"its {role} is not bit-identical to that of {label}"
                found += [(steps[row], name, message) for row in rows[:1]]
    yield from evidence.first_of(f"{check_name}/differs", found)


def _check_close(evidence: Evidence, twin: Trace) -> Results:
    """At the first update both have the same weights, and differ only in the order of rounding."""
    trace = evidence.trace
    gaps = np.abs(np.subtract(trace.losses, twin.losses)) / (1 + np.abs(twin.losses))
    what = "the loss is off by {:.3g} of the dygraph twin's"
    yield from evidence.judge("static/loss", "twin_loss", {"": (trace.steps, gaps)}, what)
    errors, _ = relative_errors(trace.role("gradient"), twin.role("gradient"))
    first: Errors = {name: (steps[:1], sizes[:1]) for name, (steps, sizes) in errors.items()}
    what = "the gradient is off by {:.3g} of the dygraph twin's norm"
    yield from evidence.judge("static/gradient", "twin_gradient", first, what)
