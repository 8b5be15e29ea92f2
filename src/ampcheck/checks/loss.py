"""Each loss is fp32's at the same weights, the whole curve follows the baseline's, and it falls."""

from collections.abc import Sequence

import numpy as np

from ampcheck.checks import floors
from ampcheck.checks.evidence import (
    Errors,
    Evidence,
    Measure,
    Results,
    SampleRequest,
    given,
    limit_text,
)
from ampcheck.checks.needs import BASELINE, CASES, FLOOR, REPLAY, Need, Stage, declare
from ampcheck.checks.scaling import skips_too_many
from ampcheck.checks.verdict import Facts
from ampcheck.record.series import Floats
from ampcheck.record.trace import Trace

LEAST_FALL_IN_BANDS = 10
"""A loss that falls by fewer band widths gets a note: a run that learns 10% slower matches it."""
_LOSSES = Need(
    "losses",
    lambda e: e.replay is None or bool(set(_by_step(e.trace)) & set(_by_step(e.replay))),
)


def loss_band(baseline: Sequence[float] | Floats, rtol: float, atol: float) -> Floats:
    """Return how far each step's loss may lie from the baseline's."""
    return np.asarray(atol + rtol * np.abs(np.asarray(baseline, np.float64)))


def first_outside(
    losses: Sequence[float] | Floats, baseline: Sequence[float] | Floats, band: Floats
) -> int | None:
    """Return the index of the first loss outside the band. A loss that is not finite is outside."""
    with np.errstate(invalid="ignore"):
        gaps = np.abs(np.subtract(losses, baseline))
        outside = np.flatnonzero(~(np.isfinite(gaps) & (gaps <= band)))
    return int(outside[0]) if len(outside) else None


def fall_of(losses: Sequence[float]) -> float:
    """Return how far the loss fell. Averaging the last three evens out the batches."""
    return losses[0] - float(np.mean(losses[-3:]))


def band_and_floor(evidence: Evidence, expected: Sequence[float]) -> tuple[Floats, Floats]:
    """Return each step's allowed gap, and its floor.

    The floor is one step's noise, or how far noisy trainings have drifted by then if that is more.
    """
    bounds, floor = evidence.bounds, np.zeros(len(expected))
    exact = evidence.twins.get("fp32 baseline", given(evidence.baseline))
    if gaps := [gap for run in evidence.noisy for gap in _gaps(run, evidence.replay).values()]:
        floor += np.sqrt(np.mean(np.square(gaps)))
    first, extra = (
        [_drift(run, exact, len(expected)) for run in runs]
        for runs in (evidence.noisy_baselines, evidence.extra_baselines)
    )
    floor = np.max([floor, *first], axis=0)
    if extra:
        by_step = zip(np.transpose(extra), np.median(first, axis=0), strict=True)
        floor = np.maximum(floor, [floors.extra_floor(more, [usual]) for more, usual in by_step])
    floor = np.nan_to_num(floor, posinf=0)
    least = loss_band(expected, bounds["loss_rtol"], bounds["loss_atol"])
    return np.maximum(least, bounds["loss_floors"] * floor), floor


@declare("forward loss", Stage.LOSS, REPLAY, FLOOR, _LOSSES)
def check_forward(evidence: Evidence) -> Results:
    """Compare each loss with fp32's at the same weights, which no drift between runs affects."""
    exact = _by_step(given(evidence.replay))

    def measure(run: Trace) -> Errors:
        gaps = _gaps(run, evidence.replay)
        return {"": (list(gaps), np.array([gap / (1 + abs(exact[s])) for s, gap in gaps.items()]))}

    message = "the loss is off by {:.3g} of fp32's at the same weights"
    yield from floors.judge(evidence, "loss/forward", "forward_loss", measure, message)


