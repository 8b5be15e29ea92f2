"""Runs a script as it is, and then as its own fp32 references."""

import json
import os
import re
import time
import traceback
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np

from ampcheck.cases.orders import NoiseOrders
from ampcheck.checks.outcome import conclude
from ampcheck.checks.verdict import Finding, Verdict
from ampcheck.launch import Job, Launcher, RankFailure
from ampcheck.record.trace import Trace
from ampcheck.running.looks import with_reruns
from ampcheck.running.op_warnings import notes_in
from ampcheck.scripts import mistakes, scope
from ampcheck.scripts.judging import (
    MODEL,
    OUR_BUG,
    References,
    describe,
    evidence_of,
    has_mistake,
    judge,
    own_crash,
    settle,
)
from ampcheck.scripts.observed import Observed, trainings_in
from ampcheck.scripts.orders import DESCRIPTION, OP_CALLS, OWN_CRASH, Orders
from ampcheck.settings import Settings

_RUNS = {
    "script": "running the script",
    "fp32": "running it again with AMP off, at the same weights",
    "noisy": "running it a third time with noise, to learn how much rounding can explain",
    "closer": "running it with stronger noise, to tell a fault from a rare effect of rounding",
}
_HOW_TO_SEED = (
    "ampcheck repeats seeds, DataLoader batches and paddle.to_tensor data. Make the script's other "
    "inputs the same in every run. If it leaves out batches whose loss is not finite, it may do so "
    "only under AMP: check it without that guard"
)
_OWN_ERRORS = (ArithmeticError, AssertionError, AttributeError, LookupError, TypeError, ValueError)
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
    _looks: int = 0
    """How many closer looks have begun. They follow all other runs."""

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
            verdicts = [self._crashed(failure, blank)]
        except _OWN_ERRORS:
            verdicts = [conclude(replace(blank, findings=[own_crash(traceback.format_exc())]))]
        for verdict in verdicts:
            verdict.seconds = (time.monotonic() - started) / len(verdicts)
        calls = Path(self.orders.scratch, OP_CALLS)
        verdicts[0].notes = [*notes_in(calls, self.settings.fixed_bugs), *verdicts[0].notes]
        return verdicts

    def _judge(self, trainings: dict[int, Observed] | None, blank: Verdict) -> list[Verdict]:
        if trainings is None:
            message = "the ranks did not all step the same optimizers equally often"
            return [conclude(replace(blank, findings=[Finding("run", "ranks-differ", message)]))]
        if not trainings:
            message = (
                "the script ended without stepping an optimizer, so nothing was checked. Give it "
                "arguments with which it trains, in this process"
            )
            finding = Finding("run", "no-steps", message, inconclusive=True)
            return [conclude(replace(blank, findings=[finding]))]
        references = {n: References(why_not=_why_no_reference(s)) for n, s in trainings.items()}
        if wanted := {n: seen for n, seen in trainings.items() if not references[n].why_not}:
            references |= self._references(wanted, trainings)
        verdicts = []
        for number, seen in trainings.items():
            evidence = evidence_of(seen, references[number], self.settings)
            if evidence.replay:
                evidence = with_reruns(evidence, partial(self._look_closer, number, trainings))
            verdicts.append(judge(seen, evidence, self.settings, blank))
        for index, verdict in enumerate(verdicts if len(verdicts) > 1 else (), 1):
            verdict.case += f"#{index}"
        return verdicts

    def _references(
        self, wanted: dict[int, Observed], every: dict[int, Observed]
    ) -> dict[int, References]:
        orders = self._rerun_orders(every)
        plain = self._rerun(orders, wanted)
        usable = {n: wanted[n] for n, run in plain.items() if isinstance(run, Trace)}
        noisy = self._rerun(replace(orders, mode="noisy"), usable) if usable else {}
        references = {}
        for number, replay in plain.items():
            if isinstance(replay, str):
                references[number] = References(why_not=replay)
            elif isinstance(run := noisy[number], str):
                references[number] = References(why_not=run)
            else:
                references[number] = References(replay, [run])
        return references

    def _look_closer(
        self, number: int, every: dict[int, Observed], noise: NoiseOrders, steps: int
    ) -> Trace | None:
        self._looks += 1
        orders = replace(self._rerun_orders(every), mode="noisy", closer=noise)
        if len(every) == 1:
            orders = replace(orders, steps=steps)
        run = self._rerun(orders, {number: every[number]})[number]
        if isinstance(run, Trace):
            return run
        self.notify(run)
        return None

    def _rerun_orders(self, every: dict[int, Observed]) -> Orders:
        steps = sum(len(seen.trace.steps) for seen in every.values())
        if len(every) == 1:  # beyond the weights that were saved, there is nothing to compare
            steps = min(steps, *(seen.note("saved") for seen in every.values()))
        return replace(self.orders, mode="fp32", steps=steps, plants_overflow=False)

    def _rerun(self, orders: Orders, wanted: dict[int, Observed]) -> dict[int, Trace | str]:
        """Return each training's reference, or why the rerun cannot be used."""
        dtypes = {number: seen.frame["dtype"] for number, seen in wanted.items()}
        logs = self._logs(orders)
        try:
            runs = self._run(replace(orders, half_dtypes=dtypes)) or {}
        except RankFailure as failure:
            reason = f"the {logs.name} run failed: {failure.summary}. See {logs}"
            if _is_ours(failure):
                reason += f". {OUR_BUG}"
            elif orders.mode == "fp32":
                reason += ". The script must also run with AMP forced off"
            return dict.fromkeys(wanted, reason)
        reasons = {n: _difference(seen, runs.get(n), orders.steps) for n, seen in wanted.items()}
        return {
            number: f"the {logs.name} run {reason}" if reason else runs[number].trace
            for number, reason in reasons.items()
        }

    def _logs(self, orders: Orders) -> Path:
        assert self.job.log_dir
        return self.job.log_dir / (f"closer{self._looks}" if self._looks else orders.mode)

    def _run(self, orders: Orders) -> dict[int, Observed] | None:
        logs = self._logs(orders)
        self.notify(f"{_RUNS['closer' if self._looks else orders.mode]}; its output goes to {logs}")
        script, *words = self.job.payload["argv"]
        argv = [script, *(word.replace(b"{run}", logs.name.encode()) for word in words)]
        payload = {**self.job.payload, "argv": argv, "orders": asdict(orders)}
        job = replace(
            self.job,
            target="ampcheck.scripts.on_rank:run",
            payload=payload,
            log_dir=logs,
            writes_only=[orders.scratch],
        )
        return trainings_in(self.launcher.run(job))

    def _crashed(self, failure: RankFailure, verdict: Verdict) -> Verdict:
        if _is_ours(failure):
            return conclude(replace(verdict, findings=[own_crash(failure.details)]))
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
        return settle(verdict, describe(left["frame"], features), self.settings)


