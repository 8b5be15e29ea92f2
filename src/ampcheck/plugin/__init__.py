"""The pytest plugin. Until a test with the `amp` mark is collected, it only adds options."""

import os
import time
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import pytest

if TYPE_CHECKING:
    from ampcheck.plugin.session import AmpSession
    from ampcheck.runner import Runner

_RUN_ID = pytest.StashKey[str]()
_SESSION_PLUGIN = "ampcheck-session"


def pytest_addoption(parser: pytest.Parser) -> None:
    add = parser.getgroup("ampcheck", "mixed precision under auto-parallel").addoption
    add("--amp-device", choices=("auto", "gpu", "cpu"), help="default: auto")
    add("--amp-launcher", choices=("fork", "paddle"), help="default: fork on CPU, paddle on GPUs")
    add("--amp-tier", choices=("pr", "full"), help="default: pr")
    add("--amp-strict", action="store_true", default=None, help="a case that cannot run fails")
    add("--amp-shard", metavar="I/N", help="run the Ith of N parts of equal cost, from 1")
    add("--amp-seed", type=int, metavar="N", help="of the weights and the batches; default: 0")
    add("--amp-data", metavar="FILE", help="text, or a .bin of tokens, for the language models")
    add("--amp-results", metavar="DIR", help="where runs are stored; default: amp-results")
    add("--amp-patch", action="append", metavar="NAME", help="apply a fault or a fix to Paddle")


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", "amp: an ampcheck test, parametrized with cases")
    own_id = f"{time.strftime('%Y%m%d-%H%M%S', time.gmtime())}-{os.urandom(4).hex()}"
    config.stash[_RUN_ID] = getattr(config, "workerinput", {}).get("amp_run_id", own_id)
    config.pluginmanager.register(_Doorbell(config))


class _Doorbell:
    """xdist's controller collects nothing: it learns of cases from its workers' reports."""

    def __init__(self, config: pytest.Config) -> None:
        self.config, self.started = config, time.time()

    @pytest.hookimpl(optionalhook=True)
    def pytest_configure_node(self, node: Any) -> None:
        node.workerinput["amp_run_id"] = self.config.stash[_RUN_ID]

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if hasattr(report, "amp") or self.config.pluginmanager.has_plugin(_SESSION_PLUGIN):
            _session(self.config).note(report, self.started)


def _session(config: pytest.Config) -> "AmpSession":
    from ampcheck.plugin.session import AmpSession

    if not config.pluginmanager.has_plugin(_SESSION_PLUGIN):
        config.pluginmanager.register(AmpSession(config, config.stash[_RUN_ID]), _SESSION_PLUGIN)
    session = config.pluginmanager.get_plugin(_SESSION_PLUGIN)
    assert isinstance(session, AmpSession)
    return session


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    if "amp_case" in metafunc.fixturenames and (
        mark := metafunc.definition.get_closest_marker("amp")
    ):
        cases = _session(metafunc.config).cases(**mark.kwargs)
        metafunc.parametrize("amp_case", cases, ids=str)


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config: pytest.Config, items: list[pytest.Item]) -> None:
    if config.getoption("amp_shard") or config.pluginmanager.has_plugin(_SESSION_PLUGIN):
        from ampcheck.plugin.ordering import arrange

        arrange(config, items)


@pytest.fixture(scope="session")
def amp_runner(pytestconfig: pytest.Config) -> Iterator["Runner"]:
    with _session(pytestconfig).open_runner() as runner:
        yield runner


@pytest.fixture
def amp_check(request: pytest.FixtureRequest, amp_runner: "Runner") -> Callable[..., None]:
    """Trains a case, and fails, skips or expects the failure of the test by its verdict."""
    session = _session(request.config)
    return lambda case: session.check(amp_runner, case, request.node)
