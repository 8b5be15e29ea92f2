"""Reads coverage.xml, which coverage.py writes but cannot read.

As on Codecov, a line with an untaken branch is not covered.
"""

import xml.etree.ElementTree as ET
from pathlib import Path

from ampcheck.errors import UsageError

Lines = dict[str, dict[int, bool]]
"""For each file, whether each of its statements is covered."""


def read_lines(report: Path) -> Lines:
    try:
        if report.stat().st_size == 0:
            raise UsageError(f"{report} is empty. Run ci/coverage.sh again.")
        lines = {
            file.attrib["filename"]: {
                int(line.attrib["number"]): int(line.attrib["hits"]) > 0
                and line.get("condition-coverage", "100%").startswith("100%")
                for line in file.iter("line")
            }
            for file in ET.parse(report).iter("class")
        }
    except OSError as error:
        raise UsageError(
            f"cannot read {report}: {error.strerror}. Run ci/coverage.sh first."
        ) from error
    except (ET.ParseError, LookupError, ValueError) as error:
        raise UsageError(
            f"{report} is not a coverage report ({error}). Run ci/coverage.sh again."
        ) from error
    if not any(lines.values()):
        raise UsageError(f"{report} is empty: it measures no line. Run ci/coverage.sh again.")
    return lines


def percent(lines: Lines) -> float | None:
    covered = [hit for file in lines.values() for hit in file.values()]
    return 100 * sum(covered) / len(covered) if covered else None
