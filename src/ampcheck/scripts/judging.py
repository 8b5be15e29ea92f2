"""Gives one training of a script its verdict, with the suite's checks and the loop's own."""

import copy
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ampcheck import known_bugs
from ampcheck.cases.case import Case
from ampcheck.checks.evidence import Evidence, Intent
from ampcheck.checks.review import review
from ampcheck.checks.verdict import Finding, Verdict
from ampcheck.launch import paddle_build
from ampcheck.record.trace import Trace
from ampcheck.scripts import mistakes, weights
from ampcheck.scripts.observed import Observed
from ampcheck.settings import Settings

OwnCheck = Callable[[Observed], mistakes.Findings]

MODEL = "script"
"""Its name in tolerances."""
PLANTED = "planted overflow"
_AGAINST_FP32 = ("gradients", "systematic error", "forward loss")
_HARMLESS = ("slower", "limitation")


@dataclass(frozen=True)
class References:
    replay: Trace | None = None
    noisy: Sequence[Trace] = ()
    why_not: str = ""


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


def judge(seen: Observed, references: References, settings: Settings, blank: Verdict) -> Verdict:
    frame, case = seen.frame, nearest_case(seen.frame, _features(seen))
    verdict = copy.deepcopy(blank)
    verdict.layout, verdict.precision = case.layout, case.precision
    verdict.features = case.feature_words
    own = own_checks(seen)
    with np.errstate(all="ignore"):
        verdict.findings += [finding for check in own.values() for finding in check(seen)]
    counts = {facts.backwards for facts in seen.steps[0]}
    intent = Intent(case.dtype, case.level, case.mastergrad, case.zero, max(*counts, 1))
    bounds = settings.tolerances.bounds(frame["dtype"], frame["level"], MODEL)
    unavailable = dict.fromkeys(
        (
            "replay",
            "noisy replay",
        ),
        references.why_not,
    )
    unavailable["losses"] = references.why_not or "the backward pass starts from no one number"
    evidence = Evidence(
        None, None, bounds, seen.trace, replay=references.replay, noisy=references.noisy,
        script_intent=intent, unavailable=unavailable,
    )  # fmt: skip
    review(evidence, verdict, waived=dict.fromkeys(own, "") | _waived(seen, len(counts) == 1))
    verdict.checks_run = [*own, *verdict.checks_run]
    verdict.not_checked = {
        name: reason
        for name, reason in verdict.not_checked.items()
        if name not in own and not reason.startswith("only for")
    }
    if seen.note("planted"):
        verdict.checks_run.append(PLANTED)
    else:
        has_scaler = seen.trace.setup.scaler is not None
        verdict.not_checked[PLANTED] = (
            "give --overflow" if has_scaler else "there is no scaler to watch"
        )
    if np.isnan(verdict.losses).all() and not seen.trace.overflow_steps:
        verdict.losses = []  # the backward pass started from no single number
    verdict.findings = [_with_line(finding, seen) for finding in verdict.findings]
    # It takes sequence parallelism to leave a gradient partial over the tensor-parallel axis.
    is_scattered = any(finding.facts.get("axis") == "tp" for finding in verdict.findings)
    return settle(verdict, replace(case, sp=is_scattered), settings)


def nearest_case(frame: Mapping[str, Any], features: Mapping[Any, object]) -> Case:
    """Known bugs are told in terms of cases."""
    words = frozenset(word for word, is_used in features.items() if is_used)
    return Case(MODEL, **frame, features=words)


def settle(verdict: Verdict, case: Case, settings: Settings) -> Verdict:
    """A known bug that spoils a user's training is no less a failure for being known."""
    failure, notes = verdict.verdict, list(verdict.notes)
    known_bugs.explain(verdict, case, paddle_build().version, (), settings.fixed_bugs)
    names = dict.fromkeys(finding.known_bug for finding in verdict.findings)
    bugs = [known_bugs.BUGS_BY_ID[name] for name in names if name]
    verdict.notes = [
        *(f"Known bug {bug.id}: {bug.title}. Workaround: {bug.workaround}" for bug in bugs),
        *notes,
    ]
    if not verdict.findings:
        verdict.verdict = "pass"
    elif None in names or any(bug.severity not in _HARMLESS for bug in bugs):
        verdict.verdict = failure
    return verdict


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


def _waived(seen: Observed, has_even_steps: bool) -> dict[str, str]:
    """The suite's checks that cannot speak about this script, each with the reason."""
    trace = seen.trace
    if seen.note("is_static"):
        reason = "a dist.to_static program shows only its weights, losses and ops"
        unseen = ("dtypes", "layer dtypes", "scaling", "reduction", "updates", "stored weights")
        return dict.fromkeys((*unseen, "placements", "clearing", "loss", *_AGAINST_FP32), reason)
    has_moved = any(
        np.ptp(one.values, axis=0).any() for one in trace.role("weight").values() if one.steps
    )
    stepping = [facts for steps in seen.steps for facts in steps[:-1]]
    rows: list[tuple[object, str, tuple[str, ...]]] = [
        (True, "no fp32 run goes its own way; `ampcheck compare` judges whole curves", ("loss",)),
        (
            has_moved and not any(any(rank.stepped) for rank in trace.ranks),
            "this optimizer updates the weights by means of its own",
            ("scaling", "scale schedule", "reduction", "updates", "stored weights", *_AGAINST_FP32),
        ),
        (
            not trace.role("gradient"),
            "the optimizer received no gradient",
            ("reduction", "updates", *_AGAINST_FP32),
        ),
        (
            seen.note("is_hybrid"),
            "under fleet's hybrid parallelism, no tensor says how it is split or summed",
            (
                "placements",
                "replicas",
                "reduction",
                "reduction dtype",
                "accumulation",
                *_AGAINST_FP32,
            ),
        ),
        (
            seen.note("is_dense") or seen.frame["dp"] == 1,
            "only for master gradients under auto-parallel's data parallelism",
            ("reduction dtype",),
        ),
        (
            weights.without_masters(seen),
            "the half weights have no master weights",
            ("dtypes", "updates"),
        ),
        (
            seen.where("moved_weights"),
            "the script changes the weights between steps",
            ("updates", "stored weights"),
        ),
        (
            trace.setup.scaler
            and any(len(facts.update_lines) != 1 for facts in stepping)
            and trace.setup.scaler.is_dynamic,
            "the scaler is not updated once for each step of this optimizer",
            ("scale schedule",),
        ),
        (
            not any(kind == "matmul" for rank in trace.ranks for _, kind, _, _ in rank.computed),
            "no Linear or convolution layer ran under auto_cast",
            ("layer dtypes",),
        ),
        (
            max(facts.backwards for facts in seen.steps[0]) > 1
            and (seen.where("is_edited") or not has_even_steps or not trace.role("micro0")),
            "the micro-batches' gradients cannot be seen, vary in number, or are changed",
            ("accumulation",),
        ),
    ]
    return {check: reason for holds, reason, checks in rows[::-1] if holds for check in checks}


def _with_line(finding: Finding, seen: Observed) -> Finding:
    if "line" in finding.facts:
        return finding
    steps = seen.steps[finding.ranks[0] if finding.ranks else 0]
    facts = steps[min(finding.step or 0, len(steps) - 1)]
    is_early = finding.check in ("gradients", "accumulation", "loss") and facts.backward_line
    line = facts.backward_line if is_early else facts.line
    first, *rest = finding.message.split("\n")
    message = "\n".join([first + f" ({line})" * bool(line), *rest])
    return replace(finding, message=message, facts={**finding.facts, "line": line})
