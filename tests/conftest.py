"""Keeps `-k amp` quick to collect, and `-n auto` from building a costly fixture twice."""

import re
from pathlib import Path

import pytest

pytest_plugins = ["pytester"]

UNIT_TESTS = Path(__file__).parent / "unit"
FOLDERS_THAT_SHARE_LAUNCHES = ("tests/unit/checks/", "tests/unit/cpu_half/")


def pytest_ignore_collect(collection_path, config):
    """No unit test matches `-k amp`, and importing them all to learn that takes seconds."""
    keyword = config.getoption("keyword").strip()
    outside_brackets = re.sub(r"\([^()]*\)", "", keyword).split()
    is_suite_only = outside_brackets[:2] in (["amp"], ["amp", "and"])
    if collection_path == UNIT_TESTS and is_suite_only and "or" not in outside_brackets:
        return True
    return None


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_make_scheduler(config, log):
    from xdist.scheduler import LoadScopeScheduling

    class UnitTestsByFile(LoadScopeScheduling):
        """Cases go out one by one, the big ones first, to whichever worker is free."""

        def _split_scope(self, nodeid):
            if not nodeid.startswith("tests/unit/"):
                return nodeid
            folders = filter(nodeid.startswith, FOLDERS_THAT_SHARE_LAUNCHES)
            return next(folders, nodeid.partition("::")[0])

    return UnitTestsByFile(config, log) if config.getoption("dist") == "load" else None
