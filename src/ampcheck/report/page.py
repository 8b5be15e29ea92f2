"""The dashboard: one HTML file that holds its data, its code and Plotly, and fetches nothing."""

import base64
import json
import re
from importlib import resources
from statistics import median

import numpy as np
from numpy.typing import NDArray

from ampcheck.cases.case import ALIASES, MEANINGS
from ampcheck.cases.model_refs import MODELS
from ampcheck.errors import SetupError
from ampcheck.known_bugs import BUGS_BY_ID, SEVERITIES
from ampcheck.paddle_versions import RELEASES
from ampcheck.report import digest, history
from ampcheck.report.bug_data import IMPLIED_WORDS, RIVAL_WORDS, bug_data
from ampcheck.report.content import Report
from ampcheck.report.documents import to_json
from ampcheck.report.history import OUTCOME_LETTERS, Point
from ampcheck.report.op_results import bugs_of_op, cells_of_op
from ampcheck.report.shards import start_time
from ampcheck.report.terminal import describe_commits, describe_setting
from ampcheck.report.trends import Trends

_NOT_SHOWN = ("digests", "results", "by_precision")
_SCRIPTS = (
    *("common.js", "address.js", "words.js", "bugs.js", "setups.js", "charts.js"),
    *("grid.js", "ops.js", "detail.js", "coverage.js", "tabs.js", "main.js"),
)


def render_page(report: Report) -> str:
    assets = resources.files("ampcheck.report") / "assets"
    data = json.dumps(to_json(page_data(report)), separators=(",", ":"))
    parts = {
        "style": (assets / "page.css").read_text("utf-8"),
        "data": data.replace("<", r"\u003c"),  # so that no text can end the script element
        "script": "\n".join((assets / name).read_text("utf-8") for name in _SCRIPTS),
        "plotly": _plotly_source(),
    }
    template = (assets / "page.html").read_text("utf-8")
    return re.sub(r"/\*(\w+)\*/", lambda match: parts[match[1]], template)


def page_data(report: Report) -> dict[str, object]:
    """Return what the scripts in assets/ read."""
    run, trends = report.run, report.trends
    precisions = list(dict.fromkeys(name for case in run.cases for name in case.by_precision))
    return {
        "status": run.status,
        "counts": digest.count_outcomes(run.cases),
        "setting": describe_setting(run),
        "commits": describe_commits(run),
        "paddle_commit": run.paddle_commit,
        "is_patched": bool(run.patches),
        "started": f"{start_time(run.started):%Y-%m-%d %H:%M} UTC",
        "seconds": run.seconds,
        "warnings": report.warnings,
        "cases": [_case_data(report, row, precisions) for row in range(len(run.cases))],
        "jumps": trends.jumps,
        "scores": report.scores,
        "runs": [*map(_run_summary, trends.points, history.are_typical(trends.points))],
        "meanings": MEANINGS,
        "aliases": ALIASES,
        "severities": SEVERITIES,
        "models": list(MODELS),
        "implied_words": IMPLIED_WORDS,
        "rival_words": RIVAL_WORDS,
        "releases": RELEASES,
        "bugs": [bug_data(bug, run.paddle_version) for bug in BUGS_BY_ID.values()],
    }


def _case_data(report: Report, row: int, precisions: list[str]) -> dict[str, object]:
    case, trends = report.run.cases[row], report.trends
    notes, remarks = digest.diagnosis_and_remarks(case)
    op_bugs = bugs_of_op(case, report.run.paddle_version) if case.kind == "op" else {}
    return {name: value for name, value in vars(case).items() if name not in _NOT_SHOWN} | {
        "worst": digest.worst_bound(case)[1] if case.usage else None,
        "layer_errors": list(case.layer_errors.items()),  # JavaScript reorders the keys "0", "1"
        "failing": trends.failing(row),
        "findings": digest.ordered_findings(case),
        "leading_count": len(digest.leading_findings(case)),
        "notes": notes,
        "remarks": remarks,
        "op_bugs": op_bugs,
        "cells": cells_of_op(case, op_bugs, precisions) if case.kind == "op" else {},
        "former_names": trends.former_names[row],
        "history": _case_history(trends, row) if len(trends.points) > 1 else None,
    }


def _case_history(trends: Trends, row: int) -> dict[str, object]:
    return {
        "outcomes": trends.outcomes[row].tobytes().decode(),
        "seconds": _pack(trends.seconds[row]),
        "errors": {
            bound: _pack(table[row])
            for bound, table in trends.errors.items()
            if not np.isnan(table[row]).all()
        },
    }


def _pack(values: NDArray[np.float64]) -> str:
    """Encode values as base64 bfloat16, which is small and precise enough to plot."""
    with np.errstate(over="ignore"):  # rounded here because ml_dtypes takes seconds to import
        bits = (values.astype(np.float32).view(np.uint32) + 0x8000) >> 16
    return base64.b64encode(bits.astype("<u2").tobytes()).decode()


def _run_summary(point: Point, is_typical: bool) -> dict[str, object]:
    outcomes, tries = list(history.outcomes_by_case(point).values()), history.last_tries(point)
    usage = [
        share
        for entry in tries
        for outcome, share in zip(entry.outcomes, entry.usage, strict=True)
        if outcome == "p" and share is not None
    ]
    return {
        "name": history.point_name(point),
        "status": history.point_status(point),
        "is_whole": history.is_whole(point),
        "is_typical": is_typical,
        "size": len(outcomes),
        "paddle_commit": digest.short_commit(point[0].paddle_commit),
        "commit": digest.short_commit(point[0].commit),
        "started": f"{start_time(point[0].started):%Y-%m-%d %H:%M}",
        "paddle_version": point[0].paddle_version,
        "tier": point[0].tier,
        "seconds": sum(entry.seconds for entry in tries),
        "counts": {name: outcomes.count(letter) for name, letter in OUTCOME_LETTERS.items()},
        "median_usage": median(usage) if usage else None,
        "max_usage": max(usage, default=None),
        "scores": {name: value for entry in point for name, value in entry.scores.items()},
    }


def _plotly_source() -> str:
    try:
        source = (resources.files("plotly") / "package_data" / "plotly.min.js").read_text("utf-8")
    except (ImportError, OSError) as error:
        raise SetupError(
            "the page needs Plotly's script, which is not installed. Run `pip install plotly`, "
            "or ask for --markdown alone."
        ) from error
    return source.replace("</script", r"<\/script")
