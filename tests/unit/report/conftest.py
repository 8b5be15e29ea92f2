import json
import os
import shutil

import pytest

from ampcheck.cases.case import parse_case
from ampcheck.checks.verdict import Verdict
from ampcheck.report.page import render_page
from ampcheck.report.results import Run

NO_PLOTLY = "Plotly = { newPlot() {}, purge() {} };"
LONG_PATH = "paddle/distributed/passes/auto_parallel_sequence_parallel_optimization.py"


def _make_case(name="mlp-dp2-fp16-O1", verdict="pass", error=0.002, **changes):
    """A verdict whose bounds are all 0.01."""
    case = parse_case(name)
    fields = {
        "model": case.model,
        "layout": case.layout,
        "precision": case.precision,
        "features": case.feature_words,
        "losses": [3.0, 2.001, 1.0],
        "baseline_losses": [3.0, 2.0, 1.0],
        "loss_band": [0.03, 0.02, 0.01],
        "errors": {"loss": 0.001, "gradient": error},
        "usage": {"loss": 0.1, "gradient": error / 0.01},
        "command": f"ampcheck run {name}",
        "seconds": 2.0,
    }
    return Verdict(name, verdict, **{**fields, **changes})


def _make_run(*cases, day=20, **changes):
    fields = {
        "run_id": f"run-{day}-{changes.get('shard', '')}",
        "started": f"2025-01-{day:02}T12:00:00+00:00",
        "commit": f"c0ffee{day:02}",
        "device": "cpu",
        "paddle_version": "3.3.1",
        "seconds": 10.0,
        "cases": list(cases),
    }
    return Run(**{**fields, **changes})


@pytest.fixture(scope="session")
def make_case():
    return _make_case


@pytest.fixture(scope="session")
def make_run():
    return _make_run


@pytest.fixture(scope="session")
def score_files(tmp_path_factory):
    """Coverage of 90%, Paddle coverage of 41.5%, and 1 of 3 applicable faults caught."""
    folder = tmp_path_factory.mktemp("scores")
    (folder / "low.py").write_text("if ran:\n    never()\n    nor_this()\n")
    covered = "".join(f'<line number="{number}" hits="1"/>' for number in range(1, 26))
    (folder / "coverage.xml").write_text(
        f'<coverage><class filename="full.py"><lines>{covered}</lines></class>'
        '<class filename="low.py"><lines><line number="1" hits="1" condition-coverage="50% (1/2)"/>'
        '<line number="2" hits="0"/><line number="3" hits="0"/></lines></class></coverage>'
    )
    files = [
        {"path": "paddle/scaler.py", "percent": 50, "statements": 10, "covered": 5},
        {"path": LONG_PATH, "percent": 10, "statements": 4, "covered": 1},
    ]
    files[0] |= {"unreached_functions": ["step"], "unreached_lines": [3, 4, 9]}
    statuses = ["caught", "missed", "not-applicable", "injection-crashed"]
    documents = {
        "paddle-coverage": {"percent": 41.5, "files": files},
        "fault-score": {"faults": [{"name": f"was-{s}", "status": s} for s in statuses]},
    }
    for kind, content in documents.items():
        document = {"format": f"ampcheck-{kind}", "version": 1, **content}
        (folder / f"{kind}.json").write_text(json.dumps(document))
    return folder / "coverage.xml", folder / "paddle-coverage.json", folder / "fault-score.json"


@pytest.fixture(scope="session")
def chromium():
    for name in ("chromium", "chromium-browser", "google-chrome"):
        if path := shutil.which(name):
            return path
    refuse = pytest.fail if os.environ.get("AMPCHECK_REQUIRE_BROWSER") == "1" else pytest.skip
    return refuse("no Chromium on PATH: install one, as with `apt install chromium`")


@pytest.fixture(scope="module")
def open_page(chromium, tmp_path_factory):
    """Opens a report. Returns the page, and a list that gains each error, dialog and request."""
    from playwright.sync_api import sync_playwright  # slow to import, and collection must be quick

    def open_page(report, width=1500, has_charts=True):
        path = tmp_path_factory.mktemp("page") / "report.html"
        with pytest.MonkeyPatch.context() as patch:
            if not has_charts:  # Plotly is slow to load
                patch.setattr("ampcheck.report.page._plotly_source", lambda: NO_PLOTLY)
            path.write_text(render_page(report), "utf-8")
        page = browser.new_page(viewport={"width": width, "height": 900}, offline=True)
        page.context.grant_permissions(["clipboard-read", "clipboard-write"])
        page.set_default_timeout(60_000)
        trouble = []
        for event in ("pageerror", "dialog"):
            page.on(event, lambda problem: trouble.append(problem))
        page.on("console", lambda said: said.type == "error" and trouble.append(said.text))
        page.on("request", lambda sent: sent.url != path.as_uri() and trouble.append(sent.url))
        page.goto(path.as_uri())
        return page, trouble

    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium)
        yield open_page
