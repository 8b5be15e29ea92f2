"""Bugs in the loss scaler and in auto_cast."""

import functools
import importlib.metadata

from packaging.version import Version

from ampcheck.cases.case import Case
from ampcheck.cases.recipe import OVERFLOW_STEPS
from ampcheck.known_bugs.entry import Sign
from ampcheck.known_bugs.terms import (
    COPIES_PART,
    IN_THE_TWIN,
    NAN_WEIGHTS,
    WRONG_GRADIENTS,
)

_STAGES_PART = ("scaling/schedule", "replicas/scale", *COPIES_PART, *WRONG_GRADIENTS)
_UNSEEN_OVERFLOW = ("scaling/not-skipped", *NAN_WEIGHTS)
_SCALER_IS_OFF = r"\[scaling/schedule\] step \d+,[^:]*: the loss scale is 1,"
_NUMPY_REFUSES = r"\[run/raised\].*TypeError.*grad_scaler\.py[^\n]*in _update"


@functools.cache
def _has_new_numpy() -> bool:
    return Version(importlib.metadata.version("numpy")) >= Version("2.4.0.dev0")


def _has_scaler(case: Case) -> bool:
    return case.dtype == "fp16" and not case.has("static")


def _scales_stages(case: Case) -> bool:
    return _has_scaler(case) and case.pp > 1


def _scales_main_grad(case: Case) -> bool:
    return _has_scaler(case) and case.mastergrad and case.zero >= 2


def _nests(case: Case) -> bool:
    return _has_scaler(case) and case.has("nested")


SIGNS = {
    "overflow-stays-on-stage": (
        Sign(
            lambda case: _scales_stages(case) and case.has("overflow"),
            r"\[scaling/not-skipped\]",
            _STAGES_PART,
        ),
        # The clip's norm carries the NaN to the stages that step.
        Sign(
            lambda case: _scales_stages(case) and case.has("overflow") and case.has("clip"),
            r"\[scaling/not-skipped\]",
            NAN_WEIGHTS,
        ),
        # Training can overflow by itself.
        Sign(_scales_stages, r"\[scaling/not-skipped\]", _STAGES_PART, is_certain=False),
        Sign(
            lambda case: case.has("static") and case.has("overflow") and case.pp > 1,
            IN_THE_TWIN,
        ),
    ),
    "main-grad-not-unscaled": (
        Sign(
            lambda case: _scales_main_grad(case) and not case.has("overflow"),
            r"\[(reduction|clipping)/mismatch\]",
            WRONG_GRADIENTS,
        ),
        Sign(
            lambda case: _scales_main_grad(case) and case.has("overflow"),
            r"\[scaling/not-skipped\] step 0,",
            NAN_WEIGHTS,
        ),
        # SGD, unlike Adam, takes steps as much too long as the gradients are too large.
        Sign(
            lambda case: _scales_main_grad(case) and case.has("sgd"),
            r"\[(reduction|clipping)/mismatch\]",
            _UNSEEN_OVERFLOW,
            is_certain=False,
        ),
        Sign(
            lambda case: case.has("static") and _scales_main_grad(case.without("static")),
            IN_THE_TWIN,
        ),
    ),
    "scaler-hangs-on-submeshes": (
        Sign(
            lambda case: _has_scaler(case) and case.has("submesh"),
            # NCCL does not compare the ranks' calls: they hang, abort or raise.
            r"\[run/(hung|died|raised)\].*auto_parallel/api\.py[^\n]* in unscale_method",
        ),
    ),
    "unscale-bypasses-shard-scaler": (
        Sign(
            lambda case: case.has("unscale") and case.ranks > 1 and not _scales_main_grad(case),
            r"\[run/raised\].*(Unrecognized egr::EagerVar|has different mesh).* in unscale_\n",
        ),
    ),
    "scaler-raises-on-new-numpy": (
        Sign(
            lambda case: _has_scaler(case) and case.has("overflow") and _has_new_numpy(),
            _NUMPY_REFUSES,
            after_steps=OVERFLOW_STEPS[-1],
        ),
        Sign(
            lambda case: (case.dtype == "fp16" or case.has("contracts")) and _has_new_numpy(),
            _NUMPY_REFUSES,
            is_certain=False,
        ),
    ),
    "nested-autocast-leaks-dtype": (
        Sign(_nests, _SCALER_IS_OFF),
        Sign(lambda case: _nests(case) and case.has("underflow"), _SCALER_IS_OFF, WRONG_GRADIENTS),
        Sign(lambda case: _nests(case) and case.has("overflow"), _SCALER_IS_OFF, _UNSEEN_OVERFLOW),
    ),
}
