"""The terms in which the table of features says what a feature needs and is compared with."""

from collections.abc import Callable
from dataclasses import dataclass

from ampcheck.cases.axes import Configuration


@dataclass(frozen=True)
class Requirement:
    """Something that a feature asks of the layout or the precision."""

    holds: Callable[[Configuration], object]
    otherwise: str
    """Why the case is refused. It follows the feature's word."""


RANKS = Requirement(lambda case: case.ranks > 1, "needs several ranks, so add dp2")
STAGES = Requirement(lambda case: case.pp > 1, "belongs to pipelines, so add pp2")
AMP = Requirement(lambda case: case.level, "belongs to AMP, so add fp16 or bf16")
O2 = Requirement(lambda case: case.level == "O2", "has an effect at O2 only")
SCALER = Requirement(
    lambda case: case.dtype == "fp16", "belongs to loss scaling, which only fp16 uses"
)
TENSORS = Requirement(lambda case: case.tp > 1, "belongs to tensor parallelism, so add tp2")
STAGE_1 = Requirement(lambda case: case.zero == 1, "belongs to sharding stage 1, so use dp2-zero1")


@dataclass(frozen=True)
class Twin:
    """A second run to compare with: the same case without every feature that names this twin."""

    name: str
    check: str
    """The first half of the codes of its findings."""
    label: str
    """What findings call it."""
    is_exact: bool = True
    """Whether both must give the same bits. If not, they may differ by rounding."""
    rounds_anew: bool = False
    """The two round at other places, and so differ about as much as each does from fp32."""
    lowers_stage: bool = False
    """It keeps the features, and has the sharding stage before the case's."""


REPEATED = Twin("repeat", "determinism", "a second run with the same seed")
IN_DYGRAPH = Twin("static", "static", "the dygraph twin", is_exact=False)
NOT_RECOMPUTED = Twin("recompute", "recompute", "the run without recompute")
UNBROKEN = Twin("resume", "checkpoint", "the unbroken run")
UNFUSED = Twin("fusion", "fusion", "the unfused run", is_exact=False, rounds_anew=True)
STAGE_BEFORE = Twin("stage", "stage", "the stage before", is_exact=False, lowers_stage=True)
