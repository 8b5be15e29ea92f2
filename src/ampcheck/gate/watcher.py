"""The gate's pytest plugin. It runs the planned tests in order, and writes a record of each."""

import json
import os
import signal
import sys
from collections.abc import Generator
from pathlib import Path
from typing import NoReturn

import pytest

from ampcheck.files import write_atomically
from ampcheck.gate.records import Record, file_of, write_record
from ampcheck.launch import lines
from ampcheck.launch.processes import die_with_parent
from ampcheck.report.pytest_reports import VerdictCollector, blank_verdict

PLAN = "AMPCHECK_GATE_PLAN"
"""Names a JSON file with "tests" (the ids in order, or null to list them) and "machine"."""
LISTING = "tests.json"


def main(parent: str, site: str, *arguments: str) -> NoReturn:
    die_with_parent(int(parent))
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a CI may start us with it ignored
    sys.path[:0] = [site] if site else []
    sys.exit(pytest.main(["-p", __name__, *arguments]))


def pytest_configure(config: pytest.Config) -> None:
    config.option.loadscopereorder = False  # xdist would hand out the biggest groups first
    config.pluginmanager.register(_Watcher(Path(os.environ[PLAN])))


class _Watcher:
    def __init__(self, plan: Path) -> None:
        self._folder, self._plan = plan.parent, json.loads(plan.read_bytes())
        self._collector, self._seconds = VerdictCollector(), 0.0

    @pytest.hookimpl(wrapper=True)
    def pytest_collection_modifyitems(
        self, items: list[pytest.Item]
    ) -> Generator[None, object, object]:
        result = yield
        by_id = {item.nodeid: item for item in items}
        if self._plan["tests"] is None:
            write_atomically(self._folder / LISTING, json.dumps(list(by_id)))
        else:
            items[:] = [by_id[test] for test in self._plan["tests"] if test in by_id]
        return result

    @pytest.hookimpl(wrapper=True)
    def pytest_fixture_setup(
        self, fixturedef: pytest.FixtureDef[object]
    ) -> Generator[None, object, object]:
        """Record a shared fixture's lines separately, so they count for every test that uses it."""
        if fixturedef.scope == "function":
            return (yield)
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv(lines.OF_JOBS, str(self._lines_file(fixturedef.argname)))
            return (yield)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_protocol(self, item: pytest.Item) -> Generator[None, object, object]:
        shares_ranks = bool(item.get_closest_marker("amp_together"))
        name = str(item.path) if shares_ranks else item.nodeid
        os.environ[lines.OF_JOBS], self._seconds = str(self._lines_file(name)), 0.0
        self._collector.selected.setdefault(item.nodeid, blank_verdict(item))
        result = yield
        files = map(self._lines_file, (name, *getattr(item, "fixturenames", ())))
        record = Record(
            item.nodeid,
            self._collector.verdicts_of(item.nodeid, has_ended=True),
            lines.joined(map(lines.read_lines, files)),
            self._seconds,
            self._plan["machine"],
            shares_ranks,
            stopped_the_run=bool(item.session.shouldfail),
        )
        write_record(record, self._folder)
        self._lines_file(item.nodeid).unlink(missing_ok=True)
        return result

    def _lines_file(self, name: str) -> Path:
        return file_of(self._folder, name).with_suffix(".lines")

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        self._collector.add(report)
        self._seconds += report.duration
