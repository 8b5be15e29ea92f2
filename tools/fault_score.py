"""Applies each fault of the catalogue to Paddle, and says which test and check caught it.

Exits with 1 unless every fault that applies to the installed Paddle is caught.
"""

import argparse
import sys
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

from ampcheck.cases import matrix
from ampcheck.cases.case import Case
from ampcheck.cases.support import checked_case
from ampcheck.checks.verdict import Finding, Verdict
from ampcheck.cli import exit_status
from ampcheck.contracts.catalogue import SETUPS, all_contracts
from ampcheck.contracts.judging import judge_contracts
from ampcheck.errors import SetupError, UsageError
from ampcheck.files import write_atomically
from ampcheck.launch import paddle_build
from ampcheck.options import add_options
from ampcheck.patches import patching
from ampcheck.patches.patching import ALL_CONTRACTS, NotApplicable, Patch
from ampcheck.report.documents import dump_document
from ampcheck.report.scores import FaultResult, FaultScore
from ampcheck.running.runner import Runner
from ampcheck.running.session import open_runner
from ampcheck.settings import load_settings


class ContractRun(NamedTuple):
    names: tuple[str, ...]
    setup: str


Test = Case | ContractRun


@dataclass
class Scorer:
    runner: Runner
    search: Sequence[Test] = ()
    """Tried in turn when a fault's own tests miss it."""
    _healthy: dict[Test, list[Verdict]] = field(default_factory=dict)

    def score(self, patch: Patch) -> tuple[FaultResult, str]:
        """Run the fault's tests until one catches it. Unless one does, also return the reason."""
        fault, remark = FaultResult(patch.name, "missed", patch.area), "no test has a new finding"
        try:
            patching.edited_sources([patch])
        except NotApplicable as reason:
            return replace(fault, status="not-applicable"), str(reason)
        tests = [*contract_runs(patch.contracts), *map(checked_case, patch.cases), *self.search]
        if not tests:
            remark = "it names no case or contract, so add --search"
        for test in dict.fromkeys(tests):
            for verdict in self._judge(test, patch.name):
                findings = self._new_findings(test, verdict)
                if codes := [finding.code for finding in findings if finding.check != "run"]:
                    fault = replace(fault, status="caught", case=verdict.case)
                    fault.checks = list(dict.fromkeys(codes))
                    fault.loss_alone = "loss/mismatch" in codes
                    return fault, ""
                if findings and fault.status == "missed":
                    remark = findings[0].message.splitlines()[0]
                    if NotApplicable.__name__ in remark:  # only a rank can find this out
                        return replace(fault, status="not-applicable"), remark
                    fault = replace(fault, status="injection-crashed", case=verdict.case)
                elif fault.status == "missed" and self._crashes_anyway(test):
                    remark = f"{verdict.case} crashes without the fault too"
        return fault, remark

    def _new_findings(self, test: Test, verdict: Verdict) -> list[Finding]:
        """Return the unexplained findings whose codes do not also fail without the fault."""
        findings = [finding for finding in verdict.findings if not finding.known_bug]
        if findings and test not in self._healthy:
            self._healthy[test] = self._judge(test)
        if self._crashes_anyway(test):
            return []
        usual = {finding.code for finding in self._healthy_findings(test) if not finding.known_bug}
        return [finding for finding in findings if finding.code not in usual]

    def _crashes_anyway(self, test: Test) -> bool:
        """Return whether the test crashes without the fault, which leaves nothing to compare."""
        return any(finding.check == "run" for finding in self._healthy_findings(test))

    def _healthy_findings(self, test: Test) -> list[Finding]:
        return [finding for verdict in self._healthy.get(test, []) for finding in verdict.findings]

    def _judge(self, test: Test, *patches: str) -> list[Verdict]:
        runner = replace(self.runner, patches=patches, diagnose=False)
        if isinstance(test, ContractRun):
            return judge_contracts(runner, test.names, [test.setup])
        verdict = runner.judge(test)
        if verdict.verdict == "skip":
            raise SetupError(f"{test} cannot run here: {verdict.notes[0]}. Use --device cpu.")
        return [verdict]


