"""concat of partial tensors is marked replicated."""

# Run on 2 ranks: ampcheck launch -n 2 THIS_FILE
import numpy as np
import paddle
import paddle.distributed as dist

mesh = dist.ProcessMesh([0, 1])


def real(seed, *shape):  # never 0, exact in bfloat16, and all different if there are few
    grid = np.arange(-127, 128, 2) / 64
    return np.random.default_rng(seed).choice(grid, shape, replace=np.prod(shape) > 128)


def place(t, mesh, placements):  # shard_tensor would leave all parts but one at 0
    v, sides = t.astype("float64").numpy(), np.argwhere(mesh.mesh == dist.get_rank())[0]
    for p, side in zip(placements, sides, strict=True):
        if p.is_shard():
            v = np.array_split(v, 2, p.get_dim())[side]
        if p.is_partial():
            v = v * side + np.roll(v, 1) * (2 * side - 1)
        if p.is_partial() and p.reduce_type() == dist.ReduceType.kRedAvg:
            v = v * 2
    v = paddle.to_tensor(np.array(v)).astype(t.dtype)
    if not t.shape:
        return dist.auto_parallel.api.dtensor_from_local(v, mesh, placements)
    return paddle.Tensor(v, dims=t.shape, process_mesh=mesh, placements=placements)


def run(place):
    x = place(
        paddle.to_tensor(real(923, 4, 6)).astype("float32"),
        mesh,
        [dist.Partial(dist.ReduceType.kRedAvg)],
    )
    x.stop_gradient = False
    col = place(
        paddle.to_tensor(real(64, 4, 1)).astype("float32"),
        mesh,
        [dist.Partial(dist.ReduceType.kRedAvg)],
    )
    col.stop_gradient = False
    out = paddle.concat([x, col], axis=-1)
    return out


want, got = run(lambda t, *_: t), run(place)
assert (got.dtype, got.shape) == (want.dtype, want.shape), (got.dtype, got.shape)
got, want = (t.astype("float64").numpy() for t in (dist.unshard_dtensor(got), want))
np.testing.assert_allclose(got, want, rtol=0, atol=2.93255e-05, strict=True)
