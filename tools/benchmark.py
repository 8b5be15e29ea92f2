#!/usr/bin/env python3
"""Times the same cases in four ways in one run. docs/speed.md describes each way."""

import argparse
import contextlib
import functools
import json
import os
import statistics
import sys
import tempfile
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import ClassVar

import benchmark_gate
import psutil
from benchmark_gate import ROOT, timed

from ampcheck import codec
from ampcheck.cases.case import Case
from ampcheck.cases.model_refs import MODELS
from ampcheck.cases.recipe import Recipe, RunSpec
from ampcheck.cases.support import checked_case
from ampcheck.cli import exit_status
from ampcheck.errors import SetupError, UsageError
from ampcheck.launch import Job, open_launcher, paddle_build, trial
from ampcheck.record.trace import ReplayRecord
from ampcheck.running.runner import Runner
from ampcheck.running.runs import Runs, payload_of
from ampcheck.running.session import open_runner
from ampcheck.settings import Settings
from ampcheck.text import notify

CASES = (
    *("mlp-dp2-fp16-O1", "llama-tp2-bf16-O2"),
    *("mlp-dp2-tp2-bf16-O1", "llama-dp2-pp2-fp16-O2"),
    *("mlp-dp2-tp2-pp2-fp16-O1", "llama-dp2-tp2-pp2-bf16-O2"),
)
WAYS = ("default", "launch", "floor", "bare")
WIDEST_CASE = "llama-dp4-tp2-pp2-bf16-O2"


@dataclass
class CaseTimes:
    case: str
    ranks: int
    default: float
    launch: float
    floor: float
    bare: float
    speedup: float
    over_floor: float
    peak_mb: float
    time: dict[str, float]
    """The parts of `default`."""


@dataclass
class Figures:
    paddle: str
    device: str
    cores: int
    speedup: float
    over_floor: float
    over_bare: float
    bare_speedup: float
    bare_over_floor: float
    peak_mb: float
    cases: list[CaseTimes]
    scale: dict[str, float]

    def __str__(self) -> str:
        columns = (*WAYS, "speedup", "over_floor", "peak_mb")
        lines = [" " * 28 + "".join(f"{name:>11}" for name in (*columns, *self.cases[0].time))]
        for row in self.cases:
            numbers = [*(getattr(row, name) for name in columns), *row.time.values()]
            lines.append(f"{row.case:28}" + "".join(f"{number:11.2f}" for number in numbers))
        lines += [
            f"\nspeedup {self.speedup:.1f}, over the floor {self.over_floor:.1f} "
            f"(Paddle {self.paddle}, {self.device}, {self.cores} cores; times in seconds)",
            f"the bare steps would give {self.bare_speedup:.1f} and {self.bare_over_floor:.1f}",
            f"a case takes {self.over_bare:.1f} times its bare steps",
            *(f"{name.replace('_', ' ')}: {value:.2f}" for name, value in self.scale.items()),
        ]
        return "\n".join(lines)


class TimedRuns(Runs):
    spent: ClassVar[dict[str, float]] = defaultdict(float)

    def records(self, spec: RunSpec, log_dir: Path) -> list[ReplayRecord]:
        started = time.perf_counter()
        records = super().records(spec, log_dir)
        kind = "replay" if spec.replay else "baseline" if spec.is_baseline else "ranks"
        self.spent[kind] += time.perf_counter() - started
        return records


def train_warm(payload: object) -> float:
    """Runs on a rank. The first training warms the process, and the second is timed."""
    from ampcheck.running.rank import train

    train(payload)
    return seconds(lambda: train(payload))


def step_warm(payload: object) -> float:
    """Runs on a rank. Times the steps alone of a second training, which records no tensor."""
    import paddle.distributed as dist

    from ampcheck.train.choice import new_trainer

    spec, times = codec.convert(payload, RunSpec), []
    for _ in range(2):
        trainer = new_trainer(spec)
        vars(trainer)["records"] = lambda _step: False
        if spec.case.ranks > 1:
            dist.barrier()
        times.append(seconds(functools.partial(trainer.run_steps, spec.recipe.steps)))
    return times[-1]


