"""An op's verdict, from the outcomes of its trials."""

import hashlib
from collections import Counter
from collections.abc import Sequence

from ampcheck.checks.verdict import Finding, OpResult, Verdict
from ampcheck.known_bugs.ops import OpSign
from ampcheck.ops.launches import Outcome
from ampcheck.ops.property import Fault
from ampcheck.ops.reproducer import reproducer
from ampcheck.ops.trials import PRECISIONS, Trial
from ampcheck.record.op_calls import listed

Signs = Sequence[tuple[str, OpSign]]
"""Each with the id of its bug."""

RESHARD = "distributed.reshard"
_CRASHES = ("raised", "died", "hung")
_WORST_FIRST: tuple[OpResult, ...] = ("wrong", "crashes", "unsupported", "right")
# What an op that this Paddle or this device lacks raises on one rank.
_ABSENT = ("AttributeError", "(NotFound)", "only supports GPU", "unexpected keyword argument")


def name_of(op: str) -> str:
    return f"op-{op}"


def bug_behind(outcome: Outcome, signs: Signs) -> tuple[str, OpSign] | None:
    if (fault := outcome.fault) is None or fault.kind in ("refused", "reference"):
        return None
    call = outcome.trial.call
    return next((pair for pair in signs if pair[1].explains(call, fault.kind, fault.where)), None)


def verdict_of(op: str, outcomes: Sequence[Outcome], signs: Signs) -> Verdict:
    verdict = Verdict(name_of(op), "pass", kind="op", checks_run=["op"])
    groups: dict[tuple[str | None, str], list[tuple[Trial, Fault]]] = {}
    results: dict[str, set[OpResult]] = {}
    in_reshard: Counter[str] = Counter()
    runs_somewhere = {
        o.trial.sample for o in outcomes if not o.fault or o.fault.kind != "reference"
    }
    for outcome in sorted(outcomes, key=lambda outcome: outcome.trial.size):
        trial, fault, known = outcome.trial, outcome.fault, bug_behind(outcome, signs)
        if known and not known[1].ops and op != RESHARD:  # any op would meet it
            in_reshard[known[0]] += 1
            continue
        kind = fault.kind if fault else ""
        if fault and kind == "reference":
            is_absent = any(words in fault.message for words in _ABSENT)
            kind = "absent" if is_absent or trial.sample in runs_somewhere else kind
        results.setdefault(trial.precision, set()).add(_result(kind))
        if fault:
            key = (known[0], "") if known else (None, kind)
            groups.setdefault(key, []).append((trial, fault))
    verdict.by_precision = {
        precision: min(results[precision], key=_WORST_FIRST.index)
        for precision in PRECISIONS
        if precision in results
    }
    for (bug, kind), group in groups.items():
        if kind in ("refused", "absent"):
            verdict.notes.append(f"Unsupported in {_summary(group).partition('[Hint')[0].strip()}")
        else:
            verdict.findings.append(_finding(op, group, bug))
    if verdict.findings:
        verdict.verdict = "known-bug" if all(f.known_bug for f in verdict.findings) else "fail"
    elif not runs_somewhere:
        verdict.verdict = "skip"
    verdict.notes += [
        f"{count} of its trials need a reshard that has the known bug {bug}."
        for bug, count in in_reshard.items()
    ]
    verdict.notes.append(f"{len(outcomes)} trials ran.")
    healthy = [outcome for outcome in outcomes if not outcome.fault]
    verdict.usage = {"op": max((outcome.usage for outcome in healthy), default=0.0)}
    # Where a rule is wrong a kernel may read memory that is not its own, which does not repeat.
    sure = [o.digest for o in healthy if not any(sign.hits(o.trial.call) for _, sign in signs)]
    verdict.digests = {"outputs and gradients": hashlib.sha256(b"".join(sure)).hexdigest()[:16]}
    return verdict


def _result(kind: str) -> OpResult:
    if kind in ("refused", "absent"):
        return "unsupported"
    return "crashes" if kind in (*_CRASHES, "reference") else "wrong" if kind else "right"


def _finding(op: str, group: Sequence[tuple[Trial, Fault]], bug: str | None) -> Finding:
    trial, fault = group[0]
    facts: dict[str, str | float | int] = {"op": op, "call": str(trial.call), "trials": len(group)}
    facts |= {"precision": trial.precision, "pass": fault.where}
    facts |= {"exception": fault.exception} if fault.exception else {}
    message = f"{_summary(group)}\n\n{reproducer(trial, fault)}"
    return Finding("op", fault.kind, message, known_bug=bug, facts=facts)


def _summary(group: Sequence[tuple[Trial, Fault]]) -> str:
    trial, fault = group[0]
    gradient = ["R" if word == "=" else word for word in trial.call.gradient]
    given = f", given a gradient as {listed(gradient)}" if gradient else ""
    count = f"{len(group)} trials, of which the smallest is" if group[1:] else "one trial,"
    return f"{count} {trial.call} in {trial.precision}{given}: {fault.message}"
