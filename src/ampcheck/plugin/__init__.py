"""The pytest plugin. In a project with no case, option or stored run, it only adds options."""

import contextlib
import os
import re
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pytest

if TYPE_CHECKING:
    from ampcheck.checks.verdict import Verdict
    from ampcheck.plugin.session import AmpSession
    from ampcheck.running.runner import Runner

_OPTIONS: dict[str, dict[str, Any]] = {
    "device": {"choices": ("auto", "gpu", "cpu"), "help": "default: auto"},
    "launcher": {"choices": ("fork", "paddle"), "help": "default: fork on CPU, paddle on GPUs"},
    "tier": {"choices": ("pr", "full"), "help": "default: pr"},
    "strict": {"action": "store_true", "default": None, "help": "a case that cannot run fails"},
    "shard": {"metavar": "I/N", "help": "run the Ith of N parts of equal cost, from 1"},
    "seed": {"type": int, "metavar": "N", "help": "of the weights and the batches; default: 0"},
    "steps": {"type": int, "metavar": "N", "help": "default, and the least: 20"},
    "data": {"metavar": "FILE", "help": "text, or a .bin of tokens, for the language models"},
    "tokenizer": {"metavar": "FILE", "help": "a tokenizer.json; default: bytes"},
    "data_dtype": {"metavar": "DTYPE", "help": "of a .bin made elsewhere, such as uint16"},
    "tolerances": {"metavar": "FILE", "help": "a TOML file of bounds that take priority"},
    "results": {"metavar": "DIR", "help": "where runs are stored; default: amp-results"},
    "fixed_bugs": {"metavar": "ID,...", "help": "known bugs that this Paddle has fixed"},
    "patch": {"action": "append", "metavar": "NAME", "help": "apply a fault or a fix to Paddle"},
}
_STARTER, _SESSION = "ampcheck-starter", "ampcheck-session"


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("ampcheck", "mixed precision under auto-parallel")
    for name, details in _OPTIONS.items():
        group.addoption(f"--amp-{name.replace('_', '-')}", **details)
    parser.addini("amp_project", "the folder from which settings are found; default: the rootdir")


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", "amp: an ampcheck test, parametrized with cases")
    config.addinivalue_line("markers", "amp_together: stays in one shard with its file")
    config.pluginmanager.register(_LazySessionStarter(config), _STARTER)
    if any(config.getoption(f"amp_{name}") is not None for name in _OPTIONS):
        _session(config)  # refuses a bad value before any worker starts


class _LazySessionStarter:
    """xdist's controller collects nothing: it learns of cases from its workers' reports."""

    def __init__(self, config: pytest.Config) -> None:
        self.config, self.started = config, time.time()
        own_id = f"{time.strftime('%Y%m%d-%H%M%S', time.gmtime())}-{os.urandom(4).hex()}"
        self.run_id: str = getattr(config, "workerinput", {}).get("amp_run_id", own_id)
        self._held: list[pytest.TestReport | pytest.CollectReport] = []
        """Failures from before it was known that this run has cases."""

    @pytest.hookimpl(optionalhook=True)
    def pytest_configure_node(self, node: Any) -> None:
        node.workerinput["amp_run_id"] = self.run_id

    def pytest_sessionstart(self) -> None:
        """Killed before it knows its tests, a run must not leave an older pass as the latest."""
        root, plugins = project_folder(self.config), self.config.pluginmanager
        with contextlib.suppress(OSError, pytest.UsageError):
            if (
                plugins.has_plugin(_SESSION)
                or (root / "amp-results").is_dir()
                or re.search(rb"(?s)ampcheck.*results", (root / "pyproject.toml").read_bytes())
            ):
                _session(self.config).hold_latest()

    def pytest_collection_finish(self, session: pytest.Session) -> None:
        if any(map(uses_ampcheck, session.items)):
            _session(self.config)
        if self.config.pluginmanager.has_plugin(_SESSION):
            self._pass_on()
            _session(self.config).begin(session)

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if report.failed:
            self.pytest_runtest_logreport(report)
            # A suite that cannot be imported gives no case, yet the last run must not stand.
            with contextlib.suppress(OSError, pytest.UsageError):
                source = (self.config.rootpath / report.fspath).read_bytes()
                if re.search(rb"\bsuite\(|\bamp_(check|record|runner)\b", source):
                    _session(self.config).is_wanted = True
                    self._pass_on()

    def pytest_runtest_logreport(self, report: pytest.TestReport | pytest.CollectReport) -> None:
        if hasattr(report, "amp") or self.config.pluginmanager.has_plugin(_SESSION):
            self._pass_on(report)
        elif report.failed:
            self._held.append(report)

    def _pass_on(self, *reports: pytest.TestReport | pytest.CollectReport) -> None:
        held, self._held = self._held, []
        for report in (*held, *reports):
            _session(self.config).note(report)


def project_folder(config: pytest.Config) -> Path:
    """Under `ampcheck test` the rootdir is ampcheck's own, and this is the working folder."""
    return config.rootpath / str(config.getini("amp_project"))


def uses_ampcheck(item: pytest.Item) -> bool:
    return not {"amp_runner", "amp_record"}.isdisjoint(getattr(item, "fixturenames", ()))


def _session(config: pytest.Config) -> "AmpSession":
    from ampcheck.plugin.session import AmpSession

    plugins = config.pluginmanager
    if not plugins.has_plugin(_SESSION):
        starter = plugins.get_plugin(_STARTER)
        assert isinstance(starter, _LazySessionStarter)
        options = {name: config.getoption(f"amp_{name}") for name in _OPTIONS}
        plugins.register(AmpSession(config, options, starter.run_id, starter.started), _SESSION)
    session = plugins.get_plugin(_SESSION)
    assert isinstance(session, AmpSession)
    return session


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    if "amp_case" not in metafunc.fixturenames:
        return
    mark = metafunc.definition.get_closest_marker("amp")
    wanted = mark.kwargs if mark else getattr(metafunc.function, "amp_suite", None)
    if wanted is None:
        return
    from ampcheck.errors import AmpcheckError

    try:
        cases = _session(metafunc.config).cases(metafunc.module, **wanted)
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
    """Stores verdicts in the run, and fails, skips or expects the failure of the test by them."""
    session = _session(request.config)

    def record(*verdicts: "Verdict") -> None:
        session.record(verdicts, request.node)

    return record


@pytest.fixture
def amp_check(request: pytest.FixtureRequest, amp_runner: "Runner") -> Callable[..., None]:
    """Trains a case, and fails, skips or expects the failure of the test by its verdict."""
    session = _session(request.config)
    return lambda case: session.check(amp_runner, case, request.node)
