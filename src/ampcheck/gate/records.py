"""Stores one test's verdicts on one Paddle, with the lines of Paddle that the test ran."""

import hashlib
import os
import zlib
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TypeVar

from ampcheck import codec
from ampcheck.checks.verdict import Verdict
from ampcheck.files import write_atomically
from ampcheck.launch.lines import Lines

_T = TypeVar("_T")


@dataclass(frozen=True)
class Record:
    test: str
    """The test's id in pytest."""
    verdicts: list[Verdict]
    lines: Lines
    seconds: float
    machine: str = ""
    """Identifies the hardware, since numbers repeat exactly only on the same kind."""
    shares_ranks: bool = False
    """Whether it is marked `amp_together`, so that another test of its file may run its ranks."""
    stopped_the_run: bool = False
    """Whether it met a set-up error that every other test would meet too."""
    pauses: dict[str, float] = field(default_factory=dict)
    """The longest time between the heartbeats of each of its jobs."""


def file_of(folder: Path, test: str) -> Path:
    return folder / f"{hashlib.sha256(os.fsencode(test)).hexdigest()[:24]}.record"


def write_record(record: Record, folder: Path) -> None:
    # The masks are too large for msgpack's integers.
    masks = {path: hex(mask) for path, mask in record.lines.items()}
    store(file_of(folder, record.test), [replace(record, lines={}), masks])


def read_record(folder: Path, test: str) -> Record | None:
    if not (stored := load(file_of(folder, test), tuple[Record, dict[str, str]])):
        return None
    record, masks = stored
    return replace(record, lines={path: int(mask, 16) for path, mask in masks.items()})


def store(file: Path, value: object) -> None:
    """Write a value, compressed. It needs no version, as each ampcheck has its own cache folder."""
    write_atomically(file, zlib.compress(codec.encode(value)))


def load(file: Path, shape: type[_T]) -> _T | None:
    """Return the stored value, or None if the file is absent or fails zlib's checksum."""
    try:
        return codec.convert(codec.decode(zlib.decompress(file.read_bytes())), shape)
    except (OSError, ValueError, zlib.error):
        return None
