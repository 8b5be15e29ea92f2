"""Merges the copies that pipeline stages keep of a tied weight into one parameter."""

from ampcheck.record.series import Series
from ampcheck.record.trace import STATE_ROLES, Trace

COPIED_ROLES = (*STATE_ROLES, "gradient")


def copy_role(role: str) -> str:
    return f"copied {role}"


def copies_of(trace: Trace) -> dict[str, str]:
    """Return the original's name for each copy that a later stage holds."""
    return {copy: original for rank in trace.ranks for copy, original in rank.probes.copies.items()}


def merge_copies(trace: Trace) -> Trace:
    """Remove the copies, so that the trace has exactly the baseline's parameters.

    A copy's micro-batch gradients are added to its original's. Tensors that must equal the
    original's move to `copy_role`, where only the check of tied weights reads them.
    """
    copies = copies_of(trace)
    for rank in trace.ranks:  # under fleet, a rank knows only its own copies
        rank.probes.copies = copies
    for copy, original in copies.items():
        trace.setup.parameters.pop(copy, None)
        for role, by_name in list(trace.tensors.items()):
            theirs = by_name.pop(copy, None)
            if role.startswith("micro"):
                _add(by_name, original, theirs)
            elif role in COPIED_ROLES and theirs:
                trace.tensors.setdefault(copy_role(role), {})[copy] = theirs
    return trace


def _add(by_name: dict[str, Series], name: str, theirs: Series | None) -> None:
    if (ours := by_name.pop(name, None)) and theirs:
        steps = sorted(set(ours.steps) & set(theirs.steps))
        total, theirs = ours.at(steps), theirs.at(steps)
        total.values += theirs.values
        total.magnitudes += theirs.magnitudes
        by_name[name] = total
