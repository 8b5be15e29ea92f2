"""`ampcheck report`: makes a Markdown summary and an HTML page from a run's results."""

import argparse
import os
import re
import sys
from pathlib import Path

from ampcheck.cases.names import Renames
from ampcheck.errors import UsageError
from ampcheck.files import read_bytes, write_atomically
from ampcheck.report.content import gather
from ampcheck.report.digest import abridge, count_outcomes
from ampcheck.report.markdown import render_markdown
from ampcheck.report.page import render_page
from ampcheck.report.results import read_results
from ampcheck.report.scores import read_scores
from ampcheck.report.shards import find_results
from ampcheck.settings import load_settings
from ampcheck.text import notify

_STDOUT = Path("-")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "Without --html or --markdown: report.html and summary.md, beside the runs."
    parser.add_argument(
        "results",
        nargs="*",
        type=Path,
        metavar="RESULTS",
        help="a results.json or a folder; several are merged as shards (default: the latest run)",
    )
    for option, metavar, purpose in [
        ("--html", "FILE", "write the page there"),
        ("--markdown", "FILE", "write the summary there; - prints it"),
        ("--history", "DIR", "add the run to this store, and show trends from it"),
        ("--renames", "FILE", "a TOML map of old case names to new ones, for the history"),
        ("--coverage", "XML", "this project's coverage.xml"),
        ("--paddle-coverage", "JSON", "the coverage of Paddle's source"),
        ("--fault-score", "JSON", "the fault score"),
    ]:
        parser.add_argument(option, type=Path, metavar=metavar, help=purpose)
    parser.add_argument(
        "--no-record", action="store_true", help="read the history without adding to it"
    )
    parser.add_argument(
        "--check",
        action="store_true",
        help="exit with 1 unless the run finished, judged something and had no failure",
    )


def run(arguments: argparse.Namespace) -> int:
    inputs, html, markdown = arguments.results, arguments.html, arguments.markdown
    if not inputs or not (html or markdown):
        root = Path(os.path.relpath(load_settings(Path.cwd()).results))
        inputs = inputs or [root / "latest"]
        if not html and not markdown:
            html, markdown = root / "report.html", root / "summary.md"
            _refuse_foreign(html, rb"<title>ampcheck</title>")
            _refuse_foreign(markdown, rb"\A## \S+ (AMP suite|Script) ")
    results = find_results(inputs)
    score_files = [arguments.coverage, arguments.paddle_coverage, arguments.fault_score]
    _refuse_to_overwrite([*results, *score_files, arguments.renames], [html, markdown])
    report = gather(
        [read_results(path) for path in results],
        read_scores(*score_files),
        Renames(arguments.renames),
        arguments.history,
        record=not arguments.no_record,
    )
    notify(f"read {abridge([str(path) for path in results])}, started {report.run.started}")
    notify(f"{report.run.status}: {count_outcomes(report.run.cases)}")
    for warning in report.warnings:
        notify(f"warning: {warning}")
    for name in dict.fromkeys(jump.case for jump in report.jumps):
        notify(f"error jumped: {name}")
    for path, render in ((markdown, render_markdown), (html, render_page)):
        if path == _STDOUT:
            sys.stdout.buffer.write(render(report).encode(errors="replace"))
        elif path:
            write_atomically(path, render(report))
            notify(f"wrote {path}")
    return int(arguments.check and report.run.status != "passed")


def _refuse_foreign(path: Path, signature: bytes) -> None:
    """Refuse to replace a file that the user did not name, unless ampcheck wrote it."""
    if path.is_file() and not re.search(signature, read_bytes(path)):
        raise UsageError(
            f"{path} exists, and ampcheck did not write it. Move it away, or name the files to "
            "write with --html and --markdown."
        )


def _refuse_to_overwrite(inputs: list[Path | None], outputs: list[Path | None]) -> None:
    taken = {os.path.realpath(path) for path in inputs if path}
    for path in filter(None, outputs):
        if os.path.realpath(path) in taken:
            raise UsageError(f"{path} is named twice, and would be overwritten. Choose another.")
        if os.path.exists(path) and not os.path.isfile(path):
            raise UsageError(f"{path} is not a plain file. Name a file to write, or - to print.")
        taken.add(os.path.realpath(path))
