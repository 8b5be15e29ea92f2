"""What a loop does with a static model besides training it."""

import numpy as np
import paddle
import paddle.distributed as dist
from helpers import filled, mesh_of, numbers, split
from paddle import nn

from ampcheck.contracts.bench import contract, whole

_X, _TARGETS, _START = numbers(40, 4, 4), numbers(41, 4, 4), numbers(0, 4, 4)
_RATE, _GRADIENT = 0.25, _X.T @ _TARGETS
_NORM = float(np.linalg.norm(_GRADIENT))


class _Product(nn.Layer):
    def forward(self, output, target):
        return (output.astype("float32") * target).sum()


@contract(on=["tp2"])
def test_static_modes(bench):
    """A static model evaluates and loads weights between steps."""
    mesh, layer = mesh_of(mp=2), filled(nn.Linear(4, 4, bias_attr=False))
    layer.weight = dist.shard_tensor(layer.weight, mesh, [dist.Shard(1)])
    data = paddle.io.TensorDataset([paddle.to_tensor(_X), paddle.to_tensor(_TARGETS)])
    loader = dist.shard_dataloader(paddle.io.DataLoader(data, batch_size=4), mesh)
    optimizer = dist.shard_optimizer(paddle.optimizer.SGD(_RATE, layer.parameters()))
    # The default scale would overflow in fp16, and the first steps would rightly be skipped.
    amp = {"enable": True, "dtype": bench.half, "level": "O1", "init_loss_scaling": 4.0}
    model = dist.to_static(layer, loader, _Product(), optimizer, dist.Strategy({"amp": amp}))
    x, target = split(_X, mesh), split(_TARGETS, mesh)
    step = _RATE * _X.T @ _TARGETS

    def weight():
        return whole(model.state_dict("param")["weight"])

    def own(values):
        return np.split(values, 2, 1)[dist.get_rank()]

    model.train()
    model(x, target)
    yield "a static step moves the weights", weight(), _START - step
    model.eval()
    losses = [float(model(x, target)) for _ in range(2)]
    parts = own(_X @ (_START - step) * _TARGETS).sum()
    yield "eval() gives the loss of the trained weights, and takes no step", losses, [parts] * 2
    model.train()
    model.set_state_dict({"weight": dist.shard_tensor(2 * _START, mesh, [dist.Shard(1)])})
    model(x, target)
    yield "training goes on from weights that were loaded", weight(), 2 * _START - step


class _Branches(nn.Layer):
    """Three split weights, whose gradients are 3, 100 and 4 times that of one Linear."""

    def __init__(self, mesh):
        super().__init__()
        options = [paddle.ParamAttr(need_clip=clips) for clips in (True, False, True)]
        self.branches = nn.LayerList(filled(nn.Linear(4, 4, each, False)) for each in options)
        for branch in self.branches:
            branch.weight = dist.shard_tensor(branch.weight, mesh, [dist.Shard(1)])

    def forward(self, x):
        return 3 * self.branches[0](x) + 100 * self.branches[1](x) + 4 * self.branches[2](x)


def _clipped_steps(network, mesh, clip):
    data = paddle.io.TensorDataset([paddle.to_tensor(_X), paddle.to_tensor(_TARGETS)])
    loader = dist.shard_dataloader(paddle.io.DataLoader(data, batch_size=4), mesh)
    optimizer = paddle.optimizer.SGD(1.0, network.parameters(), grad_clip=clip)
    model = dist.to_static(network, loader, _Product(), dist.shard_optimizer(optimizer))
    model.train()
    model(split(_X, mesh), split(_TARGETS, mesh))
    state = model.state_dict("param")
    return [_START - whole(state[f"branches.{index}.weight"]) for index in range(3)]


@contract(on=["tp2"])
def test_static_need_clip(bench):
    """A parameter keeps need_clip=False in a static graph."""
    mesh = mesh_of(mp=2)
    steps = _clipped_steps(_Branches(mesh), mesh, nn.ClipGradByGlobalNorm(2.5 * _NORM))
    yield "need_clip=False reaches the static graph", steps[1], 100 * _GRADIENT


@contract(on=["tp2"])
def test_static_clips(bench):
    """A static graph's clips measure whole gradients, and leave out need_clip=False.

    The flag is set on the program's own parameter, so this holds even if the conversion drops it.
    """
    mesh = mesh_of(mp=2)
    for kind, limit, sizes in (
        (nn.ClipGradByGlobalNorm, 2.5, (1.5, 100, 2)),
        (nn.ClipGradByNorm, 3.5, (3, 100, 3.5)),
    ):
        network = _Branches(mesh)

        class Exempting(kind):
            exempt = network.branches[1].weight.name

            def __call__(self, pairs):
                for parameter, _ in pairs:
                    parameter.need_clip = parameter.name != self.exempt
                return super().__call__(pairs)

        steps = _clipped_steps(network, mesh, Exempting(limit * _NORM))
        claim = f"a static {kind.__name__} clips all but need_clip=False"
        yield claim, steps, [size * _GRADIENT for size in sizes]


@contract(on=["fp16-O1"])
def test_strategy_values(bench):
    """Strategy keeps the values that it is given."""
    given = {
        "amp": {"enable": True, "init_loss_scaling": 4.0, "use_dynamic_loss_scaling": False},
        "sharding": {"stage": 2},
        "gradient_merge": {"k_steps": 3, "avg": False},
        "pipeline": {"accumulate_steps": 5},
        "fused_passes": {"gemm_epilogue": True},
    }
    strategy = dist.Strategy(given)
    for part, values in given.items():
        seen = [getattr(getattr(strategy, part), name) for name in values]
        yield f"Strategy keeps the {part} values that it is given", seen, list(values.values())
    plain = dist.Strategy()
    fused = plain.fused_passes
    switches = [plain.amp.enable, fused.enable, fused.gemm_epilogue, fused.dropout_add]
    yield "a new Strategy has every pass off", switches, [False] * 4
