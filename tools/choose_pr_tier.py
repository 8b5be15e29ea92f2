"""Brings the tiers up to date with the tests, the models and the features.

It indexes the cases that tests/auto_parallel lists, and then adds to the pr tier until every
feature runs in every precision and kind of layout. Cases that are there stay, so names keep their
history. With --check it only says what is out of date.
"""

import argparse
import functools
import itertools
import math
import random
import runpy
from collections.abc import Iterable
from pathlib import Path

from ampcheck.cases.case import Case
from ampcheck.cases.features import FEATURES, SCHEDULES
from ampcheck.cases.matrix import (
    CHOSEN_FILE,
    LAYOUT_KINDS,
    LISTED_FILE,
    PRECISIONS,
    cost,
    supported,
    tier,
)
from ampcheck.cases.model_refs import MODELS, RARE_MODELS
from ampcheck.cases.support import checked_case
from ampcheck.files import write_atomically
from ampcheck.known_bugs import is_spoiled

Pair = tuple[str, str]  # a model or feature, and a precision or kind of layout
SUITE = Path(__file__).parents[1] / "tests" / "auto_parallel"
COMMON_FEATURES = [word for word, feature in FEATURES.items() if not feature.is_rare]
MAX_FEATURES = 5
# Features not to combine: the gradients would barely change, or no comparison would be bit-exact.
WEAK_PAIRS = [{"tinylr", word} for word in ("resume", "static", *SCHEDULES)]
WEAK_PAIRS += [
    {"dropout", word} for word in ("loader", "parallelize", "shardlayer", "lazy", "tied")
]


# A known bug that ruins the training leaves the case's other words untested.
hidden_by_bug = functools.cache(is_spoiled)


def covered_pairs(case: Case) -> set[Pair]:
    kinds = {"tp2-sp" if case.sp else "tp2"} if case.tp > 1 else set()
    kinds |= {f"dp2-zero{case.zero}" if case.zero else "dp2"} if case.dp > 1 else set()
    kinds |= {"pp2"} if case.pp > 1 else set()
    return set(itertools.product({case.model, *case.features}, {case.precision, *kinds}))


def minimal_cases(subject: str) -> list[Case]:
    """Return the cases that have this model or feature, and no feature that it does not need."""
    starts = {str(word): f"{feature.sweep_base}-{word}" for word, feature in FEATURES.items()}
    start = starts.get(subject, subject)
    names = (f"{start}-{a}-{b}" for a, b in itertools.product(LAYOUT_KINDS, PRECISIONS))
    return [case for case in supported(names) if not hidden_by_bug(case)]


def missing_pairs(cases: Iterable[Case]) -> set[Pair]:
    wanted = {
        pair
        for subject in (*(MODELS.keys() - RARE_MODELS), *COMMON_FEATURES)
        for case in minimal_cases(subject)
        for pair in covered_pairs(case)
        if pair[0] == subject
    }
    return wanted.difference(*(covered_pairs(case) for case in cases if not hidden_by_bug(case)))


def best_case(missing: set[Pair], rng: random.Random) -> Case:
    """Start from the subject that lacks the most pairs, and add features while that pays."""

    def gain_per_cost(case: Case) -> float:
        return len(covered_pairs(case) & missing) / math.sqrt(cost(case))

    subjects = sorted({subject for subject, _ in missing})
    subject = max(
        subjects, key=lambda s: (sum(s == name for name, _ in missing), cost(minimal_cases(s)[0]))
    )
    starts = minimal_cases(subject)
    rng.shuffle(starts)
    starts.sort(key=gain_per_cost, reverse=True)
    grown = []
    for case in starts[:6]:
        while len(case.features) < MAX_FEATURES:
            names = [f"{case}-{word}" for word in subjects if word in FEATURES]
            wider = [
                other
                for other in supported(names)
                if not hidden_by_bug(other) and not any(w <= other.features for w in WEAK_PAIRS)
            ]
            if gain_per_cost(best := max([case, *wider], key=gain_per_cost)) <= gain_per_cost(case):
                break
            case = best
        grown.append(case)
    return max(grown, key=gain_per_cost)


def index() -> str:
    """Return the text of LISTED_FILE."""
    lines = ["# Written by tools/choose_pr_tier.py from tests/auto_parallel: add cases there."]
    for file in sorted(SUITE.glob("test_*.py")):
        tests = runpy.run_path(str(file)).values()
        marks = [mark for test in tests for mark in getattr(test, "pytestmark", ())]
        lines += [
            f"{first_tier} {checked_case(name)}"
            for mark in marks
            if mark.name == "amp" and "model" not in mark.kwargs
            for first_tier, key in (("pr", "cases"), ("full", "nightly"))
            for name in mark.kwargs.get(key, ())
        ]
    return "".join(f"{line}\n" for line in lines)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--check", action="store_true")
    if parser.parse_args().check:
        gaps = [
            f"{subject} never runs in {other}"
            for subject, other in sorted(missing_pairs(tier("pr")))
        ]
        if index() != LISTED_FILE.read_text():
            gaps.append(f"{LISTED_FILE.name} is out of date")
        print(*gaps, "Run tools/choose_pr_tier.py." if gaps else "Up to date.", sep="\n")
        return int(bool(gaps))
    write_atomically(LISTED_FILE, index())
    missing, added, rng = missing_pairs(tier("pr")), [], random.Random(0)
    while missing:
        added.append(best_case(missing, rng))
        missing -= covered_pairs(added[-1])
    lines = "".join(f"{name}\n" for name in sorted(map(str, added)))
    write_atomically(CHOSEN_FILE, CHOSEN_FILE.read_text() + lines)
    print(f"added {len(added)} cases, of cost {sum(map(cost, added)):.0f}")
    return 0


if __name__ == "__main__":
    raise SystemExit(main())
