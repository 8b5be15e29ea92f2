"""Context parallelism: Paddle's plans split the positions, and attention exchanges them."""

import numpy as np
import paddle
import paddle.distributed as dist

from ampcheck.cases.axes import CP
from ampcheck.paddle_types import Layer, Nested, PaddleObject, Tensor
from ampcheck.train.partition import Partition


def plans(partition: Partition) -> dict[str, PaddleObject]:
    """Return Paddle's plans by layer: for the first layer, and for each attention's core."""
    if partition.case.cp == 1:
        return {}
    backend = "p2p" if partition.case.has("ring") else "all2all"
    first = next(name for name in partition.layers if name)
    cores = [name for name in partition.layers if name.endswith(".attention.core")]
    steps = {name: dist.ContextParallel(backend) for name in cores}
    return {first: dist.PrepareContextParallel(backend), **steps}


def restore_order(partition: Partition) -> None:
    """Put the output of ring attention back in sequence order.

    Rank r of n holds the rth and the (2n - 1 - r)th part of each sequence.
    """
    parts = 2 * partition.case.cp
    held_order = [part for rank in range(parts // 2) for part in (rank, parts - 1 - rank)]

    def in_order(_layer: Layer, _inputs: Nested, output: Tensor) -> Tensor:
        mesh, placements = output.process_mesh, output.placements
        placements[mesh.dim_names.index(CP.mesh_name)] = dist.Replicate()
        pieces = dist.reshard(output, mesh, placements).split(parts, axis=1)
        return paddle.concat([pieces[at] for at in np.argsort(held_order)], axis=1)

    if partition.case.has("ring"):
        partition.layers[""].register_forward_post_hook(in_order)
