"""Times how soon `ampcheck pr -x` fails on a faulty diff, relative to the whole tier."""

import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ampcheck.errors import SetupError
from ampcheck.gate.checkout import PACKAGE, git
from ampcheck.launch import paddle_build
from ampcheck.patches import patching
from ampcheck.report import digest
from ampcheck.report.results import read_results

ROOT = Path(__file__).parents[1]
_OUTPUT_SHOWN = 2000


def measure(names: Sequence[str], keyword: str = "") -> dict[str, Any]:
    """Time the named faults, or all of them. `keyword` narrows the tier, as -k does."""
    faults = [patching.lookup(name) for name in names]
    faults = faults or [patch for patch in patching.catalogue().values() if patch.is_fault]
    with tempfile.TemporaryDirectory() as name:
        checkout, results = Path(name, "Paddle"), Path(name, "results")
        _commit_installed_paddle(checkout)
        gate = ["ampcheck", "pr", str(checkout), "--base=HEAD", "-x", f"-k={keyword}"]
        gate += [f"--results={results}", "--tier=pr"]
        map_seconds = _timed([*gate, "--map-only"])[0]
        tier_seconds = time_tier(ROOT, keyword)
        print(f"the tier takes {tier_seconds:.0f} s", file=sys.stderr)
        rows = []
        for fault in faults:
            rows.append(_time_to_red(fault, checkout, gate, results))
            print(_line(rows[-1]), file=sys.stderr)
    # A fault that is never caught has no time to red, and must not shorten the median.
    median = statistics.median(row["seconds"] if row["case"] else float("inf") for row in rows)
    return {
        "version": 1,
        "map_seconds": map_seconds,
        "tier_seconds": tier_seconds,
        "caught": sum(bool(row["case"]) for row in rows),
        "median_share_of_tier": median / tier_seconds,
        "faults": rows,
    }


def time_tier(checkout: Path, keyword: str = "") -> float:
    """Time the tier with the ampcheck in `checkout`, not the installed one."""
    with tempfile.TemporaryDirectory() as results:
        words = ["pytest", "tests/auto_parallel", f"-k={keyword}", "-nauto", "--amp-tier=pr"]
        return _timed([*words, f"--amp-results={results}"], checkout)[0]


def show(figures: dict[str, Any]) -> None:
    print(
        f"caught {figures['caught']} of {len(figures['faults'])}; the median time to red is "
        "{median_share_of_tier:.2f} of the tier's {tier_seconds:.0f} s; "
        "finding or building the map took {map_seconds:.0f} s".format(**figures)
    )


def _line(row: dict[str, Any]) -> str:
    found = f"{row['case']}, after {row['tests']} tests" if row["case"] else "NOT CAUGHT"
    return f"{row['fault']:40}{row['seconds']:8.1f}  {found}"


def _commit_installed_paddle(checkout: Path) -> None:
    installed = paddle_build().location
    for file in installed.rglob("*.py"):
        copy = checkout / PACKAGE / file.relative_to(installed)
        copy.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(file, copy)
    git(checkout, "init")
    git(checkout, "add", "--all")
    git(checkout, "-c", "user.name=ampcheck", "-c", "user.email=", "commit", "--message=Paddle")


def _time_to_red(
    fault: patching.Patch, checkout: Path, gate: Sequence[str], results: Path
) -> dict[str, Any]:
    git(checkout, "checkout", "--", ".")
    for module, source in patching.edited_sources([fault]).items():
        stem = checkout.joinpath("python", *module.split("."))
        file = stem / "__init__.py" if stem.is_dir() else stem.with_suffix(".py")
        file.write_text(source, encoding="utf-8")
    seconds, status = _timed(gate, may_fail=True)
    cases = read_results(results).cases
    return {
        "fault": fault.name,
        "seconds": seconds,
        "case": digest.failures(cases)[0].case if status == 1 else "",
        "tests": sum(case.verdict != "skip" for case in cases),
    }


def _timed(words: Sequence[str], cwd: Path = ROOT, may_fail: bool = False) -> tuple[float, int]:
    path = os.pathsep.join(filter(None, [str(cwd / "src"), os.getenv("PYTHONPATH")]))
    command, variables = [sys.executable, "-m", *words], os.environ | {"PYTHONPATH": path}
    started = time.perf_counter()
    done = subprocess.run(command, capture_output=True, text=True, cwd=cwd, env=variables)
    if done.returncode and not may_fail:
        output = (done.stdout + done.stderr).strip()[-_OUTPUT_SHOWN:]
        raise SetupError(f"`{' '.join(words)}` fails, so its time would mean nothing:\n{output}")
    return time.perf_counter() - started, done.returncode
