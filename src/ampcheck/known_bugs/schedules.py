"""Signs of the bugs in the dygraph pipeline schedules."""

from collections.abc import Collection

from ampcheck.cases.case import Case
from ampcheck.known_bugs.signs import (
    COPIES_PART,
    REPLICAS_PART,
    WRONG_GRADIENTS,
    Cases,
    Sign,
    Symptom,
    found,
    in_the_twin,
    is_tied,
    stopped,
)

_TIED_SUM = found("accumulation/mismatch", parameter="embed.weight")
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
        lambda case: _ties_across_stages(case) and case.has("vpp"), _TIED_SUM, WRONG_GRADIENTS
    ),
    "tied-sum-ignores-placements": _in_dygraph(
        lambda case: _ties_across_stages(case) and case.sp,
        _TIED_SUM,
        (*REPLICAS_PART, *COPIES_PART, *WRONG_GRADIENTS),
    ),
    # The empty gradient goes to the process group, and Gloo and NCCL refuse it in different ways.
    "tied-sum-ignores-main-grad": (
        Sign(
            _ties_main_grad,
            stopped(_STAGE, "paddle.distributed.communication", by=("raised", "died")),
        ),
    ),
    "clip-counts-tied-weight-twice": _in_dygraph(
        lambda case: _ties_across_stages(case) and case.has("clip"),
        found("clipping/mismatch"),
        WRONG_GRADIENTS,
    ),
    # It takes a parameter whose gradient is not zero when the input is, such as a bias.
    "dry-run-stays-in-main-grad": _in_dygraph(
        lambda case: bool(case.schedule) and _has_main_grad(case),
        found("accumulation/mismatch", step=0),
        WRONG_GRADIENTS,
        certain=lambda case: case.model == "gpt",
    ),
}
