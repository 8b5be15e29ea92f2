"""The types that describe a model to ampcheck, for both built-in models and users' own."""

import re
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from ampcheck.cases.features import Word
from ampcheck.cases.model_refs import ABILITIES, SETS_OPTIMIZER, SETS_SCALER, ModelRef
from ampcheck.errors import UsageError
from ampcheck.paddle_types import Layer, Nested, Optimizer, Scaler, Tensor

if TYPE_CHECKING:
    from numpy.random import Generator

IGNORED_LABEL = -100


@dataclass(frozen=True)
class BuildOptions:
    """The options with which a case builds the model. It may ignore those it does not support."""

    depth: int = 2
    """The minimum number of blocks that the pipeline needs."""
    vocab_size: int = 32
    dropout: float = 0.0
    tied: bool = False
    experts_on_submeshes: bool = False
    dp: int = 1
    tp: int = 1
    pp: int = 1
    cp: int = 1
    features: frozenset[Word] = frozenset()
    """The case's features, such as "flashattn"."""


@dataclass(frozen=True)
class Plan:
    """How a model is sharded. Patterns match dotted names, and `*` matches one component."""

    blocks: str | None = None
    """The repeated layers: pipeline stages are cut between them, and recompute wraps them."""
    columns: Sequence[str] = ()
    """Linear or Embedding layers whose output features tensor parallelism splits."""
    rows: Sequence[str] = ()
    """Linear or Embedding layers whose input features tensor parallelism splits."""
    dims: Mapping[str, int] = field(default_factory=dict)
    """Other parameters, each with the dim that tensor parallelism splits."""
    submeshes: str | None = None
    """Numbered experts: number N lives whole on the ranks at tensor-parallel position N."""
    placed_by_model: bool = False
    """The model shards itself, on the global mesh with the axes "pp", "dp" and "mp"."""

    def __post_init__(self) -> None:
        for name in ("columns", "rows"):
            if isinstance(value := getattr(self, name), str):
                raise UsageError(f"{name}={value!r} must be a list of patterns: write [{value!r}].")


@dataclass(frozen=True)
class Model:
    """A model to test. Assign it to a name at the top level of a module: ranks import it there."""

    name: str
    """The first word of its cases' names."""
    build: Callable[[BuildOptions], Layer]
    """Returns the fp32 nn.Layer. Its forward takes a tuple's items in order, a dict's by name."""
    batch: Callable[["Generator"], Nested]
    """Draws inputs and labels from a NumPy Generator: arrays, rows first, or tuples or dicts."""
    loss: Callable[[Nested, Nested], Tensor] | None = None
    """The mean loss, from the output and the labels. Without it, the model returns its own."""
    plan: Plan = field(default_factory=Plan)
    learning_rate: float = 0.01
    """For the suite's own AdamW."""
    sgd_learning_rate: float = 0.15
    supports: Collection[str] = ("accum",)
    """Keys of ABILITIES, beyond those that follow from the plan."""
    fp32_layers: Sequence[str] = ()
    """Patterns of Linear or Conv2D layers that the model itself keeps out of auto_cast."""
    optimizer: Callable[[Layer], Optimizer] | None = None
    """Makes the optimizer for a network, with its schedule, groups and clip."""
    scaler: Callable[[], Scaler] | None = None
    """Makes the GradScaler of fp16 cases."""

    def __post_init__(self) -> None:
        for name in ("build", "batch", "loss", "optimizer", "scaler"):
            value = getattr(self, name)
            if not callable(value) and (value is not None or name in ("build", "batch")):
                raise UsageError(
                    f"{name} must be a function, not the {type(value).__name__} itself, "
                    "because each run creates its own."
                )
        if not re.fullmatch("[a-z][a-z0-9]*", self.name):
            raise UsageError(
                f"name={self.name!r} must be one word of lower-case letters and digits, "
                "because it starts the names of cases."
            )
        if unknown := sorted(set(self.supports) - set(ABILITIES)):
            raise UsageError(f"supports has {unknown}: choose from {', '.join(ABILITIES)}.")

    def ref(self, source: str) -> ModelRef:
        plan = self.plan
        from_plan = {
            "tp": plan.columns or plan.rows or plan.dims or plan.placed_by_model,
            "pp": plan.blocks or plan.placed_by_model,
            "recompute": plan.blocks and "accum" in self.supports,
            "parallelize": not plan.dims and not plan.placed_by_model,
            "shardlayer": not plan.placed_by_model,
        }
        abilities = {name for name, holds in from_plan.items() if holds}
        abilities |= {"loader", "relayout"}  # if its baseline shows otherwise, those cases skip
        ruled_out = SETS_OPTIMIZER * bool(self.optimizer) + SETS_SCALER * bool(self.scaler)
        return ModelRef(
            self.name, source, frozenset({*abilities, *self.supports}), ruled_out=ruled_out
        )


def matches(name: str, patterns: Collection[str]) -> bool:
    return any(re.fullmatch(re.escape(p).replace(r"\*", "[^.]*"), name) for p in patterns)
