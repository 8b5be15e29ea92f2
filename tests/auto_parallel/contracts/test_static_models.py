"""The other inputs, fusions and layers of a model from dist.to_static."""

import os

import numpy as np
import paddle
import paddle.distributed as dist
from helpers import ROUNDING, filled, mesh_of, near, numbers, placements, refusal, split, whole
from paddle import nn
from paddle.distributed.auto_parallel import api

from ampcheck.contracts.bench import contract

_X, _TARGETS = numbers(40, 4, 4), numbers(41, 4, 4)
_GRADIENT = _X.T @ _TARGETS


def _loss(output, target):
    return (output.astype("float32") * target).sum()


def _loader(x=_X, target=_TARGETS):
    data = paddle.io.TensorDataset([paddle.to_tensor(x), paddle.to_tensor(target)])
    return paddle.io.DataLoader(data, batch_size=len(x))


def _linear(mesh, *dims, columns=4, seed=0):
    layer = filled(nn.Linear(4, columns, bias_attr=False), seed)
    layer.weight = dist.shard_tensor(layer.weight, mesh, placements(mesh, *dims))
    return layer


@contract(on=["dp2"])
def test_static_inputs(bench):
    """A static model takes a plain loader and lists of inputs, and refuses wrong calls."""
    mesh = mesh_of(dp=2)
    layer, inputs = _linear(mesh), [paddle.to_tensor(_X), paddle.to_tensor(_TARGETS)]
    optimizer = paddle.optimizer.AdamW(1.0, 0.5, parameters=layer.parameters())
    model = dist.to_static(layer, _loader(), _loss, optimizer)
    yield "a call before a mode is chosen is refused", refusal(model, *inputs), "refused"
    yield (
        "a program before a mode is chosen is refused",
        refusal(model.dist_main_program),
        "refused",
    )
    model.train()
    for description, given in (("too few inputs", inputs[:1]), ("text", [inputs[0], "y"])):
        yield f"a call with {description} is refused", refusal(model, *given), "refused"
    yield "an unknown mode is refused", refusal(model.dist_main_program, "test"), "refused"
    yield (
        "a list of inputs gives the loss",
        float(model(inputs)),
        (numbers(0, 4, 4) * _GRADIENT).sum(),
    )
    weights, moments = model.state_dict("param"), model.state_dict("opt")
    yield "the state has both parts", sorted(model.state_dict()), sorted([*weights, *moments])
    seen = [whole(moments[name]) for name in moments if "moment1" in name]
    yield "the optimizer's part has the moments", seen, [_GRADIENT / 2]


@contract(on=["dp2"])
def test_partial_graphs(bench):
    """With full_graph off, to_static returns a layer that is called as in dygraph mode."""
    mesh, strategy = mesh_of(dp=2), dist.Strategy({"full_graph": False})
    layer = dist.to_static(_linear(mesh), strategy=strategy)
    yield "to_static returns a layer", isinstance(layer, nn.Layer), True
    yield "the layer has its weights", whole(layer.weight), numbers(0, 4, 4)


class _Local(nn.Linear):
    """Computes on each rank's own rows, and through an expert on each rank's part of the mesh."""

    def forward(self, x):
        mesh, rows = dist.get_mesh(), [dist.Shard(0)]
        local = api.dtensor_to_local(super().forward(x), mesh, rows)
        joined = api.dtensor_from_local(3 * local, mesh, rows)
        first, second = api.moe_sub_mesh_tensors(joined, mesh, 0, rows)
        return api.moe_global_mesh_tensor([first * 2.0, second * -1.0], mesh, rows, 0)


@contract(on=["dp2"])
def test_static_local_parts(bench):
    """A static graph computes on local parts and on experts' meshes, and passes gradients back."""
    mesh = mesh_of(dp=2)
    layer = dist.shard_layer(filled(_Local(4, 4, bias_attr=False)), mesh)
    loader = dist.shard_dataloader(_loader(), mesh, shard_dims="dp")
    model = dist.to_static(layer, loader, _loss, paddle.optimizer.SGD(1.0, layer.parameters()))
    model.train()
    model(split(_X, mesh, 0), split(_TARGETS, mesh, 0))
    wanted = numbers(0, 4, 4) - _X.T @ (_TARGETS * np.c_[[6, 6, -3, -3]])
    yield "local parts and experts train", whole(model.state_dict("param")["weight"]), wanted


class _Branches(nn.Layer):
    """Two weights, whose gradients are 3 and 4 times that of one Linear. They need no padding."""

    def __init__(self, mesh):
        super().__init__()
        self.first, self.second = (_linear(mesh, columns=64) for _ in range(2))

    def forward(self, x):
        return 3 * self.first(x).astype("float32") + 4 * self.second(x).astype("float32")


