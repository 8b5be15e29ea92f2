"""Each step moves weights and moments as a float64 optimizer would, given the same gradients.

A regression in Paddle's optimizer moves the baseline too, and only this check sees it.
"""

import numpy as np

from ampcheck.cases.recipe import BETA1, BETA2, LR_DECAY
from ampcheck.checks.evidence import (
    Errors,
    Evidence,
    Results,
    coarsest,
    given,
    in_roundings,
    per_step,
    rounding,
)
from ampcheck.checks.needs import declare, tensors
from ampcheck.record.halves import rounded
from ampcheck.record.trace import STATE_ROLES, Floats, Series, differing_rows


@declare("updates", tensors("weight"), tensors("gradient"))
def check(evidence: Evidence) -> Results:
    trace = evidence.trace
    errors: dict[str, Errors] = {"weight": {}, "moment1": {}, "moment2": {}}
    changed, stale, absent = [], [], []
    for name, spec in trace.setup.parameters.items():
        state = {role: trace.role(role)[name] for role in STATE_ROLES if name in trace.role(role)}
        # Batch norm's statistics count as parameters, and move without the optimizer.
        if not spec.trainable or "weight" not in state or not state["weight"].steps:
            continue
        gradient = trace.role("gradient").get(name)
        applied = gradient.steps if gradient else []
        for step, role in _changes_without_update(state, applied):
            changed.append((step, name, f"its {role} changed in a step that was skipped"))
        if "master" in state:
            message = "the half weight is not its master weight, rounded"
            stale += [(max(step - 1, 0), name, message) for step in _unrounded_steps(state)]
        if not gradient or not applied:
            continue
        needed = STATE_ROLES[2:] if given(evidence.recipe).optimizer == "adamw" else ()
        if lacking := [
            r for r in needed if r not in state or applied[-1] + 1 not in state[r].steps
        ]:
            absent.append((applied[0], name, f"the optimizer keeps no {lacking[0]}"))
            continue
        for role, error in _update_errors(evidence, name, state, gradient).items():
            errors[role][name] = applied, error
    yield from evidence.first_of("updates/skipped-step-changed", changed)
    yield from evidence.first_of("updates/stale-weight", stale)
    yield from evidence.first_of("updates/no-state", absent)
    for role, by_parameter in errors.items():
        what = f"the new {role} is not a float64 optimizer's: it is off by {{:.3g}} rounding errors"
        if by_parameter or (role == "weight" and not absent):
            yield from evidence.judge(f"updates/{role}", "update", by_parameter, what)


def _update_errors(
    evidence: Evidence, name: str, state: dict[str, Series], gradient: Series
) -> dict[str, Floats]:
    trace, recipe, spec = (
        evidence.trace,
        given(evidence.recipe),
        evidence.trace.setup.parameters[name],
    )
    steps, after = gradient.steps, [step + 1 for step in gradient.steps]
    g = gradient.values
    # A gradient that is still partial is summed inside the update, in its own dtype.
    is_summed_later = any("sum" in layout.placements for layout in gradient.layouts)
    g_unit = rounding(gradient.magnitudes, coarsest(gradient) if is_summed_later else "fp32")
    rates = trace.setup.learning_rate * spec.lr_factor / (1 + LR_DECAY * np.array(steps))
    lr = per_step(rates, g)
    old, new = _weights_at(state, steps), _weights_at(state, after)
    if recipe.optimizer == "sgd":
        return {"weight": in_roundings(new, old - lr * g, rounding(abs(old), "fp32") + lr * g_unit)}

    m_old, v_old, m, v = (
        _values_at(state[role], at, np.zeros_like(g))
        for at in (steps, after)
        for role in ("moment1", "moment2")
    )
    m_wanted = BETA1 * m_old + (1 - BETA1) * g
    v_wanted = BETA2 * v_old + (1 - BETA2) * g**2
    m_unit = rounding(abs(m_old), "fp32") + (1 - BETA1) * g_unit
    # 1 - beta is only as exact as beta is in fp32.
    v_unit = rounding(v_old + g**2, "fp32") + (1 - BETA2) * 2 * gradient.magnitudes * g_unit
    # The weights follow from the moments as they are, which the lines above vouch for.
    stepped = trace.ranks[gradient.ranks[0]].stepped
    skipped = np.cumsum(np.logical_not(stepped))[np.array(steps) - trace.setup.first_step]
    count = per_step(np.array(after) - skipped, g)
    with np.errstate(invalid="ignore"):
        move = lr * m / (1 - BETA1**count) / (np.sqrt(v / (1 - BETA2**count)) + recipe.epsilon)
    wanted = old * (1 - lr * spec.weight_decay) - move
    unit = rounding(abs(old) + abs(move) / (1 - BETA2**count), "fp32")
    return {
        "weight": in_roundings(new, wanted, unit),
        "moment1": in_roundings(m, m_wanted, m_unit + rounding(abs(g), "fp32")),
        "moment2": in_roundings(v, v_wanted, v_unit),
    }


def _values_at(series: Series, steps: list[int], default: Floats) -> Floats:
    """State that does not exist before the first update takes its default."""
    held = [row for row, step in enumerate(steps) if step in series.steps]
    values = default.copy()
    values[held] = series.at([steps[row] for row in held]).values
    return values


def _weights_at(state: dict[str, Series], steps: list[int]) -> Floats:
    weights = state["weight"].at(steps).values
    return _values_at(state["master"], steps, weights) if "master" in state else weights


def _changes_without_update(state: dict[str, Series], applied: list[int]) -> list[tuple[int, str]]:
    idle = [s for s in state["weight"].steps if s not in applied and s + 1 in state["weight"].steps]
    changes = []
    for role, series in state.items():
        if steps := [step for step in idle if step + 1 in series.steps]:
            new = series.at([step + 1 for step in steps]).values
            fresh = state["weight"].at(steps).values if role == "master" else np.zeros_like(new)
            old = _values_at(series, steps, fresh)
            changes += [(steps[row], role) for row in differing_rows(old, new)]
    return changes


def _unrounded_steps(state: dict[str, Series]) -> list[int]:
    master = state["master"]
    wanted = rounded(master.values, coarsest(state["weight"]))
    rows = differing_rows(wanted, state["weight"].at(master.steps).values)
    return [master.steps[row] for row in rows]
