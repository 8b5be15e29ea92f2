"""Signs of the bugs in the loss scaler and in auto_cast."""

from ampcheck.cases.case import Case
from ampcheck.cases.recipe import OVERFLOW_STEPS
from ampcheck.checks.verdict import Verdict
from ampcheck.known_bugs.signs import (
    AUTO_PARALLEL,
    COPIES_PART,
    NAN_WEIGHTS,
    RANKS_DISAGREE,
    SCALER,
    WRONG_GRADIENTS,
    Factors,
    Sign,
    breaks,
    found,
    in_the_twin,
    is_own_model,
    raised,
    stopped,
    times,
)

_STAGES_PART = ("scaling/schedule", "replicas/scale", *COPIES_PART, *WRONG_GRADIENTS)
_UNSEEN_OVERFLOW = ("scaling/not-skipped", *NAN_WEIGHTS)
_NOT_SKIPPED = found("scaling/not-skipped")
_SCALER_IS_OFF = found("scaling/schedule", found=1)


def _has_scaler(case: Case) -> bool:
    return case.dtype == "fp16" and not case.has("static")


def _overflows(case: Case) -> bool:
    return _has_scaler(case) and case.has("overflow")


def _overflows_on_a_stage(case: Case) -> bool:
    return _overflows(case) and case.pp > 1


def _scales_main_grad(case: Case) -> bool:
    return _has_scaler(case) and case.mastergrad and case.zero >= 2


def _nests(case: Case) -> bool:
    return _has_scaler(case) and case.has("nested")


def _scales(case: Case, verdict: Verdict) -> Factors:
    """The clip takes any part of the scale away again."""
    scales = verdict.loss_scales or [1.0]
    return Factors(1 if case.has("clip") else min(scales), max(scales))


_STILL_SCALED = times("reduction/mismatch", "clipping/mismatch", factors=_scales)
_NO_SCALAR = "TypeError: only .-dimensional arrays can be converted"
_LOWER_THE_SCALE = ("schedule", "setters", "restored", "skipped-first-step")

SIGNS = {
    "overflow-stays-on-stage": (
        # Training can overflow by itself.
        Sign(
            lambda case: _has_scaler(case) and case.pp > 1, _NOT_SKIPPED, _STAGES_PART, _overflows
        ),
        # The clip's norm carries the NaN to the stages that step.
        Sign(
            lambda case: _overflows_on_a_stage(case) and case.has("clip"), _NOT_SKIPPED, NAN_WEIGHTS
        ),
        in_the_twin(_overflows_on_a_stage, certain=True),
    ),
    "main-grad-not-unscaled": (
        Sign(
            lambda case: _scales_main_grad(case) and not _overflows(case),
            _STILL_SCALED,
            WRONG_GRADIENTS,
        ),
        Sign(
            lambda case: _scales_main_grad(case) and _overflows(case),
            found("scaling/not-skipped", step=0),
            NAN_WEIGHTS,
        ),
        # SGD, unlike Adam, takes steps as much too long as the gradients are too large.
        Sign(
            lambda case: _scales_main_grad(case) and case.has("sgd"),
            _STILL_SCALED,
            _UNSEEN_OVERFLOW,
            certain=False,
        ),
        # A script's overflow comes after a first step on gradients that are still scaled.
        Sign(
            lambda case: _scales_main_grad(case) and _overflows(case) and is_own_model(case),
            _STILL_SCALED,
            _UNSEEN_OVERFLOW,
            certain=False,
        ),
        in_the_twin(_scales_main_grad, certain=True),
    ),
    "scaler-hangs-on-submeshes": (
        Sign(
            lambda case: _has_scaler(case) and case.has("submesh"),
            # NCCL does not compare the ranks' calls, so on GPUs they may also abort or raise.
            stopped(SCALER, AUTO_PARALLEL, error=RANKS_DISAGREE, signal="SIGABRT", hangs=True),
        ),
    ),
    "unscale-bypasses-shard-scaler": (
        Sign(
            lambda case: case.has("unscale") and case.ranks > 1 and not _scales_main_grad(case),
            raised("SystemError: .*Unrecognized egr::EagerVariable", inside=SCALER),
        ),
    ),
    "scaler-raises-on-new-numpy": (
        Sign(
            lambda case: case.dtype == "fp16" or case.has("contracts"),
            raised(_NO_SCALAR, inside="paddle.base.dygraph.math_op_patch", through=SCALER),
            certain=_overflows,
            after_steps=OVERFLOW_STEPS[-1],
        ),
        Sign(
            lambda case: case.has("contracts"),
            breaks(*_LOWER_THE_SCALE, error=_NO_SCALAR),
            certain=False,
        ),
    ),
    "nested-autocast-leaks-dtype": (
        Sign(_nests, _SCALER_IS_OFF),
        Sign(lambda case: _nests(case) and case.has("underflow"), _SCALER_IS_OFF, WRONG_GRADIENTS),
        Sign(lambda case: _nests(case) and _overflows(case), _SCALER_IS_OFF, _UNSEEN_OVERFLOW),
    ),
}
