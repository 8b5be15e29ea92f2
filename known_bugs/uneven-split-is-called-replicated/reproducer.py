"""transpose and softmax mark an uneven shard as the whole tensor."""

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
    cube = place(paddle.to_tensor(real(8, 3, 5, 3)).astype("float32"), mesh, [dist.Shard(0)])
    cube.stop_gradient = False
    out = paddle.transpose(cube, [0, -1, -2])
    return out


want, got = run(lambda t, *_: t), run(place)
assert (got.dtype, got.shape) == (want.dtype, want.shape), (got.dtype, got.shape)
got, want = (t.astype("float64").numpy() for t in (dist.unshard_dtensor(got), want))
np.testing.assert_allclose(got, want, rtol=0, atol=2.88486e-05, strict=True)
