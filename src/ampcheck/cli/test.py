"""`ampcheck test`: runs the AMP suite with pytest, from any folder.

This module is also a plugin of that pytest and of its workers.
"""

import argparse
from pathlib import Path

import pytest

from ampcheck.own_suite import SUITE, suite_folder, suite_options


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.prefix_chars = "\0"  # every option, --help too, is pytest's
    parser.add_argument("words", nargs="*")


def run(arguments: argparse.Namespace) -> int:
    here = Path.cwd()
    folders = ["-o", f"amp_project={here}", "-o", f"cache_dir={here / '.pytest_cache'}"]
    return int(pytest.main([*suite_options(), "-p", __name__, *folders, *arguments.words]))


@pytest.hookimpl(tryfirst=True)
def pytest_load_initial_conftests(early_config: pytest.Config, args: list[str]) -> None:
    """Selects the whole suite if no test is named, and finds named tests wherever the suite is."""
    paths = early_config.known_args_namespace.file_or_dir
    for index, path in enumerate(paths):
        if path.startswith(SUITE):
            paths[index] = args[args.index(path)] = str(early_config.rootpath / path)
    if not paths:
        paths.append(str(suite_folder()))
        args.append(paths[0])
