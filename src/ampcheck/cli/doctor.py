"""`ampcheck doctor`: checks this machine's setup, and says how to fix each problem."""

import argparse
import os
import platform
import textwrap
from collections.abc import Callable

import numpy as np
from packaging.version import Version

from ampcheck import cpu_half, files
from ampcheck.cpu_half.build import install_command
from ampcheck.errors import AmpcheckError, SetupError
from ampcheck.launch import Job, open_launcher, paddle_build, trial
from ampcheck.launch.allocator import find_tcmalloc
from ampcheck.launch.choice import choose_gpus, require_linux
from ampcheck.launch.gpus import Gpu, visible_gpus
from ampcheck.launch.limits import usable_memory
from ampcheck.options import add_options
from ampcheck.paddle_versions import scaler_works_with_numpy_2_4
from ampcheck.text import plural

_NAME_WIDTH = 10


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_options(parser.add_argument, ["device"])


def run(arguments: argparse.Namespace) -> int:
    device = arguments.device or "auto"
    if not _report("Machine", _machine):
        return 2
    has_paddle = _report("Paddle", _paddle)
    has_device = _report("Devices", lambda: _devices(device, has_paddle))
    passed = [has_paddle, has_device]
    if not (has_paddle and has_device and choose_gpus(device)):
        passed.append(_report("Compiler", _compiler))
        _report("Allocator", _allocator)
    passed.append(_report("Cache", lambda: str(files.cache_dir())))
    if all(passed):
        passed.append(_report("Trial", lambda: _trial(device)))
    if has_paddle:
        passed.append(_report("NumPy", _numpy))
    problems = passed.count(False)
    print(f"\n{plural(problems, 'problem') if problems else 'No problems'} found.")
    return 2 if problems else 0


def _report(name: str, check: Callable[[], str]) -> bool:
    try:
        text, passed = check(), True
    except AmpcheckError as error:
        text, passed = f"PROBLEM: {error}", False
    print(name.ljust(_NAME_WIDTH) + textwrap.indent(text, " " * _NAME_WIDTH).lstrip(), flush=True)
    return passed


def _machine() -> str:
    require_linux()
    return (
        f"Linux {platform.machine()}, {len(os.sched_getaffinity(0))} cores, "
        f"{(usable_memory() or 0) / 2**30:.1f} GB available, Python {platform.python_version()}"
    )


def _paddle() -> str:
    build = paddle_build()
    kind = f"CUDA {build.cuda}" if build.cuda else "CPU"
    return f"{build.version}, {kind} build, commit {build.commit[:10]}, in {build.location}"


def _devices(device: str, has_paddle: bool) -> str:
    chosen = choose_gpus(device) if has_paddle else []
    if chosen:
        return "\n".join(f"{gpu.name} ({gpu.label}){_missing_dtypes_note(gpu)}" for gpu in chosen)
    try:
        unused = visible_gpus() if device == "auto" else []
    except SetupError:  # a broken driver is no problem for a build that cannot use it
        unused = []
    advice = f"; install paddlepaddle-gpu to use the {unused[0].name}" if unused else ""
    return f"CPU ranks{advice}"


def _compiler() -> str:
    if problems := cpu_half.missing_build_tools():
        raise SetupError("\n".join(problems))
    return f"{os.environ.get('CXX') or 'g++'}, with libffi's header"


def _allocator() -> str:
    if "LD_PRELOAD" in os.environ:
        return "left to your LD_PRELOAD"
    if find_tcmalloc():
        return "tcmalloc"
    command = install_command(apt="libtcmalloc-minimal4", dnf="gperftools-libs")
    return f"the system's. CPU ranks are quicker with tcmalloc: {command}"


def _numpy() -> str:
    is_new = Version(np.__version__).release >= (2, 4)
    if is_new and not scaler_works_with_numpy_2_4(paddle_build().version):
        raise SetupError(
            f"with NumPy {np.__version__}, this Paddle's GradScaler raises when it lowers the "
            "loss scale. Run: pip install 'numpy<2.4'"
        )
    return np.__version__


def _trial(device: str) -> str:
    with open_launcher(device) as launcher:
        ranks = min(len(launcher.gpus), 2) or 2
        results = launcher.run(Job(trial.TARGET, None, ranks, log_dir=None))
    if results != trial.expected_results(ranks):
        raise SetupError(
            f"an fp16 matmul and all-reduce gave {results}, not {trial.expected_results(ranks)}. "
            "Try a released Paddle."
        )
    where = plural(ranks, f"{launcher.device.upper()} rank")
    return f"an fp16 matmul and all-reduce are right on {where}"


def _missing_dtypes_note(gpu: Gpu) -> str:
    lacking = " or ".join(dtype for dtype in ("fp16", "bf16") if not gpu.has(dtype))
    return f": no {lacking}, so those cases skip" if lacking else ""
