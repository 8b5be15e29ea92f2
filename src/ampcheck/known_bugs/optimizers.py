"""Signs of the bugs in the optimizers, their sharding and the clip."""

import math

from ampcheck.cases.case import Case
from ampcheck.checks.verdict import Finding, Verdict
from ampcheck.known_bugs.signs import (
    AUTO_PARALLEL,
    DRIFT,
    NAN_WEIGHTS,
    NO_MEMORY,
    RANKS_DISAGREE,
    REPLICAS_PART,
    SCALER,
    TENSOR_METHODS,
    WRONG_GRADIENTS,
    Factors,
    Sign,
    breaks,
    found,
    in_the_twin,
    is_mlp,
    is_own_model,
    raised,
    stopped,
    times,
)

_ZEROED = times("clipping/mismatch", factors=lambda *_: Factors(0, 0))
# Each shard is clipped by its own rank's factor.
_CLIPPED_TOO_LITTLE = times(
    "clipping/mismatch", factors=lambda case, _: Factors(1, case.dp * case.tp, rest=0.25)
)
_PLACEMENTS = [f"placements/{role}" for role in ("weight", "master", "moment1", "moment2")]


def _clips_across_meshes(case: Case) -> bool:
    """With biased Linear layers, whose gradients are split."""
    is_split = (case.tp > 1 or case.zero == 3) and case.model not in ("llama", "moe")
    is_unscheduled = case.pp > 1 and not case.schedule and not case.has("static")
    return is_unscheduled and case.has("clip") and is_split


def _clips_big_half_gradients(case: Case) -> bool:
    return case.precision == "fp16-O2" and case.has("clip") and case.has("biggrad")


def _steps_masters_by_sgd(case: Case) -> bool:
    return case.has("sgd") and case.level == "O2"


def _is_one_half_rounding(finding: Finding, verdict: Verdict) -> bool:
    """No update is further off than a rounded rate explains, counted in fp32's roundings."""
    limit = 2**16 if verdict.precision.startswith("bf16") else 2**14  # a rate may be subnormal
    return "error" in finding.facts and verdict.errors.get("update", 0) <= limit


SIGNS = {
    "clip-norm-overflows-fp16": (
        Sign(_clips_big_half_gradients, _ZEROED, WRONG_GRADIENTS),
        in_the_twin(_clips_big_half_gradients),
    ),
    "clip-norm-loses-shards": (
        Sign(
            _clips_across_meshes,
            _CLIPPED_TOO_LITTLE,
            (*REPLICAS_PART, *WRONG_GRADIENTS),
            certain=lambda case: is_mlp(case) and case.tp > 1,
        ),
        # In bf16 the ranks' factors differ before either is wrong by more than a rounding.
        Sign(
            lambda case: _clips_across_meshes(case) and case.precision == "bf16-O2",
            found("replicas/gradient"),
            REPLICAS_PART,
            certain=False,
        ),
        in_the_twin(_clips_across_meshes),
    ),
    "sgd-rounds-learning-rate": (
        Sign(
            _steps_masters_by_sgd,
            found("updates/weight", where=_is_one_half_rounding),
            certain=lambda case: not (case.mastergrad or case.has("static", "tinylr")),
        ),
        # The rate that makes up for such small gradients is infinite in fp16.
        Sign(
            lambda case: _steps_masters_by_sgd(case) and case.has("underflow"),
            found("updates/weight", error=math.inf),
            NAN_WEIGHTS,
        ),
    ),
    "sgd-rejects-master-grad": tuple(
        Sign(
            lambda case: case.has("sgd") and case.mastergrad,
            raised("ValueError: .*The type of data we are trying", inside=module),
        )
        for module in ("paddle.optimizer.sgd", "paddle.base.executor")
    ),
    "sharded-groups-mix-betas": (
        Sign(lambda case: case.has("contracts") and case.ranks > 1, breaks("group-betas")),
    ),
    "update-keeps-gradient-split": (
        Sign(
            lambda case: case.zero == 1 and case.sp,
            found(*_PLACEMENTS, axis="tp", wanted="R"),
            certain=lambda case: case.model == "llama",
        ),
    ),
    "sharding-hooks-frozen-parameters": (
        Sign(
            lambda case: case.zero >= 2 and (case.model == "resnext" or is_own_model(case)),
            raised(
                "RuntimeError: Cannot register hook", inside=TENSOR_METHODS, through=AUTO_PARALLEL
            ),
            certain=lambda case: case.model == "resnext",
        ),
    ),
    "empty-shard-skips-collectives": (
        Sign(
            lambda case: case.zero == 3 and is_own_model(case),
            raised(NO_MEMORY, through="paddle.nn.layer"),
            certain=False,
        ),
        # CPU ranks raise on calls that do not match. NCCL hangs or aborts.
        Sign(
            lambda case: case.zero == 2 and case.dtype == "fp16" and is_own_model(case),
            stopped(SCALER, AUTO_PARALLEL, error=RANKS_DISAGREE, signal="SIGABRT", hangs=True),
            certain=False,
        ),
    ),
    "sharded-step-rejects-scalars": (
        Sign(
            is_own_model,
            raised(
                "IndexError: list index out of range",
                inside=AUTO_PARALLEL,
                through="paddle.optimizer",
            ),
            certain=False,
        ),
    ),
    "stage2-keeps-whole-gradients": (
        Sign(
            lambda case: case.zero == 2 and not case.has("static"),
            found("placements/gradient", axis="dp", wanted="S"),
        ),
    ),
    "stage3-reduces-in-half": (
        Sign(
            lambda case: case.zero == 3 and case.mastergrad and not case.has("static"),
            found("dtypes/reduced-in-half"),
            certain=lambda case: case.micro_batches == 1,
        ),
    ),
    "minimize-rejects-pipelines": (
        Sign(
            lambda case: case.has("minimize") and (case.pp > 1 or case.has("submesh")),
            raised("ValueError: .*has different mesh", inside="paddle.optimizer.optimizer"),
        ),
    ),
    "minimize-ignores-main-grad": (
        Sign(
            lambda case: case.has("minimize") and case.zero >= 2 and case.mastergrad,
            found("accumulation/uncleared", step=0),
            (
                *("scaling/not-applied", "scaling/schedule", "scaling/too-few-steps"),
                "scaling/stuck",
                *("accumulation/mismatch", "gradients/systematic", "loss/no-learning", *DRIFT),
                "run/no-evidence",  # no step is taken, so no gradient reaches an update
            ),
        ),
    ),
}
