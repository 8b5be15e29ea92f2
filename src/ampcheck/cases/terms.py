"""The terms in which the table of features says what a feature needs and is compared with."""

from collections.abc import Callable
from dataclasses import dataclass

from ampcheck.cases.axes import Frame


@dataclass(frozen=True)
class Need:
    """Something that a feature asks of the layout or the precision."""

    holds: Callable[[Frame], object]
    otherwise: str
    """Why the case is refused. It follows the feature's word."""


RANKS = Need(lambda case: case.ranks > 1, "needs several ranks, so add dp2")
STAGES = Need(lambda case: case.pp > 1, "is a pipeline schedule, so add pp2")
AMP = Need(lambda case: case.level, "belongs to AMP, so add fp16 or bf16")
O2 = Need(lambda case: case.level == "O2", "has an effect at O2 only")
SCALER = Need(lambda case: case.dtype == "fp16", "belongs to loss scaling, which only fp16 uses")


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


REPEATED = Twin("repeat", "determinism", "a second run with the same seed")
IN_DYGRAPH = Twin("static", "static", "the dygraph twin", is_exact=False)
NOT_RECOMPUTED = Twin("recompute", "recompute", "the run without recompute")
UNBROKEN = Twin("resume", "checkpoint", "the unbroken run")
