"""Parameters, gradients and optimizer state are placed as the layout requires."""

from ampcheck.checks.evidence import Evidence, Found, Results, given
from ampcheck.checks.needs import BASELINE, CASES, Scope, Stage, declare, tensors
from ampcheck.checks.verdict import Facts
from ampcheck.record.layout import Layout
from ampcheck.record.placements import leaves_empty_shard
from ampcheck.record.series import differing_rows
from ampcheck.record.trace import STATE_ROLES, ParameterSpec

_SHARDED_FROM_STAGE = {"master": 1, "moment1": 1, "moment2": 1, "weight": 3}
_SHARDABLE_OPTIMIZERS = ("adamw", "sgd")
"""dist.shard_optimizer takes only these. Paddle promises no placement for the others' state."""
_HAS_PLACEMENTS = Scope("auto-parallel tensors", lambda evidence: not evidence.has("fleet"))


@declare("plan", Stage.PLACEMENT, CASES)
def check_plan(evidence: Evidence) -> Results:
    case, trace = given(evidence.case), evidence.trace
    specs = trace.setup.parameters
    for pattern in trace.setup.unmatched_patterns:
        yield evidence.finding("placements/unmatched", f"the plan's {pattern!r} matches no layer")
    is_split = any(
        s.tp_dim is not None or 0 < len(s.ranks) < case.dp * case.tp for s in specs.values()
    )
    if case.tp > 1 and not is_split:
        yield evidence.finding("placements/nothing-sharded", "the plan splits no parameter")
    if idle := sorted(set(range(case.ranks)).difference(*(spec.ranks for spec in specs.values()))):
        message = "the plan gives these ranks no parameter"
        yield evidence.finding("placements/nothing-sharded", message, ranks=idle)


@declare("placements", Stage.PLACEMENT, _HAS_PLACEMENTS, tensors("weight"))
def check(evidence: Evidence) -> Results:
    trace, stage = evidence.trace, evidence.run.zero
    if evidence.has("tensorfusion"):  # it shards flat buffers, which are recorded whole
        stage = 0
    specs = trace.setup.parameters
    # Paddle shards only the gradients that the backward pass leaves partial.
    over_dp = {raw.layouts[-1].over("dp")[0] for raw in trace.role("raw").values() if raw.steps}
    if stage >= 2 and over_dp and "S" not in over_dp and not evidence.has("static"):
        message = f"stage {stage} must shard the gradients, and none is sharded"
        facts: Facts = {"axis": "dp", "wanted": "S"}
        yield evidence.finding("placements/gradient", message, trace.steps[0], facts=facts)

    # Until it is resumed, a relayout case trains under another layout.
    loads = trace.ranks[0].probes.checkpoint if evidence.has("relayout") else None
    since = loads[-1].step + 1 if loads else 0
    for role in STATE_ROLES:
        found: list[Found] = []
        for name, series in trace.role(role).items():
            rule = trace.setup.rules.get(name)
            if role != "weight" and rule and rule.kind not in _SHARDABLE_OPTIMIZERS:
                continue
            latest_first = zip(series.layouts[::-1], series.steps[::-1], strict=True)
            first_steps = {layout: step for layout, step in latest_first if step >= since}
            for layout, step in first_steps.items():
                if wrong := _misplacement(
                    stage, role, specs[name], layout, series.values.shape[1:]
                ):
                    found.append((step, name, f"its {role} {wrong[0]}", wrong[1]))
        yield from evidence.first_of(f"placements/{role}", found)


def _misplacement(
    stage: int, role: str, spec: ParameterSpec, layout: Layout, shape: tuple[int, ...]
) -> tuple[str, Facts] | None:
    """Return how the tensor's layout differs from the planned one, as a message and its facts."""
    if not spec.ranks:
        return None
    if sorted(layout.ranks) != sorted(spec.ranks):
        facts: Facts = {"axis": "ranks", "found": len(layout.ranks), "wanted": len(spec.ranks)}
        return f"is on ranks {list(layout.ranks)}, not {spec.ranks}", facts
    over_dp, over_tp = layout.over("dp"), layout.over("mp")
    if shape[:1] == (1,) and role.startswith("moment") and over_dp == over_tp == "R":
        return None  # Paddle does not split the moments of a single row
    if over_tp != (wanted := "R" if spec.tp_dim is None else f"S{spec.tp_dim}"):
        facts = {"axis": "tp", "found": over_tp, "wanted": wanted}
        return f"is {over_tp} over the tensor-parallel axis, not {wanted}", facts
    if stage < _SHARDED_FROM_STAGE[role]:
        is_wrong, wanted, demand = over_dp != "R", "R", "not R"
    else:
        free = [size for dim, size in enumerate(shape) if dim != spec.tp_dim]
        dp = next((axis.size for axis in layout.axes if axis.name == "dp"), 1)
        fills_all = bool(free) and shape[0] > 1 and not leaves_empty_shard(free[0], dp)
        is_wrong = fills_all and not over_dp.startswith("S")
        wanted, demand = "S", f"and stage {stage} must shard it"
    facts = {"axis": "dp", "found": over_dp, "wanted": wanted}
    return (f"is {over_dp} over the data-parallel axis, {demand}", facts) if is_wrong else None


@declare("initial weights", Stage.PLACEMENT, CASES, BASELINE)
def check_initial_weights(evidence: Evidence) -> Results:
    """The joined shards must be the weights that the baseline starts from."""
    found = []
    for name, expected in given(evidence.baseline).role("weight").items():
        actual = evidence.trace.role("weight").get(name)
        if not actual or not actual.steps:
            found.append((0, name, "no rank holds this weight"))
        elif actual.steps[0] == 0 and differing_rows(actual.values[:1], expected.values[:1]):
            found.append((0, name, "the weight changed before the first step"))
    yield from evidence.first_of("placements/initial-weight", found)
