"""The optimizer receives the backward pass's gradients: summed, unscaled, clipped and regularized.

This check uses no fp32 run. So it is exact to rounding at every step, and finds faults that
affect fp32 too.
"""

from collections import defaultdict
from dataclasses import replace

import numpy as np

from ampcheck.checks.evidence import (
    Errors,
    Evidence,
    Results,
    coarsest,
    in_roundings,
    per_step,
    rounding,
    shared_steps,
)
from ampcheck.checks.factors import with_factor
from ampcheck.checks.needs import Need, Stage, declare, readable, tensors
from ampcheck.checks.settings import is_made_by_suite
from ampcheck.record.hyperparameters import Clip, UpdateRule
from ampcheck.record.series import Series
from ampcheck.record.trace import Trace

_CLIPS = ("global_norm", "norm", "value")
_NO_RULE = UpdateRule("")

KNOWN_CLIP = Need(
    "rule for this kind of gradient clip",
    lambda e: all(r.clip.kind in _CLIPS for r in e.trace.setup.rules.values() if r.clip),
)


@declare(
    "reduction",
    Stage.REDUCTION,
    *(tensors("raw"), tensors("gradient"), readable("rules"), readable("scales"), KNOWN_CLIP),
)
def check(evidence: Evidence) -> Results:
    trace, overflows = evidence.trace, set(evidence.trace.overflow_steps)
    expected, gradients = as_received(trace, trace), trace.role("gradient")
    sketched = trace.sketched()
    sketches = {name: g for name, g in sketched.role("gradient").items() if g.terms}
    if large := [name for name in sketches if _is_linear(trace, name)]:
        sums = as_received(sketched, trace)
        expected |= {name: sums[name] for name in large if name in sums}
        gradients = gradients | {name: sketches[name] for name in large}
    is_clipped = bool(trace.setup.clip_norm) or any(r.clip for r in trace.setup.rules.values())
    norm_dtype = coarsest(*trace.role("raw").values())
    errors: Errors = {}
    compared = {}
    for name, received in gradients.items():
        if name not in expected:
            continue
        if steps := [s for s in shared_steps(received, expected[name]) if s not in overflows]:
            wanted, received = expected[name].at(steps), received.at(steps)
            # One gradient in half precision limits the precision of the norm, and so of all.
            dtype = norm_dtype if is_clipped else coarsest(wanted, received)
            unit = rounding(wanted.magnitudes, dtype, wanted.terms)
            errors[name] = steps, in_roundings(received.values, wanted.values, unit)
            compared[name] = received.values, wanted.values
    code, clipped = (
        ("clipping/mismatch", " and clipped") if is_clipped else ("reduction/mismatch", "")
    )
    what = (
        f"the optimizer's gradient is not the backward pass's, summed over ranks, "
        f"unscaled{clipped}: it is off by {{:.3g}} rounding errors"
    )
    yield from with_factor(evidence.judge(code, "reduction", errors, what), errors, compared)
    if unmatched := [name for name in trace.role("gradient") if name not in trace.role("raw")]:
        yield evidence.no_evidence("reduction", f"no raw gradient of {unmatched[0]}")
    if (
        (threshold := trace.setup.clip_norm)
        and evidence.replay
        and is_made_by_suite(evidence, "optimizer")
    ):
        seen = _clipped_norms(evidence.replay, trace).values()
        norms = [norm for by_step in seen for norm in by_step.values()]
        if norms and not any(threshold < norm for norm in norms):
            message = f"the gradient norm never passed {threshold:.3g}, so no step was clipped"
            yield evidence.no_proof("clipping/never-fired", f"{message}. Lower the threshold")


def as_received(source: Trace, run: Trace) -> dict[str, Series]:
    """Return what the optimizers of `run` must receive, given the raw gradients of `source`.

    The clip is computed here, independently of Paddle's. A sketch gets no clip by value and no
    regularizer, as those are not linear.
    """
    norms, received = _clipped_norms(source, run), {}
    for name, raw in source.role("raw").items():
        if not raw.steps:
            continue
        rule = run.setup.rules.get(name, _NO_RULE)
        clip, factors = rule.clip, np.ones(len(raw.steps))
        if clip and (by_step := norms.get(_clipped_with(name, clip))):
            divisors = [max(by_step[step], clip.limit) + clip.epsilon for step in raw.steps]
            factors = clip.limit / np.array(divisors)
        factor = per_step(np.nan_to_num(factors, nan=1.0) / _scales(source, raw), raw.values)
        values, magnitudes = raw.values * factor, raw.magnitudes * factor
        if clip and clip.kind == "value" and not raw.terms:
            values = np.clip(values, clip.low, clip.limit)
        if (rule.l1 or rule.l2) and not raw.terms:
            weights = run.role("weight")[name].values_at(raw.steps)
            term = rule.l1 * np.sign(weights) + rule.l2 * weights
            values, magnitudes = values + term, magnitudes + abs(term)
        received[name] = replace(raw, values=values, magnitudes=magnitudes, whole_norms=None)
    return received


def received_in(trace: Trace) -> dict[str, Series]:
    """Return the optimizers' gradients, in the form that `as_received` gives."""
    received = trace.role("gradient")
    if names := [n for n, g in received.items() if g.terms and not _is_linear(trace, n)]:
        # Use their raw gradients instead. The reduction check compares samples of the two.
        linear = as_received(trace, trace)
        return received | {
            name: linear[name].at(shared_steps(linear[name], received[name]))
            for name in names
            if name in linear
        }
    return received


def _is_linear(trace: Trace, name: str) -> bool:
    """Return whether the optimizer's gradient is a multiple of the backward pass's."""
    rule = trace.setup.rules.get(name, _NO_RULE)
    return not (rule.l1 or rule.l2 or (rule.clip and rule.clip.kind == "value"))


def unscaled(trace: Trace) -> dict[str, Series]:
    """Return the raw gradients divided by the loss scale, without any clip."""
    return {
        name: replace(raw, values=raw.values / per_step(_scales(trace, raw), raw.values))
        for name, raw in trace.role("raw").items()
        if raw.steps
    }


def _clipped_norms(source: Trace, run: Trace) -> dict[Clip | str, dict[int, float]]:
    """Return, by step, the unscaled norm of each set of gradients that is clipped together."""
    squares: dict[Clip | str, dict[int, float]] = defaultdict(lambda: defaultdict(float))
    for name, raw in source.role("raw").items():
        clip = run.setup.rules.get(name, _NO_RULE).clip
        if raw.steps and clip and clip.kind != "value":
            for step, norm in zip(raw.steps, raw.norms() / _scales(source, raw), strict=True):
                squares[_clipped_with(name, clip)][step] += norm**2
    return {
        key: {step: float(np.sqrt(square)) for step, square in by_step.items()}
        for key, by_step in squares.items()
    }


def _clipped_with(name: str, clip: Clip) -> Clip | str:
    return clip if clip.kind == "global_norm" else name


def _scales(trace: Trace, raw: Series) -> list[float]:
    scales, first = trace.ranks[raw.ranks[0]].scales, trace.setup.first_step
    return [scales[step - first] or float("nan") for step in raw.steps]
