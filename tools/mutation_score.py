"""Draws mutants of Paddle's AMP and auto-parallel Python, and runs the gate's tests on each.

Each result is stored at once, so the same command continues a run that was stopped. With a higher
--limit, it also tries the mutants that timed out again.
"""

import argparse
import collections
import contextlib
import hashlib
import json
import os
import random
import signal
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

import msgspec

from ampcheck.cli import exit_status
from ampcheck.errors import UsageError
from ampcheck.files import write_atomically
from ampcheck.gate import reach, selection
from ampcheck.gate.mutants import Mutant, mutants_of
from ampcheck.gate.mutating import HeadRun, judge_mutant
from ampcheck.gate.suite import BaseRunner, SuiteConfig
from ampcheck.gate.trees import Tree
from ampcheck.launch import paddle_build
from ampcheck.launch.choice import choose_gpus
from ampcheck.launch.lines import Lines
from ampcheck.options import add_options
from ampcheck.own_suite import suite_folder
from ampcheck.settings import load_settings
from ampcheck.text import notify

FILES = (
    "amp/auto_cast.py",
    "amp/grad_scaler.py",
    "distributed/auto_parallel/api.py",
    "distributed/auto_parallel/intermediate/*.py",
    "distributed/auto_parallel/pipelining/*.py",
    "distributed/fleet/recompute/recompute.py",
    "distributed/flex_checkpoint/dcp/load_state_dict.py",
    "distributed/flex_checkpoint/dcp/save_state_dict.py",
    "nn/clip.py",
    "optimizer/adamw.py",
    "optimizer/optimizer.py",
    "optimizer/sgd.py",
)
OUTCOMES = ("red", "survived", "timed out", "unreached", "inconclusive")
_LONGEST_LIMIT = 24 * 3600


class Result(msgspec.Struct):
    path: str
    function: str
    line: int
    edit: str
    outcome: str
    caught_by: str
    seconds: float


class Score(msgspec.Struct):
    setup: str
    """A hash of the mutants and the suite, so that two experiments are never mixed."""
    results: list[Result]
    version: int = 1


def shuffled_mutants(package: Path, patterns: Sequence[str], seed: int) -> list[Mutant]:
    mutants: list[Mutant] = []
    for pattern in patterns:
        is_inside = not Path(pattern).is_absolute() and ".." not in Path(pattern).parts
        files = sorted(package.glob(pattern)) if is_inside and pattern.endswith(".py") else []
        if not files:
            raise UsageError(f"{pattern} names no Python file in {package}. Correct --files.")
        for file in files:
            mutants += mutants_of(str(file.relative_to(package)), file.read_bytes())
    mutants = list(dict.fromkeys(mutants))
    random.Random(seed).shuffle(mutants)
    return mutants


class _OutOfTime(BaseException):
    """It is no Exception, so that nothing on the way catches it."""


@contextlib.contextmanager
def time_limit(seconds: float) -> Iterator[None]:
    """Leave the block once the time is over."""

    def give_up(*_: object) -> None:
        raise _OutOfTime

    before = signal.signal(signal.SIGALRM, give_up)
    signal.setitimer(signal.ITIMER_REAL, seconds)
    try:
        with contextlib.suppress(_OutOfTime):
            yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, before)


def judge(mutant: Mutant, tiers: Sequence[HeadRun], imported: Lines, limit: float) -> Result:
    """Select as `ampcheck pr -x` does: only a thinly tested edit gets the tests of a later tier."""
    started, outcome, caught_by = time.monotonic(), "timed out", ""
    regions = reach.changed_regions(mutant.path, mutant.original, mutant.text)
    is_thin = selection.thinly_reached(regions, tiers[0].records, imported)
    with time_limit(limit):
        outcome, caught_by = judge_mutant(mutant, tiers if is_thin else tiers[:1], imported)
    seconds = time.monotonic() - started
    return Result(
        mutant.path, mutant.function, mutant.line, mutant.edit, outcome, caught_by, seconds
    )


def is_settled(result: Result, limit: float) -> bool:
    return result.outcome != "timed out" or result.seconds >= limit


