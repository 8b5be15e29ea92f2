"""A loss curve of any length, in constant memory."""

import math
import struct
import tempfile
import weakref
from collections import Counter
from collections.abc import Iterator

from ampcheck.errors import SetupError

NO_RANK = -1
POINTS_IN_MEMORY = 1 << 14
_POINT = struct.Struct("qdq")


class Curve:
    """A list of (step, loss, rank). Iterating gives (step, loss)."""

    def __init__(self) -> None:
        self.notices: list[str] = []
        self.ambiguities: list[str] = []  # the notices that could hide a failure
        self.precision = ""  # such as "bf16-O2", if the file says
        self._length = 0
        self._file = tempfile.SpooledTemporaryFile(POINTS_IN_MEMORY * _POINT.size)  # noqa: SIM115
        weakref.finalize(self, self._file.close)

    def __len__(self) -> int:
        return self._length

    def __iter__(self) -> Iterator[tuple[int, float]]:
        for start in range(0, len(self), POINTS_IN_MEMORY):
            self._file.seek(start * _POINT.size)
            block = self._file.read(min(POINTS_IN_MEMORY, len(self) - start) * _POINT.size)
            yield from (point[:2] for point in _POINT.iter_unpack(block))

    def __getitem__(self, index: int) -> tuple[int, float, int]:
        self._file.seek(range(len(self))[index] * _POINT.size)
        return _POINT.unpack(self._file.read(_POINT.size))

    def __setitem__(self, index: int, point: tuple[int, float, int]) -> None:
        try:
            self._file.seek(index * _POINT.size)
            self._file.write(_POINT.pack(*point))
        except OSError as error:
            raise SetupError(
                f"cannot hold a long curve in a temporary file: {error.strerror}. "
                "Set TMPDIR to a folder with free space."
            ) from error

    def append(self, step: int, loss: float, rank: int = NO_RANK) -> None:
        self[self._length] = step, loss, rank
        self._length += 1

    def truncate(self, length: int) -> None:
        self._length = length

    def within(self, first: float, last: float, shift: int) -> "Curve":
        """Return a copy with `shift` added to its steps, and cut to those from first to last."""
        kept = Curve()
        kept.notices, kept.ambiguities = self.notices, self.ambiguities
        kept.precision = self.precision
        for step, loss in self:
            if first <= step + shift <= last:
                kept.append(step + shift, loss)
        return kept

    def first_not_finite(self) -> tuple[int, float] | None:
        return next((point for point in self if not math.isfinite(point[1])), None)


class Notices:
    """Keeps the first notice of each kind, and counts the rest."""

    def __init__(self) -> None:
        self.counts: Counter[str] = Counter()
        self._first: dict[str, tuple[str, bool]] = {}

    def add(self, kind: str, message: str, is_ambiguous: bool = False) -> None:
        self._first.setdefault(kind, (message, is_ambiguous))
        self.counts[kind] += 1

    def attach(self, curve: Curve) -> Curve:
        for kind, (message, is_ambiguous) in self._first.items():
            more = self.counts[kind] - 1
            curve.notices.append(f"{message} ({more} more like this)" if more else message)
            curve.ambiguities += [message] if is_ambiguous else []
        return curve
