"""Times how soon `ampcheck pr -x` fails on a faulty diff, relative to the whole tier."""

import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from ampcheck.errors import SetupError
from ampcheck.gate.checkout import PACKAGE, git
from ampcheck.launch import paddle_build
from ampcheck.patches import patching
from ampcheck.report import digest
from ampcheck.report.results import read_results
from ampcheck.text import notify

ROOT = Path(__file__).parents[1]
_OUTPUT_SHOWN = 2000


@dataclass
class TimeToRed:
    fault: str
    seconds: float
    case: str
    """The first test that failed, or "" if none did."""
    tests: int

    def __str__(self) -> str:
        found = f"{self.case}, after {self.tests} tests" if self.case else "NOT CAUGHT"
        return f"{self.fault:40}{self.seconds:8.1f}  {found}"


@dataclass
class GateTimes:
    map_seconds: float
    tier_seconds: float
    caught: int
    median_share_of_tier: float
    faults: list[TimeToRed]

    def __str__(self) -> str:
        return (
            f"caught {self.caught} of {len(self.faults)}; the median time to red is "
            f"{self.median_share_of_tier:.2f} of the tier's {self.tier_seconds:.0f} s; "
            f"finding or building the map took {self.map_seconds:.0f} s"
        )


def measure(names: Sequence[str], keyword: str = "") -> GateTimes:
    """Time the named faults, or all of them. `keyword` narrows the tier, as -k does."""
    faults = [patching.lookup(name) for name in names]
    faults = faults or [patch for patch in patching.catalogue().values() if patch.is_fault]
    with tempfile.TemporaryDirectory() as name:
        checkout, results = Path(name, "Paddle"), Path(name, "results")
        _commit_installed_paddle(checkout)
        gate = ["ampcheck", "pr", str(checkout), "--base=HEAD", "-x", f"-k={keyword}"]
        gate += [f"--results={results}", "--tier=pr"]
        map_seconds = timed([*gate, "--map-only"])[0]
        tier_seconds = time_tier(ROOT, keyword)
        notify(f"the tier takes {tier_seconds:.0f} s")
        rows = []
        for fault in faults:
            rows.append(_time_to_red(fault, checkout, gate, results))
            notify(str(rows[-1]))
    # A fault that is never caught has no time to red, and must not shorten the median.
    median = statistics.median(row.seconds if row.case else float("inf") for row in rows)
    caught = sum(bool(row.case) for row in rows)
    return GateTimes(map_seconds, tier_seconds, caught, median / tier_seconds, rows)


def time_tier(checkout: Path, keyword: str = "") -> float:
    """Time the tier with the ampcheck in `checkout`, not the installed one."""
    with tempfile.TemporaryDirectory() as results:
        words = ["pytest", "tests/auto_parallel", f"-k={keyword}", "-nauto", "--amp-tier=pr"]
        return timed([*words, f"--amp-results={results}"], checkout)[0]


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
) -> TimeToRed:
    git(checkout, "checkout", "--", ".")
    for module, source in patching.edited_sources([fault]).items():
        stem = checkout.joinpath("python", *module.split("."))
        file = stem / "__init__.py" if stem.is_dir() else stem.with_suffix(".py")
        file.write_text(source, encoding="utf-8")
    seconds, status = timed(gate, may_fail=True)
    cases = read_results(results).cases
    first = digest.failures(cases)[0].case if status == 1 else ""
    return TimeToRed(fault.name, seconds, first, sum(case.verdict != "skip" for case in cases))


def timed(words: Sequence[str], cwd: Path = ROOT, may_fail: bool = False) -> tuple[float, int]:
    """Run `python -m WORDS` with the ampcheck in `cwd`, and return its seconds and status."""
    path = os.pathsep.join(filter(None, [str(cwd / "src"), os.getenv("PYTHONPATH")]))
    command, variables = [sys.executable, "-m", *words], os.environ | {"PYTHONPATH": path}
    started = time.perf_counter()
    done = subprocess.run(command, capture_output=True, text=True, cwd=cwd, env=variables)
    if done.returncode and not may_fail:
        output = (done.stdout + done.stderr).strip()[-_OUTPUT_SHOWN:]
        raise SetupError(f"`{' '.join(words)}` fails, so its time would mean nothing:\n{output}")
    return time.perf_counter() - started, done.returncode
