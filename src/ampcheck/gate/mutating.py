"""Mutates a change's lines, to find those that the tests run and do not check."""

import contextlib
import itertools
import random
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal

from ampcheck.gate import comparing, reach, selection
from ampcheck.gate.checkout import PACKAGE, ChangedFile
from ampcheck.gate.coverage import changed_lines, matching_lines
from ampcheck.gate.mutants import Mutant, mutants_of
from ampcheck.gate.records import Record
from ampcheck.gate.suite import SuiteRunner
from ampcheck.gate.trees import Tree
from ampcheck.launch.lines import Lines, joined
from ampcheck.report import digest

Outcome = Literal["red", "survived", "unreached", "inconclusive"]
_MUTANTS_SHOWN = 20


@dataclass(frozen=True)
class HeadRun:
    """The tests of one tier that ran on the Paddle without a mutant."""

    runner: SuiteRunner
    records: Mapping[str, Record]


@dataclass
class MutationResult:
    tried: int = 0
    survivors: list[str] = field(default_factory=list)
    unjudged: list[str] = field(default_factory=list)
    """The mutants that no test caught, and on which some test was inconclusive."""

    def describe(self) -> list[str]:
        if not self.tried:
            return ["Mutants: no changed line that ran has one."]
        caught = self.tried - len(self.survivors) - len(self.unjudged)
        lines = [f"Mutants of the changed lines: {caught} of {self.tried} were caught."]
        for title, mutants in (
            ("These lines ran, and no test noticed this edit:", self.survivors),
            ("The tests were inconclusive on these:", self.unjudged),
        ):
            shown = [f"  {mutant}" for mutant in mutants[:_MUTANTS_SHOWN]]
            lines += [title, *shown] if mutants else []
        return lines


def try_mutants(
    changes: Sequence[ChangedFile], runs: Sequence[HeadRun], count: int, say: Callable[[str], None]
) -> MutationResult:
    result, head = MutationResult(), runs[0].runner.tree
    imported = joined(run.runner.imported for run in runs)
    ran = joined([imported, *(record.lines for run in runs for record in run.records.values())])
    for mutant, line in itertools.islice(_spread_over_lines(changes, head, ran), count):
        result.tried += 1
        name = f"{PACKAGE}{mutant.path}:{line}: {mutant.edit}"
        outcome, _ = judge_mutant(mutant, runs, imported)
        say(f"mutant {result.tried} {outcome}: {name}")
        if outcome != "red":
            (result.survivors if outcome == "survived" else result.unjudged).append(name)
    return result


def _spread_over_lines(
    changes: Sequence[ChangedFile], head: Tree, ran: Lines
) -> Iterator[tuple[Mutant, int]]:
    """Yield mutants with their lines in the checkout. No line has two before each has one."""
    by_line: dict[tuple[str, int], list[tuple[Mutant, int]]] = {}
    for change in changes:
        text = head.read(change.path) or b""
        in_checkout = dict(matching_lines(text, change.head or b""))
        changed = changed_lines(change)
        for mutant in mutants_of(change.path, text):
            line = in_checkout.get(mutant.line, 0)
            if line in changed and ran.get(change.path, 0) >> mutant.line & 1:
                by_line.setdefault((change.path, line), []).append((mutant, line))
    rng = random.Random(0)
    groups = [rng.sample(group, len(group)) for group in by_line.values()]
    rng.shuffle(groups)
    return filter(None, itertools.chain.from_iterable(itertools.zip_longest(*groups)))


def judge_mutant(mutant: Mutant, runs: Sequence[HeadRun], imported: Lines) -> tuple[Outcome, str]:
    """Run the tests that reach the mutant, in the gate's order, until one gets worse.

    Return the outcome, and the name of that test.
    """
    regions = reach.changed_regions(mutant.path, mutant.original, mutant.text)
    edited = [reach.mask(region.lines) for region in regions]
    lines = [imported, *(record.lines for run in runs for record in run.records.values())]
    if not any(ran.get(mutant.path, 0) & mask for ran in lines for mask in edited):
        return "unreached", ""
    outcome: Outcome = "survived"
    for run in runs:
        tree = replace(run.runner.tree, files={**run.runner.tree.files, mutant.path: mutant.text})
        with run.runner.on(tree) as runner:
            tests = selection.select(regions, run.records, imported, "", runner.moved_fixes).tests
            with contextlib.closing(runner.run(tests)) as records:
                for record in records:
                    if record.stopped_the_run:
                        is_broken = runner.import_error()
                        return ("red", "import paddle") if is_broken else ("inconclusive", "")
                    pairs = comparing.pairs(run.records[record.test].verdicts, record.verdicts)
                    verdicts = [comparing.judge_against_base(*pair) for pair in pairs]
                    if failures := digest.failures(verdicts):
                        return "red", failures[0].case
                    outcome = "inconclusive" if digest.inconclusive(verdicts) else outcome
    return outcome, ""
