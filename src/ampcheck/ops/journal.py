"""What each rank saw in each trial, written as it goes, so that a crash loses nothing."""

from pathlib import Path
from typing import Any, BinaryIO, NamedTuple, TypedDict

from ampcheck import codec


class Seen(NamedTuple):
    """One rank's view of a tensor."""

    dtype: str
    shape: list[int]
    placements: list[str]
    local: Any


class Entry(TypedDict, total=False):
    tensors: dict[str, Any]
    """A Seen, or None, for "out", "out[1]", "x.grad" and so on."""
    raised: list[str]
    """The pass ("forward" or "backward"), the exception's type, and its message."""
    reference: "Entry"
    """The same on one rank. Only rank 0 gives it, and only for the first trial that needs it."""


def file_of(folder: Path, rank: int) -> Path:
    return folder / f"journal{rank}"


def append(file: BinaryIO, entry: Entry) -> None:
    data = codec.encode(entry)
    file.write(len(data).to_bytes(4, "little") + data)
    file.flush()


def read(path: Path) -> list[Entry]:
    data = path.read_bytes() if path.exists() else b""
    entries, start = [], 4
    while (end := start + int.from_bytes(data[start - 4 : start], "little")) <= len(data):
        entries.append(codec.decode(data[start:end]))
        start = end + 4
    return entries
