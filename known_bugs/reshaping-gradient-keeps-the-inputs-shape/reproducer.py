"""The gradient of flatten, squeeze and unsqueeze gets the wrong local shape."""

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
    cube = place(paddle.to_tensor(real(8, 2, 4, 6)).astype("float32"), mesh, [dist.Replicate()])
    cube.stop_gradient = False
    out = paddle.flatten(cube, 0, 1)
    outs = out if isinstance(out, (list, tuple)) else [out]
    outs = [t for t in outs if t is not None and t.is_floating_point()]

    def gradient(index, out):
        dense = paddle.to_tensor(real(index, *out.shape)).astype(out.dtype)
        return (
            place(dense, mesh, [dist.Shard(min(0, out.ndim - 1)) if out.ndim else dist.Replicate()])
            if out.is_dist()
            else dense
        )

    paddle.autograd.backward(outs, [gradient(*pair) for pair in enumerate(outs)])
    return cube.grad


want, got = run(lambda t, *_: t), run(place)
assert (got.dtype, got.shape) == (want.dtype, want.shape), (got.dtype, got.shape)
got, want = (t.astype("float64").numpy() for t in (dist.unshard_dtensor(got), want))
np.testing.assert_allclose(got, want, rtol=0, atol=3.02792e-05, strict=True)
