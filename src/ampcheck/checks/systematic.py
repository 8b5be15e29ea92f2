"""No gradient is too large or too small on average, and the noise is low enough to tell.

Rounding errors average out of a gradient's size, so this check sees errors far below one step's
bound. It reads the gradients before clipping, which would hide a common factor.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ampcheck import thresholds
from ampcheck.checks.evidence import (
    HOW_TO_LOWER_NOISE,
    PINNED_REPLAY,
    ROUNDOFF,
    Errors,
    Evidence,
    Results,
    SampleRequest,
    Unchecked,
    and_more,
    given,
    per_step,
    shared_steps,
)
from ampcheck.checks.floors import rounds_its_loss
from ampcheck.checks.gradients import ExpectedGradients
from ampcheck.checks.needs import AMP, FLOOR, REPLAY, Stage, declare, readable, tensors
from ampcheck.checks.reduction import unscaled
from ampcheck.checks.verdict import Facts
from ampcheck.record.series import Floats, Series, norms
from ampcheck.record.trace import Trace

_MESSAGE = "the gradient is systematically too large or too small, by {:.2%} of the baseline's"
_FAR_OFF = 10
"""Spares reruns: extra samples raise a bound far less than this many times."""

Gradients = Mapping[str, Series]


@dataclass(frozen=True)
class _SizeError:
    """A gradient's size over the expected size, minus 1, averaged over `steps`."""

    mean: float
    standard_error: float
    ambiguity: float
    """Noise shortens a projection and lengthens a norm, so the true size lies between the two.

    `mean` is their midpoint, and this is its distance from either.
    """
    steps: list[int]


class _Spread(NamedTuple):
    """How far some runs' gradients lie from the exact one, relative to its norm."""

    along: Floats
    """For each run and step."""
    across: float
    """The largest of the runs' medians."""


@declare(
    "systematic error", Stage.GRADIENTS, AMP, tensors("raw"), REPLAY, FLOOR, readable("scales")
)
def check(evidence: Evidence) -> Results:
    evidence = evidence.sketched()
    trace, least = evidence.trace, evidence.bounds["systematic"]
    multiple = evidence.bounds["systematic_floors"]
    expected = ExpectedGradients(unscaled(given(evidence.replay)))
    noisy = [unscaled(run) for run in evidence.noisy]
    samples = [(run, 1.0) for run in noisy]
    samples += [
        (unscaled(run), 1 / thresholds.EXTRA_STRENGTH)
        for run in evidence.extra_noisy
        if _is_long(run)
    ]
    errors: Errors = {}
    floors: dict[str, Floats] = {}
    for name, raw in unscaled(trace).items():
        if error := _size_error(raw, expected, name, trace.overflow_steps):
            by_sample = [
                weight * _floor(noise, len(error.steps), multiple)
                for run, weight in samples
                if name in run and (noise := _size_error(run[name], expected, name, []))
            ]
            errors[name] = error.steps[-1:], np.array([abs(error.mean)])
            floors[name] = np.array([max(by_sample, default=error.standard_error)])
    if not errors:
        steps = thresholds.SYSTEMATIC_LEAST_STEPS
        reason = f"no gradient has {steps} steps to compare. Give more --steps"
        yield Unchecked("systematic error", reason)
        yield from _check_noise_is_low(evidence, {}, expected, noisy[0])
        return
    bounds = {name: max(least, multiple * float(floor[0])) for name, floor in floors.items()}
    yield from evidence.judge("gradients/systematic", "systematic", errors, _MESSAGE, floors)
    if not all(errors[name][1][0] <= bound for name, bound in bounds.items()):
        if multiple:
            yield SampleRequest("all steps")
        return
    tight_enough = max(least, thresholds.PIN_ABOVE_ROUNDINGS * ROUNDOFF[evidence.run.dtype])
    if evidence.pinned:
        if not evidence.case:  # which pins one step, where a rare flip could be any error
            yield from _check_pinned_steps(evidence)
        yield from _check_pinned(evidence, bounds)
    elif failure := evidence.unavailable.get(PINNED_REPLAY):
        yield evidence.no_evidence("systematic error", failure)
    elif multiple and max(bounds.values()) > tight_enough:
        yield SampleRequest("pinned")
    yield from _check_noise_is_low(evidence, bounds, expected, noisy[0])


