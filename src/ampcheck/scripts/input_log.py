"""Records the seeds and data of a script's first run, and gives its reruns the same."""

import collections
import os
import pickle
import random
import threading
from pathlib import Path
from typing import TypeVar

import numpy as np

from ampcheck.paddle_types import Function
from ampcheck.scripts.wrapping import callers, wrap

T = TypeVar("T")
_Place = tuple[str | int, ...]

_BYTES_PER_RANK = 1 << 30
_FRAMES_IN_A_KEY = 4


class InputLog:
    """A value's key is the lines that asked for it, and how often they had asked before.

    So a branch that only one run takes, as after an overflow, shifts no other values.
    """

    def __init__(self, path: Path, records: bool) -> None:
        self.records, self._process = records, os.getpid()
        self._file = path.open("wb" if records else "rb")
        self._lock = threading.RLock()
        self._counts: collections.Counter[_Place] = collections.Counter()
        self._offsets: dict[tuple[_Place, int], int] = {}
        while not records and self._file.peek(1):  # type: ignore[attr-defined]
            key, size = pickle.load(self._file)
            self._offsets[key] = self._file.tell()
            self._file.seek(size, os.SEEK_CUR)

    @property
    def is_in_rank(self) -> bool:
        """False in a forked worker, whose results are logged as they reach the rank."""
        return os.getpid() == self._process

    def first_value(self, kind: str, value: T) -> T:
        """Return what the first run had in place of `value`, or `value` if that was not kept."""
        if not self.is_in_rank:
            return value
        place = kind, *(frame.f_lineno for frame in callers()[:_FRAMES_IN_A_KEY])
        with self._lock:
            self._counts[place] += 1
            key = place, self._counts[place]
            if self.records:
                content = pickle.dumps(value, pickle.HIGHEST_PROTOCOL)
                if self._file.tell() + len(content) <= _BYTES_PER_RANK:
                    self._file.writelines([pickle.dumps((key, len(content))), content])
                    self._file.flush()
            elif key in self._offsets:
                self._file.seek(self._offsets[key])
                value = pickle.load(self._file)
        return value

    def repeat_seeds(self) -> None:
        """Give Python's and NumPy's generators the first run's seeds, whatever their source."""
        wrap(random, "seed", self._seed_python)
        wrap(random.Random, "seed", self._seed_instance)
        wrap(np.random, "seed", self.seed)
        wrap(np.random, "default_rng", self.seed)
        wrap(np.random.bit_generator, "randbits", self._entropy)  # for any unseeded generator
        wrap(random.SystemRandom, "random", self._entropy)
        wrap(random.SystemRandom, "getrandbits", self._entropy)

    def seed(self, call: Function, seed: object = None) -> object:
        is_plain = isinstance(seed, int | float | str | bytes | list | tuple | np.integer)
        return call(self.first_value("seed", seed) if is_plain else seed)

    def _seed_python(self, call: Function, a: object = None, version: int = 2) -> None:
        self.seed(lambda seed: call(seed, version), os.urandom(16) if a is None else a)

    def _seed_instance(
        self, call: Function, generator: object, a: object = None, version: int = 2
    ) -> None:
        self._seed_python(lambda *arguments: call(generator, *arguments), a, version)

    def _entropy(self, call: Function, *arguments: object) -> object:
        return self.first_value("entropy", call(*arguments))
