"""No gradient is too large or too small throughout, and the run is steady enough to tell.

Rounding averages out of a gradient's size, so this sees an error far below one step's bound. It
reads the gradients before clipping, which would hide a common factor.
"""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from ampcheck.checks import floors
from ampcheck.checks.evidence import (
    ROUNDOFF,
    STEADIER,
    Doubt,
    Errors,
    Evidence,
    Results,
    Unchecked,
    given,
    norms,
    others,
    per_step,
    shared_steps,
)
from ampcheck.checks.gradients import Yardstick
from ampcheck.checks.needs import AMP, REPLAY, declare, readable, tensors
from ampcheck.checks.reduction import unscaled
from ampcheck.checks.verdict import Facts
from ampcheck.record.trace import Floats, Series

LEAST_STEPS = 6
SHARP = 6
"""A bound of at most so many roundings needs no pinned replay."""
BLIND = 0.5
"""Under a larger bound, a gradient of half its size would pass."""
_UNRELATED = 1.2
"""Two unrelated gradients of one size are 1.41 of that size apart."""
_CANCELLED = 0.1
"""A gradient under this share of the model's average is still held small by a wide bound."""
_PINS_HOLD = 0.25
"""A larger error across the gradient comes from inside a layer, where nothing is pinned."""
_LEAST_PINNED = 16
"""In fewer numbers, one step's noise can fall wholly along the gradient."""
_WHAT = "the gradient is systematically too large or too small, by {:.2%} of the baseline's"

Gradients = Mapping[str, Series]


@dataclass(frozen=True)
class _Size:
    """A gradient's size over the expected one's, less 1."""

    mean: float
    scatter: float
    """The standard error of the mean."""
    ambiguity: float
    """Noise shortens a projection and lengthens a norm. The truth lies between them."""
    steps: list[int]


@declare("systematic error", AMP, tensors("raw"), REPLAY, floors.NOISY, readable("scales"))
def check(evidence: Evidence) -> Results:
    evidence = evidence.sketched()
    trace, least = evidence.trace, evidence.bounds["systematic"]
    factor = evidence.bounds["systematic_floors"]
    yardstick = Yardstick(unscaled(given(evidence.replay)))
    first = [unscaled(run) for run in evidence.noisy]
    closer = [unscaled(run) for run in evidence.closer if _length(run.role("raw")) >= LEAST_STEPS]
    errors: Errors = {}
    floor: dict[str, Floats] = {}
    for name, raw in unscaled(trace).items():
        if own := _size(raw, yardstick, name, trace.overflow_steps):
            # Stronger noise overstates the floor, and a little of that is kept as a margin.
            found = [
                weight * _floor(noisy, own)
                for runs, weight in ((first, 1.0), (closer, 1.2 / floors.CLOSER_STRENGTH))
                for run in runs
                if name in run and (noisy := _size(run[name], yardstick, name, []))
            ]
            errors[name] = own.steps[-1:], np.array([abs(own.mean)])
            floor[name] = np.array([max(found, default=own.scatter)])
    if not errors:
        reason = f"no gradient has {LEAST_STEPS} steps to compare. Give more --steps"
        yield Unchecked("systematic error", reason)
        yield from _check_proof(evidence, {}, yardstick, first[0])
        return
    bounds = {name: max(least, factor * float(one[0])) for name, one in floor.items()}
    yield from evidence.judge("gradients/systematic", "systematic", errors, _WHAT, floor)
    if not all(errors[name][1][0] <= bound for name, bound in bounds.items()):
        yield from [Doubt("all steps")] if factor else []
        return
    if factor and max(bounds.values()) > max(least, SHARP * ROUNDOFF[evidence.run.dtype]):
        yield Doubt("pinned")
    if evidence.pinned:
        yield from _check_pinned(evidence, bounds)
    yield from _check_proof(evidence, bounds, yardstick, first[0])


def _check_pinned(evidence: Evidence, bounds: dict[str, float]) -> Results:
    """One step, in a replay whose layers give the run's own outputs. It tightens `bounds`.

    No unit can flip there, and no error can grow from layer to layer.
    """
    pinned, factor = given(evidence.pinned), evidence.bounds["systematic_floors"]
    yardstick = Yardstick(unscaled(pinned.replay))
    noisy = [unscaled(run) for run in pinned.noisy]
    errors: Errors = {}
    floor: dict[str, Floats] = {}
    for name, raw in unscaled(pinned.run).items():
        if name not in bounds or name in yardstick.near_zero or name not in yardstick.expected:
            continue
        wanted, step = yardstick.expected[name].values[-1:], pinned.run.steps[-1]
        if raw.steps[-1] != step or yardstick.expected[name].steps[-1] != step:
            continue
        along = _projections(raw.values[-1:], wanted)
        across = norms(raw.values[-1:] - per_step(along, wanted) * wanted) / norms(wanted)
        draws = [_projections(run[name].values[-1:], wanted) - 1 for run in noisy if name in run]
        # Whatever is left across the gradient could as well have fallen along it.
        own_floor = np.maximum(np.sqrt(np.mean(np.square(draws))), across / (2 * factor))
        if np.isfinite(own_floor[0]) and across[0] < _PINS_HOLD and wanted.size >= _LEAST_PINNED:
            errors[name], floor[name] = ([step], abs(along - 1)), own_floor
            limit = max(evidence.bounds["systematic"], factor * float(own_floor[0]))
            bounds[name] = min(bounds[name], limit)
    if errors:
        what = f"with every layer's output pinned, {_WHAT}"
        yield from evidence.judge(
            "gradients/systematic", "systematic", errors, what, floor, "pinned"
        )


