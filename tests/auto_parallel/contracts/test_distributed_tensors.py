"""Meshes, and the calls that make, move and take apart distributed tensors."""

import copy
import itertools

import numpy as np
import paddle
import paddle.distributed as dist
from helpers import (
    filled,
    mesh_of,
    numbers,
    placements,
    refusal,
    save,
    shared_folder,
    split,
    split_dims,
    whole,
)
from paddle import nn
from paddle.distributed.auto_parallel.api import dtensor_from_local, dtensor_to_local
from paddle.distributed.auto_parallel.interface import create_mesh

from ampcheck.contracts.bench import contract, to_numpy
from ampcheck.record.recorder import dtype_name

_X, _Y = numbers(1, 4, 8), numbers(2, 4, 8)


def _own(values, dim):
    return values if dim is None else np.split(values, dist.get_world_size(), dim)[dist.get_rank()]


@contract(on=["dp2", "tp2"])
def test_mesh_queries(bench):
    """A mesh knows its parts, its groups and each rank's place."""
    ranks, names = np.arange(12).reshape(2, 3, 2), ["pp", "dp", "mp"]
    mesh, rank = create_mesh([("pp", 2), ("dp", 3), ("mp", 2)]), dist.get_rank()
    yield "create_mesh sets the global mesh", dist.get_mesh().mesh, ranks
    parts = (
        (mesh[1], ranks[1], names[1:]),
        (mesh[1:], ranks[1:], names),
        (mesh[:, 2, :], ranks[:, 2], ["pp", "mp"]),
        (mesh[1, :, :], ranks[1], names[1:]),
        (mesh.get_mesh_with_dim("mp"), ranks.transpose(2, 0, 1), ["mp", "pp", "dp"]),
        (mesh.get_mesh_with_dim("dp", 1), ranks[:, 1], ["pp", "mp"]),
        (mesh["dp"], ranks[0, :, rank % 2], ["dp"]),
        (copy.deepcopy(mesh), ranks, names),
    )
    for part, wanted, axes in parts:
        yield f"a part of a mesh along {axes}", [part.mesh, part.dim_names], [wanted, axes]
    yield "a mesh of one rank", [mesh[1, 2, 0].process_ids, mesh[0][1][1].process_ids], [[10], [3]]
    places = [mesh.get_rank_by_dim_and_process_id(axis, 10) for axis in ("pp", 1, "mp", None)]
    yield "a rank knows its place on each axis", places, [1, 2, 0, 0]
    yield "a rank outside the mesh has no place", mesh.get_rank_by_dim_and_process_id("dp", 12), -1
    yield "each axis has its size", [mesh.get_dim_size(axis) for axis in ("dp", 2, None)], [3, 2, 1]
    others = [
        dist.ProcessMesh(shape=shape, process_ids=[*range(12)]) for shape in ([2, 3, 2], [12])
    ]
    is_equal = [mesh == others[0], mesh == others[1], mesh[0] != mesh[1], mesh == "mesh"]
    yield "meshes are equal by their shape and ranks", is_equal, [True, False, True, False]
    line = mesh_of(dp=1, mp=bench.case.ranks)
    dist.all_reduce(total := paddle.ones([1]), group=line.get_group("mp"))
    yield "an axis's group has the ranks along it", total, [bench.case.ranks]
    specs = dist.DistAttr(line, [None, "mp"])
    yield "DistAttr maps dims", [specs.dims_mapping, specs.sharding_specs], [[-1, 1], [None, "mp"]]


@contract(on=["dp2", "tp2"])
def test_made_tensors(bench):
    """shard_tensor, dtensor_from_fn and set_value obey their arguments."""
    mesh = mesh_of(dp=bench.case.ranks)
    for dim in (0, 1, None):
        where = placements(mesh, dim)
        made = dist.shard_tensor(_X.tolist(), mesh, where, bench.half, stop_gradient=False)
        seen = [made, made.shape, dtype_name(made), made.stop_gradient]
        yield (
            "shard_tensor obeys its arguments",
            seen,
            [_own(_X, dim), [4, 8], bench.case.dtype, False],
        )
        made = dist.dtensor_from_fn(paddle.full, mesh, where, [4, 8], 3.0, dtype=bench.half)
        seen = [made, split_dims(made), dtype_name(made)]
        yield (
            "dtensor_from_fn passes its arguments on",
            seen,
            [_own(0 * _X + 3, dim), [dim], bench.case.dtype],
        )
        made = dtensor_from_local(paddle.to_tensor(_own(_X, dim)), mesh, where)
        yield "dtensor_from_local joins the parts", [whole(made), made.stop_gradient], [_X, True]
        yield (
            "dtensor_to_local gives this rank's",
            dtensor_to_local(made, mesh, where),
            _own(_X, dim),
        )
        for values in (_Y, paddle.to_tensor(-_Y)):
            made.set_value(values)
            yield "set_value splits a whole value", made, _own(np.array(values), dim)
        yield "numpy() gives the whole tensor", made.numpy(), -_Y
    dense = paddle.to_tensor(_X, stop_gradient=False)
    yield "placing keeps stop_gradient", dist.shard_tensor(dense, mesh, where).stop_gradient, False


