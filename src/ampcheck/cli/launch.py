"""`ampcheck launch`: runs a script written for GPUs, on CPU ranks if need be."""

import argparse
import contextlib
import os
import re
import sys
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from ampcheck import cpu_half
from ampcheck.errors import UsageError
from ampcheck.launch import Job, Launcher, RankFailure, open_launcher
from ampcheck.launch.choice import choose_gpus
from ampcheck.launch.messages import ScriptPayload
from ampcheck.launch.spawn_search import may_spawn
from ampcheck.options import add_options, add_script_option
from ampcheck.settings import load_settings
from ampcheck.text import notify, plural

_LONGEST_LINE = 1 << 16


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "-n", "--ranks", type=int, default=2, metavar="N", help="how many ranks (default: 2)"
    )
    add_script_option(parser.add_argument, "device", default="auto")
    add_script_option(parser.add_argument, "launcher", default="fork")
    add_script_option(parser.add_argument, "stall_seconds")
    parser.add_argument(
        "--log-dir", type=Path, metavar="FOLDER", help="also save each rank's output here"
    )
    parser.add_argument(
        "-m", dest="is_module", action="store_true", help="run a module, as python -m does"
    )
    add_options(parser.add_argument, ["jitter"])
    parser.add_argument("script", help="a Python file, or a module's name after -m")
    parser.add_argument("arguments", nargs=argparse.REMAINDER, help="passed to the script")


@contextlib.contextmanager
def script_launcher(arguments: argparse.Namespace) -> Iterator[tuple[Launcher, Job]]:
    if arguments.is_module and arguments.script.startswith("paddle.distributed."):
        raise UsageError(
            f"ampcheck starts the ranks itself. Replace -m {arguments.script} with -n N"
        )
    if not (arguments.is_module or os.path.isfile(arguments.script)):
        raise UsageError(f"there is no script {arguments.script}")
    device = arguments.device
    jitter = load_settings(Path.cwd(), {"jitter": arguments.jitter}).jitter
    if device == "auto" and jitter:
        device = "cpu"
    elif device == "auto":
        device = "gpu" if len(choose_gpus("auto")) >= max(arguments.ranks, 1) else "cpu"
    payload = ScriptPayload(
        argv=[os.fsencode(argument) for argument in (arguments.script, *arguments.arguments)],
        is_module=arguments.is_module,
        emulate=device == "cpu",
        may_spawn=may_spawn(arguments.script, arguments.is_module),
    )
    job = Job(
        "ampcheck.launch.script:run_script",
        payload,
        arguments.ranks,
        arguments.log_dir,
        stall_seconds=arguments.stall_seconds,
        on_progress=say,
        is_script=True,
        may_idle=arguments.stall_seconds is None,
    )
    with open_launcher(device, arguments.launcher, jitter=jitter) as launcher:
        if device == "cpu":
            cpu_half.build_library()  # so that a build error is reported once, not by each rank
            say(f"emulating {plural(job.ranks, 'GPU')} on CPU ranks")
        yield launcher, job


def run(arguments: argparse.Namespace) -> int:
    printer = _LinePrinter()
    with script_launcher(arguments) as (launcher, job):
        try:
            try:
                launcher.run(replace(job, on_output=printer.write))
            finally:
                printer.finish()
        except RankFailure as failure:
            # A traceback, or the output before an exit, has already been streamed.
            has_unseen_details = failure.kind == "hung" or (
                failure.kind == "died" and "stack" in failure.facts
            )
            say(str(failure) if has_unseen_details else failure.summary)
            return failure.exit_status
    return 0


def say(notice: str) -> None:
    notify(f"ampcheck: {notice}")


class _LinePrinter:
    """Prints whole lines, each prefixed with its rank, so that the ranks' output does not mix."""

    def __init__(self) -> None:
        self._unfinished: dict[int, bytes] = {}

    def write(self, rank: int, data: bytes) -> None:
        # A lone carriage return ends a line too: progress bars write nothing else for hours.
        *lines, rest = re.split(rb"\r?\n|\r(?!\Z)", self._unfinished.pop(rank, b"") + data)
        if len(rest) > _LONGEST_LINE:
            lines.append(rest)
        elif rest:
            self._unfinished[rank] = rest
        sys.stdout.buffer.write(b"".join(b"[rank %d] %s\n" % (rank, line) for line in lines))
        sys.stdout.buffer.flush()

    def finish(self) -> None:
        for rank in sorted(self._unfinished):
            self.write(rank, b"\n")
