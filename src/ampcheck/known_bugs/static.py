"""Signs of the bugs in the passes over a static graph."""

from ampcheck.cases.case import Case
from ampcheck.checks.verdict import Finding, Verdict
from ampcheck.known_bugs.signs import (
    AUTO_PARALLEL,
    NAN_WEIGHTS,
    WRONG_GRADIENTS,
    Factors,
    Sign,
    found,
    has_bias,
    is_mlp,
    raised,
    stays_half,
    times,
)

_AFTERMATH = ("static/loss", "static/gradient", *WRONG_GRADIENTS)


def _scales_shards(case: Case) -> bool:
    return case.has("static") and case.dtype == "fp16" and case.zero in (1, 2)


def _shards_gradients(case: Case) -> bool:
    return case.has("static") and case.zero == 2 and case.level is not None


def _merges(case: Case) -> bool:
    """A static pipeline schedule turns gradient merge on too."""
    return case.has("static") and case.micro_batches > 1


def _scales(case: Case, verdict: Verdict) -> Factors:
    """Some gradients, or parts of them, are unscaled. The clip then shrinks those too."""
    scale = max(verdict.loss_scales, default=1.0)
    return Factors(1 / scale if case.has("clip") else 1, scale, rest=0.9)


def _with_bias_stays_half(finding: Finding, verdict: Verdict) -> bool:
    return has_bias(finding, verdict) and stays_half(finding, verdict)


_STILL_SCALED = times("reduction/mismatch", "clipping/mismatch", factors=_scales)
_CLIPPED_AS_A_SUM = times(
    "clipping/mismatch", factors=lambda case, _: Factors(1 / case.micro_batches, 1)
)

SIGNS = {
    "static-unscale-misses-shards": (
        Sign(_scales_shards, _STILL_SCALED, _AFTERMATH),
        # SGD, unlike Adam, takes steps as much too long as the gradients are too large.
        Sign(
            lambda case: _scales_shards(case) and case.has("sgd"),
            _STILL_SCALED,
            ("scaling/not-skipped", *NAN_WEIGHTS),
        ),
    ),
    "static-stage2-raises": (
        Sign(
            _shards_gradients,
            raised(
                "RuntimeError: .*'input' use_empty is not true",
                inside=AUTO_PARALLEL,
                through="paddle.static.amp",
            ),
        ),
        Sign(
            _shards_gradients,
            raised(
                r"RuntimeError: Operation(?s:.*)is not support sharded by shard_tensor",
                inside="paddle.distributed.auto_parallel.static.mix_to_dist_pass",
            ),
        ),
    ),
    "strategy-raises-on-new-protobuf": (
        Sign(
            lambda case: case.has("static"),
            raised(
                "AttributeError: .*has no attribute 'label'",
                inside="paddle.distributed.fleet.base.distributed_strategy",
            ),
        ),
    ),
    "static-stage3-reduces-in-half": (
        Sign(
            lambda case: (
                case.has("static") and case.zero == 3 and case.mastergrad and not _merges(case)
            ),
            found("dtypes/reduced-in-half"),
        ),
    ),
    "merge-clips-before-averaging": (
        Sign(lambda case: _merges(case) and case.has("clip"), _CLIPPED_AS_A_SUM, _AFTERMATH),
    ),
    "merge-misses-master-grad": (
        Sign(
            lambda case: _merges(case) and case.mastergrad and case.tp > 1,
            found("dtypes/raw", where=_with_bias_stays_half),
            certain=is_mlp,
        ),
        # Its split embedding makes other gradients split, and they are gathered before the cast.
        Sign(
            lambda case: _merges(case) and case.mastergrad and case.tp > 1 and case.model == "qwen",
            found("dtypes/raw", where=stays_half),
            ("reduction/mismatch", *_AFTERMATH),
            certain=lambda case: case.pp == 1,
        ),
    ),
}
