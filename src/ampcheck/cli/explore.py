"""`ampcheck explore`: tries cases that no tier lists, and shrinks those that fail."""

import argparse
import time
from collections.abc import Mapping
from dataclasses import replace
from functools import partial

from ampcheck import known_bugs
from ampcheck.cases import drawing, matrix
from ampcheck.cases.case import Case
from ampcheck.cases.model_refs import MODELS, ModelRef
from ampcheck.checks.verdict import Verdict
from ampcheck.cli import options
from ampcheck.errors import UsageError
from ampcheck.launch import paddle_build
from ampcheck.report import digest, results, terminal
from ampcheck.report.recording import record_run
from ampcheck.running.fixes import judge_with_fixes
from ampcheck.running.runner import Runner
from ampcheck.running.session import open_runner


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "--seed chooses the cases, as well as their weights and batches."
    parser.add_argument(
        "--minutes", type=float, default=10, metavar="N",
        help="start no new case after this long; default: 10",
    )  # fmt: skip
    parser.add_argument(
        "--draws", type=int, metavar="N", help="stop after this many cases, not counting skips"
    )
    options.add_training_options(parser)


def run(arguments: argparse.Namespace) -> int:
    for name in ("minutes", "draws"):
        if (value := getattr(arguments, name)) is not None and not value > 0:
            raise UsageError(f"--{name} {value:g} must be more than 0.")
    settings, models = options.settings_from(arguments), options.models_from(arguments)
    deadline, draws, shrunk = time.monotonic() + 60 * arguments.minutes, 0, []
    with record_run(settings) as recording, open_runner(settings, recording.folder) as runner:
        launcher, runner.diagnose = runner.runs.launcher, False
        recording.run.device, recording.run.launcher = launcher.device, launcher.kind
        cases = drawing.draw(models, _listed(models), settings.seed, partial(_is_testable, runner))
        for case in cases:
            verdict = judge_with_fixes(runner, case, model=models[case.model])
            draws += verdict.verdict != "skip"
            recording.add(verdict)
            print(f"{verdict.verdict:12} {case} ({verdict.seconds:.1f} s)", flush=True)
            if digest.problems([verdict]):
                smallest = _shrunk(runner, case, verdict, models)
                recording.add(smallest)
                shrunk.append(smallest.case)
                print(
                    f"It shrinks to {smallest.case}", terminal.describe_failure(smallest), sep="\n"
                )
            if draws == arguments.draws or time.monotonic() > deadline:
                break
    print("", *terminal.summary_lines(recording.run), sep="\n")
    if shrunk:
        print("The shortest names that fail:", *dict.fromkeys(shrunk), sep="\n  ")
    return results.EXIT_STATUSES[recording.run.status]


def _listed(models: Mapping[str, ModelRef]) -> list[Case]:
    if models is MODELS:
        return matrix.tier("full")
    return [case for model in models.values() for case in matrix.for_model(model, "full")]


def _is_testable(runner: Runner, case: Case) -> bool:
    """Whether the case can run here, and no bug without a fix is certain to break it."""
    if case.gpu_only and runner.runs.launcher.device == "cpu":
        return False
    version = paddle_build().version
    absent = (*known_bugs.fixes_for(case, version), *runner.settings.fixed_bugs)
    return not known_bugs.is_spoiled(case, version, absent)


def _shrunk(
    runner: Runner, case: Case, verdict: Verdict, models: Mapping[str, ModelRef]
) -> Verdict:
    """Return the verdict of the smallest case that has the same first unexplained finding."""
    verdicts, wanted = {case: verdict}, _symptoms(verdict)[0]
    runner = replace(runner, log_root=runner.log_root / "shrinking")

    def fails(simpler: Case) -> bool:
        verdicts[simpler] = judge_with_fixes(runner, simpler, model=models[simpler.model])
        return wanted in _symptoms(verdicts[simpler])

    return verdicts[drawing.shrink(case, models, fails)]


def _symptoms(verdict: Verdict) -> list[tuple[str, object]]:
    findings = [finding for finding in verdict.findings if not finding.known_bug]
    findings.sort(key=lambda finding: finding.inconclusive)
    return [(finding.code, finding.facts.get("exception")) for finding in findings]
