"""Unscaling keeps the gradients. In fp16 it can be right to within a rounding, and give zero."""

import numpy as np

from ampcheck import thresholds
from ampcheck.checks.evidence import Evidence, Results, shared_steps
from ampcheck.checks.needs import Scope, Stage, declare
from ampcheck.checks.reduction import unscaled
from ampcheck.record.halves import SMALLEST_FP16

_IN_FP16 = Scope(
    "fp16 at O2 without master gradients",
    lambda e: (e.run.dtype, e.run.level, e.run.mastergrad) == ("fp16", "O2", False),
)


@declare("unscaling", Stage.REDUCTION, _IN_FP16)
def check(evidence: Evidence) -> Results:
    """The reduction check reports it if any of these tensors is missing."""
    trace, whole, lost, first_steps = evidence.trace, 0.0, {}, {}
    overflows = set(trace.overflow_steps)
    for name, wanted in unscaled(trace).items():
        received = trace.role("gradient").get(name)
        steps = shared_steps(wanted, received) if received else []
        if received and (steps := [step for step in steps if step not in overflows]):
            values, zeros = wanted.values_at(steps), received.values_at(steps) == 0
            if values.shape == zeros.shape:
                whole += float(np.sum(values**2))
                lost[name] = float(np.sum(values[zeros & (abs(values) < SMALLEST_FP16)] ** 2))
                first_steps[name] = steps[0]
    if whole and (share := (sum(lost.values()) / whole) ** 0.5) > thresholds.MOST_FLUSHED:
        name = max(lost, key=lost.__getitem__)
        message = (
            f"unscaling turns {share:.0%} of the gradients' norm into zero, since fp16 ends at "
            f"{SMALLEST_FP16:.0g}. Pass master_grad=True to paddle.amp.decorate"
        )
        yield evidence.finding("reduction/underflow", message, first_steps[name], name)
