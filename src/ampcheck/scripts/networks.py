"""Finds, among all the layers that a script has made, those that an optimizer trains."""

from collections.abc import Iterable, Iterator
from typing import Any

import paddle
import paddle.distributed as dist

from ampcheck import paddle_internals

_FLEET_WRAPPERS = "paddle.distributed.fleet.meta_parallel"


def parameters_of(optimizer: Any) -> list[Any]:
    groups = paddle_internals.parameter_groups(optimizer)
    return [parameter for group in groups for parameter in group["params"]]


def holds_any(layer: Any, parameters: Iterable[Any]) -> bool:
    return not {id(parameter) for parameter in parameters}.isdisjoint(map(id, layer.parameters()))


class Networks:
    """The outermost layers that hold an optimizer's parameters, seen as one network.

    Only trained parameters are recorded. Others, such as batch norm's statistics, may differ
    between ranks.
    """

    def __init__(self, optimizer: Any, layers: Iterable[Any]) -> None:
        held, layers = parameters_of(optimizer), list(layers)
        inner = {id(child) for layer in layers for child in layer.children()}
        roots = [layer for layer in layers if id(layer) not in inner and holds_any(layer, held)]
        has_mesh = dist.auto_parallel.get_mesh() or any(parameter.is_dist() for parameter in held)
        is_wrapped = any(type(root).__module__.startswith(_FLEET_WRAPPERS) for root in roots)
        self.is_hybrid = not has_mesh and (is_wrapped or paddle_internals.is_hybrid_parallel())
        """Under fleet, each rank has its own tensors, so their names get the rank as a prefix."""
        prefix = f"rank{dist.get_rank()}:" * self.is_hybrid
        self.roots = list({id(root): root for root in map(_unwrapped, roots)}.values())
        self.layers: dict[str, Any] = {}
        self.tensors: dict[str, Any] = {}
        """Every parameter and buffer, by name."""
        for index, root in enumerate(self.roots):
            start = f"{type(root).__name__}{index}" if len(self.roots) > 1 else ""
            self.layers |= root.named_sublayers(start, include_self=True)
            known = set(map(id, self.tensors.values()))
            own = (*root.named_parameters(start), *root.named_buffers(start))
            self.tensors |= {name: tensor for name, tensor in own if id(tensor) not in known}
        known = set(map(id, self.tensors.values()))
        self.tensors |= {tensor.name: tensor for tensor in held if id(tensor) not in known}
        self.tensors = {prefix + name: tensor for name, tensor in self.tensors.items()}
        identities = set(map(id, held))
        self.held = {
            name: tensor for name, tensor in self.tensors.items() if id(tensor) in identities
        }
        """The optimizer's parameters."""
        self.trained: dict[str, Any] = {}
        """The optimizer's parameters that have been trainable at some time."""

    def unfrozen(self) -> dict[str, Any]:
        return {name: tensor for name, tensor in self.held.items() if not tensor.stop_gradient}

    def named_parameters(self) -> Iterator[tuple[str, Any]]:
        return iter(self.held.items())

    def named_buffers(self) -> Iterator[tuple[str, Any]]:
        return iter(())

    def named_sublayers(self, include_self: bool = True) -> Iterator[tuple[str, Any]]:
        return iter(self.layers.items())


def _unwrapped(layer: Any) -> Any:
    """Skip a DataParallel wrapper, so that parameters keep the names that the script uses."""
    return next(layer.children()) if isinstance(layer, paddle.DataParallel) else layer
