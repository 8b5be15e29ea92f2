"""unique gives a tensor whose shape is [-1]."""

# Run on 2 ranks: ampcheck launch -n 2 THIS_FILE
import numpy as np
import paddle
import paddle.distributed as dist

mesh = dist.ProcessMesh([0, 1])


def ints(seed, high, *shape):
    return np.random.default_rng(seed).integers(high, size=shape)


place = dist.shard_tensor


def run(place):
    i = place(paddle.to_tensor(ints(505, 9, 4, 6) + 1).astype("int64"), mesh, [dist.Replicate()])
    out = paddle.unique(i, return_inverse=True, return_counts=True)
    return out[0]


want, got = run(lambda t, *_: t), run(place)
assert (got.dtype, got.shape) == (want.dtype, want.shape), (got.dtype, got.shape)
got, want = (t.astype("float64").numpy() for t in (dist.unshard_dtensor(got), want))
np.testing.assert_allclose(got, want, rtol=0, atol=0, strict=True)
