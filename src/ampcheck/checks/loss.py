"""The whole loss curve follows the baseline's, and the baseline really learns."""

from collections.abc import Sequence

import numpy as np

from ampcheck.checks.evidence import Evidence, Measure, Results, given
from ampcheck.checks.needs import BASELINE, declare
from ampcheck.record.trace import Floats

LEAST_FALL_IN_BANDS = 10


def loss_band(baseline: Sequence[float] | Floats, rtol: float, atol: float) -> Floats:
    """How far each step's loss may lie from the baseline's."""
    return np.asarray(atol + rtol * np.abs(np.asarray(baseline, np.float64)))


def first_outside(
    losses: Sequence[float] | Floats, baseline: Sequence[float] | Floats, band: Floats
) -> int | None:
    """The index of the first loss outside the band. A loss that is not finite is outside."""
    with np.errstate(invalid="ignore"):
        gaps = np.abs(np.subtract(losses, baseline))
        outside = np.flatnonzero(~(np.isfinite(gaps) & (gaps <= band)))
    return int(outside[0]) if len(outside) else None


def fall_of(losses: Sequence[float]) -> float:
    return losses[0] - float(np.mean(losses[-3:]))


@declare("loss", BASELINE)
def check(evidence: Evidence) -> Results:
    trace, baseline = evidence.trace, given(evidence.baseline)
    losses, expected = trace.losses, baseline.losses
    if len(losses) != len(expected):
        message = f"the run has {len(losses)} losses, the baseline {len(expected)}"
        yield evidence.finding("loss/incomplete", message, min(len(losses), len(expected)))
        return
    if trace.validation_loss is not None and baseline.validation_loss is not None:
        losses, expected = [*losses, trace.validation_loss], [*expected, baseline.validation_loss]
    # With micro-batches, a static graph cannot run without training.
    elif evidence.case and not (evidence.has("static") and evidence.intent.micro_batches > 1):
        yield evidence.no_evidence("loss", "no validation loss")
    band = loss_band(expected, evidence.bounds["loss_rtol"], evidence.bounds["loss_atol"])
    gaps = np.nan_to_num(np.abs(np.subtract(losses, expected)), nan=np.inf, posinf=np.inf)
    error = np.nan_to_num(gaps / (1 + np.abs(expected)), nan=np.inf, posinf=np.inf)
    usage = np.nan_to_num(np.where(gaps == 0, 0, gaps / band), nan=np.inf, posinf=np.inf)
    yield Measure(
        "loss", float(error.max()), float(usage.max()), bound=evidence.bounds["loss_rtol"]
    )

    if (step := first_outside(losses, expected, band)) is not None:
        kind, what = "mismatch", "loss"
        if step == len(trace.steps):
            kind, what = "validation", "validation loss"
        message = (
            f"the {what} is {losses[step]:.7g}, the baseline's {expected[step]:.7g}: "
            f"{gaps[step]:.3g} apart, where the bound is {band[step]:.3g}"
        )
        yield evidence.finding(
            f"loss/{kind}",
            message,
            step,
            facts={"error": float(gaps[step]), "bound": float(band[step])},
        )

    fall = fall_of(baseline.losses)
    if (
        evidence.recipe
        and not evidence.recipe.tiny_lr
        and not fall >= LEAST_FALL_IN_BANDS * band[0]
    ):
        message = (
            f"the baseline's loss falls by {fall:.3g}, less than {LEAST_FALL_IN_BANDS} times the "
            f"bound {band[0]:.3g}, so a match would prove little. Raise the learning rate, or "
            "give the model data that it can learn"
        )
        yield evidence.finding("loss/no-learning", message)
