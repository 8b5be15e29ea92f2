"""Turns the values logged under one name, with their epochs, restarts and ranks, into a curve."""

import bisect
import functools
import math
from collections import defaultdict
from typing import NamedTuple

from ampcheck.errors import UsageError
from ampcheck.logs.curve import NO_RANK, Curve, Notices
from ampcheck.logs.names import GLOBAL_STEP_NAMES, Selection, words
from ampcheck.logs.values import is_blank, parse_number, parse_step

_RESTART = "Add --restart run to judge the later lines alone, or --restart epoch to join them"


class Position(NamedTuple):
    """The position in training that a line of a log states."""

    line: int
    step: object = None
    counter: str = ""  # the name of the step
    total: int | None = None  # the 30 of "step 10/30"
    epoch: object = None
    rank: int = NO_RANK
    record: str | dict[str, object] = ""  # the line or row, which may have other counters
    bar: int | None = None  # the count of the progress bar, for a line with no step


class _Epochs:
    """Joins the epochs of one rank whose counter starts again in each."""

    def __init__(self, offsets: dict[int | None, int]) -> None:
        self.offset, self._offsets = 0, offsets  # by epoch, and shared among the ranks
        self._epoch: int | None = None
        self._first, self._gap = 0, 1
        self._last: tuple[int, int | None] | None = None

    def count(self, step: int, place: Position, always: bool) -> int:
        """Return the step counted from the first epoch. With `always`, any restart is an epoch."""
        epoch = self._epoch if place.epoch is None else parse_step(place.epoch, ".")
        passed = 0 if epoch is None else 1 if self._epoch is None else epoch - self._epoch
        last, total = self._last or (step, None)
        starts_again = self._last and (step < last or step <= self._first)
        if passed < 0:
            for later in [e for e in self._offsets if e is None or e > (epoch or 0)]:
                del self._offsets[later]
            self.offset = max(self._offsets.values(), default=0)
        elif passed and epoch in self._offsets:
            self.offset = self._offsets[epoch]
        elif (passed and self.offset) or ((passed or always) and starts_again):
            length = total if total and last <= total else last + self._gap * (step == 0)
            self.offset = self._offsets[epoch] = self.offset + max(passed, 1) * length
        if passed or starts_again or not self._last:
            self._first = step
        self._gap = step - last if step > last else self._gap
        self._epoch, self._last = self._epoch if epoch is None else epoch, (step, place.total)
        return min(self.offset + step, 1 << 62)