def is_far_off(evidence: Evidence) -> bool:
    """Return whether a gradient of ordinary size is far above its bound at most steps.

    Extra noise samples add flipped units, fp16's underflow and the rounding of a half loss. A flip
    is rare, and underflow may take only a small share of such a gradient.
    """
    evidence, run = evidence.sketched(), evidence.run
    if not (evidence.replay and evidence.noisy) or rounds_its_loss(evidence.trace, run.level):
        return False
    expected = ExpectedGradients(unscaled(evidence.replay))
    noise = expected.errors(unscaled(evidence.noisy[0]))
    least = thresholds.MOST_FLUSHED * (run.dtype == "fp16")
    for name, (_, sizes) in expected.errors(unscaled(evidence.trace)).items():
        if name in noise and expected.typical[name] > thresholds.CANCELLED_GRADIENT:
            floor = evidence.bounds["gradient_floors"] * np.sqrt(np.mean(noise[name][1] ** 2))
            bound = np.maximum(evidence.bounds["gradient"], floor)
            above = np.isfinite(sizes) & (sizes > np.maximum(least, _FAR_OFF * bound))
            if above.sum() >= max(thresholds.SYSTEMATIC_LEAST_STEPS, len(sizes) / 2):
                return True
    return False


def needs_moved_pins(evidence: Evidence) -> bool:
    """Return whether noise on the pinned values could excuse the error of a gradient's size."""
    with np.errstate(all="ignore"):
        return SampleRequest("moved pins") in _check_pinned(evidence, {})


def _is_long(run: Trace) -> bool:
    """Return whether a noisy replay has gradients at enough steps for a mean."""
    lengths = (len(series.steps) for series in run.role("raw").values())
    return max(lengths, default=0) >= thresholds.SYSTEMATIC_LEAST_STEPS


def _floor(noise: _SizeError, steps: int, multiple: float) -> float:
    """Return the floor that a noisy replay gives for a mean over `steps` steps.

    The bound, `multiple` times the floor, allows that many standard errors. It also allows the
    errors that do not average out, but only once: the noise's own bias, and the ambiguity.
    """
    random = noise.standard_error * max(1, thresholds.SYSTEMATIC_FULL_STEPS / steps)
    constant = abs(noise.mean) + noise.ambiguity
    floor = random + constant / (multiple or 1)
    return floor if np.isfinite(floor) else 0.0


def _check_pinned(evidence: Evidence, bounds: dict[str, float]) -> Results:
    """Compare with a replay whose layers return the run's own outputs, and tighten `bounds`.

    No error can grow from layer to layer in that replay, and no layer's unit can flip. Noise is
    requested only if it could excuse an error.
    """
    pinned, multiple = given(evidence.pinned), evidence.bounds["systematic_floors"]
    expected = ExpectedGradients(unscaled(pinned.replay))
    noisy, moved = [*map(unscaled, pinned.noisy)], [*map(unscaled, pinned.moved)]
    measured = {}
    for name, raw in unscaled(pinned.run).items():
        if (exact := expected.gradients.get(name)) and name not in expected.near_zero:
            draws = [[run[name] for run in runs if name in run] for runs in (noisy, moved)]
            if steps := _steps_with_gradient(exact, raw, *draws[0], *draws[1]):
                own, noise, moved_noise = (_spread(runs, exact, steps) for runs in ([raw], *draws))
                measured[name] = steps, own, noise, moved_noise
    most = evidence.bounds["gradient_floors"]
    # Only rounding between the pins, or a fault, turns a gradient further than the noise does.
    is_any_turned = any(
        own.across > most * noise.across and expected.typical[name] > thresholds.CANCELLED_GRADIENT
        for name, (_, own, noise, _) in measured.items()
    )
    errors: Errors = {}
    floors: dict[str, Floats] = {}
    for name, (steps, own, noise, moved_noise) in measured.items():
        if not own.across <= max(thresholds.PINNED_MOST_ERROR, most * noise.across):
            is_hidden = bounds.get(name, np.inf) > thresholds.WIDEST_USEFUL_BOUND
            if is_hidden and expected.typical[name] > thresholds.CANCELLED_GRADIENT and not noisy:
                yield SampleRequest("pinned")
            continue
        mean, standard_error = _trimmed_mean(own.along) if len(steps) > 1 else (own.along[0], 0.0)
        # With several steps, their standard error already shows that rounding.
        is_turned = len(steps) == 1 and (is_any_turned or own.across > noise.across)
        floor = max(
            thresholds.PINNED_ACROSS_SHARE * own.across / multiple,
            standard_error * max(1, thresholds.SYSTEMATIC_FULL_STEPS / len(steps)),
            np.sqrt(np.nanmean(noise.along**2)),
            np.sqrt(np.nanmean(moved_noise.along**2)) if is_turned else 0,
        )
        errors[name], floors[name] = (steps[-1:], np.array([abs(mean)])), np.array([floor])
        limit = max(evidence.bounds["systematic"], multiple * floor)
        bounds[name] = min(bounds.get(name, np.inf), limit)
        if abs(mean) > limit and (not noisy or (is_turned and not moved)):
            yield SampleRequest("moved pins" if noisy else "pinned")
    if errors:
        message = f"with every layer's output pinned, {_MESSAGE}"
        yield from evidence.judge(
            "gradients/systematic", "systematic", errors, message, floors, "pinned"
        )


