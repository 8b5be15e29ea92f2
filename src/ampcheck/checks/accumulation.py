"""A step's gradient is the sum of its micro-batches', and nothing is left from the step before."""

from ampcheck.checks.evidence import (
    Errors,
    Evidence,
    Results,
    coarsest,
    in_roundings,
    rounding,
    shared_steps,
)
from ampcheck.checks.factors import with_factor
from ampcheck.checks.needs import STEPS, Need, Scope, Stage, declare, has_tensors, readable, tensors


@declare("clearing", Stage.REDUCTION, STEPS, readable("raw"))
def check_cleared(evidence: Evidence) -> Results:
    left = [entry for rank in evidence.trace.ranks for entry in rank.uncleared]
    message = "the gradient is not zero after clear_grad"
    yield from evidence.first_of("accumulation/uncleared", [(*entry, message) for entry in left])


def _micro_roles(evidence: Evidence) -> list[str]:
    return [f"micro{index}" for index in range(evidence.run.micro_batches)]


@declare(
    "accumulation",
    Stage.REDUCTION,
    Scope("runs with micro-batches", lambda evidence: evidence.run.micro_batches > 1),
    Scope(
        "runs whose micro-batch gradients can be recorded",
        lambda e: not (e.case and e.case.hides_micro_batches),
    ),
    tensors("raw"),
    Need(
        "micro-batch tensors", lambda e: all(has_tensors(e.trace, role) for role in _micro_roles(e))
    ),
)
def check(evidence: Evidence) -> Results:
    trace = evidence.trace.sketched()
    roles = [trace.role(role) for role in _micro_roles(evidence)]
    overflows = set(trace.overflow_steps)
    errors: Errors = {}
    compared = {}
    for name, raw in trace.role("raw").items():
        parts = [role[name] for role in roles if name in role]
        steps = [step for step in shared_steps(raw, *parts) if step not in overflows]
        # In a script, each backward pass may reach other parameters.
        if len(parts) >= (len(roles) if evidence.case else 1) and steps:
            raw, parts = raw.at(steps), [part.at(steps) for part in parts]
            total = sum((part.values for part in parts[1:]), parts[0].values)
            magnitudes = sum((part.magnitudes for part in parts[1:]), parts[0].magnitudes)
            errors[name] = (
                steps,
                in_roundings(raw.values, total, rounding(magnitudes, coarsest(raw), raw.terms)),
            )
            compared[name] = raw.values, total
    what = (
        "the accumulated gradient is not the sum of the micro-batches' in its own dtype: "
        "it is off by {:.3g} rounding errors"
    )
    results = evidence.judge("accumulation/mismatch", "reduction", errors, what)
    yield from with_factor(results, errors, compared)
