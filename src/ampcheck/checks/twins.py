"""A run equals its twin: itself repeated, not recomputed, not interrupted, or in dygraph mode."""

import functools

import numpy as np

from ampcheck.checks.evidence import Errors, Evidence, Results, others, shared_steps
from ampcheck.checks.gradients import relative_errors
from ampcheck.checks.needs import Check, Scope, declare, feature, tensors, twin
from ampcheck.record.trace import STATE_ROLES, differing_rows


def _identical(name: str, word: str, label: str, *scopes: Scope, code: str = "") -> Check:
    judge = functools.partial(_check_identical, word=word, check_name=code or name, label=label)
    return declare(name, feature(word), *scopes, twin(word), tensors("weight"))(judge)


def _check_identical(evidence: Evidence, word: str, check_name: str, label: str) -> Results:
    twin = evidence.twins[word]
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
    unmatched = []
    for role in ("gradient", *STATE_ROLES):
        for name, series in trace.role(role).items():
            other = twin.role(role).get(name)
            if other and (steps := shared_steps(series, other)):
                rows = differing_rows(series.at(steps).values, other.at(steps).values)
                message = f"its {role} is not bit-identical to that of {label}"
                found += [(steps[row], name, message) for row in rows[:1]]
            if not other or not set(series.steps) <= set(other.steps):
                unmatched.append(f"{label} lacks the {role} of {name}")
    yield from evidence.first_of(f"{check_name}/differs", found)
    if unmatched and not found:
        yield evidence.no_evidence(check_name, unmatched[0] + others(len(unmatched)))


check_repeat = _identical("determinism", "repeat", "a second run with the same seed")
check_recompute = _identical("recompute", "recompute", "the run without recompute")
check_resume = _identical(
    "unbroken run",
    "resume",
    "the unbroken run",
    Scope("runs that keep their layout", lambda e: not e.has("relayout")),
    code="checkpoint",
)


@declare("static", feature("static"), twin("static"), tensors("gradient"))
def check_static(evidence: Evidence) -> Results:
    """At the first update both have the same weights, and differ only in the order of rounding."""
    trace, twin = evidence.trace, evidence.twins["static"]
    gaps = np.abs(np.subtract(trace.losses, twin.losses)) / (1 + np.abs(twin.losses))
    what = "the loss is off by {:.3g} of the dygraph twin's"
    yield from evidence.judge("static/loss", "twin_loss", {"": (trace.steps, gaps)}, what)
    errors, _ = relative_errors(trace.role("gradient"), twin.role("gradient"))
    first: Errors = {name: (steps[:1], sizes[:1]) for name, (steps, sizes) in errors.items()}
    what = "the gradient is off by {:.3g} of the dygraph twin's norm"
    yield from evidence.judge("static/gradient", "twin_gradient", first, what)
