"""The gate's pytest plugin. It runs the planned tests in order, and writes a record of each."""

import os
import signal
import sys
from collections.abc import Generator
from dataclasses import dataclass
from pathlib import Path
from typing import NoReturn

import pytest

from ampcheck.gate.records import Record, file_of, load, store, write_record
from ampcheck.launch import lines, pauses
from ampcheck.launch.processes import die_with_parent
from ampcheck.report.pytest_reports import VerdictCollector, blank_verdict

PLAN = "AMPCHECK_GATE_PLAN"
"""Names the file of the WatcherPlan. The records are written beside it."""
LISTING = "tests"


@dataclass(frozen=True)
class WatcherPlan:
    tests: list[str] | None
    """Their ids, in the order in which to run them. None lists all ids in the file LISTING."""
    machine: str
    base_pauses: dict[str, float]


def main(parent: str, site: str, *arguments: str) -> NoReturn:
    die_with_parent(int(parent))
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a CI may start us with it ignored
    sys.path[:0] = [site] if site else []
    sys.exit(pytest.main(["-p", __name__, *arguments]))


def pytest_configure(config: pytest.Config) -> None:
    config.option.loadscopereorder = False  # xdist would hand out the biggest groups first
    config.pluginmanager.register(_Watcher(Path(os.environ[PLAN])))


class _Watcher:
    def __init__(self, file: Path) -> None:
        plan = load(file, WatcherPlan)
        assert plan is not None
        self._folder, self._plan, pauses.on_base = file.parent, plan, plan.base_pauses
        self._collector, self._seconds = VerdictCollector(), 0.0

    @pytest.hookimpl(wrapper=True)
    def pytest_collection_modifyitems(
        self, items: list[pytest.Item]
    ) -> Generator[None, object, object]:
        result = yield
        by_id = {item.nodeid: item for item in items}
        if self._plan.tests is None:
            store(self._folder / LISTING, list(by_id))
        else:
            items[:] = [by_id[test] for test in self._plan.tests if test in by_id]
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
        pauses.measured.clear()
        result = yield
        files = map(self._lines_file, (name, *getattr(item, "fixturenames", ())))
        record = Record(
            item.nodeid,
            self._collector.verdicts_of(item.nodeid, has_ended=True),
            lines.joined(map(lines.read_lines, files)),
            self._seconds,
            self._plan.machine,
            shares_ranks,
            stopped_the_run=bool(item.session.shouldfail),
            pauses=pauses.measured,
        )
        write_record(record, self._folder)
        self._lines_file(item.nodeid).unlink(missing_ok=True)
        return result

    def _lines_file(self, name: str) -> Path:
        return file_of(self._folder, name).with_suffix(".lines")

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        self._collector.add(report)
        self._seconds += report.duration
