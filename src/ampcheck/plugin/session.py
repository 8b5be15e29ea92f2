"""The plugin's work once there are cases: running them, and storing and summing up the verdicts."""

import contextlib
from collections.abc import Generator, Iterator, Mapping, Sequence
from types import ModuleType
from typing import TYPE_CHECKING, Any

import pytest

from ampcheck import matrix
from ampcheck.case import Case
from ampcheck.errors import AmpcheckError, SetupError, UsageError
from ampcheck.known_bugs import fixed_bug_notes
from ampcheck.model import Model, ModelRef
from ampcheck.models import MODELS
from ampcheck.plugin import ordering
from ampcheck.plugin.ledger import Ledger
from ampcheck.plugin.ordering import case_of
from ampcheck.report import digest, results, terminal
from ampcheck.session import drop_scratch, open_runner, store_run
from ampcheck.settings import load_settings
from ampcheck.support import checked_case
from ampcheck.user_models import find_model_ref
from ampcheck.verdict import identity

if TYPE_CHECKING:
    from ampcheck.runner import Runner

_OUTCOME = pytest.StashKey[dict[str, Any]]()


class AmpSession:
    def __init__(
        self, config: pytest.Config, options: Mapping[str, Any], run_id: str, started: float
    ) -> None:
        self.started, self.is_worker = started, hasattr(config, "workerinput")
        given = dict(options)
        shard, self.patches = given.pop("shard"), tuple(dict.fromkeys(given.pop("patch") or ()))
        try:
            self.shard = None if shard is None else ordering.parse_shard(shard)
            self.settings = load_settings(config.rootpath, given)
            if self.patches:
                from ampcheck.patching import check_names

                check_names(self.patches)
        except AmpcheckError as error:
            raise pytest.UsageError(f"ampcheck: {error}") from None
        self.folder = self.settings.results.absolute() / "runs" / run_id
        self.models: dict[str, ModelRef] = dict(MODELS)
        self.ledger = Ledger()
        self._own_models: dict[str, Model] = {}
        self._has_told_selection = False
        self._summary: list[str] = []

    def cases(
        self,
        module: ModuleType,
        model: Model | None = None,
        cases: Sequence[str] | None = None,
        topic: str | None = None,
    ) -> list[Case]:
        """The keyword arguments are those of the `amp` mark."""
        if model is None:
            found = [
                case for case in matrix.tier(self.settings.tier) if matrix.topic(case) == topic
            ]
        elif cases is None:
            found = matrix.for_model(self._register(model, module), self.settings.tier)
        else:
            ref = self._register(model, module)
            found = [checked_case(f"{ref.name}-{name}", {ref.name: ref}) for name in cases]
        if not found:  # pytest would skip the test
            raise UsageError("it has no cases. Give its amp mark a model, or another topic.")
        return list(dict.fromkeys(found))

    def _register(self, model: Model, module: ModuleType) -> ModelRef:
        if model.name not in self._own_models:
            self.models[model.name] = find_model_ref(model, module)
        if self._own_models.setdefault(model.name, model) is not model:
            raise UsageError(
                f"another model is named {model.name!r} too, at {self.models[model.name].source}. "
                "Rename one, or their cases would have the same names."
            )
        return self.models[model.name]

    @pytest.hookimpl(trylast=True)
    def pytest_collection_modifyitems(
        self, config: pytest.Config, items: list[pytest.Item]
    ) -> None:
        if self.shard:
            ordering.keep_shard(config, items, *self.shard)
        if self.is_worker:
            ordering.put_big_cases_first(items)

    @contextlib.contextmanager
    def open_runner(self, session: pytest.Session) -> Iterator["Runner"]:
        with _as_failure(session), open_runner(self.settings, self.folder) as runner:
            runner.patches = self.patches
            yield runner

    def check(self, runner: "Runner", case: Case, item: pytest.Item) -> None:
        with _as_failure(item.session):
            verdict = runner.judge(case, self.models[case.model])
        launcher = runner.runs.launcher
        facts = {"device": launcher.device, "launcher": launcher.kind}
        item.stash[_OUTCOME] = {"verdict": results.verdict_to_json(verdict), "facts": facts}
        if verdict.verdict == "skip":
            pytest.skip(verdict.notes[0])
        if verdict.verdict == "known-bug":
            bugs = ", ".join(digest.known_bugs(verdict))
            pytest.xfail(f"known bug {bugs}: {verdict.findings[0].code}")
        if verdict.verdict != "pass":
            pytest.fail(terminal.describe_failure(verdict), pytrace=False)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(self, item: pytest.Item) -> Generator[None, Any, Any]:
        report = yield
        # xdist carries a report's attributes to its controller.
        if not self._has_told_selection:
            self._has_told_selection = True
            cases = {one.nodeid: case_of(one) for one in item.session.items}
            report.amp = {"selected": {test: identity(c) for test, c in cases.items() if c}}
        elif report.when == "call" and _OUTCOME in item.stash:
            report.amp = item.stash[_OUTCOME]
        return report

    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        if self.is_worker or session.config.getoption("setuponly", False):
            return
        drop_scratch(self.folder)
        was_stopped = bool(session.shouldfail) or session.exitstatus == pytest.ExitCode.INTERRUPTED
        if not (verdicts := self.ledger.verdicts(was_stopped)):
            return
        facts = {"tier": self.settings.tier, "shard": "/".join(map(str, self.shard or ()))}
        is_red = bool(digest.failures(verdicts))
        try:
            run = store_run(
                self.folder, self.settings, verdicts, self.started, **facts, **self.ledger.facts
            )
            self._summary = [*terminal.summary_lines(run), *fixed_bug_notes(verdicts)]
            self._summary += [f"Paddle was patched with {name}" for name in self.patches]
            self._summary.append(f"results: {self.folder}")
        except AmpcheckError as error:
            self._summary, is_red = [f"no results were stored: {error}"], True
        if is_red and session.exitstatus == pytest.ExitCode.OK:
            session.exitstatus = pytest.ExitCode.TESTS_FAILED

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        if self._summary:
            terminalreporter.section("ampcheck")
            terminalreporter.write_line("\n".join(self._summary))


@contextlib.contextmanager
def _as_failure(session: pytest.Session) -> Iterator[None]:
    """pytest then shows the message alone, without a traceback."""
    try:
        yield
    except AmpcheckError as error:
        if isinstance(error, SetupError):  # every other case would only say the same
            session.shouldfail = "ampcheck cannot run here"
        raise pytest.fail.Exception(f"ampcheck: {error}", pytrace=False) from None
