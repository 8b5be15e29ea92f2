"""What checks and known bugs know of a run, whether it is a case or a user's script."""

import difflib
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import TypeVar

from ampcheck.cases.axes import Configuration
from ampcheck.cases.features import FEATURES, SCHEDULES, Word
from ampcheck.errors import UsageError

OBSERVABLE_TRAITS = (
    *("convolution", "rnn", "biased_linear", "fp32_norm"),
    *("frozen_parameters", "one_row_parameter", "scalar_parameter"),
)
_Run = TypeVar("_Run", bound="RunDescription")


@dataclass(frozen=True)
class RunDescription(Configuration):
    """A run's model, layout, precision and features."""

    features: frozenset[Word] = frozenset()
    observed_traits: frozenset[str] | None = field(default=None, kw_only=True, repr=False)
    """Those of `OBSERVABLE_TRAITS` that a user's model has. None until its layers are seen."""

    def __post_init__(self) -> None:
        _check_spelling(self.features)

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
        kept = {word for word in rest if set(FEATURES[word].brings).isdisjoint(words)}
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
