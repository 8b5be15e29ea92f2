"""What one test of the suite gave on one Paddle, and which of Paddle's lines it ran."""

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
    """Its id in pytest."""
    verdicts: list[Verdict]
    lines: Lines
    seconds: float
    machine: str = ""
    """Numbers repeat to the bit only on one kind of machine."""
    shares_ranks: bool = False
    """It judges what ranks ran that any test of its file may have started, in any worker."""
    stopped_the_run: bool = False
    """It met a fault of the set-up, which every other test would meet too."""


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
    """zlib's checksum lets `load` tell a damaged file."""
    write_atomically(file, zlib.compress(codec.encode([FORMAT_VERSION, value])))


def load(file: Path) -> Any:
    """None if it is absent, damaged or of another version: it can be made again."""
    try:
        version, value = codec.decode(zlib.decompress(file.read_bytes()))
    except (OSError, ValueError, zlib.error):
        return None
    return value if version == FORMAT_VERSION else None
