"""One optimizer's training in a script, joined from the records of all ranks."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, fields, replace
from functools import cached_property

import numpy as np

from ampcheck import codec
from ampcheck.cases.description import ScriptRun
from ampcheck.cases.features import Word
from ampcheck.launch import RankFailure
from ampcheck.record.copies import merge_copies
from ampcheck.record.sampling import sketch_role
from ampcheck.record.trace import Trace
from ampcheck.scripts.notes import StepFacts, TrainingNotes

Record = dict[str, object]
"""A rank's `TrainingRecord`, as the codec decodes it."""
StepTest = Callable[[StepFacts], object]


@dataclass
class Observed:
    trace: Trace
    rank_notes: list[TrainingNotes]
    unstepped_loss: float | None = None
    """The sum of the losses whose backward passes came after the last step."""
    failure: RankFailure | None = None
    """How the script failed after these steps, if it did."""

    def __post_init__(self) -> None:
        self._sum_losses()
        self._restore_raw_gradients()

    @property
    def steps(self) -> list[list[StepFacts]]:
        """Return the facts by rank, then by step."""
        return [notes.steps for notes in self.rank_notes]

    @property
    def compared_steps(self) -> list[int]:
        """Return the steps that ended, and whose weights every rank has saved."""
        by_rank = (notes.compared_steps for notes in self.rank_notes)
        return sorted(set(self.trace.steps).intersection(*by_rank))

    @cached_property
    def notes(self) -> TrainingNotes:
        """Merge the ranks' notes. Each field comes from the first rank that has set it."""
        merged = replace(self.rank_notes[0])
        for field in fields(merged):
            values = [getattr(notes, field.name) for notes in self.rank_notes]
            setattr(merged, field.name, next(filter(None, values), values[0]))
        return merged

    @cached_property
    def run(self) -> ScriptRun:
        # Under a pipeline, a rank may hold no layer that runs under AMP.
        run = next((notes.run for notes in self.rank_notes if notes.run.level), self.notes.run)
        rules = self.trace.setup.rules.values()
        passes = max(1, *(facts.backwards for facts in self.steps[0]))
        uses: dict[Word, object] = {
            "sgd": any(rule.kind == "sgd" for rule in rules),
            "clip": any(rule.clip for rule in rules),
            "accum": passes > 1,
            "overflow": self.trace.overflow_steps,
            "minimize": self.any_step(lambda facts: facts.minimizes),
            "nested": run.dtype == "fp16" and self.any_step(lambda facts: facts.scaler_gave_up),
            "peek": self.notes.peek_line,
        }
        features = run.features | {word for word, is_used in uses.items() if is_used}
        traits = self.trace.setup.traits
        return replace(run, features=features, backward_passes=passes, observed_traits=traits)

    def any_step(self, holds: StepTest) -> bool:
        return any(holds(facts) for steps in self.steps for facts in steps)

    def first_step(
        self, holds: StepTest, at_least: int = 1
    ) -> Iterator[tuple[int, list[int], StepFacts]]:
        """Yield the first step that passes the test, with its ranks and facts, if enough do."""
        found = [
            (step, ranks, by_rank[ranks[0]])
            for step, by_rank in enumerate(zip(*self.steps, strict=True))
            if (ranks := [rank for rank, facts in enumerate(by_rank) if holds(facts)])
        ]
        yield from found[:1] if len(found) >= at_least else ()

    def _sum_losses(self) -> None:
        """Sum each step's losses. The Nth has the role "lossN", and its name is "SCALE SHAPE"."""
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
        for rank, steps in zip(self.trace.ranks, self.steps, strict=True):
            for step, facts in enumerate(steps):
                if facts.bad_loss is not None:
                    rank.losses[step] = facts.bad_loss

    def _restore_raw_gradients(self) -> None:
        """Undo the script's own unscaling and set exact norms, as the checks expect both."""
        norms = {
            name: by_step
            for notes in self.rank_notes
            for name, by_step in notes.partial_norms.items()
        }
        for role in ("raw", sketch_role("raw")):
            for name, raw in self.trace.role(role).items():
                for row, step in enumerate(raw.steps):
                    rank = raw.ranks[0]
                    is_unscaled = self.steps[rank][step].unscales
                    scale = self.trace.ranks[rank].scales[step] if is_unscaled else 1
                    raw.values[row] *= scale
                    raw.magnitudes[row] *= scale
                    if raw.whole_norms is not None:
                        norm = norms.get(name, {}).get(step, raw.whole_norms[row])
                        raw.whole_norms[row] = norm * scale


def trainings_in(by_rank: Sequence[Sequence[Record]]) -> dict[int, Observed] | None:
    """Return the trainings by number, or None if the ranks did not all take the same steps."""
    notes = [
        [codec.convert(record["notes"], TrainingNotes) for record in records] for records in by_rank
    ]
    outlines = [[(own.number, len(own.steps)) for own in of_rank] for of_rank in notes]
    if any(outline != outlines[0] for outline in outlines):
        return None
    return {
        number: Observed(
            merge_copies(Trace.from_records([records[index] for records in by_rank])),
            [of_rank[index] for of_rank in notes],
        )
        for index, (number, _) in enumerate(outlines[0])
    }