def _check_pinned_steps(evidence: Evidence) -> Results:
    """Find what a mean of sizes hides: a wrong size at some steps, or a wrong direction at most.

    Rounding still acts between two pinned outputs, as in a functional ReLU6 or a softmax. Only
    noise on the pinned values shows how much, so it is requested for any such error.
    """
    pinned, most = given(evidence.pinned), thresholds.PINNED_STEP_ERROR
    expected = ExpectedGradients(unscaled(pinned.replay))
    moved = unscaled(pinned.moved[0]) if pinned.moved else {}
    errors: dict[str, Errors] = {"size": {}, "direction": {}}
    floors: dict[str, dict[str, Floats]] = {"size": {}, "direction": {}}
    for name, raw in unscaled(pinned.run).items():
        if expected.typical.get(name, 0) <= thresholds.CANCELLED_GRADIENT:
            continue
        exact, draws = expected.gradients[name], [moved[name]] if name in moved else []
        if len(steps := _steps_with_gradient(exact, raw, *draws)) < 2:
            continue
        shares = norms(exact.values_at(steps)) / [expected.divisors[name][s] for s in steps]
        (size, direction), *noise = (
            abs(np.array(_along_and_across(run, exact, steps))) * shares for run in (raw, *draws)
        )
        largest = np.nan_to_num(noise[0], posinf=0).max(axis=1) if noise else (0, 0)
        wrong_size = (size > most) & (direction <= np.minimum(size, thresholds.PINNED_MOST_ERROR))
        if wrong_size.sum() > 1:
            errors["size"][name] = np.array(steps)[wrong_size].tolist(), size[wrong_size]
            floors["size"][name] = np.full(wrong_size.sum(), largest[0])
        if (usual := np.sort(direction)[(len(steps) - 1) // 2]) > most:
            errors["direction"][name] = [steps[np.argmax(direction > most)]], np.array([usual])
            floors["direction"][name] = np.array([largest[1]])
    for what in filter(errors.get, errors):
        if not pinned.moved:
            yield SampleRequest("moved pins")
        message = f"with every layer's output pinned, the gradient's {what} is off by {{:.3g}}"
        yield from evidence.judge(
            "gradients/mismatch", "gradient", errors[what], message, floors[what], "pinned"
        )


def _steps_with_gradient(exact: Series, *others: Series) -> list[int]:
    return [step for step in shared_steps(exact, *others) if exact.values_at([step]).any()]


def _spread(runs: list[Series], exact: Series, steps: list[int]) -> _Spread:
    if not runs:
        return _Spread(np.zeros(1), 0.0)
    along, across = zip(*(_along_and_across(run, exact, steps) for run in runs), strict=True)
    return _Spread(np.concatenate(along), float(np.median(across, axis=1).max()))


def _along_and_across(actual: Series, exact: Series, steps: list[int]) -> tuple[Floats, Floats]:
    """Return each step's relative error along the exact gradient, and across it."""
    values, wanted = actual.values_at(steps), exact.values_at(steps)
    along = _projections(values, wanted)
    across = norms(values - per_step(along, wanted) * wanted) / norms(wanted)
    return along - 1, across


def _check_noise_is_low(
    evidence: Evidence,
    systematic_bounds: Mapping[str, float],
    expected: ExpectedGradients,
    noisy: Gradients,
) -> Results:
    """Report gradients for which neither the systematic nor the per-step bound is of any use."""
    if not (multiple := evidence.bounds["gradient_floors"]):
        return  # the user wrote a bound, and so decided what a match proves
    noise = {
        name: float(np.median(sizes[np.isfinite(sizes)]))
        for name, (_, sizes) in expected.errors(noisy).items()
        if name not in expected.near_zero and np.isfinite(sizes).any()
    }
    if not noise:
        return
    bounds = {
        name: min(systematic_bounds.get(name, np.inf), multiple * noise[name]) for name in noise
    }
    floor, bound = (float(np.median(list(by_name.values()))) for by_name in (noise, bounds))
    hidden = [name for name in bounds if bounds[name] > thresholds.WIDEST_USEFUL_BOUND]
    large = [name for name in hidden if expected.typical[name] > thresholds.CANCELLED_GRADIENT]
    facts: Facts = {"floor": floor, "bound": bound}
    if bound > thresholds.WIDEST_USEFUL_BOUND:
        message = (
            f"the noise of one {evidence.run.dtype} rounding moves a typical fp32 gradient by "
            f"{floor:.3g} of its norm, and an error of {bound:.0%} in its size would pass, so a "
            f"match would prove nothing. {HOW_TO_LOWER_NOISE}"
        )
        yield evidence.no_proof("gradients/no-proof", message, facts)
    elif large:
        name = large[0]
        message = (
            f"rounding hides the gradient of {name}{and_more(len(large))}: an error of "
            f"{bounds[name]:.0%} in its size would pass, so a match would prove nothing. "
            f"{HOW_TO_LOWER_NOISE}"
        )
        facts = {"floor": noise[name], "bound": bounds[name]}
        yield evidence.no_proof("gradients/no-proof", message, facts)
    elif hidden:
        yield (
            f"The gradient of {hidden[0]}{and_more(len(hidden))} nearly cancels, and rounding "
            "hides its size: it was only required to be small."
        )


def _size_error(
    actual: Series, expected: ExpectedGradients, name: str, left_out: list[int]
) -> _SizeError | None:
    """Return None if too few steps are left without those at which the gradient nearly cancels."""
    if name not in expected.gradients or name in expected.near_zero:
        return None
    exact = expected.gradients[name]
    sizes = dict(zip(exact.steps, norms(exact.values), strict=True))
    steps = [
        step
        for step in shared_steps(actual, exact)
        if step not in left_out
        and sizes[step] > thresholds.CANCELLED_GRADIENT * expected.divisors[name][step]
    ]
    if len(steps) < thresholds.SYSTEMATIC_LEAST_STEPS:
        return None
    values, wanted = actual.values_at(steps), exact.values_at(steps)
    along, whole = _projections(values, wanted), norms(values) / norms(wanted)
    mean, standard_error = _trimmed_mean((along + whole) / 2 - 1)
    return _SizeError(mean, standard_error, _trimmed_mean((whole - along) / 2)[0], steps)


def _trimmed_mean(values: Floats) -> tuple[float, float]:
    """Return the trimmed mean, and its standard error from the winsorized values."""
    ordered, cut = np.sort(values), int(len(values) * thresholds.SYSTEMATIC_TRIM)
    middle = ordered[cut : len(values) - cut]
    spread = np.clip(ordered, middle[0], middle[-1]).std(ddof=1)
    return float(middle.mean()), float(spread * np.sqrt(len(values)) / len(middle))


def _projections(values: Floats, wanted: Floats) -> Floats:
    """Return, for each step, the multiple of `wanted` that is nearest to `values`."""
    products = (values * wanted).reshape(len(wanted), -1).sum(axis=1)
    return np.asarray(products / norms(wanted) ** 2)
