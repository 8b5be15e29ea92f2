"""Figures about the suite itself: its coverage, its reach into Paddle, its fault score."""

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


@dataclass
class PaddleCoverage:
    percent: float
    files: list[FileCoverage]


@dataclass
class Fault:
    name: str
    status: Literal["caught", "missed", "not-applicable", "injection-crashed"]
    area: str = ""
    case: str | None = None
    checks: list[str] = field(default_factory=list)
    loss_alone: bool | None = None


@dataclass
class FaultScore:
    faults: list[Fault]

    @property
    def applicable(self) -> list[Fault]:
        return [fault for fault in self.faults if fault.status != "not-applicable"]

    @property
    def caught(self) -> list[Fault]:
        """A crashed injection proves nothing about the checks, so it is not among these."""
        return [fault for fault in self.faults if fault.status == "caught"]


@dataclass
class Scores:
    coverage: float | None = None
    """Of this project's lines and branches, in percent."""
    paddle_coverage: PaddleCoverage | None = None
    fault_score: FaultScore | None = None

    def percentages(self) -> dict[str, float]:
        """The figures that were measured, as history keeps them."""
        figures = {}
        if self.coverage is not None:
            figures["coverage"] = self.coverage
        if self.paddle_coverage:
            figures["paddle_coverage"] = self.paddle_coverage.percent
        if (score := self.fault_score) and score.applicable:
            figures["fault_score"] = 100 * len(score.caught) / len(score.applicable)
        return figures


def read_scores(coverage: Path | None, paddle: Path | None, faults: Path | None) -> Scores:
    return Scores(
        _read_coverage_xml(coverage) if coverage else None,
        read_document(paddle, "paddle-coverage", PaddleCoverage) if paddle else None,
        read_document(faults, "fault-score", FaultScore) if faults else None,
    )


def _read_coverage_xml(path: Path) -> float:
    """Lines and branches together, as in the total that coverage.py prints."""
    content = read_bytes(path)
    advice = "Give the coverage.xml that ci/coverage.sh writes."
    try:
        totals = ElementTree.fromstring(content).attrib
        covered, valid = (
            int(totals[f"lines-{word}"]) + int(totals.get(f"branches-{word}", 0))
            for word in ("covered", "valid")
        )
    except (ElementTree.ParseError, LookupError, ValueError) as error:
        raise UsageError(f"{path} is damaged or is not a coverage report. {advice}") from error
    if valid <= 0 or not 0 <= covered <= valid:
        raise UsageError(f"{path} counts {covered} of {valid} lines and branches. {advice}")
    return 100 * covered / valid
