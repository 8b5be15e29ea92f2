"""Every rank skips exactly the steps that overflow, and the loss scale follows its schedule."""

import math
from collections.abc import Sequence

import numpy as np

from ampcheck import thresholds
from ampcheck.checks.evidence import Evidence, Results, given
from ampcheck.checks.needs import REPLAY, STEPS, Scope, Stage, declare, feature, readable
from ampcheck.checks.verdict import Facts
from ampcheck.record.halves import SMALLEST_FP16
from ampcheck.record.hyperparameters import ScalerSettings
from ampcheck.record.trace import Trace

_NEEDS = (STEPS, readable("raw"), readable("gradient"), readable("scales"))
_SCALED = Scope("runs with a scaler", lambda evidence: evidence.trace.setup.scaler is not None)


@declare("scaling", Stage.SCALING, *_NEEDS)
def check(evidence: Evidence) -> Results:
    trace, scaler = evidence.trace, evidence.trace.setup.scaler
    planted = evidence.recipe.planted_overflows if evidence.recipe else ()
    has_scaler = evidence.run.dtype == "fp16" if evidence.case else scaler is not None
    skips = skipped_steps(trace) if has_scaler else list(planted)

    wrong: dict[str, tuple[int, list[int]]] = {}
    for index, step in enumerate(trace.steps):
        must_skip = step in skips
        if ranks := [r for r, rank in enumerate(trace.ranks) if rank.stepped[index] == must_skip]:
            wrong.setdefault("not-skipped" if must_skip else "not-applied", (step, ranks))
    for kind, (step, ranks) in wrong.items():
        index = step - trace.steps[0]
        where = ",".join(str(r) for r, rank in enumerate(trace.ranks) if rank.overflowed[index])
        message = (
            f"a gradient overflowed on ranks {where}, and these ranks stepped"
            if kind == "not-skipped"
            else "every gradient was finite, and these ranks did not step"
        )
        yield evidence.finding(
            f"scaling/{kind}", message, step, None, ranks, {"overflowed_on": where}
        )
    if not has_scaler:
        if trace.overflow_steps:
            yield evidence.finding(
                "scaling/not-finite", "a gradient is not finite", trace.overflow_steps[0]
            )
        return

    yield from _check_recovery(evidence, skips, planted)
    if unseen := sorted(set(planted).intersection(trace.steps).difference(skips)):
        message = "the overflow that was planted at this step did not reach the scaler"
        yield evidence.no_proof("scaling/no-overflow", message, step=unseen[0])


def _check_recovery(evidence: Evidence, skips: Sequence[int], planted: Sequence[int]) -> Results:
    """Report overflows that go on after the loss scale has been lowered."""
    trace, norms, skipped = evidence.trace, _gradient_norms(evidence.replay), set(skips)
    scales = dict(zip(trace.steps, trace.ranks[0].scales, strict=True))
    is_dynamic = trace.setup.scaler is not None and trace.setup.scaler.is_dynamic
    applied: list[int] = []
    start, streak = trace.steps[0], 0
    for step, scale in scales.items():
        if step not in skipped:
            applied.append(step)
            start, streak = step + 1, 0
            continue
        # A dynamic scale may start far too high. Until a step works, only scales up to 1 count.
        worked = scales[applied[-1]] if applied else 1.0 if is_dynamic else math.inf
        if step in planted or scale > worked:
            continue
        streak += 1
        if reason := _why_stuck(step, streak, applied, scales, norms, is_dynamic):
            count = sum(later >= start for later in skips)
            message = (
                f"{count} of the {trace.steps[-1] + 1 - start} steps from here on overflowed. "
                f"At step {step} the loss scale is {scale:g}, and {reason}"
            )
            yield evidence.finding("scaling/stuck", message, start)
            streak = 0
            break
    if skips_too_many(trace):
        message = (
            f"{len(skips)} of {len(trace.steps)} steps overflowed, which leaves little to test. "
            "Run more steps, start from a lower loss scale, or keep the op that overflows in fp32"
        )
        start = skips[0]
    elif streak >= thresholds.SUSPECT_STREAK:
        message = "every step from here on overflowed. More --steps show whether the run recovers"
    else:
        return
    yield evidence.no_proof("scaling/too-few-steps", message, step=start)


