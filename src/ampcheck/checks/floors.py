"""Floors: how far fp32 itself moves under the noise of one half-precision rounding."""

from collections.abc import Callable, Sequence

import numpy as np

from ampcheck import thresholds
from ampcheck.checks.evidence import Errors, Evidence, Results, SampleRequest
from ampcheck.record.series import Floats
from ampcheck.record.trace import Trace

Draws = list[tuple[Sequence[int], Floats]]
"""The steps of each noisy replay, and its errors there."""


def rounds_its_loss(trace: Trace, level: str | None) -> bool:
    """Return whether extra noise samples need noise inside the cross-entropy too.

    O2 computes it in half precision, unless the run shows that the model keeps it in fp32.
    """
    computed = (entry for rank in trace.ranks for entry in rank.computed)
    dtypes = {dtype for _, kind, _, dtype in computed if kind == "cross-entropy"}
    return level == "O2" and dtypes != {"fp32"}


def judge(
    evidence: Evidence, code: str, bound: str, measure: Callable[[Trace], Errors], message: str
) -> Results:
    """Bound the run's errors by a multiple of the noisy replays'. `measure` computes both.

    A ReLU or a router that rounding flips is a rare, large event, which one noisy pass a step
    does not show. So a step above its bound gets extra samples: many more passes at that step.
    An error at most steps is no such event, and gets only the few passes of a systematic error.
    """
    errors, multiple = measure(evidence.trace), evidence.bounds[f"{bound}_floors"]
    first, extra = (
        [measure(run) for run in runs] for runs in (evidence.noisy, evidence.extra_noisy)
    )
    floors: dict[str, Floats] = {}
    excess: dict[int, float] = {}
    is_lasting = False
    for name, (steps, sizes) in errors.items():
        draws, more = ([run[name] for run in runs if name in run] for runs in (first, extra))
        floor = _floor(steps, draws)
        if more:
            usual = [float(np.median(_finite(own))) for _, own in draws]
            floor = np.maximum(floor, extra_floor(np.concatenate([own for _, own in more]), usual))
        shares = sizes / np.maximum(evidence.bounds[bound], multiple * floor)
        floors[name] = floor
        above = np.flatnonzero(np.isfinite(sizes) & (shares > 1))
        is_lasting |= len(above) > max(len(steps), thresholds.SYSTEMATIC_LEAST_STEPS) / 2
        for row in above:
            excess[steps[row]] = max(shares[row], excess.get(steps[row], 0))
    if multiple and is_lasting:
        yield SampleRequest("all steps")
    elif multiple and excess:
        yield SampleRequest("steps", tuple(sorted(excess, key=lambda step: -excess[step])))
    yield from evidence.judge(code, bound, errors, message, floors if first or extra else None)


def _floor(steps: Sequence[int], draws: Draws) -> Floats:
    """Return each step's own noise, or the run's typical noise where that is larger."""
    if not draws:
        return np.zeros(len(steps))
    typical = np.sqrt(np.mean(np.concatenate([_finite(sizes) for _, sizes in draws]) ** 2))
    own = [dict(zip(at, _finite(sizes), strict=True)) for at, sizes in draws]
    return np.array([max(typical, *(by_step.get(step, 0) for by_step in own)) for step in steps])


def extra_floor(sizes: Floats, first: Sequence[float]) -> float:
    """Return the floor from the extra samples' errors. `first` has each earlier sample's median.

    The largest error counts only if it is a jump. Otherwise more samples alone would widen the
    bounds of a model without units that flip.
    """
    sizes = _finite(sizes)
    usual, largest = float(np.median(sizes)), float(sizes.max(initial=0))
    # At a step above its bound most draws may jump. The other steps then show what smooth noise is.
    smooth = min([usual, *(thresholds.EXTRA_STRENGTH * size for size in first)])
    return (
        largest if largest > thresholds.JUMP_RATIO * smooth else usual
    ) / thresholds.EXTRA_STRENGTH


def _finite(sizes: Floats) -> Floats:
    """Replace NaN and infinity with 0, so that they cannot raise a bound."""
    return np.where(np.isfinite(sizes), sizes, 0.0)
