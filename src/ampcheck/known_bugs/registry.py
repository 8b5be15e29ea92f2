"""Paddle's known bugs. docs/paddle-bugs.md has their causes, reproducers and fixes.

Keep each entry as narrow as it can be: whatever it explains, no regression can turn red.
"""

import functools
import importlib.metadata

from packaging.version import Version

from ampcheck.case import Case
from ampcheck.known_bugs.entry import KnownBug, Sign
from ampcheck.models import MODELS
from ampcheck.recipe import OVERFLOW_STEPS
from ampcheck.verdict import Finding, Verdict

_DRIFT = ("loss/mismatch", "loss/validation")
_WRONG_GRADIENTS = ("gradients/mismatch", *_DRIFT)
_REPLICAS_PART = tuple(
    f"replicas/{what}" for what in ("gradient", "weight", "master", "moment1", "moment2", "loss")
)
_NAN_WEIGHTS = (
    *("scaling/too-few-steps", "scaling/schedule", "loss/no-learning"),
    *("updates/weight", "updates/moment1", "updates/moment2", *_WRONG_GRADIENTS),
)
_REDUCED_IN_HALF = r"\[dtypes/reduced-in-half\]"
_NUMPY_REFUSES = r"\[run/raised\].*TypeError.*grad_scaler\.py[^\n]*in _update"


@functools.cache
def _has_new_numpy() -> bool:
    return Version(importlib.metadata.version("numpy")) >= Version("2.4.0.dev0")


def _has_scaler(case: Case) -> bool:
    return case.dtype == "fp16" and not case.has("static")


def _scales_main_grad(case: Case) -> bool:
    return _has_scaler(case) and case.mastergrad and case.zero >= 2


def _shows_rounded_sums(case: Case) -> bool:
    """Micro-batches are added in fp32, after which no rounding to half can be told."""
    return case.mastergrad and case.dp > 1 and case.micro_batches == 1 and not case.has("static")


def _is_tied(case: Case) -> bool:
    return case.has("tied") or (case.model in MODELS and "tied" in MODELS[case.model].always)


def _has_bias(finding: Finding, verdict: Verdict) -> bool:
    return f"{(finding.parameter or '').rpartition('.')[0]}.bias" in verdict.layer_errors


