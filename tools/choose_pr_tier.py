"""Brings the tiers up to date with the tests, the models and the features.

It indexes the cases that tests/auto_parallel lists, and then adds to the pr tier until every
feature meets every precision and kind of layout. Cases that are there stay, so names keep their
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

Meeting = tuple[str, str]
SUITE = Path(__file__).parents[1] / "tests" / "auto_parallel"
WORDS = [word for word, feature in FEATURES.items() if not feature.is_rare]
MOST_WORDS = 5
# The first makes the gradients all but constant, and the others give up a bit-exact comparison.
WEAKENING = [{"tinylr", word} for word in ("resume", "static", *SCHEDULES)]
WEAKENING += [{"dropout", word} for word in ("loader", "parallelize", "shardlayer", "lazy", "tied")]


# A known bug that ruins the training leaves the case's other words untested.
is_hidden_by_a_bug = functools.cache(is_spoiled)


def meetings(case: Case) -> set[Meeting]:
    kinds = {"tp2-sp" if case.sp else "tp2"} if case.tp > 1 else set()
    kinds |= {f"dp2-zero{case.zero}" if case.zero else "dp2"} if case.dp > 1 else set()
    kinds |= {"pp2"} if case.pp > 1 else set()
    return set(itertools.product({case.model, *case.features}, {case.precision, *kinds}))


def alone(subject: str) -> list[Case]:
    """Every case that has this model or word, and nothing that it does not need."""
    starts = {str(word): f"{feature.host}-{word}" for word, feature in FEATURES.items()}
    start = starts.get(subject, subject)
    names = (f"{start}-{a}-{b}" for a, b in itertools.product(LAYOUT_KINDS, PRECISIONS))
    return [case for case in supported(names) if not is_hidden_by_a_bug(case)]


def unmet(cases: Iterable[Case]) -> set[Meeting]:
    wanted = {
        meeting
        for subject in (*(MODELS.keys() - RARE_MODELS), *WORDS)
        for case in alone(subject)
        for meeting in meetings(case)
        if meeting[0] == subject
    }
    return wanted.difference(*(meetings(case) for case in cases if not is_hidden_by_a_bug(case)))


def best_case(missing: set[Meeting], rng: random.Random) -> Case:
    def worth(case: Case) -> float:
        return len(meetings(case) & missing) / math.sqrt(cost(case))

    subjects = sorted({subject for subject, _ in missing})
    subject = max(subjects, key=lambda s: (sum(s == one for one, _ in missing), cost(alone(s)[0])))
    starts = alone(subject)
    rng.shuffle(starts)
    starts.sort(key=worth, reverse=True)
    grown = []
    for case in starts[:6]:
        while len(case.features) < MOST_WORDS:
            names = [f"{case}-{word}" for word in subjects if word in FEATURES]
            wider = [
                one
                for one in supported(names)
                if not is_hidden_by_a_bug(one) and not any(w <= one.features for w in WEAKENING)
            ]
            if worth(best := max([case, *wider], key=worth)) <= worth(case):
                break
            case = best
        grown.append(case)
    return max(grown, key=worth)


def index() -> str:
    """The text of LISTED_FILE."""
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
        gaps = [f"{subject} never meets {other}" for subject, other in sorted(unmet(tier("pr")))]
        gaps += [f"{LISTED_FILE.name} is out of date"] * (index() != LISTED_FILE.read_text())
        print(*gaps, "Run tools/choose_pr_tier.py." if gaps else "Up to date.", sep="\n")
        return int(bool(gaps))
    write_atomically(LISTED_FILE, index())
    missing, added, rng = unmet(tier("pr")), [], random.Random(0)
    while missing:
        added.append(best_case(missing, rng))
        missing -= meetings(added[-1])
    lines = "".join(f"{name}\n" for name in sorted(map(str, added)))
    write_atomically(CHOSEN_FILE, CHOSEN_FILE.read_text() + lines)
    print(f"added {len(added)} cases, of cost {sum(map(cost, added)):.0f}")
    return 0


if __name__ == "__main__":
    raise SystemExit(main())
