"""Every rank skips just the steps that overflow, and the loss scale keeps to its schedule."""

from collections.abc import Sequence

import numpy as np

from ampcheck.checks.evidence import Evidence, Results, given
from ampcheck.checks.needs import REPLAY, STEPS, Scope, declare, feature, readable
from ampcheck.checks.verdict import Facts
from ampcheck.record.hyperparameters import ScalerSettings
from ampcheck.record.trace import Trace

SMALLEST_FP16 = 2.0**-24
_SCALED = Scope("runs with a scaler", lambda evidence: evidence.trace.setup.scaler is not None)


@declare("scaling", STEPS, readable("raw"), readable("gradient"), readable("scales"))
def check(evidence: Evidence) -> Results:
    trace, scaler = evidence.trace, evidence.trace.setup.scaler
    planted = evidence.recipe.planted_overflows if evidence.recipe else ()
    has_scaler = evidence.intent.dtype == "fp16" if evidence.case else scaler is not None
    skips = skipped_steps(trace) if has_scaler else list(planted)

    wrong: dict[str, tuple[int, list[int]]] = {}
    for index, step in enumerate(trace.steps):
        must_skip = step in skips
        if ranks := [r for r, rank in enumerate(trace.ranks) if rank.stepped[index] == must_skip]:
            wrong.setdefault("not-skipped" if must_skip else "not-applied", (step, ranks))
    for kind, (step, ranks) in wrong.items():
        where = [r for r, rank in enumerate(trace.ranks) if rank.overflowed[step - trace.steps[0]]]
        message = (
            f"a gradient overflowed on ranks {','.join(map(str, where))}, and these ranks stepped"
            if kind == "not-skipped"
            else "every gradient was finite, and these ranks did not step"
        )
        yield evidence.finding(
            f"scaling/{kind}",
            message,
            step,
            ranks=ranks,
            facts={"overflowed_on": ",".join(map(str, where))},
        )
    if 2 * len(skips) > len(trace.steps):
        message = (
            f"{len(skips)} of {len(trace.steps)} steps overflowed, which leaves little to test. "
            "Start from a lower loss scale, or keep the op that overflows in fp32"
        )
        yield evidence.finding("scaling/too-few-steps", message, skips[0])
    if not has_scaler:
        if trace.overflow_steps:
            yield evidence.finding(
                "scaling/not-finite", "a gradient is not finite", trace.overflow_steps[0]
            )
        return

    if unseen := sorted(set(planted).intersection(trace.steps).difference(skips)):
        yield evidence.finding("scaling/no-overflow", "the planted overflow is missing", unseen[0])


@declare(
    "scale schedule", _SCALED, STEPS, readable("raw"), readable("gradient"), readable("scales")
)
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


@declare("underflow", feature("underflow"), REPLAY)
def check_underflow(evidence: Evidence) -> Results:
    gradients = given(evidence.replay).role("raw").values()
    if np.median(np.concatenate([abs(g.values).ravel() for g in gradients])) > SMALLEST_FP16 / 2:
        message = "most gradients would survive in fp16 without scaling, so this proves nothing"
        yield evidence.finding("scaling/no-underflow", message)


def skipped_steps(trace: Trace) -> list[int]:
    """The steps that a run with a scaler has good reason to skip."""
    overflows = set(trace.overflow_steps)
    for index, step in enumerate(trace.steps):
        # Partial gradients that are finite one by one can overflow as they are summed.
        is_close = any(step in rank.near_overflow for rank in trace.ranks)
        if is_close and not any(rank.stepped[index] for rank in trace.ranks):
            overflows.add(step)
    return sorted(overflows)


def scale_schedule(scaler: ScalerSettings, overflowed: Sequence[bool]) -> list[float]:
    """The scale that each step must use. Paddle keeps it in fp32."""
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
