"""How much of Paddle's AMP and auto-parallel source ran: by file, with the unreached functions."""

import ast
import fnmatch
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TypedDict

import coverage

# Only the old IR runs the others, and matmul raises there. docs/ci.md shows that.
_LIVE_PASSES = (
    *("c_embedding", "gradient_merge", "recompute_pir"),
    *("replace_with_parallel_cross_entropy", "sync_shared_params"),
)
# A file belongs to the first area whose prefix it has.
_AREAS = {
    "paddle/amp/": "AMP, dygraph",
    "paddle/static/amp/": "AMP, static graph",
    "paddle/distributed/auto_parallel/static/": "Auto-parallel, static graph",
    "paddle/distributed/auto_parallel/": "Auto-parallel, dygraph",
    **{f"paddle/distributed/passes/auto_parallel_{name}.py": "Passes" for name in _LIVE_PASSES},
    "paddle/distributed/passes/": "Passes of the old IR",
    "paddle/nn/clip.py": "Clipping and optimizers",
    "paddle/optimizer/": "Clipping and optimizers",
    "paddle/distributed/fleet/recompute/": "Recompute",
    "paddle/distributed/checkpoint/": "Checkpoints",
    "paddle/distributed/flex_checkpoint/": "Checkpoints",
}
_SUBTOTALS = {
    "Dygraph AMP and auto-parallel together": ("AMP, dygraph", "Auto-parallel, dygraph"),
    "All passes together": ("Passes", "Passes of the old IR"),
}


class FileReport(TypedDict):
    path: str
    percent: float
    statements: int
    covered: int
    unreached_lines: list[int]
    unreached_functions: list[str]


class Report(TypedDict):
    format: str
    version: int
    percent: float
    files: list[FileReport]


def measure(measured: coverage.Coverage, paddle: Path) -> Report:
    """Covers each file that the run's settings include, whether or not it was imported."""
    patterns = [p for p in measured.config.run_include if p.startswith("*/paddle/")]
    files = []
    for path in sorted(paddle.rglob("*.py")):
        name = f"paddle/{path.relative_to(paddle)}"
        if not any(fnmatch.fnmatch(f"/{name}", pattern) for pattern in patterns):
            continue
        _, statements, _, missing, _ = measured.analysis2(str(path))
        if not statements:
            continue
        ran = set(statements) - set(missing)
        files.append(
            FileReport(
                path=name,
                percent=round(100 * len(ran) / len(statements), 2),
                statements=len(statements),
                covered=len(ran),
                unreached_lines=list(missing),
                unreached_functions=[
                    function
                    for function, body in _function_bodies(ast.parse(path.read_bytes()))
                    if ran.isdisjoint(body) and not set(body).isdisjoint(missing)
                ],
            )
        )
    return Report(
        format="ampcheck-paddle-coverage", version=1, percent=_percent(files), files=files
    )


def to_markdown(report: Report) -> str:
    areas: dict[str, list[FileReport]] = {}
    for file in report["files"]:
        title = next((t for start, t in _AREAS.items() if file["path"].startswith(start)), "Other")
        areas.setdefault(title, []).append(file)
    lines = ["# Coverage of Paddle's source", "", "| area | statements | run |", "|---|--:|--:|"]
    totals = {
        total: [file for title in titles for file in areas.get(title, [])]
        for total, titles in _SUBTOTALS.items()
    }
    for title, files in (areas | totals | {"All": report["files"]}).items():
        lines.append(
            f"| {title} | {sum(f['statements'] for f in files)} | {_percent(files):.1f}% |"
        )
    for title, files in areas.items():
        lines += ["", f"## {title}", "", "| file | statements | run | unreached functions |"]
        lines.append("|---|--:|--:|---|")
        for file in files:
            unreached = ", ".join(f"`{name}`" for name in file["unreached_functions"])
            figures = f"{file['statements']} | {file['percent']:.1f}%"
            lines.append(f"| `{file['path']}` | {figures} | {unreached} |")
    return "\n".join(lines) + "\n"


def _function_bodies(node: ast.AST, prefix: str = "") -> Iterator[tuple[str, range]]:
    """Each function's dotted name and its body's lines. Its `def` line runs on import."""
    for child in ast.iter_child_nodes(node):
        if isinstance(child, ast.FunctionDef | ast.AsyncFunctionDef):
            yield prefix + child.name, range(child.body[0].lineno, (child.end_lineno or 0) + 1)
        if isinstance(child, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
            yield from _function_bodies(child, f"{prefix}{child.name}.")
        elif not isinstance(child, ast.expr):
            yield from _function_bodies(child, prefix)


def _percent(files: Sequence[FileReport]) -> float:
    statements = sum(file["statements"] for file in files)
    return round(100 * sum(file["covered"] for file in files) / max(statements, 1), 2)
