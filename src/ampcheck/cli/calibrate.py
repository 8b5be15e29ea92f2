"""`ampcheck calibrate`: proposes tolerances, and counts false alarms on other seeds."""

import argparse
import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from ampcheck import calibration
from ampcheck.calibration import JudgedTrial, Trial
from ampcheck.calibration.proposal import Proposal
from ampcheck.cases import matrix
from ampcheck.cases.case import Case
from ampcheck.cases.model_refs import ModelRef
from ampcheck.cases.support import checked_case
from ampcheck.cli import options
from ampcheck.errors import SetupError, UsageError
from ampcheck.files import read_toml, write_atomically
from ampcheck.launch import paddle_build
from ampcheck.launch.choice import choose_gpus
from ampcheck.options import add_options
from ampcheck.report import results
from ampcheck.running.session import drop_scratch
from ampcheck.settings import Settings
from ampcheck.text import notify

_MOST_RUNS = 100_000
_MOST_WARNINGS = 20


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("cases", nargs="*", metavar="CASE", help="default: the tier's")
    options.add_training_options(parser)
    add_options(parser.add_argument, ["tier"])
    parser.add_argument(
        "--seeds", type=int, default=10, metavar="N",
        help="the least runs for each model, dtype and level; 0 only tests the bounds in force",
    )  # fmt: skip
    parser.add_argument(
        "--holdout", type=int, default=100, metavar="N", help="further runs, to count false alarms"
    )
    parser.add_argument(
        "--margin", type=float, default=4.0, help="bound over largest error; default: 4"
    )
    parser.add_argument("--jobs", type=int, default=len(os.sched_getaffinity(0)), metavar="N")
    parser.add_argument("--output", type=Path, metavar="FILE", help="a new file for the proposal")


def run(arguments: argparse.Namespace) -> int:
    _check(arguments)
    settings, models = options.settings_from(arguments), options.models_from(arguments)
    cases = _cases(arguments, settings, models)
    folder = results.new_run_folder(settings.results)

    def train(trials: Sequence[Trial], under: Settings) -> list[JudgedTrial]:
        def show(done: int) -> None:
            if done % 25 == 0:
                notify(f"{done} of {len(trials)} runs")

        runs = calibration.run_trials(trials, under, models, folder, arguments.jobs, show)
        if not (ran := [run for run in runs if run.verdict.verdict not in ("skip", "known-bug")]):
            first = runs[0].verdict
            raise SetupError(
                f"every case was skipped or met a known bug: {[*first.findings, *first.notes][0]}"
            )
        return ran

    unhealthy: list[JudgedTrial] = []
    try:
        if arguments.seeds:
            trials = calibration.calibration_trials(cases, arguments.seeds, settings.seed)
            runs = train(trials, settings)
            unhealthy = [run for run in runs if run.exact_findings]
            for run in unhealthy:
                notify(f"Left out, as it is not healthy: {_describe(run)}")
            healthy = [run for run in runs if not run.exact_findings]
            settings = _propose(healthy, arguments, settings, folder)
        trials = calibration.holdout_trials(cases, arguments.holdout, settings.seed)
        alarms = _report_alarms(train(trials, settings)) if trials else 0
    finally:
        drop_scratch(folder)
    return int(bool(alarms or unhealthy))


def _check(arguments: argparse.Namespace) -> None:
    for name, least in (("seeds", 0), ("holdout", 0), ("jobs", 1), ("margin", 1)):
        if not least <= (value := getattr(arguments, name)) <= _MOST_RUNS:
            raise UsageError(f"--{name} {value} must be from {least} to {_MOST_RUNS:,}.")
    if not arguments.seeds and not arguments.holdout:
        raise UsageError("--seeds 0 and --holdout 0 leave nothing to do: raise one of them.")
    if (output := arguments.output) and (output.exists() or not output.parent.is_dir()):
        raise UsageError(
            f"--output {output} must be a new file in a folder that exists. Calibration only "
            "proposes: compare its file with yours, and copy what you accept."
        )


def _cases(
    arguments: argparse.Namespace, settings: Settings, models: dict[str, ModelRef]
) -> list[Case]:
    if arguments.cases:
        cases = [checked_case(text, models) for text in arguments.cases]
    elif arguments.model:
        cases = matrix.for_model(next(iter(models.values())), settings.tier)
    else:
        cases = matrix.tier(settings.tier)
    if not (healthy := calibration.healthy(cases, paddle_build().version)):
        raise UsageError("a known bug of Paddle's hits each of these cases: choose others.")
    return healthy


def _propose(
    runs: Sequence[JudgedTrial], arguments: argparse.Namespace, settings: Settings, folder: Path
) -> Settings:
    """Print the proposal, and return the settings that it would give."""
    proposal = Proposal(runs, arguments.margin)
    device = "GPUs" if choose_gpus(settings.device) else "CPU ranks"
    where = f"{device} with Paddle {paddle_build().version}"
    text = proposal.text(where, only_by_model=bool(arguments.model or arguments.cases))
    file = arguments.output or folder / "proposed-tolerances.toml"
    write_atomically(file, text)
    print(text, flush=True)
    proposed = settings.tolerances.overridden(read_toml(file), str(file))
    warnings = list(proposal.warnings(settings.tolerances, proposed))
    for warning in warnings[:_MOST_WARNINGS]:
        notify(f"Look into this first: {warning}")
    if len(warnings) > _MOST_WARNINGS:
        notify(f"{len(warnings) - _MOST_WARNINGS} more are like these.")
    notify(f"The proposal is in {file}. The bounds in force have not changed.")
    return replace(settings, tolerances=proposed)


def _report_alarms(runs: Sequence[JudgedTrial]) -> int:
    """Print the false alarms as comments, so that stdout stays a tolerance file. Count them."""
    alarms = [run for run in runs if run.verdict.verdict != "pass"]
    print(f"# False alarms: {len(alarms)} in {len(runs)} healthy runs, on seeds not calibrated on.")
    for run in alarms:
        print(f"#   {_describe(run)}")
    closest = max(runs, key=lambda run: run.verdict.worst_usage)
    print(
        f"# Closest to a bound: {closest.case} with seed {closest.seed}, "
        f"at {closest.verdict.worst_usage:.0%}."
    )
    return len(alarms)


def _describe(run: JudgedTrial) -> str:
    exact_first = [*run.exact_findings, *run.verdict.findings]
    finding = min(exact_first, key=lambda candidate: bool(candidate.known_bug))
    return f"{run.verdict.command}: {str(finding).splitlines()[0]}"
