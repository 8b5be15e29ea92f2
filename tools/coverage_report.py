"""Combines the coverage data below some folders, and writes the reports into the working folder.

ci/coverage.sh gives it the data files of one run, and ci/report.sh the folders of several shards.
"""

import argparse
import sys
import xml.etree.ElementTree as ET
from collections.abc import Iterator, Sequence
from importlib.util import find_spec
from pathlib import Path

import coverage
import paddle_coverage
from coverage_guard import MARKER_PREFIX

from ampcheck.errors import AmpcheckError, UsageError
from ampcheck.files import write_atomically
from ampcheck.report.documents import dump_document
from ampcheck.report.results import RESULTS_FILE, read_results
from ampcheck.report.shards import missing_shards

PACKAGE = Path("src/ampcheck")


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folders", nargs="+", type=Path, metavar="FOLDER")
    folders = parser.parse_args(argv).folders
    try:
        origin = getattr(find_spec("paddle"), "origin", None)
        paddle = Path(origin).resolve().parent if origin else None
        _merge_test_results(_find(folders, "junit.xml"))
        if gaps := [*_unsaved_processes(folders), *_missing_shards(folders)]:
            raise UsageError(
                f"no report is written, as its figures would be low: {'; '.join(gaps)}."
            )
        measured = _combine(folders, paddle)
        _report_on_project(measured)
        if paddle:
            _report_on_paddle(measured, paddle)
    except (AmpcheckError, coverage.CoverageException, OSError) as error:
        print(f"coverage: {error}", file=sys.stderr)
        return 2
    return 0


def _find(folders: Sequence[Path], pattern: str) -> list[Path]:
    return [path for folder in folders for path in sorted(folder.rglob(pattern))]


def _unsaved_processes(folders: Sequence[Path]) -> Iterator[str]:
    for marker in _find(folders, f"{MARKER_PREFIX}*"):
        yield f"process {marker.name.removeprefix(MARKER_PREFIX)} {marker.read_text()}"


def _missing_shards(folders: Sequence[Path]) -> Iterator[str]:
    shards = {file.parent for name in ("junit.xml", "amp-results") for file in _find(folders, name)}
    for shard in sorted(shards):
        data = coverage.CoverageData(shard / ".coverage")
        data.read()  # raises for a damaged file, which combining would only warn of
        if not data:
            yield f"{shard} has no coverage data"
    labels = {read_results(file).shard for file in _find(folders, RESULTS_FILE)}
    yield from (f"shard {label} is missing" for label in missing_shards(labels))


def _combine(folders: Sequence[Path], paddle: Path | None) -> coverage.Coverage:
    data_files: list[str] = []
    for folder in folders:
        found = [str(path) for path in folder.rglob(".coverage*") if "-journal" not in path.name]
        if not found:
            raise UsageError(f"{folder} has no coverage data: its run ended before it saved any.")
        data_files += found
    measured = coverage.Coverage(data_file=".coverage", data_suffix=False)
    # Another machine's checkout and Paddle lie elsewhere.
    paths = {"paddle": [str(paddle), "*/paddle"]} if paddle else {}
    measured.set_option("paths", {"project": [str(PACKAGE.resolve()), f"*/{PACKAGE}"], **paths})
    measured.combine(data_files, strict=True, keep=True)
    return measured


def _merge_test_results(files: Sequence[Path]) -> None:
    merged = ET.Element("testsuites")
    for file in files:
        try:
            merged.extend(ET.parse(file).iter("testsuite"))
        except ET.ParseError as error:
            raise UsageError(f"{file} is damaged ({error}). Run that shard again.") from error
    if files:
        write_atomically(Path("junit.xml"), ET.tostring(merged, "utf-8", xml_declaration=True))


def _report_on_project(measured: coverage.Coverage) -> None:
    # Every file is named, so that one which nothing imports counts as not covered.
    files = [str(path) for path in sorted(PACKAGE.rglob("*.py"))]
    percent = measured.report(files, skip_covered=True, sort="cover")
    measured.xml_report(files, outfile="coverage.xml")
    measured.html_report(files, directory="htmlcov")
    print(f"ampcheck: {percent:.1f}% of lines and branches (coverage.xml, htmlcov/index.html)")


def _report_on_paddle(measured: coverage.Coverage, paddle: Path) -> None:
    if not any(Path(name).is_relative_to(paddle) for name in measured.get_data().measured_files()):
        print("Paddle: these tests never imported it")
        return
    report = paddle_coverage.measure(measured, paddle)
    write_atomically(Path("paddle-coverage.json"), dump_document("paddle-coverage", report))
    write_atomically(Path("paddle-coverage.md"), paddle_coverage.to_markdown(report))
    print(f"Paddle: {report.percent:.1f}% of the measured statements (paddle-coverage.md)")


if __name__ == "__main__":
    sys.exit(main())
