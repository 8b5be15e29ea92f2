"""Gives every run of a case the same initial weights."""

import numpy as np
import paddle
import paddle.distributed as dist

from ampcheck.errors import UsageError
from ampcheck.paddle_internals.tensors import local_part, set_values
from ampcheck.paddle_types import Array, Layer, Tensor
from ampcheck.record.halves import rounded
from ampcheck.record.recorder import layout_of


def set_weights(network: Layer, weights: dict[str, Array] | None) -> None:
    """Set the weights. With None, round the network's own so that both half dtypes hold them."""
    for name, parameter in network.named_parameters():
        if (local := local_part(parameter)) is None:
            continue
        if weights is None:
            values = rounded(rounded(local.numpy(), "bf16"), "fp16")
        elif name not in weights or list(weights[name].shape) != list(parameter.shape):
            raise UsageError(
                f"the baseline has no parameter {name} of shape {parameter.shape}: "
                "`build` must give the same parameters under every layout."
            )
        else:
            values = _own_shard(weights[name], parameter) if parameter.is_dist() else weights[name]
        values = np.array(values, np.float32)
        if local is parameter and local.dtype == paddle.float32:  # faster, for the replay
            parameter.set_value(values)
        else:
            set_values(local, values)


def _own_shard(whole: Array, parameter: Tensor) -> Array:
    region = layout_of(parameter).region(whole.shape, dist.get_rank())
    return whole[tuple(slice(held.start, held.stop) for held in region)]
