"""Judges ops. Many share a launch, but only a launch of its own can turn an op red."""

import hashlib
import itertools
import json
import os
import shlex
import shutil
import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from filelock import FileLock

from ampcheck.checks.verdict import Finding, Verdict
from ampcheck.files import write_atomically
from ampcheck.known_bugs import op_signs
from ampcheck.launch import Unavailable, lines, paddle_build
from ampcheck.ops.excuses import Excuses
from ampcheck.ops.launches import Launches, Outcome
from ampcheck.ops.trials import PRECISIONS, Trial, trials_of
from ampcheck.ops.verdicts import RESHARD, name_of, verdict_of
from ampcheck.report.results import verdict_from_json, verdict_to_json
from ampcheck.settings import Settings

_OPS_PER_LAUNCH = 40
_MOST_DEATHS = 3
"""Of one op's launches. Its other trials then stay undone, which is no pass."""
_KNOWN_HANG_SECONDS = 1.0
_TEST = "tests/auto_parallel/test_amp_ops.py::test_an_op_gives_what_it_gives_on_one_rank"


@dataclass
class Sweep:
    """`ops` are all that will be asked for. Processes that share `launches.scratch` share work."""

    launches: Launches
    settings: Settings
    log_root: Path
    ops: Sequence[str]
    _verdicts: dict[str, Verdict] = field(default_factory=dict)

    def __post_init__(self) -> None:
        version = paddle_build().version
        self._signs = op_signs(version, self.settings.fixed_bugs)
        self._excuses = Excuses(self._signs, version, bool(self.launches.launcher.gpus))

    def judge(self, op: str) -> Verdict:
        if op not in self._verdicts:
            self._verdicts |= self._shared(self._batch_of(op))
        return self._verdicts[op]

    def _batch_of(self, op: str) -> Sequence[str]:
        if os.getenv(lines.OF_JOBS) and lines.ONLY not in os.environ:
            return [op]  # `ampcheck pr` is mapping which of Paddle's lines each test runs
        # Neighbours go to different batches, so that xdist's workers need not wait for each other.
        count = -(-len(self.ops) // _OPS_PER_LAUNCH)
        return self.ops[self.ops.index(op) % count :: count]

    def _shared(self, batch: Sequence[str]) -> dict[str, Verdict]:
        scratch = self.launches.scratch
        file = scratch / f"ops-{hashlib.sha256(repr(batch).encode()).hexdigest()[:24]}"
        scratch.mkdir(mode=0o700, parents=True, exist_ok=True)
        with FileLock(file.with_suffix(".lock")):
            if not file.exists():
                write_atomically(file, json.dumps([*map(verdict_to_json, self._together(batch))]))
        return dict(zip(batch, map(verdict_from_json, json.loads(file.read_bytes())), strict=True))

    def _together(self, batch: Sequence[str]) -> list[Verdict]:
        started, plans = time.monotonic(), {op: self._plan(op) for op in batch}
        shared: dict[Trial, Outcome] = {}
        if len(batch) > 1:
            shared = self._run([trial for safe, _ in plans.values() for trial in safe], None, {})
        seconds = (time.monotonic() - started) / len(batch)
        return [self._conclude(op, *plans[op], shared, seconds) for op in batch]

    def _plan(self, op: str) -> tuple[list[Trial], list[Trial]]:
        """The trials that may share a launch, and those that a known bug makes end theirs."""
        trials = trials_of(op, self.settings.tier)
        signs = [sign for _, sign in self._signs if op in sign.ops]
        # A bug that only fp32 trials meet would leave the other precisions looking right.
        for sign in signs:
            met = [trial for trial in trials if trial.precision == "fp32" and sign.hits(trial.call)]
            if met and any(one.is_float for one in met[0].sample.inputs):
                simplest = min(met, key=lambda trial: trial.size)
                trials += [replace(simplest, precision=precision) for precision in PRECISIONS]
        safe: list[Trial] = []
        fatal: list[Trial] = []
        for trial in dict.fromkeys(trials):
            (fatal if self._fatal_bug(trial) else safe).append(trial)
        return safe, sorted(fatal, key=lambda trial: trial.size)

    def _fatal_bug(self, trial: Trial) -> str | None:
        hits = (bug for bug, sign in self._signs if sign.is_fatal and sign.hits(trial.call))
        return next(hits, None)

    def _run(
        self, trials: Sequence[Trial], logs: Path | None, undone: dict[Trial, str]
    ) -> dict[Trial, Outcome]:
        """After a launch that dies, the next begins with the next trial. `undone` gets the rest."""
        done: dict[Trial, Outcome] = {}
        deaths: Counter[str] = Counter()
        for _, group in itertools.groupby(sorted(trials, key=self._needs), self._needs):
            waiting = list(group)
            while waiting:
                try:
                    outcomes, has_lived = self.launches.run(
                        waiting, logs, self.settings.stall_seconds
                    )
                except Unavailable as reason:
                    undone |= dict.fromkeys(waiting, str(reason))
                    break
                done |= {outcome.trial: outcome for outcome in outcomes}
                op, most = outcomes[-1].trial.sample.op, _MOST_DEATHS if logs else 1
                deaths[op] += not has_lived
                waiting = [t for t in waiting[len(outcomes) :] if deaths[t.sample.op] < most]
        return done

    def _needs(self, trial: Trial) -> tuple[int, str]:
        """A card may lack a half type, which must not cost the trials in other precisions."""
        return trial.ranks, trial.precision[:4] if self.launches.launcher.gpus else ""

    def _conclude(
        self,
        op: str,
        safe: Sequence[Trial],
        fatal: Sequence[Trial],
        shared: dict[Trial, Outcome],
        seconds: float,
    ) -> Verdict:
        started, logs = time.monotonic(), self.log_root / name_of(op)
        outcomes = [shared[trial] for trial in safe if trial in shared]
        undone: dict[Trial, str] = {}
        # Another op may have spoilt the memory of the launch that they shared.
        if len(outcomes) < len(safe) or verdict_of(op, outcomes, self._excuses).verdict == "fail":
            done = self._run(safe, logs, undone)
            outcomes = [done[trial] for trial in safe if trial in done]
        for trial in self._of_each_fatal_bug(op, fatal):
            try:
                outcomes += self.launches.run([trial], logs, _KNOWN_HANG_SECONDS)[0]
            except Unavailable as reason:
                undone[trial] = str(reason)
        ran = {outcome.trial for outcome in outcomes}
        lost = [trial for trial in safe if trial not in ran and trial not in undone]
        withheld = [trial for trial in fatal if trial not in ran and trial not in undone]
        reasons = [f"Some trials cannot run here: {why}" for why in dict.fromkeys(undone.values())]
        gaps = [Finding("run", "unavailable", why) for why in reasons if self.settings.strict]
        if lost:
            message = f"{len(lost)} trials did not run, as {_MOST_DEATHS} launches ended early"
            gaps.append(Finding("op", "not-run", message, inconclusive=True))
        verdict = verdict_of(op, outcomes, self._excuses, gaps, " ".join(reasons))
        if withheld:
            verdict.notes.append(f"{len(withheld)} more did not, as a known bug would end them.")
        verdict.notes += [why for why in reasons if verdict.verdict != "skip"]
        verdict.results |= {trial.name: f"withheld {self._fatal_bug(trial)}" for trial in withheld}
        verdict.results |= {trial.name: "withheld" for trial in (*lost, *undone)}
        if verdict.verdict in ("fail", "inconclusive"):
            verdict.log_dir = str(logs)
        else:
            shutil.rmtree(logs, ignore_errors=True)
        verdict.patches, verdict.command = list(self.launches.patches), self._command(op)
        verdict.seconds = seconds + time.monotonic() - started
        return verdict

    def _of_each_fatal_bug(self, op: str, fatal: Sequence[Trial]) -> list[Trial]:
        """Each such trial costs a launch. The full tier tries one for each precision."""
        chosen: dict[tuple[str, str], Trial] = {}
        for (bug, sign), trial in itertools.product(self._signs, fatal):
            is_wanted = trial.precision == "fp32" or self.settings.tier == "full"
            is_own = op in sign.ops or op == RESHARD
            if is_wanted and is_own and sign.is_fatal and sign.hits(trial.call):
                chosen.setdefault((bug, trial.precision), trial)
        return list(dict.fromkeys(chosen.values()))

    def _command(self, op: str) -> str:
        words = ["ampcheck", "test", f"{_TEST}[{name_of(op)}]", f"--amp-tier={self.settings.tier}"]
        return shlex.join([*words, *(f"--amp-patch={name}" for name in self.launches.patches)])
