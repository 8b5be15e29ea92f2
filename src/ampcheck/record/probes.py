"""What a rank measures beside the training itself.

A probe that did not run is None or empty, and a check that needs it reports missing evidence.
"""

from dataclasses import dataclass, field

ScalarState = dict[str, bool | int | float | str | None]
"""The training state that is not a tensor, by the name that messages use, such as "loss scale"."""


@dataclass
class Resume:
    """One load of a checkpoint."""

    step: int
    """The first step after the load."""
    saved: ScalarState
    loaded: ScalarState


@dataclass
class LoaderRows:
    """The indices of the rows that this rank read through `dist.shard_dataloader`."""

    read: list[int]
    """In training, which does not shuffle."""
    rows: int
    """The length of the training data set."""
    shuffled: list[list[int]]
    """In each epoch of a second loader, which shuffles."""
    shuffled_rows: int
    """The length of the second loader's data set."""


@dataclass
class MemoryBytes:
    """What the allocator held around one step's forward and backward passes."""

    before: int
    peak: int
    after: int


@dataclass
class Randomness:
    """Whether each property of the random generators holds, measured with dropout masks."""

    seed_repeats: bool
    seeds_differ: bool
    state_advances: bool
    state_restores: bool
    rate: bool
    """Dropout keeps the expected share of the values, and scales them up."""
    tracker_is_separate: bool
    """A state of Paddle's RNG tracker neither changes nor repeats the global state."""
    tracker_advances: bool
    recompute_replays: bool
    """Recompute draws the same numbers as the forward pass."""
    recompute_leaves_no_trace: bool
    """Recompute does not change the random state that follows it."""


@dataclass
class ModelTraits:
    """What the baseline's training shows about a model."""

    brings: list[str] = field(default_factory=list)
    """Which of "optimizer" and "scaler" the model makes itself."""
    is_random: bool = False
    """Whether it draws from Paddle's random generator."""
    unshardable: str = ""
    """The class of its optimizer, if `dist.shard_optimizer` does not accept that class."""


@dataclass
class Probes:
    autocast: dict[str, dict[str, str]] = field(default_factory=dict)
    """The dtype that each op returns under auto_cast, by situation and then by op."""
    checkpoint: list[Resume] = field(default_factory=list)
    """Each load of a checkpoint, oldest first."""
    copies: dict[str, str] = field(default_factory=dict)
    """For each copy of a tied weight on another pipeline stage, the original's name."""
    layer_order: list[str] = field(default_factory=list)
    """The layers in the order in which they returned, at the watched step."""
    loader: LoaderRows | None = None
    """Only in cases with the feature `loader`."""
    marks: list[str] = field(default_factory=list)
    """Evidence that features were really on, such as the names of fused ops that ran."""
    memory: MemoryBytes | None = None
    """Only in cases with the feature `memory`."""
    peaks: dict[str, tuple[float, int]] = field(default_factory=dict)
    """By layer, the largest magnitude in its fp16 results over all steps, with its step."""
    randomness: Randomness | None = None
    """Only in cases with the feature `dropout`."""
    traits: ModelTraits | None = None
    """Only in baselines."""
    whole_batch: list[str] = field(default_factory=list)
    """Layers in which this rank computes the whole batch, so that no gradient is summed."""
