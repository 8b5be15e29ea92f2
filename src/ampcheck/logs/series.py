"""One named quantity, from its values in file order to a curve whose steps only rise."""

import bisect
import math
from collections import Counter

from ampcheck.errors import UsageError
from ampcheck.logs.curve import NO_RANK, Curve
from ampcheck.logs.values import is_blank, parse_number, parse_step


class Notices:
    """Keeps the first notice of each kind, and counts the rest."""

    def __init__(self) -> None:
        self._first: dict[str, str] = {}
        self._counts: Counter[str] = Counter()

    def add(self, kind: str, message: str) -> None:
        self._first.setdefault(kind, message)
        self._counts[kind] += 1

    def messages(self) -> list[str]:
        return [
            f"{message} ({more} more like this)" if (more := self._counts[kind] - 1) else message
            for kind, message in self._first.items()
        ]


class Timeline:
    """Where steps go back, the later lines win. A rank that only lags is not going back."""

    def __init__(self) -> None:
        self._curve = Curve()
        self._notices = Notices()
        self._last_step: float = -math.inf
        self._last_step_of: dict[int, int] = {}
        self._newest_first: Curve | None = Curve()

    def add(self, line: int, step: int, loss: float, rank: int) -> None:
        if self._newest_first is not None:
            if not self._newest_first or step < self._last_step:
                self._newest_first.append(step, loss)
            else:
                self._newest_first = None
        previous = self._last_step_of.get(rank)
        self._last_step_of[rank] = step
        if step <= self._last_step:
            index = self._index_of(step)
            if previous is None or step > previous:
                self._merge_rank(line, index, step, loss, rank)
                return
            if step < self._last_step:
                went = f"steps go back from {self._last_step} to {step}"
                self._notices.add("back", f"line {line}: {went}; the later lines win from there")
                self._last_step_of = {rank: step}
            elif _differ(earlier := self._curve[index][1], loss):
                again = f"step {step} comes again, with {loss} after {earlier}"
                self._notices.add("again", f"line {line}: {again}; the later line wins")
            self._curve.truncate(index)
        self._curve.append(step, loss, rank)
        self._last_step = step

    def finish(self) -> Curve:
        if self._newest_first is None or len(self._newest_first) < 3:
            self._curve.notices = self._notices.messages()
            return self._curve
        curve = Curve()
        for index in reversed(range(len(self._newest_first))):
            curve.append(*self._newest_first[index])
        curve.notices = ["the steps are listed newest first, so they were put in rising order"]
        return curve

    def _index_of(self, step: int) -> int:
        if step == self._last_step:
            return len(self._curve) - 1
        return bisect.bisect_left(self._curve, step, key=lambda point: point[0])

    def _merge_rank(self, line: int, index: int, step: int, loss: float, rank: int) -> None:
        known_step, known_loss, known_rank = self._curve[index]
        if known_step != step:
            return
        if _differ(loss, known_loss):
            self._notices.add(
                "ranks",
                f"line {line}: the ranks' losses differ at step {step}; the lowest rank's is "
                "used, unless another is not finite",
            )
        if (math.isfinite(loss), rank) < (math.isfinite(known_loss), known_rank):
            self._curve[index] = (step, loss, rank)


class Series:
    """Values that come with their steps.

    A bad value is an error only in `finish`, since a better name may yet turn up in the file.
    """

    def __init__(self) -> None:
        self.count = 0
        self._timeline = Timeline()
        self._notices = Notices()
        self._problem = ""
        self._marks: dict[str, str] = {}

    def add(self, line: int, step: object, value: object, rank: int = NO_RANK) -> None:
        if (loss := self._parse_loss(line, value)) is None:
            return
        if (number := parse_step(step, next(iter(self._marks), "."))) is None:
            self._refuse(f"line {line}: the step {step!r:.40} is not a whole number. Correct it.")
        else:
            self._timeline.add(line, number, loss, rank)

    def finish(self) -> Curve:
        if self._problem:
            raise UsageError(self._problem)
        curve = self._timeline.finish()
        curve.notices += self._notices.messages()
        if "," in self._marks:
            curve.notices.append(f"commas are read as decimal marks, as in {self._marks[',']}")
        return curve

    def _parse_loss(self, line: int, value: object) -> float | None:
        if (number := parse_number(value)) is None:
            if is_blank(value):
                self._notices.add("blank", f"line {line}: a step with no loss is left out")
            else:
                self._refuse(
                    f"line {line}: the loss {value!r:.40} is not a number. Correct or clear it."
                )
            return None
        loss, mark = number
        if mark and mark not in self._marks:
            self._marks[mark] = f"{value!r:.40} on line {line}"
            if len(self._marks) > 1:
                self._refuse(
                    f"the losses mix commas and points ({' and '.join(self._marks.values())}), so "
                    "a comma could mark decimals or thousands. Save them with decimal points only."
                )
        self.count += 1
        return loss

    def _refuse(self, problem: str) -> None:
        self._problem = self._problem or problem
        self.count += 1


class UnnumberedSeries(Series):
    """Values with no step, as Hugging Face prints them.

    A progress bar gives the steps if each value has one of its own. Otherwise they are counted.
    """

    def __init__(self) -> None:
        super().__init__()
        self._by_bar: Timeline | None = Timeline()
        self._epochs: dict[int, Curve] = {}

    def add_next(self, line: int, value: object, rank: int, bar: int | None, epoch: object) -> None:
        if (loss := self._parse_loss(line, value)) is None:
            return
        if bar is None:
            self._by_bar = None
        elif self._by_bar:
            self._by_bar.add(line, bar, loss, rank)
        self._timeline.add(line, self._position(rank, epoch), loss, rank)

    def finish(self) -> Curve:
        self._timeline = self._by_bar or self._timeline
        how = "taken from the progress bar" if self._by_bar else "counted from 1"
        self._notices.add("steps", f"the losses have no step, so steps are {how}")
        return super().finish()

    def _position(self, rank: int, epoch: object) -> int:
        """The count of this rank's values. It goes back where the epoch does: that is a restart."""
        if rank not in self._epochs:
            self._epochs[rank] = Curve()
        epochs = self._epochs[rank]
        latest = epochs[-1][1] if epochs else 0.0
        now = number[0] if epoch is not None and (number := parse_number(epoch)) else latest
        if now < latest:
            epochs.truncate(bisect.bisect_left(epochs, now, key=lambda point: point[1]))
        epochs.append(0, now)
        return len(epochs)


def _differ(first: float, second: float) -> bool:
    return first != second and not (math.isnan(first) and math.isnan(second))
