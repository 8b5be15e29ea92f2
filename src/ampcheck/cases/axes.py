"""The axes of the process mesh, and Paddle's names for the dtypes."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Axis:
    word: str
    """Its prefix in a case's name, and the name of its field in RunDescription."""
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
