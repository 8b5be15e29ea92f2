"""Prints project coverage before and after, patch coverage, and the changed lines not covered.

Exits with 1 below a target of codecov.yml. Whatever has not been measured yet is measured first.
"""

import argparse
import os
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TypedDict

from diff_cover.diff_reporter import GitDiffReporter
from diff_cover.git_diff import GitDiffTool
from diff_cover.report_generator import TemplateReportGenerator
from ruamel.yaml import YAML

from ampcheck.cli import exit_status
from ampcheck.errors import SetupError, UsageError
from ampcheck.files import write_atomically
from ampcheck.gate import checkout
from ampcheck.report.cobertura import Statements, read_cobertura
from ampcheck.report.documents import dump_document, read_document
from ampcheck.text import notify

_STORE = Path("amp-history/coverage")


@dataclass
class _StoredFigure:
    percent: float | None


class _Target(TypedDict, total=False):
    """A status of codecov.yml."""

    target: str | float
    threshold: str | float
    informational: bool


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="ci/coverage_gate.sh", description=__doc__)
    parser.add_argument("report", nargs="?", type=Path, help="default: coverage.xml, if current")
    parser.add_argument("--base", help="what to compare with; default: origin/main, or main")
    parser.add_argument("--base-report", type=Path, metavar="XML", help="the base's coverage.xml")
    parser.add_argument("--no-measure", action="store_true", help="never run the base's tests")
    parser.add_argument("--keep", action="store_true", help=f"keep HEAD's figure in {_STORE}")
    arguments = parser.parse_args(argv)
    return exit_status("gate", lambda: _judge(arguments))


def _judge(arguments: argparse.Namespace) -> int:
    root = Path(_git(Path(), "rev-parse", "--show-toplevel"))
    statuses = _statuses(root / "codecov.yml")
    base = _merge_base(root, arguments.base)
    lines = read_cobertura(arguments.report or _current_report(root))
    if not any((root / name).is_file() for name in lines):
        raise UsageError("the report names no file of this repository. Run ci/coverage.sh here.")
    if arguments.base_report:
        before = percent(read_cobertura(arguments.base_report))
    elif (before := _stored_percent(root, base)) is None and not arguments.no_measure:
        before = _measure_commit(root, base)
    if arguments.keep:
        _store_percent(root, _git(root, "rev-parse", "HEAD"), percent(lines))

    patch = changed_lines(root, base, lines)
    figures = {"project": percent(lines), "patch": percent(patch)}
    rows, passed = [], True
    for kind, figure in figures.items():
        for name, status in statuses.get(kind, {}).items():
            target, result = _judge_status(status, figure, before)
            passed &= result != "**fail**"
            rows.append(f"| {kind}/{name} | {_show(figure)} | {_show(target)} | {result} |")
    markdown = [
        f"## Coverage: {'pass' if passed else 'fail'}",
        "",
        f"Project: {_show(before, 'not measured')} before ({base[:12]}), "
        f"{_show(figures['project'])} after. "
        f"Patch: {_show(figures['patch'], 'no measured line changed')}.",
        "",
        "| status | coverage | least allowed | result |",
        "|---|--:|--:|---|",
        *rows,
    ]
    if uncovered := {name: ranges for name in patch if (ranges := _uncovered(patch, name))}:
        markdown += ["", "Changed lines not covered, or with a branch not taken:", ""]
        markdown += [f"- `{name}`: {ranges}" for name, ranges in uncovered.items()]
    print(*markdown, sep="\n")
    return 0 if passed else 1


def percent(lines: Statements) -> float | None:
    covered = [statement.is_covered for file in lines.values() for statement in file.values()]
    return 100 * sum(covered) / len(covered) if covered else None


def _judge_status(
    status: _Target, figure: float | None, before: float | None
) -> tuple[float | None, str]:
    """Return the lowest coverage that a status of codecov.yml allows, and its result."""
    if status.keys() & {"flags", "paths", "branches"}:
        return None, "left to Codecov"
    wanted = status.get("target", "auto")
    target = before if wanted == "auto" else _parse_percent(wanted)
    if target is None or figure is None:
        return None, "nothing to compare"
    least = target - _parse_percent(status.get("threshold", 0))
    if figure >= least:
        return least, "pass"
    return least, "below, informational" if status.get("informational") else "**fail**"


