"""Checkpoints of ShardedWeight, which gives the place of a rank's dense part in a whole tensor."""

import itertools

import numpy as np
import paddle
import paddle.distributed as dist
from adamw_formula import GRADIENTS, adamw
from helpers import save, shared_folder, warns

from ampcheck.contracts.bench import WEIGHT, contract, whole

_VALUES = np.arange(1, 49, dtype=np.float32).reshape(4, 6, 2)
_DIMS = {"rows": 0, "columns": 1, "flat rows": 0, "flat columns": 1}
_CUTS = {"flat, cut between rows": 12, "flat, cut inside a row": 17}
_FORMS = ["whole", *_DIMS, *_CUTS]


def _part(key, values, form):
    """Return this rank's ShardedWeight. Flat forms are those of an optimizer's fused buffer."""
    rank, ranks = dist.get_rank(), dist.get_world_size()
    block, offset = values, [0] * values.ndim
    if (dim := _DIMS.get(form)) is not None:
        block = np.split(values, ranks, dim)[rank]
        offset[dim] = rank * block.shape[dim]
    local, options = block, {}
    if form.startswith("flat"):
        edges = [0, _CUTS[form], block.size][rank:] if form in _CUTS else [0, block.size]
        local = block.ravel()[edges[0] : edges[1]]
        options = {"is_flattened": True, "flattened_range": slice(*edges[:2])}
    tensor = paddle.to_tensor(local)
    return dist.ShardedWeight(key, tensor, block.shape, values.shape, tuple(offset), **options)


def _moved(moves, loads, dtype=np.float32):
    """Save in each move's first form, and load in its second, with each set of options."""

    def state(side, factor=1):
        keys = [f"{old} as {new}" for old, new in moves]
        values = [factor * (_VALUES + index).astype(dtype) for index in range(len(moves))]
        forms = [move[side] for move in moves]
        return dict(zip(keys, map(_part, keys, values, forms), strict=True))

    with shared_folder() as folder:
        save(state(0), folder)
        for description, options in loads.items():
            dist.load_state_dict(dict(loaded := state(1, 0)), folder, **options)
            for key, wanted in state(1).items():
                yield f"{description} loads {key}", loaded[key].local_tensor, wanted.local_tensor


@contract(on=["dp2"], since="3.3.0")
def test_moved_weights(bench):
    """A ShardedWeight loads in any form, flat or not, whichever form it was saved in."""
    return _moved(list(itertools.product(_FORMS, repeat=2)), {"a plain load": {}})


@contract(on=["dp2"], since="3.3.0")
def test_load_methods(bench):
    """Every comm_method loads the same values, with or without offload."""
    moves = [("rows", "columns"), ("flat, cut inside a row", "whole"), ("whole", "flat rows")]
    groups = [dist.new_group([0, 1]) for _ in range(2)]
    loads = {
        method: {"comm_method": method, "worker_groups": groups, "process_group": groups[0]}
        for method in ("multi_group_broadcast", "send_recv", "grouped_send_recv")
    }
    return _moved(moves, loads | {"offload": {"offload": True}}, np.float16)


@contract(on=["fp16-O1"], since="3.3.0")
def test_weights_on_one_rank(bench):
    """One rank loads whole and flat ShardedWeights."""
    yield from _moved([("whole", "whole"), ("flat rows", "whole")], {"one rank": {}})
    yield from _moved([("whole", "whole")], {"an unchanged layout": {}})


_STATEMENTS = {
    "a -> renamed": {"renamed": _VALUES},
    "b -> turned, permute='[1, 0, 2]'": {"turned": 2 * _VALUES.transpose(1, 0, 2)},
    "c -> cast, dtype='float16'": {"cast": 3 * _VALUES.astype(np.float16)},
    "d, e -> joined, axis=1": {"joined": np.concatenate([4 * _VALUES, 5 * _VALUES], 1)},
    "f -> top, bottom, axis=0": {"top": 6 * _VALUES[:2], "bottom": 6 * _VALUES[2:]},
    "square^T -> mirrored": {"mirrored": _VALUES[:, :4, 0].T},
}


@contract(on=["fp16-O1", "dp2"], since="3.3.0")
def test_converted_on_load(bench):
    """The statements of aoa_config rename, transpose, cast, join and split while loading."""
    saved = {key: factor * _VALUES for factor, key in enumerate("abcdef", 1)}
    saved |= {"square": _VALUES[:, :4, 0], "kept": -_VALUES}
    wanted = {key: values for step in _STATEMENTS.values() for key, values in step.items()}
    wanted["kept"] = saved["kept"]
    config = {"aoa_statements": list(_STATEMENTS)}
    other_method = "send_recv" if bench.mesh else "broadcast"
    for form, method, safetensors in (("rows", "broadcast", False), ("whole", other_method, True)):
        loaded = {key: _part(key, 0 * values, form) for key, values in wanted.items()}
        with shared_folder() as folder:
            state = {key: _part(key, values, "columns") for key, values in saved.items()}
            save(state, folder, safetensors=safetensors)
            options = {"aoa_config": config, "comm_method": method, "safetensors": safetensors}
            dist.load_state_dict(dict(loaded), folder, **options)
        for key, values in wanted.items():
            right = _part(key, values, form).local_tensor
            yield f"aoa_config loads {key} as {form}", loaded[key].local_tensor, right


