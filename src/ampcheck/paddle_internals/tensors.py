"""Reads the parts of tensors and layers that this rank holds."""

import contextlib
import ctypes
import importlib
import math
from types import ModuleType

import numpy as np
import paddle

from ampcheck.paddle_internals.lookup import Wrapper, private, wrapped
from ampcheck.paddle_types import Array, DType, Layer, Mesh, Placement, Tensor

_NUMPY_DTYPES: dict[DType, np.dtype[np.generic]] = {
    paddle.float32: np.dtype(np.float32),
    paddle.float16: np.dtype(np.float16),
    paddle.bfloat16: np.dtype(np.uint16),
}
_CHEAP_TO_COPY = 1 << 14


def local_part(tensor: Tensor) -> Tensor | None:
    """Return the dense tensor that this rank holds, if any."""
    if tensor is None or not private(tensor, "_is_initialized")():
        return None
    return private(tensor, "_local_value")() if tensor.is_dist() else tensor


def values_of(local: Tensor) -> Array:
    """Return `local.numpy()`, without a copy if that would be slow. Use the result at once."""
    memory = _memory_of(local)
    return local.numpy() if memory is None else memory


def set_values(local: Tensor, values: Array) -> None:
    """Overwrite a dense tensor in place, outside the autograd graph."""
    if local.dtype == paddle.float32 and (memory := _memory_of(local)) is not None:
        np.copyto(memory, values)
        return
    with paddle.no_grad():
        paddle.assign(paddle.to_tensor(np.asarray(values)).astype(local.dtype), local)


def _memory_of(local: Tensor) -> Array | None:
    size, dtype = math.prod(local.shape), _NUMPY_DTYPES.get(local.dtype)
    if size <= _CHEAP_TO_COPY or dtype is None or not local.is_dense():
        return None
    if not (local.place.is_cpu_place() and local.is_contiguous()):
        return None
    memory = (ctypes.c_char * (size * dtype.itemsize)).from_address(local.data_ptr())
    setattr(memory, "owner", local)  # noqa: B010
    return np.frombuffer(memoryview(memory), dtype).reshape(local.shape)


def gradient_of(parameter: Tensor) -> Tensor | None:
    """Return the gradient that the optimizer will read. It is empty on ranks outside its mesh."""
    if (sliced := getattr(parameter, "bw_storage", None)) is not None:  # fleet's stage 3
        return sliced
    main = getattr(parameter, "main_grad", None)
    return dense_gradient(private(parameter, "_grad_ivar")() if main is None else main, parameter)


def dense_gradient(gradient: Tensor, parameter: Tensor) -> Tensor:
    """Expand a sparse embedding's gradient, which lists only the used rows, perhaps repeatedly."""
    if not isinstance(gradient, paddle.Tensor) or not gradient.is_selected_rows():
        return gradient
    if local_part(gradient) is None:
        return None
    rows = paddle.to_tensor(gradient.numpy()).astype("float64").numpy()
    whole = np.zeros(parameter.shape, np.float32)
    np.add.at(whole, gradient.rows(), rows)
    return paddle.to_tensor(whole).astype(gradient.dtype)


def buffer_table(layer: Layer) -> dict[str, Tensor]:
    """Return the layer's own buffers by attribute. Writing here keeps a buffer persistable."""
    table: dict[str, Tensor] = private(layer, "_buffers")
    return table


def reshape_locally(
    tensor: Tensor, shape: list[int], mesh: Mesh, placements: list[Placement]
) -> Tensor:
    """Reshape each rank's own part, as mixtures of experts do with their tokens."""
    return private(_moe_utilities(), "_dist_reshape")(tensor, shape, mesh, placements)


def wrapped_expert_all_to_all(wrapper: Wrapper) -> contextlib.AbstractContextManager[None]:
    return wrapped(private(_moe_utilities(), "_NdMeshAlltoAll"), "apply", wrapper)


def _moe_utilities() -> ModuleType:
    return importlib.import_module("paddle.distributed.auto_parallel.moe_utils")


def size_of_dtype(dtype: DType) -> int:
    return int(private(paddle, "base.core.size_of_dtype")(dtype))
