"""Gathers every quantity that could be the loss, and chooses one at the end of the file."""

from collections.abc import Iterable

from ampcheck.errors import UsageError
from ampcheck.logs.curve import NO_RANK, Curve
from ampcheck.logs.names import Match
from ampcheck.logs.series import Notices, Series, UnnumberedSeries

_MOST_NAMES = 30
# A plain "loss" with no step ranks below a likely name with steps, and above a guess.
_UNNUMBERED_PENALTY = 3


class Collector:
    def __init__(self, column: str | None) -> None:
        self.column = column
        self.notices = Notices()
        self._series: dict[tuple[int, str], Series] = {}
        self._guesses: set[str] = set()
        self._passed_over: dict[str, None] = {}

    def add(
        self,
        line: int,
        name: str,
        match: Match,
        value: object,
        step: object,
        rank: int = NO_RANK,
        *,
        bar: int | None = None,
        epoch: object = None,
    ) -> None:
        """Without a step, the progress bar and the epoch help to number the value."""
        key = (match + _UNNUMBERED_PENALTY * (step is None), name)
        if (series := self._series.get(key)) is None:
            if len(self._series) >= _MOST_NAMES:
                if key[0] >= (worst := max(self._series))[0]:
                    return
                del self._series[worst]
            series = self._series[key] = UnnumberedSeries() if step is None else Series()
            if match == Match.GUESS and not self.column:
                self._guesses.add(name)
        if isinstance(series, UnnumberedSeries):
            series.add_next(line, value, rank, bar, epoch)
        else:
            series.add(line, step, value, rank)

    def pass_over(self, names: Iterable[str]) -> None:
        """Remember names that are not the loss, to offer them if none is."""
        if len(self._passed_over) < _MOST_NAMES:
            self._passed_over.update(dict.fromkeys(filter(None, names)))

    def finish(self) -> Curve | None:
        filled = [key for key, series in self._series.items() if series.count]
        if not filled:
            return None
        best = min(filled)
        if best[1] in self._guesses and min(self._series)[0] < best[0]:
            return None  # another loss must not stand in for an empty one
        if len(rivals := [name for rank, name in filled if rank == best[0]]) > 1:
            raise UsageError(
                f"several names could be the loss: {listed(rivals)}. Choose one with --column."
            )
        curve = self._series[best].finish()
        curve.notices += self.notices.messages()
        if best[1] in self._guesses:
            curve.notices.append(f"{best[1]!r} is taken as the loss; --column chooses another")
        return curve

    def why_empty(self) -> str:
        if self._series:
            return f"{min(self._series)[1]!r} has no values. Export it again."
        wanted = f"values named {self.column!r}" if self.column else "training loss"
        names = f" The names in it are {listed(self._passed_over)}." if self._passed_over else ""
        return (
            f"no {wanted} found.{names} Name the loss with --column, or describe its lines with "
            r"--pattern, such as 'it (?P<step>\d+) cost (?P<loss>\S+)'."
        )


def listed(names: Iterable[str]) -> str:
    shown = [f"{name!r:.120}" for name in names]
    return ", ".join(shown[:_MOST_NAMES]) + ", ..." * (len(shown) > _MOST_NAMES)
