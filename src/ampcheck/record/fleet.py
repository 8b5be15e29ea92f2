"""Gives fleet's dense tensors the layouts that auto-parallel's tensors carry themselves."""

import contextlib
import math
from collections.abc import Iterator, Mapping

import numpy as np
import paddle
import paddle.distributed as dist

from ampcheck.paddle_internals import fleet
from ampcheck.paddle_internals.tensors import gradient_of, local_part
from ampcheck.paddle_types import Array, Optimizer, PaddleObject, Tensor
from ampcheck.record.halves import widened
from ampcheck.record.layout import Layout
from ampcheck.record.placements import DISJOINT
from ampcheck.record.recorder import Recorder, dtype_name

_DATA_AXES = ("dp", "sharding")


class FleetMesh:
    """The ranks of this rank's pipeline stage, and the axis over which an optimizer is sharded."""

    def __init__(self, optimizer: Optimizer) -> None:
        self.sharding, self._hybrid = fleet.sharding_of(optimizer), fleet.hybrid_groups()
        if hybrid := self._hybrid:
            self.groups = {
                "dp": hybrid.get_data_parallel_group(),
                "sharding": hybrid.get_sharding_parallel_group(),
                "mp": hybrid.get_model_parallel_group(),
            }
            topology, rank = hybrid.topology(), dist.get_rank()
            self.ranks = np.zeros([group.nranks for group in self.groups.values()], int)
            for at in np.ndindex(self.ranks.shape):
                position = dict(zip(("data", "sharding", "model"), at, strict=True))
                self.ranks[at] = topology.get_rank_from_stage(rank, **position)
        else:
            self.groups = {"dp": dist.get_group()}
            self.ranks = np.arange(dist.get_world_size())
        sharded = self.sharding.group.ranks if self.sharding else None
        axes = (axis for axis, group in self.groups.items() if group.ranks == sharded)
        self.sharded_axis = next(axes, None)

    @staticmethod
    def is_needed(optimizer: Optimizer) -> bool:
        return bool(fleet.hybrid_groups() or fleet.sharding_of(optimizer))

    @property
    def stages(self) -> int:
        return int(self._hybrid.get_pipe_parallel_world_size()) if self._hybrid else 1

    def size(self, *axes: str) -> int:
        return math.prod(group.nranks for axis, group in self.groups.items() if axis in axes)

    def prefix(self, rank: int) -> str:
        """Return the start of the names of that rank's parameters. Stages may reuse names."""
        if not self._hybrid or self.stages == 1:
            return ""
        return f"stage{self._hybrid.topology().get_coord(rank).pipe}:"

    def unfollowed(self, parameters: list[Tensor]) -> str:
        """Return what the script uses that these layouts cannot describe, or ""."""
        found = self.sharding.unfollowed_options() if self.sharding else []
        if self.sharding and self.sharded_axis not in _DATA_AXES:
            found.append("a sharding group that is no axis of fleet's mesh")
        if self._hybrid and self._hybrid.get_sep_parallel_world_size() > 1:
            found.append("sep_degree")
        if any(getattr(parameter, "no_sync", False) for parameter in parameters):
            found.append("expert parallelism")
        return ", ".join(found)

    def layout(self, dtype: str, placements: Mapping[str | None, str]) -> Layout:
        words = [placements.get(axis, "R") for axis in self.groups]
        return Layout.of(dtype, self.ranks, list(self.groups), words)

    @contextlib.contextmanager
    def gathered(self, tensors: Mapping[str, Tensor]) -> Iterator[dict[str, Tensor]]:
        """Yield the tensors with stage 3's slices joined, and keep any change to them."""
        whole, slices = dict(tensors), {}
        for name, tensor in tensors.items():
            if self.sharding and (own := _slice_of(tensor)) is not None:
                slices[name] = own, self.sharding.owned(tensor) or range(0)
                values = _padded(widened(own.numpy()), slices[name][1], tensor.shape)
                dist.all_reduce(joined := paddle.to_tensor(values), group=self.sharding.group)
                whole[name], joined.stop_gradient = joined, tensor.stop_gradient
        yield whole
        for name, (own, owned) in slices.items():
            values = widened(own.numpy()).copy()
            values[: len(owned)] = whole[name].numpy().ravel()[owned.start : owned.stop]
            with paddle.no_grad():
                paddle.assign(paddle.to_tensor(values).astype(own.dtype), own)


