"""Gives one training of a script its verdict, with the suite's checks and the loop's own."""

import copy
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ampcheck import known_bugs
from ampcheck.cases.description import RunDescription, ScriptRun
from ampcheck.checks import updates
from ampcheck.checks.evidence import Evidence
from ampcheck.checks.outcome import conclude
from ampcheck.checks.review import review, run_checks
from ampcheck.checks.verdict import Finding, Verdict
from ampcheck.launch import paddle_build
from ampcheck.record.trace import Trace
from ampcheck.scripts import mistakes, scope, weights
from ampcheck.scripts.observed import Observed
from ampcheck.settings import Settings

OwnCheck = Callable[[Observed], mistakes.Findings]

MODEL = "script"
"""Its name in tolerances."""
OUR_BUG = "That is a bug in ampcheck, not in the script: please report it with the traceback"
_HARMLESS = ("slower", "limitation")


@dataclass(frozen=True)
class References:
    replay: Trace | None = None
    noisy: Sequence[Trace] = ()
    why_not: str = ""
    """Why there are none, and what would get them."""


def own_checks(seen: Observed) -> dict[str, OwnCheck]:
    """Those that only scripts get, from causes to their effects."""
    checks: dict[str, OwnCheck] = {"AMP is on": mistakes.check_amp}
    if seen.note("is_static"):
        checks["weights"] = weights.check_static
    else:
        checks["use of the scaler"] = mistakes.check_scaler
        checks["clearing"] = mistakes.check_gradients
        checks["parameters"] = mistakes.check_parameters
        checks["master weights"] = weights.check_master_weights
        if not seen.note("is_hybrid"):
            checks["placements"] = weights.check_placements
    if len(seen.steps) > 1 and not seen.note("is_hybrid"):
        checks["synchronisation"] = weights.check_synchronisation
    return checks


def has_mistake(seen: Observed) -> bool:
    """Whether the loop is so wrong that comparing it with fp32 would only repeat that."""
    checks = (*own_checks(seen).values(), mistakes.check_losses)
    with np.errstate(all="ignore"):
        return any(finding.check != "placements" for check in checks for finding in check(seen))


def evidence_of(seen: Observed, references: References, settings: Settings) -> Evidence:
    micro_batches = max(1, *(facts.backwards for facts in seen.steps[0]))
    run = replace(describe(seen.frame, _features(seen)), backward_passes=micro_batches)
    return Evidence(
        run=run,
        recipe=None,
        bounds=settings.tolerances.bounds(run.dtype, run.level, MODEL),
        trace=seen.trace,
        replay=references.replay,
        noisy=references.noisy,
        unavailable=dict.fromkeys(("replay", "noisy replay"), references.why_not),
    )


def judge(seen: Observed, evidence: Evidence, settings: Settings, blank: Verdict) -> Verdict:
    run, verdict = evidence.run, copy.deepcopy(blank)
    verdict.layout, verdict.precision = run.layout, run.precision
    verdict.features = run.feature_words
    own = own_checks(seen)
    with np.errstate(all="ignore"):
        verdict.findings += [finding for check in own.values() for finding in check(seen)]
    inapplicable = scope.inapplicable(seen)
    waived = scope.unobservable(seen) | inapplicable
    review(evidence, verdict, waived=waived | dict.fromkeys(own, "") | {"updates": ""})
    _check_updates(seen, evidence, verdict, waived.get("updates", ""))
    if evidence.replay:
        with np.errstate(all="ignore"):
            verdict.findings += mistakes.check_amp_stays_on(seen, evidence.replay)
    _check_losses(seen, verdict)
    verdict.checks_run = [*own, *verdict.checks_run]
    if seen.note("planted") and scope.PLANTED not in waived:
        verdict.checks_run.append(scope.PLANTED)
    verdict.not_checked = {
        name: reason
        for name, reason in verdict.not_checked.items()
        if name not in verdict.checks_run or reason
        if not reason.startswith("only for")
    }
    verdict.findings = [
        own_crash(finding.message) if finding.kind == "malformed" else _with_line(finding, seen)
        for finding in verdict.findings
    ]
    scope.add_gaps(verdict, inapplicable)
    verdict.notes += scope.notes(seen, evidence.replay)
    # It takes sequence parallelism to leave a gradient partial over the tensor-parallel axis.
    is_scattered = any(finding.facts.get("axis") == "tp" for finding in verdict.findings)
    return settle(verdict, replace(run, sp=is_scattered), settings)