@declare("loss", Stage.LOSS, BASELINE, FLOOR)
def check(evidence: Evidence) -> Results:
    trace, baseline = evidence.trace, given(evidence.baseline)
    losses, expected = trace.losses, baseline.losses
    if len(losses) != len(expected):
        message = f"the run has {len(losses)} losses, the baseline {len(expected)}"
        yield evidence.finding("loss/incomplete", message, min(len(losses), len(expected)))
        return
    if trace.validation_loss is not None and baseline.validation_loss is not None:
        losses, expected = _with_validation(trace), _with_validation(baseline)
    # With micro-batches, a static graph cannot run without training.
    elif evidence.case and not (evidence.has("static") and evidence.run.micro_batches > 1):
        yield evidence.no_evidence("loss", "no validation loss")
    band, floor = band_and_floor(evidence, expected)
    gaps, sizes = _inf_for_nan(np.abs(np.subtract(losses, expected))), 1 + np.abs(expected)
    errors, usage = _inf_for_nan(gaps / sizes), _inf_for_nan(np.where(gaps == 0, 0, gaps / band))
    at, has_floor = int(usage.argmax()), bool(floor.any())
    bound, own_floor = float(band[at] / sizes[at]), float(floor[at] / sizes[at])
    yield Measure(
        "loss", float(errors[at]), float(usage.max()), {}, bound, own_floor if has_floor else None
    )

    if (step := first_outside(losses, expected, band)) is not None:
        if evidence.bounds["loss_floors"] and np.isfinite(gaps[step]):
            yield SampleRequest("curve")
        kind, what = "mismatch", "loss"
        if step == len(trace.steps):
            kind, what = "validation", "validation loss"
        facts: Facts = {"error": float(gaps[step]), "bound": float(band[step])}
        facts |= {"floor": float(floor[step])} if has_floor else {}
        message = (
            f"the {what} is {losses[step]:.7g}, the baseline's {expected[step]:.7g}: "
            f"{gaps[step]:.3g} apart, where {limit_text(facts)}"
        )
        yield evidence.finding(f"loss/{kind}", message, step, facts=facts)


@declare("learning", Stage.LOSS, CASES, BASELINE)
def check_learning(evidence: Evidence) -> Results:
    """Require that some weight moves. A loss that falls slowly only gets a note."""
    trace, losses, bounds = evidence.trace, given(evidence.baseline).losses, evidence.bounds
    if given(evidence.recipe).tiny_lr or skips_too_many(trace):
        return  # the first is meant to be slow, and the scaling check reports the second
    fall, band = fall_of(losses), loss_band(losses, bounds["loss_rtol"], bounds["loss_atol"])[0]
    if fall >= LEAST_FALL_IN_BANDS * band:
        return
    weights = [*trace.role("weight").values(), *trace.role("master").values()]
    if not any(series.steps and np.ptp(series.values, axis=0).any() for series in weights):
        if any(trace.ranks[0].stepped):
            message = "no update moved any weight, so a match proves little. Use a higher rate"
            yield evidence.no_proof("loss/no-learning", message)
        return
    yield (
        f"The baseline's loss falls by {fall:.3g}, less than {LEAST_FALL_IN_BANDS} "
        f"times the allowed gap of {band:.3g}, so a match of the curves proves little. The verdict "
        "depends on the checks of each step."
    )


def _by_step(trace: Trace) -> dict[int, float]:
    """Return the loss of each step at which some rank has one."""
    by_step = zip(*(rank.losses for rank in trace.ranks), strict=True)
    rows = zip(trace.steps, trace.losses, by_step, strict=False)
    return {step: loss for step, loss, held in rows if any(x is not None for x in held)}


def _gaps(run: Trace, replay: Trace | None) -> dict[int, float]:
    exact = _by_step(replay) if replay else {}
    return {step: abs(loss - exact[step]) for step, loss in _by_step(run).items() if step in exact}


def _drift(run: Trace, exact: Trace, steps: int) -> Floats:
    """Return the largest gap between the two curves up to each step."""
    gaps = abs(np.subtract(_with_validation(run), _with_validation(exact)))[:steps]
    return np.maximum.accumulate(np.pad(np.nan_to_num(gaps, posinf=0), (0, steps - len(gaps))))


def _with_validation(trace: Trace) -> list[float]:
    return [*trace.losses, np.nan if trace.validation_loss is None else trace.validation_loss]


def _inf_for_nan(values: Floats) -> Floats:
    return np.where(np.isnan(values), np.inf, values)
