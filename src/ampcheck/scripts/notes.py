"""What a rank reports about a script's loop, beside the tensors. Lines read "train.py:12"."""

from dataclasses import dataclass, field

from ampcheck.cases.description import ScriptRun


@dataclass
class StepFacts:
    """What the loop did in one step."""

    line: str = ""
    """The line that stepped the optimizer."""
    position: int = 0
    """How many steps all the script's optimizers had taken before this one."""
    backward_line: str = ""
    backwards: int = 0
    bad_loss: float | None = None
    """This rank's own loss, if it is not finite. The trace keeps only one rank's dense loss."""
    scalings: int = 0
    """The number of calls of an enabled scaler's `scale`."""
    unscaled_line: str = ""
    """The line of a backward pass whose loss was not scaled."""
    through_scaler: bool = False
    minimizes: bool = False
    unscales: bool = False
    """The gradients were already unscaled when the optimizer stepped."""
    is_edited: bool = False
    """The script changed the gradients between the backward pass and the step."""
    update_lines: list[str] = field(default_factory=list)
    """The lines that updated the scaler after the step."""
    new_scaler_line: str = ""
    mixes_scalers: bool = False
    """The scaler that stepped had scaled none of the step's losses, and another one had."""
    scaler_gave_up: bool = False
    """Paddle disabled the scaler while it scaled the loss."""
    scaled_clip: tuple[str, float] | None = None
    """The line and limit of a clip that changed gradients which were still scaled."""
    carried: str = ""
    """A parameter that still held an earlier step's gradient at the first backward pass."""
    lost_line: str = ""
    """The line of a backward pass whose gradients were cleared before any step used them."""
    is_emptied: bool = False
    """The gradients were cleared between the last backward pass and the step."""
    repeats: bool = False
    """The optimizer stepped again on the previous step's gradients."""
    moved_weights: bool = False
    """The script changed the weights since the previous step."""
    auto_cast_line: str = ""
    is_eval: bool = False
    draws: bool = False
    """The forward pass drew random numbers."""
    random_state: str = ""
    """A hash of Paddle's generator state after the forward pass."""
    batch: list[list[float]] = field(default_factory=list)
    """A sample of each input's values."""
    has_split_input: bool = False
    """An input is a distributed tensor whose rows are split among ranks."""


@dataclass
class DroppedLoss:
    """A value that the script found not finite, after a forward pass that got no backward pass."""

    step: int
    line: str
    value: float


@dataclass
class Average:
    """A half-precision copy of a weight that the script writes after its steps."""

    line: str
    dtype: str
    is_copied: bool
    """The script writes to fp32 copies of it, as `state_dict()` returns under `save_dtype`."""
    updates: int = 0
    due: int = 0
    """The elements that differed from the weight's, summed over the updates."""
    stuck: int = 0
    """How many of those an update left as they were."""


@dataclass
class TrainingNotes:
    """One optimizer's training."""

    number: int = 0
    """Identifies the training across ranks and reruns."""
    run: ScriptRun = field(default_factory=ScriptRun)
    """The layout and precision, and the features that a rank can see by itself."""
    steps: list[StepFacts] = field(default_factory=list)
    compared_steps: list[int] = field(default_factory=list)
    """The steps whose weights the first run saved, or which a rerun recorded at those weights."""
    is_disk_full: bool = False
    """Some steps are not compared, because their weights did not fit on the disk."""
    is_hybrid: bool = False
    """The script uses fleet's hybrid parallelism or its sharding."""
    unfollowed: str = ""
    """The options of fleet under which ampcheck cannot join the ranks' tensors."""
    left_to_each_rank: list[str] = field(default_factory=list)
    """Which of "clip", "scaler" and "reduction" ignored the other ranks under fleet."""
    scaler_misses_main_grad: bool = False
    is_dense: bool = False
    """No parameter is a distributed tensor."""
    is_compiled: bool = False
    """A layer runs under `paddle.jit.to_static`."""
    began_late: bool = False
    """The optimizer stepped without any forward pass having been seen."""
    planted_overflow: bool = False
    peek_line: str = ""
    """The line at which `optimizer.state_dict()` took a step."""
    not_updated_line: str = ""
    """The line at which the scaler stepped a second time without an update."""
    left_out: list[str] = field(default_factory=list)
    """Parameters that get gradients, and that no optimizer holds."""
    alternates_with: list[int] = field(default_factory=list)
    """The numbers of the trainings that stepped between two steps of this one."""
    averages: dict[str, Average] = field(default_factory=dict)
    """By the weight's name. Only a few weights are watched."""
    dropped_losses: list[DroppedLoss] = field(default_factory=list)
    partial_norms: dict[str, dict[int, float]] = field(default_factory=dict)
    """The exact norm of each sampled gradient that is a partial sum, by parameter and step."""
