"""Which files a checkpoint has, where they are, their formats, and keys that do not match.

The contracts that load several folders need Paddle 3.3.1: see failed-load-keeps-metadata.
"""

import json
import tempfile
from pathlib import Path
from unittest import mock

import numpy as np
import paddle
import paddle.distributed as dist
from helpers import mesh_of, numbers, refusal, save, shared_folder, split, warns, whole

from ampcheck.contracts.bench import contract
from ampcheck.record.recorder import dtype_name

_X, _Y = numbers(1, 4, 6) + 2, numbers(2, 4, 6) + 2


def _line(bench):
    return mesh_of(dp=2) if bench.mesh else None


def _loaded(mesh, folder, keys, dim=1, **options):
    """Return whether the load warned, and then each key's values."""
    state = {key: split(0 * _X, mesh, dim) for key in keys}
    warned = warns(dist.load_state_dict, dict(state), folder, **options)
    return [warned, *map(whole, state.values())]


@contract(on=["dp2"], since="3.3.0")
def test_local_disks(bench):
    """Ranks without a shared disk load each other's parts, and store an equal share of replicas."""
    mesh, large = mesh_of(dp=2), np.ones(2**14, np.float32)
    state = {"x": split(_X, mesh, 0), **{f"copy {n}": split(n * large, mesh) for n in range(4)}}
    for save_replicas, copies in ((False, 2), (True, 4)):
        with tempfile.TemporaryDirectory() as parent:
            folder, group = f"{parent}/new/folder", dist.new_group([0, 1])
            save(state, folder, process_group=group, save_replicas=save_replicas)
            stored = sum(file.stat().st_size for file in Path(folder).iterdir()) // large.nbytes
            yield f"save_replicas={save_replicas} stores {copies} of 4 on each rank", stored, copies
            for dim in (0, 1):
                loaded = {key: paddle.zeros_like(tensor) for key, tensor in state.items()}
                loaded["x"] = split(0 * _X, mesh, dim)
                dist.load_state_dict(dict(loaded), folder, offload=not dim)
                x, *others = map(whole, loaded.values())
                claim = f"local disks load by dim {dim}, after save_replicas={save_replicas}"
                yield claim, [x, *map(np.unique, others)], [_X, [0], [1], [2], [3]]


@contract(on=["dp2"], since="3.3.0")
def test_unused_keys(bench):
    """A load warns if the checkpoint has more keys, and is silent if all match."""
    mesh = _line(bench)
    with shared_folder() as folder:
        save({"x": split(_X, mesh, 0), "y": split(_Y, mesh, 0)}, folder)
        yield "matching keys load silently", _loaded(mesh, folder, "xy"), [False, _X, _Y]
        yield "an unused key gets a warning", _loaded(mesh, folder, "y"), [True, _Y]


@contract(on=["fp16-O1"], since="3.3.0")
def test_missing_keys(bench):
    """A key that the checkpoint lacks keeps its value, with a warning, and the others load."""
    with shared_folder() as folder:
        save({"x": split(_X, None)}, folder)
        yield "a missing key keeps its value", _loaded(None, folder, "xz"), [True, _X, 0 * _X]


@contract(on=["fp16-O1"], since="3.3.0")
def test_master_weight_names(bench):
    """Master weights load between the names of dygraph and static mode, unless that is declined."""
    names = ["optimizer.master_weights.linear.w_0", "optimizer.linear.w_0_fp32_master_0"]
    for old, new in (names, names[::-1]):
        with shared_folder() as folder:
            save({old: split(_X, None), "y": split(_Y, None)}, folder)
            yield f"{old} loads as {new}", _loaded(None, folder, [new, "y"])[1:], [_X, _Y]
            state = {new: split(0 * _X, None)}
            refusal(dist.load_state_dict, dict(state), folder, mw_name_compatibility=False)
            yield "mw_name_compatibility=False matches names exactly", state[new], 0 * _X


@contract(on=["fp16-O1", "dp2"], since="3.3.1")
def test_safetensors(bench):
    """A checkpoint can be safetensors files, Paddle's own or another program's."""
    from safetensors.numpy import load_file, save_file

    mesh, rank = _line(bench), dist.get_rank()
    with shared_folder() as folder:
        save({"x": split(_X, mesh, 0)}, folder, safetensors=True)
        parts = [load_file(file)["x"] for file in sorted(Path(folder).glob("*.safetensors"))]
        yield "the safetensors library reads the saved files", np.concatenate(parts), _X
        for offload in (False, True):
            seen = _loaded(mesh, folder, "x", safetensors=True, offload=offload)[1]
            yield f"safetensors files load, offload={offload}", seen, _X
    with shared_folder() as folder:
        for key, values in [("x", _X), ("y", _Y)] * (rank == 0):
            save_file({key: values}, f"{folder}/{key}.safetensors")
        for time in ("first", "second"):
            seen = _loaded(mesh, folder, "xy", safetensors=True)[1:]
            yield f"files without Paddle's metadata load a {time} time", seen, [_X, _Y]


