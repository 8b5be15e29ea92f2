"""fully_shard's fused buffers never finish a forward pass of three blocks. Run on 2 ranks."""

import signal

import paddle
import paddle.distributed as dist
from paddle.distributed.fleet.utils import tensor_fusion_helper
from paddle.distributed.fsdp.fully_shard import fully_shard

if not paddle.is_compiled_with_cuda():  # It asks a GPU for its alignment, and to empty its cache.
    tensor_fusion_helper.__current_device_type__ = "gpu"
    paddle.device.cuda.empty_cache = lambda: None


class TransformerLayer(paddle.nn.Linear):
    """A layer with this name gets a buffer of its own."""


def give_up(*_):
    raise AssertionError("the forward pass has used a second of CPU time, and has not ended")


mesh = dist.ProcessMesh([0, 1], ["dp"])
dist.auto_parallel.set_mesh(mesh)
blocks = [TransformerLayer(2, 2) for _ in range(3)]
network = paddle.nn.Sequential(paddle.nn.Linear(2, 2), *blocks, paddle.nn.Linear(2, 2))
fully_shard(network, mesh=mesh)

signal.signal(signal.SIGVTALRM, give_up)
signal.setitimer(signal.ITIMER_VIRTUAL, 1)
network(dist.shard_tensor(paddle.ones([2, 2]), mesh, [dist.Shard(0)]))
signal.setitimer(signal.ITIMER_VIRTUAL, 0)
