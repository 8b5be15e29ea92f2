"""Selects the tests that reach a change, runs them on the base and the head, and compares."""

import contextlib
import shlex
import shutil
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from ampcheck.checks.outcome import conclude
from ampcheck.checks.verdict import Finding, Verdict
from ampcheck.errors import SetupError
from ampcheck.gate import comparing, reach, selection
from ampcheck.gate.checkout import PACKAGE, ChangedFile, Checkout
from ampcheck.gate.coverage import ChangeCoverage, lines_run, measure_changes
from ampcheck.gate.mutating import HeadRun, MutationResult, try_mutants
from ampcheck.gate.records import Record
from ampcheck.gate.suite import BaseRunner, SuiteRunner, describe_briefly, last_error
from ampcheck.gate.trees import Tree, differing_files
from ampcheck.launch.lines import Lines, joined
from ampcheck.report import digest
from ampcheck.report.recording import Recording

_FIRST_BATCH_SIZE, _BATCH_GROWTH = 6, 4
UNREACHED = "pr/unreached"


@dataclass(frozen=True)
class GateOptions:
    runs_all: bool = False
    stops_at_failure: bool = False
    needs_same_numbers: bool = False
    command: str = "ampcheck pr"
    """The command that runs the gate on this change again."""
    uses_full_tier: bool = False
    """Whether an edit that the pr tier reaches thinly also gets the full tier's tests."""
    mutants: int = 0


