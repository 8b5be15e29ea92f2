"""A case matches its twin: the same case run again, or without one of its features."""

import functools

import numpy as np

from ampcheck.cases.features import TWINS
from ampcheck.cases.terms import Twin
from ampcheck.checks import needs
from ampcheck.checks.evidence import (
    Errors,
    Evidence,
    Found,
    Results,
    SampleRequest,
    and_more,
    given,
    shared_steps,
    state_roles,
)
from ampcheck.checks.gradients import ExpectedGradients
from ampcheck.checks.loss import band_and_floor
from ampcheck.checks.reduction import as_received
from ampcheck.checks.verdict import Finding
from ampcheck.record.series import Floats, differing_rows


def _check_identical(kind: Twin, evidence: Evidence) -> Results:
    trace, twin, label = evidence.trace, evidence.twins[kind.name], kind.label
    numbers = {
        "loss": (trace.losses, twin.losses),
        "loss scale": (trace.ranks[0].scales, twin.ranks[0].scales),
    }
    found: list[Found] = [
        (row, "", f"the {what} is {ours[row]:.9g}, and {theirs[row]:.9g} in {label}")
        for what, (ours, theirs) in numbers.items()
        for row in differing_rows(np.array(ours), np.array(theirs))[:1]
    ]
    unmatched = []
    for role in ("gradient", *state_roles(trace), *["buffer"] * (kind.name != "recompute")):
        for name, series in trace.role(role).items():
            other = twin.role(role).get(name)
            if other and (steps := shared_steps(series, other)):
                rows = differing_rows(series.values_at(steps), other.values_at(steps))
                message = f"its {role} is not bit-identical to that of {label}"
                found += [(steps[row], name, message) for row in rows[:1]]
            # Loading a checkpoint gives state even to a parameter that no step updates.
            is_due = role in ("weight", "buffer") or name in trace.role("gradient")
            if is_due and not set(series.steps) <= set(other.steps if other else ()):
                unmatched.append(f"{label} lacks the {role} of {name}")
    yield from evidence.first_of(f"{kind.check}/differs", found)
    if unmatched and not found:
        yield evidence.no_evidence(kind.check, unmatched[0] + and_more(len(unmatched)))


def _check_close(kind: Twin, evidence: Evidence) -> Results:
    """Compare all losses, and the first gradients, for which both runs have the same weights."""
    trace, twin = evidence.trace, evidence.twins[kind.name]
    gaps = np.abs(np.subtract(trace.losses, twin.losses)) / (1 + np.abs(twin.losses))
    errors = ExpectedGradients(twin.role("gradient")).errors(trace.role("gradient"))
    first: Errors = {name: (steps[:1], sizes[:1]) for name, (steps, sizes) in errors.items()}
    loss_bound, bound, floors, drift = "twin_loss", "twin_gradient", None, None
    if given(evidence.case).rounds_unlike(kind):
        # Each run is one floor from fp32, so they are sqrt(2) floors apart.
        loss_bound, bound, floors = "loss_rtol", "gradient", _joint_floors(evidence, first)
        if evidence.baseline:
            floor = band_and_floor(evidence, twin.losses)[1]
            drift = {"": np.sqrt(2) * floor / (1 + np.abs(twin.losses))}
    what = f"the loss is off by {{:.3g}} of {kind.label}'s"
    losses: Errors = {"": (trace.steps, gaps)}
    for result in evidence.judge(
        f"{kind.check}/loss", loss_bound, losses, what, drift, "twin_loss"
    ):
        if drift and isinstance(result, Finding):
            yield SampleRequest("curve")
        yield result
    what = f"the gradient is off by {{:.3g}} of {kind.label}'s norm"
    yield from evidence.judge(f"{kind.check}/gradient", bound, first, what, floors, "twin_gradient")


def _joint_floors(evidence: Evidence, errors: Errors) -> dict[str, Floats] | None:
    if not evidence.replay or not evidence.noisy:
        return None
    expected = ExpectedGradients(as_received(evidence.replay, evidence.trace))
    noise = expected.errors(as_received(evidence.noisy[0], evidence.trace))
    typical = {name: np.sqrt(2 * np.mean(sizes**2)) for name, (_, sizes) in noise.items()}
    return {name: np.nan_to_num([typical.get(name, 0.0)]) for name in errors}


def _declared(kind: Twin) -> needs.Check:
    scope = needs.Scope(
        f"cases that are compared with {kind.label}",
        lambda evidence: evidence.case is not None and kind in evidence.case.twins(),
    )
    needed = [needs.twin(kind.name), needs.tensors("weight")]
    if kind.rounds_differently:
        needed.append(needs.FLOOR)
    declare = needs.declare(f"{kind.name} twin", needs.Stage.TWINS, scope, *needed)
    return declare(functools.partial(_check_identical if kind.is_exact else _check_close, kind))


CHECKS = {name: _declared(kind) for name, kind in TWINS.items()}
