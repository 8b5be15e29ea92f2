"""A rank's file of results, with one entry for each task. A crash loses no finished entry."""

from pathlib import Path

from ampcheck import codec


def file_of(folder: Path, rank: int) -> Path:
    return folder / f"journal{rank}"


def inbox_of(folder: Path, rank: int) -> Path:
    """Return the pipe through which the other ranks say that they have written an entry."""
    return folder / f"inbox{rank}"


def read(path: Path) -> list[object]:
    """Return the whole entries. A rank that crashed on starting has left no file."""
    return codec.decode_all(path.read_bytes()) if path.exists() else []
