"""Which statements of the changed files ran, by the checkout's paths and line numbers."""

import ast
import difflib
import itertools
import xml.etree.ElementTree as ET
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from ampcheck.gate.checkout import PACKAGE, Change


@dataclass(frozen=True)
class FileCoverage:
    path: str
    ran: dict[int, bool]
    """By each statement's first line."""
    changed: list[int]

    @property
    def missed(self) -> list[int]:
        return [line for line in self.changed if not self.ran[line]]


def coverage_of(change: Change, runs: Sequence[tuple[bytes | None, int]]) -> FileCoverage:
    """Each run is a version of the file, with the lines of that version that ran."""
    text = change.head or b""
    hit = {line for other, ran in runs for line in lines_run(text, other, ran)}
    unchanged = {ours for _, ours in _same_lines(change.base, text)}
    statements = sorted(_statements(ast.parse(text)), key=lambda lines: lines.start)
    return FileCoverage(
        PACKAGE + change.path,
        {lines.start: not hit.isdisjoint(lines) for lines in statements},
        sorted({lines.start for lines in statements if not unchanged.issuperset(lines)}),
    )


def lines_run(text: bytes, version: bytes | None, ran: int) -> set[int]:
    """The lines of `text` that ran, given those of another version of the file."""
    return {ours for its, ours in _same_lines(version, text) if ran >> its & 1}


def describe_coverage(files: Sequence[FileCoverage], shown: int = 20) -> list[str]:
    changed, missed = sum(len(f.changed) for f in files), sum(len(f.missed) for f in files)
    if not changed:
        return []
    places = [f"  {file.path}: {_as_ranges(file)}" for file in files if file.missed]
    headline = f"Changed statements that ran: {changed - missed} of {changed}."
    rest = [f"  and {len(places) - shown} more files, in coverage.xml"] * (len(places) > shown)
    return [headline + " No test ran these:" * bool(missed), *places[:shown], *rest]


def cobertura(files: Sequence[FileCoverage]) -> bytes:
    def rates(hits: Sequence[bool]) -> dict[str, str]:
        rate = sum(hits) / len(hits) if hits else 1
        return {"line-rate": f"{rate:.4g}", "branch-rate": "0", "complexity": "0"}

    hits = [hit for file in files for hit in file.ran.values()]
    counts = {"lines-valid": str(len(hits)), "lines-covered": str(sum(hits))}
    root = ET.Element("coverage", rates(hits) | counts, version="1")
    ET.SubElement(ET.SubElement(root, "sources"), "source").text = "."
    package = ET.SubElement(ET.SubElement(root, "packages"), "package", rates(hits), name="paddle")
    classes = ET.SubElement(package, "classes")
    for file in files:
        facts = rates(list(file.ran.values())) | {"name": file.path, "filename": file.path}
        element = ET.SubElement(classes, "class", facts)
        ET.SubElement(element, "methods")
        lines = ET.SubElement(element, "lines")
        for line, has_run in file.ran.items():
            ET.SubElement(lines, "line", number=str(line), hits=str(int(has_run)))
    return bytes(ET.tostring(root, encoding="utf-8", xml_declaration=True))


def _same_lines(first: bytes | None, second: bytes) -> Iterator[tuple[int, int]]:
    matcher = difflib.SequenceMatcher(None, (first or b"").splitlines(), second.splitlines())
    for start, other_start, size in matcher.get_matching_blocks():
        yield from ((start + step, other_start + step) for step in range(1, size + 1))


def _statements(tree: ast.AST) -> Iterator[range]:
    """The lines of each statement that has code, less those of its blocks."""
    for node in ast.walk(tree):
        is_text = isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)
        is_hint = isinstance(node, ast.AnnAssign) and node.value is None
        has_no_code = is_text or is_hint or isinstance(node, ast.Global | ast.Nonlocal)
        if isinstance(node, ast.stmt | ast.ExceptHandler) and not has_no_code:
            first = _first_line(node)
            body = getattr(node, "body", None)
            stop = _first_line(body[0]) if body else (node.end_lineno or first) + 1
            yield range(first, max(stop, node.lineno + 1))


def _first_line(node: ast.stmt | ast.ExceptHandler) -> int:
    return min(part.lineno for part in (node, *getattr(node, "decorator_list", ())))


def _as_ranges(file: FileCoverage, shown: int = 12) -> str:
    missed = set(file.missed)
    runs = [list(run) for out, run in itertools.groupby(file.ran, missed.__contains__) if out]
    texts = [f"{run[0]}-{run[-1]}" if run[1:] else str(run[0]) for run in runs]
    return ", ".join(texts[:shown]) + ", ..." * (len(texts) > shown)
