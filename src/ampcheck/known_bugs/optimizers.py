"""Bugs in the optimizers, their sharding and the clip."""

from ampcheck.cases.case import Case
from ampcheck.cases.model_refs import MODELS
from ampcheck.checks.verdict import Finding, Verdict
from ampcheck.known_bugs.entry import Sign
from ampcheck.known_bugs.terms import (
    DRIFT,
    IN_THE_TWIN,
    NAN_WEIGHTS,
    REPLICAS_PART,
    WRONG_GRADIENTS,
)


def _clips_across_meshes(case: Case) -> bool:
    """With biased Linear layers, whose gradients are split."""
    is_split = (case.tp > 1 or case.zero == 3) and case.model not in ("llama", "moe")
    return case.pp > 1 and not case.schedule and case.has("clip") and is_split


def _clips_big_half_gradients(case: Case) -> bool:
    return case.precision == "fp16-O2" and case.has("clip") and case.has("biggrad")


def _steps_masters_by_sgd(case: Case) -> bool:
    return case.has("sgd") and case.level == "O2"


def _gives_sgd_master_gradients(case: Case) -> bool:
    return case.has("sgd") and case.mastergrad


def _is_one_half_rounding(_: Finding, verdict: Verdict) -> bool:
    """No update is further off than a rounded rate explains, counted in fp32's roundings."""
    limit = 2**16 if verdict.precision.startswith("bf16") else 2**14  # a rate may be subnormal
    return verdict.errors.get("update", 0) <= limit


SIGNS = {
    "clip-norm-overflows-fp16": (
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
    "clip-norm-loses-shards": (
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
    "sgd-rounds-learning-rate": (
        Sign(
            lambda case: (
                _steps_masters_by_sgd(case)
                and not (case.mastergrad or case.has("static", "tinylr"))
            ),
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
    "sgd-rejects-master-grad": (
        Sign(
            _gives_sgd_master_gradients,
            r"\[run/raised\].*ValueError.*The type of data we are trying to retrieve",
        ),
    ),
    "sharded-groups-mix-betas": (
        Sign(lambda case: case.has("contracts") and case.ranks > 1, r"\[contracts/group-betas\]"),
    ),
    "update-keeps-gradient-split": tuple(
        Sign(hits, r"\[placements/.* over the tensor-parallel axis, not R", is_certain=certain)
        for hits, certain in (
            (lambda case: case.zero == 1 and case.sp and case.model == "llama", True),
            (lambda case: case.zero == 1 and case.sp, False),
        )
    ),
    "sharding-hooks-frozen-parameters": (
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
    "empty-shard-skips-collectives": (
        Sign(
            lambda case: case.zero == 3 and case.model not in MODELS,
            r"\[run/raised\].*(Tensor holds no memory|memory's size is 0\.).* in _loss\n",
            is_certain=False,
        ),
        Sign(
            lambda case: case.zero == 2 and case.dtype == "fp16" and case.model not in MODELS,
            r"\[run/(raised|hung|died)\].* in unscale_method",
            is_certain=False,
        ),
    ),
    "sharded-step-rejects-scalars": (
        Sign(
            lambda case: case.model not in MODELS,
            r"\[run/raised\].*IndexError.* in _shard_accumulator\n",
            is_certain=False,
        ),
    ),
    "minimize-rejects-pipelines": (
        Sign(
            lambda case: case.has("minimize") and (case.pp > 1 or case.has("submesh")),
            r"\[run/raised\].*has different mesh.*get_all_grads",
        ),
    ),
    "minimize-ignores-main-grad": (
        Sign(
            lambda case: case.has("minimize") and case.zero >= 2 and case.mastergrad,
            r"\[accumulation/uncleared\] step 0,",
            (
                *("scaling/not-applied", "scaling/schedule", "scaling/too-few-steps"),
                *("accumulation/mismatch", "loss/no-learning", *DRIFT),
            ),
        ),
    ),
}