def _fused_steps(half, release_gradients):
    mesh, targets, epsilon = mesh_of(dp=2), np.tile(_TARGETS, 16), 2.0**40
    network, gradient = _Branches(mesh), _X.T @ targets
    clip = nn.ClipGradByGlobalNorm(2.5 * float(np.linalg.norm(gradient)))
    # So large an epsilon makes this SGD at a rate of 1.
    optimizer = paddle.optimizer.AdamW(
        epsilon, 0.0, 0.0, epsilon, network.parameters(), 0.0, grad_clip=clip
    )
    options = {"sharding": {"enable_tensor_fusion": True, "release_gradients": release_gradients}}
    if half:
        paddle.amp.decorate(network, optimizer, "O2", half)
        options["amp"] = {"enable": True, "level": "O2", "dtype": half}
    optimizer = dist.shard_optimizer(optimizer, dist.ShardingStage1("dp", mesh))
    loader = dist.shard_dataloader(_loader(_X, targets), mesh, shard_dims="dp")
    model = dist.to_static(network, loader, _loss, optimizer, dist.Strategy(options))
    model.train()
    model(split(_X, mesh, 0), split(targets, mesh, 0))
    state = model.state_dict("param")
    steps = [numbers(0, 4, 64) - whole(state[f"{name}.weight"]) for name in ("first", "second")]
    claim = f"fused gradients are clipped in {half or 'float32'}, {release_gradients=}"
    share = 2 * ROUNDING["bf16" if half else "fp32"]
    return near(claim, np.array(steps), [1.5 * gradient, 2 * gradient], share)


@contract(on=["dp2"], since="3.3.0")
def test_released_fusion(bench):
    """A static graph's fused buffers are clipped by their whole norm, with release_gradients."""
    yield _fused_steps(None, release_gradients=True)


@contract(on=["tp2"])
def test_static_fusion(bench):
    """A static graph's fused half buffers are clipped by the norm of all ranks' parts."""
    yield _fused_steps(bench.half, release_gradients=False)


class _Decoder(nn.Layer):
    """Has the two patterns that the pass fuses: queries, keys and values, and a gated unit."""

    def __init__(self, mesh):
        super().__init__()
        for seed, (name, columns) in enumerate(_COLUMNS.items()):
            setattr(self, name, _linear(mesh, None, 1, columns=columns, seed=seed))

    def forward(self, x):
        query = self.query(x).reshape([0, 0, 8, 2])
        key = self.key(x).reshape([0, 0, 4, 2])
        value = self.value(x).reshape([0, 0, 4, 2])
        gated = paddle.incubate.nn.functional.swiglu(self.gate(x), self.up(x))
        return query.sum() + 2 * key.sum() + 3 * value.sum() + 0 * gated.sum()


_COLUMNS = {"query": 16, "key": 8, "value": 8, "gate": 4, "up": 4}


def _fused_decoder(mesh):
    os.environ["FLAGS_enable_fused_ffn_qkv_pass"] = "1"  # noqa: SIM112
    network, x, target = _Decoder(mesh), _X[None], np.ones([1], np.float32)
    optimizer = paddle.optimizer.AdamW(0.0, 0.5, parameters=network.parameters())
    loader = dist.shard_dataloader(_loader(x, target), mesh)
    model = dist.to_static(network, loader, _loss, dist.shard_optimizer(optimizer))
    model.train()
    model(split(x, mesh), split(target, mesh))
    return model


@contract(on=["dp2"])
def test_fused_projections(bench):
    """A model whose projections are fused gives its state under their own names."""
    model = _fused_decoder(mesh_of(dp=2, mp=1))
    weights, moments = model.state_dict("param"), model.state_dict("opt")
    yield (
        "the state has the weights' own names",
        sorted(weights),
        sorted(f"{name}.weight" for name in _COLUMNS),
    )
    for seed, (name, columns) in enumerate(_COLUMNS.items()):
        yield f"the state has {name}", whole(weights[f"{name}.weight"]), numbers(seed, 4, columns)
    seen = sorted(float(whole(v)[0].sum()) for name, v in moments.items() if "moment1" in name)
    yield (
        "each weight has its own moment",
        seen,
        sorted(_X[:, 0].sum() / 2 * np.array([16, 16, 24, 0, 0])),
    )
    powers = [whole(moments[name]) for name in moments if "beta1" in name]
    yield "each weight has its own step count", powers, [[0.25]] * 5
    yield "the program has fused them", len(model.state_dict("param", split_fusion=False)), 2


@contract(on=["dp2"])
def test_loaded_projections(bench):
    """A model whose projections are fused loads a state under their own names."""
    model = _fused_decoder(mesh_of(dp=2, mp=1))
    state = {name: 2 * weight for name, weight in model.state_dict("param").items()}
    model.set_state_dict(dict(state))
    loaded = model.state_dict("param")
    yield (
        "the projections load",
        [whole(loaded[name]) for name in state],
        list(map(whole, state.values())),
    )
