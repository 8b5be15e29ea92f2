"""Finds the AMP suite, and gives the options with which pytest runs it from any folder."""

import os
from pathlib import Path

SUITE = "tests/auto_parallel"
"""Tests' ids start with this, both in a checkout and in an installed package."""


def suite_folder() -> Path:
    """Return the suite's folder: inside the package in a wheel, and beside `src` in a checkout."""
    package = Path(__file__).resolve().parent
    return package / SUITE if (package / SUITE).is_dir() else package.parents[1] / SUITE


def known_bugs_folder() -> Path:
    """Return the folder that has a folder for each known bug. It ships as the suite does."""
    return suite_folder().parents[1] / "known_bugs"


def suite_options() -> list[str]:
    """Return the options that keep pytest from reading configuration outside the suite."""
    folder = suite_folder()
    return [
        f"--config-file={os.devnull}",
        f"--rootdir={folder.parents[1]}",
        f"--confcutdir={folder}",
        "--import-mode=importlib",
        "--assert=plain",  # pytest would store its rewritten modules in site-packages
        "-pno:anyio",  # Paddle brings it, and it slows collection
    ]
