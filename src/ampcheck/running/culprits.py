"""Chooses the step at which to look for a failure's culprit, and reports what the ranks found."""

import math
from dataclasses import dataclass, replace
from pathlib import Path

from ampcheck import codec, thresholds
from ampcheck.cases.orders import AuditOrders
from ampcheck.checks.outcome import conclude
from ampcheck.checks.verdict import Culprit, CulpritKind, Finding, LayerError, Verdict
from ampcheck.running.op_faults import LARGEST, SMALLEST_NORMAL

_NOT_FINITE = ("loss/not-finite", "scaling/not-finite", "scaling/stuck")
_SYMPTOMS = (
    *_NOT_FINITE,
    *("gradients/mismatch", "gradients/systematic", "loss/forward", "loss/mismatch"),
    *("loss/validation", "loop/no-scaler"),
)
"""The findings that one op's precision can cause."""
_NEEDING_NO_AUDIT: dict[str, tuple[CulpritKind, str]] = {
    "updates/rounded-away": ("precision", "update"),
    "reduction/underflow": ("underflow", "check_finite_and_unscale"),
}
"""Each finding with its culprit's kind and op."""
_OP_NAMES = {"scale": "scale (arithmetic with a number)", "decorate": "decorate's cast of a buffer"}
_PASSES = {"forward": "the forward pass", "backward": "the backward pass", "update": "the update"}


@dataclass
class RankAudit:
    layers: list[LayerError]
    culprit: Culprit | None = None
    priority: tuple[int, int] = (0, 0)
    """The rank with the lowest is the one where the wrong value began."""


def evident(verdict: Verdict, dtype: str) -> Culprit | None:
    """Return the culprit that the first finding names by itself."""
    if not verdict.findings or (first := verdict.findings[0]).code not in _NEEDING_NO_AUDIT:
        return None
    return Culprit(
        *_NEEDING_NO_AUDIT[first.code],
        direction="update",
        layer=str(first.parameter).rpartition(".")[0],
        line=str(first.facts.get("line", "")),
        step=first.step or 0,
        rank=min(first.ranks, default=0),
        dtype=dtype,
    )


def audits(verdict: Verdict, dtype: str, folder: Path) -> list[AuditOrders]:
    """Return the audits to try in turn: of the first failure, and of the first NaN or infinity."""
    faults = [f for f in verdict.findings if not f.inconclusive and not f.known_bug]
    for finding in verdict.findings[:1]:
        if finding.code == "clipping/mismatch" and dtype != "fp32":
            return [AuditOrders(finding.step or 0, True, dtype, str(folder), is_update=True)]
    if not faults and dtype == "fp16":
        # It may be inconclusive because an op left the range, which the noise imitates too.
        faults = [finding for finding in verdict.findings if finding.code == "gradients/mismatch"]
    elif not faults or faults[0].code not in _SYMPTOMS:
        return []
    first: dict[bool, int] = {}
    for fault in faults:
        is_finite = _is_finite(fault)
        if fault.code in _SYMPTOMS and not (is_finite and dtype == "fp32"):
            step = fault.step or 0
            first[is_finite] = min(step, first.get(is_finite, step))
    steps = {(step, is_finite) for is_finite, step in first.items()}
    if steps and faults[0].code == "gradients/systematic":  # it is a mean, and names the last step
        steps.add((_first_at_lowest_scale(verdict), True))
    if steps and (later := _step_after_backing_off(verdict)):
        steps.add((later, False))
    is_pinned = all(fault.facts.get("measure") == "pinned" for fault in faults)
    return [
        AuditOrders(step, is_finite, dtype, str(folder), is_pinned=is_pinned)
        for step, is_finite in sorted(steps)
    ]


def _is_finite(fault: Finding) -> bool:
    return fault.code not in _NOT_FINITE and math.isfinite(float(fault.facts.get("error", 0)))


def _step_after_backing_off(verdict: Verdict) -> int:
    """Return a later step to audit if the first loss scale may simply be too high, or else 0."""
    is_stuck = any(f.code == "scaling/stuck" and f.step == 0 for f in verdict.findings)
    is_scale = is_stuck and all(map(math.isfinite, verdict.losses))
    return _first_at_lowest_scale(verdict) if is_scale else 0


def _first_at_lowest_scale(verdict: Verdict) -> int:
    return verdict.loss_scales.index(min(verdict.loss_scales)) if verdict.loss_scales else 0


def read(orders: AuditOrders) -> RankAudit:
    """Return the result of the rank where the wrong value began, and remove the ranks' files."""
    found = []
    for file in sorted(Path(orders.folder).iterdir()):
        found.append(codec.convert(codec.decode(file.read_bytes()), RankAudit))
        file.unlink()
    return min(found, key=lambda audit: (not audit.culprit, audit.priority), default=RankAudit([]))


def report(verdict: Verdict, audit: RankAudit, fp32_fails: bool) -> None:
    """Put the culprit first in the verdict. `fp32_fails` tells how a whole run in fp32 ends."""
    verdict.layers = audit.layers
    if not (culprit := audit.culprit) or not (culprit.op or fp32_fails):
        return
    is_scaled_gradient = (culprit.direction, culprit.kind) == ("backward", "overflow")
    if is_scaled_gradient and culprit.step < _step_after_backing_off(verdict):
        return
    is_unproved = verdict.verdict == "inconclusive"
    if is_unproved and culprit.kind == "precision":  # the findings already tell of the noise
        return
    message = _describe(culprit)
    if fp32_fails or not culprit.is_amp:
        culprit = replace(culprit, is_amp=False)
        message += ". It fails in fp32 too, so AMP is not the cause"
    message += f" ({culprit.line})" * bool(culprit.line)
    # A gradient above its limit was put down to noise. An op that is wrong by itself settles that.
    if any(finding.code == "gradients/mismatch" for finding in verdict.findings):
        is_unproved &= culprit.error <= thresholds.MOST_FLUSHED
    finding = Finding("culprit", culprit.kind, message, culprit.step, ranks=(culprit.rank,))
    verdict.culprit = culprit
    verdict.findings.insert(
        0, replace(finding, facts={"line": culprit.line}, inconclusive=is_unproved)
    )
    if verdict.verdict == "inconclusive":
        conclude(verdict, is_excused=lambda finding: finding.check != "culprit")


def _describe(culprit: Culprit) -> str:
    kind, dtype = culprit.layer_class, culprit.dtype
    layer = f"layer {culprit.layer}" + f" ({kind})" * bool(kind) if culprit.layer else kind
    where = f"in {layer}" if layer else "outside the layers"
    if not culprit.op:
        return f"a NaN or infinity that no op of this step made, such as a batch's, arrives {where}"
    largest = f"{dtype} ends at {LARGEST[dtype]:,.5g}"
    values = f"it gives {culprit.value:.5g} where fp32 gives {culprit.fp32_value:.5g}"
    what, why = {
        "overflow": ("overflows", f"it reaches {culprit.fp32_value:,.5g} in fp32, and {largest}"),
        "underflow": (
            "underflows",
            f"{values}, and {dtype} loses digits below {SMALLEST_NORMAL[dtype]:.2g}",
        ),
        "nan": ("makes a NaN or infinity from finite inputs", values),
        "precision": (
            "loses precision",
            values + f", and is off by {culprit.error:.3g} of its norm" * (not culprit.shown_by),
        ),
    }[culprit.kind]
    then = f". Then {culprit.shown_by}" * bool(culprit.shown_by)
    op = _OP_NAMES.get(culprit.op, culprit.op)
    return f"{op} {where} {what} in {_PASSES[culprit.direction]}: {why}{then}"
