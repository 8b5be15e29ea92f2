"""The calls of a script that was written for GPUs."""

import ast
import functools
import inspect
import re
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import paddle
import paddle.distributed as dist
from paddle.distributed.auto_parallel.static.cluster import get_default_cluster
from paddle.distributed.fleet.utils.hybrid_parallel_util import broadcast_input_data
from probing import HALVES, Probes, array, dtype_of, normal, tensor

from ampcheck import cpu_half
from ampcheck.cpu_half import emulation, gaps

cpu_half.emulate_gpu()
probes = Probes()
RANK = dist.get_rank()
WAYS_TO_A_GPU = {
    "set_device": lambda: paddle.set_device(f"gpu:{RANK}") and paddle.ones([1]),
    "set_device_by_place": lambda: paddle.set_device(paddle.CUDAPlace(RANK)) and paddle.ones([1]),
    "place": lambda: paddle.to_tensor([1.0], place=paddle.base.CUDAPlace(RANK)),
    "place_by_name": lambda: paddle.to_tensor([1.0], place="gpu:0"),
    "cuda": lambda: paddle.ones([1]).cuda(),
    "pin_memory": lambda: paddle.ones([1]).pin_memory(),
    "to": lambda: paddle.ones([1]).to("gpu"),
    "layer": lambda: paddle.nn.LayerNorm(1).to(device="gpu:1").weight,
}


@probes.add(WAYS_TO_A_GPU)
def placing(way):
    x = WAYS_TO_A_GPU[way]()
    return x.place.is_cpu_place(), float(x)


@probes.add()
def queries():
    cuda = paddle.device.cuda
    paddle.device.synchronize()
    cuda.synchronize()
    cuda.empty_cache()
    return {
        "cuda": [paddle.is_compiled_with_cuda(), paddle.base.core.is_compiled_with_cuda()],
        "halves": [paddle.amp.is_float16_supported(), paddle.amp.is_bfloat16_supported()],
        "capability": [cuda.get_device_capability()[0], cuda.get_device_properties().major],
        "cards": cuda.device_count(),
        "device": paddle.get_device(),
        "uses_memory": cuda.max_memory_allocated() > 0,
    }


@probes.add()
def asked_by_paddle():
    """Every path to each question, as code inside Paddle sees it."""
    owners = ("paddle", "paddle.device", "paddle.base", "paddle.base.framework", "paddle.base.core")
    inside = {"__name__": "paddle.somewhere", "paddle": paddle}
    return [eval(f"{owner}.is_compiled_with_cuda()", inside) for owner in owners], eval(
        "paddle.get_device(), paddle.device.cuda.device_count(), paddle.version.cuda()", inside
    )


@probes.add()
def fleet_input():
    topology = SimpleNamespace(
        get_model_parallel_group=lambda: dist.new_group([0, 1]),
        get_model_parallel_group_src_rank=lambda: 0,
        get_model_parallel_rank=lambda: RANK,
    )
    broadcast_input_data(topology, x := tensor([RANK + 5], "float32"))
    return float(x)


@probes.add()
def cluster():
    return len(get_default_cluster().get_all_devices("GPU"))


@probes.add()
def seeding():
    return [paddle.seed(0) and array(paddle.rand([4])) for _ in range(2)]


@probes.add()
def flags():
    values = {"FLAGS_cudnn_deterministic": 1, "FLAGS_embedding_deterministic": 1}
    paddle.set_flags(values | {"FLAGS_low_precision_op_list": 0})
    return paddle.get_flags([*values, "FLAGS_low_precision_op_list"])


@probes.add()
def unknown_flag():
    paddle.set_flags({"FLAGS_misspelt": 1})


@probes.add()
def random_state():
    state, first = paddle.get_cuda_rng_state(), paddle.rand([4])
    paddle.set_cuda_rng_state(state)
    return array(first), array(paddle.rand([4]))


@probes.add(["synchronize", "wait"])
def receiving(way):
    group, out = dist.new_group([0, 1], backend="nccl"), paddle.zeros([1], "bfloat16")
    dist.irecv(out, 1 - RANK, group)
    dist.isend(tensor([RANK + 1], "bfloat16"), 1 - RANK, group)
    if way == "wait":
        dist.wait(out, group, use_calc_stream=False)
    else:
        paddle.device.synchronize()
    return float(out)


@probes.add(HALVES)
def data_parallel(half):
    layer = paddle.amp.decorate(paddle.nn.Linear(4, 2), level="O2", dtype=half)
    x = tensor(np.round(normal((1, 4), RANK) * 8), half)
    parallel = paddle.DataParallel(layer)
    parallel(x).sum().backward()
    return array(x), dtype_of(layer.weight.grad), array(layer.weight.grad), array(layer.weight)