def contract_runs(names: Sequence[str]) -> list[ContractRun]:
    """Return a run for each setup that any of these contracts has, the cheapest first."""
    contracts = all_contracts()
    if ALL_CONTRACTS in names:
        names = list(contracts)
    if unknown := [name for name in names if name not in contracts]:
        raise UsageError(f"There is no contract {unknown[0]!r}. Correct the fault's `contracts`.")
    runs = (
        ContractRun(tuple(name for name in names if setup in contracts[name].setups), setup)
        for setup in SETUPS
    )
    return [run for run in runs if run.names]


def chosen_faults(words: Sequence[str]) -> list[Patch]:
    """Return the faults that the words select. Each is a name, an area or a file of faults."""
    faults = [patch for patch in patching.catalogue().values() if patch.is_fault]
    chosen: list[Patch] = []
    for word in words:
        if word.endswith(".toml"):
            named = list(patching.own_patches(word).values())
        else:
            named = [fault for fault in faults if fault.area == word] or [patching.lookup(word)]
        if not any(patch.is_fault for patch in named):
            raise UsageError(f"{word} names no fault. `--list` prints the catalogue's.")
        chosen += named
    return list(dict.fromkeys(chosen)) or faults


def describe(fault: FaultResult, remark: str) -> str:
    if fault.status == "caught":
        by_loss = "the loss curve too" if fault.loss_alone else "not by the loss curve"
        remark = f"{', '.join(fault.checks)}; {by_loss}"
    return f"{fault.status:17} {fault.name}: {f'{fault.case}: ' if fault.case else ''}{remark}"


def summarize(score: FaultScore) -> str:
    by_loss = sum(bool(fault.loss_alone) for fault in score.caught)
    caught, total = len(score.caught), len(score.applicable)
    summary = f"Caught {caught} of {total}; the loss curve alone, {by_loss}."
    stale = len(score.faults) - len(score.applicable)
    return f"{summary} {stale} more no longer apply." if stale else summary


def run(arguments: argparse.Namespace) -> int:
    patches = chosen_faults(arguments.faults)
    if arguments.list:
        for patch in patches:
            print(f"{patch.name:36} {patch.area:16} {patch.title}")
        return 0
    if arguments.json and (arguments.json.is_dir() or not arguments.json.parent.is_dir()):
        raise UsageError(f"--json {arguments.json} must name a file in a folder that exists.")
    options = {name: getattr(arguments, name) for name in ("device", "seed", "jitter")}
    settings = load_settings(Path.cwd(), options)
    paddle_build()  # Without Paddle, every fault would merely not apply.
    search: list[Test] = []
    if arguments.search:
        search = [*contract_runs([ALL_CONTRACTS]), *sorted(matrix.tier("pr"), key=matrix.cost)]
    score = FaultScore([])
    with (
        tempfile.TemporaryDirectory(prefix="ampcheck-") as folder,
        open_runner(settings, Path(folder)) as runner,
    ):
        scorer = Scorer(runner, search)
        for patch in patches:
            fault, remark = scorer.score(patch)
            print(describe(fault, remark), flush=True)
            score.faults.append(fault)
    print(summarize(score))
    if arguments.json:
        write_atomically(arguments.json, dump_document("fault-score", score))
    return 0 if score.caught and score.caught == score.applicable else 1


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "faults", nargs="*", metavar="FAULT", help="names, areas or TOML files; default: all"
    )
    parser.add_argument("--list", action="store_true", help="print the faults, and run nothing")
    parser.add_argument("--json", type=Path, metavar="FILE", help="write the score for the report")
    parser.add_argument(
        "--search", action="store_true", help="try the whole pr tier when a fault's tests miss it"
    )
    add_options(parser.add_argument, ["device", "seed", "jitter"])
    return exit_status("fault_score", lambda: run(parser.parse_args(argv)))


if __name__ == "__main__":
    sys.exit(main())