def changed_lines(root: Path, base: str, lines: Statements) -> Statements:
    """Return the measured lines that differ from `base`, committed or not."""
    untracked = _git(root, "ls-files", "-z", "--others", "--exclude-standard").split("\0")
    changed = {name: lines[name] for name in untracked if name in lines}
    diff = GitDiffReporter(base, GitDiffTool("...", ignore_whitespace=False))
    for name in lines.keys() & set(diff.src_paths_changed()):
        changed[name] = {n: lines[name][n] for n in diff.lines_changed(name) if n in lines[name]}
    return dict(sorted(changed.items()))


def _statuses(path: Path) -> dict[str, dict[str, _Target]]:
    """Check codecov.yml, and return its statuses by kind ("project" or "patch") and name."""
    schema = Path(__file__).with_name("codecov.schema.yml")
    command = [sys.executable, "-m", "check_jsonschema", "--schemafile", str(schema), str(path)]
    if (check := subprocess.run(command, capture_output=True, text=True)).returncode:
        raise UsageError(f"correct {path}: {(check.stdout + check.stderr).strip()}")
    return dict(YAML(typ="safe").load(path).get("coverage", {}).get("status", {}))


def _merge_base(root: Path, chosen: str | None) -> str:
    for name in [chosen] if chosen else ["origin/main", "main"]:
        try:
            return _git(root, "merge-base", "--end-of-options", name, "HEAD")
        except UsageError:
            continue
    raise UsageError(
        f"HEAD shares no commit with {chosen or 'main'}. Name another in --base, "
        "or fetch more of a shallow clone."
    )


def _current_report(root: Path) -> Path:
    """Return coverage.xml, made again if the code is newer, since its line numbers would be off."""
    report = root / "coverage.xml"
    sources = [path for folder in ("src", "tests") for path in (root / folder).rglob("*.py")]
    if report.exists() and all(p.stat().st_mtime <= report.stat().st_mtime for p in sources):
        return report
    return _run_tests(root, "the working tree")


def _measure_commit(root: Path, commit: str) -> float | None:
    with tempfile.TemporaryDirectory() as folder:
        _git(root, "clone", "--quiet", "--shared", "--no-checkout", ".", folder)
        _git(Path(folder), "checkout", "--quiet", "--detach", commit)
        if not Path(folder, "ci/coverage.sh").exists():
            return None
        # An environment of its own: this one has the working tree installed.
        figure = percent(read_cobertura(_run_tests(Path(folder), commit[:12], AMPCHECK_VENV="")))
    _store_percent(root, commit, figure)
    return figure


def _run_tests(root: Path, what: str, **variables: str) -> Path:
    notify(f"gate: measuring {what}, which runs every test")
    command = [str(root / "ci/coverage.sh"), "-n", "auto"]
    if subprocess.run(command, stdout=2, env={**os.environ, **variables}).returncode > 1:
        raise SetupError(f"ci/coverage.sh did not finish on {what}: see its output above.")
    return root / "coverage.xml"


def _stored_percent(root: Path, commit: str) -> float | None:
    try:
        file = root / _STORE / f"{commit}.json"
        return read_document(file, "project-coverage", _StoredFigure).percent
    except UsageError:
        return None  # it is only a cache


def _store_percent(root: Path, commit: str, figure: float | None) -> None:
    document = dump_document("project-coverage", _StoredFigure(figure))
    write_atomically(root / _STORE / f"{commit}.json", document)


def _git(folder: Path, *arguments: str) -> str:
    return os.fsdecode(checkout.git(folder, *arguments)).removesuffix("\n")


def _parse_percent(percentage: str | float) -> float:
    return float(str(percentage).removesuffix("%"))


def _show(figure: float | None, otherwise: str = "") -> str:
    return otherwise if figure is None else f"{figure:.2f}%"


def _uncovered(lines: Statements, name: str) -> str:
    """Return the lines of a file that are not covered, such as "3, 7-9"."""
    missed = sorted(number for number, line in lines[name].items() if not line.is_covered)
    return ", ".join(TemplateReportGenerator.combine_adjacent_lines(missed))


if __name__ == "__main__":
    sys.exit(main())
