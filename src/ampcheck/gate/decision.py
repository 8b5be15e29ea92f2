"""From a checkout and two Paddles to verdicts: choose the tests, run them, and compare."""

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
from ampcheck.gate.checkout import PACKAGE, Change, Checkout
from ampcheck.gate.coverage import FileCoverage, coverage_of, lines_run
from ampcheck.gate.records import Record
from ampcheck.gate.suite import Base, Side, in_brief, last_words
from ampcheck.gate.trees import Tree, differing_files
from ampcheck.launch.lines import Lines, joined
from ampcheck.report import digest
from ampcheck.report.recording import Recording

_FIRST_BATCH, _GROWTH = 6, 4
UNREACHED = "pr/unreached"


@dataclass(frozen=True)
class GateOptions:
    runs_all: bool = False
    stops_at_red: bool = False
    needs_same_numbers: bool = False
    command: str = "ampcheck pr"
    """Runs the gate on this change again."""


class Gate:
    """`run` adds to the recording the head's verdicts, as the change answers for them."""

    def __init__(
        self,
        checkout: Checkout,
        options: GateOptions,
        recording: Recording,
        say: Callable[[str], None],
    ) -> None:
        self._checkout, self._options, self._recording, self._say = (
            checkout,
            options,
            recording,
            say,
        )
        self.choice = ""
        """Which tests were chosen, and why."""
        self.numbers = comparing.Numbers()
        self.coverage: list[FileCoverage] = []
        self.mended: list[str] = []
        self.selected: list[str] = []
        self.is_broken = False
        """The changed Paddle cannot even be imported."""
        self._heads: dict[str, Record] = {}
        self._judged: set[str] = set()
        """The tests whose verdicts say something about the change."""
        self._gaps: list[Finding] = []

    def conclusion(self) -> Verdict:
        """The outcome of the whole change."""
        cases = self._recording.run.cases
        findings = [Finding("pr", "worse", case.case) for case in digest.failures(cases)]
        if names := [case.case for case in digest.inconclusive(cases)]:
            findings.append(_gap("tests", f"no conclusion came from {digest.abridge(names)}"))
        findings += self._gaps
        if self._options.needs_same_numbers and not (findings or self.numbers.same):
            findings.append(_gap("numbers", "no test that reaches it records its numbers"))
        return conclude(Verdict("pr", "pass", findings=findings, checks_run=sorted(self._judged)))

    def run(self, mapped: Base, base_tree: Tree, head_tree: Tree, scratch: Path) -> None:
        """`mapped` is the suite on the base's Paddle as it was built."""
        if not self._compiles(head_tree):
            return
        changes = [change for change in self._checkout.changes if change.head is not None]
        suite, built = mapped.suite, mapped.tree
        spots = [
            spot
            for tree in (base_tree, head_tree)
            for path in differing_files(built, tree)
            for spot in reach.spots(path, built.read(path), tree.read(path))
        ]
        why_all = "--all was given" if self._options.runs_all else ""
        if self._checkout.compiled:
            why_all = f"the change has compiled code, in {digest.abridge(self._checkout.compiled)}"
        watched = [change.path for change in changes]
        head = Side(suite, head_tree, built.package, scratch / "head", watched)
        known: dict[str, Record] = {}
        if spots or why_all:
            known = mapped.map()
            self._select(spots, known, mapped.imported, why_all, head.moved_fixes)
            base = mapped
            if base_tree.files:
                base = Base(suite, base_tree, scratch / "base", self._say)
            self._compare(base, head)
        else:
            self.choice = "The change alters no code of Paddle's package."
        # Even a docstring can break the import, where a decorator adds to it.
        if changes and not (self.selected or self._is_importable(head)):
            return
        if self.is_broken:
            return
        self._note_gaps(head, joined([mapped.imported, *(r.lines for r in known.values())]))
        # A test that does not reach the change runs the lines that it ran before.
        as_before = [record.lines for test, record in known.items() if test not in self.selected]
        before = joined(as_before if self._heads else [mapped.imported, *as_before])
        now = joined([head.imported, *(record.lines for record in self._heads.values())])
        for change in changes if known else ():
            sides = ((built, before), (head_tree, now))
            runs = [(tree.read(change.path), ran.get(change.path, 0)) for tree, ran in sides]
            self.coverage.append(coverage_of(change, runs))

    def _note_gaps(self, head: Side, on_base: Lines) -> None:
        """Each changed file needs a test that ran its change and gave a verdict on it."""

        def unreached(tests: Collection[str]) -> list[str]:
            ran = joined([head.imported, *(self._heads[test].lines for test in tests)])
            changes = [change for change in self._checkout.changes if change.has_edits]
            return [
                PACKAGE + change.path
                for change in changes
                if not (tests and _was_run(change, head.tree, ran, on_base))
            ]

        missed = unreached(self._heads)
        unjudged = [path for path in unreached(self._judged) if path not in missed]
        if unjudged or (self._checkout.compiled and not self._judged):
            where = digest.abridge(unjudged or self._checkout.compiled)
            message = f"the tests that reach {where} are skipped, stopped or red on the base too"
            self._gaps.append(_gap("unjudged", message))
        elif missed or not self._judged:
            is_partial = 0 < len(missed) < sum(c.has_edits for c in self._checkout.changes)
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
        spots: Sequence[reach.Spot],
        known: dict[str, Record],
        imported: Lines,
        why_all: str,
        moved_fixes: Collection[str],
    ) -> None:
        if not imported:  # without it, a change that runs on import would seem to reach nothing
            why_all = why_all or "the map has no lines for this Paddle"
        chosen = selection.select(spots, known, imported, why_all, moved_fixes)
        self.selected = chosen.tests
        if chosen.why_all:
            self.choice = f"All {len(known)} tests are selected, since {chosen.why_all}."
        else:
            self.choice = f"{len(chosen.tests)} of {len(known)} tests reach the change."
        self._say(self.choice)
        self._recording.expect(
            Verdict(v.case, "skip", v.model, v.layout, v.precision, v.features, kind=v.kind)
            for test in chosen.tests
            for v in known[test].verdicts
        )

    def _compare(self, base: Base, head: Side) -> None:
        for batch, missing in self._batches(base):
            base.refresh(missing)
            bases = base.cached(batch)
            with contextlib.closing(head.run(batch)) as records:
                for record in records:
                    if record.stopped_the_run:
                        if self._is_importable(head):
                            why = last_words(record)
                            raise SetupError(f"the suite cannot run on the change: {why}")
                        return
                    self._heads[record.test] = record
                    verdicts = self._judge(bases[record.test], record)
                    self._say(f"head {len(self._heads)}/{len(self.selected)} {in_brief(verdicts)}")
                    if self._options.stops_at_red and digest.failures(verdicts):
                        return
        # A red in the cache may have been the machine's fault, and would excuse every later change.
        doubtful = [
            test
            for test, before in base.cached(self._heads.keys() - base.fresh).items()
            if digest.failures(before.verdicts) and digest.failures(self._heads[test].verdicts)
        ]
        base.refresh(doubtful)
        for test, before in base.cached(doubtful).items():
            self._judge(before, self._heads[test])

    def _batches(self, base: Base) -> Iterator[tuple[list[str], list[str]]]:
        """Tests to run, and those of them that must first run on the base."""
        cached = base.cached(self.selected)
        ready = {test for test in cached if cached[test].machine == base.suite.machine}
        rest = self.selected
        is_gradual = self._options.stops_at_red and len(ready) < len(rest)
        size = _FIRST_BATCH if is_gradual else len(rest)
        while rest:
            batch, rest, size = rest[:size], rest[size:], size * _GROWTH
            yield batch, [test for test in batch if test not in ready]

    def _is_importable(self, head: Side) -> bool:
        if error := head.import_error():
            self._note_broken(f"the changed Paddle cannot be imported:\n{error}")
        return not error

    def _judge(self, base: Record, head: Record) -> list[Verdict]:
        verdicts = []
        for before, after in comparing.pairs(base.verdicts, head.verdicts):
            if comparing.ran_alike(before, after):
                self.numbers.add(before, after)
            verdict = comparing.judged(before, after, self._options.needs_same_numbers)
            if digest.was_judged(verdict):
                self._judged.add(head.test)
            if verdict.verdict == "pass" and before.verdict not in ("pass", "skip"):
                self.mended.append(verdict.case)
            name, bracket, parameters = head.test.rpartition("::")[2].partition("[")
            command = f"{self._options.command} -k {shlex.quote(bracket + parameters or name)}"
            verdicts.append(replace(verdict, command=command, log_dir=self._kept_logs(verdict)))
            self._recording.add(verdicts[-1])
        return verdicts

    def _kept_logs(self, verdict: Verdict) -> str:
        if not (verdict.log_dir and Path(verdict.log_dir).is_dir()):
            return ""
        kept = self._recording.folder / "logs" / Path(verdict.log_dir).name
        return str(shutil.copytree(verdict.log_dir, kept, dirs_exist_ok=True))


def _gap(kind: str, message: str) -> Finding:
    return Finding("pr", kind, message, inconclusive=True)


def _was_run(change: Change, head: Tree, on_head: Lines, on_base: Lines) -> bool:
    """A deleted file counts if the base used it. A file without code, if the head imports it."""
    if change.head is None:
        return change.path in on_base
    wanted = reach.lines_to_test(change.path, change.base, change.head)
    ran = lines_run(change.head, head.read(change.path), on_head.get(change.path, 0))
    return any(wanted >> line & 1 for line in ran) if wanted else change.path in on_head
