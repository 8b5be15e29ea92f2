"""`ampcheck run`: trains cases and gives their verdicts."""

import argparse
import json
from dataclasses import replace
from pathlib import Path

from ampcheck.cases.case import Case
from ampcheck.cases.model_refs import MODELS
from ampcheck.cases.orders import LongRun
from ampcheck.cases.support import checked_case
from ampcheck.checks import headroom
from ampcheck.checks.verdict import Verdict
from ampcheck.cli import options
from ampcheck.errors import SetupError, UsageError
from ampcheck.launch import Nodes
from ampcheck.patches import patching
from ampcheck.report import digest, results, terminal
from ampcheck.report.documents import to_json
from ampcheck.report.recording import Recording, record_run
from ampcheck.running.session import DiagnosisInterrupted, blank_case_verdict, open_runner
from ampcheck.text import notify


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("cases", nargs="+", metavar="CASE", help="such as llama-dp2-bf16-O2")
    options.add_training_options(parser)
    parser.add_argument("--json", action="store_true", help="print only the verdicts, as JSON")
    parser.add_argument("--headroom", action="store_true", help=headroom.HELP)
    parser.add_argument(
        "--patch", action="append", default=[], metavar="NAME",
        help="apply a fault of the catalogue, or a known bug's fix, to Paddle in every rank",
    )  # fmt: skip
    parser.add_argument(
        "--checkpoint-dir", type=Path, metavar="D", help="save here, so that a killed run resumes"
    )
    parser.add_argument("--checkpoint-every", type=int, metavar="K", help="steps between saves")
    machines = parser.add_argument_group("one case on several machines")
    machines.add_argument("--nnodes", type=int, help="how many machines take part")
    machines.add_argument("--master", metavar="HOST:PORT", help="the first machine's address")
    machines.add_argument("--node-rank", type=int, default=0, help="this machine's number, from 0")


def run(arguments: argparse.Namespace) -> int:
    settings, models = options.settings_from(arguments), options.models_from(arguments)
    cases = list(dict.fromkeys(checked_case(text, models) for text in arguments.cases))
    if arguments.data and not any("text" in models[case.model].supports for case in cases):
        raise UsageError("data is for language models, and none of these cases has one.")
    patching.check_names(arguments.patch)
    nodes, checkpoint = _nodes(arguments), _checkpoint(arguments, cases)
    patches = tuple(dict.fromkeys(arguments.patch))
    warnings = settings.unused_tolerances({*MODELS, *models})
    with record_run(settings, patches=list(patches), warnings=warnings) as recording:
        stored = recording.run
        recording.expect(
            blank_case_verdict(case, models[case.model], settings, patches) for case in cases
        )
        with open_runner(settings, recording.folder, nodes) as runner:
            runner.patches, runner.checkpoint = patches, checkpoint
            runner.headroom = arguments.headroom
            stored.device, stored.launcher = runner.runs.launcher.device, runner.runs.launcher.kind
            for case in cases:
                try:
                    verdict = runner.judge(case, models[case.model])
                    if arguments.headroom:
                        headroom.show(verdict)
                    _report(verdict, recording, arguments.json)
                except DiagnosisInterrupted as interrupt:
                    _report(interrupt.verdict, recording, arguments.json)
                    raise
    verdicts = stored.cases
    skipped = [verdict for verdict in verdicts if verdict.verdict == "skip"]
    if arguments.json:
        # A named case that could not run is a set-up error, not a skip.
        shown = [replace(v, verdict="error") if v.verdict == "skip" else v for v in verdicts]
        print(json.dumps(to_json(shown)))
        for warning in warnings:
            notify(f"warning: {warning}")
    else:
        print("", *terminal.summary_lines(stored), sep="\n")
    if skipped and stored.status != "failed":
        raise SetupError(f"{skipped[0].case} did not run: {skipped[0].notes[0]}")
    return results.EXIT_STATUSES[stored.status]


def _report(verdict: Verdict, recording: Recording, is_json: bool) -> None:
    recording.add(verdict)
    if not is_json:
        print(_describe(verdict), flush=True)


def _checkpoint(arguments: argparse.Namespace, cases: list[Case]) -> LongRun | None:
    folder, every = arguments.checkpoint_dir, arguments.checkpoint_every
    if every is not None and (folder is None or every < 1):
        raise UsageError(f"--checkpoint-every {every} must be 1 or more, with --checkpoint-dir.")
    if folder is None:
        return None
    if (arguments.nnodes or 1) > 1:
        raise UsageError("--checkpoint-dir works on one machine only: drop it, or drop --nnodes.")
    for case in cases:
        if case.schedule or case.has("static", "resume", "tensorfusion"):
            raise UsageError(
                f"--checkpoint-dir does not support {case}: drop the option, or choose a case "
                "without static, resume, tensorfusion or a pipeline schedule."
            )
    return LongRun(str(folder.absolute()), every)


def _nodes(arguments: argparse.Namespace) -> Nodes | None:
    if arguments.nnodes is None and arguments.master is None:
        return None
    if arguments.nnodes is None or arguments.master is None:
        raise UsageError("--nnodes and --master go together: give both, on every machine.")
    return Nodes(arguments.nnodes, arguments.master, arguments.node_rank)


def _describe(verdict: Verdict) -> str:
    lines = [f"{verdict.verdict:9} {verdict.case} ({verdict.seconds:.1f} s)"]
    if digest.problems([verdict]):
        return "\n".join([*lines, terminal.describe_failure(verdict)])
    explained = [str(finding).partition("\n")[0] for finding in verdict.findings[:1]]
    return "\n  ".join([*lines, *explained, *verdict.notes])
