"""Runs the cases of a pytest session, stores their verdicts and prints the summary."""

import contextlib
import hashlib
from collections.abc import Generator, Iterator, Mapping, Sequence
from dataclasses import replace
from types import ModuleType
from typing import TYPE_CHECKING

import pytest

from ampcheck.cases import matrix
from ampcheck.cases.case import Case
from ampcheck.cases.model_refs import MODELS, ModelRef
from ampcheck.cases.support import checked_case
from ampcheck.checks.verdict import Verdict
from ampcheck.errors import AmpcheckError, SetupError, UsageError
from ampcheck.known_bugs import fixed_bug_notes
from ampcheck.models.api import Model
from ampcheck.models.loading import find_model_ref
from ampcheck.plugin import ordering, project_folder, uses_ampcheck
from ampcheck.plugin.ordering import case_of
from ampcheck.report import digest, pytest_reports, results, terminal
from ampcheck.report.pytest_reports import Attachment, PytestReport, attachment_of
from ampcheck.report.recording import INTERRUPTED, Recording
from ampcheck.report.shards import parse_shard
from ampcheck.running.fixes import judge_for_pr
from ampcheck.running.session import DiagnosisInterrupted, blank_case_verdict, open_runner
from ampcheck.settings import load_settings

if TYPE_CHECKING:
    from ampcheck.running.runner import Runner

_VERDICTS = pytest.StashKey[list[Verdict]]()
_KNOWN_TO_WORKERS = ("selection", "warnings", "device", "launcher")
"""The fields of the Run that xdist's controller must take from its workers' reports."""


