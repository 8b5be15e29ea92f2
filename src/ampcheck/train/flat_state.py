"""Records a run under tensor fusion, where each rank updates one slice of a flat buffer."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import paddle.distributed as dist

from ampcheck.paddle_internals.tensors import local_part
from ampcheck.paddle_types import Array, Mesh, Tensor
from ampcheck.record.layout import Layout
from ampcheck.record.recorder import Recorder, dtype_name, layout_of
from ampcheck.record.trace import RankTrace
from ampcheck.train.marks import mark

_FLAT_ROLES = ("gradient", "master", "moment1", "moment2")
_Slices = dict[tuple[str, str, int], tuple[str, Array]]
"""The dtype and the values of each slice, by role, parameter and step."""


class FlatRecorder(Recorder):
    """Keeps the slices of each parameter, and joins them across ranks after the last step.

    The checks then see whole tensors, as if every data-parallel rank held a copy.
    """

    def __init__(self, seen: RankTrace) -> None:
        super().__init__()
        self._seen = seen
        self._slices: _Slices = {}
        self._weights: dict[str, tuple[Layout, tuple[int, ...]]] = {}

    def add(
        self, role: str, name: str, step: int, tensor: Tensor, owner: Tensor = None
    ) -> Array | None:
        if (local := local_part(tensor)) is not None and role in _FLAT_ROLES:
            self._slices[role, name, step] = dtype_name(tensor), local.numpy()
            return None
        if local is not None and role == "weight":
            self._weights[name] = layout_of(tensor), tuple(local.shape)
        return super().add(role, name, step, tensor, owner)

    def add_array(
        self,
        role: str,
        name: str,
        step: int,
        values: Array,
        layout: Layout,
        shape: Sequence[int] = (),
    ) -> None:
        if role in _FLAT_ROLES:
            self._slices[role, name, step] = layout.dtype, values
            return
        if role == "weight":
            self._weights[name] = layout, values.shape
        super().add_array(role, name, step, values, layout)

    def join(self, peers: list[int]) -> None:
        """Join the slices of `peers`, the ranks that share this rank's buffer, in its order."""
        by_rank: list[_Slices] = []
        dist.all_gather_object(by_rank, self._slices)
        shared = [by_rank[rank] for rank in peers]
        stepped: list[list[bool]] = []
        dist.all_gather_object(stepped, self._seen.stepped)
        if not self._slices:  # a rank that owns only padding has nothing to update
            self._seen.stepped[:] = stepped[peers[0]]
        for key in sorted({key for slices in shared for key in slices}):
            (role, name, step), parts = key, [held[key] for held in shared if key in held]
            layout, shape = self._weights[name]
            flat = np.concatenate([values.ravel() for _, values in parts])
            whole = flat[: math.prod(shape)].reshape(shape)  # the rest is padding
            super().add_array(role, name, step, whole, replace(layout, dtype=parts[0][0]))
            if len(shape) > 1 and all(values.ndim == 1 for _, values in parts):
                mark(self._seen, "flat update")


def data_parallel_peers(meshes: list[Mesh]) -> list[int]:
    rank = dist.get_rank()
    mesh = next(mesh for mesh in meshes if rank in mesh.process_ids)
    columns: list[list[int]] = np.reshape(
        mesh.process_ids, (mesh.get_dim_size("dp"), -1)
    ).T.tolist()
    return next(column for column in columns if rank in column)
