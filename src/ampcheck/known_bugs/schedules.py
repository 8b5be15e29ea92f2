"""Signs of the bugs in the dygraph pipeline schedules."""

from collections.abc import Collection

from ampcheck.cases.case import Case
from ampcheck.known_bugs.signs import (
    COPIES_PART,
    NO_MEMORY,
    REPLICAS_PART,
    WRONG_GRADIENTS,
    Cases,
    Factors,
    Sign,
    Symptom,
    in_the_twin,
    is_tied,
    stopped,
    times,
)

_SUM = "accumulation/mismatch"
_DOUBLED = times(_SUM, parameter="embed.weight", factors=lambda *_: Factors(2, 2))
# Only one rank's part of the head's gradient is in the sum.
_PARTLY_SUMMED = times(
    _SUM, parameter="embed.weight", factors=lambda case, _: Factors(0.5 / case.tp, 1, rest=0.9)
)
# The dry run is one more pass, on other inputs.
_ONE_PASS_MORE = times(_SUM, step=0, factors=lambda *_: Factors(0.5, 2, rest=0.9))
_COUNTED_TWICE = times("clipping/mismatch", factors=lambda *_: Factors(0.5**0.5, 1))
_STAGE = "paddle.distributed.auto_parallel.pipelining.stage"


def _ties_across_stages(case: Case) -> bool:
    return bool(case.schedule) and is_tied(case)


def _has_main_grad(case: Case) -> bool:
    return case.zero >= 2 and case.mastergrad


def _ties_main_grad(case: Case) -> bool:
    return _ties_across_stages(case) and _has_main_grad(case)


def _in_dygraph(
    hits: Cases, symptom: Symptom, aftermath: Collection[str], certain: Cases | bool = True
) -> tuple[Sign, Sign]:
    """A static case has schedules of its own, and meets these only in its twin."""
    own = Sign(lambda case: hits(case) and not case.has("static"), symptom, aftermath, certain)
    return own, in_the_twin(hits)


SIGNS = {
    "vpp-sums-tied-gradient-twice": _in_dygraph(
        lambda case: _ties_across_stages(case) and case.has("vpp"), _DOUBLED, WRONG_GRADIENTS
    ),
    "tied-sum-ignores-placements": _in_dygraph(
        lambda case: _ties_across_stages(case) and case.sp,
        _PARTLY_SUMMED,
        (*REPLICAS_PART, *COPIES_PART, *WRONG_GRADIENTS),
    ),
    # The empty gradient goes to the process group, and Gloo and NCCL refuse it in different ways.
    "tied-sum-ignores-main-grad": (
        Sign(
            _ties_main_grad,
            stopped(_STAGE, "paddle.distributed.communication", error=NO_MEMORY, signal="SIGABRT"),
        ),
    ),
    "clip-counts-tied-weight-twice": _in_dygraph(
        lambda case: _ties_across_stages(case) and case.has("clip"),
        _COUNTED_TWICE,
        WRONG_GRADIENTS,
    ),
    # It takes a parameter whose gradient is not zero when the input is, such as a bias.
    "dry-run-stays-in-main-grad": _in_dygraph(
        lambda case: bool(case.schedule) and _has_main_grad(case),
        _ONE_PASS_MORE,
        WRONG_GRADIENTS,
        certain=lambda case: case.model == "gpt",
    ),
}
