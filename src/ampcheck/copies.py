"""Makes one parameter of the two copies that pipeline stages keep of a tied weight."""

from ampcheck.trace import STATE_ROLES, Series, Trace, differing_rows


def merge_copies(trace: Trace) -> Trace:
    """Afterwards a copy is one more replica of its original, and their micro-batches add up."""
    for copy, original in trace.ranks[0].probes.get("copies", {}).items():
        del trace.setup.parameters[copy]
        for role, by_name in trace.tensors.items():
            theirs, ours = by_name.pop(copy, None), by_name.get(original)
            if theirs is None and ours is None:
                continue
            if role.startswith("micro"):
                _add(by_name, original, theirs)
            elif role in (*STATE_ROLES, "gradient") and ours is not None:
                ours.disagreements = sorted([*ours.disagreements, *_disagreements(ours, theirs)])
    return trace


def _add(by_name: dict[str, Series], name: str, theirs: Series | None) -> None:
    if (ours := by_name.pop(name, None)) and theirs:
        steps = sorted(set(ours.steps) & set(theirs.steps))
        total, theirs = ours.at(steps), theirs.at(steps)
        total.values += theirs.values
        total.magnitudes += theirs.magnitudes
        by_name[name] = total


def _disagreements(ours: Series, theirs: Series | None) -> list[tuple[int, tuple[int, ...]]]:
    if theirs is None:
        return [(step, ours.ranks) for step in ours.steps]
    both = sorted(set(ours.steps) & set(theirs.steps))
    steps = set(ours.steps) ^ set(theirs.steps)
    steps |= {both[row] for row in differing_rows(ours.at(both).values, theirs.at(both).values)}
    return theirs.disagreements + [(step, ours.ranks + theirs.ranks) for step in steps]