@probes.add()
def unanswered_queries():
    """Call every public device function that needs no argument."""
    modules = [paddle.device, paddle.device.cuda, paddle.version, getattr(paddle, "cuda", None)]
    unanswered = {}
    for module in filter(None, modules):
        for name in module.__all__:
            function = getattr(module, name, None)
            try:
                inspect.signature(function).bind()
            except (TypeError, ValueError):
                continue
            try:
                function()
            except Exception as error:
                if not re.search("[xi]pu", name.lower()) and not gaps.behind(error):
                    unanswered[f"{module.__name__}.{name}"] = repr(error)
    return unanswered


@functools.cache
def sources():
    root = Path(paddle.__file__).parent
    return {
        ".".join(file.relative_to(root.parent).with_suffix("").parts): file.read_text()
        for file in root.rglob("*.py")
    }


@probes.add()
def unanswered_flags():
    """Read every flag that Paddle's Python reads or sets."""
    pattern = r"""[gs]et_flags\(\s*[\[{(]?\s*["'](FLAGS_\w+)"""
    names = {name for source in sources().values() for name in re.findall(pattern, source)}
    unanswered = []
    for name in sorted(names):
        try:
            paddle.get_flags(name)
        except ValueError:
            unanswered += [name] * (not re.search("[xn]pu", name))
    return len(names), unanswered


@probes.add()
def unanswered_device_checks():
    """Find the assertions of Paddle's distributed code that ask for a GPU."""
    asks = re.compile(r"is_compiled_with_cuda|get_device\(\)|\bdevice(_type)? in ")
    checks = [
        (module, ast.unparse(node))
        for module, source in sources().items()
        if module.startswith("paddle.distributed") and asks.search(source)
        for node in ast.walk(ast.parse(source))
        if isinstance(node, ast.Assert) and asks.search(ast.unparse(node.test))
    ]
    return len(checks), [
        (module, text)
        for module, text in checks
        if not module.startswith(emulation.MODULES_THAT_NEED_A_GPU)
        and not gaps.missing_feature(text)
    ]


@probes.add()
def versions_and_ids():
    start, end = paddle.device.Event(enable_timing=True), paddle.device.Event(enable_timing=True)
    with paddle.device.stream_guard(paddle.device.Stream()):
        paddle.device.current_stream().record_event(end)
    return {
        "id": dist.ParallelEnv().dev_id,
        "cudnn": paddle.get_cudnn_version() // 1000,
        "attention": paddle.get_flags("FLAGS_flash_attn_version")["FLAGS_flash_attn_version"],
        "takes_time": start.elapsed_time(end) > 0,
    }


@probes.add(["os", "os_g", "p_g_os"])
def group_sharded(level):
    paddle.seed(0)
    layer = paddle.nn.Sequential(paddle.nn.Linear(4, 4), paddle.nn.Linear(4, 1))
    clip = paddle.nn.ClipGradByGlobalNorm(1)
    optimizer = paddle.optimizer.AdamW(0.01, parameters=layer.parameters(), grad_clip=clip)
    scaler = paddle.amp.GradScaler(init_loss_scaling=8)
    layer, optimizer, scaler = dist.sharding.group_sharded_parallel(
        layer, optimizer, level, scaler=scaler, segment_size=1
    )
    losses = []
    for _ in range(3):
        with paddle.amp.auto_cast():
            loss = layer(tensor(normal((8, 4), 0), "float32")).square().mean()
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.clear_grad()
        losses.append(float(loss))
    return losses


@probes.add(["float32", "float16"])
def sync_batch_norm(dtype):
    """Each rank's half of a batch, and the same from plain batch norm on the whole batch."""
    rows, weights = np.round(normal((4, 3, 2, 2), 1) * 8) + 5, np.round(normal((4, 3, 2, 2), 2) * 8)
    own, results = slice(2 * RANK, 2 * RANK + 2), []
    for layer, part, kind in (
        (paddle.nn.SyncBatchNorm(3), own, dtype),
        (paddle.nn.BatchNorm2D(3), slice(None), "float32"),
    ):
        x = tensor(rows[part], kind)
        x.stop_gradient = False
        y = layer(x)
        y.backward(tensor(weights[part], kind))
        if part is own:
            dist.all_reduce(layer.weight.grad)
        else:  # unlike cuDNN's batch norm, the synchronised one keeps the biased variance
            layer._variance.set_value(tensor(0.9 + 0.1 * rows.var((0, 2, 3)), "float32"))
        layer.eval()
        by_row = [array(t)[slice(None) if part is own else own] for t in (y, x.grad, layer(x))]
        results.append([dtype_of(y), *by_row, array(layer.weight.grad), array(layer._variance)])
    return results
