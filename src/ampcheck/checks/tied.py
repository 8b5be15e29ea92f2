"""The copies that pipeline stages keep of a tied weight are bit-identical at every step."""

from ampcheck.checks.evidence import Evidence, Results, shared_steps
from ampcheck.checks.needs import Scope, declare, probe, tensors
from ampcheck.record.copies import COPIED_ROLES, copies_of, copy_role
from ampcheck.record.trace import STATE_ROLES, Series, differing_rows

_HAS_COPIES = Scope(
    "tied weights under a pipeline schedule",
    lambda e: bool(copies_of(e.trace) or (e.has("tied") and e.case and e.case.schedule)),
)


@declare("tied", _HAS_COPIES, probe("copies"), tensors("weight"))
def check(evidence: Evidence) -> Results:
    trace = evidence.trace
    for copy, original in copies_of(trace).items():
        for role in COPIED_ROLES:
            ours, theirs = trace.role(role).get(original), trace.role(copy_role(role)).get(copy)
            if faults := _faults(ours, theirs):
                step, fault = min(faults)
                if role in STATE_ROLES:
                    step = max(step - 1, 0)  # the step that made it
                ranks = sorted({rank for one in (ours, theirs) if one for rank in one.ranks})
                message = f"its {role} and that of its copy {copy} {fault}"
                yield evidence.finding(f"tied/{role}", message, step, original, ranks)


def _faults(ours: Series | None, theirs: Series | None) -> list[tuple[int, str]]:
    our_steps, their_steps = (set(one.steps if one else ()) for one in (ours, theirs))
    faults = [(step, "are not both there") for step in our_steps ^ their_steps]
    if theirs:  # the check of replicas does not see the copy
        faults += [(step, "differ on some ranks") for step, _ in theirs.disagreements]
    if ours and theirs and (steps := shared_steps(ours, theirs)):
        ours, theirs = ours.at(steps), theirs.at(steps)
        faults += [(steps[row], "differ") for row in differing_rows(ours.values, theirs.values)]
        faults += [
            (step, f"are {one.dtype} and {other.dtype}")
            for step, one, other in zip(steps, ours.layouts, theirs.layouts, strict=True)
            if one.dtype != other.dtype
        ]
    return faults
