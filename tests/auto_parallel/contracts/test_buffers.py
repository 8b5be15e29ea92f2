"""State that is not a parameter: its dtype, its value, its replicas and its checkpoint."""

import copy
import functools
import itertools

import numpy as np
import paddle
import paddle.distributed as dist
from helpers import (
    ROUNDING,
    filled,
    near,
    numbers,
    placements,
    save,
    shared_folder,
    split,
    split_dims,
    whole,
)
from paddle import nn
from paddle.distributed.fleet.utils import recompute

from ampcheck.contracts.bench import WEIGHT, contract, to_numpy
from ampcheck.record.recorder import dtype_name

_SAVED = ["0.counts", "0.mask", "0.table", "1.0.counts", "1.0.mask", "1.0.table"]
_COUNT = 2**24 + 1
"""Neither fp32 nor a half dtype holds it exactly."""


class _Keeper(nn.Layer):
    def __init__(self, factor=1):
        super().__init__()
        self.register_buffer("table", paddle.to_tensor(factor * WEIGHT, "float32"))
        self.register_buffer("counts", paddle.to_tensor([factor * _COUNT, factor]))
        self.register_buffer("mask", paddle.to_tensor([factor == 1, factor != 1]))
        self.register_buffer("cache", paddle.full([2], float(factor)), persistable=False)
        self.register_buffer("later", None)


def _keepers(factor=1):
    return nn.Sequential(_Keeper(factor), nn.Sequential(_Keeper(factor)))


def _contents(layer):
    """Return the layer's buffers. Counts are text, since numbers are compared within rounding."""
    counts = str(whole(layer.counts).tolist())
    return [whole(layer.table), counts, whole(layer.mask), dtype_name(layer.counts)]


@contract
def test_listed_buffers(bench):
    """state_dict has the persistent buffers of every layer, and no others."""
    network = _keepers()
    yield (
        "state_dict has the persistent buffers, and no others",
        sorted(network.state_dict()),
        _SAVED,
    )
    yield "buffers() has every buffer of every layer", len(network.buffers()), 8
    prefixed = network.state_dict(structured_name_prefix="model.")
    yield "a prefix goes before each name", sorted(prefixed), [f"model.{name}" for name in _SAVED]
    own = network[0]
    own.table, own.cache, own.later, own.loose = (paddle.full([1], 3.0) for _ in range(4))
    state = own.state_dict()
    yield "assigning keeps a buffer's kind", sorted(state), ["counts", "later", "mask", "table"]
    yield "state_dict has the value that was assigned last", state["table"], [3]
    own.later = paddle.full([1], 5.0)
    yield (
        "each name has its own buffer",
        [own.state_dict()[n] for n in ("table", "later")],
        [[3], [5]],
    )


@contract
def test_loaded_buffers(bench):
    """Buffers come back from a file, and missing or unexpected names are reported."""
    source, target = _keepers(1), _keepers(3)
    paddle.amp.decorate([source, target], None, "O2", bench.half)
    with shared_folder() as folder:
        paddle.save(source.state_dict(), file := f"{folder}/{dist.get_rank()}.pdparams")
        report = target.set_state_dict(paddle.load(file))
    yield "a whole state loads with nothing missing or left over", list(report), [[], []]
    yield (
        "paddle.save and set_state_dict keep buffers",
        _contents(target[1][0]),
        _contents(_Keeper()),
    )
    yield "a buffer that is not persistent is not loaded", target[0].cache, [3, 3]
    target[0].table.scale_(2.0)
    yield "a loaded buffer is a copy", source[0].table, WEIGHT
    partial = {"table": paddle.zeros([4]), "unexpected": paddle.zeros([1])}
    missing, unexpected = (keeper := _Keeper()).set_state_dict(partial)
    yield (
        "missing and unexpected names are reported",
        [missing, unexpected],
        [["counts", "mask"], ["unexpected"]],
    )
    yield "a partial state loads what it has", keeper.table, 0 * WEIGHT


