"""A Llama whose MLPs are mixtures of experts. Tensor parallelism splits the experts."""

import functools

import numpy as np
import paddle
import paddle.distributed as dist
from paddle import nn

from ampcheck.models.api import BuildOptions, Model, Plan
from ampcheck.models.tasks import SEQUENCE, WIDTH, cross_entropy, token_batch
from ampcheck.models.transformer import (
    LEARNING_RATE,
    language_model,
)
from ampcheck.paddle_internals.tensors import reshape_locally
from ampcheck.paddle_types import Mesh, Tensor

EXPERTS, EXPERT_GROUPS, TOP_K = 4, 2, 2


def _python_mesh(tensor: Tensor) -> Mesh:
    """Return the tensor's mesh as the Python class, which Paddle's helpers for experts need."""
    mesh = tensor.process_mesh
    return dist.ProcessMesh(np.reshape(mesh.process_ids, mesh.shape), mesh.dim_names)


class Experts(nn.Layer):
    """Several experts' weights, stacked along dim 0."""

    def __init__(self, count: int) -> None:
        super().__init__()
        xavier = nn.initializer.XavierNormal(WIDTH, WIDTH)
        self.up = self.create_parameter([count, WIDTH, WIDTH], default_initializer=xavier)
        self.activation = nn.Silu()
        self.down = self.create_parameter([count, WIDTH, WIDTH], default_initializer=xavier)

    def forward(self, tokens: Tensor) -> Tensor:
        return paddle.matmul(self.activation(paddle.matmul(tokens, self.up)), self.down)


class ExchangingExperts(Experts):
    """Each tensor-parallel rank starts with some of the tokens, and sends them to their experts."""

    def forward(self, tokens: Tensor) -> Tensor:
        mesh = _python_mesh(tokens)
        # Paddle exchanges only between neighbouring dims: [experts, positions, rows, width].
        by_token, by_expert = [dist.Shard(2), dist.Shard(1)], [dist.Shard(2), dist.Shard(0)]
        flat = [dist.Shard(1), dist.Shard(0)]
        x = tokens.reshape([EXPERTS, -1, SEQUENCE, WIDTH]).transpose([0, 2, 1, 3])
        x = dist.reshard(dist.reshard(x, mesh, by_token), mesh, by_expert)
        y = super().forward(reshape_locally(x, tokens.shape, mesh, flat))
        y = reshape_locally(y, x.shape, mesh, by_expert)
        y = dist.reshard(dist.reshard(y, mesh, by_token), mesh, [dist.Shard(2), dist.Replicate()])
        return y.transpose([0, 2, 1, 3]).reshape(tokens.shape)


class SubmeshExperts(nn.Layer):
    """Groups of experts. Under tensor parallelism each group lives on its own sub-mesh."""

    def __init__(self, options: BuildOptions) -> None:
        super().__init__()
        self.is_distributed = options.tp > 1
        self.groups = nn.LayerList(Experts(EXPERTS // EXPERT_GROUPS) for _ in range(EXPERT_GROUPS))

    def forward(self, tokens: Tensor) -> Tensor:
        if not self.is_distributed:
            parts = tokens.split(EXPERT_GROUPS)
            return paddle.concat([group(x) for group, x in zip(self.groups, parts, strict=True)])
        helpers, mesh = dist.auto_parallel.api, _python_mesh(tokens)
        placements = [dist.Shard(1), dist.Shard(0)]
        tokens = dist.reshard(tokens, mesh, placements)
        parts = helpers.moe_sub_mesh_tensors(tokens, mesh, 1, placements)
        outputs = [group(x) for group, x in zip(self.groups, parts, strict=True)]
        return helpers.moe_global_mesh_tensor(outputs, mesh, placements, 1)


class Mixture(nn.Layer):
    def __init__(self, options: BuildOptions) -> None:
        super().__init__()
        self.router, self.softmax = nn.Linear(WIDTH, EXPERTS, bias_attr=False), nn.Softmax()
        submeshes = options.experts_on_submeshes
        stacked = ExchangingExperts if "alltoall" in options.features else Experts
        self.experts = SubmeshExperts(options) if submeshes else stacked(EXPERTS)
        self.feeds_dropout = options.dropout > 0

    def forward(self, x: Tensor) -> Tensor:
        if x.is_dist() and x.placements[-1].is_shard():  # Paddle cannot flatten two split dims
            x = dist.reshard(x, x.process_mesh, [dist.Shard(0), dist.Replicate()])
        tokens = x.reshape([-1, WIDTH])
        scores = self.softmax(self.router(tokens))
        # A gate fades out as its expert leaves the top two. A hard switch would let one rounding
        # error change a token's output by far more than any tolerance, and a gradient through the
        # threshold would jump likewise.
        best_rejected = paddle.topk(scores.detach(), TOP_K + 1)[0][:, TOP_K:]
        margins = nn.functional.relu(scores - best_rejected)
        gates = margins.transpose([1, 0]).unsqueeze(-1)
        mixed = (self.experts(tokens.unsqueeze(0) * gates) * gates).sum(0)
        if self.feeds_dropout and mixed.is_dist():
            # Stage 3 splits the experts over dp, and so not the rows. A mask depends on the
            # split, and the fp32 runs, which have no stage, must draw the same one.
            mixed = dist.reshard(mixed, mixed.process_mesh, [dist.Shard(0), *mixed.placements[1:]])
        return mixed.reshape([-1, SEQUENCE, WIDTH])


build = functools.partial(language_model, mlp=Mixture)
PLAN = Plan(
    blocks="block*",
    columns=["*.attention.qkv"],
    rows=["*.attention.out"],
    dims={"*.mlp.experts.up": 0, "*.mlp.experts.down": 0},
    submeshes="*.mlp.experts.groups.*",
)
model = Model("moe", build, token_batch, cross_entropy, PLAN, LEARNING_RATE)
