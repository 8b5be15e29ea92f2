"""The orders for the fp32 runs that repeat a case's steps from its own recorded state."""

from collections.abc import Sequence

import numpy as np

from ampcheck.cases.case import Case
from ampcheck.cases.orders import Arrays, HeadroomOrders, NoiseOrders, OwnStepOrders, ReplayOrders
from ampcheck.checks.evidence import coarsest, shared_steps
from ampcheck.checks.updates import weights_at
from ampcheck.record.halves import rounded
from ampcheck.record.trace import Trace
from ampcheck.thresholds import NOISE

_SMALLEST_FP16 = 2.0**-24


def replayed_steps(trace: Trace) -> list[int]:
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
        n: one.values_at(steps).astype(np.float32) for n, one in trace.role("weight").items()
    }
    return ReplayOrders(steps, weights, buffers, noise)


def noise(
    trace: Trace, dtype: str, steps: Sequence[int], draws: int, seed: int, strength: float = 1.0
) -> NoiseOrders:
    """Only a closer look pays for rounding the smallest gradients as fp16 does."""
    scales = dict(zip(trace.steps, trace.ranks[-1].scales, strict=True))
    quantized = [step for step in steps if dtype == "fp16" and seed and scales[step] > 0]
    quantum = {step: strength * _SMALLEST_FP16 / scales[step] for step in quantized}
    return NoiseOrders(dtype, strength * NOISE[dtype], seed, draws, list(steps), quantum)


def headroom(case: Case, trace: Trace, step: int) -> HeadroomOrders:
    return HeadroomOrders(case.level, case.has("lists"), trace.ranks[-1].scales[step])


def own_step(trace: Trace) -> OwnStepOrders:
    steps, masters = replayed_steps(trace), trace.role("master")
    weights = {
        name: weights_at(
            {"weight": one} | ({"master": masters[name]} if name in masters else {}), steps
        ).astype(np.float32)
        for name, one in trace.role("weight").items()
    }
    gradients: dict[int, Arrays] = {}
    for name, series in trace.role("gradient").items():
        # A partial gradient is summed inside the update, in its own dtype.
        for step, values in zip(
            series.steps, rounded(series.values, coarsest(series)), strict=True
        ):
            gradients.setdefault(step, {})[name] = np.asarray(values)
    return OwnStepOrders(steps, weights, gradients)
