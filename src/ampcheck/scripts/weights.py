"""Checks of a script's weights: equal replicas, updates that survive rounding, and placements."""

from collections.abc import Sequence

import numpy as np

from ampcheck import thresholds
from ampcheck.checks.evidence import and_more
from ampcheck.checks.verdict import Facts
from ampcheck.record.series import Series
from ampcheck.scripts.mistakes import HALVES, Findings, finding
from ampcheck.scripts.observed import Observed

_UNSYNCHRONISED = {
    "weight": (
        "loop/replicas-start-apart",
        "the ranks start from different weights. Build the network under one seed on every rank",
    ),
    "gradient": (
        "loop/not-synchronised",
        "each rank stepped on a gradient of its own. Call the DataParallel wrapper, and not the "
        "network inside it, outside no_sync() for the last micro-batch. It does not reduce "
        "main_grad: call fused_allreduce_gradients for that",
    ),
}
_UNSYNCHRONISED_IN_FLEET = {
    "weight": "the ranks start from different weights. Call fleet.distributed_model(network)",
    "gradient": "ranks that hold the same weight stepped on different gradients. Step the "
    "optimizer that fleet.distributed_optimizer returns. Give tensor-parallel ranks the same batch "
    "and dropout masks. Under sequence parallelism, mark each weight that sees a part of the "
    "sequence, and call register_sequence_parallel_allreduce_hooks",
}
_NOT_DISTRIBUTED = {
    "clip": (
        "loop/optimizer-not-distributed",
        "each rank clips by the norm of its own part of the gradients, so the ranks drift apart. "
        "Call optimizer = fleet.distributed_optimizer(optimizer)",
    ),
    "scaler": (
        "loop/scaler-not-distributed",
        "each rank looks for an overflow only in its own part of the gradients, so some ranks "
        "would step while others skip. Call scaler = fleet.distributed_scaler(scaler), or give "
        "the scaler to group_sharded_parallel",
    ),
    "reduction": (
        "loop/not-synchronised",
        "each rank updated its shard with the gradient of its own batch alone. Call "
        "optimizer.step(), or optimizer.reduce_gradients() before optimizer._step()",
    ),
}


def check_synchronisation(observed: Observed) -> Findings:
    """The ranks step as one, and replicas have equal weights and gradients at the first step."""
    if mistakes := list(_check_distributed(observed)):
        yield from mistakes
        return
    line = observed.steps[0][0].backward_line or observed.steps[0][0].line
    for role, (code, message) in _UNSYNCHRONISED.items():
        apart = [
            (name, *series.disagreements[0])
            for name, series in observed.trace.role(role).items()
            if series.steps
            and series.disagreements
            and series.disagreements[0][0] == series.steps[0]
        ]
        if apart and (role == "weight" or observed.notes.is_dense):
            name, step, ranks = apart[0]
            message = _UNSYNCHRONISED_IN_FLEET[role] if observed.notes.is_hybrid else message
            yield finding(code, message + and_more(len(apart)), line, step, name, ranks)
            return


def _check_distributed(observed: Observed) -> Findings:
    """Under fleet, the clip, the scaler and the sharded update take all ranks into account."""
    # A script may average the gradients by other means, and then no ranks' values cancel.
    raws = observed.trace.role("raw").values()
    are_apart = any(np.any(raw.magnitudes > abs(raw.values)) for raw in raws)
    for part in observed.notes.left_to_each_rank:
        if part != "reduction" or are_apart:
            line, ranks = observed.steps[0][0].line, range(len(observed.steps))
            yield finding(*_NOT_DISTRIBUTED[part], line, 0, ranks=ranks)


def without_masters(observed: Observed) -> dict[str, Series]:
    """Return the half weights that the optimizer updates without an fp32 master copy."""
    trace = observed.trace
    return {
        name: weight
        for name, weight in trace.role("weight").items()
        if name in trace.role("gradient") and name not in trace.role("master")
        if weight.steps and weight.layouts[0].dtype in HALVES and "state" not in trace.missing
    }


