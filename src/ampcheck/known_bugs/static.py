"""Bugs in the passes over a static graph."""

from ampcheck.case import Case
from ampcheck.known_bugs.entry import KnownBug, Sign
from ampcheck.known_bugs.terms import WRONG_GRADIENTS, has_bias

_AFTERMATH = ("static/loss", "static/gradient", *WRONG_GRADIENTS)


def _merges(case: Case) -> bool:
    return case.has("static") and case.has("accum")


BUGS = (
    KnownBug(
        "static-unscale-misses-shards",
        "In a static graph, a sharded optimizer gets gradients that are still scaled",
        (
            Sign(
                lambda case: case.has("static") and case.dtype == "fp16" and case.zero == 1,
                r"\[(reduction|clipping)/mismatch\]",
                _AFTERMATH,
            ),
            Sign(
                lambda case: case.has("static") and case.dtype == "fp16" and case.zero > 1,
                r"\[(reduction|clipping)/mismatch\]",
                _AFTERMATH,
                is_certain=False,
            ),
        ),
    ),
    KnownBug(
        "merge-clips-before-averaging",
        "Gradient merge clips the sum of the micro-batches, and then divides it",
        (
            Sign(
                lambda case: _merges(case) and case.has("clip"),
                r"\[clipping/mismatch\]",
                _AFTERMATH,
            ),
        ),
    ),
    KnownBug(
        "merge-misses-master-grad",
        "Gradient merge adds up a split Linear's gradient in half, in spite of master_grad",
        (
            Sign(
                lambda case: (
                    _merges(case) and case.mastergrad and case.tp > 1 and case.model == "mlp"
                ),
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
        ">3.2.0",
    ),
)
