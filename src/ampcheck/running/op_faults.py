"""Decides whether one result of an op is wrong, and which op is to blame for it.

Each result is compared with two fp32 results. `own` comes from the op's actual inputs, and shows
what the op itself did. `chain` comes from the inputs that fp32 would have had, and shows all the
error so far.
"""

import enum
import math
import sys
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from ampcheck import thresholds
from ampcheck.checks.evidence import ROUNDOFF
from ampcheck.checks.verdict import Culprit, CulpritKind
from ampcheck.record.series import Floats

SMALLEST_NORMAL = {"fp16": 2.0**-14, "bf16": 2.0**-126, "fp32": 2.0**-126, "fp64": 2.0**-1022}
LARGEST = {"fp16": 65504.0, "bf16": 3.3895e38, "fp32": 3.4028e38, "fp64": sys.float_info.max}


class Reach(enum.IntEnum):
    """How far a fault's error spread. The lowest is the likeliest cause of the failure."""

    LOSS = enum.auto()
    OTHER_LAYER = enum.auto()
    GRADIENT = enum.auto()
    OWN_LAYER = enum.auto()
    INPUT = enum.auto()
    """No op on this rank made the value."""


@dataclass
class Fault:
    culprit: Culprit
    order: int
    """The op's position in the step, which is the same on ranks that run the same code."""
    layer: int
    """The id of the layer."""
    reach: Reach = Reach.OWN_LAYER
    is_finite: bool = True
    """Whether all results that it made wrong are finite."""
    spoils_loss: bool = False
    """It leaves a loss that is finite but far off, which can make the gradients overflow."""
    is_harmless: bool = False
    """Its infinities vanished and left a right result, as a mask's do in a softmax."""


@dataclass
class History:
    """What is known about one tensor."""

    layer: int = 0
    error: float = 0.0
    inherited: float = 0.0
    """The error that came into the layer which made it."""
    cause: Fault | None = None
    """Why it is wrong."""
    suspect: Fault | None = None
    """A loss that is still small: a few elements that became zero, or rounded whole numbers."""
    rounding: Fault | None = None
    """The op whose rounding makes most of its error."""


@dataclass(frozen=True)
class Operand:
    peak: float
    """The largest finite magnitude."""
    has_nan: bool
    has_plus_infinity: bool
    is_finite: bool
    history: History

    @classmethod
    def of(cls, values: Floats, history: History) -> "Operand":
        finite = np.isfinite(values)
        peak = float(np.abs(values[finite]).max(initial=0))
        has_nan, has_plus = bool(np.isnan(values).any()), bool(np.isposinf(values).any())
        return cls(peak, has_nan, has_plus, bool(finite.all()), history)


