"""A loss curve of any length, in constant memory."""

import struct
import tempfile
import weakref
from collections.abc import Iterator
from typing import IO

from ampcheck.errors import SetupError

NO_RANK = -1
POINTS_IN_MEMORY = 1 << 14
_POINT = struct.Struct("qdi")


class Curve:
    """A list of (step, loss, rank) whose older points move to a temporary file.

    Iterating gives (step, loss).
    """

    def __init__(self) -> None:
        self.notices: list[str] = []
        self.precision = ""
        """Such as "bf16-O2", if the file says."""
        self._file: IO[bytes] | None = None
        self._stored = 0
        self._recent = bytearray()

    def __len__(self) -> int:
        return self._stored + len(self._recent) // _POINT.size

    def __iter__(self) -> Iterator[tuple[int, float]]:
        for start in range(0, self._stored, POINTS_IN_MEMORY):
            block = self._read(start, min(POINTS_IN_MEMORY, self._stored - start))
            yield from (point[:2] for point in _POINT.iter_unpack(block))
        yield from (point[:2] for point in _POINT.iter_unpack(bytes(self._recent)))

    def __getitem__(self, index: int) -> tuple[int, float, int]:
        index = range(len(self))[index]
        if index < self._stored:
            return _POINT.unpack(self._read(index, 1))
        return _POINT.unpack_from(self._recent, (index - self._stored) * _POINT.size)

    def __setitem__(self, index: int, point: tuple[int, float, int]) -> None:
        if index < self._stored:
            self._write(index, _POINT.pack(*point))
        else:
            _POINT.pack_into(self._recent, (index - self._stored) * _POINT.size, *point)

    def append(self, step: int, loss: float, rank: int = NO_RANK) -> None:
        self._recent += _POINT.pack(step, loss, rank)
        if len(self._recent) >= POINTS_IN_MEMORY * _POINT.size:
            self._write(self._stored, bytes(self._recent))
            self._stored = len(self)
            self._recent.clear()

    def truncate(self, length: int) -> None:
        self._stored = min(self._stored, length)
        del self._recent[(length - self._stored) * _POINT.size :]

    def _read(self, index: int, count: int) -> bytes:
        assert self._file is not None
        self._file.seek(index * _POINT.size)
        return self._file.read(count * _POINT.size)

    def _write(self, index: int, data: bytes) -> None:
        try:
            if self._file is None:
                self._file = tempfile.TemporaryFile()  # noqa: SIM115 - it lives as long as the curve
                weakref.finalize(self, self._file.close)
            self._file.seek(index * _POINT.size)
            self._file.write(data)
            self._file.flush()
        except OSError as error:
            raise SetupError(
                f"cannot hold a long curve in a temporary file: {error.strerror}. "
                "Set TMPDIR to a folder with free space."
            ) from error
