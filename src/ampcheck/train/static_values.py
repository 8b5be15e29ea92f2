"""Reads the placements and contents of a static program's values."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import paddle
import paddle.distributed as dist

from ampcheck.paddle_types import Array, Mesh, Operation, Placement, Value
from ampcheck.record.layout import Layout
from ampcheck.record.placements import placement_word
from ampcheck.record.recorder import DTYPE_NAMES

BACKWARD, OPTIMIZE = 1, 2
"""Paddle's numbers for two phases of a step, as in an op's `op_role`."""


@dataclass(frozen=True)
class Variable:
    """A value that outlives a run of the program, under `name` in the global scope."""

    name: str
    layout: Layout
    shape: list[int]
    """That of the whole tensor."""
    mesh: Mesh
    placements: list[Placement]

    @classmethod
    def like(cls, value: Value, name: str) -> "Variable":
        mesh, placements = value.dist_attr().process_mesh, placements_of(value)
        ranks, names = np.reshape(mesh.process_ids, mesh.shape), [*map(placement_word, placements)]
        layout = Layout.of(dtype_of(value), ranks, mesh.dim_names, names)
        return cls(name, layout, value.shape, dist.ProcessMesh(ranks, mesh.dim_names), placements)

    def read(self) -> Array:
        return read(self.name)


def read(name: str) -> Array:
    return np.array(paddle.static.global_scope().find_var(name).get_tensor())


def dtype_of(value: Value) -> str:
    return DTYPE_NAMES.get(value.dtype.name.lower()) or str(value.dtype)


def placements_of(value: Value) -> list[Placement]:
    attribute = value.dist_attr()
    placements: list[Placement] = [dist.Replicate() for _ in attribute.process_mesh.shape]
    for dim, axis in enumerate(attribute.dims_mapping):
        if axis >= 0:
            placements[axis] = dist.Shard(dim)
    for axis, reduction in attribute.partial_status.items():
        placements[axis] = dist.Partial(reduction)
    return placements


def operand(op: Operation, name: str) -> Value | None:
    """Return the op's input of that name, or None if it has none or it is absent."""
    names = op.get_input_names()
    value = op.operand_source(names.index(name)) if name in names else None
    return value if value is not None and value.initialized() else None


def lineage(value: Value) -> Iterator[Value]:
    """Yield `value`, the first input of the op that made it, and so on back to a variable."""
    yield value
    while (op := value.get_defining_op()) and op.num_operands():
        value = op.operand_source(0)
        yield value


def stored_source(value: Value) -> Variable:
    """Return the variable that `value` is, or from which it was resharded."""
    *_, value = lineage(value)
    attributes = value.get_defining_op().attrs()
    return Variable.like(value, attributes.get("parameter_name") or attributes["name"])


def join_job(op: Operation, phase: int, neighbour: Operation) -> None:
    """Put the op in its neighbour's job. Under VPP, each phase but the update has one per chunk."""
    op.op_role = phase
    if phase != OPTIMIZE and neighbour.has_attr("chunk_id"):
        op.set_int_attr("chunk_id", neighbour.int_attr("chunk_id"))
