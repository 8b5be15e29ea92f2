"""What a run computes, independent of its layout, and the specification that ranks receive.

A case, its baseline and its twins share one Recipe: they differ only in their Case.
"""

from dataclasses import dataclass

from ampcheck.cases.case import Case
from ampcheck.cases.model_refs import MODELS
from ampcheck.cases.orders import Arrays, CheckpointOrders, LongRun, ReferenceOrders
from ampcheck.options import MIN_STEPS

DEEP = 6
"""The depth for measuring memory, at which the blocks outweigh the rest of a model."""
TENSOR_STEPS = 20
"""Tensors are recorded for this many steps of a run, which bounds the memory of long runs."""

# Most of these differ from Paddle's defaults, so that an ignored setting changes the result.
BETA1, BETA2 = 0.8, 0.95
WEIGHT_DECAY = 0.1
LR_DECAY = 0.03
VECTOR_GROUP_LR_FACTOR = 0.5
GROW_AFTER, GROW_BY = 5, 2.0
BACK_OFF_AFTER, BACK_OFF_BY = 2, 0.25
CUSTOM_WHITE_LIST = ("softmax",)
CUSTOM_BLACK_LIST = ("silu", "gelu")

# Step 0 comes before any optimizer state. Single overflows must keep the scale, and pairs lower it.
OVERFLOW_STEPS = (0, 4, 7, 8, 15, 16)

TRAINING_MODULES = (
    "ampcheck.running.rank",
    "ampcheck.train.checkpoint",
    "ampcheck.train.production",
    "ampcheck.train.schedules",
    "ampcheck.train.static",
    *(model.source.partition(":")[0] for model in MODELS.values()),
)
"""Modules that the fork server imports once, before it forks ranks."""


def custom_lists(case: Case) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """Return the case's custom white list and black list."""
    if case.has("llmlists"):
        return ("lookup_table", "lookup_table_v2"), ("reduce_sum", "c_softmax_with_cross_entropy")
    return (CUSTOM_WHITE_LIST, CUSTOM_BLACK_LIST) if case.has("lists") else ((), ())


@dataclass(frozen=True)
class TokenFile:
    """A file of little-endian token ids, with no header."""

    path: str
    dtype: str
    vocab_size: int
    count: int
    digest: str
    """The SHA-256 of the file."""


@dataclass(frozen=True)
class Recipe:
    seed: int = 0
    steps: int = MIN_STEPS
    optimizer: str = "adamw"
    tiny_lr: bool = False
    groups: bool = False
    clip: bool = False
    loss_factor: float = 1.0
    """Multiplies the loss before the backward pass, to move gradients within fp16's range."""
    ragged: bool = False
    depth: int = 2
    dropout: float = 0.0
    tied: bool = False
    expert_groups: bool = False
    lora: bool = False
    planted_overflows: tuple[int, ...] = ()
    """Steps at which a run with a scaler meets an overflow, and which a run without one skips."""
    tokens: TokenFile | None = None
    """Text that replaces the model's own batches."""
    validation_fraction: float = 0.1

    @classmethod
    def of(cls, case: Case, seed: int = 0, steps: int = MIN_STEPS) -> "Recipe":
        factor = 2.0**-24 if case.has("underflow") else 2.0**11 if case.has("biggrad") else 1.0
        return cls(
            seed,
            steps,
            optimizer="sgd" if case.has("sgd") else "adamw",
            tiny_lr=case.has("tinylr"),
            groups=case.has("groups"),
            clip=case.has("clip"),
            loss_factor=factor,
            ragged=case.has("ragged"),
            depth=max(DEEP if case.has("memory") else 2, case.chunks),
            dropout=0.1 * case.has("dropout"),
            tied=case.has("tied"),
            expert_groups=case.has("submesh"),
            lora=case.has("withlora"),
            planted_overflows=OVERFLOW_STEPS if case.has("overflow") else (),
        )

    @property
    def initial_scale(self) -> float:
        return max(1.0, 512 / self.loss_factor)

    @property
    def epsilon(self) -> float:
        """Adam's epsilon. It is large, or Adam would turn a rounding error into a full step."""
        return 1e-3 * self.loss_factor

    def loss_weight(self, step: int) -> float:
        """Return the loss's factor. With clipping, some steps are too small to be clipped."""
        return self.loss_factor * (1 / 16 if self.clip and step % 5 == 3 else 1)

    def initial_learning_rate(self, adamw: float, sgd: float) -> float:
        if self.optimizer == "sgd":  # `sgd` is for two blocks, and eight would diverge at it
            return (1e-4 if self.tiny_lr else sgd * 2 / self.depth) / self.loss_factor
        return 2e-6 if self.tiny_lr else adamw


@dataclass(frozen=True)
class RunSpec:
    """Everything that the ranks of one launch need to know."""

    case: Case
    recipe: Recipe
    source: str
    """Where ranks find the Model."""
    weights: Arrays | None = None
    """The baseline's initial weights. Without them the model draws its own."""
    clip_norm: float | None = None
    """The baseline's threshold. Without it the run takes half of its first gradient norm."""
    is_baseline: bool = False
    is_random: bool = False
    """The model draws random numbers by itself, as stock dropout does."""
    replay: ReferenceOrders | None = None
    """Compute an fp32 reference for another run, instead of training normally."""
    watch_step: int | None = None
    """Record every layer's output and gradient at this step, and stop after it."""
    watches_peaks: bool = False
    """Whether to measure fp16's headroom, which adds a third to a small model's time."""
    patches: tuple[str, ...] = ()
    """Faults or workarounds to apply to Paddle in each rank."""
    checkpoint: LongRun | CheckpointOrders | None = None
    stall_seconds: float | None = None
    """Replaces the settings' timeout for detecting a deadlock."""
