"""A test case, its canonical name, and the parser of names."""

import difflib
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace

from ampcheck.cases.axes import AXES
from ampcheck.cases.description import RunDescription
from ampcheck.cases.features import FEATURES, SCHEDULES, Word
from ampcheck.cases.model_refs import MODELS, ModelRef
from ampcheck.cases.terms import Requirement, Twin
from ampcheck.errors import UsageError

_DTYPES = {
    **{name: name for name in ("fp32", "fp16", "bf16")},
    **{"float32": "fp32", "float16": "fp16", "half": "fp16", "bfloat16": "bf16"},
}
ALIASES = {
    **{axis.mesh_name: axis.word for axis in AXES if axis.mesh_name != axis.word},
    **{"mg": "mastergrad", "sharding": "zero", "stage": "zero"},
    **{alias: name for alias, name in _DTYPES.items() if alias != name},
}
"""Other spellings of a word, or of the part of it before the number."""

MEANINGS = {
    **{axis.word: f"{axis.meaning}, with its degree: {axis.word}2" for axis in AXES},
    "sp": "sequence parallelism, over the tensor-parallel ranks",
    "zero": "sharding over the data-parallel ranks, with its stage: zero1, zero2 or zero3",
    "fp32": "no AMP, which tests the layout alone",
    "fp16": "AMP in float16, with dynamic loss scaling",
    "bf16": "AMP in bfloat16",
    "O1": "the AMP level at which the weights stay in fp32",
    "O2": "the AMP level at which the weights are half, with fp32 master weights",
    "mastergrad": "fp32 master gradients, at O2",
    **{str(word): feature.meaning for word, feature in FEATURES.items()},
}
"""The explanation of each word in a case's name, other than model names and numbers."""


@dataclass(frozen=True)
class Case(RunDescription):
    """A run that the suite trains by itself, and that has a name."""

    @property
    def name(self) -> str:
        return "-".join(
            filter(None, [self.model, self.layout, self.precision, *self.feature_words])
        )

    @property
    def gpu_only(self) -> str:
        """The reason why it cannot run on CPU ranks, or ""."""
        return max((FEATURES[word].gpu_only for word in self.features), default="")

    @property
    def hides_micro_batches(self) -> bool:
        return any(FEATURES[word].hides_micro_batches for word in self.features)

    @property
    def chunks(self) -> int:
        """The number of parts into which the pipeline cuts the model."""
        return self.pp * (2 if self.has("vpp", "zbvpp") else 1)

    def __str__(self) -> str:
        return self.name

    def unmet_needs(self, word: Word) -> list[Requirement]:
        feature = FEATURES[word]
        needs = feature.needs + (() if self.has("static") else feature.dygraph_needs)
        return [need for need in needs if not need.holds(self)]

    def marks(self) -> dict[Word, tuple[str, ...]]:
        """For each feature that Paddle could ignore, return the marks that prove that it ran."""
        marks = {word: FEATURES[word].marks for word in sorted(self.features)}
        if self.has("static") and self.has("recompute"):
            marks["recompute"] = ("recomputed ops",)
        return {word: signs for word, signs in marks.items() if signs}

    def twins(self) -> dict[Twin, "Case"]:
        """Return the twin runs that this case is compared with, besides the fp32 baseline."""
        features = {word: feature for word, feature in FEATURES.items() if word in self.features}
        cancelled = {feature.cancels for feature in features.values()}
        named = (feature.twin for feature in features.values())
        return {twin: self._as_twin(twin) for twin in named if twin and twin not in cancelled}

    def rounds_unlike(self, twin: Twin) -> bool:
        """Return whether this case and its twin round at different points."""
        return twin.rounds_differently or any(
            FEATURES[word].rounds_unlike == twin for word in self.features
        )

    def _as_twin(self, twin: Twin) -> "Case":
        if twin.lowers_stage:
            return replace(self, zero=self.zero - 1)  # stage 0 keeps `memory` too
        case = self.without(*(word for word in self.features if FEATURES[word].twin == twin))
        if self.has("ring") and self.tp > 1 and not case.has("ring"):
            return replace(case, cp=1)  # Paddle's all-to-all backend raises with tp
        if self.has("static") and not case.has("static"):
            return case.without(*(word for word in case.features if FEATURES[word].dygraph_needs))
        return case

    def in_fp32(self) -> "Case":
        return replace(self, dtype="fp32", level=None, mastergrad=False).with_what_can_run()

    def on_one_rank(self) -> "Case":
        case = Case(self.model, dtype=self.dtype, level=self.level, mastergrad=self.mastergrad)
        return replace(case, features=self.features).with_what_can_run()

    def with_what_can_run(self) -> "Case":
        """Return this case without the features whose requirements it does not meet."""
        return self.without(*filter(self.unmet_needs, self.features))


