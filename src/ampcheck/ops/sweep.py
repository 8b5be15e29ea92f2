"""Judges ops. Many share a launch, but one fails only if it also fails when run alone."""

import itertools
import shlex
import shutil
import time
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from ampcheck.batch_runner.batches import BatchJudge
from ampcheck.batch_runner.runner import BatchRunner
from ampcheck.checks.verdict import Finding, Verdict
from ampcheck.known_bugs import op_signs
from ampcheck.launch import paddle_build
from ampcheck.ops.excuses import Excuses
from ampcheck.ops.outcomes import TrialOutcome, outcomes_of
from ampcheck.ops.trials import PRECISIONS, OpTrial, trials_of
from ampcheck.ops.verdicts import RESHARD, name_of, verdict_of
from ampcheck.settings import Settings

_TARGET = "ampcheck.ops.rank:run"
_OPS_PER_BATCH = 40
_CRASH_LIMIT = 3
"""After so many of an op's launches have ended early, its other trials are reported as not run."""
_KNOWN_HANG_SECONDS = 1.0
_TEST = "tests/auto_parallel/test_amp_ops.py::test_an_op_gives_what_it_gives_on_one_rank"


class Sweep:
    """`ops` are all that will be asked for. Processes that share `runner.scratch` share work."""

    def __init__(
        self, runner: BatchRunner, settings: Settings, log_root: Path, ops: Sequence[str]
    ) -> None:
        self.runner, self.settings, self.log_root = runner, settings, log_root
        version = paddle_build().version
        self._signs = op_signs(version, settings.fixed_bugs)
        self._excuses = Excuses(self._signs, version, bool(runner.launcher.gpus))
        self._batches = BatchJudge("ops", ops, _OPS_PER_BATCH, self._judge_batch, runner.scratch)

    def judge(self, op: str) -> Verdict:
        return self._batches.verdict_of(op)

    def _judge_batch(self, batch: Sequence[str]) -> list[Verdict]:
        started, plans = time.monotonic(), {op: self._plan(op) for op in batch}
        shared: dict[OpTrial, TrialOutcome] = {}
        if len(batch) > 1:
            trials = [t for safe, _ in plans.values() for t in safe if not self._runs_apart(t)]
            results = self.runner.run(_TARGET, trials, None, self.settings.stall_seconds)
            shared = outcomes_of(results.finished)
        seconds = (time.monotonic() - started) / len(batch)
        return [self._conclude(op, *plans[op], shared, seconds) for op in batch]

    def _plan(self, op: str) -> tuple[list[OpTrial], list[OpTrial]]:
        """Return the trials that can share a launch, and those that a known bug would end."""
        trials = trials_of(op, self.settings.tier)
        signs = [sign for sign in self._signs if op in sign.ops]
        # A bug that only fp32 trials meet would leave the other precisions looking right.
        for sign in signs:
            met = [trial for trial in trials if trial.precision == "fp32" and sign.hits(trial.call)]
            if met and any(tensor.is_float for tensor in met[0].sample.inputs):
                simplest = min(met, key=lambda trial: trial.size)
                trials += [replace(simplest, precision=precision) for precision in PRECISIONS]
        safe: list[OpTrial] = []
        fatal: list[OpTrial] = []
        for trial in dict.fromkeys(trials):
            (fatal if self._fatal_bug(trial) else safe).append(trial)
        return safe, sorted(fatal, key=lambda trial: trial.size)

    def _runs_apart(self, trial: OpTrial) -> bool:
        """Return whether the trial may corrupt a GPU's memory, and so needs its own launch."""
        return self._excuses.is_gpu and bool(self._excuses.overrun_by(trial))

    def _fatal_bug(self, trial: OpTrial) -> str | None:
        hits = (sign.bug for sign in self._signs if sign.is_fatal and sign.hits(trial.call))
        return next(hits, None)

    def _conclude(
        self,
        op: str,
        safe: Sequence[OpTrial],
        fatal: Sequence[OpTrial],
        shared: dict[OpTrial, TrialOutcome],
        seconds: float,
    ) -> Verdict:
        started, logs = time.monotonic(), self.log_root / name_of(op)
        together = [trial for trial in safe if not self._runs_apart(trial)]
        outcomes = [shared[trial] for trial in together if trial in shared]
        unavailable: dict[OpTrial, str] = {}

        def run_alone(trials: Sequence[OpTrial], stall_seconds: float | None) -> list[TrialOutcome]:
            results = self.runner.run(_TARGET, trials, logs, stall_seconds, _CRASH_LIMIT)
            unavailable.update(results.unavailable)
            found = outcomes_of(results.finished)
            return [found[trial] for trial in trials if trial in found]

        # Another op may have corrupted the memory of the launch that they shared.
        has_failed = verdict_of(op, outcomes, self._excuses).verdict == "fail"
        if has_failed or len(outcomes) < len(together):
            outcomes = run_alone(together, self.settings.stall_seconds)
        for trial in filter(self._runs_apart, safe):
            outcomes += run_alone([trial], self.settings.stall_seconds)
        for trial in self._trials_of_fatal_bugs(op, fatal):
            outcomes += run_alone([trial], _KNOWN_HANG_SECONDS)
        ran = {outcome.trial for outcome in outcomes}
        lost = [trial for trial in safe if trial not in ran and trial not in unavailable]
        withheld = [trial for trial in fatal if trial not in ran and trial not in unavailable]
        causes = dict.fromkeys(unavailable.values())
        reasons = [f"Some trials cannot run here: {why}" for why in causes]
        gaps = [Finding("run", "unavailable", why) for why in reasons if self.settings.strict]
        if lost:
            message = f"{len(lost)} trials did not run, as {_CRASH_LIMIT} launches ended early"
            gaps.append(Finding("op", "not-run", message, inconclusive=True))
        verdict = verdict_of(op, outcomes, self._excuses, gaps, " ".join(reasons))
        if withheld:
            verdict.notes.append(f"{len(withheld)} more did not, as a known bug would end them.")
        verdict.notes += [why for why in reasons if verdict.verdict != "skip"]
        verdict.results |= {trial.name: f"withheld {self._fatal_bug(trial)}" for trial in withheld}
        verdict.results |= {trial.name: "withheld" for trial in (*lost, *unavailable)}
        if verdict.verdict in ("fail", "inconclusive"):
            verdict.log_dir = str(logs)
        else:
            shutil.rmtree(logs, ignore_errors=True)
        verdict.patches, verdict.command = list(self.runner.patches), self._command(op)
        verdict.seconds = seconds + time.monotonic() - started
        return verdict

    def _trials_of_fatal_bugs(self, op: str, fatal: Sequence[OpTrial]) -> list[OpTrial]:
        """Choose one trial for each bug, as each costs a launch; in `full`, one per precision."""
        chosen: dict[tuple[str, str], OpTrial] = {}
        for sign, trial in itertools.product(self._signs, fatal):
            is_wanted = trial.precision == "fp32" or self.settings.tier == "full"
            is_own = op in sign.ops or op == RESHARD
            if is_wanted and is_own and sign.is_fatal and sign.hits(trial.call):
                chosen.setdefault((sign.bug, trial.precision), trial)
        return list(dict.fromkeys(chosen.values()))

    def _command(self, op: str) -> str:
        words = ["ampcheck", "test", f"{_TEST}[{name_of(op)}]", f"--amp-tier={self.settings.tier}"]
        return shlex.join([*words, *(f"--amp-patch={name}" for name in self.runner.patches)])
