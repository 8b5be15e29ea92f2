"""The gate's files in a results folder, which may also hold the user's own."""

import contextlib
import filecmp
import os
from collections.abc import Mapping
from pathlib import Path

from ampcheck.files import write_atomically

COMMENT, PAGE, COVERAGE = "comment.md", "report.html", "coverage.xml"
_RUNS = "runs/????????-??????-????????"


def remove_stale(results: Path) -> None:
    """Or CI would post the last run's. A file is the gate's only if a run has the same bytes."""
    for name in (COMMENT, PAGE, COVERAGE):
        file, originals = results / name, results.glob(f"{_RUNS}/{name}")
        with contextlib.suppress(FileNotFoundError):
            is_copy = any(filecmp.cmp(file, original, shallow=False) for original in originals)
            if is_copy and not file.is_symlink():
                file.unlink()


def write(contents: Mapping[str, str | bytes], run_folder: Path, results: Path) -> list[str]:
    """Write each file into the run's folder, and a copy into `results`. Return what to tell."""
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
