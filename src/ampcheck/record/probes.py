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
    rows: int
    """The length of the data set."""


@dataclass
class MemoryBytes:
    """What the allocator held around one step's forward and backward passes."""

    before: int
    peak: int
    after: int


@dataclass
class ModelFacts:
    """What the baseline's training shows about a model."""

    own_parts: list[str]
    """Which of "optimizer" and "scaler" the model makes itself."""
    is_random: bool
    """Whether it draws from Paddle's random generator."""
    unshardable: str
    """The class of its optimizer, if `dist.shard_optimizer` does not accept that class."""
    rows: int
    has_two_arrays: bool
    """Whether a batch is one array of inputs and one of labels, with no tuple or dict."""


@dataclass
class Probes:
    checkpoint: list[Resume] = field(default_factory=list)
    """Each load of a checkpoint, oldest first."""
    copies: dict[str, str] = field(default_factory=dict)
    """For each copy of a tied weight on another pipeline stage, the original's name."""
    layer_order: list[str] = field(default_factory=list)
    """The layers in the order in which they returned, at the watched step."""
    loader: LoaderRows | None = None
    """Only in cases with the feature `loader`."""
    marks: list[str] = field(default_factory=list)
    """Evidence that features had an effect, such as the names of fused ops that ran."""
    memory: MemoryBytes | None = None
    """Only in cases with the feature `memory`."""
    peaks: dict[str, tuple[float, int]] = field(default_factory=dict)
    """By layer, the largest magnitude in its fp16 results over all steps, with its step."""
    model: ModelFacts | None = None
    """Only in baselines."""
    whole_batch: list[str] = field(default_factory=list)
    """Layers in which this rank computes the whole batch, so that no gradient is summed."""
