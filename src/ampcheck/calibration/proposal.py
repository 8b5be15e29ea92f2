"""Turns the errors of healthy runs into a commented tolerance file."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from ampcheck.calibration import Run
from ampcheck.checks.evidence import ROUNDOFF
from ampcheck.checks.loss import LEAST_FALL_IN_BANDS, fall_of
from ampcheck.tolerances import FORMAT_VERSION, PRECISIONS, Tolerances

LEAST_RELATIVE_BOUND = ROUNDOFF["fp16"] / 8
"""Room for another processor's order of sums, in which one stray cast to fp16 still shows."""
_LEAST_TWIN_ROUNDINGS = {"twin_loss": 1, "twin_gradient": 8}
"""Twins often match exactly, and then one cast in another place would be a false alarm."""

_BOUNDS_OF = {"loss": ("loss_rtol", "loss_atol")}
_IN_ROUNDINGS = ("reduction", "update")
_MEASURES = ("loss", "gradient", *_IN_ROUNDINGS, "twin_loss", "twin_gradient")
_BY_MODEL = ("loss", "gradient")
_HEADER = """\
# Tolerances, by dtype and level. Nothing widens them automatically: a red case has a cause.
#
# loss_rtol, loss_atol  each step's loss lies within atol + rtol * |the baseline's|
# gradient              each parameter's gradient, by relative norm, against the baseline's
# reduction             a summed, unscaled or clipped gradient, in rounding errors of its dtype
# update                a new weight or moment against a float64 optimizer's, in rounding errors
# twin_loss             a static graph's loss against its dygraph twin's, as for loss_rtol
# twin_gradient         its first gradients against the twin's, by relative norm
#
# Proposed by `ampcheck calibrate` from {runs} healthy runs, each with its own seed,
# on {where}.
# A bound is {margin:g} times the largest error seen, rounded up, and at least {least:.2g}.
# Twins often match exactly, so theirs are at least 1 and 8 rounding errors of the dtype.
# A table under model.NAME takes priority for that model.
version = {version}
"""


@dataclass(frozen=True)
class Proposal:
    runs: Sequence[Run]
    margin: float

    def text(self, where: str, only_by_model: bool = False) -> str:
        """`only_by_model` leaves the general tables alone, as one model cannot speak for all."""
        header = _HEADER.format(
            runs=len(self.runs),
            where=where,
            margin=self.margin,
            least=_rounded_up(LEAST_RELATIVE_BOUND),
            version=FORMAT_VERSION,
        )
        sections = [] if only_by_model else [self._table(table) for table in PRECISIONS]
        for model in dict.fromkeys(run.case.model for run in self.runs):
            measures = _MEASURES if only_by_model else _BY_MODEL
            sections += [self._table(table, model, measures) for table in PRECISIONS]
        return "\n".join([header, *filter(None, sections)])

    def warnings(self, current: Tolerances, proposed: Tolerances) -> Iterator[str]:
        """What a person must look into before accepting the proposal."""
        for run in self.runs:
            case, errors = run.case, run.verdict.errors
            old, new = (t.bounds(case.dtype, case.level, case.model) for t in (current, proposed))
            for measure in _MEASURES:
                if errors.get(measure, 0) > (limit := old[_bounds_of(measure)[0]]):
                    yield (
                        f"{case} with seed {run.seed} has a {measure} error of "
                        f"{errors[measure]:.3g}, above the bound in force, {limit:.3g}."
                    )
            losses = run.verdict.baseline_losses
            band = new["loss_atol"] + new["loss_rtol"] * abs(losses[0])
            if not case.has("tinylr") and fall_of(losses) < LEAST_FALL_IN_BANDS * band:
                yield f"{case} with seed {run.seed} learns too little for the proposed loss bound."

    def _table(self, table: str, model: str = "", measures: Sequence[str] = _MEASURES) -> str:
        errors: dict[str, list[float]] = defaultdict(list)
        for run in self.runs:
            if run.table == table and model in ("", run.case.model):
                for measure, error in run.verdict.errors.items():
                    errors[measure].append(error)
        lines = [
            f"{bound} = {self._bound(table, measure, max(errors[measure])):.2g}"
            f"  # largest of {len(errors[measure])}: {max(errors[measure]):.2g}\n"
            for measure in measures
            if errors[measure]
            for bound in _bounds_of(measure)
        ]
        name = f"model.{model}.{table}" if model else table
        return "".join([f"[{name}]\n", *lines]) if lines else ""

    def _bound(self, table: str, measure: str, largest: float) -> float:
        least = self.margin if measure in _IN_ROUNDINGS else LEAST_RELATIVE_BOUND
        for_twins = _LEAST_TWIN_ROUNDINGS.get(measure, 0) * ROUNDOFF[table.partition(".")[0]]
        return _rounded_up(max(self.margin * largest, least, for_twins))


def _bounds_of(measure: str) -> tuple[str, ...]:
    return _BOUNDS_OF.get(measure, (measure,))


def _rounded_up(value: float) -> float:
    """To two significant digits."""
    unit = 10.0 ** (math.floor(math.log10(value)) - 1)
    return math.ceil(round(value / unit, 6)) * unit
