"""Ring attention keeps a half log-sum-exp for its backward pass. Run on 2 ranks."""

import paddle
import paddle.distributed as dist
from paddle.distributed.auto_parallel.ring_attention import RingFlashAttention

mesh = dist.ProcessMesh([0, 1], ["sep"])
dist.auto_parallel.set_mesh(mesh)
x = dist.shard_tensor(paddle.ones([1, 512, 1, 8], "float16"), mesh, [dist.Shard(1)])
x.stop_gradient = False

with paddle.amp.auto_cast(level="O2", use_promote=False):
    output = RingFlashAttention.apply(x * 1, x * 2, x * 3, None, 0.0, True)
output.astype("float32").sum().backward()  # raises in flash_attn_grad
