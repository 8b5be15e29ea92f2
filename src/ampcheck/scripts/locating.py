"""Reruns a script that failed, to find the op at which it first goes wrong."""

from dataclasses import replace
from pathlib import Path

from ampcheck.cases.orders import AuditOrders
from ampcheck.checks.verdict import Verdict
from ampcheck.launch import RankFailure
from ampcheck.running import culprits
from ampcheck.scripts import mistakes
from ampcheck.scripts.launching import ScriptLauncher
from ampcheck.scripts.notes import TrainingNotes
from ampcheck.scripts.orders import ScriptOrders


def locate(
    launcher: ScriptLauncher, first: ScriptOrders, notes: TrainingNotes, verdict: Verdict
) -> None:
    """Add the culprit to the verdict of the training in `notes`, if an op can be one."""
    if notes.run.has("static"):
        return
    verdict.culprit = culprits.evident(verdict, notes.run.dtype)
    folder = Path(first.scratch, "audit")
    folder.mkdir(exist_ok=True)
    for orders in culprits.audits(verdict, notes.run.dtype, folder):
        purpose = f"running it to step {orders.step}, to compare each op there with fp32"
        try:
            launcher.run("culprit", purpose, _with_audit(first, orders, notes))
        except RankFailure as failure:
            if not any(folder.iterdir()):
                verdict.notes.append(f"The search for the op at fault failed: {failure.summary}.")
                return
        audit = culprits.read(orders)
        # Before any update, and for an op that fails in fp32 too, the audit has the whole answer.
        is_stuck = any(f.code == "scaling/stuck" and f.step == 0 for f in verdict.findings)
        culprit, has_trained = audit.culprit, orders.step > 0 and not is_stuck
        is_open = culprit is not None and (not culprit.op or (culprit.is_amp and has_trained))
        fp32_fails = is_open and not orders.is_finite and _fails_in_fp32(launcher, first, notes)
        culprits.report(verdict, audit, fp32_fails)
        if verdict.culprit:
            return


def _with_audit(first: ScriptOrders, orders: AuditOrders, notes: TrainingNotes) -> ScriptOrders:
    """The audit begins where the training's previous step ended, so that it sees the batch made."""
    ends = {step: facts.position + 1 for step, facts in enumerate(notes.steps)}
    ends[-1] = max(ends.get(0, 0) - 1 - len(notes.alternates_with), 0)
    start, stop = ends.get(orders.step - 1, orders.step), ends.get(orders.step, first.steps)
    return replace(first, mode="outputs", steps=stop, audit=orders, audit_after=start)


def _fails_in_fp32(launcher: ScriptLauncher, first: ScriptOrders, notes: TrainingNotes) -> bool:
    """A run that diverges overflows fp16 some steps before it overflows fp32."""
    orders = replace(first, mode="fp32", has_own_weights=True, plants_overflow=False)
    try:
        trainings = launcher.run("fp32-alone", "training it in fp32, to see if that fails", orders)
    except RankFailure:  # the script needs AMP, which says nothing about its numbers
        return False
    if not (observed := (trainings or {}).get(notes.number)):
        return False
    return bool(observed.trace.overflow_steps) or any(mistakes.check_losses(observed))