@contract(on=["fp16-O1"], since="3.3.0")
def test_converted_shapes(bench):
    """aoa_config warns if a renamed tensor has another shape, and otherwise does not."""
    with shared_folder() as folder:
        save({"a": _part("a", _VALUES, "whole")}, folder)
        for rows in (4, 2):
            state = {"b": _part("b", 0 * _VALUES[:rows], "whole")}
            config = {"aoa_statements": ["a -> b"]}
            warned = warns(dist.load_state_dict, dict(state), folder, aoa_config=config)
            seen = [warned, state["b"].local_tensor]
            yield (
                f"{rows} of 4 rows load, with a warning if fewer",
                seen,
                [rows < 4, _VALUES[:rows]],
            )


@contract(on=["fp16-O1"], since="3.3.0")
def test_copied_on_load(bench):
    """Two statements of aoa_config may read one tensor, as when a tied weight is untied."""
    state = {key: _part(key, 0 * WEIGHT, "whole") for key in "bc"}
    with shared_folder() as folder:
        save({"a": _part("a", WEIGHT, "whole")}, folder)
        config = {"aoa_statements": ["a -> b", "a -> c"]}
        dist.load_state_dict(dict(state), folder, aoa_config=config)
    yield "both copies load", [part.local_tensor for part in state.values()], [WEIGHT] * 2


class _Shard:
    """Trains this rank's half of WEIGHT, as a matrix that is split along `dim`."""

    def __init__(self, dim, dtype):
        self.dim, self.scheduler = dim, paddle.optimizer.lr.StepDecay(0.25, 1)
        start = paddle.nn.initializer.Assign(self.own(WEIGHT))
        layer = paddle.nn.Linear(*self.own(WEIGHT).shape, start, False).to(dtype=dtype)
        self.weight = layer.weight
        self.optimizer = paddle.optimizer.AdamW(
            self.scheduler, parameters=[self.weight], multi_precision=True
        )

    def own(self, values):
        return np.split(np.float32(values).reshape(2, 2), 2, self.dim)[dist.get_rank()]

    def step(self, gradient):
        (self.weight.astype("float32") * paddle.to_tensor(self.own(gradient))).sum().backward()
        self.optimizer.step()
        self.optimizer.clear_grad()

    def state(self):
        group = dist.get_group()
        weights = {"weight": dist.shard_weight("weight", self.weight, self.dim, group)}
        return weights | self.optimizer.sharded_state_dict(weights)


@contract(on=["dp2"], since="3.3.0")
def test_resplit_optimizer(bench):
    """AdamW resumes from its sharded_state_dict after the parameter is split another way."""
    for dtype in ("float32", bench.half):
        old, new = _Shard(0, dtype), _Shard(1, dtype)
        for gradient in GRADIENTS[:2]:
            old.step(gradient)
        new.step(WEIGHT)
        with shared_folder() as folder:
            save(old.state(), folder)
            dist.load_state_dict(new.state(), folder)
        new.step(GRADIENTS[2])
        masters = new.optimizer.state_dict().get("master_weights", {"none": new.weight})
        claim = f"AdamW resumes a {dtype} parameter under another split"
        yield claim, list(masters.values()), [new.own(adamw(0.25))]


@contract(on=["tp2"], since="3.3.0")
def test_replicated_optimizer(bench):
    """The sharded_state_dict of a distributed AdamW has its moments and master weights."""
    layer = dist.shard_layer(paddle.nn.Linear(1, 4, bias_attr=False), bench.mesh)
    layer.weight.set_value(np.float32([WEIGHT]))
    optimizer = paddle.optimizer.AdamW(0.25, 0.5, 0.75, parameters=layer.parameters())
    paddle.amp.decorate(layer, optimizer, "O2", bench.half)
    optimizer = bench.optimizer(optimizer)
    bench.step(optimizer, layer.parameters(), [gradient := GRADIENTS[0]])
    state = optimizer.sharded_state_dict(layer.sharded_state_dict())
    wanted = {
        "weight.moment1_0": [gradient / 2],
        "weight.moment2_0": [gradient**2 / 4],
        "weight.w_0": [adamw(0.25, 0.5, 0.75, gradients=[gradient])],
    }
    for key, values in wanted.items():
        seen = [whole(state[key].local_tensor), state[key].global_shape]
        yield f"a distributed AdamW's state has {key}", seen, [values, [1, 4]]