def report(results: Sequence[Result]) -> list[str]:
    lines = []
    for outcome in OUTCOMES[1:]:
        by_function = collections.defaultdict(list)
        for result in sorted(results, key=lambda result: (result.path, result.line)):
            if result.outcome == outcome:
                by_function[f"{result.path}: {result.function}"].append(result)
        lines += [f"{outcome.capitalize()}:"] * bool(by_function)
        for function, found in by_function.items():
            lines += [f"  {function}", *(f"    line {each.line}: {each.edit}" for each in found)]
    counts = collections.Counter(result.outcome for result in results)
    totals = ", ".join(f"{counts[outcome]} {outcome}" for outcome in OUTCOMES)
    return [*lines, f"Of {len(results)} mutants: {totals}."]


def resumed(file: Path, setup: str) -> Score:
    try:
        score = msgspec.json.decode(file.read_bytes(), type=Score)
    except FileNotFoundError:
        return Score(setup, [])
    except (OSError, msgspec.DecodeError) as error:
        raise UsageError(f"{file} is no mutation score ({error}). Give another --json.") from None
    if score.setup != setup:
        raise UsageError(f"{file} is from other options, code or tests. Give another --json.")
    return score


def run(arguments: argparse.Namespace, scratch: Path) -> int:
    if arguments.mutants < 1:
        raise UsageError(f"--mutants {arguments.mutants} must be at least 1.")
    if not 0 < arguments.limit <= _LONGEST_LIMIT:
        raise UsageError(f"--limit {arguments.limit:g} must be above 0, and at most a day.")
    package = paddle_build().location
    mutants = shuffled_mutants(package, arguments.files, arguments.seed)
    settings = load_settings(Path.cwd(), {"tier": arguments.tier, "device": arguments.device})
    path = (arguments.suite or suite_folder()).resolve()
    gpus, cores = choose_gpus(settings.device), arguments.n or len(os.sched_getaffinity(0))
    suite = SuiteConfig(path, arguments.k, settings, gpus, min(cores, len(gpus) or cores))
    facts = json.dumps([repr(mutants), suite.identity, str(path), arguments.k, arguments.tier])
    file = arguments.json or Path(f"mutation-score-{arguments.seed}.json")
    score = resumed(file, hashlib.sha256(facts.encode()).hexdigest())
    write_atomically(file, msgspec.json.encode(score))
    base = BaseRunner(suite, Tree(package), scratch, notify)
    tiers = [HeadRun(base, base.map())]
    if arguments.tier is None and settings.tier == "pr":
        full = base.in_tier("full")
        tiers.append(HeadRun(full, full.map(leaving_out=tiers[0].records)))
    for index, mutant in enumerate(mutants[: arguments.mutants]):
        if index < len(score.results) and is_settled(score.results[index], arguments.limit):
            continue
        result = judge(mutant, tiers, base.imported, arguments.limit)
        score.results[index : index + 1] = [result]
        write_atomically(file, msgspec.json.encode(score))
        where = f"{result.path}:{result.line}"
        notify(f"{index + 1} {result.outcome} ({result.seconds:.0f} s) {where} {result.caught_by}")
    print(*report(score.results[: arguments.mutants]), sep="\n")
    return 0


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, required=True, help="chooses the mutants")
    parser.add_argument("--mutants", type=int, default=100, metavar="N", help="default: 100")
    parser.add_argument(
        "--files", nargs="+", default=FILES, metavar="GLOB", help="within Paddle's package"
    )
    parser.add_argument(
        "--limit", type=float, default=100, metavar="SECONDS", help="for each mutant; default: 100"
    )
    parser.add_argument("--json", type=Path, help="the results; default: mutation-score-SEED.json")
    parser.add_argument("--suite", type=Path, help="as for `ampcheck pr`")
    parser.add_argument("-k", default="", metavar="EXPR", help="only these tests, as in pytest")
    parser.add_argument("-n", type=int, metavar="N", help="workers; default: one for each core")
    add_options(parser.add_argument, ["tier", "device"])
    with tempfile.TemporaryDirectory(prefix="ampcheck-") as scratch:
        return exit_status("mutation_score", lambda: run(parser.parse_args(argv), Path(scratch)))


if __name__ == "__main__":
    sys.exit(main())