class AmpSession:
    def __init__(
        self, config: pytest.Config, options: Mapping[str, object], started: float, suffix: str
    ) -> None:
        self.is_worker = hasattr(config, "workerinput")
        self._is_dry_run = any(
            config.getoption(name, False) for name in ("collectonly", "setuponly")
        )
        shard = config.getoption("amp_shard")
        self.patches = tuple(dict.fromkeys(config.getoption("amp_patch") or ()))
        try:
            self.shard = None if shard is None else parse_shard(shard)
            self.settings = load_settings(project_folder(config), options)
            if self.patches:
                from ampcheck.patches.patching import check_names

                check_names(self.patches)
        except AmpcheckError as error:
            raise pytest.UsageError(f"ampcheck: {error}") from None
        self.recording = Recording(
            self.settings,
            results.new_run_id(started, suffix),
            started,
            tier=self.settings.tier,
            shard="/".join(map(str, self.shard or ())),
            patches=list(self.patches),
        )
        self._should_store = self.shard is not None
        """Whether to store this run. A shard is stored even if it has no amp test."""
        self._has_only_other_tests = False
        self._storage_error: AmpcheckError | None = None
        self._session: pytest.Session | None = None
        self.models: dict[str, ModelRef] = dict(MODELS)
        self._collector = pytest_reports.VerdictCollector()
        self._own_models: dict[str, Model] = {}
        self._has_sent_selection = False
        self._summary: list[str] = []

    def cases(
        self,
        module: ModuleType,
        model: Model | None = None,
        cases: Sequence[str] | None = None,
        topic: str | None = None,
        nightly: Sequence[str] = (),
    ) -> list[Case]:
        """Return the cases that an `amp` mark with these keyword arguments selects."""
        if model is None:
            found = matrix.select(self.settings.tier, cases, nightly, topic)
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
            selection = "\n".join(sorted(item.nodeid for item in items)).encode(errors="replace")
            self.recording.run.selection = hashlib.sha256(selection).hexdigest()[:12]
            ordering.keep_shard(config, items, *self.shard)
        if self.is_worker:
            ordering.put_big_cases_first(items)

    def hold_latest(self) -> None:
        if not (self.is_worker or self._is_dry_run):
            with contextlib.suppress(AmpcheckError):  # reported later, if this run has amp tests
                self.recording.hold_latest()

    def begin(self, session: pytest.Session) -> None:
        """Start storing the run, once its tests are selected. xdist's controller never calls it."""
        amp_tests = filter(uses_ampcheck, session.items)
        self._collector.selected = {item.nodeid: self._blank_verdict(item) for item in amp_tests}
        self.recording.run.warnings = self.settings.unused_tolerances(self.models)
        self._should_store |= bool(self._collector.selected)
        if self._should_store and not self._is_dry_run:
            self.recording.run.cases = self._collector.verdicts(has_ended=False)
            try:
                self.recording.begin()
            except AmpcheckError as error:
                self._storage_error = error

    def _blank_verdict(self, item: pytest.Item) -> Verdict:
        if (case := case_of(item)) and case.model in self.models:
            return blank_case_verdict(case, self.models[case.model], self.settings, self.patches)
        return pytest_reports.blank_verdict(item)

    def pytest_runtest_setup(self, item: pytest.Item) -> None:
        if self._storage_error and uses_ampcheck(item):
            with _as_failure(item.session):
                raise self._storage_error

    @contextlib.contextmanager
    def open_runner(self, session: pytest.Session) -> Iterator["Runner"]:
        with _as_failure(session), open_runner(self.settings, self.recording.folder) as runner:
            runner.patches, launcher = self.patches, runner.runs.launcher
            self.recording.run.device, self.recording.run.launcher = launcher.device, launcher.kind
            yield runner

    def check(self, runner: "Runner", case: Case, item: pytest.Item) -> None:
        with _as_failure(item.session):
            # Known bugs are fixed only for built-in models: users need results on their own Paddle.
            is_built_in = self.models[case.model] is MODELS.get(case.model)
            try:
                if self.settings.tier == "pr" and is_built_in:
                    verdict = judge_for_pr(runner, case)
                else:
                    verdict = runner.judge(case, self.models[case.model])
            except DiagnosisInterrupted as interrupt:  # report the failure, and then stop
                verdict, item.session.shouldstop = interrupt.verdict, INTERRUPTED
        self.record([verdict], item)

    def record(self, verdicts: Sequence[Verdict], item: pytest.Item) -> None:
        if not verdicts:
            pytest.fail("ampcheck: this test gave no verdict.", pytrace=False)
        item.stash.setdefault(_VERDICTS, []).extend(verdicts)
        if problems := digest.problems(verdicts):
            pytest.fail("\n\n".join(map(terminal.describe_failure, problems)), pytrace=False)
        worst = max(verdicts, key=digest.severity)
        if worst.verdict == "skip":
            pytest.skip(worst.notes[0])
        if worst.verdict == "known-bug":
            bugs = ", ".join(digest.known_bugs(worst))
            pytest.xfail(f"known bug {bugs}: {worst.findings[0].code}")

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(
        self, item: pytest.Item
    ) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        report = yield
        run = replace(self.recording.run, cases=[])
        if not self._has_sent_selection:
            self._has_sent_selection = True
            pytest_reports.attach(report, Attachment(run, selected=self._collector.selected))
        elif report.when == "call" and _VERDICTS in item.stash:
            pytest_reports.attach(report, Attachment(run, verdicts=item.stash[_VERDICTS]))
        return report

    @pytest.hookimpl(tryfirst=True)
    def pytest_report_teststatus(self, report: pytest.TestReport) -> tuple[str, str, str] | None:
        """Label an inconclusive test as such. pytest has no such outcome, so it still fails."""
        verdicts = attachment_of(report).verdicts if report.failed else []
        if digest.inconclusive(verdicts) and not digest.failures(verdicts):
            return "failed", "?", "INCONCLUSIVE"
        return None

    def add_report(self, report: PytestReport) -> None:
        if self.is_worker or self._is_dry_run:
            return
        self._collector.add(report)
        run, workers_run = self.recording.run, attachment_of(report).run
        for name in _KNOWN_TO_WORKERS if workers_run else ():
            setattr(run, name, getattr(workers_run, name) or getattr(run, name))
        # A file that cannot be collected may hold amp tests, so the last run must not stay latest.
        if self._collector.selected or isinstance(report, pytest.CollectReport):
            self._should_store = True
        if not self._should_store:
            self._has_only_other_tests = True
            self.recording.restore_latest()
        if self._collector.selected and (report.failed or hasattr(report, "amp")):
            run.cases = self._collector.verdicts(has_ended=False)
            with contextlib.suppress(AmpcheckError):  # reported when the final write fails
                self.recording.begin()
                self.recording.save(is_urgent=report.failed)

    @pytest.hookimpl(trylast=True)
    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        # An interrupted collection has selected nothing yet.
        was_interrupted = session.exitstatus == pytest.ExitCode.INTERRUPTED
        is_undecided = was_interrupted and not (self._has_only_other_tests or session.testsfailed)
        if self.is_worker or self._is_dry_run or not (self._should_store or is_undecided):
            self.recording.restore_latest()
            return
        was_stopped = was_interrupted or bool(session.shouldfail or session.shouldstop)
        run = self.recording.run
        run.cases = self._collector.verdicts(has_ended=True, was_stopped=was_stopped)
        try:
            self.recording.finish(self._why_unfinished(session))
            self._session = session
            self._summary = [*fixed_bug_notes(run.cases), *terminal.summary_lines(run)]
            self._summary.append(f"results: {self.recording.folder}")
            should_fail = run.status != "passed" and not self._may_judge_nothing(run)
        except AmpcheckError as error:
            self._summary, should_fail = [f"no results were stored: {error}"], True
        if should_fail and session.exitstatus == pytest.ExitCode.OK:
            session.exitstatus = pytest.ExitCode.TESTS_FAILED

    def _why_unfinished(self, session: pytest.Session) -> str:
        if digest.problems(self.recording.run.cases):
            if self._collector.pending_tests or not self._collector.selected:
                return "it stopped before its last test"
        elif session.exitstatus == pytest.ExitCode.INTERRUPTED:
            return INTERRUPTED
        elif session.exitstatus != pytest.ExitCode.OK or self._collector.pending_tests:
            return f"pytest ended with status {int(session.exitstatus)}"
        return ""

    def _may_judge_nothing(self, run: results.Run) -> bool:
        """Whether to exit with 0 without a judged test: all were skipped, or this is one shard."""
        is_shard = self.shard is not None and self.shard[1] > 1
        only_skips = all(case.verdict == "skip" for case in run.cases)
        return not (run.unfinished or digest.problems(run.cases)) and (is_shard or only_skips)

    def pytest_unconfigure(self) -> None:
        """Store the run again if another plugin has made the session fail since it was stored."""
        if self._session and self._session.exitstatus and self.recording.run.status == "passed":
            self.recording.finish(self._why_unfinished(self._session))

    def pytest_terminal_summary(self, terminalreporter: "pytest.TerminalReporter") -> None:
        if self._summary:
            terminalreporter.section("ampcheck")
            terminalreporter.write_line("\n".join(self._summary))


@contextlib.contextmanager
def _as_failure(session: pytest.Session) -> Iterator[None]:
    """Turn an AmpcheckError into a test failure that shows its message without a traceback."""
    try:
        yield
    except AmpcheckError as error:
        if isinstance(error, SetupError):  # every other case would fail in the same way
            session.shouldfail = "ampcheck cannot run here"
        raise pytest.fail.Exception(f"ampcheck: {error}", pytrace=False) from None