def _is_ours(failure: RankFailure) -> bool:
    return failure.facts.get("exception") == OWN_CRASH


def _why_no_reference(seen: Observed) -> str:
    """Return why the script is not rerun for this training, or ""."""
    if reason := (scope.unobservable(seen) | scope.inapplicable(seen)).get("gradients"):
        return reason
    if has_mistake(seen):
        return "the fp32 references wait until the faults above are fixed"
    if seen.note("began_late"):
        return (
            "the forward pass calls no nn.Layer, before which to put in the weights. Call the "
            "network as network(x), not as network.forward(x)"
        )
    return ""


def _difference(seen: Observed, reference: Observed | None, steps: int) -> str:
    """Return what the rerun did differently, and the cure, or ""."""
    count = min(seen.note("saved"), len(seen.trace.steps), steps)
    if reference is None or len(reference.trace.steps) < count:
        return "took other steps. The script must take the same steps with AMP forced off"
    for ours, theirs in zip(seen.steps, reference.steps, strict=True):
        for step, (first, again) in enumerate(zip(ours[:count], theirs, strict=False)):
            if first.backwards != again.backwards or not _is_same_batch(first.batch, again.batch):
                return f"saw another batch at step {step}. {_HOW_TO_SEED}"
            if first.draws and first.random_state != again.random_state:
                return f"drew other dropout masks at step {step}. Turn dropout off for this check"
    return ""


def _is_same_batch(ours: Sequence[Sequence[float]], theirs: Sequence[Sequence[float]]) -> bool:
    if [*map(len, ours)] != [*map(len, theirs)]:
        return False
    for pair in zip(ours, theirs, strict=True):
        first, again = np.clip(np.nan_to_num(pair), -_LARGEST, _LARGEST)
        spread, size = (
            np.linalg.norm(first - first.sum() / max(first.size, 1)),
            np.linalg.norm(first),
        )
        if np.linalg.norm(first - again) > _SPREAD_SHARE * spread + _SIZE_SHARE * size:
            return False
    return True
