"""What to run, as frozen data, and its one name."""

import difflib
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from ampcheck.cases.model_refs import MODELS, ModelRef
from ampcheck.errors import UsageError

FEATURES = {
    "static": "a static graph, through dist.to_static",
    "parallelize": "placed by a dist.parallelize plan",
    "shardlayer": "placed by dist.shard_layer",
    "lazy": "built under LazyGuard",
    "loader": "fed by dist.shard_dataloader",
    "fthenb": "the FThenB pipeline schedule",
    "1f1b": "the 1F1B pipeline schedule",
    "vpp": "the interleaved pipeline schedule",
    "tied": "the output layer shares the embedding's weight",
    "submesh": "each expert lives on a sub-mesh",
    "sgd": "SGD in place of AdamW",
    "tinylr": "a learning rate so small that only master weights move",
    "groups": "two parameter groups, with their own learning rates and decay",
    "clip": "clipping by global norm",
    "biggrad": "gradients whose norm is in the thousands",
    "accum": "each batch in four micro-batches",
    "ragged": "rows with unequal numbers of labels",
    "dropout": "dropout",
    "recompute": "blocks are recomputed in the backward pass",
    "nonreentrant": "recompute with use_reentrant=False",
    "lists": "custom_white_list and custom_black_list",
    "excluded": "excluded_layers, and so gradients of mixed dtypes",
    "nested": "the loss under a disabled auto_cast that names the other half dtype",
    "nopromote": "auto_cast with use_promote=False",
    "legacylinear": "FLAGS_use_legacy_linear, so that a bias's gradient is partial",
    "overflow": "overflows, each on one rank",
    "underflow": "gradients that fp16 cannot hold without scaling",
    "minimize": "scaler.minimize in place of step and update",
    "unscale": "scaler.unscale_ before the step",
    "release": "clear_grad(set_to_zero=False)",
    "repeat": "run twice, which must give the same bits",
    "resume": "saved on the way, then loaded in place by new ranks",
    "setstate": "resumed through set_state_dict",
    "relayout": "resumed under another layout",
    "resave": "saved over a checkpoint of another layout",
    "onedict": "resumed from one nested state dict",
    "peek": "the optimizer's state_dict is read before the first step",
    "contracts": "small experiments with the arguments that training leaves alone",
    "ref64": "judged against float64, which measures fp32's own error too",
}
SCHEDULES = frozenset({"fthenb", "1f1b", "vpp"})
RESUME_VARIANTS = frozenset({"setstate", "relayout", "resave", "onedict"})
PADDLE_DTYPES = {"fp64": "float64", "fp32": "float32", "fp16": "float16", "bf16": "bfloat16"}

# A word that makes no sense without another brings it along.
_NEEDS = {"nonreentrant": "recompute", **dict.fromkeys(RESUME_VARIANTS, "resume")}
_DTYPES = {
    **{name: name for name in ("fp32", "fp16", "bf16")},
    **{"float32": "fp32", "float16": "fp16", "half": "fp16", "bfloat16": "bf16"},
}
_SYNONYMS = {"mg": "mastergrad", "mp": "tp", "sharding": "zero", "stage": "zero"}


