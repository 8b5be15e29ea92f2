"""Builds an op's verdict from the outcomes of its trials."""

import hashlib
from collections import Counter
from collections.abc import Sequence

from ampcheck.checks.outcome import conclude
from ampcheck.checks.verdict import Facts, Finding, OpResult, Verdict
from ampcheck.known_bugs.observed import UNSUPPORTED
from ampcheck.ops.excuses import Excuses
from ampcheck.ops.outcomes import TrialOutcome
from ampcheck.ops.property import TrialFailure
from ampcheck.ops.reproducer import reproducer
from ampcheck.ops.trials import PRECISIONS, OpTrial
from ampcheck.record.placements import format_placements

RESHARD = "distributed.reshard"
_CRASHES = ("raised", "died", "hung", "refused", "reference")
_WORST_FIRST: tuple[OpResult, ...] = ("wrong", "crashes", "unsupported", "right")


def name_of(op: str) -> str:
    return f"op-{op}"


def verdict_of(
    op: str,
    outcomes: Sequence[TrialOutcome],
    excuses: Excuses,
    gaps: Sequence[Finding] = (),
    unavailable: str = "",
) -> Verdict:
    """`gaps` report trials that should have run. `unavailable` says why others cannot run here."""
    verdict = Verdict(name_of(op), "pass", kind="op")
    groups: dict[tuple[str | None, str], list[tuple[OpTrial, TrialFailure]]] = {}
    by_precision: dict[str, set[OpResult]] = {}
    in_reshard: Counter[str] = Counter()
    for trial, fault, *_ in sorted(outcomes, key=lambda outcome: outcome.trial.size):
        known = excuses.bug_behind(trial, fault) if fault else None
        result = _result(trial, fault, excuses)
        bug = known.bug if known else None
        verdict.results[trial.name] = _described(trial, fault, result, bug, excuses)
        if known and not known.ops and op != RESHARD:  # any op would meet it
            in_reshard[known.bug] += 1
            continue
        by_precision.setdefault(trial.precision, set()).add(result)
        if fault:
            kind = UNSUPPORTED if result == "unsupported" else fault.kind
            groups.setdefault((bug, "" if bug else kind), []).append((trial, fault))
    verdict.by_precision = {
        precision: min(by_precision[precision], key=_WORST_FIRST.index)
        for precision in PRECISIONS
        if precision in by_precision
    }
    for (bug, kind), group in groups.items():
        if kind == UNSUPPORTED:
            verdict.notes.append(f"Unsupported in {_summary(group).partition('[Hint')[0].strip()}")
        else:
            verdict.findings.append(_finding(op, group, bug))
    verdict.findings += gaps
    verdict.notes += [
        f"{count} of its trials need a reshard that has the known bug {bug}."
        for bug, count in in_reshard.items()
    ]
    verdict.notes.append(f"{len(outcomes)} trials ran.")
    healthy = [outcome for outcome in outcomes if not outcome.fault]
    verdict.checks_run = ["op"] if healthy or verdict.findings else []
    verdict.usage = {"op": max((outcome.usage for outcome in healthy), default=0.0)}
    # Trials that meet a known bug may read out of bounds, so they are left out of the digest.
    repeatable = [
        outcome.digest
        for outcome in healthy
        if not any(sign.hits(outcome.trial.call) for sign in excuses.signs)
    ]
    verdict.digests["outputs and gradients"] = hashlib.sha256(b"".join(repeatable)).hexdigest()[:16]
    if not outcomes:
        return conclude(verdict, skip_reason=unavailable)
    if all(outcome.fault and outcome.fault.kind == "reference" for outcome in outcomes):
        return conclude(verdict, skip_reason="This Paddle or device lacks the op.")
    return conclude(verdict)


def _result(trial: OpTrial, fault: TrialFailure | None, excuses: Excuses) -> OpResult:
    if fault is None:
        return "right"
    if excuses.is_unsupported(trial, fault):
        return "unsupported"
    return "crashes" if fault.kind in _CRASHES else "wrong"


def _described(
    trial: OpTrial, fault: TrialFailure | None, result: OpResult, bug: str | None, excuses: Excuses
) -> str:
    """Return an entry of `Verdict.results`, which must be the same on every run."""
    for sign in excuses.signs if bug or not fault else ():
        can_vary = not fault or sign.is_fatal or sign.varies_in(fault.kind, fault.where)
        if (sign.is_fatal or sign.reads_stray_memory) and can_vary and sign.hits(trial.call):
            return f"varies {sign.bug}"
    if fault is None:
        return result
    return f"{result} {bug}: {fault.fingerprint}" if bug else f"{result}: {fault.fingerprint}"


def _finding(op: str, group: Sequence[tuple[OpTrial, TrialFailure]], bug: str | None) -> Finding:
    trial, fault = group[0]
    facts: Facts = {"op": op, "call": str(trial.call), "trials": len(group)}
    facts |= {"precision": trial.precision, "pass": fault.where}
    facts |= {"exception": fault.exception} if fault.exception else {}
    message = f"{_summary(group)}\n\n{reproducer(trial, fault)}"
    is_empty = fault.kind == "empty"
    return Finding("op", fault.kind, message, known_bug=bug, facts=facts, inconclusive=is_empty)


def _summary(group: Sequence[tuple[OpTrial, TrialFailure]]) -> str:
    trial, fault = group[0]
    gradient = ["R" if word == "=" else word for word in trial.call.gradient]
    given = f", given a gradient as {format_placements(gradient)}" if gradient else ""
    count = f"{len(group)} trials, of which the smallest is" if group[1:] else "one trial,"
    return f"{count} {trial.call} in {trial.precision}{given}: {fault.message}"
