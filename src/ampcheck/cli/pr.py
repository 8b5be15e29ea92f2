"""`ampcheck pr`: decides whether a change to Paddle may merge."""

import argparse
import os
import shlex
import sys
import tempfile
import traceback
from pathlib import Path
from typing import NoReturn

from ampcheck.checks.verdict import Verdict
from ampcheck.cli.launch import say
from ampcheck.errors import AmpcheckError, UsageError
from ampcheck.gate import answer, outputs, trees
from ampcheck.gate.checkout import read_checkout
from ampcheck.gate.decision import UNREACHED, Gate, GateOptions
from ampcheck.gate.suite import BaseRunner, SuiteConfig
from ampcheck.launch import paddle_build
from ampcheck.launch.choice import choose_gpus
from ampcheck.options import add_options, flag
from ampcheck.own_suite import suite_folder
from ampcheck.report import digest, terminal
from ampcheck.report.recording import record_run
from ampcheck.report.results import refuse_foreign_latest
from ampcheck.settings import load_settings

_CANNOT_BE_TESTED = 125  # makes `git bisect run` skip a commit, where 1 and 2 mark it as bad
_FAILURES_IN_FULL = 3
_SETTINGS = ("tier", "device", "results")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "Exits with 0 if the change may merge, 1 if not, and 2 if that is inconclusive."
    parser.add_argument("checkout", type=Path, help="a git checkout of Paddle, with the change")
    parser.add_argument("--base", required=True, metavar="REF", help="the branch to merge into")
    for option, purpose in (
        ("-x", "stop at the first test that the change makes worse"),
        ("--all", "run the whole tier, not only the tests that reach the change"),
        ("--same-numbers", "fail if any loss, gradient or weight changes"),
        ("--allow-untested", "exit with 0, not 2, when no test reaches the change"),
        ("--map-only", "only build the cached map of which tests run which lines"),
        ("--bisect", "for `git bisect run`: exit with 125 where a commit cannot be tested"),
    ):
        parser.add_argument(option, action="store_true", help=purpose)
    for option, metavar, purpose in (
        ("--wheel", "FILE", "a Paddle built from the change, if it has compiled code"),
        ("--base-wheel", "FILE", "a Paddle built from the base; default: the installed one"),
        ("--suite", "PATH", "pytest files to run; default: ampcheck's own suite"),
    ):
        parser.add_argument(option, type=Path, metavar=metavar, help=purpose)
    parser.add_argument("-k", default="", metavar="EXPR", help="only these tests, as in pytest")
    parser.add_argument("-n", type=int, metavar="N", help="workers; default: one a core or GPU")
    parser.add_argument(
        "--mutants", type=int, default=0, metavar="N",
        help="also try N small edits of the changed lines, and list those that no test notices",
    )  # fmt: skip
    add_options(parser.add_argument, _SETTINGS)

    def refuse(message: str) -> NoReturn:
        parser.exit(_CANNOT_BE_TESTED, f"{parser.prog}: error: {message}\n")

    if "--bisect" in sys.argv:
        parser.error = refuse  # type: ignore[method-assign]


def run(arguments: argparse.Namespace) -> int:
    try:
        with tempfile.TemporaryDirectory(prefix="ampcheck-pr-") as scratch:
            if arguments.map_only:
                base = _base_runner(arguments, Path(scratch))
                known = base.map()
                if _uses_full_tier(arguments, base):
                    known |= base.in_tier("full").map(leaving_out=known)
                print(f"The map has {len(known)} tests.")
                return 0
            return _decide(arguments, Path(scratch))
    except Exception as error:
        if isinstance(error, AmpcheckError | OSError):
            say(str(error))
        else:  # an uncaught exception would exit with 1, which blames the change
            traceback.print_exc()
        return _CANNOT_BE_TESTED if arguments.bisect else 2


