"""recompute's second pass ignores use_promote=False, so it differs. Run on 1 rank."""

import paddle
from paddle.distributed.fleet.utils import recompute


def block(x):
    y = x + x.astype("float16")
    dtypes.append(y.dtype)
    return (y * y).astype("float32")


for use_reentrant in (True, False):
    dtypes = []
    x = paddle.ones([2])
    x.stop_gradient = False
    with paddle.amp.auto_cast(level="O2", use_promote=False):
        y = recompute(block, x, use_reentrant=use_reentrant)
    y.sum().backward()

    assert dtypes[0] == dtypes[1], f"the two passes added in {dtypes}"
