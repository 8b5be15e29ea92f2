"""Bugs in the dygraph pipeline schedules."""

from collections.abc import Callable, Collection

from ampcheck.cases.case import Case
from ampcheck.known_bugs.entry import Sign
from ampcheck.known_bugs.terms import (
    COPIES_PART,
    IN_THE_TWIN,
    REPLICAS_PART,
    WRONG_GRADIENTS,
    is_tied,
)

_TIED_SUM = r"\[accumulation/mismatch\] step \d+, embed\.weight,"


def _ties_across_stages(case: Case) -> bool:
    return bool(case.schedule) and is_tied(case)


def _in_dygraph(
    hits: Callable[[Case], bool], symptom: str, aftermath: Collection[str], is_certain: bool = True
) -> tuple[Sign, Sign]:
    """A static case has schedules of its own, and meets these only in its twin."""
    return (
        Sign(lambda case: hits(case) and not case.has("static"), symptom, aftermath, is_certain),
        Sign(lambda case: hits(case) and case.has("static"), IN_THE_TWIN, is_certain=False),
    )


SIGNS = {
    "vpp-sums-tied-gradient-twice": _in_dygraph(
        lambda case: _ties_across_stages(case) and case.has("vpp"), _TIED_SUM, WRONG_GRADIENTS
    ),
    "tied-sum-ignores-placements": _in_dygraph(
        lambda case: _ties_across_stages(case) and case.sp,
        _TIED_SUM,
        (*REPLICAS_PART, *COPIES_PART, *WRONG_GRADIENTS),
    ),
    "tied-sum-ignores-main-grad": (
        Sign(
            lambda case: _ties_across_stages(case) and case.zero >= 2 and case.mastergrad,
            r"\[run/(raised|died)\].* in _sync_shared_param_grads",
        ),
    ),
    "clip-counts-tied-weight-twice": _in_dygraph(
        lambda case: _ties_across_stages(case) and case.has("clip"),
        r"\[clipping/mismatch\]",
        WRONG_GRADIENTS,
    ),
    "dry-run-stays-in-main-grad": _in_dygraph(
        lambda case: bool(case.schedule) and case.zero >= 2 and case.mastergrad,
        r"\[accumulation/mismatch\] step 0,",
        WRONG_GRADIENTS,
        is_certain=False,
    ),
}
