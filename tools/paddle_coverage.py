"""Reports how much of Paddle's AMP and auto-parallel source ran, and the unreached functions."""

import json
import tempfile
from collections.abc import Sequence
from pathlib import Path

import coverage

from ampcheck.report.scores import FileCoverage, PaddleCoverage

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


def measure(measured: coverage.Coverage, paddle: Path) -> PaddleCoverage:
    """Report on each file that the run's settings include, whether or not it was imported."""
    patterns = [p for p in measured.config.run_include if p.startswith("*/paddle/")]
    with tempfile.NamedTemporaryFile() as output:
        sources = [str(path) for path in paddle.rglob("*.py")]
        measured.json_report(sources, output.name, include=patterns)
        reports = json.loads(Path(output.name).read_bytes())["files"]
    files = []
    for path, report in sorted(reports.items()):
        statements, ran = report["summary"]["num_statements"], report["summary"]["covered_lines"]
        if statements:
            name = f"paddle/{Path(path).resolve().relative_to(paddle)}"
            unreached = [
                function
                for function, lines in report["functions"].items()
                if function and lines["missing_lines"] and not lines["executed_lines"]
            ]
            percent, missing = round(100 * ran / statements, 2), report["missing_lines"]
            files.append(FileCoverage(name, percent, statements, ran, unreached, missing))
    return PaddleCoverage(_percent(files), files)


def to_markdown(report: PaddleCoverage) -> str:
    areas: dict[str, list[FileCoverage]] = {}
    for file in report.files:
        title = next((t for start, t in _AREAS.items() if file.path.startswith(start)), "Other")
        areas.setdefault(title, []).append(file)
    lines = ["# Coverage of Paddle's source", "", "| area | statements | run |", "|---|--:|--:|"]
    totals = {
        total: [file for title in titles for file in areas.get(title, [])]
        for total, titles in _SUBTOTALS.items()
    }
    for title, files in (areas | totals | {"All": report.files}).items():
        lines.append(f"| {title} | {sum(f.statements for f in files)} | {_percent(files):.1f}% |")
    for title, files in areas.items():
        lines += ["", f"## {title}", "", "| file | statements | run | unreached functions |"]
        lines.append("|---|--:|--:|---|")
        for file in files:
            unreached = ", ".join(f"`{name}`" for name in file.unreached_functions)
            figures = f"{file.statements} | {file.percent:.1f}%"
            lines.append(f"| `{file.path}` | {figures} | {unreached} |")
    return "\n".join(lines) + "\n"


def _percent(files: Sequence[FileCoverage]) -> float:
    statements = sum(file.statements for file in files)
    return round(100 * sum(file.covered for file in files) / max(statements, 1), 2)