def _why_stuck(
    step: int,
    streak: int,
    applied: Sequence[int],
    scales: dict[int, float],
    norms: dict[int, float],
    is_dynamic: bool,
) -> str:
    """Return why a high scale cannot explain this step's overflow, or ""."""
    has_grown = False
    if (norm := norms.get(step)) is not None:
        if not math.isfinite(norm):
            is_stuck = streak >= thresholds.SUSPECT_STREAK
            return "the gradients are not finite in fp32 either" if is_stuck else ""
        size = norm * scales[step]
        sizes = {
            earlier: norms[earlier] * scales[earlier] for earlier in applied if earlier in norms
        }
        larger_worked = any(
            scales[earlier] >= thresholds.STUCK_SCALE_RATIO * scales[step]
            and other >= thresholds.STUCK_SIZE_RATIO * size
            for earlier, other in sizes.items()
        )
        if larger_worked or (
            not applied and scales[step] <= 1 and size < thresholds.SAFE_GRADIENT_NORM
        ):
            return (
                f"fp32's gradients have a norm of {norm:.3g}, so the scale is not the cause. "
                "Keep the op that gives NaN or infinity in fp32"
            )
        has_grown = size > max(sizes.values(), default=thresholds.SAFE_GRADIENT_NORM)
    if streak < thresholds.STUCK_STREAK or (is_dynamic and has_grown):
        return ""
    return (
        "lowering it has not helped" if is_dynamic else "it is fixed. Lower it, or make it dynamic"
    )


def _gradient_norms(replay: Trace | None) -> dict[int, float]:
    """Return each step's norm of all the fp32 gradients together."""
    norms: dict[int, float] = {}
    for series in replay.role("raw").values() if replay else ():
        for step, norm in zip(series.steps, series.norms() if series.steps else (), strict=True):
            norms[step] = math.hypot(norms.get(step, 0.0), norm)
    return norms


@declare("scale schedule", Stage.SCALING, _SCALED, *_NEEDS)
def check_schedule(evidence: Evidence) -> Results:
    trace, skips = evidence.trace, skipped_steps(evidence.trace)
    expected = scale_schedule(given(trace.setup.scaler), [step in skips for step in trace.steps])
    for index, (step, wanted) in enumerate(zip(trace.steps, expected, strict=True)):
        if ranks := [r for r, rank in enumerate(trace.ranks) if rank.scales[index] != wanted]:
            found = trace.ranks[ranks[0]].scales[index]
            message = f"the loss scale is {found:g}, and the schedule says {wanted:g}"
            facts: Facts = {"found": found, "wanted": wanted}
            yield evidence.finding("scaling/schedule", message, step, ranks=ranks, facts=facts)
            return


@declare("underflow", Stage.SCALING, feature("underflow"), REPLAY)
def check_underflow(evidence: Evidence) -> Results:
    gradients = given(evidence.replay).role("raw").values()
    if np.median(np.concatenate([abs(g.values).ravel() for g in gradients])) > SMALLEST_FP16 / 2:
        message = "most gradients would survive in fp16 without scaling, so this proves nothing"
        yield evidence.no_proof("scaling/no-underflow", message)


def skipped_steps(trace: Trace) -> list[int]:
    """Return the steps that overflowed, which a run with a scaler must skip."""
    overflows = set(trace.overflow_steps)
    for index, step in enumerate(trace.steps):
        # Partial gradients that are finite on each rank can overflow as they are summed.
        is_close = any(step in rank.near_overflow for rank in trace.ranks)
        if is_close and not any(rank.stepped[index] for rank in trace.ranks):
            overflows.add(step)
    return sorted(overflows)


def skips_too_many(trace: Trace) -> bool:
    return len(skipped_steps(trace)) > thresholds.MOST_SKIPPED_SHARE * len(trace.steps)


def scale_schedule(scaler: ScalerSettings, overflowed: Sequence[bool]) -> list[float]:
    """Return the scale that each step must use. Paddle keeps it in fp32."""
    scale, good, bad = np.float32(scaler.initial_scale), scaler.good_steps, scaler.bad_steps
    scales = []
    for is_bad in overflowed:
        scales.append(float(scale))
        good, bad = (0, bad + 1) if is_bad else (good + 1, 0)
        if scaler.is_dynamic and bad == scaler.back_off_after:
            scale, bad = scale * np.float32(scaler.back_off_by), 0
        if scaler.is_dynamic and good == scaler.grow_after:
            scale, good = scale * np.float32(scaler.grow_by), 0
    return scales