def _check_updates(seen: Observed, evidence: Evidence, verdict: Verdict, waiver: str) -> None:
    """Up to the step at which the script first changes the weights by itself."""
    if waiver:
        verdict.not_checked["updates"] = waiver
        return
    if moved := seen.where("moved_weights"):
        gradients = {
            name: series.at([step for step in series.steps if step < moved[0][0]])
            for name, series in seen.trace.role("gradient").items()
        }
        trace = replace(seen.trace, tensors={**seen.trace.tensors, "gradient": gradients})
        evidence = replace(evidence, trace=trace)
    run_checks([updates.check], evidence, verdict)


def _check_losses(seen: Observed, verdict: Verdict) -> None:
    """A loss that is not finite comes after the faults of earlier steps, which may be its cause."""
    if not scope.has_losses(seen):
        verdict.losses = []
        return
    verdict.checks_run.append("finite losses")
    for finding in mistakes.check_losses(seen):
        earlier = [
            other
            for other in verdict.findings
            if not other.inconclusive and (other.step or 0) < (finding.step or 0)
        ]
        later = [other for other in verdict.findings if other not in earlier]
        verdict.findings = [*earlier, finding, *later]


def own_crash(details: str) -> Finding:
    message = f"ampcheck's own code crashed. {OUR_BUG}.\n{details.rstrip()}"
    return Finding("run", "internal-error", message, inconclusive=True)


def describe(frame: Mapping[str, Any], features: Mapping[Any, object]) -> ScriptRun:
    words = frozenset(word for word, is_used in features.items() if is_used)
    return ScriptRun(**frame, features=words)


def settle(verdict: Verdict, run: RunDescription, settings: Settings) -> Verdict:
    """A known bug that spoils a user's training is no less a failure for being known."""
    notes = list(verdict.notes)
    known_bugs.explain(verdict, run, paddle_build().version, (), settings.fixed_bugs)
    names = dict.fromkeys(finding.known_bug for finding in verdict.findings)
    bugs = [known_bugs.BUGS_BY_ID[name] for name in names if name]
    verdict.notes = [
        *(f"Known bug {bug.id}: {bug.title}. Workaround: {bug.workaround}" for bug in bugs),
        *notes,
    ]
    return conclude(verdict, is_excused=_is_harmless)


def _is_harmless(finding: Finding) -> bool:
    """No bug excuses a crash or missing evidence, since the training then goes unchecked."""
    if finding.known_bug is None or finding.inconclusive or finding.check == "run":
        return False
    return known_bugs.BUGS_BY_ID[finding.known_bug].severity in _HARMLESS


def _features(seen: Observed) -> dict[str, object]:
    rules = seen.trace.setup.rules.values()
    return {
        "static": seen.note("is_static"),
        "sgd": any(rule.kind == "sgd" for rule in rules),
        "clip": any(rule.clip for rule in rules),
        "groups": seen.note("has_groups"),
        "accum": any(facts.backwards > 1 for facts in seen.steps[0]),
        "overflow": seen.trace.overflow_steps,
        "unscale": seen.note("calls_unscale"),
        "minimize": seen.where("minimizes"),
        "nested": seen.frame["dtype"] == "fp16" and seen.where("scaler_gave_up"),
        "peek": seen.note("peek_line"),
    }


def _with_line(finding: Finding, seen: Observed) -> Finding:
    if "line" in finding.facts or finding.step is None:
        return finding
    steps = seen.steps[finding.ranks[0] if finding.ranks else 0]
    facts = steps[min(finding.step, len(steps) - 1)]
    is_early = finding.check in ("gradients", "accumulation", "loss") and facts.backward_line
    line = facts.backward_line if is_early else facts.line
    first, *rest = finding.message.split("\n")
    message = "\n".join([first + f" ({line})" * bool(line), *rest])
    return replace(finding, message=message, facts={**finding.facts, "line": line})
