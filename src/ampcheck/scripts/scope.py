"""Which checks apply to a script, and which of those lack their evidence.

A check that does not apply costs nothing. Any other that did not run is inconclusive.
"""

from collections.abc import Mapping, Sequence

import numpy as np

from ampcheck.checks.verdict import Finding, Verdict
from ampcheck.record.trace import Trace
from ampcheck.scripts import weights
from ampcheck.scripts.observed import Observed
from ampcheck.scripts.orders import OVERFLOW_STEP

PLANTED = "planted overflow"
AGAINST_FP32 = ("gradients", "systematic error", "forward loss")
_OF_THE_STEP = ("scaling", "scale schedule", "reduction", "updates", "stored weights")

Rows = Sequence[tuple[object, str, Sequence[str]]]
"""A condition, a reason, and the checks that it leaves out. The first reason for a check counts."""


def has_losses(seen: Observed) -> bool:
    return any(loss is not None for rank in seen.trace.ranks for loss in rank.losses)


def inapplicable(seen: Observed) -> dict[str, str]:
    """The checks that promise nothing about this script, each with the reason."""
    trace, scaler = seen.trace, seen.trace.setup.scaler
    counts = {facts.backwards for facts in seen.steps[0]}
    stepping = [facts for steps in seen.steps for facts in steps[:-1]]
    rows: Rows = [
        (True, "only each step's loss is compared; `ampcheck compare` judges curves", ["loss"]),
        (
            seen.frame["dtype"] == "fp32" and not _asks_for_amp(seen),
            "the script trains in fp32, and is its own reference",
            [*AGAINST_FP32, "layer dtypes"],
        ),
        (not has_losses(seen), "the backward pass starts from no loss", ["forward loss"]),
        (scaler is None, "there is no scaler to watch", [PLANTED]),
        (not seen.note("planted"), "give --overflow", [PLANTED]),
        (
            seen.note("is_dense") or seen.frame.get("dp", 1) == 1,
            "only for master gradients under auto-parallel's data parallelism",
            ["reduction dtype"],
        ),
        (weights.without_masters(seen), "the half weights have no master weights", ["dtypes"]),
        (
            seen.where("moved_weights"),
            "the script changes the weights between steps",
            ["stored weights"],
        ),
        (
            scaler and scaler.is_dynamic and any(len(f.update_lines) != 1 for f in stepping),
            "the scaler is not updated once for each step of this optimizer",
            ["scale schedule"],
        ),
        (
            not any(kind == "matmul" for rank in trace.ranks for _, kind, _, _ in rank.computed),
            "no Linear or convolution layer ran under auto_cast",
            ["layer dtypes"] * (not seen.note("is_static")),
        ),
        (
            max(counts) > 1
            and (seen.where("is_edited") or len(counts) > 1 or not trace.role("micro0")),
            "the micro-batches' gradients cannot be seen, vary in number, or are changed, so only "
            "their sum is compared",
            ["accumulation"],
        ),
    ]
    return _reasons(rows)


def unobservable(seen: Observed) -> dict[str, str]:
    """The checks that this script hides the evidence for, each with what would settle it."""
    trace = seen.trace
    has_stepped = any(any(rank.stepped) for rank in trace.ranks)
    has_moved = any(
        np.ptp(weight.values, axis=0).any()
        for weight in trace.role("weight").values()
        if weight.steps
    )
    rows: Rows = [
        (
            seen.note("is_static"),
            "a dist.to_static program shows only its weights, losses and ops. Check the same "
            "network in dygraph mode",
            ["dtypes", "layer dtypes", "placements", "clearing", *_OF_THE_STEP, *AGAINST_FP32],
        ),
        (
            has_moved and not has_stepped,
            "this optimizer updates the weights by means of its own. Check the script with one of "
            "paddle.optimizer's, unfused",
            [*_OF_THE_STEP, *AGAINST_FP32],
        ),
        (
            not trace.role("gradient"),
            "the optimizer received no gradient in the steps that are recorded",
            ["reduction", "updates", *AGAINST_FP32],
        ),
        (
            seen.note("is_hybrid"),
            "under fleet's hybrid parallelism, no tensor says how it is split or summed. Check the "
            "same network on one rank, under paddle.DataParallel or under auto-parallel",
            ["placements", "replicas", "reduction", "accumulation", *AGAINST_FP32],
        ),
        (
            seen.frame["dtype"] == "fp32" and _asks_for_amp(seen),
            "the script uses auto_cast or a scaler, and its first steps ran in fp32. Turn AMP on "
            "from the first step, around the network's forward pass",
            AGAINST_FP32,
        ),
        (
            weights.without_masters(seen),
            "the half weights have no master weights. Give the optimizer multi_precision=True",
            ["updates"],
        ),
        (
            seen.note("planted") and OVERFLOW_STEP not in trace.overflow_steps,
            "it never reached the optimizer. Do not replace gradients that are not finite",
            [PLANTED],
        ),
    ]
    return _reasons(rows)


def add_gaps(verdict: Verdict, inapplicable: Mapping[str, str]) -> None:
    """Add a finding for each reason why checks that apply did not run."""
    by_reason: dict[str, list[str]] = {}
    for name, reason in verdict.not_checked.items():
        if name not in inapplicable:
            by_reason.setdefault(reason, []).append(name)
    verdict.findings = [
        finding
        for finding in verdict.findings
        if finding.kind != "no-evidence" or finding.facts.get("check") not in verdict.not_checked
    ]
    for reason, names in by_reason.items():
        message = f"not checked: {', '.join(names)}: {reason}"
        verdict.findings.append(Finding("run", "no-evidence", message, inconclusive=True))


def notes(seen: Observed, replay: Trace | None) -> list[str]:
    """What a pass does not cover, though no check was left out."""
    steps = len(seen.trace.steps)
    if seen.frame["dtype"] == "fp32" and not _asks_for_amp(seen):
        return ["The script does not use AMP, so only its loop and its updates were checked."]
    if replay and (compared := seen.note("saved")) < steps:
        return [
            f"Gradients were compared at the first {compared} steps. Losses, skipped steps and the "
            f"loop were judged at all {steps}."
        ]
    return []


def _asks_for_amp(seen: Observed) -> bool:
    return bool(seen.where("auto_cast_line") or seen.where("scalings"))


def _reasons(rows: Rows) -> dict[str, str]:
    return {check: reason for holds, reason, checks in rows[::-1] if holds for check in checks}
