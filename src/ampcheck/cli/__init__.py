"""The `ampcheck` command. Each subcommand is a module with `add_arguments` and `run`."""

import argparse
import importlib
import os
import sys
from collections.abc import Callable, Sequence

from ampcheck.errors import AmpcheckError
from ampcheck.text import notify

_COMMANDS = {
    "test": "run the AMP suite; every argument goes to pytest",
    "list": "print the names of the cases",
    "run": "train cases and give their verdicts",
    "explore": "try cases that no tier lists, and shrink those that fail",
    "pr": "say whether a change to Paddle may merge",
    "same": "say whether two stored runs gave the same numbers",
    "calibrate": "measure healthy errors and propose tolerances",
    "doctor": "check Paddle, the devices and the compiler",
    "launch": "run a script written for GPUs, on CPU ranks if need be",
    "check": "check the mixed precision of a training script, unchanged",
    "cure": "find the smallest change of AMP under which a failing script passes",
    "curve": "print the loss curve of a training log",
    "compare": "compare the loss curves of two training logs",
    "report": "make a Markdown summary and an HTML page from results",
}


def parse(words: Sequence[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="ampcheck", description="Tests mixed precision under PaddlePaddle's auto-parallel."
    )
    parser.add_argument("--version", action="store_true", help="print the version")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for name, summary in _COMMANDS.items():
        command = commands.add_parser(name, help=summary, description=summary)
        if name in words[:1]:  # import only the chosen command, to start quickly
            module = importlib.import_module(f"ampcheck.cli.{name}")
            module.add_arguments(command)
            command.set_defaults(run=module.run)
    return parser.parse_args(words)


def main(argv: Sequence[str] | None = None) -> int:
    words = sys.argv[1:] if argv is None else argv
    if "--version" in words[:1]:  # reading the metadata would slow every other command
        print("ampcheck", importlib.import_module("importlib.metadata").version("ampcheck"))
        return 0
    arguments = parse(words)
    return exit_status("ampcheck", lambda: arguments.run(arguments))


def exit_status(program: str, run: Callable[[], int]) -> int:
    """Run a command or a tool. Its expected errors are printed without a traceback."""
    try:
        status = run()
        sys.stdout.flush()
    except AmpcheckError as error:
        notify(f"{program}: {error}")
        return 2
    except BrokenPipeError:  # the reader, such as `head`, has closed the pipe
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except KeyboardInterrupt:
        return 130
    return status
