"""scatter_nd_add raises on distributed tensors."""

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
    x = place(paddle.to_tensor(real(923, 4, 6)).astype("float32"), mesh, [dist.Replicate()])
    x.stop_gradient = False
    pairs = place(
        paddle.to_tensor(np.array([[3, 0], [0, 2], [1, 1], [2, 2]])).astype("int64"),
        mesh,
        [dist.Replicate()],
    )
    four = place(paddle.to_tensor(real(789, 4)).astype("float32"), mesh, [dist.Replicate()])
    four.stop_gradient = False
    out = paddle.scatter_nd_add(x, pairs, four)
    return out


want, got = run(lambda t, *_: t), run(place)
assert (got.dtype, got.shape) == (want.dtype, want.shape), (got.dtype, got.shape)
got, want = (t.astype("float64").numpy() for t in (dist.unshard_dtensor(got), want))
np.testing.assert_allclose(
    got, want, rtol=0, atol=1.52588e-05 * np.abs(want).max(initial=1), strict=True
)
