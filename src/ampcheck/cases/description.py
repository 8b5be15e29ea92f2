"""What checks and known bugs know of a run, whether it is a case or a user's script."""

import difflib
import math
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import TypeVar

from ampcheck.cases.axes import AXES, CP, DP, PP, TP, Axis
from ampcheck.cases.features import FEATURES, SCHEDULES, Word
from ampcheck.errors import UsageError

OBSERVABLE_TRAITS = (
    *("convolution", "rnn", "biased_linear", "fp32_norm"),
    *("frozen_parameters", "scalar_parameter"),
)
_Run = TypeVar("_Run", bound="RunDescription")


@dataclass(frozen=True)
class RunDescription:
    """A run's model, layout, precision and features."""

    model: str
    dp: int = 1
    tp: int = 1
    pp: int = 1
    sp: bool = False
    zero: int = 0
    dtype: str = "fp32"
    level: str | None = None
    mastergrad: bool = False
    cp: int = field(default=1, kw_only=True)
    features: frozenset[Word] = frozenset()
    observed_traits: frozenset[str] | None = field(default=None, kw_only=True, repr=False)
    """Those of `OBSERVABLE_TRAITS` that a user's model has. None until its layers are seen."""

    def __post_init__(self) -> None:
        _check_spelling(self.features)

    def degree(self, axis: Axis) -> int:
        return int(getattr(self, axis.word))

    @property
    def mesh_shape(self) -> dict[str, int]:
        """The degree of each axis by its Paddle name, outermost first, in PaddleNLP's order."""
        return {axis.mesh_name: self.degree(axis) for axis in (PP, *self.stage_axes)}

    @property
    def stage_axes(self) -> tuple[Axis, ...]:
        """The axes of one pipeline stage's mesh, in the order of a tensor's placements."""
        return (DP, TP, CP) if self.cp > 1 else (DP, TP)

    @property
    def ranks(self) -> int:
        return math.prod(map(self.degree, AXES))

    @property
    def layout(self) -> str:
        words = [f"{axis.word}{self.degree(axis)}" for axis in AXES if self.degree(axis) > 1]
        return "-".join(words + ["sp"] * self.sp + [f"zero{self.zero}"] * bool(self.zero))

    @property
    def precision(self) -> str:
        return "-".join(filter(None, [self.dtype, self.level, "mastergrad" * self.mastergrad]))

    @property
    def feature_words(self) -> list[str]:
        return [word for word in FEATURES if word in self.features]

    @property
    def schedule(self) -> Word | None:
        return min(self.features & SCHEDULES, default=None)

    @property
    def micro_batches(self) -> int:
        return 4 if self.has("accum") or self.schedule else 1

    def has(self, *words: Word) -> bool:
        """Return whether the run has any of these features."""
        _check_spelling(words)
        return not self.features.isdisjoint(words)

    def without(self: _Run, *words: Word) -> _Run:
        """Remove these features and those that imply them. A removed schedule leaves `accum`."""
        _check_spelling(words)
        rest = self.features.difference(words)
        kept = {word for word in rest if set(FEATURES[word].implies).isdisjoint(words)}
        if self.schedule and not kept & SCHEDULES:
            kept = {word for word in kept if not FEATURES[word].needs_schedule} | {"accum"}
        return replace(self, features=frozenset(kept))


@dataclass(frozen=True)
class ScriptRun(RunDescription):
    """The training of one optimizer in a user's script, as the ranks observed it."""

    model: str = "script"
    backward_passes: int = 1
    """The most that any step had."""

    @property
    def micro_batches(self) -> int:
        return self.backward_passes


def _check_spelling(words: Iterable[str]) -> None:
    for word in words:
        if word not in FEATURES:
            nearest = difflib.get_close_matches(word, list(FEATURES), n=1, cutoff=0)[0]
            raise UsageError(f"{word!r} is not a feature. Did you mean {nearest!r}?")
