"""Bugs in the optimizers, their sharding and the clip."""

from ampcheck.case import Case
from ampcheck.known_bugs.entry import KnownBug, Sign
from ampcheck.known_bugs.terms import (
    DRIFT,
    IN_THE_TWIN,
    NAN_WEIGHTS,
    REPLICAS_PART,
    WRONG_GRADIENTS,
)
from ampcheck.models import MODELS
from ampcheck.verdict import Finding, Verdict


def _clips_across_meshes(case: Case) -> bool:
    """With biased Linear layers, whose gradients are split."""
    is_split = (case.tp > 1 or case.zero == 3) and case.model not in ("llama", "moe")
    return case.pp > 1 and not case.schedule and case.has("clip") and is_split


def _clips_big_half_gradients(case: Case) -> bool:
    return case.precision == "fp16-O2" and case.has("clip") and case.has("biggrad")


def _steps_masters_by_sgd(case: Case) -> bool:
    return case.has("sgd") and case.level == "O2"


def _is_one_half_rounding(_: Finding, verdict: Verdict) -> bool:
    """No update is further off than a rounded rate explains, counted in fp32's roundings."""
    limit = 2**16 if verdict.precision.startswith("bf16") else 2**14  # a rate may be subnormal
    return verdict.errors.get("update", 0) <= limit


BUGS = (
    KnownBug(
        "clip-norm-overflows-fp16",
        "The clip's norm overflows in fp16 above 256, which zeroes every gradient",
        (
            Sign(
                _clips_big_half_gradients,
                r"\[clipping/mismatch\]",
                WRONG_GRADIENTS,
            ),
            Sign(
                lambda case: _clips_big_half_gradients(case) and case.has("static"),
                IN_THE_TWIN,
                is_certain=False,
            ),
        ),
    ),
    KnownBug(
        "clip-norm-loses-shards",
        "Across pipeline stages, the clip's norm misses shards of a biased Linear's gradient",
        (
            Sign(
                lambda case: (
                    _clips_across_meshes(case)
                    and case.model == "mlp"
                    and case.tp > 1
                    and not case.has("static")
                ),
                r"\[clipping/mismatch\]",
                (*REPLICAS_PART, *WRONG_GRADIENTS),
            ),
            Sign(
                lambda case: _clips_across_meshes(case) and not case.has("static"),
                r"\[clipping/mismatch\]",
                (*REPLICAS_PART, *WRONG_GRADIENTS),
                is_certain=False,
            ),
            Sign(
                lambda case: _clips_across_meshes(case) and case.has("static"),
                IN_THE_TWIN,
                is_certain=False,
            ),
        ),
        ">3.2.0",
    ),
    KnownBug(
        "fusion-counts-replicas",
        "With tensor fusion, the clip counts a replicated gradient once for each TP rank",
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
                NAN_WEIGHTS,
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
        "update-keeps-gradient-split",
        "Under stage 1 and sequence parallelism, a step leaves a replicated parameter split",
        tuple(
            Sign(hits, r"\[placements/.* over the tensor-parallel axis, not R", is_certain=certain)
            for hits, certain in (
                (lambda case: case.zero == 1 and case.sp and case.model == "llama", True),
                (lambda case: case.zero == 1 and case.sp, False),
            )
        ),
    ),
    KnownBug(
        "sharding-hooks-frozen-parameters",
        "Sharding stages 2 and 3 raise on a frozen parameter, such as batch norm's statistics",
        (
            Sign(
                lambda case: case.zero >= 2 and case.model == "resnext",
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
        "empty-shard-skips-collectives",
        "A parameter whose first dim is 1 leaves a rank an empty shard, which it never gathers",
        (
            Sign(
                lambda case: case.zero == 3 and case.model not in MODELS,
                r"\[run/raised\].*(Tensor holds no memory|memory's size is 0\.).* in _loss\n",
                is_certain=False,
            ),
            Sign(
                lambda case: case.zero == 2 and case.dtype == "fp16" and case.model not in MODELS,
                r"\[run/raised\].*The ranks disagree.* in unscale_method\n",
                is_certain=False,
            ),
        ),
    ),
    KnownBug(
        "sharded-step-rejects-scalars",
        "shard_optimizer raises on a parameter without dims",
        (
            Sign(
                lambda case: case.model not in MODELS,
                r"\[run/raised\].*IndexError.* in _shard_accumulator\n",
                is_certain=False,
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
        "minimize-ignores-main-grad",
        "With sharding stage 2 or 3 and master_grad, minimize never steps",
        (
            Sign(
                lambda case: case.has("minimize") and case.zero >= 2 and case.mastergrad,
                r"\[accumulation/uncleared\] step 0,",
                (
                    *("scaling/not-applied", "scaling/schedule", "scaling/too-few-steps"),
                    *("accumulation/mismatch", "loss/no-learning", *DRIFT),
                ),
            ),
        ),
        ">3.2.0",
    ),
    KnownBug(
        "parallelize-renames-parameters",
        "After dist.parallelize, apply_decay_param_fun matches no parameter",
    ),
)
