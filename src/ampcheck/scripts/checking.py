"""Runs a script as it is, and then as its own fp32 references."""

import json
import os
import re
import time
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path

import numpy as np

from ampcheck.checks.verdict import Finding, Verdict
from ampcheck.launch import Job, Launcher, RankFailure
from ampcheck.running.op_warnings import notes_in
from ampcheck.scripts import mistakes
from ampcheck.scripts.judging import MODEL, References, judge, nearest_case, own_checks, settle
from ampcheck.scripts.observed import Observed, trainings_in
from ampcheck.scripts.orders import DESCRIPTION, OP_CALLS, Orders
from ampcheck.settings import Settings

_HOW_TO_SEED = (
    "Give every generator a fixed seed, such as np.random.default_rng(0) and the sampler's, and "
    "do not let the script resume from what an earlier run saved"
)
_OUR_FRAMES = re.compile(
    r'^  File "(<frozen runpy>|.*/ampcheck/(scripts|record|launch)/\w+\.py)".*\n(    .*\n)*', re.M
)
_LARGEST = 6e4
"""A mask's "minus infinity" depends on its dtype."""
_SPREAD_SHARE, _SIZE_SHARE = 0.05, 2.0**-7
"""How far inputs may move: a script may cast them, or compute them with a network, under AMP."""


@dataclass
class ScriptCheck:
    launcher: Launcher
    job: Job
    """As `ampcheck launch` would run it. Each run gets a folder inside its `log_dir`."""
    orders: Orders
    settings: Settings
    command: str
    notify: Callable[[str], None]

    def verdicts(self) -> list[Verdict]:
        """One for each optimizer that stepped, and never none."""
        started = time.monotonic()
        name = os.path.basename(self.job.payload["argv"][0]).decode(errors="replace")
        blank = Verdict(
            name, "fail", MODEL, kind="script", command=self.command, log_dir=str(self.job.log_dir)
        )
        try:
            verdicts = self._judge(self._run(self.orders), blank)
        except RankFailure as failure:
            verdicts = [self._crashed(failure, replace(blank, verdict="error"))]
        for verdict in verdicts:
            verdict.seconds = (time.monotonic() - started) / len(verdicts)
        calls = Path(self.orders.scratch, OP_CALLS)
        verdicts[0].notes = [*notes_in(calls, self.settings.fixed_bugs), *verdicts[0].notes]
        return verdicts

    def _judge(self, trainings: dict[int, Observed] | None, blank: Verdict) -> list[Verdict]:
        if trainings is None:
            message = "the ranks did not all step the same optimizers equally often"
            return [replace(blank, findings=[Finding("run", "ranks-differ", message)])]
        if not trainings:
            message = "the script ended without stepping an optimizer, so nothing was checked"
            return [replace(blank, findings=[Finding("run", "no-steps", message)])]
        references = {
            n: References(why_not=self._why_no_reference(one)) for n, one in trainings.items()
        }
        if wanted := {n: trainings[n] for n, one in references.items() if not one.why_not}:
            references |= self._references(wanted, trainings)
        verdicts = [judge(one, references[n], self.settings, blank) for n, one in trainings.items()]
        for index, verdict in enumerate(verdicts if len(verdicts) > 1 else (), 1):
            verdict.case += f"#{index}"
        return verdicts

    def _why_no_reference(self, seen: Observed) -> str:
        if seen.frame["dtype"] == "fp32":
            return "the script trains in fp32, and is its own reference"
        if seen.note("is_static") or seen.note("is_hybrid"):
            return "fp32 references are only for dygraph mode, without fleet's hybrid parallelism"
        if any(any(check(seen)) for check in own_checks(seen).values()):
            return "the fp32 references wait until the loop's mistakes are fixed"
        if seen.note("began_late"):
            return "the forward pass calls no nn.Layer, before which to put in the weights"
        if self.launcher.device == "gpu" and seen.where("draws"):
            return "a GPU draws other dropout masks in fp32. Turn dropout off for this check"
        return ""

    def _references(
        self, wanted: dict[int, Observed], every: dict[int, Observed]
    ) -> dict[int, References]:
        steps = sum(len(one.trace.steps) for one in every.values())
        if len(every) == 1:  # beyond the weights that were saved, there is nothing to compare
            steps = min(steps, *(one.note("saved") for one in wanted.values()))
        dtypes = {number: one.frame["dtype"] for number, one in wanted.items()}
        orders = replace(self.orders, steps=steps, plants_overflow=False, half_dtypes=dtypes)
        try:
            plain = self._run(replace(orders, mode="fp32")) or {}
            reasons = {n: _difference(one, plain.get(n)) for n, one in wanted.items()}
            noisy = {} if all(reasons.values()) else self._run(replace(orders, mode="noisy")) or {}
        except RankFailure as failure:
            reason = f"the script fails with AMP forced off: {failure.summary}"
            return dict.fromkeys(wanted, References(why_not=reason))
        reasons = {n: reasons[n] or _difference(one, noisy.get(n)) for n, one in wanted.items()}
        return {
            n: References(why_not=reason)
            if reason
            else References(plain[n].trace, [noisy[n].trace])
            for n, reason in reasons.items()
        }

    def _run(self, orders: Orders) -> dict[int, Observed] | None:
        assert self.job.log_dir
        logs = self.job.log_dir / orders.mode
        self.notify(f"{_RUNS[orders.mode]}; its output goes to {logs}")
        script, *words = self.job.payload["argv"]
        argv = [script, *(word.replace(b"{run}", orders.mode.encode()) for word in words)]
        payload = {**self.job.payload, "argv": argv, "orders": asdict(orders)}
        job = replace(
            self.job, target="ampcheck.scripts.on_rank:run", payload=payload, log_dir=logs
        )
        return trainings_in(self.launcher.run(job))

    def _crashed(self, failure: RankFailure, verdict: Verdict) -> Verdict:
        file = Path(self.orders.scratch, DESCRIPTION)
        left = json.loads(file.read_text()) if file.exists() else {"frame": {}}
        verdict.findings = [
            Finding(
                "run",
                failure.kind,
                _OUR_FRAMES.sub("", str(failure)),
                ranks=failure.ranks,
                facts=dict(failure.facts),
            )
        ]
        if line := left.get("not_updated"):
            message = (
                "the scaler stepped again before its update. Call scaler.update() after every "
                "scaler.step()"
            )
            verdict.findings.insert(
                0, mistakes.finding("loop/not-updated", message, line, left["step"])
            )
        features = {"unscale": left.get("calls_unscale"), "groups": left.get("has_groups")}
        return settle(verdict, nearest_case(left["frame"], features), self.settings)