def seconds(action: Callable[[], object], repeats: int = 1) -> float:
    times = []
    for _ in range(repeats):
        started = time.perf_counter()
        action()
        times.append(time.perf_counter() - started)
    return statistics.median(times)


def peak_megabytes(action: Callable[[], object], period: float = 0.05) -> float:
    """Return the peak memory of the process tree during `action`, counting shared pages once."""
    done, sizes = threading.Event(), [0]

    def watch() -> None:
        while not done.wait(period):
            with contextlib.suppress(psutil.Error):  # a rank ended meanwhile
                processes = [psutil.Process(), *psutil.Process().children(recursive=True)]
                sizes.append(sum(process.memory_full_info().pss for process in processes))

    watcher = threading.Thread(target=watch)
    watcher.start()
    try:
        action()
    finally:
        done.set()
        watcher.join()
    return max(sizes) / 2**20


def judge(runner: Runner, case: Case, times: int = 1) -> None:
    for _ in range(times):
        if (verdict := runner.judge(case)).verdict != "pass":
            cause = [*map(str, verdict.findings), *verdict.notes][0]
            raise SetupError(f"{case} does not pass, so its time would mean nothing: {cause}")


def spec_of(case: Case) -> RunSpec:
    return RunSpec(case, Recipe.of(case), MODELS[case.model].source)


def compare(runner: Runner, case: Case, repeats: int, logs: Path) -> CaseTimes:
    def median_seconds(job: Job) -> float:
        runs = [codec.convert(launcher.run(job), list[float]) for _ in range(repeats)]
        return statistics.median(map(max, runs))

    launcher = runner.runs.launcher
    # This first verdict also trains the baseline, which a whole run of the suite shares.
    memory = peak_megabytes(lambda: judge(runner, case))
    TimedRuns.spent.clear()
    default = seconds(lambda: judge(runner, case, repeats)) / repeats
    ranks, replay = (TimedRuns.spent[kind] / repeats for kind in ("ranks", "replay"))
    start = seconds(lambda: launcher.run(Job(trial.TARGET, None, case.ranks, logs)), repeats)
    alone = Job(f"{__file__}:train_warm", payload_of(spec_of(case.on_one_rank())), 1, logs)
    floor = median_seconds(alone)
    bare = median_seconds(Job(f"{__file__}:step_warm", spec_of(case), case.ranks, logs))
    with open_launcher(launcher.device, "paddle") as paddle_launcher:
        launch = seconds(lambda: Runs(paddle_launcher, logs).records(spec_of(case), logs))
    parts = {"starting": start, "training": ranks - start, "replay": replay}
    parts["checks"] = default - ranks - replay
    ways, ratios = (default, launch, floor, bare), (launch / default, default / floor)
    return CaseTimes(case.name, case.ranks, *ways, *ratios, memory, parts)


def scale_up(runner: Runner, case: Case, folder: Path) -> dict[str, float]:
    longer = replace(runner, settings=replace(runner.settings, steps=10 * runner.settings.steps))
    figures = {}
    for what, usual, tenfold in (
        ("steps", lambda: judge(runner, case), lambda: judge(longer, case)),
        ("cases", lambda: judge(runner, case, 3), lambda: judge(runner, case, 30)),
    ):
        figures[f"tenfold_{what}_memory_ratio"] = peak_megabytes(tenfold) / peak_megabytes(usual)
        figures[f"tenfold_{what}_time_ratio"] = seconds(tenfold) / seconds(usual, 3)
    widest = checked_case(WIDEST_CASE)
    figures["16_ranks_peak_mb"] = peak_megabytes(lambda: judge(runner, widest))
    figures["16_ranks_seconds"] = seconds(lambda: judge(runner, widest))
    one_case = ("ampcheck", "run", case.name, f"--results={folder}")
    figures["cold_start_seconds"] = seconds(lambda: timed(one_case), 5)
    figures["collection_seconds"] = seconds(lambda: timed(["pytest", "-q", "--co", "-k", "amp"]), 5)
    return figures


