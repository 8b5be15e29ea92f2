"""The pytest plugin. It loads nothing else in a project without amp tests or stored runs."""

import contextlib
import os
import re
import time
from collections.abc import Callable, Generator, Iterator
from pathlib import Path
from typing import TYPE_CHECKING

import pytest

from ampcheck.options import OPTIONS, add_options

if TYPE_CHECKING:
    from xdist.workermanage import WorkerController

    from ampcheck.plugin.session import AmpSession
    from ampcheck.report.pytest_reports import PytestReport
    from ampcheck.running.runner import Runner

_SETTINGS = [name for name, option in OPTIONS.items() if option.help]
_STARTER, _SESSION = "ampcheck-starter", "ampcheck-session"


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("ampcheck", "mixed precision under auto-parallel")
    add_options(group.addoption, _SETTINGS, prefix="amp-")
    group.addoption("--amp-shard", metavar="I/N", help="run part I of N parts of equal cost")
    group.addoption(
        "--amp-patch", action="append", metavar="NAME", help="apply a fault or a fix to Paddle"
    )
    parser.addini("amp_project", "the folder in which to look for settings; default: the rootdir")


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", "amp: an ampcheck test, parametrized with cases")
    config.addinivalue_line("markers", "amp_together: stays in one shard with its file")
    config.pluginmanager.register(_LazySessionStarter(config), _STARTER)
    if any(config.getoption(f"amp_{name}") is not None for name in (*_SETTINGS, "shard", "patch")):
        _session(config)  # refuses a bad value before any worker starts


@pytest.hookimpl(wrapper=True, optionalhook=True)
def pytest_xdist_auto_num_workers(config: pytest.Config) -> Generator[None, int, int]:
    """Give `-n auto` at most one worker for each GPU, since a job locks whole GPUs."""
    from ampcheck.errors import AmpcheckError
    from ampcheck.launch.choice import choose_gpus
    from ampcheck.settings import load_settings

    workers = yield
    with contextlib.suppress(AmpcheckError):  # reported later, if this run has amp tests
        settings = load_settings(project_folder(config), {"device": config.getoption("amp_device")})
        if "PYTEST_XDIST_AUTO_NUM_WORKERS" not in os.environ:
            workers = min(workers, len(choose_gpus(settings.device)) or workers)
    return workers


class _LazySessionStarter:
    """Creates the AmpSession only once a run is known to need it, and forwards reports to it.

    xdist's controller collects no tests, so it learns of amp tests from its workers' reports.
    """

    def __init__(self, config: pytest.Config) -> None:
        self.config = config
        own_start = (time.time(), os.urandom(4).hex())
        self.start: tuple[float, str] = getattr(config, "workerinput", {}).get("amp", own_start)
        """The time and the random suffix of the run's id, which xdist's workers share."""
        self._early_failures: list[PytestReport] = []

    @pytest.hookimpl(optionalhook=True)
    def pytest_configure_node(self, node: "WorkerController") -> None:
        node.workerinput["amp"] = self.start

    def pytest_sessionstart(self) -> None:
        """Replace the latest run now, so that a failed collection cannot leave an old pass."""
        with contextlib.suppress(OSError, pytest.UsageError):
            if self._has_session or _may_have_results(project_folder(self.config)):
                _session(self.config).hold_latest()

    def pytest_collection_finish(self, session: pytest.Session) -> None:
        if self._has_session or any(map(uses_ampcheck, session.items)):
            self._forward()
            _session(self.config).begin(session)

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if report.failed:
            self.pytest_runtest_logreport(report)

    def pytest_runtest_logreport(self, report: "PytestReport") -> None:
        if self._has_session or hasattr(report, "amp"):
            self._forward(report)
        elif report.failed:
            self._early_failures.append(report)

    @property
    def _has_session(self) -> bool:
        return self.config.pluginmanager.has_plugin(_SESSION)

    def _forward(self, *reports: "PytestReport") -> None:
        earlier, self._early_failures = self._early_failures, []
        for report in (*earlier, *reports):
            _session(self.config).add_report(report)


def _may_have_results(project: Path) -> bool:
    """Whether the default results folder exists, or pyproject.toml may name another."""
    return (project / "amp-results").is_dir() or bool(
        re.search(rb"(?s)ampcheck.*results", (project / "pyproject.toml").read_bytes())
    )


def project_folder(config: pytest.Config) -> Path:
    """Return the rootdir, or the working folder under `ampcheck test`."""
    return config.rootpath / str(config.getini("amp_project"))


def uses_ampcheck(item: pytest.Item) -> bool:
    return not {"amp_runner", "amp_record"}.isdisjoint(getattr(item, "fixturenames", ()))


def _session(config: pytest.Config) -> "AmpSession":
    from ampcheck.plugin.session import AmpSession

    plugins = config.pluginmanager
    if not plugins.has_plugin(_SESSION):
        starter = plugins.get_plugin(_STARTER)
        assert isinstance(starter, _LazySessionStarter)
        options = {name: config.getoption(f"amp_{name}") for name in _SETTINGS}
        plugins.register(AmpSession(config, options, *starter.start), _SESSION)
    session = plugins.get_plugin(_SESSION)
    assert isinstance(session, AmpSession)
    return session


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    if "amp_case" not in metafunc.fixturenames:
        return
    mark = metafunc.definition.get_closest_marker("amp")
    arguments = mark.kwargs if mark else getattr(metafunc.function, "amp_suite", None)
    if arguments is None:
        return
    from ampcheck.errors import AmpcheckError

    try:
        cases = _session(metafunc.config).cases(metafunc.module, **arguments)
    except (AmpcheckError, pytest.UsageError) as error:
        raise pytest.Collector.CollectError(f"{metafunc.definition.name}: {error}") from None
    marked = [pytest.param(case, id=case.name, marks=pytest.mark.amp) for case in cases]
    metafunc.parametrize("amp_case", marked)


@pytest.fixture(scope="session")
def amp_runner(request: pytest.FixtureRequest) -> Iterator["Runner"]:
    with _session(request.config).open_runner(request.session) as runner:
        yield runner


@pytest.fixture
def amp_record(request: pytest.FixtureRequest) -> Callable[..., None]:
    """A function that stores verdicts, and fails, skips or xfails the test accordingly."""
    session = _session(request.config)
    return lambda *verdicts: session.record(verdicts, request.node)


@pytest.fixture
def amp_check(request: pytest.FixtureRequest, amp_runner: "Runner") -> Callable[..., None]:
    """A function that trains and judges a case, and fails, skips or xfails the test accordingly."""
    session = _session(request.config)
    return lambda case: session.check(amp_runner, case, request.node)
