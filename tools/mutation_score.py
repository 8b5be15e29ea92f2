"""Draws mutants of Paddle's AMP and auto-parallel Python, and gives each to the gate.

Each result is stored at once, so the same command continues a run that was stopped.
"""

import argparse
import collections
import hashlib
import json
import os
import random
import sys
import tempfile
import time
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import msgspec

from ampcheck.errors import AmpcheckError, UsageError
from ampcheck.files import write_atomically
from ampcheck.gate.checkout import ChangedFile, Checkout
from ampcheck.gate.decision import UNREACHED, Gate, GateOptions
from ampcheck.gate.mutants import Mutant, mutants_of
from ampcheck.gate.suite import BaseRunner, SuiteConfig
from ampcheck.gate.trees import Tree
from ampcheck.launch import paddle_build
from ampcheck.launch.choice import choose_gpus
from ampcheck.options import add_options
from ampcheck.own_suite import suite_folder
from ampcheck.report import digest
from ampcheck.report.recording import record_run
from ampcheck.running.session import notify
from ampcheck.settings import load_settings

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
OUTCOMES = ("red", "survived", "unreached", "inconclusive")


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


def judge(mutant: Mutant, base: BaseRunner, uses_full_tier: bool) -> Result:
    """Do what `ampcheck pr -x` does with a checkout whose only change is the mutant."""
    started, package = time.monotonic(), base.tree.package
    change = ChangedFile(mutant.path, mutant.original, mutant.text)
    checkout = Checkout(package, "", "", True, [change], [])
    options = GateOptions(stops_at_failure=True, uses_full_tier=uses_full_tier)
    with (
        tempfile.TemporaryDirectory(prefix="ampcheck-") as scratch,
        record_run(replace(base.suite.settings, results=Path(scratch))) as recording,
    ):
        gate = Gate(checkout, options, recording, lambda _: None)
        gate.run(base, base.tree, Tree(package, {mutant.path: mutant.text}), Path(scratch))
        conclusion = gate.conclusion()
    failures = digest.failures(recording.run.cases)
    outcome = "red" if failures else "survived" if conclusion.verdict == "pass" else "inconclusive"
    if {finding.code for finding in conclusion.findings} == {UNREACHED}:
        outcome = "unreached"
    caught_by, seconds = failures[0].case if failures else "", time.monotonic() - started
    return Result(
        mutant.path, mutant.function, mutant.line, mutant.edit, outcome, caught_by, seconds
    )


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


def run(arguments: argparse.Namespace, scratch: Path) -> None:
    if arguments.mutants < 1:
        raise UsageError(f"--mutants {arguments.mutants} must be at least 1.")
    package = paddle_build().location
    mutants = shuffled_mutants(package, arguments.files, arguments.seed)
    settings = load_settings(Path.cwd(), {"tier": arguments.tier, "device": arguments.device})
    path = (arguments.suite or suite_folder()).resolve()
    gpus, cores = choose_gpus(settings.device), len(os.sched_getaffinity(0))
    suite = SuiteConfig(path, arguments.k, settings, gpus, min(cores, len(gpus) or cores))
    facts = json.dumps([repr(mutants), suite.identity, str(path), arguments.k, arguments.tier])
    file = arguments.json or Path(f"mutation-score-{arguments.seed}.json")
    score = resumed(file, hashlib.sha256(facts.encode()).hexdigest())
    write_atomically(file, msgspec.json.encode(score))
    base = BaseRunner(suite, Tree(package), scratch, notify)
    for mutant in mutants[len(score.results) : arguments.mutants]:
        result = judge(mutant, base, arguments.tier is None and settings.tier == "pr")
        score.results.append(result)
        write_atomically(file, msgspec.json.encode(score))
        where = f"{result.path}:{result.line}"
        notify(f"{len(score.results)} {result.outcome} ({result.seconds:.0f} s) {where}")
    print(*report(score.results[: arguments.mutants]), sep="\n")


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, required=True, help="chooses the mutants")
    parser.add_argument("--mutants", type=int, default=100, metavar="N", help="default: 100")
    parser.add_argument(
        "--files", nargs="+", default=FILES, metavar="GLOB", help="within Paddle's package"
    )
    parser.add_argument("--json", type=Path, help="the results; default: mutation-score-SEED.json")
    parser.add_argument("--suite", type=Path, help="as for `ampcheck pr`")
    parser.add_argument("-k", default="", metavar="EXPR", help="only these tests, as in pytest")
    add_options(parser.add_argument, ["tier", "device"])
    try:
        with tempfile.TemporaryDirectory(prefix="ampcheck-") as scratch:
            run(parser.parse_args(argv), Path(scratch))
    except AmpcheckError as error:
        print(f"mutation_score: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
    return 0


if __name__ == "__main__":
    sys.exit(main())