class Timeline:
    """Orders losses by step. After a restart the later lines count. A slow rank is no restart."""

    def __init__(self, flag_restarts: bool) -> None:
        self.notices = Notices()
        self._flag_restarts = flag_restarts
        self._curve = Curve()
        self._newest_first: Curve | None = Curve()
        self._last_step: float = -math.inf
        self._furthest_dropped = -math.inf
        self._last_step_of: dict[int, int] = {}
        self._total: int | None = None
        self._may_start_run = 0

    def add(self, line: int, step: int, loss: float, rank: int, total: int | None) -> None:
        if self._newest_first is not None:
            if not self._newest_first or step < self._last_step:
                self._newest_first.append(step, loss)
            else:
                self._newest_first = None
        previous = self._last_step_of.get(rank)
        self._last_step_of[rank] = step
        if step <= self._last_step and (previous is None or step > previous):
            return self._merge_rank(line, step, loss, rank)
        if step == self._last_step:
            return self._repeat(line, step, loss, rank)
        if step < self._last_step:
            went = f"steps go back from {self._last_step} to {step}"
            self.notices.add("back", f"line {line}: {went}; the later lines win from there")
            self._furthest_dropped = max(self._furthest_dropped, self._last_step)
            self._last_step_of = {rank: step}
            self._drop_from(self._index_of(step))
        elif self._may_start_run and 2 * self._last_step <= step and len(self._curve) > 1:
            # Its first step is within one interval of 0, so it did not resume what came before.
            self.notices.add(
                "run", f"line {self._may_start_run}: a new run starts; it alone counts"
            )
            first = self._curve[-1]
            self._curve.truncate(len(self._curve) - 1)
            self._drop_from(0)
            self._curve.append(*first)
        has_new_total = total and self._total and total != self._total
        self._may_start_run = line if step < self._last_step or has_new_total else 0
        self._curve.append(step, loss, rank)
        self._last_step, self._total = step, total

    def finish(self, counter_is_global: bool) -> Curve:
        if self._newest_first is not None and len(self._newest_first) >= 3:
            curve = Curve()
            for index in reversed(range(len(self._newest_first))):
                curve.append(*self._newest_first[index])
            curve.notices = ["the steps are listed newest first, so they were put in rising order"]
            return curve
        # Epochs are of one length, so lines that go further than all before them are a restart.
        if self._furthest_dropped >= self._last_step and not counter_is_global:
            self._add_ambiguity(
                "epoch", "steps start again, which could be a new run or a new epoch"
            )
        return self.notices.attach(self._curve)

    def _add_ambiguity(self, kind: str, message: str) -> None:
        if self._flag_restarts:
            self.notices.add(kind, f"{message}. {_RESTART}", is_ambiguous=True)

    def _drop_from(self, start: int) -> None:
        for step, loss, _ in (self._curve[index] for index in range(start, len(self._curve))):
            if not math.isfinite(loss):
                self._add_ambiguity(
                    "nan", f"a loss of {loss} at step {step} is replaced by later lines"
                )
        self._curve.truncate(start)

    def _index_of(self, step: int) -> int:
        if step == self._last_step:
            return len(self._curve) - 1
        return bisect.bisect_left(self._curve, step, key=lambda point: point[0])

    def _repeat(self, line: int, step: int, loss: float, rank: int) -> None:
        if repr(earlier := self._curve[-1][1]) != repr(loss):
            again = f"step {step} comes again, with {loss} after {earlier}"
            winner = "the later line wins" if math.isfinite(earlier) else f"{earlier} stays"
            self.notices.add("again", f"line {line}: {again}; {winner}")
            if math.isfinite(earlier):
                self._curve[len(self._curve) - 1] = step, loss, rank

    def _merge_rank(self, line: int, step: int, loss: float, rank: int) -> None:
        known_step, known_loss, known_rank = self._curve[index := self._index_of(step)]
        if known_step != step:  # a step that this rank alone logs matters only if it is not finite
            if math.isfinite(loss):
                return
            self._curve.append(*self._curve[-1])
            for later in reversed(range(index + 1, len(self._curve))):
                self._curve[later] = self._curve[later - 1]
            known_loss = 0.0
        if repr(loss) != repr(known_loss):
            differ = f"line {line}: the ranks' losses differ at step {step}"
            self.notices.add("ranks", f"{differ}; the lowest rank wins unless one is not finite")
        if (math.isfinite(loss), rank) < (math.isfinite(known_loss), known_rank):
            self._curve[index] = step, loss, rank


