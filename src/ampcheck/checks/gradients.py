"""Each gradient, as the optimizer receives it, matches the baseline's by relative norm.

The expected gradients come from the replay, which runs in fp32 at the run's own weights. Two
independent runs drift so far apart in 20 steps of bf16 that no useful bound would hold.
"""

from collections.abc import Mapping

import numpy as np

from ampcheck import thresholds
from ampcheck.checks import floors
from ampcheck.checks.evidence import (
    Errors,
    Evidence,
    Found,
    Results,
    and_more,
    given,
    shared_steps,
)
from ampcheck.checks.needs import FLOOR, REPLAY, Stage, declare, readable, tensors
from ampcheck.checks.reduction import KNOWN_CLIP, as_received, received_in
from ampcheck.record.halves import rounded
from ampcheck.record.series import Series, norms
from ampcheck.record.trace import Trace


class ExpectedGradients:
    """The expected gradients, and the norm by which each one's error is divided at each step."""

    def __init__(self, expected: Mapping[str, Series]) -> None:
        self.gradients = expected = {name: rows for name, rows in expected.items() if rows.steps}
        self.near_zero: list[str] = []
        self.typical: dict[str, float] = {}
        """Each gradient's usual size, over the model's average."""
        self.divisors: dict[str, dict[int, float]] = {}
        own = {name: norms(series.values) for name, series in expected.items()}
        squares: dict[int, float] = {}
        for name, series in expected.items():
            for step, norm in zip(series.steps, own[name], strict=True):
                squares[step] = squares.get(step, 0.0) + norm**2
        counts = {name: g.values[:1].size * (g.terms or 1) for name, g in expected.items()}
        elements = sum(counts.values())
        for name, series in expected.items():
            share = counts[name] / elements
            average = np.sqrt(np.array([squares[step] for step in series.steps]) * share)
            ratios = own[name] / average  # not finite where the baseline is all zero, or NaN
            ratios = ratios[np.isfinite(ratios)]
            typical = self.typical[name] = float(np.median(ratios)) if len(ratios) else 0.0
            if typical < thresholds.NEAR_ZERO_GRADIENT:
                self.near_zero.append(name)
            # A gradient can nearly cancel at one step, while its rounding does not.
            least = average * (1.0 if typical < thresholds.NEAR_ZERO_GRADIENT else typical)
            self.divisors[name] = dict(zip(series.steps, np.maximum(own[name], least), strict=True))

    def errors(self, gradients: Mapping[str, Series]) -> Errors:
        errors: Errors = {}
        for name, series in self.gradients.items():
            if name not in gradients or not (steps := shared_steps(gradients[name], series)):
                continue
            values, wanted = gradients[name].values_at(steps), series.values_at(steps)
            if values.shape != wanted.shape:
                errors[name] = steps, np.full(len(steps), np.inf)
            else:
                divisors = [self.divisors[name][step] for step in steps]
                errors[name] = steps, norms(values - wanted) / divisors
        return errors


@declare(
    "gradients", Stage.GRADIENTS, tensors("gradient"), REPLAY, FLOOR, readable("rules"), KNOWN_CLIP
)
def check(evidence: Evidence) -> Results:
    evidence = evidence.sketched()
    trace = evidence.trace
    expected = as_received(given(evidence.replay), trace)
    if not any(np.any(series.values) for series in expected.values()):
        message = (
            "the baseline's gradients are all zero, so comparing with them proves nothing. Use "
            "a loss that depends on the weights"
        )
        yield evidence.no_proof("gradients/near-zero", message)
        return
    yield from evidence.first_of("gradients/missing", _missing(evidence, expected))
    reference, received = ExpectedGradients(expected), received_in(trace)
    if extra := [n for n, series in received.items() if n not in expected and series.values.any()]:
        reason = f"{extra[0]} gets a gradient only under AMP. Give fp32 the same forward pass"
        yield evidence.no_evidence("gradients", reason + and_more(len(extra)))
    if small := reference.near_zero:
        yield (
            f"The baseline's gradient of {small[0]}{and_more(len(small))} is near zero: it was not "
            "compared by relative norm, only required to be small."
        )

    def measure(run: Trace) -> Errors:
        if run is trace:
            return reference.errors(received)
        noisy = as_received(run, trace)
        for name, series in received.items():
            # O2 unscales in fp16, where small gradients lose their digits by design.
            if name in noisy and series.steps and series.layouts[0].dtype == "fp16":
                spread = np.sqrt(series.terms or 1)  # of a sketch's sums over its elements
                noisy[name].values = rounded(noisy[name].values / spread, "fp16") * spread
        return reference.errors(noisy)

    message = "the gradient is off by {:.3g} of the baseline's norm"
    yield from floors.judge(evidence, "gradients/mismatch", "gradient", measure, message)


def _missing(evidence: Evidence, expected: Mapping[str, Series]) -> list[Found]:
    trace = evidence.trace
    by_step = zip(*(rank.stepped for rank in trace.ranks), strict=True)
    applied = {step for step, flags in zip(trace.steps, by_step, strict=True) if all(flags)}
    missing: list[Found] = []
    for name, series in expected.items():
        if trace.setup.rules and name not in trace.setup.rules and name in trace.role("raw"):
            continue  # no optimizer has this parameter
        received = trace.role("gradient").get(name)
        absent = applied.intersection(series.steps) - set(received.steps if received else ())
        # An expert need not get a gradient at a step where noise can route all its rows elsewhere.
        for noisy in (*evidence.noisy, *evidence.extra_noisy) if absent else ():
            ran = {step for raw in noisy.role("raw").values() for step in raw.steps}
            reached = noisy.role("raw").get(name)
            absent -= ran.difference(reached.steps if reached else ())
        if absent:
            missing.append((min(absent), name, "the optimizer received no gradient"))
    return missing
