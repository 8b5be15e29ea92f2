"""The plugin's work once there are cases: running them, and storing and summing up the verdicts."""

import contextlib
from collections.abc import Generator, Iterator, Sequence
from typing import Any

import pytest

from ampcheck import matrix
from ampcheck.case import Case
from ampcheck.errors import AmpcheckError
from ampcheck.known_bugs import fixed_bug_notes
from ampcheck.model import Model, ModelRef
from ampcheck.models import MODELS
from ampcheck.report import results, terminal
from ampcheck.runner import Runner, identity
from ampcheck.session import drop_scratch, open_runner, store_run
from ampcheck.settings import load_settings
from ampcheck.support import checked_case
from ampcheck.user_models import find_model_ref
from ampcheck.verdict import Finding, Verdict

_SETTINGS = ("device", "launcher", "tier", "strict", "seed", "data", "results")
_OUTCOME = pytest.StashKey[dict[str, Any]]()


class AmpSession:
    def __init__(self, config: pytest.Config, run_id: str) -> None:
        self.config = config
        with _as_failure():
            options = {key: config.getoption(f"amp_{key}") for key in _SETTINGS}
            self.settings = load_settings(config.rootpath, options)
        self.folder = self.settings.results.absolute() / "runs" / run_id
        self.models: dict[str, ModelRef] = dict(MODELS)
        self.verdicts: dict[str, Verdict] = {}
        self.facts = {"tier": self.settings.tier, "shard": config.getoption("amp_shard") or ""}
        self.started = 0.0
        self.summary: list[str] = []

    def cases(
        self,
        model: Model | None = None,
        cases: Sequence[str] | None = None,
        namespace: dict[str, Any] | None = None,
        topic: str | None = None,
    ) -> list[Case]:
        """The arguments are those of the `amp` mark."""
        if model is None:
            return [case for case in matrix.tier(self.settings.tier) if matrix.topic(case) == topic]
        with _as_failure():
            ref = self.models[model.name] = find_model_ref(model, namespace or {})
            if cases is None:
                return matrix.for_model(ref, self.settings.tier)
            return [checked_case(f"{ref.name}-{name}", {ref.name: ref}) for name in cases]

    @contextlib.contextmanager
    def open_runner(self) -> Iterator[Runner]:
        with _as_failure(), open_runner(self.settings, self.folder) as runner:
            runner.patches = tuple(self.config.getoption("amp_patch") or ())
            yield runner

    def check(self, runner: Runner, case: Case, item: pytest.Item) -> None:
        with _as_failure():
            verdict = runner.judge(case, self.models[case.model])
        launcher = runner.runs.launcher
        facts = {"device": launcher.device, "launcher": launcher.kind}
        item.stash[_OUTCOME] = {"verdict": results.verdict_to_json(verdict), "facts": facts}
        if verdict.verdict == "skip":
            pytest.skip(verdict.notes[0])
        if verdict.verdict == "known-bug":
            pytest.xfail(str(verdict.findings[0]).partition("\n")[0])
        if verdict.verdict != "pass":
            pytest.fail(terminal.describe_failure(verdict), pytrace=False)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(self, item: pytest.Item) -> Generator[None, Any, Any]:
        report = yield
        if case := case_of(item):  # xdist carries a report's attributes to its controller
            outcome = item.stash.get(_OUTCOME, {}) if report.when == "call" else {}
            report.amp = {"case": identity(case), **outcome}
        return report

    def note(self, report: pytest.TestReport, started: float) -> None:
        """A case counts as an error from its start until its verdict arrives."""
        if not (amp := getattr(report, "amp", None)):
            return
        self.started = started
        self.facts |= amp.get("facts", {})
        if "verdict" in amp:
            self.verdicts[report.nodeid] = results.verdict_from_json(amp["verdict"])
        elif report.when != "teardown":
            reason = report.longreprtext or "the test ended without a verdict"
            lost = [Finding("run", "unfinished", reason)]
            self.verdicts[report.nodeid] = Verdict(verdict="error", findings=lost, **amp["case"])

    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        if hasattr(self.config, "workerinput"):
            return
        drop_scratch(self.folder)
        if not self.verdicts:
            return
        verdicts = sorted(self.verdicts.values(), key=lambda verdict: verdict.case)
        try:
            run = store_run(self.folder, self.settings, verdicts, self.started, **self.facts)
            self.summary = [*terminal.summary_lines(run), *fixed_bug_notes(verdicts)]
            self.summary.append(f"results: {self.folder}")
        except AmpcheckError as error:
            self.summary = [str(error)]
            session.exitstatus = pytest.ExitCode.TESTS_FAILED

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        if self.summary:
            terminalreporter.section("ampcheck")
            terminalreporter.write_line("\n".join(self.summary))


def case_of(item: pytest.Item) -> Case | None:
    callspec = getattr(item, "callspec", None)
    return callspec.params.get("amp_case") if callspec else None


@contextlib.contextmanager
def _as_failure() -> Iterator[None]:
    """pytest then shows the message alone, without a traceback."""
    try:
        yield
    except AmpcheckError as error:
        raise pytest.fail.Exception(f"ampcheck: {error}", pytrace=False) from None
