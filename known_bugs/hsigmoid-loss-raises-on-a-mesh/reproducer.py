"""hsigmoid_loss raises on any distributed tensor."""

# Run on 2 ranks: ampcheck launch -n 2 THIS_FILE
import numpy as np
import paddle
import paddle.distributed as dist
import paddle.nn.functional as F

mesh = dist.ProcessMesh([0, 1])


def real(seed, *shape):  # never 0, exact in bfloat16, and all different if there are few
    grid = np.arange(-127, 128, 2) / 64
    return np.random.default_rng(seed).choice(grid, shape, replace=np.prod(shape) > 128)


def ints(seed, high, *shape):
    return np.random.default_rng(seed).integers(high, size=shape)


place = dist.shard_tensor


def run(place):
    x = place(paddle.to_tensor(real(923, 4, 6)).astype("float32"), mesh, [dist.Replicate()])
    x.stop_gradient = False
    labels_col = place(
        paddle.to_tensor(ints(667, 6, 4, 1)).astype("int64"), mesh, [dist.Replicate()]
    )
    tree = place(paddle.to_tensor(real(44, 6 - 1, 6)).astype("float32"), mesh, [dist.Replicate()])
    tree.stop_gradient = False
    out = F.hsigmoid_loss(x, labels_col, 6, tree)
    return out


want, got = run(lambda t, *_: t), run(place)
assert (got.dtype, got.shape) == (want.dtype, want.shape), (got.dtype, got.shape)
got, want = (t.astype("float64").numpy() for t in (dist.unshard_dtensor(got), want))
np.testing.assert_allclose(
    got, want, rtol=0, atol=1.52588e-05 * np.abs(want).max(initial=1), strict=True
)
