"""Decides which checks apply to a script, and which of those lack their evidence.

A check that does not apply has no effect on the verdict. Any other check that did not run makes the
verdict inconclusive.
"""

from collections.abc import Mapping, Sequence

import numpy as np

from ampcheck.checks.verdict import Finding, Verdict
from ampcheck.scripts import weights
from ampcheck.scripts.observed import Observed
from ampcheck.scripts.orders import OVERFLOW_STEP, UPDATE_STEPS

PLANTED = "planted overflow"
AGAINST_FP32 = ("gradients", "systematic error", "forward loss")
_STEP_CHECKS = ("scaling", "scale schedule", "reduction", "updates", "stored weights")

Rows = Sequence[tuple[object, str, Sequence[str]]]
"""A condition, a reason, and the checks that it leaves out. The first reason for a check counts."""


def has_losses(observed: Observed) -> bool:
    return any(loss is not None for rank in observed.trace.ranks for loss in rank.losses)


def is_fp32_helper(observed: Observed, trainings: Mapping[int, Observed]) -> bool:
    """Return whether this is an fp32 network that trains in turns with one under AMP."""
    others = (trainings[number] for number in observed.notes.alternates_with)
    return observed.run.dtype == "fp32" and any(other.run.dtype != "fp32" for other in others)


def inapplicable(observed: Observed, is_helper: bool) -> dict[str, str]:
    """Return the checks that do not apply to this training, each with the reason."""
    trace, scaler = observed.trace, observed.trace.setup.scaler
    counts = {facts.backwards for facts in observed.steps[0]}
    stepping = [facts for steps in observed.steps for facts in steps[:-1]]
    rows: Rows = [
        (True, "only each step's loss is compared; `ampcheck compare` judges curves", ["loss"]),
        (
            is_helper,
            "this optimizer's network trains in fp32, beside one that uses AMP",
            ["AMP is on", "layer dtypes", *AGAINST_FP32],
        ),
        (not has_losses(observed), "the backward pass starts from no loss", ["forward loss"]),
        (observed.notes.is_hybrid, "only for auto-parallel's tensors", ["placements"]),
        (scaler is None, "there is no scaler to watch", [PLANTED]),
        (not observed.notes.planted_overflow, "give --overflow", [PLANTED]),
        (
            observed.notes.is_dense or observed.run.dp == 1,
            "only for master gradients under auto-parallel's data parallelism",
            ["reduction dtype"],
        ),
        (weights.without_masters(observed), "the half weights have no master weights", ["dtypes"]),
        (
            observed.any_step(lambda facts: facts.moved_weights),
            "the script changes the weights between steps",
            ["stored weights"],
        ),
        (
            scaler and scaler.is_dynamic and any(len(f.update_lines) != 1 for f in stepping),
            "the scaler is not updated once for each step of this optimizer",
            ["scale schedule"],
        ),
        (
            observed.run.has("static"),
            "a dist.to_static program does not show which layers are meant to stay in fp32",
            ["layer dtypes"],
        ),
        (
            not any(kind == "matmul" for rank in trace.ranks for _, kind, _, _ in rank.computed),
            "no Linear or convolution layer ran under auto_cast",
            ["layer dtypes"],
        ),
        (
            max(counts) > 1
            and (
                observed.any_step(lambda facts: facts.is_edited)
                or len(counts) > 1
                or not trace.role("micro0")
            ),
            "the micro-batches' gradients cannot be seen, vary in number, or are changed, so only "
            "their sum is compared",
            ["accumulation"],
        ),
    ]
    return _reasons(rows)


def unobservable(observed: Observed) -> dict[str, str]:
    """Return the checks that cannot get their evidence, each with what would provide it."""
    trace = observed.trace
    has_stepped = any(any(rank.stepped) for rank in trace.ranks)
    has_moved = any(
        np.ptp(weight.values, axis=0).any()
        for weight in trace.role("weight").values()
        if weight.steps
    )
    rows: Rows = [
        (
            observed.run.dtype == "fp32" and not _asks_for_amp(observed),
            "the script never turns AMP on, so only its loop and its updates were checked. Give "
            "it the arguments with which it trains under auto_cast",
            AGAINST_FP32,
        ),
        (
            observed.run.has("static") and observed.notes.unfollowed,
            f"with {observed.notes.unfollowed}, a dist.to_static program has no reference. Check "
            "the script without it, or the same network in dygraph mode",
            ["dtypes", "placements", "clearing", *_STEP_CHECKS, *AGAINST_FP32],
        ),
        (
            observed.notes.unfollowed and observed.notes.is_hybrid,
            f"ampcheck cannot join the ranks' tensors under fleet's {observed.notes.unfollowed}. "
            "Check the script without it",
            ["dtypes", "replicas", "accumulation", *_STEP_CHECKS, *AGAINST_FP32],
        ),
        (
            has_moved and not has_stepped,
            "this optimizer updates the weights with its own code. Check the script with one of "
            "paddle.optimizer's, unfused",
            [*_STEP_CHECKS, *AGAINST_FP32],
        ),
        (
            not trace.role("gradient"),
            "the optimizer received no gradient in the steps that are recorded",
            ["reduction", "updates", *AGAINST_FP32],
        ),
        (
            observed.run.dtype == "fp32" and _asks_for_amp(observed),
            "the script uses auto_cast or a scaler, and its first steps ran in fp32. Turn AMP on "
            "from the first step, around the network's forward pass",
            AGAINST_FP32,
        ),
        (
            weights.without_masters(observed),
            "the half weights have no master weights. Give the optimizer multi_precision=True",
            ["updates"],
        ),
        (
            observed.notes.planted_overflow and OVERFLOW_STEP not in trace.overflow_steps,
            "the planted overflow never reached the optimizer. Do not replace gradients that are "
            "not finite",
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


def add_coverage(verdict: Verdict, observed: Observed) -> None:
    """Add a note if only some steps were compared, and a finding if late steps were not."""
    compared, steps = observed.compared_steps, len(observed.trace.steps)
    if observed.notes.is_disk_full:
        message = (
            f"gradients were compared only up to step {compared[-1]} of {steps}, because the disk "
            "could not hold more weights. Give --results a larger disk, or give fewer --steps"
        )
        verdict.findings.append(Finding("run", "no-evidence", message, inconclusive=True))
    if len(compared) < steps:
        verdict.notes.append(
            f"Gradients were compared at {len(compared)} steps, from the first to step "
            f"{compared[-1]}, and updates at the first {min(steps, UPDATE_STEPS)}. Losses, skipped "
            f"steps and the loop were judged at all {steps}."
        )


def _asks_for_amp(observed: Observed) -> bool:
    return observed.any_step(lambda facts: facts.auto_cast_line or facts.scalings)


def _reasons(rows: Rows) -> dict[str, str]:
    return {check: reason for holds, reason, checks in rows[::-1] if holds for check in checks}
