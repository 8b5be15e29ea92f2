"""Trains a dist.to_static model on two ranks. fleet_loops.py calls it."""

import numpy as np
import paddle
import paddle.distributed as dist
from paddle import nn

ROWS = np.random.default_rng(0).normal(size=(96, 8)).astype("float32")


class Network(nn.Layer):
    def __init__(self, words):
        super().__init__()
        hidden, self.is_wrong = 4096 if "large" in words else 16, "wrong" in words
        self.up, self.down = nn.Linear(8, hidden), nn.Linear(hidden, 8, bias_attr=False)
        self.dropout = nn.Dropout(0.5) if "dropout" in words else nn.Identity()

    def forward(self, x):
        hidden = self.up(x)
        if self.is_wrong and hidden.dtype != paddle.float32:
            hidden = 2 * hidden.detach() - hidden  # the same values, with the opposite gradient
        return self.down(self.dropout(paddle.tanh(hidden)))


class Squares(nn.Layer):
    def forward(self, output, labels):
        return (output.astype("float32") - labels).square().mean()


def train(words):
    mesh = dist.ProcessMesh([0, 1], dim_names=["mp" if "tp" in words else "dp"])
    paddle.seed(0)
    network = dist.shard_layer(Network(words), mesh)
    if "tp" in words:
        for layer, name, dim in (network.up, "weight", 1), (network.down, "weight", 0):
            whole = dist.unshard_dtensor(getattr(layer, name))
            setattr(layer, name, dist.shard_tensor(whole, mesh, [dist.Shard(dim)]))
    clip = nn.ClipGradByGlobalNorm(0.1) if "clip" in words else None
    kind = paddle.optimizer.Momentum if "momentum" in words else paddle.optimizer.AdamW
    optimizer = kind(parameters=network.parameters(), grad_clip=clip)
    strategy = dist.Strategy()
    if "merge" in words:
        strategy.gradient_merge.enable, strategy.gradient_merge.k_steps = True, 2
    amp = strategy.amp
    amp.enable, amp.level, amp.init_loss_scaling = True, "O2" if "O2" in words else "O1", 1024
    amp.dtype = "float16" if "fp16" in words else "bfloat16"
    network, optimizer = paddle.amp.decorate(network, optimizer, amp.level, amp.dtype)
    if "zero1" in words:
        optimizer = dist.shard_optimizer(optimizer, dist.ShardingStage1("dp", mesh))
    rows = paddle.to_tensor(ROWS)
    loader = paddle.io.DataLoader(paddle.io.TensorDataset([rows, rows]), batch_size=16)
    dims, is_split = None if "tp" in words else "dp", "samerows" in words
    loader = dist.shard_dataloader(loader, mesh, shard_dims=dims, is_dataset_splitted=is_split)
    model = dist.to_static(network, loader, Squares(), optimizer, strategy)
    model.train()
    for x, y in loader():
        print(model(x, y))