KNOWN_BUGS = (
    KnownBug(
        "overflow-stays-on-stage",
        "An overflow on one pipeline stage never reaches the others",
        tuple(
            Sign(
                lambda case, planted=planted: (  # type: ignore[misc]
                    _has_scaler(case) and case.pp > 1 and case.has("overflow") == planted
                ),
                r"\[scaling/not-skipped\]",
                ("scaling/schedule", "replicas/scale", *_WRONG_GRADIENTS),
                is_certain=planted,
            )
            for planted in (True, False)
        ),
    ),
    KnownBug(
        "main-grad-not-unscaled",
        "With sharding stage 2 or 3 and master_grad, the scaler ignores main_grad",
        (
            Sign(
                lambda case: _scales_main_grad(case) and not case.has("overflow"),
                r"\[(reduction|clipping)/mismatch\]",
                _WRONG_GRADIENTS,
            ),
            Sign(
                lambda case: _scales_main_grad(case) and case.has("overflow"),
                r"\[scaling/not-skipped\] step 0,",
                _NAN_WEIGHTS,
            ),
        ),
    ),
    KnownBug(
        "scaler-hangs-on-submeshes",
        "shard_scaler hangs when parameters live on sub-meshes",
        (
            Sign(
                lambda case: _has_scaler(case) and case.has("submesh"),
                r"\[run/hung\].* in unscale_method",
            ),
        ),
    ),
    KnownBug(
        "unscale-bypasses-shard-scaler",
        "GradScaler.unscale_ bypasses shard_scaler, and raises",
        (
            Sign(
                lambda case: case.has("unscale") and case.ranks > 1 and not _scales_main_grad(case),
                r"\[run/raised\].*Unrecognized egr::EagerVariable.* in unscale_\n",
            ),
        ),
    ),
    KnownBug(
        "scaler-raises-on-new-numpy",
        "GradScaler raises TypeError when it lowers the scale, with NumPy 2.4 or later",
        (
            Sign(
                lambda case: _has_scaler(case) and case.has("overflow") and _has_new_numpy(),
                _NUMPY_REFUSES,
                after_steps=OVERFLOW_STEPS[-1],
            ),
            Sign(lambda case: _has_scaler(case) and _has_new_numpy(), _NUMPY_REFUSES, (), False),
        ),
    ),
    KnownBug(
        "nested-autocast-leaks-dtype",
        "A disabled auto_cast leaks its dtype, which turns the scaler off",
        (
            Sign(
                lambda case: _has_scaler(case) and case.has("nested"),
                r"\[scaling/schedule\] step 0,[^:]*: the loss scale is 1,",
            ),
        ),
    ),
    KnownBug(
        "clip-norm-overflows-fp16",
        "The clip's norm overflows in fp16 above 256, which zeroes every gradient",
        (
            Sign(
                lambda case: (
                    case.precision == "fp16-O2" and case.has("clip") and case.has("biggrad")
                ),
                r"\[clipping/mismatch\]",
                _WRONG_GRADIENTS,
            ),
        ),
    ),
    KnownBug(
        "state-dict-takes-a-step",
        "A sharded optimizer's state_dict takes a step, if none has been taken",
        (
            Sign(
                lambda case: case.has("peek") and not case.has("sgd"),
                r"\[placements/initial-weight\]",
                ("updates/weight", *_DRIFT),
            ),
        ),
    ),
    KnownBug(
        "resave-keeps-old-metadata",
        "A second save to one path leaves the first one's metadata",
        (
            Sign(
                lambda case: case.has("resave") and case.ranks > 1,
                r"\[run/raised\].*KeyError.*flex_checkpoint/dcp/",
            ),
            Sign(
                lambda case: case.has("resave") and case.ranks > 1,
                r"\[checkpoint/tensor-not-restored\]",
                ("checkpoint/differs", *_DRIFT),
            ),
        ),
    ),
    KnownBug(
        "load-rejects-nested-dicts",
        "load_state_dict rejects the nested dicts that save_state_dict accepts",
        (
            Sign(
                lambda case: case.has("onedict"),
                r"\[run/raised\].*should be a paddle\.Tensor.* in check_resumable_locally",
            ),
        ),
    ),
    KnownBug(
        "shard-layer-counts-tensor-dims",
        "shard_layer replicates with one placement for each tensor dim, not each mesh axis",
        (
            Sign(
                lambda case: case.has("shardlayer") and case.has("lazy"),
                r"\[run/raised\].*IndexError.* in determinate_rng",
            ),
        ),
    ),
    KnownBug(
        "recompute-forgets-use-promote",
        "recompute runs its second pass with use_promote=True",
        (
            # The MLP's ops never meet two dtypes. Whether a model's do depends on its other words.
            Sign(
                lambda case: (
                    case.has("recompute") and case.has("nopromote") and case.model == "llama"
                ),
                r"\[recompute/differs\] step 0,",
            ),
            Sign(
                lambda case: case.has("recompute") and case.has("nopromote"),
                r"\[recompute/differs\] step 0,",
                is_certain=False,
            ),
        ),
    ),
    KnownBug(
        "tied-gradient-reduced-in-half",
        "A tied weight's gradient is all-reduced in half, in spite of master_grad",
        (
            Sign(
                lambda case: _shows_rounded_sums(case) and _is_tied(case),
                rf"{_REDUCED_IN_HALF} step \d+, embed\.weight,",
            ),
        ),
    ),
    KnownBug(
        "linear-gradient-not-partial",
        "A Linear with a bias gathers the batch, and rounds its whole gradient to half",
        (
            Sign(
                lambda case: _shows_rounded_sums(case) and case.model == "mlp",
                _REDUCED_IN_HALF,
                where=_has_bias,
            ),
            Sign(_shows_rounded_sums, _REDUCED_IN_HALF, is_certain=False, where=_has_bias),
        ),
        ">=3.3",
    ),
)
