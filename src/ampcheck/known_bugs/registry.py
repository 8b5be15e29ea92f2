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
_COPIES_PART = tuple(
    f"tied/{what}" for what in ("gradient", "weight", "master", "moment1", "moment2")
)
_NAN_WEIGHTS = (
    *("scaling/too-few-steps", "scaling/schedule", "loss/no-learning"),
    *("updates/weight", "updates/moment1", "updates/moment2", *_WRONG_GRADIENTS),
)
_REDUCED_IN_HALF = r"\[dtypes/reduced-in-half\]"
_TIED_SUM = r"\[accumulation/mismatch\] step \d+, embed\.weight,"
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


def _ties_across_stages(case: Case) -> bool:
    return bool(case.schedule) and _is_tied(case)


def _clips_across_meshes(case: Case) -> bool:
    is_plain_pipeline = case.pp > 1 and not case.schedule and not case.has("static")
    return is_plain_pipeline and case.has("clip") and (case.tp > 1 or case.zero == 3)


def _steps_masters_by_sgd(case: Case) -> bool:
    return case.has("sgd") and case.level == "O2"


def _is_one_half_rounding(_: Finding, verdict: Verdict) -> bool:
    """No update is further off than a rounded rate explains, counted in fp32's roundings."""
    limit = 2**16 if verdict.precision.startswith("bf16") else 2**14  # a rate may be subnormal
    return verdict.errors.get("update", 0) <= limit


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
                ("scaling/schedule", "replicas/scale", *_COPIES_PART, *_WRONG_GRADIENTS),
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
            Sign(
                lambda case: (_has_scaler(case) or case.has("contracts")) and _has_new_numpy(),
                _NUMPY_REFUSES,
                is_certain=False,
            ),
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
            # SGD's kernel moves the master weight to where the gradient is.
            Sign(
                lambda case: case.zero == 2 and case.level == "O2" and case.has("sgd"),
                r"\[placements/master\].* is R over the data-parallel axis",
                is_certain=False,
                where=_has_bias,
            ),
        ),
        ">=3.3",
    ),
    KnownBug(
        "clip-norm-loses-shards",
        "Across pipeline stages, the clip's norm misses shards of a biased Linear's gradient",
        (
            Sign(
                lambda case: _clips_across_meshes(case) and case.model == "mlp" and case.tp > 1,
                r"\[clipping/mismatch\]",
                (*_REPLICAS_PART, *_WRONG_GRADIENTS),
            ),
            Sign(
                lambda case: _clips_across_meshes(case) and case.model not in ("llama", "moe"),
                r"\[clipping/mismatch\]",
                (*_REPLICAS_PART, *_WRONG_GRADIENTS),
                is_certain=False,
            ),
        ),
        ">=3.3",
    ),
    KnownBug(
        "sgd-rounds-learning-rate",
        "At O2, SGD rounds the learning rate to half",
        (
            Sign(
                lambda case: _steps_masters_by_sgd(case) and not case.has("static", "tinylr"),
                r"\[updates/weight\]",
                where=_is_one_half_rounding,
            ),
            Sign(
                _steps_masters_by_sgd,
                r"\[updates/weight\]",
                is_certain=False,
                where=_is_one_half_rounding,
            ),
            # The rate that makes up for such small gradients is infinite in fp16.
            Sign(
                lambda case: _steps_masters_by_sgd(case) and case.has("underflow"),
                r"\[updates/weight\].* off by inf ",
                _NAN_WEIGHTS,
            ),
        ),
    ),
    KnownBug(
        "sharding-hooks-frozen-parameters",
        "Sharding stages 2 and 3 raise on a frozen parameter, such as batch norm's statistics",
        (
            Sign(
                lambda case: case.zero >= 2 and case.model == "resnext" and not case.has("static"),
                r"\[run/raised\].*Cannot register hook.* in _register_hook_for_param_grad",
            ),
            Sign(
                lambda case: case.zero >= 2 and case.model not in MODELS,
                r"\[run/raised\].*Cannot register hook.* in _register_hook_for_param_grad",
                is_certain=False,
            ),
        ),
    ),
    KnownBug(
        "conv-gradient-with-split-filter",
        "Under sharding stage 3, a convolution's backward pass gets shards that do not fit",
        (
            Sign(
                lambda case: case.zero == 3 and case.model == "conv3d" and not case.has("static"),
                r"\[run/raised\].*The end row index is out of bound.* in backward",
            ),
        ),
    ),
    KnownBug(
        "set-value-raises-off-mesh",
        "set_state_dict raises on every rank that is outside a parameter's mesh",
        (
            Sign(
                lambda case: case.has("setstate") and (case.pp > 1 or case.has("submesh")),
                r"\[run/raised\].*memory's size is 0.* in set_value",
            ),
        ),
    ),
    KnownBug(
        "nonreentrant-raises-off-mesh",
        "recompute with use_reentrant=False raises on the other pipeline stages' ranks",
        (
            Sign(
                lambda case: (
                    case.has("nonreentrant")
                    and ((case.pp > 1 and not case.schedule) or case.has("submesh"))
                ),
                r"\[run/raised\].*please initialize src tensor.*inner_pack",
            ),
        ),
    ),
    KnownBug(
        "sharded-groups-mix-betas",
        "A sharded AdamW starts each group's bias correction from the previous group's betas",
        (
            Sign(
                lambda case: case.has("contracts") and case.ranks > 1, r"\[contracts/group-betas\]"
            ),
        ),
    ),
    KnownBug(
        "minimize-rejects-pipelines",
        "minimize raises when the parameters are on several meshes",
        (
            Sign(
                lambda case: case.has("minimize") and (case.pp > 1 or case.has("submesh")),
                r"\[run/raised\].*has different mesh.*get_all_grads",
            ),
        ),
    ),
    KnownBug(
        "vpp-sums-tied-gradient-twice",
        "The interleaved schedule sums a tied gradient once for each local stage",
        (
            Sign(
                lambda case: _ties_across_stages(case) and case.has("vpp"),
                _TIED_SUM,
                _WRONG_GRADIENTS,
            ),
        ),
    ),
    KnownBug(
        "tied-sum-ignores-placements",
        "A schedule adds a tied weight's partial gradient to a replicated one",
        (
            Sign(
                lambda case: _ties_across_stages(case) and case.sp,
                _TIED_SUM,
                (*_REPLICAS_PART, *_COPIES_PART, *_WRONG_GRADIENTS),
            ),
        ),
    ),
    KnownBug(
        "tied-sum-ignores-main-grad",
        "A schedule raises on a tied weight whose gradient is in main_grad",
        (
            Sign(
                lambda case: _ties_across_stages(case) and case.zero >= 2 and case.mastergrad,
                r"\[run/raised\].*holds no memory.* in _sync_shared_param_grads",
            ),
        ),
    ),
    KnownBug(
        "clip-counts-tied-weight-twice",
        "Under a schedule, the clip's norm counts both copies of a tied weight",
        (
            Sign(
                lambda case: _ties_across_stages(case) and case.has("clip"),
                r"\[clipping/mismatch\]",
                _WRONG_GRADIENTS,
            ),
        ),
    ),
    KnownBug(
        "dry-run-stays-in-main-grad",
        "A schedule's shape-inference pass stays in main_grad, and joins the first step",
        (
            # It takes a parameter whose gradient is not zero when the input is, such as a bias.
            Sign(
                lambda case: bool(case.schedule) and case.zero >= 2 and case.mastergrad,
                r"\[accumulation/mismatch\] step 0,",
                _WRONG_GRADIENTS,
                is_certain=False,
            ),
        ),
    ),
)
