"""What a contract's body uses on the ranks: its decorator, and the `bench` that it is given."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np
import paddle
import paddle.distributed as dist
from numpy.typing import ArrayLike

from ampcheck.cases.axes import PADDLE_DTYPES
from ampcheck.cases.case import Case
from ampcheck.paddle_internals.tensors import local_part
from ampcheck.paddle_types import Array, Layer, Mesh, Optimizer, Scaler, Tensor
from ampcheck.record.halves import from_bfloat16_bits

Claims = Iterator[tuple[str, object, object]]
"""Each is a sentence that must hold, the value that Paddle gave, and the expected value."""
_Body = Callable[["Bench"], Claims]

# Both half dtypes hold these exactly.
WEIGHT = np.array([1.0, -2.0, 0.5, 4.0])
GRADIENT = np.array([3.0, -1.0, 0.25, 2.0])


def contract(
    body: _Body | None = None, /, *, on: Sequence[str] = (), since: str = "0"
) -> _Body | Callable[[_Body], _Body]:
    """Mark a function as a contract. `catalogue.Contract` explains the options, and reads them."""
    return body or (lambda body: body)


@dataclass(frozen=True)
class Bench:
    """Makes plain objects on one rank, and their auto-parallel forms on several."""

    case: Case
    """The layout and the precision."""
    mesh: Mesh | None
    """None on one rank."""
    splits: bool = False
    """Whether parameters, and so their gradients, are split between the ranks."""
    parameters: list[Tensor] = field(default_factory=list)
    """The parameters that it has placed."""

    @property
    def half(self) -> str:
        return PADDLE_DTYPES[self.case.dtype]

    def placed(self, tensor: Tensor, splits: bool = False) -> Tensor:
        if self.mesh is None:
            return tensor
        axes = [dist.Shard(0) if splits and n > 1 else dist.Replicate() for n in self.mesh.shape]
        return dist.shard_tensor(tensor, self.mesh, axes)

    def tensor(self, values: ArrayLike, requires_grad: bool = False) -> Tensor:
        dense = paddle.to_tensor(np.asarray(values, np.float32), stop_gradient=not requires_grad)
        return self.placed(dense)

    def parameter(self, dtype: str = "float32", **attributes: object) -> Tensor:
        """Return a parameter that holds WEIGHT. Its attributes are set before it is placed."""
        layer = paddle.nn.Layer()
        start = paddle.nn.initializer.Assign(WEIGHT.astype(np.float32))
        options = paddle.ParamAttr(initializer=start, **attributes)
        layer.weight = layer.create_parameter(WEIGHT.shape, options)
        return self.layer(layer.to(dtype=dtype)).weight

    def layer(self, layer: Layer) -> Layer:
        """Place the layer's parameters, and return it."""
        for owner in layer.sublayers(include_self=True):
            for name, parameter in list(owner.named_parameters(include_sublayers=False)):
                self.parameters.append(self.placed(parameter, self.splits))
                setattr(owner, name, self.parameters[-1])
        return layer

    def optimizer(self, optimizer: Optimizer) -> Optimizer:
        return optimizer if self.mesh is None else dist.shard_optimizer(optimizer)

    def scaler(self, **options: object) -> Scaler:
        with paddle.amp.auto_cast(enable=False, dtype="float16"):  # or scale() turns a scaler off
            scaler = paddle.amp.GradScaler(**options)
        return scaler if self.mesh is None else dist.shard_scaler(scaler)

    def loss(self, parameters: Sequence[Tensor], gradients: Sequence[ArrayLike] = ()) -> Tensor:
        """Return a loss that has these gradients: by default, GRADIENT for each parameter."""
        terms = [
            (parameter.astype("float32") * self.tensor(gradient)).sum()
            for parameter, gradient in zip(
                parameters, gradients or [GRADIENT] * len(parameters), strict=True
            )
        ]
        return sum(terms[1:], terms[0])

    def step(
        self,
        optimizer: Optimizer,
        parameters: Sequence[Tensor],
        gradients: Sequence[ArrayLike] = (),
    ) -> None:
        self.loss(parameters, gradients).backward()
        optimizer.step()
        optimizer.clear_grad()


def to_numpy(tensor: Tensor) -> Array:
    """Return this rank's part of the tensor."""
    part: Tensor = local_part(tensor)
    values = part.numpy()
    return from_bfloat16_bits(values) if values.dtype == np.uint16 else values


def whole(tensor: Tensor | None) -> Array | None:
    """Gather a tensor into NumPy. Every rank of its mesh must call this."""
    if tensor is None:
        return None
    with paddle.no_grad():
        if tensor.is_dist():
            mesh = tensor.process_mesh
            tensor = dist.reshard(tensor, mesh, [dist.Replicate()] * mesh.ndim)
        values = to_numpy(tensor)
    return values.astype(np.float32) if values.dtype == np.float16 else values
