"""Moving a split to another dim fails unless the ranks divide both."""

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
    q = place(paddle.to_tensor(real(503, 2, 4, 2, 8)).astype("float32"), mesh, [dist.Shard(1)])
    q.stop_gradient = False
    k = place(paddle.to_tensor(real(621, 2, 4, 2, 8)).astype("float32"), mesh, [dist.Shard(0)])
    k.stop_gradient = False
    sines = place(
        paddle.to_tensor(real(277, 1, 4, 1, 8) / 2).astype("float32"), mesh, [dist.Replicate()]
    )
    cosines = place(
        paddle.to_tensor(real(9, 1, 4, 1, 8) / 2).astype("float32"), mesh, [dist.Shard(3)]
    )
    out = paddle.incubate.nn.functional.fused_rotary_position_embedding(
        q, k, sin=sines, cos=cosines
    )
    return out


want, got = run(lambda t, *_: t), run(place)
assert (got.dtype, got.shape) == (want.dtype, want.shape), (got.dtype, got.shape)
got, want = (t.astype("float64").numpy() for t in (dist.unshard_dtensor(got), want))
np.testing.assert_allclose(
    got, want, rtol=0, atol=1.52588e-05 * np.abs(want).max(initial=1), strict=True
)
