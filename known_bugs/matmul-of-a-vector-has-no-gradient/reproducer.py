"""matmul with a vector raises in the backward pass."""

# Run on 2 ranks: ampcheck launch -n 2 THIS_FILE
import numpy as np
import paddle
import paddle.distributed as dist

mesh = dist.ProcessMesh([0, 1])


def real(seed, *shape):  # never 0, exact in bfloat16, and all different if there are few
    grid = np.arange(-127, 128, 2) / 64
    return np.random.default_rng(seed).choice(grid, shape, replace=np.prod(shape) > 128)


place = dist.shard_tensor


def run(place):
    row = place(paddle.to_tensor(real(435, 6)).astype("float32"), mesh, [dist.Replicate()])
    row.stop_gradient = False
    row2 = place(paddle.to_tensor(real(471, 6)).astype("float32"), mesh, [dist.Replicate()])
    row2.stop_gradient = False
    out = paddle.matmul(row, row2)
    outs = out if isinstance(out, (list, tuple)) else [out]
    outs = [t for t in outs if t is not None and t.is_floating_point()]

    def gradient(index, out):
        dense = paddle.to_tensor(real(index, *out.shape)).astype(out.dtype)
        return (
            place(
                dense,
                mesh,
                [out.placements[0] if out.placements[0].is_shard() else dist.Replicate()],
            )
            if out.is_dist()
            else dense
        )

    paddle.autograd.backward(outs, [gradient(*pair) for pair in enumerate(outs)])
    return outs[0]


want, got = run(lambda t, *_: t), run(place)
assert (got.dtype, got.shape) == (want.dtype, want.shape), (got.dtype, got.shape)
got, want = (t.astype("float64").numpy() for t in (dist.unshard_dtensor(got), want))
np.testing.assert_allclose(
    got, want, rtol=0, atol=1.52588e-05 * np.abs(want).max(initial=1), strict=True
)
