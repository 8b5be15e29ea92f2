"""Writes a trial as a short script in plain Paddle, which fails as the trial did."""

from collections.abc import Sequence

from ampcheck.ops import table
from ampcheck.ops.property import TrialFailure
from ampcheck.ops.trials import LIKE_OUTPUT, OpTrial
from ampcheck.record.placements import placement_source
from ampcheck.thresholds import OP_RTOL

_WITH_PARTIALS = """\
def place(t, mesh, placements):  # shard_tensor would leave all parts but one at 0
    v, sides = t.astype('float64').numpy(), np.argwhere(mesh.mesh == dist.get_rank())[0]
    for p, side in zip(placements, sides, strict=True):
        if p.is_shard(): v = np.array_split(v, 2, p.get_dim())[side]
        if p.is_partial(): v = v * side + np.roll(v, 1) * (2 * side - 1)
        if p.is_partial() and p.reduce_type() == dist.ReduceType.kRedAvg: v = v * 2
    v = paddle.to_tensor(np.array(v)).astype(t.dtype)
    if not t.shape: return dist.auto_parallel.api.dtensor_from_local(v, mesh, placements)
    return paddle.Tensor(v, dims=t.shape, process_mesh=mesh, placements=placements)"""
_LIKE_OUTPUT = "out.placements[{0}] if out.placements[{0}].is_shard() else dist.Replicate()"


def reproducer(trial: OpTrial, fault: TrialFailure) -> str:
    words = [word for axis in trial.axes for word in axis]
    has_partials = any(word[0] == "P" for word in words)
    ranks = "[0, 1]" if trial.ranks == 2 else "[[0, 1], [2, 3]]"
    body = []
    for tensor, placements in zip(trial.sample.inputs, trial.placements.values(), strict=True):
        dense = f"paddle.to_tensor({tensor.source}).astype('{tensor.dtype(trial.precision)}')"
        where = ", ".join(map(placement_source, placements))
        body.append(f"{tensor.name} = place({dense}, mesh, [{where}])")
        if tensor.needs_gradient:
            body.append(f"{tensor.name}.stop_gradient = False")
    if trial.precision == "fp32":
        body.append(f"out = {trial.sample.source}")
    else:
        options = ", ".join(f"{k}={v!r}" for k, v in table.amp_options(trial.precision).items())
        body.append(f"with paddle.amp.auto_cast({options}): out = {trial.sample.source}")
    shown = fault.tensor or "out"
    if fault.where != "forward":
        body += _backward(trial.gradient)
        shown = fault.tensor or "outs[0]"
    lines = [
        f"# Run on {trial.ranks} ranks: ampcheck launch -n {trial.ranks} THIS_FILE",
        "import numpy as np, paddle, paddle.distributed as dist, paddle.nn.functional as F",
        f"mesh = dist.ProcessMesh({ranks})",
        *(code for name, code in table.GENERATORS.items() if f"{name}(" in "".join(body)),
        _WITH_PARTIALS if has_partials else "place = dist.shard_tensor",
        "def run(place):",
        *(f"    {line}" for line in body),
        f"    return {shown}",
        "want, got = run(lambda t, *_: t), run(place)",
        "assert (got.dtype, got.shape) == (want.dtype, want.shape), (got.dtype, got.shape)",
        "got, want = (t.astype('float64').numpy() for t in (dist.unshard_dtensor(got), want))",
        f"np.testing.assert_allclose(got, want, rtol=0, atol={_bound(trial, fault)}, strict=True)",
    ]
    return "\n".join(lines) + "\n"


def _bound(trial: OpTrial, fault: TrialFailure) -> str:
    """Return the script's tolerance: the trial's bound or, after a crash, a formula for it."""
    if fault.values:
        return f"{fault.bound:.6g}"
    return f"{OP_RTOL[trial.precision[:4]]:.6g} * np.abs(want).max(initial=1)"


def _backward(gradient: Sequence[str]) -> list[str]:
    def placement(axis: int, word: str) -> str:
        if word[0] == "S":
            return f"dist.Shard(min({word[1:]}, out.ndim - 1)) if out.ndim else dist.Replicate()"
        return _LIKE_OUTPUT.format(axis) if word == LIKE_OUTPUT else placement_source(word)

    placements = ", ".join(placement(*pair) for pair in enumerate(gradient))
    return [
        "outs = out if isinstance(out, (list, tuple)) else [out]",
        "outs = [t for t in outs if t is not None and t.is_floating_point()]",
        "def gradient(index, out):",
        "    dense = paddle.to_tensor(real(index, *out.shape)).astype(out.dtype)",
        f"    return place(dense, mesh, [{placements}]) if out.is_dist() else dense",
        "paddle.autograd.backward(outs, [gradient(*pair) for pair in enumerate(outs)])",
    ]