@contract
def test_decorated_buffers(bench):
    """decorate casts float buffers with their layer, and leaves the others."""
    network, norm, fine = _keepers(), nn.BatchNorm1D(4), np.float32(WEIGHT + 2.0**-14)
    for buffer in (network[1][0].table, *_statistics(norm)):
        buffer.set_value(fine)
    models = [network, nn.Sequential(norm)]
    paddle.amp.decorate(models, None, "O2", bench.half, None, "float32", False, network[1])
    yield "decorate keeps the values of buffers", _contents(network[0]), _contents(_Keeper())
    yield (
        "decorate casts float buffers with their layer",
        dtype_name(network[0].table),
        bench.case.dtype,
    )
    yield "an excluded layer's buffers keep every bit", network[1][0].table, fine
    yield "running statistics keep every bit", _statistics(norm), [fine, fine]
    state = network.state_dict()
    yield "decorate keeps each buffer's kind", sorted(state), _SAVED
    saved = [dtype_name(state[f"0.{name}"]) for name in ("table", "counts", "mask")]
    wanted = ["fp32", dtype_name(network[0].counts), dtype_name(network[0].mask)]
    yield "save_dtype casts float buffers only", saved, wanted


def _shard_tables(_, layer, mesh):
    if isinstance(layer, _Keeper):
        layer.table = dist.shard_tensor(layer.table, mesh, placements(mesh, *_longest(mesh)))


def _longest(mesh):
    return [0 if axis == np.argmax(mesh.shape) else None for axis in range(mesh.ndim)]


@contract(on=["dp2", "tp2"])
def test_placed_buffers(bench):
    """shard_layer places every buffer, and a split one survives decorate."""
    mesh = bench.mesh
    for shard_fn in (None, _shard_tables):
        keeper = dist.shard_layer(_keepers(), mesh, shard_fn)[1][0]
        yield "shard_layer places every buffer", [b.is_dist() for b in keeper.buffers()], [True] * 4
        yield "shard_layer keeps the values of buffers", _contents(keeper), _contents(_Keeper())
        yield (
            "a persistent buffer stays persistent",
            {"table", "counts"} <= set(keeper.state_dict()),
            True,
        )
    paddle.amp.decorate(keeper, None, "O2", bench.half)
    yield "a split buffer stays split when it is cast", split_dims(keeper.table), _longest(mesh)
    yield "a split buffer keeps its values when it is cast", whole(keeper.table), WEIGHT


@contract(on=["dp2", "tp2"])
def test_placed_caches(bench):
    """shard_layer keeps a buffer that is not persistent out of the state dict."""
    saved = sorted(dist.shard_layer(_keepers(), bench.mesh).state_dict())
    yield "shard_layer keeps a cache out of the state dict", saved, _SAVED


@contract(on=["dp2", "tp2"])
def test_checkpointed_buffers(bench):
    """Buffers come back from a checkpoint of another layout."""
    mesh = bench.mesh
    for saving, loading in ((_shard_tables, None), (None, _shard_tables)):
        source = dist.shard_layer(_keepers(1), mesh, saving)
        target = dist.shard_layer(_keepers(3), mesh, loading)
        with shared_folder() as folder:
            save(source.state_dict(), folder)
            dist.load_state_dict(target.state_dict(), folder)
        claim = "buffers come back from a checkpoint of another layout"
        yield claim, _contents(target[1][0]), _contents(_Keeper())


def _statistics(norm):
    """Return the running mean and variance."""
    return list(norm.state_dict().values())[-2:]


