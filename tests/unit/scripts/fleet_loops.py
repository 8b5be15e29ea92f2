"""Trains one network under fleet for each argument, such as "tp2-sp-fp16-O2-clip".

Arguments that start with "static" use dist.to_static, and must come first.
"""

import sys

import numpy as np
import paddle
import static_loops
from paddle import nn
from paddle.distributed import fleet
from paddle.distributed.fleet import meta_parallel
from paddle.distributed.fleet.base import topology
from paddle.distributed.fleet.utils import mix_precision_utils
from paddle.distributed.fleet.utils import sequence_parallel_utils as sequence
from paddle.distributed.sharding import group_sharded_parallel

STEPS, WIDTH, HIDDEN = 6, 16, 40
LEVELS = {"os": "os", "osg": "os_g", "pgos": "p_g_os"}


class Wrong(paddle.autograd.PyLayer):
    @staticmethod
    def forward(context, x):
        return x.clone()

    @staticmethod
    def backward(context, gradient):
        return gradient if gradient.dtype == paddle.float32 else -gradient


class Block(nn.Layer):
    def __init__(self, words):
        super().__init__()
        self.words, self.norm = words, nn.LayerNorm(WIDTH)
        hidden = HIDDEN * (64 if "large" in words else 1)
        if "tp2" in words:
            column, row = meta_parallel.ColumnParallelLinear, meta_parallel.RowParallelLinear
            if "sp" in words:
                column = sequence.ColumnSequenceParallelLinear
                row = sequence.RowSequenceParallelLinear
                for weight in self.norm.parameters() if "unmarked" not in words else ():
                    sequence.mark_as_sequence_parallel_parameter(weight)
            self.up = column(WIDTH, hidden, has_bias=True, gather_output=False)
            self.down = row(hidden, WIDTH, has_bias=True, input_is_parallel=True)
        else:
            self.up, self.down = nn.Linear(WIDTH, hidden), nn.Linear(hidden, WIDTH)

    def forward(self, x):
        x = sequence.ScatterOp.apply(x) if "sp" in self.words else x
        hidden = self.up(self.norm(x))
        hidden = Wrong.apply(hidden) if "wrong" in self.words else hidden
        x = x + self.down(paddle.tanh(hidden))
        return sequence.GatherOp.apply(x) if "sp" in self.words else x


class Squares(nn.Layer):
    def forward(self, output, labels):
        return (output.astype("float32") - labels).square().mean()


class Nested(nn.Layer):
    """Holds a shared weight under another name than `nn.Linear`, as an embedding and a head do."""

    def __init__(self, **sizes):
        super().__init__()
        self.inner = nn.Linear(**sizes)

    @property
    def weight(self):
        return self.inner.weight

    def forward(self, x):
        return self.inner(x)


def degree(words, axis):
    return next((size for size in (2, 4) if f"{axis}{size}" in words), 1)


def start_fleet(words):
    strategy = fleet.DistributedStrategy()
    axes = {"dp": "dp", "mp": "tp", "pp": "pp", "sharding": "sharding"}
    strategy.hybrid_configs = {f"{axis}_degree": degree(words, axes[axis]) for axis in axes}
    strategy.hybrid_configs["sharding_configs"].split_param = "split" in words
    strategy.hybrid_configs["sharding_configs"].tensor_fusion = "fused" in words
    strategy.pipeline_configs = {"accumulate_steps": 8, "micro_batch_size": 3}
    topology._HYBRID_PARALLEL_GROUP = None  # or a second init keeps the first one's groups
    fleet.init(is_collective=True, strategy=strategy)
    meta_parallel.get_rng_state_tracker().reset()
    meta_parallel.model_parallel_random_seed(0)
    groups = fleet.get_hybrid_communicate_group()
    if "samerows" in words:  # the script forgets that sharding is data parallelism too
        return groups.get_data_parallel_rank()
    return 2 * groups.get_data_parallel_rank() + groups.get_sharding_parallel_rank()


def build(words):
    if (stages := degree(words, "pp")) == 1:
        if "blockonly" in words:
            return Block(words)
        return nn.Sequential(nn.Linear(WIDTH, WIDTH), Block(words), nn.Linear(WIDTH, WIDTH))
    first = last = meta_parallel.LayerDesc(nn.Linear, WIDTH, WIDTH)
    if "tied" in words:
        sizes = {"in_features": WIDTH, "out_features": WIDTH, "bias_attr": False}
        first = meta_parallel.SharedLayerDesc("ends", Nested, **sizes)
        last = meta_parallel.SharedLayerDesc("ends", nn.Linear, **sizes)
    block = meta_parallel.LayerDesc(Block, words)
    chunks = 2 if "vpp" in words else 1
    return meta_parallel.PipelineLayer(
        [first, *[block] * stages * chunks, last],
        topology=fleet.get_hybrid_communicate_group().topology(),
        loss_fn=Squares(),
        seg_method="layer:Block",
        num_virtual_pipeline_stages=chunks,
    )


def train(words):
    rows = np.random.default_rng(start_fleet(words))
    dtype, level = "float16" if "fp16" in words else "bfloat16", "O2" if "O2" in words else "O1"
    network = paddle.amp.decorate(build(words), level=level, dtype=dtype)
    clip = nn.ClipGradByGlobalNorm(0.1) if "clip" in words else None
    weights = network.parameters()
    optimizer = paddle.optimizer.AdamW(parameters=weights, grad_clip=clip, multi_precision=True)
    scaler = paddle.amp.GradScaler("fp16" in words, init_loss_scaling=1024)
    if "maingrad" in words:
        mix_precision_utils.MixPrecisionLayer(network, dtype)
        optimizer = mix_precision_utils.MixPrecisionOptimizer(optimizer)
    if "sp" in words:
        sequence.register_sequence_parallel_allreduce_hooks(network, 1, False)
    if stage := next((LEVELS[word] for word in words if word in LEVELS), None):
        network, optimizer, scaler = group_sharded_parallel(
            network, optimizer, stage, scaler, segment_size=WIDTH**2
        )
    else:
        network = fleet.distributed_model(network)
        if "plainoptimizer" not in words:
            optimizer = fleet.distributed_optimizer(optimizer)
        if "plainscaler" not in words:
            scaler = fleet.distributed_scaler(scaler)
    for _ in range(STEPS):
        x, labels = paddle.to_tensor(rows.normal(size=(2, 24, 2, WIDTH)).astype("float32"))
        with paddle.amp.auto_cast(level=level, dtype=dtype):
            if degree(words, "pp") > 1:
                network.train_batch([x, labels], optimizer, scaler=scaler)
                continue
            loss = Squares()(network(x), labels)
        scaler.scale(loss).backward()
        if "private" in words:
            if "unreduced" not in words:
                optimizer.reduce_gradients(weights, fleet.get_hybrid_communicate_group())
            optimizer._step(weights)
        else:
            scaler.step(optimizer)
            scaler.update()
        optimizer.clear_grad()


for name in sys.argv[1:]:
    (static_loops.train if name.startswith("static") else train)(name.split("-"))
