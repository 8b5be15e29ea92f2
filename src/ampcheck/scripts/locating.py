"""Reruns a script that failed, to find the op at which it first goes wrong."""

from dataclasses import replace
from pathlib import Path

from ampcheck.cases.orders import AuditOrders
from ampcheck.checks.verdict import Culprit, Verdict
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
    for finding in verdict.findings[:1]:
        if finding.code == "updates/rounded-away":  # it names the op and the line already
            layer, line = str(finding.parameter).rpartition(".")[0], str(finding.facts["line"])
            verdict.culprit = Culprit(
                "precision", "update", "update", layer, "", line, finding.step or 0,
                finding.ranks[0], notes.run.dtype,
            )  # fmt: skip
    folder = Path(first.scratch, "audit")
    folder.mkdir(exist_ok=True)
    try:
        for orders in culprits.audits(verdict, notes.run.dtype, folder):
            purpose = f"running it to step {orders.step}, to compare each op there with fp32"
            launcher.run("culprit", purpose, _with_audit(first, orders, notes))
            audit = culprits.read(orders)
            # What fails in fp32 at the same weights needs no further run.
            is_open = audit.culprit and (audit.culprit.is_amp or not audit.culprit.op)
            fp32_fails = bool(is_open) and not orders.is_finite and _fails_in_fp32(launcher, first)
            culprits.report(verdict, audit, fp32_fails)
            if verdict.culprit:
                return
    except RankFailure as failure:
        verdict.notes.append(f"The search for the op at fault failed: {failure.summary}.")


def _with_audit(first: ScriptOrders, orders: AuditOrders, notes: TrainingNotes) -> ScriptOrders:
    """The audit begins where the training's previous step ended, so that it sees the batch made."""
    ends = [0, *(facts.position + 1 for facts in notes.steps), first.steps]
    step = min(orders.step, len(notes.steps))
    return replace(
        first, mode="outputs", steps=ends[step + 1], audit=orders, audit_after=ends[step]
    )


def _fails_in_fp32(launcher: ScriptLauncher, first: ScriptOrders) -> bool:
    """A run that diverges overflows fp16 some steps before it overflows fp32."""
    orders = replace(first, mode="fp32", has_own_weights=True, plants_overflow=False)
    try:
        trainings = launcher.run("fp32-alone", "training it in fp32, to see if that fails", orders)
    except RankFailure:  # the script needs AMP, which says nothing about its numbers
        return False
    return any(
        observed.trace.overflow_steps or any(mistakes.check_losses(observed))
        for observed in (trainings or {}).values()
    )
