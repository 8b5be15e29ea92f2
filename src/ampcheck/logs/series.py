"""One named quantity: its values, and the steps at which they stand."""

import bisect
import functools
import math
from collections import defaultdict
from typing import NamedTuple

from ampcheck.errors import UsageError
from ampcheck.logs.curve import NO_RANK, Curve
from ampcheck.logs.names import GLOBAL_STEP_NAMES, Selection, words
from ampcheck.logs.timeline import Notices, Timeline
from ampcheck.logs.values import is_blank, parse_number, parse_step


class Place(NamedTuple):
    """What a line says about where in the training it stands."""

    line: int
    step: object = None
    counter: str = ""
    """The step's name."""
    total: int | None = None
    """The 30 of "step 10/30"."""
    epoch: object = None
    rank: int = NO_RANK
    bar: int | None = None
    """The count of the progress bar, for a line with no step."""


class _Epochs:
    """Joins the epochs of one rank whose counter starts again in each."""

    def __init__(self, offsets: dict[int | None, int]) -> None:
        self.offset, self._offsets = 0, offsets  # by epoch, and shared among the ranks
        self._epoch: int | None = None
        self._first, self._gap = 0, 1
        self._last: tuple[int, int | None] | None = None

    def count(self, step: int, place: Place, always: bool) -> int:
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


class Series:
    """Values that come with their steps.

    A bad value is an error only in `finish`, since a better name may yet turn up in the file.
    """

    def __init__(self, selection: Selection, is_guess: bool) -> None:
        self.is_guess, self._selection = is_guess, selection
        self.count = self.first_line = self.not_finite_line = self.last_line = 0
        self._timeline = Timeline(doubts_restarts=not selection.restart)
        self._epochs: dict[int, _Epochs] = defaultdict(functools.partial(_Epochs, {}))
        self._notices = Notices()
        self._counter = self._problem = ""
        self._marks: dict[str, str] = {}

    def add(self, value: object, place: Place) -> None:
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
            self._notices.add("counter", message, is_doubt=True)
        if "," in self._marks:
            self._notices.add(",", f"commas are read as decimal marks, as in {self._marks[',']}")
        return self._notices.attach(curve)

    def _add_step(self, step: int, loss: float, place: Place) -> None:
        self._counter, epochs = place.counter, self._epochs[place.rank]
        always = self._selection.restart == "epoch"
        if always or words(place.counter) not in GLOBAL_STEP_NAMES:
            step = epochs.count(step, place, always)
        if epochs.offset and not self._notices.counts["epochs"]:
            self._notices.add("epochs", "steps start again in each epoch, so they are counted on")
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
        self.not_finite_line = self.not_finite_line or line * (not math.isfinite(loss))
        return loss

    def _refuse(self, line: int, problem: str) -> None:
        self._problem = self._problem or f"line {line}: {problem}. Correct or clear it."
        self.count, self.first_line = self.count + 1, self.first_line or line


class UnnumberedSeries(Series):
    """Values with no step, as Hugging Face prints them.

    A progress bar gives the steps if each value has one of its own. Otherwise they are counted.
    """

    def __init__(self, selection: Selection, is_guess: bool) -> None:
        super().__init__(selection, is_guess)
        self._has_bars = True
        self._counted = Timeline(doubts_restarts=not selection.restart)
        self._epochs_of: dict[int, Curve] = defaultdict(Curve)

    def add(self, value: object, place: Place) -> None:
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