def _decide(arguments: argparse.Namespace, scratch: Path) -> int:
    # Every argument is checked before the results folder is touched.
    checkout = read_checkout(arguments.checkout, arguments.base)
    wheel = trees.unpacked(arguments.wheel) if arguments.wheel else None
    built_base = _base_runner(arguments, scratch)
    settings, built = built_base.suite.settings, built_base.tree
    refuse_foreign_latest(settings.results)
    if arguments.k:
        built_base.list_tests()
    outputs.remove_stale(settings.results)
    options = GateOptions(
        arguments.all,
        arguments.x,
        arguments.same_numbers,
        _command(arguments),
        _uses_full_tier(arguments, built_base),
        arguments.mutants,
    )
    device = "gpu" if built_base.suite.gpus else "cpu"
    with record_run(settings, tier=settings.tier, device=device) as recording:
        recording.run.paddle_commit = checkout.label
        if wheel:
            trees.check_wheels(checkout, built, wheel)
        base, head = (built, wheel) if wheel else trees.overlaid(checkout, built.package)
        if others := checkout.differs_elsewhere(base.package):
            recording.run.warnings.append(
                f"The base differs from the Paddle under test in {digest.abridge(others)}. "
                "Those files run as that Paddle has them."
            )
        gate = Gate(checkout, options, recording, say)
        gate.run(built_base, base, head, scratch)
        conclusion = gate.conclusion()
    if conclusion.verdict == "inconclusive":
        recording.finish(conclusion.findings[0].message)
    stored = recording.run
    notices = outputs.write(answer.files(gate, stored), recording.folder, settings.results)
    for verdict in digest.problems(stored.cases)[:_FAILURES_IN_FULL]:
        print(terminal.describe_failure(verdict), end="\n\n")
    print(*answer.summary_lines(gate, stored), *stored.warnings, *notices, sep="\n")
    print(f"results: {os.path.relpath(settings.results)}\n{answer.headline(stored)}.")
    return _exit_status(conclusion, arguments, gate.is_broken)


def _uses_full_tier(arguments: argparse.Namespace, base: BaseRunner) -> bool:
    return arguments.tier is None and base.suite.settings.tier == "pr"


def _exit_status(conclusion: Verdict, arguments: argparse.Namespace, is_broken: bool) -> int:
    is_only_unreached = {finding.code for finding in conclusion.findings} == {UNREACHED}
    is_allowed = is_only_unreached and (arguments.allow_untested or arguments.bisect)
    if conclusion.verdict == "pass" or is_allowed:
        return 0
    is_inconclusive = conclusion.verdict == "inconclusive"
    if arguments.bisect and (is_inconclusive or is_broken):
        return _CANNOT_BE_TESTED
    return 2 if is_inconclusive else 1


def _base_runner(arguments: argparse.Namespace, scratch: Path) -> BaseRunner:
    """Return the runner of the suite on the base's Paddle as it was built."""
    options = {name: getattr(arguments, name) for name in _SETTINGS}
    settings, path = load_settings(Path.cwd(), options), arguments.suite or suite_folder()
    if not path.exists():
        raise UsageError(f"there is no suite at {path}. Leave --suite out to run ampcheck's own.")
    if arguments.n is not None and arguments.n < 1:
        raise UsageError(f"-n {arguments.n} must be at least 1.")
    if arguments.mutants < 0:
        raise UsageError(f"--mutants {arguments.mutants} must be 0 or more.")
    gpus, cores = choose_gpus(settings.device), len(os.sched_getaffinity(0))
    workers = arguments.n or min(cores, len(gpus) or cores)
    suite = SuiteConfig(path.resolve(), arguments.k, settings, gpus, workers)
    wheel = arguments.base_wheel
    built = trees.unpacked(wheel) if wheel else trees.Tree(paddle_build().location)
    return BaseRunner(suite, built, scratch / "map", say)


def _command(arguments: argparse.Namespace) -> str:
    words = ["ampcheck", "pr", str(arguments.checkout)]
    for name in ("base", "wheel", "base_wheel", "suite", "tier", "device"):
        if value := getattr(arguments, name):
            words += [flag(name), str(value)]
    return shlex.join([*words, "--same-numbers"] if arguments.same_numbers else words)
