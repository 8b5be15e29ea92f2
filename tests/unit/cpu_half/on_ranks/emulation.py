"""The calls of a script that was written for GPUs."""

from types import SimpleNamespace

import numpy as np
import paddle
import paddle.distributed as dist
from paddle.distributed.auto_parallel.static.cluster import get_default_cluster
from paddle.distributed.fleet.utils.hybrid_parallel_util import broadcast_input_data
from probing import HALVES, Probes, array, dtype_of, normal, tensor

from ampcheck import cpu_half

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