@contract
def test_running_statistics(bench):
    """Batch norm keeps the whole batch's statistics, in fp32, on every rank."""
    formats = (
        (nn.BatchNorm1D, "NC", (8, 4), 1),
        (nn.BatchNorm2D, "NCHW", (4, 4, 2, 2), 1),
        (nn.BatchNorm2D, "NHWC", (4, 2, 2, 4), 3),
    )
    for kind, form, shape, channels in formats:
        norm = kind(4, momentum=0.75, epsilon=0.25, data_format=form)
        norm = dist.shard_layer(norm, bench.mesh) if bench.mesh else norm
        paddle.amp.decorate(norm, None, "O2", bench.half)
        mean, variance = np.zeros(4), np.ones(4)
        for step, is_training in enumerate((True, False, True, False)):
            norm.train() if is_training else norm.eval()
            values = numbers(step, *shape) + step
            rows = np.moveaxis(values, channels, -1).reshape(-1, 4)
            with paddle.amp.auto_cast(level="O2", dtype=bench.half):
                output = norm(split(values, bench.mesh, 0).astype(bench.half))
            used = (rows.mean(0), rows.var(0)) if is_training else (mean, variance)
            if is_training:  # cuDNN normalizes by the biased variance, and keeps the unbiased one
                mean = 0.75 * mean + 0.25 * rows.mean(0)
                variance = 0.75 * variance + 0.25 * rows.var(0, ddof=1)
            actual = np.moveaxis(whole(output), channels, -1).reshape(-1, 4)
            wanted = (rows - used[0]) / np.sqrt(used[1] + 0.25)
            claim = f"{form} is normalized by the right statistics, training={is_training}"
            yield near(claim, actual, wanted, ROUNDING[bench.case.dtype])
            yield f"the running mean of {form} moves in training only", _statistics(norm)[0], mean
        claim = f"the running variance of {form} follows the batches"
        yield near(claim, to_numpy(_statistics(norm)[1]), variance, 1e-3)
        yield (
            "running statistics stay in fp32",
            list(map(dtype_name, _statistics(norm))),
            ["fp32"] * 2,
        )


@contract
def test_frozen_statistics(bench):
    """use_global_stats freezes the running statistics, and no optimizer moves them."""
    for options, moves in (({"use_global_stats": True}, False), ({"weight_attr": False}, True)):
        norm = nn.BatchNorm1D(4, momentum=0.5, **options)
        norm = dist.shard_layer(norm, bench.mesh) if bench.mesh else norm
        optimizer = bench.optimizer(paddle.optimizer.AdamW(0.5, parameters=norm.parameters()))
        norm(split(values := numbers(0, 8, 4) + 1, bench.mesh, 0)).sum().backward()
        optimizer.step()
        claim = f"with {options}, the statistics move={moves}, and no optimizer decays them"
        yield claim, _statistics(norm)[0], 0.5 * moves * values.mean(0)


class _Counter(nn.Layer):
    """Keeps totals, as a router keeps each expert's load."""

    def __init__(self):
        super().__init__()
        for name in ("assigned", "copied", "added"):
            self.register_buffer(name, paddle.zeros([4]))

    def forward(self, x):
        with paddle.no_grad():
            total = x.astype("float32").sum(0)
            self.assigned = self.assigned + total
            paddle.assign(self.copied + total, self.copied)
            self.added.add_(total)
        return 2 * x


@contract
def test_updated_buffers(bench):
    """A buffer that the forward pass updates counts the whole batch."""
    counter = dist.shard_layer(_Counter(), bench.mesh) if bench.mesh else _Counter()
    batches = [numbers(step, 4, 4) for step in range(3)]
    for batch in batches:
        with paddle.amp.auto_cast(dtype=bench.half):
            counter(split(batch, bench.mesh, 0, grad=True)).sum().backward()
    for name, buffer in counter.state_dict().items():
        yield (
            f"a buffer that is {name} to counts the whole batch",
            whole(buffer),
            np.sum(batches, (0, 1)),
        )
        yield "an updated buffer has no gradient", buffer.stop_gradient, True
    clone = copy.deepcopy(counter)
    counter(split(batches[0], bench.mesh, 0))
    yield "a deep copy has buffers of its own", whole(clone.added), np.sum(batches, (0, 1))