class Gate:
    """Tests one change, and records the head's verdicts as judged against the base's."""

    def __init__(
        self,
        checkout: Checkout,
        options: GateOptions,
        recording: Recording,
        say: Callable[[str], None],
    ) -> None:
        self._checkout, self._options = checkout, options
        self._recording, self._say = recording, say
        self.selection_summary = ""
        """A sentence that says which tests were selected, and why."""
        self.numbers = comparing.Numbers()
        self.coverage: ChangeCoverage | None = None
        self.mutation: MutationResult | None = None
        self.fixed: list[str] = []
        self.selected: list[str] = []
        self.is_broken = False
        """Whether the changed Paddle cannot be imported."""
        self._head_records: dict[str, Record] = {}
        self._runs: list[HeadRun] = []
        self._judged: set[str] = set()
        """The tests whose verdicts say something about the change."""
        self._gaps: list[Finding] = []

    def conclusion(self) -> Verdict:
        """Return the outcome of the whole change."""
        cases = self._recording.run.cases
        findings = [Finding("pr", "worse", case.case) for case in digest.failures(cases)]
        if names := [case.case for case in digest.inconclusive(cases)]:
            findings.append(_gap("tests", f"no conclusion came from {digest.abridge(names)}"))
        findings += self._gaps
        if self._options.needs_same_numbers and not (findings or self.numbers.same):
            findings.append(_gap("numbers", "no test that reaches it records its numbers"))
        return conclude(Verdict("pr", "pass", findings=findings, checks_run=sorted(self._judged)))

    def run(self, built_base: BaseRunner, base_tree: Tree, head_tree: Tree, scratch: Path) -> None:
        """Test the change. `built_base` runs the suite on the base's Paddle as it was built."""
        if not self._compiles(head_tree):
            return
        changes = [change for change in self._checkout.changes if change.head is not None]
        built = built_base.tree
        regions = [
            region
            for tree in (base_tree, head_tree)
            for path in differing_files(built, tree)
            for region in reach.changed_regions(path, built.read(path), tree.read(path))
        ]

        def head_runner(base: BaseRunner) -> SuiteRunner:
            folder, watched = scratch / base.suite.settings.tier, [file.path for file in changes]
            return SuiteRunner(base.suite, head_tree, built.package, folder, watched)

        head, known = head_runner(built_base), dict[str, Record]()
        if regions or self._checkout.compiled or self._options.runs_all:
            known = built_base.map()
            tests = self._select(regions, known, built_base.imported, head.moved_fixes)
            self._compare(tests, known, built_base, base_tree, head)
            thin = selection.thinly_reached(regions, known, built_base.imported)
            if thin and self._options.uses_full_tier and not self._has_failed:
                full_base = built_base.in_tier("full")
                further = full_base.map(leaving_out=known)
                if tests := selection.select(thin, further, built_base.imported).tests:
                    self._summarize(f"The full tier has {len(tests)} more for thinly tested edits.")
                    self._compare(tests, further, full_base, base_tree, head_runner(full_base))
                known |= further
        else:
            self.selection_summary = "The change alters no code of Paddle's package."
        # Even a docstring can break the import, where a decorator adds to it.
        if self.is_broken or (changes and not (self.selected or self._is_importable(head))):
            return
        on_import = joined([head.imported, *(run.runner.imported for run in self._runs)])
        on_base = joined([built_base.imported, *(r.lines for r in known.values())])
        self._note_gaps(head_tree, on_import, on_base)
        # A test that does not reach the change runs the lines that it ran before.
        as_before = [record.lines for test, record in known.items() if test not in self.selected]
        before = joined(as_before if self._head_records else [built_base.imported, *as_before])
        now = joined([on_import, *(record.lines for record in self._head_records.values())])
        if known and changes:
            versions = ((built, before), (head_tree, now))
            self.coverage = measure_changes(changes, versions, scratch / "coverage")
        if self._options.mutants and self._head_records and not self._has_failed:
            self.mutation = try_mutants(changes, self._runs, self._options.mutants, self._say)

    @property
    def _has_failed(self) -> bool:
        return bool(digest.failures(self._recording.run.cases))

    def _note_gaps(self, head: Tree, on_import: Lines, on_base: Lines) -> None:
        """Note each changed function that no test ran, or that no test with a verdict ran."""

        def unreached(tests: Collection[str]) -> list[str]:
            ran = joined([on_import, *(self._head_records[test].lines for test in tests)])
            return [
                part
                for change in self._checkout.changes
                if change.has_edits
                for part, has_run in _parts_run(change, head, ran, on_base).items()
                if not (tests and has_run)
            ]

        missed = unreached(self._head_records)
        unjudged = [part for part in unreached(self._judged) if part not in missed]
        if unjudged or (self._checkout.compiled and not self._judged):
            where = digest.abridge(unjudged or self._checkout.compiled)
            message = f"the tests that reach {where} are skipped, stopped or fail on the base too"
            self._gaps.append(_gap("unjudged", message))
        elif missed or not self._judged:
            is_partial = 0 < len(missed) < len(unreached(()))
            what = f"its edits to {digest.abridge(missed)}" if is_partial else "it"
            self._gaps.append(_gap("unreached", f"no test reaches {what}"))

    def _compiles(self, head: Tree) -> bool:
        for change in self._checkout.changes:
            try:
                for text in (change.head, head.read(change.path)):
                    compile(text or b"", PACKAGE + change.path, "exec", dont_inherit=True)
            except (SyntaxError, ValueError) as error:
                self._note_broken(f"{PACKAGE}{change.path} is not valid Python: {error}")
        return not self.is_broken

    def _note_broken(self, why: str) -> None:
        self.is_broken, findings = True, [Finding("pr", "broken", why)]
        verdict = Verdict("import paddle", "error", findings=findings, kind="test")
        self._recording.add(conclude(verdict))

    def _select(
        self,
        regions: Sequence[reach.ChangedRegion],
        known: dict[str, Record],
        imported: Lines,
        moved_fixes: Collection[str],
    ) -> list[str]:
        reason_for_all = ""
        if compiled := self._checkout.compiled:
            reason_for_all = f"the change has compiled code, in {digest.abridge(compiled)}"
        elif self._options.runs_all:
            reason_for_all = "--all was given"
        elif not imported:  # without it, a change that runs on import would seem to reach nothing
            reason_for_all = "the map has no lines for this Paddle"
        chosen = selection.select(regions, known, imported, reason_for_all, moved_fixes)
        if chosen.reason_for_all:
            self._summarize(f"All {len(known)} tests are selected, since {chosen.reason_for_all}.")
        else:
            self._summarize(f"{len(chosen.tests)} of {len(known)} tests reach the change.")
        return chosen.tests

    def _summarize(self, sentence: str) -> None:
        self.selection_summary = f"{self.selection_summary} {sentence}".strip()
        self._say(sentence)

    def _compare(
        self,
        tests: list[str],
        known: dict[str, Record],
        built_base: BaseRunner,
        base_tree: Tree,
        head: SuiteRunner,
    ) -> None:
        """Run the tests on the head, and on the base where the cache lacks them, and judge them."""
        self.selected += tests
        head.limit_pauses(known.values())
        self._recording.expect(
            Verdict(v.case, "skip", v.model, v.layout, v.precision, v.features, kind=v.kind)
            for test in tests
            for v in known[test].verdicts
        )
        base = built_base.for_tree(base_tree) if base_tree.files else built_base
        ran: dict[str, Record] = {}
        self._runs.append(HeadRun(head, ran))
        for batch, missing in self._batches(base, tests):
            base.refresh(missing)
            bases = base.cached(batch)
            with contextlib.closing(head.run(batch)) as records:
                for record in records:
                    if record.stopped_the_run:
                        if self._is_importable(head):
                            why = last_error(record)
                            raise SetupError(f"the suite cannot run on the change: {why}")
                        return
                    self._head_records[record.test] = ran[record.test] = record
                    verdicts = self._judge(bases[record.test], record)
                    progress = f"{len(self._head_records)}/{len(self.selected)}"
                    self._say(f"head {progress} {describe_briefly(verdicts)}")
                    if self._options.stops_at_failure and digest.failures(verdicts):
                        return
        # Rerun cached failures: one that the machine caused would excuse every later change.
        cached_failures = [
            test
            for test, before in base.cached(ran.keys() - base.fresh).items()
            if digest.failures(before.verdicts)
            and digest.failures(self._head_records[test].verdicts)
        ]
        base.refresh(cached_failures)
        for test, before in base.cached(cached_failures).items():
            self._judge(before, self._head_records[test])

    def _batches(self, base: BaseRunner, rest: list[str]) -> Iterator[tuple[list[str], list[str]]]:
        """Yield each batch of tests, with those of them that must first run on the base."""
        cached = base.cached(rest)
        ready = {test for test in cached if cached[test].machine == base.suite.machine}
        is_gradual = self._options.stops_at_failure and len(ready) < len(rest)
        size = _FIRST_BATCH_SIZE if is_gradual else len(rest)
        while rest:
            batch, rest, size = rest[:size], rest[size:], size * _BATCH_GROWTH
            yield batch, [test for test in batch if test not in ready]

    def _is_importable(self, head: SuiteRunner) -> bool:
        if error := head.import_error():
            self._note_broken(f"the changed Paddle cannot be imported:\n{error}")
        return not error

    def _judge(self, base: Record, head: Record) -> list[Verdict]:
        verdicts = []
        for before, after in comparing.pairs(base.verdicts, head.verdicts):
            if comparing.are_comparable(before, after):
                self.numbers.add(before, after)
            verdict = comparing.judge_against_base(before, after, self._options.needs_same_numbers)
            if digest.was_judged(verdict):
                self._judged.add(head.test)
            if verdict.verdict == "pass" and before.verdict not in ("pass", "skip"):
                self.fixed.append(verdict.case)
            name, bracket, parameters = head.test.rpartition("::")[2].partition("[")
            command = f"{self._options.command} -k {shlex.quote(bracket + parameters or name)}"
            verdicts.append(replace(verdict, command=command, log_dir=self._copy_logs(verdict)))
            self._recording.add(verdicts[-1])
        return verdicts

    def _copy_logs(self, verdict: Verdict) -> str:
        if not (verdict.log_dir and Path(verdict.log_dir).is_dir()):
            return ""
        kept = self._recording.folder / "logs" / Path(verdict.log_dir).name
        return str(shutil.copytree(verdict.log_dir, kept, dirs_exist_ok=True))


def _gap(kind: str, message: str) -> Finding:
    return Finding("pr", kind, message, inconclusive=True)


def _parts_run(change: ChangedFile, head: Tree, on_head: Lines, on_base: Lines) -> dict[str, bool]:
    """Return whether each changed function ran, or the file as a whole if no function changed.

    A deleted file counts as run if the base used it, and one without code if the head imports it.
    """
    path = PACKAGE + change.path
    if change.head is None:
        return {path: change.path in on_base}
    ran = lines_run(change.head, head.read(change.path), on_head.get(change.path, 0))
    return {
        f"{function} in {path}" if function else path: (
            any(wanted >> line & 1 for line in ran) if wanted else change.path in on_head
        )
        for function, wanted in reach.lines_to_test(change.path, change.base, change.head).items()
    }
