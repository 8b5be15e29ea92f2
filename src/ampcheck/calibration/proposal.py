"""Turns the errors of healthy runs into a commented tolerance file."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from ampcheck import thresholds
from ampcheck.calibration import JudgedTrial
from ampcheck.checks.evidence import ROUNDOFF
from ampcheck.checks.loss import LEAST_FALL_IN_BANDS, fall_of
from ampcheck.tolerances import FLOORS, FORMAT_VERSION, PRECISIONS, Tolerances, load_tolerances

LEAST_RELATIVE_BOUND = ROUNDOFF["fp16"] / 8
"""Allows for another processor's order of sums, and still catches one stray cast to fp16."""
_LEAST_TWIN_ROUNDINGS = {"twin_loss": 1, "twin_gradient": 8}
"""Twins often match exactly. A bound of 0 would fail a cast that merely moved."""

_BOUNDS_OF = {"loss": ("loss_rtol", "loss_atol")}
_IN_ROUNDINGS = ("reduction", "update")
_MEASURES = ("loss", "gradient", *_IN_ROUNDINGS, "twin_loss", "twin_gradient")
_BY_MODEL = ("loss", "gradient")
_HEADER = """\
# Tolerances, by dtype and level: docs/tolerances.md explains each bound.
#
# Proposed by `ampcheck calibrate` from {runs} healthy runs, each with its own seed,
# on {where}.
# A bound is {margin:g} times the largest error seen, rounded up, and at least {least:.2g}.
# Twins often match exactly, so theirs are at least 1 and 8 rounding errors of the dtype.
# NAME_floors keeps the floor that each run measures in force where it is the larger.
# A table under model.NAME takes priority for that model.
version = {version}
"""


@dataclass(frozen=True)
class Proposal:
    runs: Sequence[JudgedTrial]
    margin: float

    def text(self, where: str, only_by_model: bool = False) -> str:
        """Return the file. With `only_by_model`, it has no general tables."""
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
        """Yield what a person must look into before accepting the proposal."""
        for run in self.runs:
            case, errors = run.case, run.verdict.errors
            old, new = (t.bounds(case.dtype, case.level, case.model) for t in (current, proposed))
            for measure in _MEASURES:
                limit = run.verdict.bounds.get(measure, old[_bounds_of(measure)[0]])
                if errors.get(measure, 0) > limit:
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
                if by_layer := run.verdict.layer_errors:  # `errors` has the nearest to its bound
                    errors["gradient"][-1] = max(by_layer.values())
        lines, defaults = [], load_tolerances().tables[table]
        for measure in filter(errors.get, measures):
            largest, bounds = max(errors[measure]), _bounds_of(measure)
            value = self._bound(table, measure, largest)
            remark = f"largest of {len(errors[measure])}: {largest:.2g}"
            if measure.endswith("gradient") and value > thresholds.WIDEST_USEFUL_BOUND:
                lines.append(f"# {measure}: no constant would prove anything ({remark})\n")
                continue
            lines += [f"{bound} = {value:.2g}  # {remark}\n" for bound in bounds]
            if multiple := FLOORS.get(bounds[0]):
                lines.append(f"{multiple} = {defaults[multiple]:g}\n")
        name = f"model.{model}.{table}" if model else table
        return "".join([f"[{name}]\n", *lines]) if lines else ""

    def _bound(self, table: str, measure: str, largest: float) -> float:
        least = self.margin if measure in _IN_ROUNDINGS else LEAST_RELATIVE_BOUND
        for_twins = _LEAST_TWIN_ROUNDINGS.get(measure, 0) * ROUNDOFF[table.partition(".")[0]]
        return _rounded_up(max(self.margin * largest, least, for_twins))


def _bounds_of(measure: str) -> tuple[str, ...]:
    return _BOUNDS_OF.get(measure, (measure,))


def _rounded_up(value: float) -> float:
    """Round up to two significant digits."""
    unit = 10.0 ** (math.floor(math.log10(value)) - 1)
    return math.ceil(round(value / unit, 6)) * unit
