"""The cases of each tier, and an estimate of each case's cost."""

import functools
import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path

from ampcheck.cases.case import Case, parse_case
from ampcheck.cases.features import FEATURES, Word
from ampcheck.cases.model_refs import MODELS, RARE_MODELS, ModelRef
from ampcheck.cases.support import checked_case, refusal

LISTED_FILE = Path(__file__).with_name("listed.txt")
"""An index of the cases that the suite's tests list, so that they are known without pytest."""
CHOSEN_FILE = Path(__file__).with_name("chosen.txt")
LAYOUT_KINDS = ("dp2", "tp2", "tp2-sp", "pp2", "dp2-zero1", "dp2-zero2", "dp2-zero3")
LAYOUTS = (*LAYOUT_KINDS, "dp2-tp2", "dp2-pp2", "tp2-pp2", "dp2-tp2-pp2")
PRECISIONS = (
    "fp32",
    *(f"{half}-{level}" for half in ("fp16", "bf16") for level in ("O1", "O2", "O2-mastergrad")),
)
STATIC_LAYOUTS = ("dp2", "tp2", "pp2", "dp2-zero1", "dp2-tp2", "dp2-accum")

GRADIENT_WORDS: tuple[Word, ...] = (
    "clip", "biggrad", "accum", "ragged", "overflow", "underflow", "minimize", "unscale", "release",
    "sgd", "recompute", "excluded", "legacylinear", "tied", "1f1b", "tensorfusion", "zerooverlap",
)  # fmt: skip
"""The features that touch gradients. The full tier has each with every stage and precision."""

WIDE_LAYOUTS = ("dp4", "tp4", "pp4", "dp4-zero2", "dp2-tp2-sp-zero1", "dp2-pp2-zero1")
# Added to the plain matrix for a user's model, so that every check runs on it.
_FEATURE_CASES = (
    "fp16-O1-overflow",
    "fp16-O2-clip-release",
    "bf16-O2-mastergrad-accum-repeat",
    "bf16-O2-tinylr-recompute",
    "bf16-O2-resume",
)


@functools.cache
def tier(name: str) -> list[Case]:
    cases = [*listed(name), *map(parse_case, _lines(CHOSEN_FILE))]
    return list(dict.fromkeys(cases if name == "pr" else [*cases, *_nightly_cases()]))


def listed(tier_name: str) -> list[Case]:
    rows = (line.split() for line in _lines(LISTED_FILE))
    return [parse_case(name) for first_tier, name in rows if first_tier in ("pr", tier_name)]


def select(
    tier_name: str,
    cases: Sequence[str] | None = None,
    nightly: Sequence[str] = (),
    wanted_topic: str | None = None,
) -> list[Case]:
    """Return the built-in models' cases for one test, given the arguments of its `amp` mark."""
    if cases is not None:
        return [checked_case(name) for name in [*cases, *(nightly if tier_name == "full" else ())]]
    if wanted_topic == "unlisted":
        in_tests = set(listed(tier_name))
        return [case for case in tier(tier_name) if case not in in_tests]
    return [case for case in tier(tier_name) if topic(case) == wanted_topic]


def _lines(path: Path) -> list[str]:
    return [line for line in path.read_text().splitlines() if line and not line.startswith("#")]


def for_model(model: ModelRef, tier_name: str = "pr") -> list[Case]:
    feature_layouts = LAYOUT_KINDS if tier_name == "full" else ("dp2", "tp2", "pp2")
    names = [*itertools.product(LAYOUTS, PRECISIONS)]
    features = (
        "-".join(word for word in name.split("-") if word not in model.ruled_out)
        for name in _FEATURE_CASES
    )
    names += itertools.product(feature_layouts, features)
    return list(
        supported((f"{model.name}-{layout}-{rest}" for layout, rest in names), {model.name: model})
    )


def supported(names: Iterable[str], models: Mapping[str, ModelRef] = MODELS) -> Iterator[Case]:
    cases = (parse_case(name, models) for name in names)
    return (case for case in cases if not refusal(case, models[case.model]))


def _nightly_cases() -> Iterator[Case]:
    yield from supported(map("-".join, itertools.product(("mlp", "llama"), LAYOUTS, PRECISIONS)))
    yield from supported(
        map("-".join, itertools.product(["mlp-static"], STATIC_LAYOUTS, PRECISIONS))
    )
    yield from supported(["llama-dp4-tp2-pp2-bf16-O2"])
    for word, stage in itertools.product(GRADIENT_WORDS, (1, 2, 3)):
        stem = f"{FEATURES[word].sweep_base or 'mlp'}-{word}-dp2-zero{stage}"
        yield from supported(f"{stem}-{precision}" for precision in PRECISIONS)
    # The remaining cases cycle through the precisions. Unlike in the pr tier, each has one feature.
    others = [model for model in MODELS if model not in ("mlp", "llama", *RARE_MODELS)]
    subjects = [f"{model}-{layout}" for model in others for layout in LAYOUTS]
    subjects += [f"llama-{layout}" for layout in WIDE_LAYOUTS]
    for word, feature in FEATURES.items():
        subjects += [
            f"{feature.sweep_base}-{layout}-{word}" for layout in LAYOUT_KINDS if feature.sweep_base
        ]
    for index, subject in enumerate(subjects):
        start = (index + index // len(PRECISIONS)) % len(PRECISIONS)
        precisions = PRECISIONS[start:] + PRECISIONS[:start]
        yield from itertools.islice(
            supported(f"{subject}-{precision}" for precision in precisions), 1
        )


def topic(case: Case) -> str:
    """Return the case's topic, by which `@pytest.mark.amp(topic=...)` and `-k` select it."""
    if case.schedule:
        return "schedule"
    if case.has("static"):
        return "static"
    return "resume" if case.has("resume") else "features" if case.features else "plain"


def cost(case: Case) -> float:
    """Estimate the case's CPU time, in units of a plain one-rank run of the MLP."""
    runs = 1 + sum(FEATURES[word].extra_runs for word in case.features)
    per_run = case.ranks * (1 + (case.micro_batches - 1) / 2)
    return {"mlp": 1, "conv3d": 1, "longllama": 10}.get(case.model, 2.5) * (0.7 + runs * per_run)
