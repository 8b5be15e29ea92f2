"""Runs a script, and gives each of its trainings a verdict."""

import os
import time
import traceback
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from ampcheck import codec
from ampcheck.cases.description import ScriptRun
from ampcheck.checks.outcome import conclude
from ampcheck.checks.verdict import Finding, Verdict
from ampcheck.errors import AmpcheckError
from ampcheck.launch import RankFailure
from ampcheck.running.judging import conclude_with_known_bugs, judge
from ampcheck.running.op_warnings import notes_in
from ampcheck.scripts import mistakes, scope
from ampcheck.scripts.judging import TrainingReview, own_crash, script_crash
from ampcheck.scripts.launching import ScriptLauncher, is_own_crash
from ampcheck.scripts.locating import locate
from ampcheck.scripts.notes import TrainingNotes
from ampcheck.scripts.observed import Observed
from ampcheck.scripts.orders import EARLY_NOTES, OP_CALLS, ScriptOrders
from ampcheck.scripts.reruns import Reruns
from ampcheck.scripts.script_references import ScriptReferences
from ampcheck.settings import Settings

_OWN_ERRORS = (ArithmeticError, AssertionError, AttributeError, LookupError, TypeError, ValueError)


@dataclass
class ScriptCheck:
    launcher: ScriptLauncher
    orders: ScriptOrders
    settings: Settings
    command: str

    def verdicts(self) -> Iterator[Verdict]:
        """Yield a verdict for each optimizer that stepped, or one for the script if none did."""
        started = time.monotonic()
        for index, verdict in enumerate(self._verdicts()):
            if index == 0:
                calls = Path(self.orders.scratch, OP_CALLS)
                verdict.notes[:0] = notes_in(calls, self.settings.fixed_bugs)
            verdict.seconds, started = time.monotonic() - started, time.monotonic()
            yield verdict

    def _verdicts(self) -> Iterator[Verdict]:
        try:
            trainings = self.launcher.run("script", "running the script", self.orders)
            if trainings is None:
                message = "the ranks did not all step the same optimizers equally often"
                yield conclude(self._blank(Finding("run", "ranks-differ", message)))
            elif not trainings:
                yield self._located(
                    conclude(self._blank(self._why_no_steps())), self._early_notes()
                )
            else:
                yield from self._judge(trainings)
        except RankFailure as failure:
            yield self._crashed(failure)
        except AmpcheckError:  # a usage error is also a ValueError
            raise
        except _OWN_ERRORS:
            yield conclude(self._blank(own_crash(traceback.format_exc())))

    def _judge(self, trainings: dict[int, Observed]) -> Iterator[Verdict]:
        reviews = {
            number: TrainingReview(observed, scope.is_fp32_helper(observed, trainings))
            for number, observed in trainings.items()
        }
        reasons = {number: review.why_no_references() for number, review in reviews.items()}
        unusable = {number: reason for number, reason in reasons.items() if reason}
        reruns = Reruns(self.launcher, self.orders, trainings, unusable)
        for position, (number, review) in enumerate(reviews.items(), 1):
            run, blank = review.run, self._blank()
            blank.case += f"#{position}" * (len(reviews) > 1)
            bounds = self.settings.tolerances.bounds(run.dtype, run.level, run.model)
            references = ScriptReferences(run, trainings[number].trace, bounds, reruns, number)
            verdict = judge(references, review, blank, (), self.settings.fixed_bugs)
            yield self._located(verdict, replace(trainings[number].notes, run=run))

    def _located(self, verdict: Verdict, notes: TrainingNotes) -> Verdict:
        locate(self.launcher, self.orders, notes, verdict)
        return verdict

    def _why_no_steps(self) -> Finding:
        if dropped := self._early_notes().dropped_losses:
            return mistakes.dropped_loss_finding(dropped, [0])
        message = (
            "the script ended without stepping an optimizer, so nothing was checked. Give it "
            "arguments with which it trains, in this process"
        )
        return Finding("run", "no-steps", message, inconclusive=True)

    def _crashed(self, failure: RankFailure) -> Verdict:
        if is_own_crash(failure):
            return conclude(self._blank(own_crash(failure.details)))
        notes = self._early_notes()
        findings = [script_crash(failure)]
        if line := notes.not_updated_line:
            message = (
                "the scaler stepped again before its update. Call scaler.update() after every "
                "scaler.step()"
            )
            findings[:0] = [mistakes.finding("loop/not-updated", message, line, len(notes.steps))]
        if notes.dropped_losses:
            findings[:0] = [mistakes.dropped_loss_finding(notes.dropped_losses, failure.ranks)]
        verdict = self._blank(*findings)
        conclude_with_known_bugs(verdict, notes.run, (), self.settings.fixed_bugs)
        return self._located(verdict, notes)

    def _early_notes(self) -> TrainingNotes:
        if not (file := Path(self.orders.scratch, EARLY_NOTES)).exists():
            return TrainingNotes()
        return codec.convert(codec.decode(file.read_bytes()), TrainingNotes)

    def _blank(self, *findings: Finding) -> Verdict:
        script = os.path.basename(self.launcher.payload["argv"][0])
        return Verdict(
            script.decode(errors="replace"),
            "inconclusive",
            ScriptRun().model,
            findings=list(findings),
            command=self.command,
            log_dir=str(self.launcher.logs),
            kind="script",
        )
