"""`ampcheck check`: runs every check on a user's unchanged training script."""

import argparse
import contextlib
import json
import shlex
from collections.abc import Iterator, Sequence
from pathlib import Path

from ampcheck.checks import headroom
from ampcheck.checks.verdict import Verdict
from ampcheck.cli import launch
from ampcheck.errors import UsageError
from ampcheck.options import add_options, add_script_option
from ampcheck.report import results, terminal
from ampcheck.report.documents import to_json
from ampcheck.report.recording import Recording, record_run
from ampcheck.scripts import precisions
from ampcheck.scripts.checking import ScriptCheck
from ampcheck.scripts.launching import ScriptLauncher
from ampcheck.scripts.orders import OVERFLOW_STEP, ScriptOrders
from ampcheck.scripts.trials import Trials
from ampcheck.settings import Settings, load_settings

_SETTINGS = ("seed", "jitter", "tolerances", "results", "fixed_bugs")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--try",
        dest="precisions",
        metavar="PRECISIONS",
        help="run the script in each of these instead of its own, such as bf16-O2,fp16-O1",
    )
    parser.add_argument("--headroom", action="store_true", help=headroom.HELP)
    add_script_arguments(parser)


def add_script_arguments(parser: argparse.ArgumentParser) -> None:
    add_script_option(parser.add_argument, "steps", default=20)
    parser.add_argument(
        "--overflow", action="store_true", help="plant an overflow on one rank, which all must skip"
    )
    parser.add_argument("--json", action="store_true", help="print only the verdicts, as JSON")
    add_script_option(parser.add_argument, "seed")
    add_options(parser.add_argument, ("tolerances", "fixed_bugs", "results"))
    launch.add_arguments(parser)


def run(arguments: argparse.Namespace) -> int:
    is_trying = arguments.precisions is not None
    changes = precisions.parse(arguments.precisions) if is_trying else {}
    flags = ["--try", ",".join(changes)] * is_trying
    rows = []
    with script_check(arguments, flags) as (check, recording):
        for verdict in () if is_trying else check.verdicts():
            if arguments.headroom:
                headroom.show(verdict)
            recording.add(verdict)
        for name, change in changes.items():
            for verdict, row in precisions.tried(Trials(check), name, change):
                recording.add(verdict)
                rows.append(row)
    verdicts = recording.run.cases
    if arguments.json:
        print_json(verdicts)
    else:
        shown = [v for v in verdicts if not is_trying or v.verdict != "pass"]
        summary = "\n".join(terminal.summary_lines(recording.run))
        print(
            *map(terminal.describe_script, shown),
            *[precisions.table(rows)] * is_trying,
            summary,
            sep="\n\n",
        )
    return results.EXIT_STATUSES[recording.run.status]


@contextlib.contextmanager
def script_check(
    arguments: argparse.Namespace, flags: Sequence[str] = ()
) -> Iterator[tuple[ScriptCheck, Recording]]:
    """Open a launcher and a stored run. `flags` go into the command that repeats the check."""
    if arguments.steps < (least := OVERFLOW_STEP + 1 if arguments.overflow else 1):
        raise UsageError(f"--steps {arguments.steps} must be {least} or more.")
    settings = settings_from(arguments)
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
            command = _command(arguments, [*flags, *settings.flags(reads_text=False)])
            yield ScriptCheck(script, orders, settings, command), recording


def settings_from(arguments: argparse.Namespace) -> Settings:
    return load_settings(Path.cwd(), {key: getattr(arguments, key) for key in _SETTINGS})


def print_json(verdicts: list[Verdict]) -> None:
    print(json.dumps(to_json(verdicts)))


def _command(arguments: argparse.Namespace, flags: list[str]) -> str:
    words = [f"ampcheck check -n {arguments.ranks} --steps {arguments.steps}", *flags]
    words += ["--overflow"] * arguments.overflow
    words += [f"--device {arguments.device}"] * (arguments.device != "auto")
    words += [f"--launcher {arguments.launcher}"] * (arguments.launcher != "fork")
    words += [f"--stall-seconds {arguments.stall_seconds}"] * (arguments.stall_seconds is not None)
    words += ["-m"] * arguments.is_module
    line = " ".join([*words, shlex.join([arguments.script, *arguments.arguments])])
    return line.encode(errors="replace").decode()