@dataclass(frozen=True)
class Case:
    model: str
    dp: int = 1
    tp: int = 1
    pp: int = 1
    sp: bool = False
    zero: int = 0
    dtype: str = "fp32"
    level: str | None = None
    mastergrad: bool = False
    features: frozenset[str] = frozenset()

    @property
    def ranks(self) -> int:
        return self.dp * self.tp * self.pp

    @property
    def layout(self) -> str:
        axes = {"dp": self.dp, "tp": self.tp, "pp": self.pp}
        words = [f"{axis}{degree}" for axis, degree in axes.items() if degree > 1]
        return "-".join(words + ["sp"] * self.sp + [f"zero{self.zero}"] * bool(self.zero))

    @property
    def precision(self) -> str:
        return "-".join(filter(None, [self.dtype, self.level, "mastergrad" * self.mastergrad]))

    @property
    def feature_words(self) -> list[str]:
        return [word for word in FEATURES if word in self.features]

    @property
    def name(self) -> str:
        return "-".join(
            filter(None, [self.model, self.layout, self.precision, *self.feature_words])
        )

    @property
    def schedule(self) -> str | None:
        return min(self.features & SCHEDULES, default=None)

    @property
    def micro_batches(self) -> int:
        return 4 if self.has("accum") or self.schedule else 1

    def __str__(self) -> str:
        return self.name

    def has(self, *words: str) -> bool:
        """Whether it has any of these features."""
        return not self.features.isdisjoint(words)

    def without(self, *words: str) -> "Case":
        return replace(self, features=self.features.difference(words))

    def in_fp32(self) -> "Case":
        only_amp = ("lists", "excluded", "nested", "nopromote", "minimize", "unscale")
        case = self.without(*only_amp, "contracts", "legacylinear")
        return replace(case, dtype="fp32", level=None, mastergrad=False)

    def on_one_rank(self) -> "Case":
        placing = ("parallelize", "shardlayer", "lazy", "loader", "submesh", "relayout", "static")
        features = self.without(*placing, *SCHEDULES).features
        features |= {"accum"} if self.schedule else set()
        return replace(self, dp=1, tp=1, pp=1, sp=False, zero=0, features=features)


def parse_dtype(text: str) -> str:
    if text.lower() not in _DTYPES:
        raise UsageError(f"dtype={text!r} is unknown: choose fp32, fp16 or bf16.")
    return _DTYPES[text.lower()]


def parse_case(text: str, models: Mapping[str, ModelRef] = MODELS) -> Case:
    """Read a name in any letter case and word order. `support.refusal` says whether it can run."""
    spelled = re.sub("master[-_ ]?grad", "mastergrad", text.lower())
    words = [word for word in re.split(r"[-_\s,]+", spelled) if word]
    if unknown := [word for word in words if _meaning(word, models) is None]:
        raise UsageError(
            f"{text!r} is not a case: {unknown[0]!r} is unknown. {_suggest(words, models)}"
        )
    fields: dict[str, Any] = {}
    features = set()
    for word in words:
        key, value = _meaning(word, models) or ("", "")
        if key == "feature":
            features |= {value, _NEEDS.get(value, value)}
        elif fields.setdefault(key, value) != value:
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
    return Case(**fields, features=frozenset(features - models[fields["model"]].always))


def _meaning(word: str, models: Mapping[str, ModelRef]) -> tuple[str, Any] | None:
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
    stem, number = _SYNONYMS.get(parts[1], parts[1]), parts[2]
    if stem in ("sp", "mastergrad") and not number:
        return stem, True
    if number and (stem in ("dp", "tp", "pp") or (stem == "zero" and int(number) <= 3)):
        return stem, int(number)
    return None


def _suggest(words: list[str], models: Mapping[str, ModelRef]) -> str:
    vocabulary = [*models, *FEATURES, *_DTYPES, "o1", "o2", "sp", "mastergrad"]
    vocabulary += ["dp2", "tp2", "pp2", "zero1", "zero2", "zero3"]
    known = [word for word in words if _meaning(word, models)]
    taken = {(_meaning(word, models) or ("",))[0] for word in known} - {"feature"}
    free = [word for word in vocabulary if (_meaning(word, models) or ("",))[0] not in taken]
    for word in words:
        if not _meaning(word, models):
            known += difflib.get_close_matches(word.replace("0", "o"), free, n=1, cutoff=0.45)
    if not any(word in models for word in known):
        known.append(next(iter(models)))
    try:
        nearest = f"Did you mean {parse_case('-'.join(known), models)}? "
    except UsageError:
        nearest = ""
    return f"{nearest}`ampcheck list --words` explains every word."
