"""Bugs in the passes over a static graph."""

from ampcheck.cases.case import Case
from ampcheck.known_bugs.entry import Sign
from ampcheck.known_bugs.terms import NAN_WEIGHTS, WRONG_GRADIENTS, has_bias

_AFTERMATH = ("static/loss", "static/gradient", *WRONG_GRADIENTS)


def _scales_shards(case: Case) -> bool:
    return case.has("static") and case.dtype == "fp16" and case.zero in (1, 2)


def _merges(case: Case) -> bool:
    """A static pipeline schedule turns gradient merge on too."""
    return case.has("static") and case.micro_batches > 1


SIGNS = {
    "static-unscale-misses-shards": (
        Sign(_scales_shards, r"\[(reduction|clipping)/mismatch\]", _AFTERMATH),
        # SGD, unlike Adam, takes steps as much too long as the gradients are too large.
        Sign(
            lambda case: _scales_shards(case) and case.has("sgd"),
            r"\[(reduction|clipping)/mismatch\]",
            ("scaling/not-skipped", *NAN_WEIGHTS),
        ),
    ),
    "static-stage2-raises": (
        Sign(
            lambda case: case.has("static") and case.zero == 2 and case.level is not None,
            r"\[run/raised\].*(in shard_tensor.*use_empty is not|sharded by shard_tensor op)",
        ),
    ),
    "static-stage3-reduces-in-half": (
        Sign(
            lambda case: (
                case.has("static") and case.zero == 3 and case.mastergrad and not _merges(case)
            ),
            r"\[dtypes/reduced-in-half\]",
        ),
    ),
    "merge-clips-before-averaging": (
        Sign(
            lambda case: _merges(case) and case.has("clip"),
            r"\[clipping/mismatch\]",
            _AFTERMATH,
        ),
    ),
    "merge-misses-master-grad": (
        Sign(
            lambda case: _merges(case) and case.mastergrad and case.tp > 1 and case.model == "mlp",
            r"\[dtypes/raw\]",
            where=has_bias,
        ),
        Sign(
            lambda case: _merges(case) and case.mastergrad and case.tp > 1,
            r"\[dtypes/raw\]",
            is_certain=False,
            where=has_bias,
        ),
    ),
}
