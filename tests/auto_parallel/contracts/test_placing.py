"""Experts on parts of a mesh, a loader's other meshes, and what the placing calls refuse."""

import numpy as np
import paddle
import paddle.distributed as dist
from helpers import filled, mesh_of, numbers, placements, refusals, split, split_dims, whole
from paddle import nn
from paddle.distributed.auto_parallel import api
from paddle.io import DataLoader, TensorDataset

from ampcheck.contracts.bench import contract, to_numpy

_X, _Y = numbers(1, 4, 6), numbers(2, 4, 6)


@contract(on=["tp2"])
def test_expert_meshes(bench):
    """Tokens go to each expert's part of the mesh and back, and so do their gradients."""
    gains, rank = np.float32([2, -3]), dist.get_rank()
    for sizes, dims in (({"dp": 1, "mp": 2}, (1, 0)), ({"mp": 2, "dp": 1}, (1, 0))):
        mesh, axis = mesh_of(**sizes), list(sizes).index("mp")
        x, where, dim = split(_X, mesh, *dims, grad=True), placements(mesh, *dims), dims[axis]
        parts = api.moe_sub_mesh_tensors(x, mesh, axis, where)
        own, subject = np.split(_X, 2, dim)[rank], f"on a mesh of {sizes},"
        seen = [parts[rank], parts[rank].shape, [part.process_mesh.process_ids for part in parts]]
        yield f"{subject} each expert gets its tokens", seen, [own, own.shape, [[0], [1]]]
        outputs = [part * float(gain) for part, gain in zip(parts, gains, strict=True)]
        joined = api.moe_global_mesh_tensor(outputs, mesh, where, axis)
        (joined * split(_Y, mesh, *dims)).sum().backward()
        factors = np.expand_dims(gains.repeat(_X.shape[dim] // 2), 1 - dim)
        yield f"{subject} the outputs join", whole(joined), _X * factors
        yield f"{subject} the gradients return", whole(x.grad), _Y * factors


@contract(on=["dp2"])
def test_split_experts(bench):
    """An expert's tokens stay split on the other axis, and a whole output is split again."""
    mesh = mesh_of(dp=2, mp=1)
    where = placements(mesh, 0, 1)
    (part,) = api.moe_sub_mesh_tensors(split(_X, mesh, 0, 1), mesh, 1, where)
    seen = [whole(part), split_dims(part), part.stop_gradient]
    yield "an expert's tokens keep their other split", seen, [_X, [0, None], True]
    joined = api.moe_global_mesh_tensor([part], mesh, where, 1)
    yield "split tokens join", [whole(joined), joined.stop_gradient], [_X, True]


@contract(on=["dp2"])
def test_whole_experts(bench):
    """An expert's output is moved to the placements that are asked for."""
    mesh = mesh_of(dp=2, mp=1)
    joined = api.moe_global_mesh_tensor([split(_X, mesh)], mesh, placements(mesh, 0, 1), 1)
    yield "a replicated output joins as a split one", whole(joined), _X


@contract(on=["dp2"])
def test_interleaved_shards(bench):
    """A Shard with a split_factor gives each rank its share of every block."""
    mesh, rows = mesh_of(dp=2), np.arange(8, dtype=np.float32)
    moved = dist.reshard(split(rows, mesh), mesh, [dist.Shard(0, split_factor=2)])
    yield (
        "split_factor interleaves the shards",
        moved,
        rows.reshape(2, 2, 2)[:, dist.get_rank()].ravel(),
    )


@contract(on=["dp2"])
def test_placed_attributes(bench):
    """Placing keeps what is frozen, and shard_layer places buffers and leaves split tensors."""
    mesh, whole_copy = mesh_of(dp=2), [dist.Replicate()]
    made = dist.shard_tensor(_X.tolist(), mesh, whole_copy, place=paddle.get_device())
    yield "a list is placed without a gradient", [made, made.stop_gradient], [_X, True]
    cast = dist.shard_tensor(paddle.to_tensor(_X), mesh, whole_copy, bench.half)
    yield "a tensor is cast to the given dtype", cast.dtype == getattr(paddle, bench.half), True
    for shard_fn in (None, lambda *_: None):
        layer = filled(nn.Linear(4, 6))
        layer.bias.stop_gradient = True
        layer.weight = dist.shard_tensor(layer.weight, mesh, [dist.Shard(1)])
        for name, table in (
            ("dense", split(_X, None)),
            ("rows", split(_X, mesh, 0)),
            ("none", None),
        ):
            layer.register_buffer(name, table)
        dist.shard_layer(layer, mesh, shard_fn)
        seen = [
            split_dims(tensor)[0] for tensor in (layer.weight, layer.bias, layer.dense, layer.rows)
        ]
        yield "shard_layer replicates only what is dense", seen, [1, None, None, 0]
        yield "a frozen parameter stays frozen", layer.bias.stop_gradient, True


def _loader(size=4):
    return DataLoader(TensorDataset([paddle.arange(8.0).reshape([8, 1])] * 2), batch_size=size)


@contract(on=["dp2"])
def test_refused_placing(bench):
    """The calls that place tensors refuse arguments that they would misread."""
    mesh, line = mesh_of(dp=2), [dist.Replicate()]
    dense, placed = split(_X, None), split(_X, mesh)
    own = dist.ProcessMesh([dist.get_rank()], ["dp"])
    optimizer = paddle.optimizer.SGD(parameters=[bench.parameter()])
    yield from refusals(
        {
            "dtensor_from_local of a placed tensor": lambda: api.dtensor_from_local(
                placed, mesh, line
            ),
            "dtensor_to_local of a dense tensor": lambda: api.dtensor_to_local(dense, mesh, line),
            "unshard_dtensor of a dense tensor": lambda: dist.unshard_dtensor(dense),
            "shard_layer without a mesh": lambda: dist.shard_layer(nn.ReLU(), None),
            "shard_layer on a list": lambda: dist.shard_layer(nn.ReLU(), [0, 1]),
            "an unknown axis": lambda: dist.DistAttr(mesh, ["mp"]),
            "an unknown fused pass": lambda: dist.Strategy({"fused_passes": {"gemm": True}}),
            "a function for a sharding stage": lambda: dist.shard_optimizer(optimizer, print),
            "a loader without meshes": lambda: dist.shard_dataloader(_loader(), []),
            "a rank in two meshes": lambda: dist.shard_dataloader(_loader(), [mesh, own]),
            "shard_dims for more meshes": lambda: dist.shard_dataloader(
                _loader(), mesh, None, [0, 0]
            ),
            "split data without shard_dims": lambda: dist.shard_dataloader(
                _loader(), mesh, is_dataset_splitted=True
            ),
        }
    )


@contract(on=["dp2"], since="3.2.1")
def test_loader_meshes(bench):
    """One mesh or one shard_dims stands for all inputs of a list, and other values pass through."""
    rank, column = dist.get_rank(), np.arange(4.0)[:, None]
    stages = [dist.ProcessMesh([[n]], ["dp", "mp"]) for n in range(2)]

    def first(form, meshes, shard_dims):
        def collate(rows):
            return form(np.stack([row[0] for row in rows]))

        loader = DataLoader(_loader().dataset, batch_size=4, collate_fn=collate)
        return next(iter(dist.shard_dataloader(loader, meshes, None, shard_dims)))

    def places(tensors):
        return [[tensor.process_mesh.process_ids, split_dims(tensor)] for tensor in tensors]

    for meshes, wanted in ((stages, [0, 0, 1]), ([stages, stages[1]], [0, 1, 1])):
        pair, last = first(lambda x: [[x, x], x], meshes, "dp")
        seen = places([*pair, last])
        yield "each input is on its stage", seen, [[[stage], [0, None]] for stage in wanted]
    batch = first(lambda x: {"x": x, "task": "a"}, stages[0], "dp")
    yield "a dict keeps a value that is no tensor", batch["task"], "a"
    yield "a rank outside the mesh has the batch's shape", batch["x"].shape, [4, 1]
    if rank == 0:
        yield "a rank inside the mesh has the batch", to_numpy(batch["x"]), column
