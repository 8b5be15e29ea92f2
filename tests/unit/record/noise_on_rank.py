import numpy as np
import paddle
import paddle.distributed as dist
from paddle import nn

from ampcheck.record.noise import Noise
from ampcheck.thresholds import NOISE


def measure(_payload):
    return {
        is_detailed: [cancelled_gradient(is_detailed), weight_errors(is_detailed)]
        for is_detailed in (0, 1)
    }


def cancelled_gradient(is_detailed):
    """Of a scale that the norm after it takes out again."""
    paddle.seed(0)
    network = nn.Sequential(nn.BatchNorm1D(4), nn.BatchNorm1D(4, epsilon=1e-12))
    with Noise(NOISE["bf16"], 0, is_detailed=is_detailed).in_layers(network):
        (network(paddle.randn([32, 4])) * paddle.randn([32, 4])).sum().backward()
    return float(network[0].weight.grad.norm())


def weight_errors(is_detailed):
    """Of weights that all round down, and of weights that fp16 holds."""
    noise = Noise(NOISE["fp16"], 0, is_detailed=is_detailed)
    return [noise.on_weight(w, "fp16") - w for w in np.float32([[1 + 2**-12] * 64, [1] * 64])]


def quantized_on_one_stage(_payload):
    dist.init_parallel_env()
    mesh = dist.ProcessMesh([0], ["dp"])
    layer = dist.shard_layer(nn.Linear(1, 1, bias_attr=False), mesh)
    with Noise(0.0, 0, quantum=1.0).in_layers(layer):
        output = layer(dist.shard_tensor(paddle.ones([1, 1]), mesh, [dist.Replicate()]))
    (output * 1.75).sum().backward()
    return float(layer.weight.grad) if dist.get_rank() == 0 else None
