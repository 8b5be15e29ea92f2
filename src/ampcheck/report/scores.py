"""Reads the suite's own figures: its coverage of itself and of Paddle, and its fault score."""

import linecache
import os
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from ampcheck.report.cobertura import Statement, read_cobertura
from ampcheck.report.documents import read_document


@dataclass
class FileCoverage:
    path: str
    percent: float
    statements: int
    covered: int
    unreached_functions: list[str] = field(default_factory=list)
    unreached_lines: list[int] = field(default_factory=list)
    partial_lines: list[int] = field(default_factory=list)
    """Lines that ran, with a branch that was never taken."""
    source: dict[int, str] = field(default_factory=dict)
    """The text of both kinds of line, if the source file was found."""


@dataclass
class PaddleCoverage:
    percent: float
    files: list[FileCoverage]


@dataclass
class FaultResult:
    name: str
    status: Literal["caught", "missed", "not-applicable", "injection-crashed"]
    area: str = ""
    case: str | None = None
    checks: list[str] = field(default_factory=list)
    loss_alone: bool | None = None


@dataclass
class FaultScore:
    faults: list[FaultResult]

    @property
    def applicable(self) -> list[FaultResult]:
        return [fault for fault in self.faults if fault.status != "not-applicable"]

    @property
    def caught(self) -> list[FaultResult]:
        """A crashed injection proves nothing about the checks, so it is not among these."""
        return [fault for fault in self.faults if fault.status == "caught"]


@dataclass
class Scores:
    coverage: float | None = None
    """The coverage of this project's lines and branches, in percent."""
    paddle_coverage: PaddleCoverage | None = None
    fault_score: FaultScore | None = None
    coverage_files: list[FileCoverage] = field(default_factory=list)

    def percentages(self) -> dict[str, float]:
        """Return the measured figures, by their names in the history."""
        figures = {}
        if self.coverage is not None:
            figures["coverage"] = self.coverage
        if self.paddle_coverage:
            figures["paddle_coverage"] = self.paddle_coverage.percent
        if (score := self.fault_score) and score.applicable:
            figures["fault_score"] = 100 * len(score.caught) / len(score.applicable)
        return figures


def read_scores(coverage: Path | None, paddle: Path | None, faults: Path | None) -> Scores:
    scores = Scores()
    if coverage:
        files = {name: lines for name, lines in read_cobertura(coverage).items() if lines}
        scores.coverage = _percent([line for lines in files.values() for line in lines.values()])
        scores.coverage_files = [_file_coverage(*file, coverage.parent) for file in files.items()]
    if paddle:
        scores.paddle_coverage = read_document(paddle, "paddle-coverage", PaddleCoverage)
    if faults:
        scores.fault_score = read_document(faults, "fault-score", FaultScore)
    return scores


def _percent(statements: Collection[Statement]) -> float:
    """Count statements and branches together, as coverage.py does in its own totals."""
    covered = sum(statement.has_run + statement.branches_taken for statement in statements)
    return 100 * covered / sum(1 + statement.branches for statement in statements)


def _file_coverage(path: str, lines: Mapping[int, Statement], folder: Path) -> FileCoverage:
    ran = {number: line for number, line in lines.items() if line.has_run}
    file = FileCoverage(path, _percent(lines.values()), len(lines), len(ran))
    file.unreached_lines = [number for number in lines if number not in ran]
    file.partial_lines = [number for number, line in ran.items() if not line.is_covered]
    # The report may come from a fork's job: it must not copy any other file into the page.
    source = os.path.realpath(folder / file.path)
    if source.endswith(".py") and Path(source).is_relative_to(folder.resolve()):
        texts = enumerate(linecache.getlines(source), 1)
        wanted = {*file.unreached_lines, *file.partial_lines}
        file.source = {number: text.rstrip() for number, text in texts if number in wanted}
    return file
