"""`ampcheck cure`: finds the smallest change of AMP under which a failing script passes."""

import argparse
import re
import shlex
from dataclasses import replace

from ampcheck.cases.support import checked_case
from ampcheck.checks.verdict import Cure
from ampcheck.cli import check, options
from ampcheck.errors import UsageError
from ampcheck.report import results, terminal
from ampcheck.scripts import curing
from ampcheck.scripts.changes import Change
from ampcheck.scripts.trials import Trials

_MODEL_SCRIPT = "ampcheck.scripts.model_script"
_OWN_LINE = re.compile(r" (at |\()model_script\.py:\d+\)?")
_PLAIN_FEATURES = {"sgd", "tinylr", "groups", "underflow", "biggrad", "parallelize", "shardlayer"}
"""The features of a case that leave its loop as it is."""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "With --model, name a case in place of the script, such as mine-dp2-fp16-O1."
    options.add_model_option(parser)
    parser.add_argument(
        "--max-runs",
        type=int,
        default=60,
        metavar="N",
        help="stop searching once the script has run N times in all (default: 60)",
    )
    check.add_script_arguments(parser)
    parser.set_defaults(default_ranks=parser.get_default("ranks"), ranks=None)


def run(arguments: argparse.Namespace) -> int:
    if arguments.max_runs < (least := 1 + curing.RUNS_OF_A_PROOF):
        raise UsageError(
            f"--max-runs {arguments.max_runs} must be {least} or more: one run shows the failure, "
            f"and at least {curing.RUNS_OF_A_PROOF} prove a cure."
        )
    script = _as_script(arguments) if arguments.model else arguments
    if script.ranks is None:
        script.ranks = arguments.default_ranks
    with check.script_check(script) as (script_check, recording):
        trials = Trials(script_check)
        unchanged = trials.run("unchanged", Change())
        for verdict in unchanged.verdicts:
            if arguments.model:
                words = ["ampcheck", "run", "--model", arguments.model, arguments.script]
                flags = script_check.settings.flags(reads_text=False)
                verdict.case = arguments.script
                verdict.findings = [
                    replace(f, message=_OWN_LINE.sub("", f.message)) for f in verdict.findings
                ]
                verdict.command = " ".join([shlex.join(words), *flags])
            recording.add(verdict)
            if not arguments.json:
                print(terminal.describe_script(verdict), end="\n\n", flush=True)
        cure = None
        if not unchanged.failures:
            has_bug = any(verdict.verdict == "known-bug" for verdict in unchanged.verdicts)
            why = "only known bugs that do no harm show" if has_bug else "every check passes"
            outcome, status = f"There is nothing to cure: {why}.", 0
        elif reason := curing.why_incurable(unchanged):
            outcome = f"No cure was sought: {reason}."
            status = 1 if unchanged.has_failed else results.EXIT_STATUSES["incomplete"]
        else:
            cure = curing.search(trials, unchanged, arguments.max_runs)
            cure = replace(cure, lines=_OWN_LINE.sub("", cure.lines))
            outcome, status = _describe(cure), 0 if cure.change else 1
        for verdict in unchanged.failures:
            verdict.cure = cure
            verdict.notes += [outcome] * (cure is None)
    if arguments.json:
        check.print_json(unchanged.verdicts)
    else:
        print(outcome, f"The results are in {recording.folder}", sep="\n\n")
    return status


def _as_script(arguments: argparse.Namespace) -> argparse.Namespace:
    """Return the arguments of a script that trains the case which `arguments` name."""
    if arguments.arguments:
        raise UsageError("--model takes one case, after all the options.")
    models = options.models_from(arguments)
    case = checked_case(arguments.script, models)
    model = models[case.model]
    if arguments.ranks not in (None, case.ranks):
        raise UsageError(
            f"{case} needs -n {case.ranks}, not -n {arguments.ranks}. Drop -n, "
            "and name the layout in the case, as in dp2."
        )
    if not case.level:
        raise UsageError(f"{case} does not use AMP. Name a precision too, such as fp16-O1.")
    if others := sorted(case.features - _PLAIN_FEATURES - model.always):
        raise UsageError(f"cure trains a model with a plain loop. Drop {', '.join(others)}.")
    words = [model.source, case.name, check.settings_from(arguments).seed, arguments.steps]
    script = {"script": _MODEL_SCRIPT, "is_module": True, "arguments": list(map(str, words))}
    return argparse.Namespace(**{**vars(arguments), **script, "ranks": case.ranks})


def _describe(cure: Cure) -> str:
    tried = "".join(f"  {change}: {why}\n" for change, why in cure.rejected.items())
    if not cure.change:
        listed = f"The candidates were:\n{tried}" if tried else "No change of AMP applies."
        return f"No cure was found in {cure.runs} runs. {listed}".rstrip()
    before = f"These are no cure:\n{tried}\n" if tried else ""
    return (
        f"{before}Cure: {cure.change}. With it, the check passes ({cure.runs} runs in all).\n"
        f"{cure.half_share:.1%} of the matmul and convolution work stays in half precision.\n"
        f"Paste these lines:\n\n{cure.lines}"
    )
