"""Draws valid cases that no tier lists, and shrinks a case to the fewest words that still fail."""

import itertools
import random
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace

from ampcheck.cases import matrix
from ampcheck.cases.case import Case, parse_case
from ampcheck.cases.features import FEATURES
from ampcheck.cases.model_refs import MODELS, ModelRef
from ampcheck.cases.support import refusal

_LAYOUTS = (
    *("", *matrix.LAYOUTS, *matrix.WIDE_LAYOUTS),
    *("cp2", "dp2-cp2", "tp2-cp2", "tp2-pp2-sp", "dp2-tp2-sp", "dp2-tp2-zero1", "dp2-tp2-zero2"),
    *("dp4-zero1", "dp4-zero3", "dp2-pp2-zero2", "dp2-pp2-zero3"),
)
_MAX_FEATURES = 5
_CANDIDATES = 6
"""Each draw is the best of this many random cases."""
_ATTEMPTS = 2000
"""A feature is dropped after this many random cases without a usable one."""


def triples(case: Case) -> set[tuple[str, ...]]:
    return set(itertools.combinations(case.name.split("-"), 3))


def draw(
    models: Mapping[str, ModelRef],
    listed: Iterable[Case],
    seed: int,
    is_usable: Callable[[Case], bool],
) -> Iterator[Case]:
    """Yield unlisted cases, each once. Prefer many new triples of words, for the cost.

    The features take turns to be in the case. Otherwise the costly ones would never be drawn.
    """
    rng, seen = random.Random(seed), set(listed)
    met = {triple for case in seen for triple in triples(case)}
    turns = deque(rng.sample(list(FEATURES), len(FEATURES)))
    while turns:
        word = turns.popleft()
        attempts = (_random_case(models, word, rng) for _ in range(_ATTEMPTS))
        usable = (case for case in attempts if case and case not in seen and is_usable(case))
        if candidates := list(itertools.islice(usable, _CANDIDATES)):
            case = max(candidates, key=lambda case: len(triples(case) - met) / matrix.cost(case))
            seen.add(case)
            met |= triples(case)
            turns.append(word)
            yield case


def _random_case(models: Mapping[str, ModelRef], word: str, rng: random.Random) -> Case | None:
    """Return a valid case with this feature, or None if the random choices rule it out."""
    parts = (rng.choice(choices) for choices in (list(models), _LAYOUTS, matrix.PRECISIONS))
    name, others = "-".join([*parts, word]), rng.sample(list(FEATURES), len(FEATURES))
    # Some features are valid only together with another.
    case = next(matrix.supported([name, f"{name}-{others[0]}"], models), None)
    count = rng.randint(1, _MAX_FEATURES)
    for other in others:
        if case and len(case.features) < count:
            case = next(matrix.supported([f"{case}-{other}"], models), case)
    return case


def shrink(case: Case, models: Mapping[str, ModelRef], fails: Callable[[Case], bool]) -> Case:
    """Return a case that fails too, and that no longer does if any one of its words is dropped."""
    tried = {case}
    while True:
        for simpler in _simpler_cases(case, models):
            if simpler not in tried and not refusal(simpler, models[simpler.model]):
                tried.add(simpler)
                if fails(simpler):
                    case = simpler
                    break
        else:
            return case


def _simpler_cases(case: Case, models: Mapping[str, ModelRef]) -> Iterator[Case]:
    """Yield the largest steps first, since they make every later run cheaper."""
    if models is MODELS:
        yield replace(case, model="mlp")
    yield from (case.on_one_rank(), case.in_fp32())
    yield from (case.without(word).with_what_can_run() for word in sorted(case.features))
    model, *words = case.name.split("-")
    for index, word in enumerate(words):
        for shorter in ("", word.replace("4", "2") if word not in FEATURES else ""):
            yield parse_case(
                "-".join([model, *words[:index], shorter, *words[index + 1 :]]), models
            )
