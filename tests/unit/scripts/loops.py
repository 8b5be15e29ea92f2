"""One healthy training loop, and the mistakes that public reports show people making in it.

Usage: loops.py NAME...    Each name trains a new network with a new optimizer.
"""

import contextlib
import copy
import sys

import numpy as np
import paddle
import paddle.distributed as dist
from other_styles import STYLES
from paddle import nn
from paddle.distributed.auto_parallel.api import dtensor_from_local

STEPS = 8


def new_network():
    return nn.Sequential(nn.Linear(8, 32), nn.GELU(), nn.Dropout(0.1), nn.Linear(32, 4))


def train(name):
    rank = dist.get_rank()
    is_parallel = name in ("unseeded-data-parallel", "dp-bypassed", "same-rows", "exits-on-nan")
    paddle.seed(rank if name == "seeds" or is_parallel else 0)
    network = new_network()
    parameters = network[0].parameters() if name == "left-out" else network.parameters()
    if name == "pure-bf16":
        network.to(dtype="bfloat16")
    has_mesh = name in ("seeds", "stage-2", "same-local-rows")
    mesh = dist.ProcessMesh([0, 1], dim_names=["dp"]) if has_mesh else None
    if mesh:
        parameters = dist.shard_layer(network, mesh).parameters()
    optimizer = paddle.optimizer.AdamW(0.0 if name == "zero-rate" else 1e-4, parameters=parameters)
    if name == "old-network":
        network = new_network()
    if name in ("O2", "two-dtypes", "half-average", "average-in-state-dict"):
        dtype = "bfloat16" if name == "two-dtypes" else "float16"
        paddle.amp.decorate(network, optimizer, "O2", dtype, save_dtype="float32")
    teacher = copy.deepcopy(network)
    if name == "stage-2":
        paddle.amp.decorate(network, optimizer, "O2", master_grad=True)
        optimizer = dist.shard_optimizer(optimizer, dist.ShardingStage2("dp", mesh))
    wrapper = paddle.DataParallel(network) if is_parallel else network
    in_bf16 = name in ("pure-bf16", "seeds")
    has_scaler = name not in ("no-scaler", "default-dtype") and not in_bf16
    scaler = paddle.amp.GradScaler(has_scaler, 1024)
    scaler = dist.shard_scaler(scaler) if mesh else scaler
    options = {} if name == "default-dtype" else {"dtype": "bfloat16" if in_bf16 else "float16"}
    options["level"] = "O1" if network[0].weight.dtype == paddle.float32 else "O2"
    # The average of "O2" is in fp32, beside a half copy that follows the weight at once.
    average = network[0].weight.detach().astype("float16" if name == "half-average" else "float32")
    latest = network[0].weight.detach().clone()
    data = np.random.default_rng(
        None if "unseeded" in name else rank * is_parallel * (name != "same-rows")
    )
    micro_batches = 2 if name in ("accumulating", "cleared-in-accumulation") else 1

    for step in range(STEPS):
        if name == "new-scaler" and step % 3 == 0:
            scaler = paddle.amp.GradScaler(init_loss_scaling=1024)
        if name == "cleared-first":
            optimizer.clear_grad()
        for _ in range(micro_batches):
            if name == "cleared-in-accumulation":
                optimizer.clear_grad()
            rows = data.normal(size=(16, 8)).astype("float32")
            x, y = paddle.to_tensor(rows), paddle.to_tensor(rows[:, :4].argmax(1))
            if mesh:
                place = dtensor_from_local if name == "same-local-rows" else dist.shard_tensor
                x, y = (place(data, mesh, [dist.Shard(0)]) for data in (x, y))
            is_outside = name == "forward-outside"
            with contextlib.nullcontext() if is_outside else paddle.amp.auto_cast(**options):
                logits = (network if name == "dp-bypassed" else wrapper)(x)
            with paddle.amp.auto_cast(**options):
                loss = nn.functional.cross_entropy(logits.astype("float32"), y, reduction="none")
            with (
                paddle.amp.auto_cast(False, dtype="bfloat16")
                if name == "nested"
                else contextlib.nullcontext()
            ):
                loss = loss.mean() / micro_batches
            if name == "uncleared-after-overflow" and step == 1:
                loss = loss * 1e9
            if name == "exits-on-nan" and step == 4:
                loss = loss * np.nan
            of_loss = paddle.amp.GradScaler(True, 1024) if name == "other-scaler" else scaler
            (loss if name == "loss-unscaled" else of_loss.scale(loss)).backward()

        if name == "unscaled-then-clipped":
            scaler.unscale_(optimizer)
        if name in ("clip-scaled", "unscaled-then-clipped"):
            nn.utils.clip_grad_norm_(network.parameters(), 0.5)
        if name == "hand-clipped":
            for parameter in network.parameters():
                with paddle.no_grad():
                    parameter.grad.clip_(-1, 1)
        if name == "cleared-before-step":
            optimizer.clear_grad()
        if name == "raw-step":
            optimizer.step()
        else:
            scaler.step(optimizer)
        if name == "step-twice":
            optimizer.step()
        for _ in range({"no-update": 0, "raw-step": 0, "double-update": 2}.get(name, 1)):
            scaler.update()
        if name == "uncleared-after-overflow" and scaler.state_dict()["scale"] < 1024:
            continue
        if name not in ("never-cleared", "cleared-first"):
            optimizer.clear_grad()
        if name in ("O2", "half-average"):
            latest.set_value(network[0].weight)
            average = 0.999 * average + 0.001 * latest.astype(average.dtype)
        if name == "average-in-state-dict":  # under save_dtype, these are fp32 copies
            old, new = (model.state_dict()["0.weight"].detach() for model in (teacher, network))
            paddle.assign(0.5 * old + 0.5 * new, old)
        if name == "exits-on-nan" and step == 4:
            sys.exit("the loss is NaN")
        if name == "raises-later" and step == 2:
            raise OSError("the disk is gone")
        if name in ("eval-mode", "validating") and step == 2:
            network.eval()
            network(x)
            if name == "validating":
                network.train()


if dist.get_world_size() > 1:
    dist.init_parallel_env()
for wanted in sys.argv[1:]:
    STYLES[wanted]() if wanted in STYLES else train(wanted)