class FleetRecorder(Recorder):
    """A sharded tensor is recorded in its parameter's shape, with zeros for other ranks' parts."""

    def __init__(
        self, sample_above: int | None, mesh: FleetMesh, parameters: Mapping[str, Tensor]
    ) -> None:
        super().__init__(sample_above)
        self._mesh, self._parameters = mesh, parameters

    def add(
        self, role: str, name: str, step: int, tensor: Tensor, owner: PaddleObject = None
    ) -> Array | None:
        if role.endswith("_pow_acc"):
            return super().add(role, name, step, tensor)
        # Nothing says how a layer's output is split.
        if role.startswith("output") or (part := self._part(role, name, tensor)) is None:
            return None
        self.add_array(role, name, step, *part)
        return part[0]

    def samples(self, tensor: Tensor) -> bool:
        """A flat slice does not show which of the parameter's elements it holds."""
        is_flat = self._mesh.sharding is not None and self._mesh.sharding.is_flat
        return not is_flat and super().samples(tensor)

    def partial_norm(self, name: str, parameter: Tensor) -> float | None:
        part = self._part("raw", name, gradient_of(parameter))
        if part is None or "Pavg" not in part[1].placements or not self._is_large(part[2]):
            return None
        values, layout, _ = part
        whole, split = paddle.to_tensor(widened(values)), []
        for axis in layout.axes:
            if axis.placement in ("Pavg", DISJOINT):
                dist.all_reduce(whole, group=self._mesh.groups[axis.name])
                whole /= axis.size if axis.placement == "Pavg" else 1
            elif axis.placement != "R":
                split.append(self._mesh.groups[axis.name])
        squares = whole.astype("float64").square().sum().reshape([1])
        for group in split:
            dist.all_reduce(squares, group=group)
        return math.sqrt(squares.item())

    def _part(self, role: str, name: str, tensor: Tensor) -> tuple[Array, Layout, list[int]] | None:
        """Return this rank's values, their layout, and the shape of the whole tensor."""
        mesh, sharding = self._mesh, self._mesh.sharding
        # An average is right both before and after the ranks have averaged their gradients.
        averaged: dict[str | None, str] = dict.fromkeys(_DATA_AXES, "Pavg")
        if (parameter := self._parameters.get(name)) is None:  # a loss
            return tensor.numpy(), mesh.layout(dtype_name(tensor), averaged), tensor.shape
        placements = averaged if role == "raw" else {}
        owned = sharding.owned(parameter) if sharding else None
        is_slice = bool(sharding and sharding.is_flat)
        if role == "weight":
            own = _slice_of(parameter)
            tensor, owned = (tensor, None) if own is None else (own, owned)
        elif role == "raw" and sharding:
            tensor = _zero_gradient(parameter) if local_part(tensor) is None else tensor
            owned, is_slice = owned if sharding.is_reduced else None, sharding.stage == 3
        if local_part(tensor) is None or (role == "gradient" and owned == range(0)):
            return None
        values, shape = tensor.numpy(), list(parameter.shape)
        if owned is not None and sharding:
            values = values.ravel()[0 if is_slice else owned.start :]
            values = _padded(values, owned, shape)
            is_sum = role == "raw" and sharding.averages_in_step
            placements[mesh.sharded_axis] = "Pavg" if is_sum else DISJOINT
        values = values.reshape(shape)
        if parameter.is_distributed and shape:
            # All runs are split alike, so any dim serves if the parameter names none.
            dim = getattr(parameter, "split_axis", 0) % len(shape)
            placements["mp"], shape[dim] = f"S{dim}", shape[dim] * mesh.size("mp")
        return values, mesh.layout(dtype_name(tensor), placements), shape


def _slice_of(parameter: Tensor) -> Tensor | None:
    """Return all that stage 3 keeps of a parameter between its uses."""
    return getattr(parameter, "fw_storage", None) if local_part(parameter) is None else None


def _zero_gradient(parameter: Tensor) -> Tensor:
    """Sharding frees the gradients that a rank does not own, and takes a missing one as zero."""
    dtype = paddle.float32 if hasattr(parameter, "main_grad") else parameter.dtype
    return paddle.zeros(parameter.shape, dtype)


def _padded(values: Array, owned: range, shape: list[int]) -> Array:
    """Return zeros, with the first of the flat `values` at the `owned` elements."""
    whole = np.zeros(math.prod(shape), values.dtype)
    whole[owned.start : owned.start + len(owned)] = values[: len(owned)]
    return whole.reshape(shape)
