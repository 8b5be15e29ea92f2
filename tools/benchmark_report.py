"""Times `ampcheck report` and its page on synthetic results, at a usual size and a large one."""

import argparse
import itertools
import os
import random
import shutil
import tempfile
import time
from collections.abc import Callable
from dataclasses import replace
from datetime import datetime, timedelta, timezone
from pathlib import Path

from playwright.sync_api import Browser, sync_playwright

from ampcheck.cases.case import parse_case
from ampcheck.checks.verdict import Verdict
from ampcheck.cli import main as ampcheck
from ampcheck.report import history
from ampcheck.report.results import Run, write_results

_BOUNDS = ("loss", "gradient", "first_gradient", "update")
_WORDS = (
    ["llama", "mlp", "gpt", "qwen"],
    ["", "clip", "static", "accum", "recompute", "tied"],
    ["", "dp2", "tp2", "tp2-sp", "pp2", "dp2-zero1", "dp2-zero2", "dp2-zero3", "dp4", "tp4", "pp4",
     "dp2-tp2", "dp2-pp2", "tp2-pp2", "dp2-tp2-pp2"],
    ["fp32", *(f"{d}-{o}" for d in ("fp16", "bf16") for o in ("O1", "O2", "O2-mastergrad"))],
)  # fmt: skip


def synthetic_cases(count: int) -> list[Verdict]:
    chance = random.Random(0)
    cases = {parse_case("-".join(words)): None for words in itertools.product(*_WORDS)}
    baseline = [4 / (1 + step / 8) for step in range(24)]
    verdicts = []
    for case in list(cases)[:count]:
        usage = {bound: chance.random() ** 3 for bound in _BOUNDS}
        verdicts.append(
            Verdict(
                *(case.name, "pass", case.model, case.layout, case.precision, case.feature_words),
                losses=[loss + chance.gauss(0, 0.003) for loss in baseline],
                baseline_losses=baseline,
                loss_band=[0.01 * loss for loss in baseline],
                loss_scales=[2.0 ** (10 + step // 8) for step in range(24)],
                errors={bound: share / 100 for bound, share in usage.items()},
                usage=usage,
                layer_errors={f"layers.{i}.weight": chance.random() / 100 for i in range(21)},
                command=f"ampcheck run {case.name}",
                seconds=chance.uniform(1, 9),
            )
        )
    return verdicts


def measure(browser: Browser, folder: Path, cases: int, runs: int) -> dict[str, float]:
    run = Run(run_id="now", device="cpu", cases=synthetic_cases(cases))
    write_results(run, folder)
    entry = history.make_entry(run, {})
    for age in range(1, runs):
        started = (datetime.now(timezone.utc) - timedelta(days=age)).isoformat()
        history.record(folder / "history", replace(entry, commit=f"{age:07x}", started=started))

    html = folder / "report.html"
    before = time.process_time()
    ampcheck(["report", str(folder), "--history", str(folder / "history"), "--html", str(html)])
    figures = {"make the page (s)": time.process_time() - before}
    figures["size of the page (MB)"] = os.path.getsize(html) / 1e6

    page = browser.new_page(viewport={"width": 1500, "height": 1000})
    page.set_default_timeout(300_000)
    devtools = page.context.new_cdp_session(page)
    devtools.send("Performance.enable", {"timeDomain": "threadTicks"})
    spent = 0.0
    actions: dict[str, Callable[[], object]] = {
        "open it (s)": lambda: page.goto(html.as_uri()),
        "show a case (s)": lambda: page.locator("#grids a").nth(9).dispatch_event("click"),
        "filter (s)": lambda: page.fill("#search", "llama tp2"),
        "show the trends (s)": lambda: page.dispatch_event("[data-view=trends]", "click"),
    }
    for action, perform in actions.items():
        perform()
        page.evaluate(
            "new Promise(done => requestAnimationFrame(() => requestAnimationFrame(done)))"
        )
        metrics = {
            m["name"]: m["value"] for m in devtools.send("Performance.getMetrics")["metrics"]
        }
        figures[action], spent = metrics["TaskDuration"] - spent, metrics["TaskDuration"]
    page.close()
    return figures


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", type=int, default=2000)
    parser.add_argument("--runs", type=int, default=500)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder, sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        small = measure(browser, Path(folder, "small"), 100, 20)
        large = measure(browser, Path(folder, "large"), arguments.cases, arguments.runs)
    print(f"{'CPU time':24}{'100 x 20':>12}{f'{arguments.cases} x {arguments.runs}':>12}   ratio")
    for name, value in small.items():
        print(f"{name:24}{value:12.2f}{large[name]:12.2f}{large[name] / value:8.1f}")


if __name__ == "__main__":
    main()
