"""Signs of the bugs in the passes over a static graph."""

from ampcheck.cases.case import Case
from ampcheck.known_bugs.signs import (
    AUTO_PARALLEL,
    NAN_WEIGHTS,
    WRONG_GRADIENTS,
    Sign,
    found,
    has_bias,
    is_mlp,
    raised,
)

_AFTERMATH = ("static/loss", "static/gradient", *WRONG_GRADIENTS)
_STILL_SCALED = found("reduction/mismatch", "clipping/mismatch")


def _scales_shards(case: Case) -> bool:
    return case.has("static") and case.dtype == "fp16" and case.zero in (1, 2)


def _shards_gradients(case: Case) -> bool:
    return case.has("static") and case.zero == 2 and case.level is not None


def _merges(case: Case) -> bool:
    """A static pipeline schedule turns gradient merge on too."""
    return case.has("static") and case.micro_batches > 1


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
            raised("RuntimeError", inside=AUTO_PARALLEL, through="paddle.static.amp"),
        ),
        Sign(
            _shards_gradients,
            raised(
                "RuntimeError", inside="paddle.distributed.auto_parallel.static.mix_to_dist_pass"
            ),
        ),
    ),
    "strategy-raises-on-new-protobuf": (
        Sign(
            lambda case: case.has("static"),
            raised("AttributeError", inside="paddle.distributed.fleet.base.distributed_strategy"),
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
        Sign(
            lambda case: _merges(case) and case.has("clip"), found("clipping/mismatch"), _AFTERMATH
        ),
    ),
    "merge-misses-master-grad": (
        Sign(
            lambda case: _merges(case) and case.mastergrad and case.tp > 1,
            found("dtypes/raw", where=has_bias),
            certain=is_mlp,
        ),
        # Its split embedding makes other gradients split, and they are gathered before the cast.
        Sign(
            lambda case: _merges(case) and case.mastergrad and case.tp > 1 and case.model == "qwen",
            found("dtypes/raw"),
            ("reduction/mismatch", *_AFTERMATH),
            certain=lambda case: case.pp == 1,
        ),
    ),
}
