"""`ampcheck check`: runs every check on a user's unchanged training script."""

import argparse
import json
import shlex
from pathlib import Path

from ampcheck.checks.verdict import Verdict
from ampcheck.cli import launch
from ampcheck.errors import UsageError
from ampcheck.options import add_options
from ampcheck.report import results, terminal
from ampcheck.report.recording import record_run
from ampcheck.scripts.checking import ScriptCheck
from ampcheck.scripts.launching import ScriptLauncher
from ampcheck.scripts.orders import OVERFLOW_STEP, ScriptOrders
from ampcheck.settings import load_settings

_SETTINGS = ("seed", "tolerances", "results", "fixed_bugs")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--steps",
        type=int,
        default=20,
        metavar="N",
        help="stop after N optimizer steps (default: 20)",
    )
    parser.add_argument(
        "--overflow", action="store_true", help="plant an overflow on one rank, which all must skip"
    )
    parser.add_argument("--json", action="store_true", help="print only the verdicts, as JSON")
    parser.add_argument("--seed", type=int, help="for what the script leaves unseeded; default: 0")
    add_options(parser.add_argument, ("tolerances", "fixed_bugs", "results"))
    launch.add_arguments(parser)


def run(arguments: argparse.Namespace) -> int:
    if arguments.steps < (least := OVERFLOW_STEP + 1 if arguments.overflow else 1):
        raise UsageError(f"--steps {arguments.steps} must be {least} or more.")
    settings = load_settings(Path.cwd(), {key: getattr(arguments, key) for key in _SETTINGS})
    with launch.script_launcher(arguments) as (launcher, job):
        facts = {"device": launcher.device, "launcher": launcher.kind}
        with record_run(settings, **facts) as recording:
            # The ranks' private view of the disk knows the folder only by its resolved path.
            scratch = (recording.folder / "scratch").resolve()
            scratch.mkdir(mode=0o700, exist_ok=True)
            orders = ScriptOrders(
                "script", arguments.steps, settings.seed, str(scratch), arguments.overflow
            )
            logs = job.log_dir or recording.folder / "logs"
            script = ScriptLauncher(launcher, job, logs, launch.say)
            command = _command(arguments, settings.flags(reads_text=False))
            for verdict in ScriptCheck(script, orders, settings, command).verdicts():
                recording.add(verdict)
    verdicts = recording.run.cases
    if arguments.json:
        print(json.dumps([results.verdict_to_json(verdict) for verdict in verdicts]))
    else:
        print(
            *map(_describe, verdicts), "\n".join(terminal.summary_lines(recording.run)), sep="\n\n"
        )
    return results.EXIT_STATUSES[recording.run.status]


def _command(arguments: argparse.Namespace, flags: list[str]) -> str:
    words = [f"ampcheck check -n {arguments.ranks} --steps {arguments.steps}", *flags]
    words += ["--overflow"] * arguments.overflow
    words += [f"--device {arguments.device}"] * (arguments.device != "auto")
    words += [f"--launcher {arguments.launcher}"] * (arguments.launcher != "fork")
    words += [f"--stall-seconds {arguments.stall_seconds}"] * (arguments.stall_seconds is not None)
    line = " ".join([*words, shlex.join([arguments.script, *arguments.arguments])])
    return line.encode(errors="replace").decode()


def _describe(verdict: Verdict) -> str:
    setting = " ".join(filter(None, [verdict.layout, verdict.precision, *verdict.features]))
    lines = [f"{verdict.verdict}  {verdict.case}" + f" ({setting})" * bool(setting)]
    lines += [*map(str, verdict.findings), *verdict.notes]
    lines += [f"checked: {', '.join(verdict.checks_run)}"] * bool(verdict.checks_run)
    by_reason: dict[str, list[str]] = {}
    for name, reason in verdict.not_checked.items():
        if not any(reason in finding.message for finding in verdict.findings):
            by_reason.setdefault(reason, []).append(name)
    lines += [f"not checked: {', '.join(names)}: {reason}" for reason, names in by_reason.items()]
    return "\n  ".join(lines)