def parse_dtype(text: str) -> str:
    if text.lower() not in _DTYPES:
        raise UsageError(f"dtype={text!r} is unknown: choose fp32, fp16 or bf16.")
    return _DTYPES[text.lower()]


def parse_case(text: str, models: Mapping[str, ModelRef] = MODELS) -> Case:
    """Parse a name in any letter case and word order. `support.refusal` checks that it can run."""
    normalized = re.sub("master[-_ ]?grad", "mastergrad", text.lower())
    words = [word for word in re.split(r"[-_\s,]+", normalized) if word]
    if "contracts" in words:
        raise UsageError(
            f"{text!r} is not a case. Run contracts with `ampcheck test -k contracts`."
        )
    if unknown := [word for word in words if _parse_word(word, models) is None]:
        raise UsageError(
            f"{text!r} is not a case: {unknown[0]!r} is unknown. {_suggest(words, models)}"
        )
    features = {word for word in FEATURES if word in words and word not in models}
    features.update(*(FEATURES[word].implies for word in features))
    fields: dict[str, str | int] = {}
    for key, value in filter(None, (_parse_word(word, models) for word in words)):
        if key != "feature" and fields.setdefault(key, value) != value:
            raise UsageError(f"{text!r} gives {key} twice, as {fields[key]} and {value}: keep one.")
    if "model" not in fields:
        raise UsageError(
            f"{text!r} names no model. Did you mean {'-'.join([next(iter(models)), *words])}? "
            f"The models are {', '.join(models)}."
        )
    if fields.get("dtype", "fp32") != "fp32":
        fields.setdefault("level", "O2" if fields.get("mastergrad") else "O1")
    if features & SCHEDULES:
        features.discard("accum")
    named = frozenset(features.difference(models[str(fields["model"])].always))
    return Case(**fields, features=named)  # type: ignore[arg-type]


def _parse_word(word: str, models: Mapping[str, ModelRef]) -> tuple[str, str | int] | None:
    """Return the field that a word of a name sets, and its value. None if the word is unknown."""
    if word in models:
        return "model", word
    if word in FEATURES:
        return "feature", word
    if word in _DTYPES:
        return "dtype", _DTYPES[word]
    if word in ("o1", "o2"):
        return "level", word.upper()
    if not (parts := re.fullmatch("([a-z]+)([1-9][0-9]{0,8})?", word)):
        return None
    stem, number = ALIASES.get(parts[1], parts[1]), parts[2]
    if stem in ("sp", "mastergrad") and not number:
        return stem, True
    if number and (stem in (axis.word for axis in AXES) or (stem == "zero" and int(number) <= 3)):
        return stem, int(number)
    return None


def _suggest(words: list[str], models: Mapping[str, ModelRef]) -> str:
    vocabulary = [*models, *FEATURES, *_DTYPES, "o1", "o2", "sp", "mastergrad"]
    vocabulary += [*(f"{axis.word}2" for axis in AXES), "zero1", "zero2", "zero3"]
    known = [word for word in words if _parse_word(word, models)]
    taken = {(_parse_word(word, models) or ("",))[0] for word in known} - {"feature"}
    free = [word for word in vocabulary if (_parse_word(word, models) or ("",))[0] not in taken]
    for word in words:
        if not _parse_word(word, models):
            known += difflib.get_close_matches(word.replace("0", "o"), free, n=1, cutoff=0.45)
    if not any(word in models for word in known):
        known.append(next(iter(models)))
    try:
        nearest = f"Did you mean {parse_case('-'.join(known), models)}? "
    except UsageError:
        nearest = ""
    return f"{nearest}`ampcheck list --words` explains every word."
