"""Floors: how far fp32 itself moves under the noise of one half-precision rounding."""

from collections.abc import Callable, Sequence

import numpy as np

from ampcheck.checks.evidence import Doubt, Errors, Evidence, Results
from ampcheck.checks.needs import Need
from ampcheck.record.trace import Floats, Trace

CLOSER_STRENGTH = 2.0
"""The noise of a closer look, in roundings. It must flip every unit that real rounding can."""
_JUMP = 2.5

Draws = list[tuple[Sequence[int], Floats]]
"""The steps of each noisy replay, and its errors there."""

NOISY = Need(
    "noisy replay",
    lambda e: e.run.dtype == "fp32" or any(one.role("raw") for one in e.noisy),
)


def rounds_its_loss(trace: Trace, level: str | None) -> bool:
    """Return whether a closer look needs noise inside the cross-entropy too.

    O2 computes it in half precision, unless the run shows that the model keeps it in fp32.
    """
    computed = (entry for rank in trace.ranks for entry in rank.computed)
    dtypes = {dtype for _, kind, _, dtype in computed if kind == "cross-entropy"}
    return level == "O2" and dtypes != {"fp32"}


def judge(
    evidence: Evidence, code: str, bound: str, measure: Callable[[Trace], Errors], what: str
) -> Results:
    """Hold the run's errors to a multiple of the noisy replays'. `measure` serves for both.

    A ReLU or a router that rounding flips is a rare, large event, which one noisy pass a step
    does not show. So a step above its bound gets a closer look: many more passes at that step.
    """
    errors, factor = measure(evidence.trace), evidence.bounds[f"{bound}_floors"]
    first, closer = ([measure(one) for one in runs] for runs in (evidence.noisy, evidence.closer))
    floors: dict[str, Floats] = {}
    excess: dict[int, float] = {}
    for name, (steps, sizes) in errors.items():
        draws, more = ([one[name] for one in runs if name in one] for runs in (first, closer))
        floor = _floor(steps, draws)
        if more:
            usual = [float(np.median(_finite(own))) for _, own in draws]
            floor = np.maximum(floor, closer_floor(np.concatenate([own for _, own in more]), usual))
        shares = sizes / np.maximum(evidence.bounds[bound], factor * floor)
        floors[name] = floor
        for row in np.flatnonzero(np.isfinite(sizes) & (shares > 1)):
            excess[steps[row]] = max(shares[row], excess.get(steps[row], 0))
    if factor and excess:
        yield Doubt("steps", tuple(sorted(excess, key=lambda step: -excess[step])))
    yield from evidence.judge(code, bound, errors, what, floors if first or closer else None)


def _floor(steps: Sequence[int], draws: Draws) -> Floats:
    """Each step's own noise, or the run's typical noise where that is larger."""
    if not draws:
        return np.zeros(len(steps))
    typical = np.sqrt(np.mean(np.concatenate([_finite(sizes) for _, sizes in draws]) ** 2))
    own = [dict(zip(at, _finite(sizes), strict=True)) for at, sizes in draws]
    return np.array([max(typical, *(one.get(step, 0) for one in own)) for step in steps])


def closer_floor(sizes: Floats, first: Sequence[float]) -> float:
    """From a closer look's errors, and the usual error in each first look.

    The largest draw counts only if it is a jump, or a smooth model would lose power.
    """
    sizes = _finite(sizes)
    usual, largest = float(np.median(sizes)), float(sizes.max(initial=0))
    # At a doubtful step most draws may jump. The other steps then show what smooth noise is.
    smooth = min([usual, *(CLOSER_STRENGTH * size for size in first)])
    return (largest if largest > _JUMP * smooth else usual) / CLOSER_STRENGTH


def _finite(sizes: Floats) -> Floats:
    """Noise that is not finite must not lift a bound out of reach."""
    return np.where(np.isfinite(sizes), sizes, 0.0)
