"""Measures whether the backward pass of a Linear with a bias gathers the batch."""

from collections.abc import Mapping

import numpy as np
import paddle
import paddle.distributed as dist
from paddle import nn

from ampcheck.paddle_internals.tensors import local_part
from ampcheck.paddle_types import Layer, Tensor


def layers_that_gather_batch(layers: Mapping[str, Layer]) -> list[str]:
    """Return the Linear layers that have a bias, if this Paddle gathers the batch for those."""
    linear = {name: layer for name, layer in layers.items() if isinstance(layer, nn.Linear)}
    biased = [name for name, layer in linear.items() if layer.bias is not None]
    return biased if gathers_batch() else []


def gathers_batch() -> bool:
    """Return whether each rank computes a biased Linear's gradient from the whole batch.

    If so, no gradient is partial, and a rounded one does not show a sum in half precision.
    Call it on every rank, before `amp.decorate` or between steps.
    """
    ranks = dist.get_world_size()
    mesh = dist.ProcessMesh(list(range(ranks)), ["dp"])
    # Rank 0's rows sum to 2049, which fp16 rounds to 2048. With rank 1's that makes 2049 in fp32
    # and 2048 in fp16. Only a rank that has all the rows can find 2050.
    rows = np.zeros((2 * ranks, 1), np.float16)
    rows[:3, 0] = 2048, 1, 1
    x = dist.shard_tensor(paddle.to_tensor(rows), mesh, [dist.Shard(0)])
    weight, bias = (
        dist.shard_tensor(paddle.ones(shape, "float16"), mesh, [dist.Replicate()])
        for shape in ([1, 1], [1])
    )
    weight.stop_gradient = False
    paddle.nn.functional.linear(x, weight, bias).backward()
    own: Tensor = local_part(weight.grad)
    return bool(own.item() == 2050)
