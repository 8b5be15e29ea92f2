"""Stores one test's verdicts on one Paddle, with the lines of Paddle that the test ran."""

import hashlib
import os
import zlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ampcheck import codec
from ampcheck.checks.verdict import Verdict
from ampcheck.files import write_atomically
from ampcheck.launch.lines import Lines
from ampcheck.report.results import verdict_from_json, verdict_to_json

FORMAT_VERSION = 1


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


def file_of(folder: Path, test: str) -> Path:
    return folder / f"{hashlib.sha256(os.fsencode(test)).hexdigest()[:24]}.record"


def write_record(record: Record, folder: Path) -> None:
    lines = {
        path: mask.to_bytes(mask.bit_length() // 8 + 1, "little")
        for path, mask in record.lines.items()
    }
    fields = vars(record) | {"lines": lines, "verdicts": [*map(verdict_to_json, record.verdicts)]}
    store(file_of(folder, record.test), fields)


def read_record(folder: Path, test: str) -> Record | None:
    fields = load(file_of(folder, test))
    if fields is None or fields["test"] != test:
        return None
    lines = {path: int.from_bytes(mask, "little") for path, mask in fields["lines"].items()}
    verdicts = [verdict_from_json(verdict) for verdict in fields["verdicts"]]
    return Record(**fields | {"lines": lines, "verdicts": verdicts})


def store(file: Path, value: object) -> None:
    """Write a value, compressed. zlib's checksum lets `load` detect damage."""
    write_atomically(file, zlib.compress(codec.encode([FORMAT_VERSION, value])))


def load(file: Path) -> Any:
    """Return the stored value, or None if the file is absent, damaged or of another version."""
    try:
        version, value = codec.decode(zlib.decompress(file.read_bytes()))
    except (OSError, ValueError, zlib.error):
        return None
    return value if version == FORMAT_VERSION else None
