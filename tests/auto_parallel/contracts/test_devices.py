"""AMP turns itself off, with a warning, on a device that lacks its dtype."""

from unittest import mock

import paddle
from helpers import warns

from ampcheck.contracts.bench import contract
from ampcheck.paddle_internals.amp import reporting_device
from ampcheck.record.recorder import dtype_name


def _claims(bench, device, is_supported):
    full, seen = paddle.ones([1, 1]), []

    def multiply():
        with paddle.amp.auto_cast(dtype=bench.half):
            seen.append(dtype_name(full @ full))

    wanted, warned = bench.case.dtype if is_supported else "fp32", warns(multiply)
    yield f"auto_cast acts or warns on {device}", [*seen, warned], [wanted, not is_supported]
    layer = paddle.nn.Linear(1, 1)
    for optimizer in (None, paddle.optimizer.SGD(parameters=layer.parameters())):
        returned = paddle.amp.decorate(layer, optimizer, "O2", bench.half)
        seen = [returned == ((layer, optimizer) if optimizer else layer), dtype_name(layer.weight)]
        yield f"decorate casts only if it can on {device}", seen, [True, wanted]


@contract(on=["single"])
def test_old_gpus(bench):
    """fp16 needs a compute capability of 7, and bf16 needs 8 and CUDA 11."""
    gpus = [
        ((6, 9), "12.0"),
        ((7, 0), "12.0"),
        ((8, 0), "10.12"),
        ((8, 0), "11.0"),
        ((8, 0), "False"),
    ]
    for capability, cuda in gpus:
        has_bfloat16 = capability >= (8, 0) and cuda in ("11.0", "12.0")
        is_supported = has_bfloat16 if bench.half == "bfloat16" else capability >= (7, 0)
        with (
            reporting_device("gpu"),
            mock.patch.object(paddle.device.cuda, "get_device_capability", return_value=capability),
            mock.patch.object(paddle.device.cuda, "get_device_name", return_value="a GPU"),
            mock.patch.object(paddle.version, "cuda", return_value=cuda),
        ):
            yield from _claims(bench, f"capability {capability} with CUDA {cuda}", is_supported)


@contract(on=["fp16-O1"])
def test_plain_cpu(bench):
    """On a CPU, auto_cast, decorate and the scaler do nothing."""
    with reporting_device("cpu"):
        yield from _claims(bench, "a CPU", False)
        yield "a scaler is off on a CPU", paddle.amp.GradScaler().is_enable(), False
