"""What the command tells the ranks that run a script."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from ampcheck.cases.orders import AuditOrders, NoiseOrders

OVERFLOW_STEP = 1
UPDATE_STEPS = 50
"""The optimizer's state is recorded, and its updates are checked, for this many steps."""
OP_CALLS = "op-calls.jsonl"
"""The file in the scratch folder that lists the calls which meet a known bug of an op."""
EARLY_NOTES = "early-notes"
"""The file in the scratch folder where rank 0 saves its notes, in case it never returns them."""
OWN_CRASH = "AmpcheckCrash"
"""The name of the exception that a rank raises for an error in ampcheck's own code."""

Mode = Literal["script", "outputs", "fp32", "noisy"]
"""How the script runs. All modes but the first get the first run's weights and inputs.

script: unchanged
outputs: under AMP, saving every layer's output at the pinned steps
fp32: with AMP forced off
noisy: with AMP forced off, and with noise that imitates rounding
"""


@dataclass(frozen=True)
class RerunOrders:
    """What a rerun computes for one optimizer's training."""

    noise: NoiseOrders
    """Its `steps` are recorded in any rerun, and get the noise in a noisy one."""
    is_pinned: bool = False
    """Whether the layers' outputs are saved, or pinned, at those steps."""


@dataclass(frozen=True)
class ScriptOrders:
    mode: Mode
    steps: int
    """Stop after this many steps, counted over all the script's optimizers."""
    seed: int
    scratch: str
    plants_overflow: bool = False
    disk_bytes: int = 0
    """How much each rank may write to the scratch folder as weights or outputs."""
    references: dict[int, RerunOrders] = field(default_factory=dict)
    """By the training's number. A rerun records only these trainings."""
    audit: AuditOrders | None = None
    audit_after: int = 0
    """The audit begins after this many steps, and lasts until the run stops."""
    has_own_weights: bool = False
    """Whether a rerun trains freely, without the first run's weights."""
    paddle_flags: dict[str, str] | None = None
    """The flags of the Paddle that a forked rank has already imported."""

    @property
    def is_rerun(self) -> bool:
        return self.mode != "script"

    @property
    def forces_fp32(self) -> bool:
        return self.mode in ("fp32", "noisy")


def outputs_file(orders: ScriptOrders, training: int, step: int, rank: int) -> Path:
    """Return where a rank saves its layers' outputs of one step."""
    return Path(orders.scratch, f"outputs-{training}-{step}-rank{rank}")
