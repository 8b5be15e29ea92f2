"""The axes of the process mesh, and a run's model, layout and precision."""

import math
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Axis:
    word: str
    """Its prefix in a case's name, and the name of its field in Configuration."""
    mesh_name: str
    """Its name in Paddle's ProcessMesh."""
    meaning: str
    needs_ability: bool = True
    """Whether a model must list the word in `supports`."""


DP = Axis("dp", "dp", "data parallelism", needs_ability=False)
TP = Axis("tp", "mp", "tensor parallelism")
PP = Axis("pp", "pp", "pipeline parallelism")
CP = Axis("cp", "sep", "context parallelism")

AXES = (DP, TP, CP, PP)
"""The axes, in the order in which a case's name lists them."""

PADDLE_DTYPES = {"fp64": "float64", "fp32": "float32", "fp16": "float16", "bf16": "bfloat16"}


@dataclass(frozen=True)
class Configuration:
    """A model, a parallel layout and a precision. A case adds features to these."""

    model: str
    dp: int = 1
    tp: int = 1
    pp: int = 1
    sp: bool = False
    zero: int = 0
    dtype: str = "fp32"
    level: str | None = None
    mastergrad: bool = False
    cp: int = field(default=1, kw_only=True)

    def degree(self, axis: Axis) -> int:
        return int(getattr(self, axis.word))

    @property
    def mesh_shape(self) -> dict[str, int]:
        """The degree of each axis by its Paddle name, outermost first, in PaddleNLP's order."""
        return {axis.mesh_name: self.degree(axis) for axis in (PP, *self.stage_axes)}

    @property
    def stage_axes(self) -> tuple[Axis, ...]:
        """The axes of one pipeline stage's mesh, in the order of a tensor's placements."""
        return (DP, TP, CP) if self.cp > 1 else (DP, TP)

    @property
    def ranks(self) -> int:
        return math.prod(map(self.degree, AXES))

    @property
    def layout(self) -> str:
        words = [f"{axis.word}{self.degree(axis)}" for axis in AXES if self.degree(axis) > 1]
        return "-".join(words + ["sp"] * self.sp + [f"zero{self.zero}"] * bool(self.zero))

    @property
    def precision(self) -> str:
        return "-".join(filter(None, [self.dtype, self.level, "mastergrad" * self.mastergrad]))
