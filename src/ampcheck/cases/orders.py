"""What ranks are asked to do other than plain training: fp32 references, and checkpoints."""

from msgspec import Struct

from ampcheck.paddle_types import Array

Arrays = dict[str, Array]
"""By the name of a parameter, buffer or layer."""


class NoiseOrders(Struct):
    """Random noise that imitates rounding, for an fp32 pass."""

    dtype: str = "fp32"
    """The dtype whose rounding is imitated."""
    size: float = 0.0
    """Each number is multiplied by a random factor within this distance of 1."""
    seed: int = 0
    draws: int = 0
    """In a replay, the number of noisy passes at each of `steps`."""
    steps: list[int] = []
    quantum: dict[int, float] = {}
    """By step: gradients are rounded to multiples of this, as fp16 rounds its smallest numbers."""
    in_loss: bool = False
    """Whether the probabilities inside cross entropy get noise too."""
    is_detailed: bool = False
    """Whether a replay uses the slower, more faithful noise. See `record.noise.Noise`."""
    moves_pins: bool = False
    """Whether the noise is added to the pinned values, which otherwise replace it."""


class AuditOrders(Struct, frozen=True):
    """Compare each op of one step with fp32, to find the culprit of a failure."""

    step: int
    is_finite: bool
    """Whether the failure to explain has no NaN or infinity."""
    dtype: str
    folder: str
    """Each rank writes its result to a file in here."""
    is_update: bool = False
    """Whether the failure arose after the backward pass, as in a gradient clip."""
    is_pinned: bool = False
    """Whether it shows with every layer's output pinned, which undoes the forward rounding."""


class ReplayOrders(Struct, tag=True):
    """Compute fp32 gradients from the state that a run had at each of `steps`."""

    steps: list[int]
    weights: Arrays
    """Each array has a row for each step."""
    buffers: dict[int, Arrays] = {}
    """By step. A step without an entry keeps the buffers as they are."""
    noise: NoiseOrders | None = None
    pins: Arrays = {}
    """Values that replace these layers' outputs at the last step."""
    parts: int = 1
    """The number of processes that share the noisy passes. The first also makes the plain one."""


class NoisyBaselineOrders(Struct, tag=True):
    """Train in fp32 with noise at every step, to show how far rounding moves the loss curve."""

    noise: NoiseOrders
    draw: int
    """Runs with different numbers get different noise."""


class OwnStepOrders(Struct, tag=True):
    """Give a run's recorded gradients to an fp32 optimizer, where no NumPy rule exists for it."""

    steps: list[int]
    weights: Arrays
    """Each array has a row for each step."""
    gradients: dict[int, Arrays]
    """By step. A step without an entry is skipped."""


ReferenceOrders = ReplayOrders | NoisyBaselineOrders | OwnStepOrders


class LongRun(Struct, tag=True):
    """The user's request for checkpoints. It becomes `CheckpointOrders` before a launch."""

    folder: str
    every: int | None = None
    """The number of steps between saves, if the user chose one."""


class Publication(Struct):
    """Where the ranks of a long run move each save."""

    folder: str
    name: str
    """The name of each subfolder, with "{step}" in it."""
    run: dict[str, object]
    """The run's identity, for the manifest."""


class CheckpointOrders(Struct, tag=True):
    """What one launch loads and saves."""

    load: str | None = None
    """The folder to resume from."""
    save: dict[int, str] = {}
    """The folder for each step before which to save."""
    stop: bool = False
    """Whether the ranks end after their last save."""
    publish: Publication | None = None
