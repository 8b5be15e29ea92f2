"""Writes the gate's files to a results folder without replacing the user's own files."""

import contextlib
import filecmp
import os
from collections.abc import Mapping
from pathlib import Path

from ampcheck.files import write_atomically

COMMENT, PAGE, COVERAGE = "comment.md", "report.html", "coverage.xml"
_RUNS = "runs/????????-??????-????????"


def remove_stale(results: Path) -> None:
    """Delete an earlier run's files, which CI would otherwise post as this run's.

    A file counts as the gate's only if a stored run holds the same bytes.
    """
    for name in (COMMENT, PAGE, COVERAGE):
        file, originals = results / name, results.glob(f"{_RUNS}/{name}")
        with contextlib.suppress(FileNotFoundError):
            is_copy = any(filecmp.cmp(file, original, shallow=False) for original in originals)
            if is_copy and not file.is_symlink():
                file.unlink()


def write(contents: Mapping[str, str | bytes], run_folder: Path, results: Path) -> list[str]:
    """Write each file to the run's folder and to `results`. Return notices for the user."""
    remove_stale(results)
    notices = []
    for name, content in contents.items():
        write_atomically(run_folder / name, content)
        if os.path.lexists(results / name):
            ours, theirs = (os.path.relpath(folder / name) for folder in (run_folder, results))
            notices.append(f"{theirs} is not the gate's, and is left as it is. See {ours}.")
        else:
            write_atomically(results / name, content)
    return notices
