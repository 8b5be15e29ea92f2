"""Applies a plan to a network and a layout, giving each parameter its stage and its split."""

from collections.abc import Mapping

import numpy as np
import paddle.distributed as dist
from paddle import nn

from ampcheck.cases.axes import TP, Axis
from ampcheck.cases.case import Case
from ampcheck.errors import UsageError
from ampcheck.models.api import Plan, matches
from ampcheck.paddle_types import Layer, Mesh, Placement


def stage_meshes(case: Case) -> list[Mesh]:
    """Set the global mesh, as PaddleNLP does, and return each pipeline stage's."""
    names = list(case.mesh_shape)
    ranks = np.arange(case.ranks).reshape(*case.mesh_shape.values())
    dist.auto_parallel.set_mesh(dist.ProcessMesh(ranks, names))
    return [dist.ProcessMesh(stage, names[1:]) for stage in ranks]


class Partition:
    def __init__(self, network: Layer, plan: Plan, case: Case, meshes: list[Mesh]) -> None:
        self.plan, self.case, self.meshes = plan, case, meshes
        self.layers: dict[str, Layer] = dict(network.named_sublayers(include_self=True))
        self.blocks = [name for name in self.layers if plan.blocks and matches(name, [plan.blocks])]
        chunks = case.chunks
        if 0 < len(self.blocks) < chunks:
            raise UsageError(
                f"{case} needs {chunks} blocks, and blocks={plan.blocks!r} matches "
                f"{len(self.blocks)}. Build at least BuildOptions.depth of them."
            )
        self.originals: dict[str, str] = {}
        """The tied parameter of which each of these is a copy, and whose split it has."""
        self.chunks: dict[str, int] = {}
        """The pipeline chunk of each layer. Layers outside the blocks join the block before."""
        chunk = 0
        for name in self.layers:
            if name in self.blocks:
                chunk = self.blocks.index(name) * chunks // len(self.blocks)
            self.chunks[name] = chunk

    def mesh(self, layer: str) -> Mesh:
        mesh = self.meshes[self.chunks[layer] % self.case.pp]
        for name in self.layers if self.plan.submeshes and self.case.tp > 1 else ():
            if f"{layer}.".startswith(f"{name}.") and matches(name, [str(self.plan.submeshes)]):
                position = int(name.rpartition(".")[2])
                return dist.ProcessMesh(mesh.mesh[:, position : position + 1], mesh.dim_names)
        return mesh

    def tp_dim(self, layer: str, attribute: str) -> int | None:
        if self.case.tp == 1:
            return None
        if original := self.originals.get(dotted(layer, attribute)):
            layer, _, attribute = original.rpartition(".")
        if layer == "head" and self.case.has("splitloss"):
            return 0
        if matches(layer, self.plan.columns):
            return {"weight": 1, "bias": 0}.get(attribute)
        if matches(layer, self.plan.rows):
            return {"weight": 0}.get(attribute)
        name = dotted(layer, attribute)
        return next((dim for key, dim in self.plan.dims.items() if matches(name, [key])), None)

    def placements(self, layer: str, attribute: str) -> list[Placement]:
        dim = self.tp_dim(layer, attribute)
        return self.by_axis({} if dim is None else {TP: dim})

    def by_axis(self, dims: Mapping[Axis, int]) -> list[Placement]:
        """Return the placements in which each of these axes splits the given dim."""
        axes = self.case.stage_axes
        return [dist.Shard(dims[axis]) if axis in dims else dist.Replicate() for axis in axes]

    def unmatched_patterns(self, network: nn.Layer) -> list[str]:
        plan, case = self.plan, self.case
        unmatched = [plan.blocks] if plan.blocks and not self.blocks else []
        if case.tp > 1:
            layer_patterns = [*plan.columns, *plan.rows]
            unmatched += [
                p for p in layer_patterns if not any(matches(n, [p]) for n in self.layers)
            ]
            names = [] if case.has("submesh") else [name for name, _ in network.named_parameters()]
            unmatched += [p for p in plan.dims if names and not any(matches(n, [p]) for n in names)]
        return unmatched


def dotted(layer: str, attribute: str) -> str:
    return f"{layer}.{attribute}" if layer else attribute
