import numpy as np
import paddle
from probing import HALVES, Probes, tensor

probes = Probes()
# Runs of fewer than 8 values take the code for chips without vector instructions.
RUNS = {"whole": 1 << 20, "short": 7}
EVERY_PATTERN = np.arange(1 << 16, dtype=np.uint16)


def from_bits(bits, half):
    return paddle.to_tensor(bits.view("float16") if half == "float16" else bits)


def cast(values, make, dtype, run):
    source = make(values)
    parts = [source[start : start + run] for start in range(0, len(values), run)]
    result = np.concatenate([part.astype(dtype).numpy() for part in parts])
    return result.view("uint16") if dtype in HALVES else result


@probes.add(HALVES, ["float32"], RUNS)
@probes.add(HALVES, [*HALVES, "float64"], ["whole"])
def every_pattern(half, dtype, run):
    return cast(EVERY_PATTERN, lambda bits: from_bits(bits, half), dtype, RUNS[run])


@probes.add(HALVES, RUNS)
def around_every_boundary(half, run):
    """Each half value, each midpoint of two, and the fp32 values on both sides of those."""
    exact = from_bits(EVERY_PATTERN, half).astype("float64").numpy()
    finite = np.unique(exact[np.isfinite(exact)])
    beyond = 2 * finite[-1] - finite[-2]
    steps = np.concatenate([[-beyond], finite, [beyond]])
    middles = ((steps[1:] + steps[:-1]) / 2).astype("float32")
    sides = [np.nextafter(middles, np.float32(end)) for end in (-np.inf, np.inf)]
    values = np.concatenate([exact.astype("float32"), middles, *sides])
    values = values[:: 1 if run == "whole" else 5]
    return values, cast(values, paddle.to_tensor, half, RUNS[run])


@probes.add(["float64", "int32", "int64"], HALVES)
def from_other(dtype, half):
    values = np.arange(-3000, 3000).astype(dtype)
    return values, tensor(values, dtype).astype(half).astype("float32").numpy()


@probes.add(HALVES)
def in_place_and_strided(half):
    values = np.linspace(-3, 3, 24, dtype="float32").reshape(4, 6)
    x = paddle.to_tensor(values)
    strided = x.t().astype(half).t().astype("float32").numpy()
    x.cast_(half).cast_("float32")
    return values, strided, x.numpy()