def _in_form(form, mesh, dtype):
    """Return _X in that placement. In a partial sum, the last rank holds the remainder."""
    if isinstance(form, str):
        rank, others = dist.get_rank(), dist.get_world_size() - 1
        local = paddle.to_tensor(_Y if rank < others else _X - others * _Y).astype(dtype)
        return dtensor_from_local(local, mesh, [dist.Partial(dist.ReduceType.kRedSum)])
    return split(_X, mesh, form).astype(dtype)


@contract(on=["dp2", "tp2"])
def test_moved_tensors(bench):
    """reshard keeps values, dtype and gradients between all placements."""
    mesh, forms = mesh_of(dp=bench.case.ranks), (0, 1, None, "partial")
    for old, new in itertools.product(forms, repeat=2):
        where = [dist.Partial()] if isinstance(new, str) else placements(mesh, new)
        source = _in_form(old, mesh, bench.half)
        source.stop_gradient, before = False, to_numpy(source).copy()
        moved, claim = dist.reshard(source, mesh, where), f"reshard from {old} to {new}"
        seen = [whole(moved), split_dims(moved), dtype_name(moved)]
        yield f"{claim} keeps values and dtype", seen, [_X, [new], bench.case.dtype]
        yield f"{claim} leaves its source alone", source, before
        (moved * split(_Y, mesh).astype(bench.half)).sum().backward()
        yield f"{claim} passes the gradient back", whole(source.grad), _Y
    for kind, reduce in (("kRedMax", np.max), ("kRedMin", np.min), ("kRedAvg", np.mean)):
        parts = [numbers(rank, 4) for rank in range(bench.case.ranks)]
        partial = [dist.Partial(getattr(dist.ReduceType, kind))]
        made = dtensor_from_local(paddle.to_tensor(parts[dist.get_rank()]), mesh, partial)
        yield f"a Partial obeys {kind}", whole(made), reduce(parts, 0)


@contract(on=["dp2", "tp2"])
def test_uneven_tensors(bench):
    """Rows that the ranks do not divide are loaded and gathered.

    A vocabulary often has such a size.
    """
    mesh, size = mesh_of(dp=bench.case.ranks), 4 * bench.case.ranks - 1
    values = numbers(3, size, size) + 2
    for dim in (0, 1):
        layer = nn.Linear(size, size, bias_attr=False)
        layer.weight = dist.shard_tensor(layer.weight, mesh, [dist.Shard(dim)])
        layer.set_state_dict({"weight": values})
        yield f"set_state_dict loads all of dim {dim}", dist.unshard_dtensor(layer.weight), values


@contract(on=["dp2", "tp2"])
def test_unsharded_tensors(bench):
    """unshard_dtensor gives the whole tensor, and a parameter stays a parameter."""
    mesh = mesh_of(dp=bench.case.ranks)
    for form in (0, 1, None, "partial"):
        dense = dist.unshard_dtensor(source := _in_form(form, mesh, bench.half))
        seen = [dense, dense.is_dist(), dtype_name(dense), split_dims(source)]
        yield f"unshard_dtensor gathers from {form}", seen, [_X, False, bench.case.dtype, [form]]
    layer = filled(nn.Linear(4, 8, paddle.ParamAttr(need_clip=False)), 1)
    layer.weight = dist.unshard_dtensor(dist.shard_tensor(layer.weight, mesh, [dist.Shard(1)]))
    seen = [layer.weight, layer.weight.need_clip, layer.weight.trainable]
    yield "an unsharded parameter is a parameter again", seen, [_X, False, True]


@contract(on=["dp2", "tp2"])
def test_wrapped_layers(bench):
    """shard_layer calls shard_fn, input_fn and output_fn once each."""
    mesh, names = mesh_of(dp=bench.case.ranks), []
    network = dist.shard_layer(
        filled(nn.Sequential(nn.Sequential(nn.Linear(8, 4, bias_attr=False)))),
        mesh,
        lambda name, *_: names.append(name),
        lambda inputs, mesh: dist.shard_tensor(2 * inputs[0], mesh, [dist.Shard(0)]),
        lambda output, mesh: dist.reshard(output, mesh, [dist.Shard(1)]),
    )
    yield "shard_fn gets each layer once, with its name", names, ["", "0", "0.0"]
    with paddle.amp.auto_cast(dtype=bench.half):
        output = network(paddle.to_tensor(_X))
    yield "input_fn and output_fn act once", output, _own(2 * _X @ numbers(0, 8, 4), 1)


