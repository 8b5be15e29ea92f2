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


def check(evidence: Evidence) -> Results:
    trace = evidence.trace
    left = [entry for rank in trace.ranks for entry in rank.uncleared]
    message = "the gradient is not zero after clear_grad"
    yield from evidence.first_of("accumulation/uncleared", [(*entry, message) for entry in left])

    roles = [trace.role(f"micro{index}") for index in range(evidence.case.micro_batches)]
    overflows = set(trace.overflow_steps)
    errors: Errors = {}
    for name, raw in trace.role("raw").items():
        parts = [role[name] for role in roles if name in role]
        steps = [step for step in shared_steps(raw, *parts) if step not in overflows]
        if len(parts) == len(roles) and steps:
            raw, parts = raw.at(steps), [part.at(steps) for part in parts]
            total = sum((part.values for part in parts[1:]), parts[0].values)
            magnitudes = sum((part.magnitudes for part in parts[1:]), parts[0].magnitudes)
            errors[name] = (
                steps,
                in_roundings(raw.values, total, rounding(magnitudes, coarsest(raw))),
            )
    what = (
        "the accumulated gradient is not the sum of the micro-batches' in its own dtype: "
        "it is off by {:.3g} rounding errors"
    )
    yield from evidence.judge("accumulation/mismatch", "reduction", errors, what)
