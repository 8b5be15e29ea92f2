"""Reads the suite's own figures: its coverage of itself and of Paddle, and its fault score."""

import linecache
import os
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal
from xml.etree import ElementTree

from ampcheck.errors import UsageError
from ampcheck.files import read_bytes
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
    percent, files = _read_coverage_xml(coverage) if coverage else (None, [])
    return Scores(
        percent,
        read_document(paddle, "paddle-coverage", PaddleCoverage) if paddle else None,
        read_document(faults, "fault-score", FaultScore) if faults else None,
        files,
    )


def _read_coverage_xml(path: Path) -> tuple[float, list[FileCoverage]]:
    """Count lines and branches together, as coverage.py does in its own totals."""
    content = read_bytes(path)
    advice = "Give the coverage.xml that ci/coverage.sh writes."
    try:
        root = ElementTree.fromstring(content)
        totals = root.attrib
        files = [_file_coverage(file, path.parent) for file in root.iter("class")]
        covered, valid = (
            int(totals[f"lines-{word}"]) + int(totals.get(f"branches-{word}", 0))
            for word in ("covered", "valid")
        )
    except (ElementTree.ParseError, LookupError, ValueError) as error:
        raise UsageError(f"{path} is damaged or is not a coverage report. {advice}") from error
    if valid <= 0 or not 0 <= covered <= valid:
        raise UsageError(f"{path} counts {covered} of {valid} lines and branches. {advice}")
    return 100 * covered / valid, [file for file in files if file.statements]


def _file_coverage(element: ElementTree.Element, folder: Path) -> FileCoverage:
    file, lines = FileCoverage(element.attrib["filename"], 0.0, 0, 0), element.findall("lines/line")
    branches = taken = 0
    for line in lines:
        counts = re.search(r"\((\d+)/(\d+)\)", line.get("condition-coverage", "")) or ("", 0, 0)
        taken, branches = taken + int(counts[1]), branches + int(counts[2])
        if not int(line.attrib["hits"]):
            file.unreached_lines.append(int(line.attrib["number"]))
        elif counts[1] != counts[2]:
            file.partial_lines.append(int(line.attrib["number"]))
    file.statements, file.covered = len(lines), len(lines) - len(file.unreached_lines)
    file.percent = 100 * (file.covered + taken) / max(file.statements + branches, 1)
    # The report may come from a fork's job: it must not copy any other file into the page.
    source = os.path.realpath(folder / file.path)
    if source.endswith(".py") and Path(source).is_relative_to(folder.resolve()):
        texts = enumerate(linecache.getlines(source), 1)
        wanted = {*file.unreached_lines, *file.partial_lines}
        file.source = {number: text.rstrip() for number, text in texts if number in wanted}
    return file
