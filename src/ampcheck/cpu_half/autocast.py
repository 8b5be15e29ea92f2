"""Makes auto_cast, decorate and GradScaler act on a CPU as they do in a CUDA build."""

import functools
import importlib
from types import ModuleType

import paddle
from paddle.base import core

from ampcheck.cpu_half import cuda_kernels, degradation, native
from ampcheck.paddle_types import DType, PaddleObject, Tensor


def install() -> None:
    _keep_amp_enabled()
    _list_ops_without_half_kernel()
    _fuse_linear()


class _Accelerator:
    def is_custom_place(self) -> bool:
        return True

    def is_gpu_place(self) -> bool:
        return False

    is_xpu_place = is_gpu_place


class _TracerOnAccelerator:
    """A proxy of Paddle's tracer that reports an accelerator. On a CPU, AMP turns itself off."""

    _expected_place = _Accelerator()

    def __init__(self, tracer: PaddleObject) -> None:
        vars(self)["_tracer"] = tracer

    def __getattr__(self, name: str) -> object:
        return getattr(self._tracer, name)

    def __setattr__(self, name: str, value: object) -> None:
        setattr(self._tracer, name, value)


def _keep_amp_enabled() -> None:
    for capability, module in (
        (degradation.AUTO_CAST, "auto_cast"),
        (degradation.SCALER, "grad_scaler"),
    ):
        with degradation.needed_for(capability):
            _wrap_tracer(importlib.import_module(f"paddle.amp.{module}"))
    with degradation.needed_for(degradation.BFLOAT16):
        auto_cast = importlib.import_module("paddle.amp.auto_cast")
        native.replace(auto_cast, "_is_custom_device_bfloat16_supported", lambda: True)
        native.replace(core, "is_bfloat16_supported", lambda place: True)
    with degradation.needed_for(degradation.AUTO_CAST):
        native.replace(core, "is_float16_supported", lambda place: True)


def _wrap_tracer(module: ModuleType) -> None:
    def tracer() -> _TracerOnAccelerator | None:
        real = original()
        return None if real is None else _TracerOnAccelerator(real)

    original = native.replace(module, "_dygraph_tracer", tracer)


def _list_ops_without_half_kernel() -> None:
    """Tell AMP which ops have no half kernel on a GPU.

    Paddle derives that from its GPU kernels. In a CPU build, dygraph would therefore cast every op
    to half, and static graphs none.
    """
    unsupported: dict[str, set[str]] = {}
    with degradation.needed_for(degradation.AUTO_CAST):
        names = {op: {op, core._get_phi_kernel_name(op)} for op in core.get_all_op_names()}
        for dtype in cuda_kernels.HALVES:
            missing = cuda_kernels.missing(dtype, paddle.version.full_version)
            unsupported[dtype] = {op for op in names if names[op] & missing}
            for op in unsupported[dtype]:
                native.library().cpu_half_keep_in_fp32(op.encode(), dtype == "bfloat16")

    def op_supported_infos(device: str, dtype: DType) -> PaddleObject:
        if device.upper() != "GPU":
            return original(device, dtype)
        every_op, in_fp32, _ = on_cpu()
        is_bfloat16 = dtype == core.VarDesc.VarType.BF16
        in_half = in_fp32 - unsupported["bfloat16" if is_bfloat16 else "float16"]
        return set(every_op), in_half, every_op - in_half

    @functools.cache  # it walks every kernel, and a static graph asks six times
    def on_cpu() -> PaddleObject:
        return original("CPU", core.VarDesc.VarType.FP32)

    with degradation.needed_for(degradation.STATIC):
        original = native.replace(core, "op_supported_infos", op_supported_infos)


def _fuse_linear() -> None:
    """Use linear_v2 for F.linear, as a CUDA build does. The CPU's matmul + add gives fp32 at O1."""
    if not hasattr(paddle._C_ops, "linear_v2"):  # before Paddle 3.3 both are matmul + add
        return
    flags = core.globals()

    def linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        if bias is None or flags["FLAGS_use_legacy_linear"]:
            return unfused(x, weight, bias)
        return paddle._C_ops.linear_v2(x, weight, bias, False)

    unfused = native.replace(paddle._C_ops, "linear", linear)
