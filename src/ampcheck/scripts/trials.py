"""Checks a script under a change of its AMP."""

import hashlib
import shutil
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path

from ampcheck import codec
from ampcheck.checks.verdict import Culprit, Verdict
from ampcheck.scripts.changes import REPORT, Change, ChangeReport, joined
from ampcheck.scripts.checking import ScriptCheck
from ampcheck.scripts.launching import ScriptLauncher
from ampcheck.scripts.observed import Observed
from ampcheck.scripts.orders import ScriptOrders

Trainings = dict[int, Observed] | None

STATIC_ADVICE = (
    "a dist.to_static program takes its precision from `strategy.amp`, which ampcheck does not "
    "change. Set the level, dtype and lists there, and check the script again"
)


class Rejected(Exception):
    """A trial was stopped before its verdict. The message says why."""


@dataclass
class Trial:
    """One check of the script, with all the runs that it takes."""

    verdicts: list[Verdict] = field(default_factory=list)
    report: ChangeReport = field(default_factory=ChangeReport)
    digest: str = ""
    """A hash of what the first run computed. It is empty if the run skipped a step."""

    @property
    def failures(self) -> list[Verdict]:
        """An inconclusive verdict counts, as it proves nothing."""
        return [v for v in self.verdicts if v.verdict not in ("pass", "known-bug")]

    @property
    def has_failed(self) -> bool:
        return any(verdict.verdict in ("fail", "error") for verdict in self.verdicts)

    @property
    def lacks_master_weights(self) -> bool:
        return any("master weights" in v.not_checked.get("updates", "") for v in self.failures)

    @property
    def culprit(self) -> Culprit | None:
        return next((verdict.culprit for verdict in self.failures if verdict.culprit), None)

    @property
    def codes(self) -> list[str]:
        return [finding.code for verdict in self.failures for finding in verdict.findings]

    @property
    def loss_scales(self) -> list[float]:
        return next((verdict.loss_scales for verdict in self.failures), [])

    def has_sublayers(self, layer: str) -> bool:
        names = (error.layer for verdict in self.failures for error in verdict.layers)
        return any(name.startswith(f"{layer}.") for name in names)


@dataclass
class Trials:
    check: ScriptCheck
    """The check of the unchanged script."""
    runs: int = 0
    most_runs: int | None = None

    def run(
        self, name: str, change: Change, screen: Callable[[Trial], None] | None = None
    ) -> Trial:
        """`screen` sees the trial after its first run, and may raise Rejected to save the rest."""
        trial, plain = Trial(), self.check.launcher
        scratch = Path(self.check.orders.scratch, name)
        scratch.mkdir(mode=0o700)

        def run_once(run_name: str, purpose: str, orders: ScriptOrders) -> Trainings:
            if self.most_runs is not None and self.runs >= self.most_runs:
                raise Rejected(f"the limit of {self.most_runs} runs came before its verdict")
            self.runs += 1
            try:
                trainings = changed.run(run_name, f"run {self.runs}: {purpose}", orders)
            finally:
                if not orders.is_rerun:
                    trial.report = _read_reports(scratch)
            if screen and trainings and not orders.is_rerun:
                trial.digest = _digest(trainings)
                screen(trial)
            return trainings

        job = replace(plain.job, payload={**plain.payload, "change": change})
        changed = replace(plain, job=job, logs=plain.logs / name)
        launcher = _Intercepted(**vars(changed), run_once=run_once)
        orders = replace(self.check.orders, scratch=str(scratch))
        try:
            trial.verdicts += replace(self.check, launcher=launcher, orders=orders).verdicts()
        finally:
            shutil.rmtree(scratch, ignore_errors=True)
        return trial


@dataclass(frozen=True, kw_only=True)
class _Intercepted(ScriptLauncher):
    run_once: Callable[[str, str, ScriptOrders], Trainings]

    def run(self, name: str, purpose: str, orders: ScriptOrders) -> Trainings:
        return self.run_once(name, purpose, orders)


def _read_reports(scratch: Path) -> ChangeReport:
    files = sorted(scratch.glob(REPORT.format(rank="*")))
    # A rank that is killed while it writes leaves a cut-off file, which decodes to nothing.
    reports = [report for file in files for report in codec.decode_all(file.read_bytes())]
    return joined([codec.convert(report, ChangeReport) for report in reports])


def _digest(trainings: dict[int, Observed]) -> str:
    digest = hashlib.sha256()
    for observed in trainings.values():
        if observed.trace.overflow_steps:  # different faults give the same NaNs
            return ""
        for by_name in observed.trace.tensors.values():
            for series in by_name.values():
                digest.update(series.values.tobytes())
    return digest.hexdigest()
