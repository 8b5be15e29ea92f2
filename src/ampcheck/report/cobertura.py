"""Reads coverage.xml, which coverage.py writes but cannot read."""

import re
from pathlib import Path
from typing import NamedTuple
from xml.etree import ElementTree

from ampcheck.errors import UsageError
from ampcheck.files import read_bytes

_ADVICE = "Give the coverage.xml that ci/coverage.sh writes."


class Statement(NamedTuple):
    has_run: bool
    branches_taken: int = 0
    branches: int = 0

    @property
    def is_covered(self) -> bool:
        """As on Codecov, a statement with an untaken branch is not covered."""
        return self.has_run and self.branches_taken == self.branches


Statements = dict[str, dict[int, Statement]]
"""The statements of each file, by their first lines."""


def parse_cobertura(content: bytes) -> Statements:
    return {
        file.attrib["filename"]: {
            int(line.attrib["number"]): _statement(line) for line in file.iterfind("lines/line")
        }
        for file in ElementTree.fromstring(content).iter("class")
    }


def read_cobertura(path: Path) -> Statements:
    """Read a user's report, which must measure at least one statement."""
    content = read_bytes(path)
    try:
        files = parse_cobertura(content) if content else {}
    except (ElementTree.ParseError, LookupError, ValueError) as error:
        raise UsageError(f"{path} is damaged or is not a coverage report. {_ADVICE}") from error
    if not any(files.values()):
        raise UsageError(f"{path} is empty or is not a coverage report. {_ADVICE}")
    return files


def _statement(line: ElementTree.Element) -> Statement:
    counts = re.search(r"\((\d+)/(\d+)\)", line.get("condition-coverage", ""))
    return Statement(int(line.attrib["hits"]) > 0, *map(int, counts.groups() if counts else ()))
