"""A pytest plugin for ci/coverage.sh: pytest and each worker save their coverage, or say why not.

coverage.py alone saves a worker's data at exit. That is skipped once any test has made a `Coverage`
object, and xdist kills a worker that takes ten seconds to exit.
"""

import os
import sys
from pathlib import Path

import coverage
import pytest

MARKER_PREFIX = "unsaved-"
"""Starts the name of a file beside the data, which says why a process's data is incomplete."""


def pytest_sessionstart(session: pytest.Session) -> None:
    process = getattr(session.config, "workerinput", {}).get("workerid", "pytest")
    marker = Path(os.environ["COVERAGE_FILE"]).with_name(MARKER_PREFIX + process)
    session.config.pluginmanager.register(_Guard(marker))


class _Guard:
    def __init__(self, marker: Path) -> None:
        self._marker, self._tracer = marker, sys.gettrace()
        self._coverage = coverage.Coverage.current()
        marker.write_text(
            "ended before it saved its data" if self._coverage else "was not measured"
        )

    def pytest_runtest_logfinish(self, nodeid: str) -> None:
        is_replaced = coverage.Coverage.current() is not self._coverage
        if self._coverage and (is_replaced or sys.gettrace() is not self._tracer):
            self._marker.write_text(f"stopped measuring in {nodeid}", errors="replace")
            self._coverage = None

    @pytest.hookimpl(trylast=True)
    def pytest_sessionfinish(self) -> None:
        if self._coverage:
            self._coverage.save()
            self._marker.unlink()