def run_pr_tier() -> dict[str, float]:
    with tempfile.TemporaryDirectory() as folder:
        words = ("pytest", "-k", "amp", "-n", "auto", "--amp-tier=pr", f"--amp-results={folder}")
        started = time.perf_counter()
        memory = peak_megabytes(lambda: timed(words), period=0.5)  # rarely, so as to add no time
        return {"pr_tier_seconds": time.perf_counter() - started, "pr_tier_peak_mb": memory}


def tier_against(other: Path, keyword: str) -> dict[str, float]:
    if not (other / "tests" / "auto_parallel").is_dir():
        raise UsageError(f"{other} is not a checkout of ampcheck.")
    # In this order, a machine that slowly gets faster or slower affects both alike.
    order = (ROOT, other, other, ROOT)
    times = [benchmark_gate.time_tier(root.resolve(), keyword) for root in order]
    notify("The four runs took " + ", ".join(f"{seconds:.0f} s" for seconds in times))
    here, there = (times[0] + times[3]) / 2, (times[1] + times[2]) / 2
    return {"version": 1, "seconds": here, "other_seconds": there, "ratio": here / there}


def measure(cases: Sequence[Case], repeats: int, with_scale: bool, with_tier: bool) -> Figures:
    with tempfile.TemporaryDirectory() as name, open_runner(Settings(), Path(name)) as runner:
        folder, launcher = Path(name), runner.runs.launcher
        runner.runs, runner.diagnose = TimedRuns(launcher, runner.runs.scratch), False
        rows = [compare(runner, case, repeats, folder / "logs") for case in cases]
        scale = scale_up(runner, cases[0], folder) if with_scale else {}
    scale |= run_pr_tier() if with_tier else {}
    default, launch, floor, bare = (sum(getattr(row, way) for row in rows) for way in WAYS)
    return Figures(
        paddle=paddle_build().version,
        device=launcher.device,
        cores=len(os.sched_getaffinity(0)),
        speedup=launch / default,
        over_floor=default / floor,
        over_bare=default / bare,
        bare_speedup=launch / bare,
        bare_over_floor=bare / floor,
        peak_mb=max(row.peak_mb for row in rows),
        cases=rows,
        scale=scale,
    )


def run(arguments: argparse.Namespace) -> int:
    figures: Figures | benchmark_gate.GateTimes
    if arguments.gate is not None:
        figures = benchmark_gate.measure(arguments.gate, arguments.k)
    elif arguments.against:
        print(json.dumps(tier_against(arguments.against, arguments.k), indent=2))
        return 0
    else:
        cases = [checked_case(text) for text in arguments.cases]
        figures = measure(cases, arguments.repeats, arguments.scale, arguments.tier)
    print(json.dumps({"version": 1, **asdict(figures)}, indent=2) if arguments.json else figures)
    return 0


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=CASES, metavar="CASE")
    parser.add_argument("--json", action="store_true")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument(
        "--scale", action="store_true",
        help="also ten times the steps and the cases, 16 ranks, a cold start and collection",
    )  # fmt: skip
    parser.add_argument("--tier", action="store_true", help="also the pr tier's time and memory")
    parser.add_argument(
        "--gate", nargs="*", metavar="FAULT",
        help="instead, how soon `ampcheck pr -x` fails for these faults, or for all",
    )  # fmt: skip
    parser.add_argument(
        "--against", type=Path, metavar="CHECKOUT",
        help="instead, the pr tier's time over that of another checkout of ampcheck",
    )  # fmt: skip
    parser.add_argument("-k", default="", metavar="EXPR", help="narrow the tier for those two")
    arguments = parser.parse_args(argv)
    if arguments.repeats < 1:
        parser.error("--repeats must be at least 1")
    return exit_status("benchmark", lambda: run(arguments))


if __name__ == "__main__":
    sys.exit(main())
