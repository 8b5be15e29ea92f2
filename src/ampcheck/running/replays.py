"""The orders for the fp32 runs that repeat a case's steps from its own recorded state."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from ampcheck.cases.case import Case
from ampcheck.checks.evidence import coarsest, shared_steps
from ampcheck.checks.updates import weights_at
from ampcheck.record.halves import rounded
from ampcheck.record.noise_sizes import NOISE
from ampcheck.record.trace import Trace

_SMALLEST_FP16 = 2.0**-24

Orders = dict[str, Any]


def replayed_steps(trace: Trace) -> list[int]:
    known = set(shared_steps(*trace.role("weight").values()))
    return [step for step in trace.steps if {step, step + 1} <= known]


def replay(trace: Trace, steps: list[int], noise: Orders | None = None) -> Orders:
    """The first step keeps the buffers that the model was built with, so that these are judged."""
    buffers: dict[int, Orders] = {}
    for name, series in trace.role("buffer").items():
        for step, values in zip(series.steps, series.values.astype(np.float32), strict=True):
            if step in steps and step != trace.steps[0]:
                buffers.setdefault(step, {})[name] = np.asarray(values)
    weights = {
        n: one.values_at(steps).astype(np.float32) for n, one in trace.role("weight").items()
    }
    return {
        **{"kind": "replay", "steps": steps, "weights": weights, "buffers": buffers},
        **{"buffer_shapes": {}, "noise": noise or {"draws": 0, "steps": []}},
    }


def noise(
    trace: Trace, dtype: str, steps: Sequence[int], draws: int, seed: int, strength: float = 1.0
) -> Orders:
    """Only a closer look pays for rounding the smallest gradients as fp16 does."""
    scales = dict(zip(trace.steps, trace.ranks[-1].scales, strict=True))
    quantized = [step for step in steps if dtype == "fp16" and seed and scales[step] > 0]
    return {
        **{"size": strength * NOISE[dtype], "seed": seed, "draws": draws, "steps": list(steps)},
        "dtype": dtype,
        "quantum": {step: strength * _SMALLEST_FP16 / scales[step] for step in quantized},
    }


def headroom(case: Case, trace: Trace, step: int) -> Orders:
    return {"level": case.level, "lists": case.has("lists"), "scale": trace.ranks[-1].scales[step]}


def own_step(trace: Trace) -> Orders:
    steps, masters = replayed_steps(trace), trace.role("master")
    weights = {
        name: weights_at(
            {"weight": one} | ({"master": masters[name]} if name in masters else {}), steps
        ).astype(np.float32)
        for name, one in trace.role("weight").items()
    }
    gradients: dict[int, Orders] = {}
    for name, series in trace.role("gradient").items():
        # A partial gradient is summed inside the update, in its own dtype.
        for step, values in zip(
            series.steps, rounded(series.values, coarsest(series)), strict=True
        ):
            gradients.setdefault(step, {})[name] = np.asarray(values)
    return {"kind": "own step", "steps": steps, "weights": weights, "gradients": gradients}
