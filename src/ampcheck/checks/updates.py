"""Each step moves weights and state as a float64 optimizer would, given the same gradients.

A regression in Paddle's optimizer changes the baseline too, so only this check finds it.
"""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from ampcheck.checks.evidence import (
    Errors,
    Evidence,
    Found,
    Results,
    Unchecked,
    coarsest,
    in_roundings,
    per_step,
    rounding,
    state_roles,
)
from ampcheck.checks.needs import Stage, declare, readable, tensors
from ampcheck.checks.optimizers import OPTIMIZERS, Updates
from ampcheck.record.halves import rounded
from ampcheck.record.sampling import largest_role
from ampcheck.record.series import Floats, Series, differing_rows
from ampcheck.record.trace import Trace

State = dict[str, Series]

_NO_RULE = (
    "there is no float64 rule for it. `ampcheck run --model` compares such an optimizer with its "
    "own fp32 steps"
)


@declare(
    "stored weights", Stage.UPDATES, tensors("weight"), readable("gradient"), readable("state")
)
def check_stored(evidence: Evidence) -> Results:
    changed: list[Found] = []
    stale: list[Found] = []
    for name, state in _trained(evidence.trace).items():
        gradient = evidence.trace.role("gradient").get(name)
        for step, role in _changes_without_update(state, gradient.steps if gradient else []):
            changed.append((step, name, f"its {role} changed in a step that was skipped"))
        if "master" in state:
            message = "the half weight is not its master weight, rounded"
            stale += [(max(step - 1, 0), name, message) for step in _unrounded_steps(state)]
    yield from evidence.first_of("updates/skipped-step-changed", changed)
    yield from evidence.first_of("updates/stale-weight", stale)


@declare(
    "updates",
    Stage.UPDATES,
    tensors("weight"),
    tensors("gradient"),
    readable("rules"),
    readable("state"),
)
def check(evidence: Evidence) -> Results:
    trace = evidence.trace
    errors: dict[str, Errors] = defaultdict(dict)
    absent: list[Found] = []
    unknown = set()
    for name, state in _trained(trace).items():
        if not (gradient := trace.role("gradient").get(name)) or not (steps := gradient.steps):
            continue
        kind = trace.setup.rules[name].kind
        optimizer = OPTIMIZERS.get(kind)
        if not optimizer and evidence.own_steps:
            errors["weight"][name] = steps, _own_step_errors(evidence.own_steps, name, state, steps)
            continue
        if not optimizer or (optimizer.needs_whole_tensors and gradient.is_sample):
            unknown.add(f"{kind} on sampled tensors" if optimizer else kind)
            continue
        kept = [role for role, series in state.items() if steps[-1] + 1 in series.steps]
        if lacking := [role for role in optimizer.state if role not in kept]:
            absent.append((steps[0], name, f"the optimizer keeps no {lacking[0]}"))
            continue
        for elements in (gradient, state, state), *_largest(trace, name, state, gradient):
            updates = _updates(evidence, name, *elements)
            for role, (wanted, unit) in optimizer.expect(updates).items():
                sizes = in_roundings(updates.new[role], wanted, unit)
                errors[role][name] = steps, np.maximum(sizes, errors[role].get(name, ((), 0))[1])
    yield from evidence.first_of("updates/no-state", absent)
    for kind in sorted(unknown):
        yield Unchecked(f"updates by {kind}", _NO_RULE)
    for role in errors or ["weight"] * (not absent and not unknown):
        whose = "the fp32 one-rank" if evidence.own_steps else "a float64"
        what = f"the new {role} is not {whose} optimizer's: it is off by {{:.3g}} rounding errors"
        yield from evidence.judge(f"updates/{role}", "update", errors[role], what)


def _trained(trace: Trace) -> dict[str, State]:
    """Return each trainable parameter's state. This leaves out batch norm's statistics."""
    roles = {role: trace.role(role) for role in state_roles(trace)}
    return {
        name: {role: by_name[name] for role, by_name in roles.items() if name in by_name}
        for name, spec in trace.setup.parameters.items()
        if spec.trainable and name in roles["weight"] and roles["weight"][name].steps
    }