def _check_proof(
    evidence: Evidence, systematic: Mapping[str, float], yardstick: Yardstick, noisy: Gradients
) -> Results:
    """Some bound must hold each gradient's size: the systematic one, or else each step's."""
    if not (factor := evidence.bounds["gradient_floors"]):
        return  # a written bound is its author's word on what a match proves
    noise = {
        name: float(np.median(sizes[np.isfinite(sizes)]))
        for name, (_, sizes) in yardstick.errors(noisy).items()
        if name not in yardstick.near_zero and np.isfinite(sizes).any()
    }
    if not noise:
        return
    bounds = {name: min(systematic.get(name, np.inf), factor * noise[name]) for name in noise}
    floor, bound = (float(np.median(list(by_name.values()))) for by_name in (noise, bounds))
    blind = [name for name in bounds if bounds[name] > BLIND]
    facts: Facts = {"floor": floor, "bound": bound}
    if bound > BLIND or floor > _UNRELATED:
        message = (
            f"the noise of one {evidence.run.dtype} rounding moves a typical fp32 gradient by "
            f"{floor:.3g} of its norm, and its size is only held to {bound:.0%}, so a match would "
            f"prove nothing. {STEADIER}"
        )
        yield evidence.no_proof("gradients/no-proof", message, facts)
    elif large := [name for name in blind if yardstick.typical[name] > _CANCELLED]:
        name = large[0]
        message = (
            f"rounding hides the gradient of {name}{others(len(large))}: its size is only held to "
            f"{bounds[name]:.0%}, so a match would prove nothing. {STEADIER}"
        )
        facts = {"floor": noise[name], "bound": bounds[name]}
        yield evidence.no_proof("gradients/no-proof", message, facts)
    elif blind:
        yield (
            f"The gradient of {blind[0]}{others(len(blind))} nearly cancels, and rounding hides "
            "its size: it was only required to be small."
        )


def _size(actual: Series, yardstick: Yardstick, name: str, left_out: list[int]) -> _Size | None:
    if name not in yardstick.expected or name in yardstick.near_zero:
        return None
    expected = yardstick.expected[name]
    # Where a gradient nearly cancels, its size says nothing.
    sizes = dict(zip(expected.steps, norms(expected.values), strict=True))
    steps = [
        step
        for step in shared_steps(actual, expected)
        if step not in left_out and sizes[step] > 0.1 * yardstick.divisors[name][step]
    ]
    if len(steps) < LEAST_STEPS:
        return None
    values, wanted = actual.values_at(steps), expected.values_at(steps)
    along, whole = _projections(values, wanted), norms(values) / norms(wanted)
    mean, scatter = _trimmed((along + whole) / 2 - 1)
    return _Size(mean, scatter, _trimmed(whole - along)[0], steps)


def _floor(noisy: _Size, own: _Size) -> float:
    # A scatter from few steps can be far too small. The run's own corrects it, within a limit.
    scatter = np.clip(own.scatter / np.sqrt(2), noisy.scatter, 3 * noisy.scatter)
    floor = scatter * max(1, 16 / len(own.steps)) + noisy.ambiguity / 8 + abs(noisy.mean) / 3
    return float(floor) if np.isfinite(floor) else 0.0


def _trimmed(values: Floats) -> tuple[float, float]:
    """The mean of the middle three fifths, which rare flips leave alone, and its standard error."""
    ordered, cut = np.sort(values), len(values) // 5
    middle = ordered[cut:-cut]
    spread = np.clip(ordered, middle[0], middle[-1]).std(ddof=1)
    return float(middle.mean()), float(spread * np.sqrt(len(values)) / len(middle))


def _projections(values: Floats, wanted: Floats) -> Floats:
    products = (values * wanted).reshape(len(wanted), -1).sum(axis=1)
    return np.asarray(products / norms(wanted) ** 2)


def _length(gradients: Gradients) -> int:
    return max((len(series.steps) for series in gradients.values()), default=0)
