#!/usr/bin/env python3
"""Counts false alarms on other people's models, or how often a small planted error is caught."""

import argparse
import importlib.util
import itertools
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

from ampcheck import calibration
from ampcheck.calibration import JudgedTrial
from ampcheck.cases.support import checked_case
from ampcheck.errors import AmpcheckError
from ampcheck.models.loading import load_model_ref
from ampcheck.settings import Settings

IN_PADDLE = (
    *("lenet", "resnet18", "resnet50", "mobilenet1", "mobilenet2"),
    *("transformer", "transformerencoder", "switch"),
)
IN_PADDLENLP = ("bert", "gpt2", "qwen2", "lora")
PRECISIONS = ("fp16-O1", "bf16-O2", "fp16-O2", "bf16-O1")
_MODELS = Path(__file__).with_name("outside_models.py")
_FAULT = '''version = 1
[planted]
title = "The second weight of two or more dims gets too large a gradient under AMP"
module = "paddle.amp.auto_cast"
function = "amp_decorate"
old = "if level == 'O1':"
new = """
factor = {factors}[dtype]
weight = [p for p in models.parameters() if p.ndim > 1 and not p.stop_gradient][1]
weight.register_hook(lambda gradient: gradient * factor)
if level == 'O1':"""
'''


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", metavar="MODEL", help="default: all that import")
    parser.add_argument("--runs", type=int, default=500)
    parser.add_argument("--seed", type=int, default=0, help="shifts the seeds")
    parser.add_argument("--layouts", nargs="+", default=["dp1", "dp2"], metavar="LAYOUT")
    parser.add_argument("--precisions", nargs="+", default=PRECISIONS, metavar="PRECISION")
    parser.add_argument(
        "--plant", nargs=2, type=float, metavar=("BF16", "FP16"),
        help="make one weight's gradient too large by these shares, such as 0.03 0.005",
    )  # fmt: skip
    parser.add_argument("--jobs", type=int, default=1)
    arguments = parser.parse_args(argv)
    has_nlp = importlib.util.find_spec("paddlenlp") is not None
    try:
        runs = measure(arguments.models or [*IN_PADDLE, *IN_PADDLENLP * has_nlp], arguments)
    except AmpcheckError as error:
        parser.exit(2, f"{error}\n")
    wanted = "caught" if arguments.plant else "passed"
    right = [run for run in runs if is_right(run, bool(arguments.plant))]
    crashed = [run for run in runs if run.verdict.verdict == "error"]
    for run in runs:
        verdict = run.verdict
        outcome = wanted if run in right else "CRASHED" if run in crashed else f"NOT {wanted}"
        print(
            f"{outcome:10} {run.case} with seed {run.seed}, at {verdict.worst_usage:.0%}", end=" "
        )
        print(f"({verdict.seconds:.0f} s)")
        for finding in verdict.findings if run not in right else ():
            print(f"    {str(finding).splitlines()[0]}")
    print(f"{len(right)} of {len(runs)} runs {wanted}, and {len(crashed)} crashed")
    return int(len(right) < len(runs))


def measure(names: Sequence[str], arguments: argparse.Namespace) -> list[JudgedTrial]:
    models = {name: load_model_ref(f"{_MODELS}:{name}") for name in names}
    words = itertools.product(arguments.layouts, arguments.precisions, names)
    cases = [checked_case("-".join(parts), models) for parts in words]
    seeds = range(arguments.runs)
    first = calibration.FIRST_HOLDOUT_SEED + arguments.seed
    trials = [(case, first + seed) for case, seed in zip(itertools.cycle(cases), seeds)]

    def show(done: int) -> None:
        print(f"{done} of {len(trials)}", end="\r", file=sys.stderr)

    with tempfile.TemporaryDirectory() as name:
        folder, patches = Path(name), list[str]()
        if arguments.plant:
            factors = {"bfloat16": 1 + arguments.plant[0], "float16": 1 + arguments.plant[1]}
            (file := folder / "planted.toml").write_text(_FAULT.format(factors=factors))
            patches.append(f"{file}:planted")
        # Importing PaddleNLP takes longer than a run, so the ranks are forked with it.
        preload = ["paddlenlp.peft"] if set(names) & set(IN_PADDLENLP) else []
        return calibration.run_trials(
            trials, Settings(), models, folder, arguments.jobs, show, tuple(patches), preload
        )


def is_right(run: JudgedTrial, is_planted: bool) -> bool:
    if not is_planted:
        return run.verdict.verdict == "pass"
    codes = {finding.code for finding in run.verdict.findings}
    return not codes.isdisjoint({"gradients/systematic", "gradients/mismatch"})


if __name__ == "__main__":
    sys.exit(main())
