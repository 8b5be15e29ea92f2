"""What passes between the command and its ranks."""

from dataclasses import dataclass, field
from typing import Literal

from ampcheck.cases.orders import NoiseOrders

OVERFLOW_STEP = 1
OP_CALLS = "op-calls.jsonl"
"""In the scratch folder: the calls that meet a known bug of an op."""
DESCRIPTION = "description.json"
"""What rank 0 leaves in the scratch folder, in case it crashes."""
OWN_CRASH = "AmpcheckCrash"
"""The name of the exception that a rank raises for an error in ampcheck's own code."""

Mode = Literal["script", "fp32", "noisy"]


@dataclass(frozen=True)
class Orders:
    mode: Mode
    """The script as it is, with AMP forced off, or with noise of one rounding besides."""
    steps: int
    """Stop after so many optimizer steps, of all the script's optimizers together."""
    seed: int
    scratch: str
    plants_overflow: bool = False
    half_dtypes: dict[int, str] = field(default_factory=dict)
    """For a reference run: the dtype of each training that it is the reference of."""
    closer: NoiseOrders | None = None
    """For a noisy run that takes a closer look: the options of its noise."""


@dataclass
class StepFacts:
    """What the script's loop did in one step, on one rank. Lines read "train.py:12"."""

    line: str = ""
    """Where it stepped."""
    backward_line: str = ""
    backwards: int = 0
    scalings: int = 0
    """Calls of scaler.scale whose result was used."""
    unscaled_line: str = ""
    """A backward pass from a loss that no scaler had scaled."""
    through_scaler: bool = False
    minimizes: bool = False
    unscales: bool = False
    """The gradients were already unscaled when it stepped."""
    is_edited: bool = False
    """The script changed the gradients between the backward pass and the step."""
    update_lines: list[str] = field(default_factory=list)
    """Where the scaler was updated afterwards."""
    new_scaler_line: str = ""
    scaler_gave_up: bool = False
    """Paddle switched the scaler off as it scaled the loss."""
    scaled_clip: tuple[str, float] | None = None
    """The line and limit of a clip that changed gradients which were still scaled."""
    carried: str = ""
    """A parameter whose gradient held an earlier step's when this step's first was added."""
    lost_line: str = ""
    """A backward pass whose gradients were cleared before any step used them."""
    is_emptied: bool = False
    repeats: bool = False
    """It stepped on the very gradients of the step before."""
    moved_weights: bool = False
    """The script changed the weights since the step before."""
    auto_cast_line: str = ""
    is_eval: bool = False
    draws: bool = False
    """The forward pass drew random numbers."""
    random_state: str = ""
    """A hash of the state in which it left Paddle's generator."""
    batch: list[list[float]] = field(default_factory=list)
    """A few numbers of each input."""