@dataclass(frozen=True)
class Result:
    site: Fault
    """The op and its place. Its kind and values are not yet set."""
    operands: Sequence[Operand]
    actual: Floats
    own: Floats
    chain: Floats
    dtype: str
    """The run's precision, which sets how much error is normal."""

    @property
    def limit(self) -> float:
        return thresholds.CULPRIT_ROUNDINGS * ROUNDOFF[self.dtype]

    def forward(self) -> History:
        """Return the history of this result, and extend the reach of the fault behind it."""
        layer, histories = self.site.layer, [operand.history for operand in self.operands]
        before = [h.inherited if h.layer == layer else h.error for h in histories]
        history = History(layer, distance(self.actual, self.chain), max(before, default=0.0))
        is_finite = bool(np.isfinite(self.actual).all())
        if not is_finite:
            history.cause = self._why_not_finite()
        elif history.error > self.limit:
            history.cause = self._why_imprecise(history)
        else:
            history.suspect, history.rounding = self._small_loss(), self._rounding(history)
        for operand in self.operands:
            if (fault := operand.history.cause) and not operand.is_finite:
                fault.is_harmless = history.cause is None
            if fault and operand.history.layer != layer:
                fault.reach = _raised(fault, Reach.OTHER_LAYER)
        if fault := history.cause:
            fault.is_finite, fault.is_harmless = fault.is_finite and is_finite, False
            if self.actual.size == 1 and self.operands:
                fault.spoils_loss = history.error > thresholds.WIDEST_USEFUL_BOUND
                fault.reach = _raised(fault, Reach.OTHER_LAYER if is_finite else Reach.LOSS)
        return history

    def backward(self) -> Fault | None:
        """Return the fault in a gradient that the op computed from a finite one."""
        if not np.isfinite(self.actual).all():
            if fault := self._why_not_finite():
                fault.is_finite = fault.is_harmless = False
        elif distance(self.actual, self.own) > self.limit:
            fault = self._own_imprecision()
            # Gradients are differences of near-equal terms more often than outputs are.
            is_large = fault.culprit.error > thresholds.CULPRIT_GROWTH * self.limit
            fault = fault if is_large or fault.culprit.kind == "underflow" else None
        else:
            fault = None
        if fault:
            fault.reach = _raised(fault, Reach.GRADIENT)
        return fault

    def _why_not_finite(self) -> Fault | None:
        bad, operands = ~np.isfinite(self.actual), self.operands
        # An input with only -inf may be a mask, so any other explanation comes first.
        spoiled = [operand for operand in operands if operand.has_nan or operand.has_plus_infinity]
        if fault := _earliest(spoiled):
            return fault
        if (own_fault := bad & np.isfinite(self.own)).any():
            return self._out_of_range(own_fault)
        masked = [operand for operand in operands if not operand.is_finite]
        if (inherited := bad & np.isfinite(self.chain)).any() and not spoiled:
            fault = _earliest(masked) or self._shown(_earliest(operands) or self._suspect(True))
            return fault or self._fault("nan", self.chain, inherited)
        if spoiled:
            fault = self._fault("nan", self.chain, bad, is_amp=False)
            return replace(fault, culprit=replace(fault.culprit, op=""), reach=Reach.INPUT)
        is_new = np.isnan(self.actual).any() or (operands and not masked)
        return self._fault("nan", self.chain, bad, is_amp=False) if is_new else _earliest(masked)

    def _out_of_range(self, bad: Floats) -> Fault:
        fault = self._fault("overflow", self.own, bad)
        largest = LARGEST[fault.culprit.dtype]
        if abs(fault.culprit.fp32_value) > largest:
            return fault
        # AMP casts an op's inputs as a part of that op.
        if (peak := max((operand.peak for operand in self.operands), default=0.0)) > largest:
            return replace(fault, culprit=replace(fault.culprit, fp32_value=peak))
        return replace(fault, culprit=replace(fault.culprit, kind="nan"))

    def _why_imprecise(self, history: History) -> Fault | None:
        if fault := _earliest(self.operands):
            return fault
        if distance(self.actual, self.own) > self.limit:
            return self._own_imprecision()
        if history.error > thresholds.CULPRIT_GROWTH * history.inherited:
            earlier = self._suspect(False) or self._rounding(history)
            return self._shown(earlier) or self._fault("precision", self.chain)
        return None

    def _rounding(self, history: History) -> Fault | None:
        if 2 * distance(self.actual, self.own) > history.error > 0:
            return self._fault("precision", self.own)
        histories = [operand.history for operand in self.operands]
        return max(histories, key=lambda other: other.error, default=History()).rounding

    def _own_imprecision(self) -> Fault:
        fault = self._fault("precision", self.own)
        if 0 < abs(fault.culprit.fp32_value) < SMALLEST_NORMAL[fault.culprit.dtype]:
            flushed = (self.actual == 0) & (self.own != 0)
            return self._fault("underflow", self.own, flushed if flushed.any() else None)
        return fault

    def _small_loss(self) -> Fault | None:
        """Return an earlier op's small loss that this result still has, or else its own."""
        infinite = [operand for operand in self.operands if not operand.is_finite]
        zeros, earlier = self.actual == 0, _earliest(infinite) or self._suspect(True)
        if earlier and (earlier.culprit.kind == "precision" or np.any(zeros & (self.chain != 0))):
            return earlier
        if (flushed := zeros & (self.own != 0)).any():
            fault = self._fault("underflow", self.own, flushed)
            if abs(fault.culprit.fp32_value) < SMALLEST_NORMAL[fault.culprit.dtype]:
                return replace(fault, culprit=replace(fault.culprit, error=float(flushed.mean())))
        is_count = self.actual.size > 1 and np.all(self.own == np.round(self.own))
        if is_count and np.any(self.actual != self.own):
            return self._fault("precision", self.own)
        return None

    def _suspect(self, however_small: bool) -> Fault | None:
        suspects = [
            fault
            for operand in self.operands
            if (fault := operand.history.suspect)
            if however_small
            or fault.culprit.kind != "underflow"
            or fault.culprit.error > thresholds.CULPRIT_FLUSHED_SHARE
        ]
        return min(suspects, key=lambda fault: fault.order, default=None)

    def _shown(self, fault: Fault | None) -> Fault | None:
        """Note that this op turns an earlier op's error into a large one."""
        if fault and fault.order != self.site.order and not fault.culprit.shown_by:
            own, error = self.site.culprit, distance(self.actual, self.chain)
            effect = f"an error of {error:.3g}" if math.isfinite(error) else "NaN or infinity"
            what = f"the gradient of {own.op}" if own.direction == "backward" else own.op
            shown_by = f"{what}{f' at {own.line}' * bool(own.line)} turns that into {effect}"
            fault.culprit = replace(fault.culprit, shown_by=shown_by)
        return fault

    def _fault(
        self, kind: CulpritKind, fp32: Floats, among: Floats | None = None, is_amp: bool = True
    ) -> Fault:
        """Blame this op. The values are those of the worst element, or the largest of `among`."""
        sizes = np.abs(self.actual - fp32) if among is None else np.where(among, np.abs(fp32), -1)
        worst = np.argmax(np.nan_to_num(sizes))
        culprit = replace(
            self.site.culprit,
            kind=kind,
            value=float(self.actual.flat[worst]),
            fp32_value=float(fp32.flat[worst]),
            error=distance(self.actual, fp32),
            is_amp=is_amp,
        )
        return replace(self.site, culprit=culprit)


def distance(actual: Floats, fp32: Floats) -> float:
    """Return the error relative to fp32's norm, over the elements that are finite in fp32."""
    known = np.isfinite(fp32)
    actual, fp32 = actual[known].astype(np.float64), fp32[known].astype(np.float64)
    if not np.isfinite(actual).all():
        return math.inf
    size = np.linalg.norm(fp32) or np.linalg.norm(actual) or 1.0
    return float(np.linalg.norm(actual - fp32) / size)


def _earliest(operands: Sequence[Operand]) -> Fault | None:
    causes = [operand.history.cause for operand in operands if operand.history.cause]
    return min(causes, key=lambda fault: (fault.reach is Reach.INPUT, fault.order), default=None)


def _raised(fault: Fault, reach: Reach) -> Reach:
    return fault.reach if fault.reach is Reach.INPUT else min(fault.reach, reach)
