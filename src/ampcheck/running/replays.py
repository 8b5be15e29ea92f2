"""Builds the orders for the fp32 runs that repeat a run's steps from its recorded state."""

from collections.abc import Sequence

import numpy as np

from ampcheck import thresholds
from ampcheck.cases.description import RunDescription
from ampcheck.cases.orders import Arrays, NoiseOrders, OwnStepOrders, ReplayOrders
from ampcheck.checks.evidence import coarsest, shared_steps
from ampcheck.checks.floors import rounds_its_loss
from ampcheck.checks.updates import weights_at
from ampcheck.record.halves import SMALLEST_FP16, rounded
from ampcheck.record.trace import Trace


def replayed_steps(trace: Trace) -> list[int]:
    """Return the steps whose weights were recorded both before and after."""
    known = set(shared_steps(*trace.role("weight").values()))
    return [step for step in trace.steps if {step, step + 1} <= known]


def replay(trace: Trace, steps: list[int], noise: NoiseOrders | None = None) -> ReplayOrders:
    """The first step keeps the buffers that the model was built with, so that these are judged."""
    buffers: dict[int, Arrays] = {}
    for name, series in trace.role("buffer").items():
        for step, values in zip(series.steps, series.values.astype(np.float32), strict=True):
            if step in steps and step != trace.steps[0]:
                buffers.setdefault(step, {})[name] = np.asarray(values)
    weights = {
        name: series.values_at(steps).astype(np.float32)
        for name, series in trace.role("weight").items()
    }
    return ReplayOrders(steps, weights, buffers, noise)


def first_noise(run: RunDescription, steps: Sequence[int]) -> NoiseOrders:
    """Return one draw of the cheapest noise, which every run under AMP gets."""
    draws = int(run.dtype != "fp32")
    return NoiseOrders(run.dtype, thresholds.NOISE[run.dtype], draws=draws, steps=list(steps))


def extra_noise(
    trace: Trace,
    run: RunDescription,
    steps: Sequence[int],
    seed: int,
    draws: int = 1,
    strength: float = 1.0,
) -> NoiseOrders:
    """Return noise that also imitates fp16's underflow and a loss computed in half precision."""
    scales = dict(zip(trace.steps, trace.ranks[-1].scales, strict=True))
    underflows = [step for step in steps if run.dtype == "fp16" and scales[step] > 0]
    quantum = {step: strength * SMALLEST_FP16 / scales[step] for step in underflows}
    size, in_loss = strength * thresholds.NOISE[run.dtype], rounds_its_loss(trace, run.level)
    return NoiseOrders(run.dtype, size, seed, draws, list(steps), quantum, in_loss)


def pinned(watched: Trace, run: RunDescription) -> ReplayOrders:
    """Pin each layer's output to what `watched` recorded at its last step."""
    steps = replayed_steps(watched)
    noise = extra_noise(watched, run, steps[-1:], seed=1, draws=thresholds.PINNED_DRAWS)
    orders = replay(watched, steps, noise)
    orders.pins = {
        name: output.values[0, ...].astype(np.float32)
        for name, output in watched.role("output").items()
        if output.steps
    }
    # The outputs come from the rounded weights that O1 multiplies by, and so must the gradients.
    for name, values in orders.weights.items():
        if values.ndim > 2:  # a matrix or a filter, with a row for each step
            orders.weights[name] = rounded(values, run.dtype)
    return orders


def own_step(trace: Trace) -> OwnStepOrders:
    steps, masters = replayed_steps(trace), trace.role("master")
    weights = {}
    for name, weight in trace.role("weight").items():
        state = {"weight": weight} | ({"master": masters[name]} if name in masters else {})
        weights[name] = weights_at(state, steps).astype(np.float32)
    gradients: dict[int, Arrays] = {}
    for name, series in trace.role("gradient").items():
        # A partial gradient is summed inside the update, in its own dtype.
        summed = rounded(series.values, coarsest(series))
        for step, values in zip(series.steps, summed, strict=True):
            gradients.setdefault(step, {})[name] = np.asarray(values)
    return OwnStepOrders(steps, weights, gradients)