_RUNS = {
    "script": "running the script, the first of up to 3 times",
    "fp32": "running it again with AMP off, at the same weights",
    "noisy": "running it a third time with noise, to learn how much rounding can explain",
}


def _difference(seen: Observed, reference: Observed | None) -> str:
    """Why the reference is none, if it did not see what the script saw."""
    if reference is None or len(reference.trace.steps) < (
        count := min(seen.note("saved"), len(seen.trace.steps))
    ):
        return "with AMP forced off, the script takes other steps"
    for ours, theirs in zip(seen.steps, reference.steps, strict=True):
        for step, (one, other) in enumerate(zip(ours[:count], theirs, strict=False)):
            if one.backwards != other.backwards or not _is_same_batch(one.batch, other.batch):
                return f"the rerun saw another batch at step {step}. {_HOW_TO_SEED}"
            if one.draws and one.random_state != other.random_state:
                return (
                    f"the rerun drew other dropout masks at step {step}. Give paddle.seed a "
                    "fixed seed"
                )
    return ""


def _is_same_batch(ours: Sequence[Sequence[float]], theirs: Sequence[Sequence[float]]) -> bool:
    if [*map(len, ours)] != [*map(len, theirs)]:
        return False
    for pair in zip(ours, theirs, strict=True):
        one, other = np.clip(np.nan_to_num(pair), -_LARGEST, _LARGEST)
        spread, size = np.linalg.norm(one - one.sum() / max(one.size, 1)), np.linalg.norm(one)
        if np.linalg.norm(one - other) > _SPREAD_SHARE * spread + _SIZE_SHARE * size:
            return False
    return True
