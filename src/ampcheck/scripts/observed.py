"""One optimizer's training in a script, as all the ranks saw it."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from ampcheck.record.sampling import sketch_role
from ampcheck.record.trace import Trace
from ampcheck.scripts.orders import StepFacts


@dataclass
class Observed:
    trace: Trace
    steps: list[list[StepFacts]]
    """By rank, then by step."""
    notes: list[dict[str, Any]]
    """By rank."""
    unstepped_loss: float | None = None
    """The sum of the losses whose backward passes came after the last step."""

    @classmethod
    def from_records(cls, records: list[dict[str, Any]]) -> "Observed":
        trace = Trace.from_records(records)
        notes = [record["script"] for record in records]
        return cls(trace, [[StepFacts(**facts) for facts in n["steps"]] for n in notes], notes)

    def __post_init__(self) -> None:
        self._sum_losses()
        self._restore_raw_gradients()

    @property
    def frame(self) -> dict[str, Any]:
        """Under a pipeline, a rank may hold no layer that shows AMP."""
        frames: list[dict[str, Any]] = [notes["frame"] for notes in self.notes]
        return next((frame for frame in frames if frame["level"]), frames[0])

    def note(self, key: str) -> Any:
        return next((notes[key] for notes in self.notes if notes.get(key)), None)

    def where(self, fact: str) -> list[tuple[int, int, StepFacts]]:
        """Each step and rank at which that field of the facts is set."""
        return sorted(
            (
                (step, rank, facts)
                for rank, steps in enumerate(self.steps)
                for step, facts in enumerate(steps)
                if getattr(facts, fact)
            ),
            key=lambda found: found[:2],
        )

    def _sum_losses(self) -> None:
        """Each backward pass has a role, in which a loss is named by the scale that it carries."""
        totals: dict[int, float] = {}
        unknown: set[int] = set()
        for role in [role for role in self.trace.tensors if role.startswith("loss")]:
            for name, series in self.trace.tensors.pop(role).items():
                for step, value in zip(series.steps, series.values, strict=True):
                    scale, loss = float(name.split()[0]), float(np.sum(value))
                    if scale != 1 and (np.isinf(loss) or not scale):
                        unknown.add(step)  # the scale may have pushed a finite loss out of range
                    else:
                        totals[step] = totals.get(step, 0.0) + loss / scale
        self.unstepped_loss = totals.get(len(self.trace.steps))
        for rank in self.trace.ranks if totals else ():
            rank.losses = [None if s in unknown else totals.get(s) for s in self.trace.steps]

    def _restore_raw_gradients(self) -> None:
        """The checks take them to be scaled, and a sample's norm to be exact."""
        norms = {
            name: norm for notes in self.notes for name, norm in notes.get("norms", {}).items()
        }
        for name, raw in (
            *self.trace.role("raw").items(),
            *self.trace.role(sketch_role("raw")).items(),
        ):
            for row, step in enumerate(raw.steps):
                rank = raw.ranks[0]
                scale = (
                    self.trace.ranks[rank].scales[step] if self.steps[rank][step].unscales else 1
                )
                raw.values[row] *= scale
                raw.magnitudes[row] *= scale
                if raw.whole_norms is not None:
                    raw.whole_norms[row] = (
                        norms.get(name, {}).get(step, raw.whole_norms[row]) * scale
                    )


def trainings_in(by_rank: list[list[dict[str, Any]]]) -> dict[int, Observed] | None:
    """By their numbers. None if the ranks did not all take the same steps."""
    outlines = [
        [(record["script"]["number"], len(record["rank"]["stepped"])) for record in records]
        for records in by_rank
    ]
    if any(outline != outlines[0] for outline in outlines):
        return None
    return {
        number: Observed.from_records(list(records))
        for (number, _), records in zip(outlines[0], zip(*by_rank, strict=True), strict=True)
    }