class LossSeries:
    """Values that come with their steps.

    A bad value is an error only in `finish`, since a better name may come later in the file.
    """

    def __init__(self, selection: Selection, is_guess: bool) -> None:
        self.is_guess, self._selection = is_guess, selection
        self.count = self.first_line = self.not_finite_line = self.last_line = 0
        self._timeline = Timeline(flag_restarts=not selection.restart)
        self._epochs: dict[int, _Epochs] = defaultdict(functools.partial(_Epochs, {}))
        self._notices = Notices()
        self._counter = self._problem = ""
        self._marks: dict[str, str] = {}

    def add(self, value: object, place: Position) -> None:
        if (loss := self._parse_loss(place.line, value)) is None:
            return
        if (step := parse_step(place.step, next(iter(self._marks), "."))) is None:
            self._refuse(place.line, f"the step {place.step!r:.40} is not a whole number")
        else:
            self._add_step(step, loss, place)

    def finish(self) -> Curve:
        if self._problem:
            raise UsageError(self._problem)
        curve = self._timeline.finish(words(self._counter) in GLOBAL_STEP_NAMES)
        is_guessed = self._counter and not (self._selection.step or self._selection.pattern)
        if is_guessed and self._timeline.notices.counts["again"] > len(curve):
            message = f"most lines repeat their {self._counter!r}. Name the counter with --step"
            self._notices.add("counter", message, is_ambiguous=True)
        if "," in self._marks:
            self._notices.add(",", f"commas are read as decimal marks, as in {self._marks[',']}")
        return self._notices.attach(curve)

    def _add_step(self, step: int, loss: float, place: Position) -> None:
        self._counter, epochs = place.counter, self._epochs[place.rank]
        always = self._selection.restart == "epoch"
        if always or words(place.counter) not in GLOBAL_STEP_NAMES:
            step = epochs.count(step, place, always)
        if epochs.offset and not self._notices.counts["epochs"]:
            self._notices.add("epochs", "steps start again in each epoch, so they are continued")
        total = None if epochs.offset else place.total
        self._timeline.add(place.line, step, loss, place.rank, total)

    def _parse_loss(self, line: int, value: object) -> float | None:
        if (number := parse_number(value)) is None:
            if is_blank(value):
                self._notices.add("blank", f"line {line}: a step with no loss is left out")
            else:
                self._refuse(line, f"the loss {value!r:.40} is not a number")
            return None
        loss, mark = number
        if mark and mark not in self._marks:
            self._marks[mark] = f"{value!r:.40} on line {line}"
            if len(self._marks) > 1 and not self._problem:
                self._problem = (
                    f"the losses mix commas and points ({' and '.join(self._marks.values())}), so "
                    "a comma could mark decimals or thousands. Save them with decimal points only."
                )
        self.count, self.first_line, self.last_line = self.count + 1, self.first_line or line, line
        if not (math.isfinite(loss) or self.not_finite_line):
            self.not_finite_line = line
        return loss

    def _refuse(self, line: int, problem: str) -> None:
        self._problem = self._problem or f"line {line}: {problem}. Correct or clear it."
        self.count, self.first_line = self.count + 1, self.first_line or line


class UnnumberedSeries(LossSeries):
    """Values with no step, as Hugging Face prints them.

    A progress bar gives the steps if each value has one of its own. Otherwise they are counted.
    """

    def __init__(self, selection: Selection, is_guess: bool) -> None:
        super().__init__(selection, is_guess)
        self._has_bars = True
        self._counted = Timeline(flag_restarts=not selection.restart)
        self._epochs_of: dict[int, Curve] = defaultdict(Curve)

    def add(self, value: object, place: Position) -> None:
        if (loss := self._parse_loss(place.line, value)) is None:
            return
        self._has_bars &= place.bar is not None
        if self._has_bars:
            self._add_step(place.bar or 0, loss, place)
        # The count of this rank's values goes back where the epoch does: that is a restart.
        epochs = self._epochs_of[place.rank]
        latest = epochs[-1][1] if epochs else 0.0
        now = (parse_number(place.epoch) or [latest])[0]
        if now < latest:
            epochs.truncate(bisect.bisect_left(epochs, now, key=lambda point: point[1]))
        epochs.append(0, now)
        self._counted.add(place.line, len(epochs), loss, place.rank, None)

    def finish(self) -> Curve:
        if self._selection.step:
            raise UsageError(f"no counter {self._selection.step!r} beside the loss. Check --step.")
        if not self._has_bars:
            self._timeline = self._counted
        how = "taken from the progress bar" if self._has_bars else "counted from 1"
        self._notices.add("steps", f"the losses have no step, so steps are {how}; --step names one")
        return super().finish()
