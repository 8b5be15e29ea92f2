"""Puts each fault of the catalogue into Paddle, and says which case and check caught it.

Exits with 1 unless every fault that applies to the installed Paddle is caught.
"""

import argparse
import sys
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from ampcheck.cases import matrix
from ampcheck.cases.case import Case
from ampcheck.cases.support import checked_case
from ampcheck.checks.verdict import Finding, Verdict
from ampcheck.errors import AmpcheckError, SetupError, UsageError
from ampcheck.files import write_atomically
from ampcheck.launch import paddle_build
from ampcheck.patches import patching
from ampcheck.patches.patching import NotApplicable, Patch
from ampcheck.report.documents import dump_document
from ampcheck.report.scores import Fault, FaultScore
from ampcheck.running.runner import Runner
from ampcheck.running.session import open_runner
from ampcheck.settings import CHOICES, load_settings


@dataclass
class Scorer:
    runner: Runner
    search: Sequence[Case] = ()
    """Tried in turn when a fault's own cases miss it."""
    _healthy: dict[Case, Verdict] = field(default_factory=dict)

    def score(self, patch: Patch) -> tuple[Fault, str]:
        """With a remark for the reader, unless it is caught."""
        fault, remark = Fault(patch.name, "missed", patch.area), "no case has a new finding"
        try:
            patching.edited_sources([patch])
        except NotApplicable as reason:
            return replace(fault, status="not-applicable"), str(reason)
        if not patch.cases and not self.search:
            remark = "it names no case, so add --search"
        for case in dict.fromkeys([*map(checked_case, patch.cases), *self.search]):
            findings = self._new_findings(case, patch)
            if codes := [finding.code for finding in findings if finding.check != "run"]:
                checks, loss_alone = list(dict.fromkeys(codes)), "loss/mismatch" in codes
                return Fault(patch.name, "caught", patch.area, case.name, checks, loss_alone), ""
            if findings and fault.status == "missed":
                remark = findings[0].message.splitlines()[0]
                if NotApplicable.__name__ in remark:  # what only a rank can find out
                    return replace(fault, status="not-applicable"), remark
                fault = replace(fault, status="injection-crashed", case=case.name)
            elif fault.status == "missed" and self._is_broken(case):
                remark = f"{case} crashes without the fault too"
        return fault, remark

    def _new_findings(self, case: Case, patch: Patch) -> list[Finding]:
        """Those that no known bug explains, of a kind that the healthy case is not red for."""
        findings = [one for one in self._judge(case, patch.name).findings if not one.known_bug]
        if not findings:
            return []
        if case not in self._healthy:
            self._healthy[case] = self._judge(case)
        if self._is_broken(case):
            return []
        usual = {one.code for one in self._healthy[case].findings if not one.known_bug}
        return [finding for finding in findings if finding.code not in usual]

    def _is_broken(self, case: Case) -> bool:
        """A healthy run that does not finish cannot show which findings are the fault's."""
        healthy = self._healthy.get(case)
        return healthy is not None and any(finding.check == "run" for finding in healthy.findings)

    def _judge(self, case: Case, *patches: str) -> Verdict:
        verdict = replace(self.runner, patches=patches, diagnose=False).judge(case)
        if verdict.verdict == "skip":
            raise SetupError(f"{case} cannot run here: {verdict.notes[0]}. Use --device cpu.")
        return verdict


def chosen_faults(words: Sequence[str]) -> list[Patch]:
    """Each word is a fault's name, an area, or a file of the user's own faults."""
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


def describe(fault: Fault, remark: str) -> str:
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
    settings = load_settings(Path.cwd(), {"device": arguments.device, "seed": arguments.seed})
    paddle_build()  # Without Paddle, every fault would merely not apply.
    search = sorted(matrix.tier("pr"), key=matrix.cost) if arguments.search else []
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
        "--search", action="store_true", help="try the whole pr tier when a fault's cases miss it"
    )
    parser.add_argument("--device", choices=CHOICES["device"], help="default: auto")
    parser.add_argument("--seed", type=int, help="of the weights and the batches; default: 0")
    try:
        return run(parser.parse_args(argv))
    except AmpcheckError as error:
        print(f"fault_score: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130


if __name__ == "__main__":
    sys.exit(main())
