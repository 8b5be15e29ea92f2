"""Loops that know nothing of the suite's trainer."""

import sys

import numpy as np
import paddle
import paddle.distributed as dist
from paddle import nn

from ampcheck.models.fused import rms_norm
from ampcheck.record.observer import Observer
from ampcheck.record.recorder import Recorder
from ampcheck.record.trace import RankTrace, Setup
from ampcheck.record.traits import traits_of

WHOLE = np.random.default_rng(0).normal(size=(67, 45)).astype("float32")


def observed(new_optimizer, scaler=None):
    own = paddle.ParamAttr(
        learning_rate=0.5, need_clip=False, regularizer=paddle.regularizer.L1Decay(0.3)
    )
    network = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 2, bias_attr=own))
    network.register_buffer("calls", paddle.zeros([1]))
    schedule = paddle.optimizer.lr.ExponentialDecay(0.1, 0.5)
    optimizer = new_optimizer(schedule, network)
    observer = Observer(network, [optimizer], scaler, Setup({}), RankTrace(), Recorder())
    scaler = scaler or paddle.amp.GradScaler(enable=False)
    for step in range(2):
        observer.record_state(step)
        observer.begin(step, records=True, dtypes=True)
        with paddle.amp.auto_cast(dtype="float16"):
            loss = network(paddle.ones([3, 4])).mean()
        network.calls += 1
        scaler.scale(loss).backward()
        observer.after_backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.clear_grad()
        schedule.step()
        observer.end()
    observer.record_state(2)
    return observer.record()


def momentum(schedule, network):
    clip = nn.ClipGradByValue(2.0)
    return paddle.optimizer.Momentum(schedule, 0.7, network.parameters(), True, 0.01, clip)


def grouped_adamw(schedule, network):
    groups = [
        {"params": network[0].parameters(), "learning_rate": 0.1, "beta1": 0.5},
        {"params": network[1].parameters(), "weight_decay": 0.0},
    ]
    return paddle.optimizer.AdamW(schedule, parameters=groups, grad_clip=nn.ClipGradByGlobalNorm(3))


class Renamed(paddle.optimizer.Adam):
    """As if a later Paddle kept its state under another name, for all but its own methods."""

    def __getattribute__(self, name):
        if name == "_accumulators" and "ampcheck." in sys._getframe(1).f_globals["__name__"]:
            raise AttributeError(name)
        return super().__getattribute__(name)


def optimizers(_):
    scaler = paddle.amp.GradScaler(init_loss_scaling=8, incr_every_n_steps=1, incr_ratio=4)
    return {
        "momentum": observed(momentum, scaler),
        "adamw": observed(grouped_adamw),
        "renamed": observed(lambda rate, network: Renamed(rate, parameters=network.parameters())),
    }


def samples(_):
    mesh, recorder = dist.ProcessMesh([0, 1], dim_names=["x"]), Recorder(sample_above=100)
    for name, placement in {
        "R": dist.Replicate(),
        "S0": dist.Shard(0),
        "S1": dist.Shard(1),
    }.items():
        recorder.add("weight", name, 0, dist.shard_tensor(WHOLE, mesh, [placement]))
    return {"setup": {"parameters": {}}, "rank": {}, "tensors": recorder.export()}


def empty_shard(_):
    mesh, recorder = dist.ProcessMesh([0, 1], dim_names=["x"]), Recorder()
    recorder.add("weight", "row", 0, dist.shard_tensor(WHOLE[:1], mesh, [dist.Shard(0)]))
    return {"setup": {"parameters": {}}, "rank": {}, "tensors": recorder.export()}


def traits(_):
    scaled, frozen = nn.Linear(4, 4, bias_attr=False), nn.Conv1D(2, 2, 1, bias_attr=False)
    scaled.scale, frozen.weight.trainable = scaled.create_parameter([]), False
    layers = [nn.Linear(1, 4), nn.LayerNorm(4), nn.GRU(2, 2), scaled, frozen, nn.ReLU()]
    return [sorted(traits_of(layer.sublayers(include_self=True))) for layer in layers]


class Norm(nn.Layer):
    def __init__(self, is_fused):
        super().__init__()
        self.is_fused, self.weight = is_fused, self.create_parameter([8])

    def forward(self, x):
        return rms_norm(x, self.weight, 1e-6) if self.is_fused else x * self.weight


def norms(_):
    mesh = dist.ProcessMesh([0, 1], dim_names=["dp"])
    network = dist.shard_layer(nn.Sequential(("plain", Norm(False)), ("fused", Norm(True))), mesh)
    observer = Observer(network, [], None, Setup({}), RankTrace(), Recorder())
    observer.begin(0, records=True, dtypes=True)
    network(dist.shard_tensor(paddle.ones([4, 8]), mesh, [dist.Shard(0)]))
    observer.close()
    return observer.seen.probes.whole_batch
