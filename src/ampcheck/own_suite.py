"""Finds the AMP suite, and gives the options with which pytest runs it from any folder."""

import os
from pathlib import Path

SUITE = "tests/auto_parallel"
"""Tests' ids start with this, both in a checkout and in an installed package."""


def suite_folder() -> Path:
    """A wheel has the suite inside the package, and a checkout has it beside `src`."""
    package = Path(__file__).resolve().parent
    return package / SUITE if (package / SUITE).is_dir() else package.parents[1] / SUITE


def suite_options() -> list[str]:
    """With these, pytest reads no configuration or conftest.py from outside the suite."""
    folder = suite_folder()
    return [
        f"--config-file={os.devnull}",
        f"--rootdir={folder.parents[1]}",
        f"--confcutdir={folder}",
        "--import-mode=importlib",
        "--assert=plain",  # pytest would store its rewritten modules in site-packages
        "-pno:anyio",  # Paddle brings it, and it slows collection
    ]