@contract(on=["fp16-O1"], since="3.3.0")
def test_damaged_folders(bench):
    """A folder that lacks a file, or mixes two formats, is refused."""
    for damage in ("*.metadata", "*.distcp", "mixed"):
        with shared_folder() as folder:
            save({"x": split(_X, None)}, folder)
            for file in Path(folder).glob(damage):
                file.unlink()
            if damage == "mixed":
                save({"x": split(_Y, None)}, folder, safetensors=True)
            claim = f"a folder is refused: {damage.replace('*', 'no ')}"
            yield claim, refusal(_loaded, None, folder, "x"), "refused"


@contract(on=["fp16-O1", "dp2"], since="3.3.1")
def test_merged_prefix(bench):
    """load_merged_state_dict selects the keys with a prefix, and removes it."""
    mesh = _line(bench)
    state = {"model": {"x": split(_X, mesh, 1).astype(bench.half)}, "other": split(_Y, mesh, 0)}
    for options in ({"offload": True}, {"safetensors": True}):
        with shared_folder() as folder:
            save(state, folder, safetensors="safetensors" in options)
            merged = dist.load_merged_state_dict(folder, "model", **options)
        seen = [list(merged), merged["x"], dtype_name(merged["x"])]
        yield f"a prefix selects its keys, with {options}", seen, [["x"], _X, bench.case.dtype]


def _exported(state, safetensors=False, **options):
    """Return the index, and each file's tensors by its name."""
    from paddle.distributed.flex_checkpoint.dcp.load_state_dict import merge_sharded_state_dict
    from safetensors.paddle import load_file

    with shared_folder() as folder:
        save(state, f"{folder}/saved", safetensors=safetensors)
        merge_sharded_state_dict(
            f"{folder}/saved", f"{folder}/merged", safetensors=safetensors, **options
        )
        if dist.get_world_size() > 1:
            dist.barrier()
        (index,) = Path(folder, "merged").glob("*.safetensors.index.json")
        files = sorted(index.parent.glob("*.safetensors"))
        return json.loads(index.read_text()), {file.name: load_file(file) for file in files}


def _places(files):
    return sorted((key, name) for name, tensors in files.items() for key in tensors)


@contract(on=["fp16-O1", "dp2"], since="3.3.1")
def test_exported_checkpoint(bench):
    """merge_sharded_state_dict shares whole tensors evenly among files, and indexes them."""
    mesh, ranks = _line(bench), bench.case.ranks
    sizes = {"float64": 8, "float32": 4, "float16": 2, "bfloat16": 2, "uint8": 1}
    values = {dtype: 2 * _X + index for index, dtype in enumerate(sizes)}
    state = {dtype: split(values[dtype], mesh, 1).astype(dtype) for dtype in sizes}
    state["weight.moment"] = split(_Y, mesh, 0)
    index, files = _exported(state, safetensor_prefix="all", skip_postfix_list=[".moment"])
    names = [f"all-{rank + 1:05}-of-{ranks:05}.safetensors" for rank in range(ranks)]
    yield "each rank exports one file", list(files), names
    yield "the files have even shares", sorted(map(len, files.values())), [2, 3] if mesh else [5]
    yield "the index names each tensor's file", sorted(index["weight_map"].items()), _places(files)
    yield "the index has the size", index["metadata"]["total_size"], _X.size * sum(sizes.values())
    tensors = {key: tensor for held in files.values() for key, tensor in held.items()}
    for dtype in sizes:
        seen = [tensors[dtype].astype("float32"), tensors[dtype].dtype == getattr(paddle, dtype)]
        yield f"a {dtype} tensor is exported whole", seen, [values[dtype], True]
    state = {"model": {"x": split(_X, mesh, 0), "y": split(_Y, mesh, 1)}}
    _, files = _exported(state, True, prefix="model", offload=True)
    seen = [item for tensors in files.values() for item in tensors.items()]
    yield "an export removes the prefix", seen, [("x", _X), ("y", _Y)]


@contract(on=["fp16-O1"], since="3.3.0")
def test_exported_index(bench):
    """The index of an export with a prefix has the keys that its files have."""
    index, files = _exported({"model": {"x": split(_X, None)}}, prefix="model")
    yield "the index has the files' keys", sorted(index["weight_map"].items()), _places(files)


@contract(on=["dp2"], since="3.3.0")
def test_shared_reading(bench):
    """Each file is read by one rank, and the ranks read equally many."""
    mesh = mesh_of(dp=2)
    with shared_folder() as folder:
        save({"x": split(_X, mesh, 0)}, folder)
        with mock.patch.object(paddle, "load", wraps=paddle.load) as load:
            _loaded(mesh, folder, "x")
        files = [call.args[0] for call in load.call_args_list if "metadata" not in call.args[0]]
        dist.all_gather_object(everyone := [], files)
    yield "each rank reads another file", [len(files), everyone[0] != everyone[1]], [1, True]


@contract(on=["dp2"], since="3.3.0")
def test_disagreeing_versions(bench):
    """Ranks that give different unique_ids are refused."""
    state = {"x": split(_X, mesh_of(dp=2), 0)}
    with shared_folder() as folder:
        seen = refusal(dist.save_state_dict, state, folder, unique_id=dist.get_rank())
    yield "a save under two unique_ids is refused", seen, "refused"
