"""From a checkout and two Paddles to verdicts: choose the tests, run them, and compare."""

import ast
import contextlib
import shlex
import shutil
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from ampcheck.checks.verdict import Finding, Verdict
from ampcheck.errors import SetupError
from ampcheck.gate import comparing, reach, selection
from ampcheck.gate.checkout import PACKAGE, Checkout
from ampcheck.gate.coverage import FileCoverage, coverage_of
from ampcheck.gate.records import Record
from ampcheck.gate.suite import Base, Side, Suite, in_brief, last_words
from ampcheck.gate.trees import Tree, differing_files, some
from ampcheck.launch.lines import joined
from ampcheck.report import digest
from ampcheck.report.recording import Recording

_FIRST_BATCH, _GROWTH = 6, 4


@dataclass(frozen=True)
class Wishes:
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
        wishes: Wishes,
        recording: Recording,
        say: Callable[[str], None],
    ) -> None:
        self._checkout, self._wishes, self._recording, self._say = checkout, wishes, recording, say
        self.choice = ""
        """Which tests were chosen, and why."""
        self.numbers = comparing.Numbers()
        self.coverage: list[FileCoverage] = []
        self.mended: list[str] = []
        self.selected: list[str] = []
        self.is_broken = False
        """The changed Paddle cannot even be imported."""
        self._heads: dict[str, Record] = {}

    def run(self, suite: Suite, base_tree: Tree, head_tree: Tree, scratch: Path) -> None:
        if not self._parses(head_tree):
            return
        changes = [change for change in self._checkout.changes if change.head is not None]
        built = Tree(base_tree.package)
        spots = [
            spot
            for tree in (base_tree, head_tree)
            for path in differing_files(built, tree)
            for spot in reach.spots(path, built.read(path), tree.read(path))
        ]
        why_all = "--all was given" if self._wishes.runs_all else ""
        if self._checkout.compiled:
            why_all = f"the change has compiled code, in {some(self._checkout.compiled)}"
        if not (spots or why_all):
            self.choice = "The change alters no code of Paddle's package."
            return
        mapped = Base(suite, built, scratch / "map", self._say)
        known = mapped.map()
        self._select(spots, known, mapped, why_all)
        base = Base(suite, base_tree, scratch / "base", self._say) if base_tree.files else mapped
        head = Side(suite, head_tree, scratch / "head", [change.path for change in changes])
        self._compare(base, head)
        if self.is_broken:
            return
        # A test that does not reach the change runs the lines that it ran before.
        as_before = [record.lines for test, record in known.items() if test not in self.selected]
        before = joined(as_before if self._heads else [mapped.imported, *as_before])
        now = joined([head.imported, *(record.lines for record in self._heads.values())])
        for change in changes:
            sides = ((built, before), (head_tree, now))
            runs = [(tree.read(change.path), ran.get(change.path, 0)) for tree, ran in sides]
            self.coverage.append(coverage_of(change, runs))

    def _parses(self, head: Tree) -> bool:
        for change in self._checkout.changes:
            try:
                for text in (change.head, head.read(change.path)):
                    ast.parse(text or b"", PACKAGE + change.path)
            except (SyntaxError, ValueError) as error:
                self._note_broken(f"{PACKAGE}{change.path} is not valid Python: {error}")
        return not self.is_broken

    def _note_broken(self, why: str) -> None:
        self.is_broken, findings = True, [Finding("pr", "broken", why)]
        self._recording.add(Verdict("import paddle", "error", findings=findings, kind="test"))

    def _select(
        self, spots: Sequence[reach.Spot], known: dict[str, Record], mapped: Base, why_all: str
    ) -> None:
        imported = mapped.imported
        if not imported:  # without it, a change that runs on import would seem to reach nothing
            why_all = why_all or "the map has no lines for this Paddle"
        chosen = selection.select(spots, known, imported, why_all)
        self.selected = chosen.tests
        if chosen.why_all:
            self.choice = f"All {len(known)} tests are selected, since {chosen.why_all}."
        else:
            self.choice = f"{len(chosen.tests)} of {len(known)} tests reach the change."
        self._say(self.choice)
        self._recording.expect(
            Verdict(
                *(one.case, "skip", one.model, one.layout, one.precision, one.features),
                kind=one.kind,
            )
            for test in chosen.tests
            for one in known[test].verdicts
        )

    def _compare(self, base: Base, head: Side) -> None:
        for batch, missing in self._batches(base):
            base.refresh(missing)
            bases = base.cached(batch)
            with contextlib.closing(head.run(batch)) as records:
                for record in records:
                    if record.stopped_the_run:
                        return self._explain_stop(head, record)
                    self._heads[record.test] = record
                    verdicts = self._judge(bases[record.test], record)
                    self._say(f"head {len(self._heads)}/{len(self.selected)} {in_brief(verdicts)}")
                    if self._wishes.stops_at_red and digest.failures(verdicts):
                        return None
        # A red in the cache may have been the machine's fault, and would excuse every later change.
        doubtful = [
            test
            for test, before in base.cached(self._heads.keys() - base.fresh).items()
            if digest.failures(before.verdicts) and digest.failures(self._heads[test].verdicts)
        ]
        base.refresh(doubtful)
        for test, before in base.cached(doubtful).items():
            self._judge(before, self._heads[test])
        return None

    def _batches(self, base: Base) -> Iterator[tuple[list[str], list[str]]]:
        """Tests to run, and those of them that must first run on the base."""
        cached = base.cached(self.selected)
        ready = {test for test, one in cached.items() if one.machine == base.suite.machine}
        rest = self.selected
        is_gradual = self._wishes.stops_at_red and len(ready) < len(rest)
        size = _FIRST_BATCH if is_gradual else len(rest)
        while rest:
            batch, rest, size = rest[:size], rest[size:], size * _GROWTH
            yield batch, [test for test in batch if test not in ready]

    def _explain_stop(self, head: Side, record: Record) -> None:
        if not (error := head.import_error()):
            raise SetupError(f"the suite cannot run on the change: {last_words(record)}")
        self._note_broken(f"the changed Paddle cannot be imported:\n{error}")

    def _judge(self, base: Record, head: Record) -> list[Verdict]:
        verdicts = []
        for before, after in comparing.pairs(base.verdicts, head.verdicts):
            self.numbers.add(before, after)
            changed_at = self.numbers.changed.get(after.case)
            verdict = comparing.judged(
                before, after, changed_at if self._wishes.needs_same_numbers else None
            )
            if verdict.verdict == "pass" and before.verdict not in ("pass", "skip"):
                self.mended.append(verdict.case)
            name, bracket, parameters = head.test.rpartition("::")[2].partition("[")
            command = f"{self._wishes.command} -k {shlex.quote(bracket + parameters or name)}"
            verdicts.append(replace(verdict, command=command, log_dir=self._kept_logs(verdict)))
            self._recording.add(verdicts[-1])
        return verdicts

    def _kept_logs(self, verdict: Verdict) -> str:
        if not (verdict.log_dir and Path(verdict.log_dir).is_dir()):
            return ""
        kept = self._recording.folder / "logs" / Path(verdict.log_dir).name
        return str(shutil.copytree(verdict.log_dir, kept, dirs_exist_ok=True))
