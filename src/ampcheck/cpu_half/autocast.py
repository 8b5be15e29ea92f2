"""Makes auto_cast, decorate and GradScaler act on a CPU as they do in a CUDA build."""

import functools
import importlib
from typing import Any

import paddle
from paddle.base import core

from ampcheck.cpu_half import gaps, native

# Their CUDA kernels are fp32 and fp64 only, so auto_cast leaves them in fp32 even at O2.
OPS_WITHOUT_HALF_KERNEL = frozenset(
    (
        *("cholesky", "cholesky_solve", "eig", "eigh", "eigvals", "eigvalsh", "inverse", "lstsq"),
        *("lu", "lu_unpack", "matrix_power", "matrix_rank", "qr", "solve", "svd"),
        "triangular_solve",
    )
)


def install() -> None:
    _stay_enabled()
    _list_ops_without_half_kernel()
    _fuse_linear()


class _Accelerator:
    def is_custom_place(self) -> bool:
        return True

    def is_gpu_place(self) -> bool:
        return False

    is_xpu_place = is_gpu_place


class _TracerOnAccelerator:
    """Paddle's tracer, but for its place: on a CPU place AMP warns and switches itself off."""

    _expected_place = _Accelerator()

    def __init__(self, tracer: Any) -> None:
        vars(self)["_tracer"] = tracer

    def __getattr__(self, name: str) -> Any:
        return getattr(self._tracer, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._tracer, name, value)


def _stay_enabled() -> None:
    for feature, module in ((gaps.AUTO_CAST, "auto_cast"), (gaps.SCALER, "grad_scaler")):
        with gaps.needed_for(feature):
            _disguise_tracer(importlib.import_module(f"paddle.amp.{module}"))
    with gaps.needed_for(gaps.BFLOAT16):
        auto_cast = importlib.import_module("paddle.amp.auto_cast")
        native.replace(auto_cast, "_is_custom_device_bfloat16_supported", lambda: True)
        native.replace(core, "is_bfloat16_supported", lambda place: True)
    with gaps.needed_for(gaps.AUTO_CAST):
        native.replace(core, "is_float16_supported", lambda place: True)


def _disguise_tracer(module: Any) -> None:
    def tracer() -> Any:
        real = original()
        return None if real is None else _TracerOnAccelerator(real)

    original = native.replace(module, "_dygraph_tracer", tracer)


def _list_ops_without_half_kernel() -> None:
    """A CPU build has no GPU kernels to list: dygraph spares no op, and static graphs spare all."""
    for op in OPS_WITHOUT_HALF_KERNEL:
        native.library().cpu_half_keep_in_fp32(op.encode())

    def op_supported_infos(device: str, dtype: Any) -> Any:
        if device.upper() != "GPU":
            return original(device, dtype)
        every_op, in_fp32, _ = on_cpu()
        in_half = in_fp32 - OPS_WITHOUT_HALF_KERNEL
        return set(every_op), in_half, every_op - in_half

    @functools.cache  # it walks every kernel, and a static graph asks six times
    def on_cpu() -> Any:
        return original("CPU", core.VarDesc.VarType.FP32)

    with gaps.needed_for(gaps.STATIC):
        original = native.replace(core, "op_supported_infos", op_supported_infos)


def _fuse_linear() -> None:
    """A CUDA build's F.linear is linear_v2. The CPU's matmul + add gives fp32 under O1."""
    if not hasattr(paddle._C_ops, "linear_v2"):  # before Paddle 3.3 both are matmul + add
        return
    flags = core.globals()

    def linear(x: Any, weight: Any, bias: Any) -> Any:
        if bias is None or flags["FLAGS_use_legacy_linear"]:
            return unfused(x, weight, bias)
        return paddle._C_ops.linear_v2(x, weight, bias, False)

    unfused = native.replace(paddle._C_ops, "linear", linear)
