"""Hashes of a run's numbers, which show the first step at which two runs differ."""

import zlib

import numpy as np

from ampcheck.record.trace import Trace


def of(trace: Trace) -> dict[str, str]:
    """Return hashes under keys such as "step 3 gradients", in the order that training made them."""
    sums: dict[tuple[int, int, str], int] = {}
    # The weights that a step makes are recorded as the next step's.
    for order, role, lag in (1, "gradient", 0), (2, "weight", 1), (2, "master", 1):
        for _, series in sorted(trace.role(role).items()):
            for step, values in zip(series.steps, series.values, strict=True):
                key = step - lag, order, "weights" if lag else "gradients"
                sums[key] = zlib.crc32(values.tobytes(), sums.get(key, 0))
    recorded = {step for step, _, _ in sums}
    losses = dict(zip(trace.steps, np.array(trace.losses), strict=False))
    sums |= {
        (step, 0, "loss"): zlib.crc32(x.tobytes()) for step, x in losses.items() if step in recorded
    }
    digests = {
        f"step {step} {what}" if step in losses else "initial weights": f"{value:08x}"
        for (step, _, what), value in sorted(sums.items())
    }
    return {**digests, "all losses": f"{zlib.crc32(np.array(trace.losses).tobytes()):08x}"}
