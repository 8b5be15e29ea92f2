"""How a tensor is divided among ranks."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from ampcheck.paddle_types import Array
from ampcheck.record.placements import shard_dim


class MeshAxis(NamedTuple):
    name: str
    size: int
    placement: str
    """A word of `record.placements`, such as "R", "S0" or "Psum"."""


@dataclass(frozen=True)
class Layout:
    dtype: str
    ranks: tuple[int, ...]
    """In the mesh's order, with the last axis changing fastest."""
    axes: tuple[MeshAxis, ...] = ()
    """Axes of size 1 have no effect, and are left out."""

    @classmethod
    def of(
        cls, dtype: str, mesh: ArrayLike, names: Sequence[str], placements: Sequence[str]
    ) -> "Layout":
        """`mesh` is an array of ranks. Axes past the end of `placements` replicate."""
        mesh = np.asarray(mesh)
        padded = (*placements, *["R"] * mesh.ndim)
        axes = map(MeshAxis, names, mesh.shape, padded)
        return cls(
            dtype, tuple(mesh.ravel().tolist()), tuple(axis for axis in axes if axis.size > 1)
        )

    @property
    def mesh(self) -> Array:
        return np.reshape(self.ranks, [axis.size for axis in self.axes])

    @property
    def placements(self) -> tuple[str, ...]:
        return tuple(axis.placement for axis in self.axes)

    def over(self, name: str) -> str:
        """Return the placement over the mesh axis of that name."""
        return next((axis.placement for axis in self.axes if axis.name == name), "R")

    def with_shards_summed(self) -> "Layout":
        """Return the layout that results from padding each shard with zeros to the whole shape."""
        axes = (
            axis._replace(placement="Psum") if shard_dim(axis.placement) is not None else axis
            for axis in self.axes
        )
        return replace(self, axes=tuple(axes))

    def replicas(self, rank: int) -> list[int]:
        """Return the ranks that hold the same part as `rank`."""
        position = zip(self.placements, self._position(rank), strict=True)
        index = tuple(slice(None) if placement == "R" else at for placement, at in position)
        return [int(replica) for replica in np.ravel(self.mesh[index])]

    def region(self, shape: Sequence[int], rank: int) -> list[range]:
        """Return the indices that `rank` holds, for each dim of a whole tensor of `shape`."""
        region = [range(size) for size in shape]
        for axis, at in zip(self.axes, self._position(rank), strict=True):
            if (dim := shard_dim(axis.placement)) is not None:
                each = -(-len(region[dim]) // axis.size)
                region[dim] = region[dim][at * each : (at + 1) * each]
        return region

    def _position(self, rank: int) -> list[int]:
        return [int(at) for at in np.unravel_index(self.ranks.index(rank), self.mesh.shape)]