def _largest(
    trace: Trace, name: str, state: State, sample: Series
) -> Iterator[tuple[Series, State, State]]:
    """Yield each rank's gradient, old state and new state where its gradient is largest."""
    for rank in range(len(trace.ranks)) if sample.is_sample else ():
        old, new = (
            {
                role: series
                for role in ("gradient", *state)
                if (series := trace.role(largest_role(rank, when, role)).get(name))
                if series.steps == [step + (when == "new") for step in sample.steps]
            }
            for when in ("old", "new")
        )
        if (gradient := old.pop("gradient", None)) and old.keys() == new.keys() == state.keys():
            yield replace(gradient, layouts=sample.layouts), old, new


def _updates(
    evidence: Evidence, name: str, gradient: Series, before: State, after: State
) -> Updates:
    rule, steps, g = evidence.trace.setup.rules[name], gradient.steps, gradient.values
    # A gradient that is still partial is summed inside the update, in its own dtype.
    is_summed_later = any("Psum" in layout.placements for layout in gradient.layouts)
    g_unit = rounding(gradient.magnitudes, coarsest(gradient) if is_summed_later else "fp32")
    old, new = (
        {
            role: weights_at(state, at) if role == "weight" else _at(rows, at, np.zeros_like(g))
            for role, rows in state.items()
            if role != "master"
        }
        for state, at in ((before, steps), (after, [step + 1 for step in steps]))
    )
    powers = {}
    for beta in {"beta1", "beta2"}.intersection(rule.settings):
        sequence = rule.settings[beta] ** np.arange(1, len(steps) + 1)
        first = evidence.trace.role(f"{beta}_pow_acc").get(name)
        if not evidence.case and first and first.steps and rule.settings[beta]:
            sequence *= first.values.flat[0] / rule.settings[beta]  # a script may have resumed
        powers[beta] = per_step(sequence, g)
    rate = per_step(evidence.trace.rates(name, steps), g)
    return Updates(rule, rate, g, gradient.magnitudes, g_unit, old, new, powers)


def _own_step_errors(own: Trace, name: str, state: State, steps: list[int]) -> Floats:
    """Return each update's error against the same optimizer in fp32 on one rank."""
    after = [step + 1 for step in steps]
    old, wanted = weights_at(state, steps), own.role("weight")[name].values_at(after)
    unit = rounding(abs(old) + abs(wanted - old), "fp32")
    return in_roundings(weights_at(state, after), wanted, unit)


def _at(series: Series, steps: list[int], default: Floats) -> Floats:
    """Return the values at `steps`, with `default` for state that does not exist yet."""
    held = [row for row, step in enumerate(steps) if step in series.steps]
    values = default.copy()
    values[held] = series.values_at([steps[row] for row in held])
    return values


def weights_at(state: State, steps: list[int]) -> Floats:
    """Return the master weight where there is one, and otherwise the weight."""
    weights = state["weight"].values_at(steps)
    return _at(state["master"], steps, weights) if "master" in state else weights


def _changes_without_update(state: State, applied: list[int]) -> list[tuple[int, str]]:
    idle = [s for s in state["weight"].steps if s not in applied and s + 1 in state["weight"].steps]
    changes = []
    for role, series in state.items():
        # The initial value is known only for master weights and Adam's moments.
        is_known = role in ("master", "moment1", "moment2")
        steps = [s for s in idle if s + 1 in series.steps and (is_known or s in series.steps)]
        if steps:
            new = series.values_at([step + 1 for step in steps])
            fresh = state["weight"].values_at(steps) if role == "master" else np.zeros_like(new)
            changes += [
                (steps[row], role) for row in differing_rows(_at(series, steps, fresh), new)
            ]
    return changes


def _unrounded_steps(state: State) -> list[int]:
    master = state["master"]
    wanted = rounded(master.values, coarsest(state["weight"]))
    rows = differing_rows(wanted, state["weight"].values_at(master.steps))
    return [master.steps[row] for row in rows]
