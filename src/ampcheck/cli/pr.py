"""`ampcheck pr`: may a change to Paddle merge?"""

import argparse
import os
import shlex
import sys
import tempfile
import traceback
from pathlib import Path
from typing import NoReturn

from ampcheck.errors import AmpcheckError, UsageError
from ampcheck.gate import answer, trees
from ampcheck.gate.checkout import Checkout, read_checkout
from ampcheck.gate.decision import Gate, Wishes
from ampcheck.gate.suite import OWN_SUITE, Base, Suite
from ampcheck.launch import DEVICES, paddle_build
from ampcheck.launch.choice import choose_gpus
from ampcheck.report import digest, terminal
from ampcheck.report.recording import record_run
from ampcheck.settings import Settings, load_settings

_STATUSES = {"passed": 0, "failed": 1, "incomplete": 2}
_CANNOT_BE_TESTED = 125  # to `git bisect run`, which takes 1 and 2 alike for a bad commit
_FAILURES_IN_FULL = 3


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("checkout", type=Path, help="a git checkout of Paddle, with the change")
    parser.add_argument("--base", required=True, metavar="REF", help="the branch to merge into")
    for flag, purpose in (
        ("-x", "stop at the first test that the change makes worse"),
        ("--all", "run the whole tier, not only the tests that reach the change"),
        ("--same-numbers", "fail if any loss, gradient or weight changes"),
        ("--allow-untested", "exit with 0, not 2, when no test reaches the change"),
        ("--map-only", "only build the cached map of which tests run which lines"),
        ("--bisect", "for `git bisect run`: exit with 125 where a commit cannot be tested"),
    ):
        parser.add_argument(flag, action="store_true", help=purpose)
    for option, metavar, purpose in (
        ("--wheel", "FILE", "a Paddle built from the change, if it has compiled code"),
        ("--base-wheel", "FILE", "a Paddle built from the base; default: the installed one"),
        ("--suite", "PATH", "pytest files to run; default: ampcheck's tests/auto_parallel"),
        ("--results", "DIR", "where the run and the outputs go; default: amp-results"),
    ):
        parser.add_argument(option, type=Path, metavar=metavar, help=purpose)
    parser.add_argument("-k", default="", metavar="EXPR", help="only these tests, as in pytest")
    parser.add_argument("-n", type=int, metavar="N", help="workers; default: one for each core")
    parser.add_argument("--tier", choices=("pr", "full"), help="default: pr")
    parser.add_argument("--device", choices=DEVICES, help="default: auto")

    def refuse(message: str) -> NoReturn:
        parser.exit(_CANNOT_BE_TESTED, f"{parser.prog}: error: {message}\n")

    if "--bisect" in sys.argv:
        parser.error = refuse  # type: ignore[method-assign]


def run(arguments: argparse.Namespace) -> int:
    try:
        if arguments.map_only:
            return _build_map(arguments)
        status, gate = _decide(arguments)
    except Exception as error:
        if isinstance(error, AmpcheckError | OSError):
            _say(str(error))
        else:  # Python's own exit status would blame the change
            traceback.print_exc()
        return _CANNOT_BE_TESTED if arguments.bisect else 2
    reaches_nothing = not (gate.selected or gate.is_broken)
    if reaches_nothing and (arguments.allow_untested or arguments.bisect):
        return 0
    return _CANNOT_BE_TESTED if arguments.bisect and (status == 2 or gate.is_broken) else status


def _build_map(arguments: argparse.Namespace) -> int:
    suite = _suite(arguments, _settings(arguments))
    with tempfile.TemporaryDirectory(prefix="ampcheck-pr-") as scratch:
        known = Base(suite, _built(arguments), Path(scratch), _say).map()
    print(f"The map has {len(known)} tests.")
    return 0


def _decide(arguments: argparse.Namespace) -> tuple[int, Gate]:
    settings = _settings(arguments)
    for stale in (answer.COMMENT, answer.PAGE, answer.COVERAGE):  # or CI would post the last run's
        (settings.results / stale).unlink(missing_ok=True)
    suite = _suite(arguments, settings)
    wishes = Wishes(arguments.all, arguments.x, arguments.same_numbers, _command(arguments))
    facts = {"tier": settings.tier, "device": "gpu" if suite.gpus else "cpu"}
    with (
        tempfile.TemporaryDirectory(prefix="ampcheck-pr-") as scratch,
        record_run(settings, **facts) as recording,
    ):
        checkout = read_checkout(arguments.checkout, arguments.base)
        recording.run.paddle_commit = checkout.label
        base, head = _trees(arguments, checkout)
        if others := checkout.differs_elsewhere(base.package):
            recording.run.warnings.append(
                f"The base differs from the Paddle under test in {trees.some(others)}. "
                "Those files run as that Paddle has them."
            )
        gate = Gate(checkout, wishes, recording, _say)
        gate.run(suite, base, head, Path(scratch))
    stored = recording.run
    if not (gate.selected or gate.is_broken):
        recording.finish("no test reaches it")
    elif arguments.same_numbers and stored.status == "passed" and not gate.numbers.same:
        recording.finish("no test that reaches it records its numbers")
    answer.write_outputs(gate, stored, settings.results)
    for verdict in digest.failures(stored.cases)[:_FAILURES_IN_FULL]:
        print(terminal.describe_failure(verdict), end="\n\n")
    print(*answer.account(gate, stored), *stored.warnings, sep="\n")
    print(f"results: {os.path.relpath(settings.results)}\n{answer.headline(stored)}.")
    return _STATUSES[stored.status], gate


def _settings(arguments: argparse.Namespace) -> Settings:
    options = {name: getattr(arguments, name) for name in ("tier", "device", "results")}
    return load_settings(Path.cwd(), options)


def _suite(arguments: argparse.Namespace, settings: Settings) -> Suite:
    path = arguments.suite or OWN_SUITE
    if not path.exists():
        raise UsageError(
            f"there is no suite at {path}. Give --suite the folder tests/auto_parallel of a "
            "checkout of ampcheck, or your own tests."
        )
    if arguments.n is not None and arguments.n < 1:
        raise UsageError(f"-n {arguments.n} must be at least 1.")
    workers = arguments.n or len(os.sched_getaffinity(0))
    return Suite(path.resolve(), arguments.k, settings.tier, choose_gpus(settings.device), workers)


def _built(arguments: argparse.Namespace) -> trees.Tree:
    wheel = arguments.base_wheel
    return trees.unpacked(wheel) if wheel else trees.Tree(paddle_build().location)


def _trees(arguments: argparse.Namespace, checkout: Checkout) -> tuple[trees.Tree, trees.Tree]:
    built = _built(arguments)
    if arguments.wheel:
        return built, trees.unpacked(arguments.wheel)
    return trees.overlaid(checkout, built.package)


def _command(arguments: argparse.Namespace) -> str:
    words = ["ampcheck", "pr", str(arguments.checkout)]
    for name in ("base", "wheel", "base_wheel", "suite", "tier", "device"):
        if value := getattr(arguments, name):
            words += [f"--{name.replace('_', '-')}", str(value)]
    return shlex.join(words + ["--same-numbers"] * arguments.same_numbers)


def _say(notice: str) -> None:
    print(f"ampcheck: {notice}", file=sys.stderr, flush=True)
