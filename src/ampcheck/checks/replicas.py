"""Whatever is replicated is bit-identical on every rank, and so are the loss and its scale."""

from collections.abc import Sequence

from ampcheck.checks.evidence import Evidence, Results, and_more, state_roles
from ampcheck.checks.needs import Scope, Stage, declare, tensors


@declare(
    "replicas",
    Stage.REPLICAS,
    Scope("several ranks", lambda e: len(e.trace.ranks) > 1),
    tensors("weight"),
)
def check(evidence: Evidence) -> Results:
    trace = evidence.trace.sketched()
    for role in (*state_roles(trace), "gradient", "drawn", *["buffer"] * bool(evidence.case)):
        found = [
            (*series.disagreements[0], name)
            for name, series in trace.role(role).items()
            if series.disagreements
        ]
        if found:
            step, ranks, name = min(found, key=lambda entry: entry[0])
            if role not in ("gradient", "drawn"):
                step = max(step - 1, 0)  # state is recorded at the step after the one that made it
            message = f"replicas of its {role} differ{and_more(len(found))}"
            yield evidence.finding(f"replicas/{role}", message, step, name, ranks)

    numbers: dict[str, list[Sequence[float | None]]] = {
        "scale": [rank.scales for rank in trace.ranks],
        "loss": [rank.losses for rank in trace.ranks],
    }
    for kind, by_rank in numbers.items():
        for step, values in zip(trace.steps, zip(*by_rank, strict=True), strict=True):
            held = {rank: repr(value) for rank, value in enumerate(values) if value is not None}
            if len(set(held.values())) > 1:
                message = f"the ranks disagree on the {kind}: {', '.join(held.values())}"
                yield evidence.finding(f"replicas/{kind}", message, step, ranks=list(held))
                break
