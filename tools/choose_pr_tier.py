"""Extends the pr tier until every feature meets every precision and every kind of layout.

Cases that are there stay, so names keep their history. With --check it only lists what is unmet.
"""

import argparse
import functools
import itertools
import math
import random
from collections.abc import Iterable

from ampcheck.cases.case import FEATURES, SCHEDULES, Case
from ampcheck.cases.matrix import (
    BUG_PROBES,
    LAYOUT_KINDS,
    PR_TIER_FILE,
    PRECISIONS,
    cost,
    supported,
    tier,
)
from ampcheck.cases.model_refs import MODELS
from ampcheck.files import write_atomically
from ampcheck.known_bugs import is_spoiled

Meeting = tuple[str, str]
WORDS = [word for word in FEATURES if word not in BUG_PROBES]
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
    extra = "-pp2" * (subject in SCHEDULES)
    start = subject if subject in MODELS else f"{'llama' if subject == 'tied' else 'mlp'}-{subject}"
    names = (f"{start}-{a}-{b}{extra}" for a, b in itertools.product(LAYOUT_KINDS, PRECISIONS))
    return [case for case in supported(names) if not is_hidden_by_a_bug(case)]


def unmet(cases: Iterable[Case]) -> set[Meeting]:
    wanted = {
        meeting
        for subject in (*MODELS, *WORDS)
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


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--check", action="store_true")
    missing, added, rng = unmet(tier("pr")), [], random.Random(0)
    if parser.parse_args().check:
        print(*(f"{subject} never meets {other}" for subject, other in sorted(missing)), sep="\n")
        return int(bool(missing))
    while missing:
        added.append(best_case(missing, rng))
        missing -= meetings(added[-1])
    lines = "".join(f"{name}\n" for name in sorted(map(str, added)))
    write_atomically(PR_TIER_FILE, PR_TIER_FILE.read_text() + lines)
    print(f"added {len(added)} cases, of cost {sum(map(cost, added)):.0f}")
    return 0


if __name__ == "__main__":
    raise SystemExit(main())
