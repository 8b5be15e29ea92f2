"""Finds, among all the layers that a script has made, those that an optimizer trains."""

import contextlib
from collections.abc import Iterable, Iterator

import paddle.distributed as dist

from ampcheck.paddle_internals import fleet
from ampcheck.paddle_internals.optimizers import parameter_groups
from ampcheck.paddle_types import Layer, Optimizer, Tensor
from ampcheck.record.fleet import FleetMesh


def parameters_of(optimizer: Optimizer) -> list[Tensor]:
    groups = parameter_groups(optimizer)
    return [parameter for group in groups for parameter in group["params"]]


def holds_any(layer: Layer, parameters: Iterable[Tensor]) -> bool:
    return not {id(parameter) for parameter in parameters}.isdisjoint(map(id, layer.parameters()))


class Networks:
    """The outermost layers that hold an optimizer's parameters, seen as one network.

    Only trained parameters are recorded. Others, such as batch norm's statistics, may differ
    between ranks.
    """

    def __init__(self, optimizer: Optimizer, layers: Iterable[Layer]) -> None:
        held, layers = parameters_of(optimizer), list(layers)
        inner = {id(child) for layer in layers for child in layer.children()}
        roots = [layer for layer in layers if id(layer) not in inner and holds_any(layer, held)]
        has_mesh = dist.auto_parallel.get_mesh() or any(parameter.is_dist() for parameter in held)
        self.is_hybrid = not has_mesh and FleetMesh.is_needed(optimizer)
        mesh = FleetMesh(optimizer) if self.is_hybrid else None
        self.unfollowed = mesh.unfollowed(held) if mesh else ""
        """What fleet does that ampcheck cannot follow. Each rank's tensors then stand alone."""
        self.mesh = None if self.unfollowed else mesh
        rank = dist.get_rank()
        self._prefix = self.mesh.prefix(rank) if self.mesh else f"rank{rank}:" * self.is_hybrid
        self.roots = list({id(root): root for root in map(fleet.unwrapped, roots)}.values())
        self.layers: dict[str, Tensor] = {}
        self.tensors: dict[str, Tensor] = {}
        """Every parameter and buffer, by name."""
        for index, root in enumerate(self.roots):
            start = f"{type(root).__name__}{index}" if len(self.roots) > 1 else ""
            self.layers |= root.named_sublayers(start, include_self=True)
            known = set(map(id, self.tensors.values()))
            own = (*root.named_parameters(start), *root.named_buffers(start))
            self.tensors |= {name: tensor for name, tensor in own if id(tensor) not in known}
        known = set(map(id, self.tensors.values()))
        self.tensors |= {tensor.name: tensor for tensor in held if id(tensor) not in known}
        self._shared = [
            entry for layer in self.layers.values() for entry in fleet.shared_weights(layer)
        ]
        names = {id(weight): name for name, weight, _ in self._shared}
        self.tensors = {
            self._prefix + names.get(id(tensor), name): tensor
            for name, tensor in self.tensors.items()
        }
        identities = set(map(id, held))
        self.held = {
            name: tensor for name, tensor in self.tensors.items() if id(tensor) in identities
        }
        """The optimizer's parameters."""
        self.trained: dict[str, Tensor] = {}
        """The optimizer's parameters that have been trainable at some time."""

    def unfrozen(self) -> dict[str, Tensor]:
        return {name: tensor for name, tensor in self.held.items() if not tensor.stop_gradient}

    def whole_tensors(self) -> contextlib.AbstractContextManager[dict[str, Tensor]]:
        """Return `tensors` for reading or writing. Ranks communicate if stage 3 has sliced them."""
        return (
            self.mesh.gathered(self.tensors) if self.mesh else contextlib.nullcontext(self.tensors)
        )

    def copies(self) -> dict[str, str]:
        """Return the original's name for each weight that this stage shares with an earlier one."""
        return {
            self._prefix + name: self.mesh.prefix(ranks[0]) + name
            for name, _, ranks in self._shared
            if self.mesh and ranks[0] != dist.get_rank() and self._prefix + name in self.held
        }

    def named_parameters(self) -> Iterator[tuple[str, Tensor]]:
        return iter(self.held.items())

    def named_buffers(self) -> Iterator[tuple[str, Tensor]]:
        return iter(())

    def named_sublayers(self, include_self: bool = True) -> Iterator[tuple[str, Tensor]]:
        return iter(self.layers.items())