@contract(on=["dp2", "tp2"])
def test_mapped_functions(bench):
    """local_map joins local results, and passes gradients back."""
    mesh, rows, total = mesh_of(dp=bench.case.ranks), [dist.Shard(0)], [dist.Partial()]

    def local(x, pair, gain=1.0):
        return gain * x * pair[0] * pair[1], x.sum(0), x.shape[0]

    for dim in (0, 1, None):
        x, y = split(_X, mesh, dim, grad=True), split(_Y, mesh, 0, grad=True)
        mapped = dist.local_map(local, [rows, total, None], [rows, None, None], None, dim != 0)
        product, sums, count = mapped(x, (y, 0.5), gain=4.0)
        claim = f"local_map of an input split by {dim}"
        seen = [whole(product), whole(sums), count]
        yield f"{claim} joins local results", seen, [2 * _X * _Y, _X.sum(0), 4 // bench.case.ranks]
        product.sum().backward()
        yield f"{claim} passes gradients back", [whole(x.grad), whole(y.grad)], [2 * _Y, 2 * _X]
    strict = dist.local_map(paddle.abs, [rows], [rows], mesh)
    yield "local_map refuses to reshard unasked", refusal(strict, split(_X, mesh, 1)), "refused"
    yield (
        "local_map places what dense inputs give",
        whole(strict(paddle.to_tensor(_own(_X, 0)))),
        abs(_X),
    )


@contract(on=["dp2", "tp2"])
def test_local_layers(bench):
    """LocalLayer joins local results, and obeys grad_dist_attrs."""
    mesh = mesh_of(dp=bench.case.ranks)
    rows, total = (mesh, [dist.Shard(0)]), (mesh, [dist.Partial()])

    class Product(dist.LocalLayer):
        def forward(self, x, weight, gain):
            return {"a": gain * paddle.matmul(x, weight, transpose_y=True), "b": x.sum(0)}

    x, weight = split(_X, mesh, 0, grad=True), split(_Y, mesh, grad=True)
    with paddle.amp.auto_cast(dtype=bench.half):
        output = Product([rows, total], [None, total])(x, weight, gain=2.0)
    seen = [whole(output["a"]), whole(output["b"]), dtype_name(output["a"])]
    yield "LocalLayer joins local results", seen, [2 * _X @ _Y.T, _X.sum(0), bench.case.dtype]
    output["a"].astype("float32").sum().backward()
    wanted = [2 * np.ones((4, 4)) @ _Y, 2 * np.ones((4, 4)) @ _X]
    yield "LocalLayer obeys grad_dist_attrs", [whole(x.grad), whole(weight.grad)], wanted


@contract(on=["dp2", "tp2"])
def test_mapped_by_default(bench):
    """Without in_placements, local_map takes inputs as they are."""
    mapped = dist.local_map(paddle.abs, [[dist.Shard(0)]])
    output = mapped(split(_X, mesh_of(dp=bench.case.ranks), 0))
    yield "without in_placements, local_map takes inputs as they are", whole(output), abs(_X)


@contract(on=["dp2", "tp2"])
def test_copied_shards(bench):
    """A deep copy of a split parameter has all of it."""
    mesh = mesh_of(dp=bench.case.ranks)
    weight = dist.shard_tensor(filled(nn.Linear(4, 8), 1).weight, mesh, [dist.Shard(1)])
    yield "a deep copy of a split parameter has all of it", whole(copy.deepcopy(weight)), _X


@contract(on=["dp2", "tp2"])
def test_merged_checkpoint(bench):
    """load_merged_state_dict gives whole tensors."""
    mesh = mesh_of(dp=bench.case.ranks)
    state = {"rows": split(_X, mesh, 0).astype(bench.half), "columns": split(_Y, mesh, 1)}
    with shared_folder() as folder:
        save(state, folder)
        merged = dist.load_merged_state_dict(folder)
    seen = [merged["rows"], merged["columns"], dtype_name(merged["rows"])]
    yield "load_merged_state_dict gives whole tensors", seen, [_X, _Y, bench.case.dtype]


@contract(on=["tp2"])
def test_shard_layer_hooks(bench):
    """shard_layer applies input_fn before the layer, and output_fn after it."""
    layer = dist.shard_layer(
        paddle.nn.ReLU(),
        bench.mesh,
        input_fn=lambda inputs, mesh: -inputs[0],
        output_fn=lambda output, mesh: output + 1,
    )
    yield "input_fn and output_fn surround the layer", layer(bench.tensor([-2, 3])), [3, 1]
