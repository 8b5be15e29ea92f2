"""The building blocks of the feature table: requirements and twin runs."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from ampcheck.cases.description import RunDescription


@dataclass(frozen=True)
class Requirement:
    """A condition on the layout or the precision that a feature requires."""

    holds: Callable[["RunDescription"], object]
    otherwise: str
    """The error if it does not hold, as the rest of a sentence that starts with the feature."""


SEVERAL_RANKS = Requirement(lambda case: case.ranks > 1, "needs several ranks, so add dp2")
PIPELINE = Requirement(lambda case: case.pp > 1, "belongs to pipelines, so add pp2")
AMP = Requirement(lambda case: case.level, "belongs to AMP, so add fp16 or bf16")
O2 = Requirement(lambda case: case.level == "O2", "has an effect at O2 only")
SCALER = Requirement(
    lambda case: case.dtype == "fp16", "belongs to loss scaling, which only fp16 uses"
)
TENSOR_PARALLEL = Requirement(lambda case: case.tp > 1, "belongs to tensor parallelism, so add tp2")
ZERO_1 = Requirement(lambda case: case.zero == 1, "belongs to sharding stage 1, so use dp2-zero1")


@dataclass(frozen=True)
class Twin:
    """A run to compare with: the same case without the features that name this twin."""

    name: str
    check: str
    """The name of its check, which is the prefix of its finding codes."""
    label: str
    """Its name in the messages of findings."""
    is_exact: bool = True
    """Whether both must give the same bits. If not, they may differ by rounding."""
    rounds_differently: bool = False
    """Whether the runs round at different points, and so differ as much as each does from fp32."""
    lowers_stage: bool = False
    """Whether the twin keeps the features and lowers the sharding stage by one instead."""


REPEATED = Twin("repeat", "determinism", "a second run with the same seed")
IN_DYGRAPH = Twin("static", "static", "the dygraph twin", is_exact=False)
NOT_RECOMPUTED = Twin("recompute", "recompute", "the run without recompute")
UNBROKEN = Twin("resume", "checkpoint", "the unbroken run")
UNFUSED = Twin("fusion", "fusion", "the unfused run", is_exact=False, rounds_differently=True)
AUTO_PARALLEL = Twin(
    "fleet", "fleet", "the auto-parallel twin", is_exact=False, rounds_differently=True
)
STAGE_BEFORE = Twin("stage", "stage", "the stage before", is_exact=False, lowers_stage=True)
