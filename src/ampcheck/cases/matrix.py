"""Which cases each tier runs, and about what each costs."""

import functools
import itertools
from collections.abc import Iterable, Iterator
from pathlib import Path

from ampcheck.cases.case import FEATURES, SCHEDULES, Case, parse_case
from ampcheck.cases.model_refs import MODELS, ModelRef
from ampcheck.cases.support import refusal

PR_TIER_FILE = Path(__file__).with_name("pr_tier.txt")
LAYOUT_KINDS = ("dp2", "tp2", "tp2-sp", "pp2", "dp2-zero1", "dp2-zero2", "dp2-zero3")
LAYOUTS = (*LAYOUT_KINDS, "dp2-tp2", "dp2-pp2", "tp2-pp2", "dp2-tp2-pp2")
PRECISIONS = (
    "fp32",
    *(f"{half}-{level}" for half in ("fp16", "bf16") for level in ("O1", "O2", "O2-mastergrad")),
)
STATIC_LAYOUTS = ("dp2", "tp2", "pp2", "dp2-zero1", "dp2-tp2", "dp2-accum")
BUG_PROBES = frozenset(
    {"resave", "onedict", "peek", "nested", "biggrad", "unscale", "submesh", "contracts"}
) | {"legacylinear"}
"""Words that each reach one known bug, which a few cases show as well as many."""

_WIDE_LAYOUTS = ("dp4", "tp4", "pp4", "dp4-zero2", "dp2-tp2-sp-zero1", "dp2-pp2-zero1")
# What a user's model gets beyond the plain matrix, so that every check has work to do.
_FEATURE_CASES = (
    "fp16-O1-overflow",
    "fp16-O2-clip-release",
    "bf16-O2-mastergrad-accum-repeat",
    "bf16-O2-tinylr-recompute",
    "bf16-O2-resume",
)


@functools.cache
def tier(name: str) -> list[Case]:
    lines = (line.partition("#")[0].strip() for line in PR_TIER_FILE.read_text().splitlines())
    chosen = [parse_case(line) for line in lines if line]
    return chosen if name == "pr" else list(dict.fromkeys([*chosen, *_nightly_cases()]))


def for_model(model: ModelRef, tier_name: str = "pr") -> list[Case]:
    feature_layouts = LAYOUT_KINDS if tier_name == "full" else ("dp2", "tp2", "pp2")
    names = [*itertools.product(LAYOUTS, PRECISIONS)]
    names += itertools.product(feature_layouts, _FEATURE_CASES)
    return list(supported((f"{model.name}-{a}-{b}" for a, b in names), {model.name: model}))


def supported(names: Iterable[str], models: dict[str, ModelRef] = MODELS) -> Iterator[Case]:
    cases = (parse_case(name, models) for name in names)
    return (case for case in cases if not refusal(case, models[case.model]))


def _nightly_cases() -> Iterator[Case]:
    yield from supported(map("-".join, itertools.product(("mlp", "llama"), LAYOUTS, PRECISIONS)))
    yield from supported(
        map("-".join, itertools.product(["mlp-static"], STATIC_LAYOUTS, PRECISIONS))
    )
    yield from supported(["llama-dp4-tp2-pp2-bf16-O2"])
    # The rest take the precisions in turn. Each feature stands alone here, unlike in the pr tier.
    others = [model for model in MODELS if model not in ("mlp", "llama")]
    subjects = [f"{model}-{layout}" for model in others for layout in LAYOUTS]
    subjects += [f"llama-{layout}" for layout in _WIDE_LAYOUTS]
    for word in FEATURES:
        model = {"tied": "llama", "submesh": "moe"}.get(word, "mlp")
        extra = "-pp2" if word in SCHEDULES else "-clip" if word == "biggrad" else ""
        subjects += [f"{model}-{layout}-{word}{extra}" for layout in LAYOUT_KINDS]
    for turn, subject in enumerate(subjects):
        start = (turn + turn // len(PRECISIONS)) % len(PRECISIONS)
        precisions = PRECISIONS[start:] + PRECISIONS[:start]
        yield from itertools.islice(supported(f"{subject}-{one}" for one in precisions), 1)


def topic(case: Case) -> str:
    """Which test of the suite runs it."""
    if case.schedule:
        return "schedule"
    special = (word for word in ("static", "resume") if case.has(word))
    return next(special, "features" if case.features else "plain")


def cost(case: Case) -> float:
    """Processor time, where an MLP's plain training on one rank is about 1."""
    runs = 1 + sum(case.has(word) for word in ("repeat", "recompute", "resume", "dropout"))
    runs += 4 * case.has("static")
    per_run = case.ranks * (1 + (case.micro_batches - 1) / 2)
    return (1 if case.model in ("mlp", "conv3d") else 2.5) * (0.7 + runs * per_run)
