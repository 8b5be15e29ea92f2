"""Reports which statements of the changed files ran, by the checkout's paths and line numbers."""

import difflib
import itertools
import subprocess
import sys
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from coverage import CoverageData

from ampcheck.errors import SetupError
from ampcheck.files import write_atomically
from ampcheck.gate.checkout import PACKAGE, ChangedFile
from ampcheck.gate.trees import Tree
from ampcheck.launch.lines import Lines
from ampcheck.report.cobertura import parse_cobertura

# The empty exclude_lines keeps a "pragma: no cover" in the change from hiding its lines.
_CONFIGURATION = "[run]\nrelative_files = true\nsource = .\n[report]\nexclude_lines =\n"
_FILES_SHOWN, _RANGES_SHOWN = 20, 12

_Statements = dict[int, bool]
"""A flag for each statement of a file, by its first line."""


@dataclass(frozen=True)
class ChangeCoverage:
    cobertura: bytes
    has_run: dict[str, _Statements]
    is_changed: dict[str, _Statements]

    def missed(self, path: str) -> list[int]:
        """Return the changed statements of a file that did not run."""
        ran = self.has_run[path]
        return [
            line for line, changed in self.is_changed[path].items() if changed and not ran[line]
        ]

    def describe(self) -> list[str]:
        changed = sum(sum(statements.values()) for statements in self.is_changed.values())
        if not changed:
            return []
        missed = sum(len(self.missed(path)) for path in self.has_run)
        lines = [f"  {path}: {self._ranges(path)}" for path in self.has_run if self.missed(path)]
        if (hidden := len(lines) - _FILES_SHOWN) > 0:
            lines[_FILES_SHOWN:] = [f"  and {hidden} more files, in coverage.xml"]
        headline = f"Changed statements that ran: {changed - missed} of {changed}."
        return [f"{headline} No test ran these:" if missed else headline, *lines]

    def _ranges(self, path: str) -> str:
        groups = itertools.groupby(self.has_run[path], set(self.missed(path)).__contains__)
        runs = [list(run) for is_missed, run in groups if is_missed]
        texts = [f"{run[0]}-{run[-1]}" if run[1:] else str(run[0]) for run in runs]
        return ", ".join(texts[:_RANGES_SHOWN]) + (", ..." if texts[_RANGES_SHOWN:] else "")


def measure_changes(
    changes: Sequence[ChangedFile], versions: Sequence[tuple[Tree, Lines]], scratch: Path
) -> ChangeCoverage:
    """`versions` are the Paddles that tests ran on, each with the lines that ran there."""
    ran, changed = {}, {}
    for change in changes:
        path, text = PACKAGE + change.path, change.head or b""
        write_atomically(scratch / path, text)
        ran[path] = {
            line
            for tree, lines in versions
            for line in lines_run(text, tree.read(change.path), lines.get(change.path, 0))
        }
        changed[path] = changed_lines(change)
    report = _cobertura(ran, scratch / "ran")
    # Reporting the changed lines as if they had run makes coverage.py map them to statements.
    changed_report = _cobertura(changed, scratch / "changed")
    return ChangeCoverage(report, _hits(report), _hits(changed_report))


def changed_lines(change: ChangedFile) -> set[int]:
    text = change.head or b""
    unchanged = {line for _, line in matching_lines(change.base, text)}
    return set(range(1, len(text.splitlines()) + 1)) - unchanged


def lines_run(text: bytes, version: bytes | None, ran: int) -> set[int]:
    """Return the lines of `text` that ran, given those of another version of the file."""
    return {line for other, line in matching_lines(version, text) if ran >> other & 1}


def _cobertura(lines: Mapping[str, set[int]], data_file: Path) -> bytes:
    """Return coverage.py's report. It gets its own process, as it keeps its root in a global."""
    data = CoverageData(data_file)
    data.add_lines(lines)
    data.close()
    write_atomically(data_file.with_name("rc"), _CONFIGURATION)
    command = [sys.executable, "-m", "coverage", "xml", "--rcfile=rc", f"--data-file={data_file}"]
    done = subprocess.run([*command, "-o-"], cwd=data_file.parent, capture_output=True)
    if done.returncode:
        output = (done.stdout + done.stderr).decode(errors="replace").strip()
        raise SetupError(f"coverage.py cannot report on the changed files: {output}")
    return done.stdout


def _hits(report: bytes) -> dict[str, _Statements]:
    return {
        path: {number: statement.has_run for number, statement in statements.items()}
        for path, statements in parse_cobertura(report).items()
    }


def matching_lines(first: bytes | None, second: bytes) -> Iterator[tuple[int, int]]:
    matcher = difflib.SequenceMatcher(None, (first or b"").splitlines(), second.splitlines())
    for start, other_start, size in matcher.get_matching_blocks():
        yield from ((start + step, other_start + step) for step in range(1, size + 1))
