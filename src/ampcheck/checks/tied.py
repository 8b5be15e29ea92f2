"""The copies that pipeline stages keep of a tied weight are bit-identical at every step."""

from ampcheck.checks.evidence import Evidence, Results, shared_steps
from ampcheck.checks.needs import Scope, Stage, declare, probe, tensors
from ampcheck.record.copies import COPIED_ROLES, copies_of, copy_role
from ampcheck.record.series import Series, differing_rows
from ampcheck.record.trace import STATE_ROLES


def _has_copies(evidence: Evidence) -> bool:
    """Without syncshared, a static graph sends its one tied weight to the last stage."""
    is_scheduled = evidence.has("tied") and evidence.case and evidence.case.schedule
    is_copied = evidence.has("syncshared") or not evidence.has("static")
    return bool(copies_of(evidence.trace) or (is_scheduled and is_copied))


_HAS_COPIES = Scope("tied weights under a pipeline schedule", _has_copies)


@declare("tied", Stage.REPLICAS, _HAS_COPIES, probe("copies"), tensors("weight"))
def check(evidence: Evidence) -> Results:
    trace = evidence.trace
    for copy, original in copies_of(trace).items():
        for role in COPIED_ROLES:
            ours, theirs = trace.role(role).get(original), trace.role(copy_role(role)).get(copy)
            if differences := _differences(ours, theirs):
                step, difference = min(differences)
                if role in STATE_ROLES:
                    step = max(step - 1, 0)  # state is recorded one step after its update
                ranks = sorted({rank for side in (ours, theirs) if side for rank in side.ranks})
                message = f"its {role} and that of its copy {copy} {difference}"
                yield evidence.finding(f"tied/{role}", message, step, original, ranks)


def _differences(ours: Series | None, theirs: Series | None) -> list[tuple[int, str]]:
    our_steps, their_steps = (set(side.steps if side else ()) for side in (ours, theirs))
    differences = [(step, "are not both there") for step in our_steps ^ their_steps]
    if theirs:  # the check of replicas does not see the copy
        differences += [(step, "differ on some ranks") for step, _ in theirs.disagreements]
    if ours and theirs and (steps := shared_steps(ours, theirs)):
        ours, theirs = ours.at(steps), theirs.at(steps)
        differences += [
            (steps[row], "differ") for row in differing_rows(ours.values, theirs.values)
        ]
        differences += [
            (step, f"are {our.dtype} and {their.dtype}")
            for step, our, their in zip(steps, ours.layouts, theirs.layouts, strict=True)
            if our.dtype != their.dtype
        ]
    return differences