def check_master_weights(observed: Observed) -> Findings:
    """Half weights without master weights lose few of their updates to rounding."""
    trace, shares, lost, due = observed.trace, {}, 0, 0
    for name, weight in without_masters(observed).items():
        gradient = trace.role("gradient")[name]
        steps = [
            s for s in gradient.steps if s + 1 in weight.steps and any(trace.ranks[0].rates[s])
        ]
        moves = gradient.values_at(steps) != 0
        stays = moves & (weight.values_at(steps) == weight.values_at([s + 1 for s in steps]))
        lost, due = lost + int(stays.sum()), due + int(moves.sum())
        if stays.any():
            shares[name] = stays.sum() / moves.sum(), steps[int(np.argwhere(stays)[0][0])]
    if lost > thresholds.MOST_LOST_UPDATES * due:
        name = max(shares, key=shares.__getitem__)
        weight, (share, step) = trace.role("weight")[name], shares[name]
        message = (
            f"{share:.0%} of its updates, and {lost / due:.0%} of all, rounded away: the weights "
            f"are {weight.layouts[0].dtype} and have no fp32 master copy. Pass the optimizer to "
            "paddle.amp.decorate, or give it multi_precision=True"
        )
        yield finding(
            "updates/rounded-away", message, observed.steps[0][step].line, step, name, weight.ranks
        )


def check_placements(observed: Observed) -> Findings:
    """The optimizer must keep the script's placements, and shard as its stage says."""
    trace, stage, line = observed.trace, observed.run.zero, observed.steps[0][0].line
    for name, weight in trace.role("weight").items():
        # The update gives a weight the placement of state that the script has placed by hand.
        asked = [
            _splits(series.layouts[0].placements)
            for role in trace.state_roles
            if (series := trace.role(role).get(name)) and series.steps[:1] == [0]
            if role == "weight" or not stage
        ]
        for step, layout in zip(weight.steps, weight.layouts, strict=True):
            if asked and _splits(layout.placements) not in asked:
                first = weight.layouts[0].placements
                message = (
                    f"its weight was placed {first}, and the update left it {layout.placements}"
                )
                is_tp = not asked[0] and layout.over("dp") == "R" and len(layout.axes) > 1
                facts: Facts = {"axis": "tp", "wanted": "R"} if is_tp else {}
                yield finding(
                    "placements/weight", message, line, step - 1, name, layout.ranks, facts
                )
                return
    states = [
        series.layouts[-1]
        for role in trace.setup.state_roles
        for series in trace.role(role).values()
        if series.steps
    ]
    if (
        stage
        and any(layout.axes for layout in states)
        and not any(_splits(layout.placements) for layout in states)
    ):
        message = f"stage {stage} must shard the optimizer's state, and none of it is sharded"
        yield finding(
            f"placements/{trace.setup.state_roles[0]}", message, line, 0, ranks=states[0].ranks
        )


def check_static(observed: Observed) -> Findings:
    """A static graph's weights change, and stay finite."""
    weights, line = observed.trace.role("weight"), observed.steps[0][0].line
    for name, weight in weights.items():
        if len(rows := np.argwhere(~np.isfinite(weight.values))):
            step = max(weight.steps[int(rows[0][0])] - 1, 0)
            yield finding(
                "scaling/not-finite", "the weight is not finite", line, step, name, weight.ranks
            )
            return
    if len(observed.trace.steps) > 2 and not any(
        np.ptp(weight.values, axis=0).any() for weight in weights.values() if weight.steps
    ):
        yield finding(
            "updates/weight",
            "no weight changed in any step",
            line,
            0,
            ranks=range(len(observed.steps)),
        )


def _splits(placements: Sequence[str]) -> list[str]:
    return [placement for placement in placements if placement != "R"]
