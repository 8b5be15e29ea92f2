"""Trains a large embedding of which few rows are used, with a fault in one of those rows."""

import numpy as np
import paddle
import paddle.distributed as dist
from paddle import nn

from ampcheck.record.observer import Observer
from ampcheck.record.recorder import Recorder
from ampcheck.record.trace import ParameterSpec, RankTrace, Setup

ROWS, USED = 5000, [7, 8, 4001]


def train(fault, placement):
    paddle.seed(0)
    mesh, network = dist.ProcessMesh([0, 1], dim_names=["x"]), nn.Embedding(ROWS, 8)
    network.weight = weight = dist.shard_tensor(network.weight, mesh, [placement])
    optimizer = paddle.optimizer.AdamW(0.1, parameters=[weight])
    setup = Setup({"weight": ParameterSpec([0, 1], None, True)})
    observer = Observer(network, [optimizer], None, setup, RankTrace(), Recorder(256))
    uses, row = np.zeros((2, ROWS, 8), "float32")
    uses[USED], row[USED[-1]] = np.arange(1, 25).reshape(3, 8), 1
    uses, row = (dist.shard_tensor(values, mesh, [placement]) for values in (uses, row))
    for step in range(2):
        observer.record_state(step)
        observer.begin(step, records=True, dtypes=False)
        (weight * uses * (1 - 4 * row * (fault == "gradient"))).sum().backward()
        observer.after_backward()
        if fault == "reduction":
            weight.grad = weight.grad * (1 + row)
        optimizer.step()
        if fault == "update" or (fault == "replica" and dist.get_rank() == 1):
            with paddle.no_grad():
                weight._local_value().add_(1e-3 * row._local_value())
        optimizer.clear_grad()
        observer.end()
        observer.seen.losses.append(None)
    observer.record_state(2)
    return observer.record()


def run(_):
    faults = ("none", "gradient", "reduction", "update")
    records = {fault: train(fault, dist.Shard(0)) for fault in faults}
    return records | {fault: train(fault, dist.Replicate()) for fault in ("reference", "replica")}
