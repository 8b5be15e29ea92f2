"""Reads and writes a run's folder, with its results.json and metrics.csv."""

import contextlib
import csv
import io
import os
import re
import subprocess
import time
import uuid
from dataclasses import dataclass, field
from datetime import datetime, timezone
from pathlib import Path
from typing import Literal

from ampcheck.checks.verdict import Verdict
from ampcheck.errors import SetupError, UsageError
from ampcheck.files import explaining_write_errors, write_atomically
from ampcheck.report import digest
from ampcheck.report.documents import dump_document, read_document

RESULTS_FILE = "results.json"
METRICS_FILE = "metrics.csv"
_RUN_FOLDER = r"runs/\d{8}-\d{6}-[0-9a-f]+"

Status = Literal["passed", "failed", "incomplete"]
EXIT_STATUSES: dict[Status, int] = {"passed": 0, "failed": 1, "incomplete": 3}


def status_of(*, has_failed: bool, is_whole: bool) -> Status:
    """Return the status that the terminal, the reports, `--check` and the history all use.

    A run is whole if it finished, judged something and has no inconclusive case.
    """
    if has_failed:
        return "failed"
    return "passed" if is_whole else "incomplete"


@dataclass(kw_only=True)
class Run:
    """One invocation of the suite, or one shard of it."""

    run_id: str
    """The name of the run's folder."""
    started: str = field(
        default_factory=lambda: datetime.now(timezone.utc).isoformat("T", "seconds")
    )
    commit: str = ""
    device: str = ""
    launcher: str = ""
    paddle_version: str = ""
    paddle_commit: str = ""
    tier: str = ""
    shard: str = ""
    """Such as "2/4"; empty for a whole run."""
    selection: str = ""
    """A hash of the tests that were divided among the shards."""
    seed: int = 0
    jitter: int = 0
    seconds: float = 0.0
    patches: list[str] = field(default_factory=list)
    """The patches applied to Paddle for the whole run."""
    unfinished: str = ""
    """Why the run did not finish; empty if it did."""
    warnings: list[str] = field(default_factory=list)
    cases: list[Verdict]

    @property
    def has_judged(self) -> bool:
        return any(map(digest.was_judged, self.cases))

    @property
    def status(self) -> Status:
        return status_of(has_failed=bool(digest.failures(self.cases)), is_whole=not self.gap)

    @property
    def gap(self) -> str:
        """Why the run is incomplete, apart from any failure, or ""."""
        if self.unfinished:
            return self.unfinished
        if names := [case.case for case in digest.inconclusive(self.cases)]:
            return f"{digest.abridge(names)} {'is' if len(names) == 1 else 'are'} inconclusive"
        if self.has_judged or digest.failures(self.cases):
            return ""
        if any(case.verdict == "known-bug" for case in self.cases):
            return "nothing was judged, as known bugs stopped every case that started"
        return "nothing was judged, as no case ran"


def current_commit() -> str:
    """Return `AMPCHECK_COMMIT`, else the working folder's HEAD, else `GITHUB_SHA`, else nothing."""
    if chosen := os.environ.get("AMPCHECK_COMMIT", "").strip():
        return chosen
    try:
        return subprocess.check_output(
            ["git", "rev-parse", "--verify", "HEAD"],
            stderr=subprocess.DEVNULL,
            text=True,
            timeout=30,
        ).strip()
    except (OSError, subprocess.SubprocessError):
        return os.environ.get("GITHUB_SHA", "")


def write_results(run: Run, folder: Path) -> None:
    write_atomically(folder / RESULTS_FILE, dump_document("results", run, status=run.status))
    write_atomically(folder / METRICS_FILE, _metrics_csv(run))


def read_results(path: Path) -> Run:
    """Read a results.json, given itself, its run's folder, or the root that holds `latest`."""
    for candidate in (path / RESULTS_FILE, path / "latest" / RESULTS_FILE, path):
        if os.path.exists(candidate) and not os.path.isdir(candidate):
            run = read_document(candidate, "results", Run)
            for case in run.cases:
                if case.verdict == "pass" and not all(f.known_bug for f in case.findings):
                    raise UsageError(
                        f'{candidate} is damaged: {case.case} has findings and the verdict "pass". '
                        "Make it again, or leave it out."
                    )
            return run
    raise UsageError(
        f"there are no results at {path}. Run `pytest -k amp` first, "
        f"or name a {RESULTS_FILE} or its folder."
    )


def new_run_id(started: float = 0.0, suffix: str = "") -> str:
    """Return an id that sorts by time. The random suffix keeps concurrent runs apart."""
    stamp = time.strftime("%Y%m%d-%H%M%S", time.gmtime(started or None))
    return f"{stamp}-{suffix or os.urandom(4).hex()}"


def new_run_folder(root: Path) -> Path:
    folder = root / "runs" / new_run_id()
    with explaining_write_errors(folder):
        folder.mkdir(parents=True)
    return folder


def refuse_foreign_latest(root: Path) -> None:
    """Raise if `root` has a `latest` that is not a link made by ampcheck."""
    latest = root / "latest"
    is_ours = latest.is_symlink() and re.fullmatch(_RUN_FOLDER, os.readlink(latest))
    if os.path.lexists(latest) and not is_ours:
        raise SetupError(
            f"cannot point {latest} at the results: it exists, and is not ampcheck's link. "
            "Move it away, or choose another results folder."
        )


def mark_latest(folder: Path) -> None:
    """Point `root/latest` at a folder from `new_run_folder`. The link survives moving the root."""
    root = folder.parent.parent
    refuse_foreign_latest(root)
    link = root / f".{uuid.uuid4().hex}.part"
    try:
        link.symlink_to(folder.relative_to(root), target_is_directory=True)
        link.replace(root / "latest")
    except OSError as error:
        with contextlib.suppress(OSError):
            link.unlink()
        raise SetupError(
            f"cannot point {root / 'latest'} at the results in {folder}: {error.strerror}. "
            "Choose a results folder that can hold links."
        ) from error


def _metrics_csv(run: Run) -> str:
    bounds = sorted({name for case in run.cases for name in (*case.errors, *case.usage)})
    text = io.StringIO()
    writer = csv.writer(text)
    writer.writerow(
        [
            *("format_version", "run_id", "started", "commit", "device", "paddle_version", "seed"),
            *("case", "model", "layout", "precision", "features", "verdict", "seconds", "steps"),
            *("final_loss", "baseline_final_loss", "worst_usage", "findings", "known_bugs"),
            "jitter",
            *(f"{name}_{measure}" for name in bounds for measure in ("error", "usage")),
        ]
    )
    for case in run.cases:
        row = [
            *(1, run.run_id, run.started, run.commit, run.device, run.paddle_version, run.seed),
            *(case.case, case.model, case.layout, case.precision, "-".join(case.features)),
            *(case.verdict, round(case.seconds, 3), len(case.losses)),
            case.losses[-1] if case.losses else None,
            case.baseline_losses[-1] if case.baseline_losses else None,
            digest.worst_bound(case)[1] if case.usage else None,
            " ".join(dict.fromkeys(finding.code for finding in case.findings)),
            " ".join(digest.known_bugs(case)),
            run.jitter,
            *(measure.get(name) for name in bounds for measure in (case.errors, case.usage)),
        ]
        writer.writerow(map(_escape_formula, row))
    return text.getvalue()


def _escape_formula(cell: object) -> object:
    """Quote a text that a spreadsheet would run as a formula."""
    if isinstance(cell, str) and cell.startswith(("=", "+", "-", "@", "\t", "\r")):
        return f"'{cell}"
    return cell