@contract
def test_derived_weights(bench):
    """weight_norm and spectral_norm recompute their weight in each pass, and save their state."""
    x, start = paddle.to_tensor(numbers(1, 4, 4)), numbers(0, 4, 4)
    layer = nn.utils.weight_norm(filled(nn.Linear(4, 4, bias_attr=False)), dim=1)
    layer.weight_g.set_value(np.full(4, 2, np.float32))
    unit = start / np.linalg.norm(start, axis=0)
    yield "weight_norm follows its parameters", layer(x), x.numpy() @ (2 * unit)
    layer = nn.utils.spectral_norm(filled(nn.Linear(4, 4, bias_attr=False)), n_power_iterations=1)
    for _ in range(30):
        layer(x)
    wanted = x.numpy() @ start / np.linalg.norm(start, 2)
    yield near("spectral_norm carries its vectors on", layer(x).numpy(), wanted, 1e-2)
    fresh = nn.utils.spectral_norm(nn.Linear(4, 4, bias_attr=False)).eval()
    fresh.set_state_dict(layer.state_dict())
    yield near("spectral_norm's vectors are saved", fresh(x).numpy(), wanted, 1e-2)


@contract
def test_kept_attributes(bench):
    """Placing, casting and copying keep attributes, freezing and modes."""

    def planned(first, second, network):
        plan = {"mp_config": {"parallelize_plan": {"0": first(), "1": second()}}}
        return dist.parallelize(network, None, dist.get_mesh(), plan)[0]

    changes = {"decorate": lambda n: paddle.amp.decorate(n, None, "O2", bench.half)}
    changes["deepcopy"] = copy.deepcopy
    if bench.mesh:
        changes |= {
            "shard_layer": lambda n: dist.shard_layer(n, bench.mesh),
        }
        for pair in itertools.permutations((dist.ColWiseParallel, dist.RowWiseParallel)):
            changes[f"a plan that begins with {pair[0].__name__}"] = functools.partial(
                planned, *pair
            )
    for name, change in changes.items():
        decay = paddle.regularizer.L2Decay(0.25)
        marked = paddle.ParamAttr(learning_rate=0.5, regularizer=decay, need_clip=False)
        network = nn.Sequential(nn.Linear(4, 4, marked), nn.Linear(4, 4), nn.Dropout())
        network[2].eval()
        network[1].weight.stop_gradient = network[0].bias.stop_gradient = name != "deepcopy"
        frozen = [parameter.stop_gradient for parameter in network.parameters()]
        network = change(network)
        weight = network[0].weight
        kept = [weight.optimize_attr["learning_rate"], weight.need_clip, bool(weight.regularizer)]
        yield f"{name} keeps a parameter's attributes", kept, [0.5, False, True]
        yield (
            f"{name} keeps what is frozen",
            [p.stop_gradient for p in network.parameters()],
            frozen,
        )
        yield (
            f"{name} keeps each layer's mode",
            [layer.training for layer in network],
            [True, True, False],
        )


@contract
def test_recomputed_modes(bench):
    """A block in eval() is recomputed in eval().

    A frozen backbone stays in eval() while the rest trains, also in a recomputed block.
    """
    block = nn.Sequential(nn.BatchNorm1D(4), nn.Dropout(0.5))
    block = dist.shard_layer(block, bench.mesh) if bench.mesh else block
    block.eval()
    nn.Layer().train()
    x = split(numbers(0, 4, 4) + 1, bench.mesh, 0, grad=True)
    recompute(block, x).sum().backward()
    yield near("a block in eval() is recomputed so", whole(x.grad), np.ones((4, 4)), 1e-4)
    yield "its statistics stay", _statistics(block[0]), [np.zeros(4), np.ones(4)]
