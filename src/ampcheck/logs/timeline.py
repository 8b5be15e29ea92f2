"""From steps in file order, with their restarts and ranks, to a curve whose steps only rise."""

import bisect
import math
from collections import Counter

from ampcheck.logs.curve import Curve

_RESTART = "Add --restart run to judge the later lines alone, or --restart epoch to join them"


class Notices:
    """Keeps the first notice of each kind, and counts the rest."""

    def __init__(self) -> None:
        self.counts: Counter[str] = Counter()
        self._first: dict[str, tuple[str, bool]] = {}

    def add(self, kind: str, message: str, is_doubt: bool = False) -> None:
        self._first.setdefault(kind, (message, is_doubt))
        self.counts[kind] += 1

    def attach(self, curve: Curve) -> Curve:
        for kind, (message, is_doubt) in self._first.items():
            more = self.counts[kind] - 1
            curve.notices.append(f"{message} ({more} more like this)" if more else message)
            curve.doubts += [message] * is_doubt
        return curve


class Timeline:
    """Where steps go back, the later lines win. A rank that only lags is not going back."""

    def __init__(self, doubts_restarts: bool) -> None:
        self.notices = Notices()
        self._doubts_restarts = doubts_restarts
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
            self._doubt("epoch", "steps start again, which could be a new run or a new epoch")
        return self.notices.attach(self._curve)

    def _doubt(self, kind: str, message: str) -> None:
        if self._doubts_restarts:
            self.notices.add(kind, f"{message}. {_RESTART}", is_doubt=True)

    def _drop_from(self, start: int) -> None:
        for step, loss, _ in (self._curve[index] for index in range(start, len(self._curve))):
            if not math.isfinite(loss):
                self._doubt("nan", f"a loss of {loss} at step {step} is replaced by later lines")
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
            self.notices.add(
                "ranks",
                f"line {line}: the ranks' losses differ at step {step}; the lowest rank's is "
                "used, unless another is not finite",
            )
        if (math.isfinite(loss), rank) < (math.isfinite(known_loss), known_rank):
            self._curve[index] = step, loss, rank
