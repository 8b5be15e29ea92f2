"""Installs Paddle and the project into the environment that runs this file."""

import hashlib
import os
import re
import subprocess
import sys
import sysconfig
import tempfile
from importlib.util import find_spec
from pathlib import Path
from typing import NoReturn

from paddle_choice import DISTRIBUTIONS, gpu_index, paddle_of, paddle_outside_venv, say

ROOT = Path(__file__).resolve().parents[1]
_PROJECT_STAMP = Path(sys.prefix, "ampcheck-project.stamp")
_WHEEL_STAMP = Path(sys.prefix, "ampcheck-paddle-wheel.stamp")
_LINK_TO_OUTSIDE = Path(sysconfig.get_path("purelib"), "paddle_outside.pth")
_GPU_REQUIREMENT = "paddlepaddle-gpu>=3.2,<4"
# With protobuf 7, every static graph raises in the releases before 3.3.1.
_OLD_PROTOBUF, _NEEDS_OLD_PROTOBUF = "protobuf<7", re.compile(r"-3\.([012]\.|3\.0)")
# A folder on PYTHONPATH often has Paddle's files without a list of their dependencies.
_PADDLE_IMPORTS = (
    *("httpx", "networkx", "opt_einsum==3.3.0", "pillow"),
    *(_OLD_PROTOBUF, "safetensors", "typing_extensions"),
)


def main() -> None:
    project_key = _digest(ROOT, (ROOT / "pyproject.toml").read_bytes())
    wheel = os.path.expanduser(os.environ.get("PADDLE_WHEEL", "").strip())
    new_wheel = bool(wheel) and not _is_stamped(_WHEEL_STAMP, _wheel_key(wheel))
    has_paddle = getattr(find_spec("paddle"), "origin", None) is not None
    if has_paddle and not new_wheel and _is_stamped(_PROJECT_STAMP, project_key):
        return
    _PROJECT_STAMP.unlink(missing_ok=True)
    if find_spec("pip") is None and _python("-m", "ensurepip", "--default-pip").returncode:
        _fail(f"cannot put pip into {sys.prefix}. Remove that folder, and run this again.")

    extras, outside = "dev", None
    imports: tuple[str, ...] = ()
    if wheel and (new_wheel or not has_paddle):
        _install_given_build(wheel)
    elif paddle := paddle_of(sys.executable) or (outside := paddle_outside_venv()):
        say(f"using Paddle {paddle.version} in {paddle.folders[0]}")
        if paddle.folders[0] in map(os.path.abspath, os.environ.get("PYTHONPATH", "").split(":")):
            imports = _PADDLE_IMPORTS
    elif index := gpu_index():
        _install_gpu_build(index)
    else:
        say("installing Paddle's CPU wheel")
        extras = "dev,cpu"

    say(f"installing ampcheck[{extras}]")
    if not _install(*imports, "-e", f"{ROOT}[{extras}]"):
        _fail(f"cannot install ampcheck[{extras}]: see pip's message above.")
    if outside:  # linked last, or pip would count the other environment's packages as installed
        _LINK_TO_OUTSIDE.write_text("\n".join(outside.folders) + "\n")
    _compile_by_importing()
    _PROJECT_STAMP.write_text(project_key)


def _install_given_build(wheel: str) -> None:
    if wheel.endswith(".whl") and "://" not in wheel and not os.path.isfile(wheel):
        _fail(f"PADDLE_WHEEL={wheel}: no such file.")
    index = os.environ.get("PADDLE_INDEX_URL")
    if not index and wheel.replace("_", "-").startswith("paddlepaddle-gpu"):
        index = gpu_index()
    extra_index = ["--extra-index-url", index] if index else []
    say(f"installing PADDLE_WHEEL={wheel}")
    with tempfile.TemporaryDirectory() as folder:
        # Fetched first, so that a mistyped value leaves the present Paddle in place.
        _pip("download", "-q", "--no-deps", "--dest", folder, *extra_index, wheel)
        files = list(Path(folder).glob("paddlepaddle*.whl"))
        if not files:
            _fail(
                f"PADDLE_WHEEL={wheel} gives no Paddle wheel for this Python. "
                "Give a wheel's path or URL, or a requirement such as paddlepaddle==3.3.1."
            )
        _WHEEL_STAMP.unlink(missing_ok=True)
        _LINK_TO_OUTSIDE.unlink(missing_ok=True)
        # Both names own the same files, and every build from source has the version 0.0.0.
        _pip("uninstall", "-qq", "-y", *DISTRIBUTIONS)
        pins = [_OLD_PROTOBUF] if _NEEDS_OLD_PROTOBUF.search(files[0].name) else []
        if not _install(*extra_index, *pins, str(files[0])):
            _fail(f"cannot install PADDLE_WHEEL={wheel}: see pip's message above.")
    _WHEEL_STAMP.write_text(_wheel_key(wheel))


def _install_gpu_build(index: str) -> None:
    say(f"installing {_GPU_REQUIREMENT} from {index}")
    if not _pip("install", "--no-compile", "--index-url", index, _GPU_REQUIREMENT):
        _fail(
            f"cannot install {_GPU_REQUIREMENT} from {index}. Name a mirror in PADDLE_INDEX_URL, "
            "or test on CPU ranks: PADDLE_WHEEL=paddlepaddle ci/test.sh"
        )


def _compile_by_importing() -> None:
    """Compile only the modules that are used, which is much quicker than compiling all."""
    run = _python("-c", "import paddle, paddle.distributed.launch.main")
    if run.returncode:
        cause = (run.stderr.strip() or f"status {run.returncode}").splitlines()[-1]
        _fail(f"`import paddle` fails: {cause}. Fix that, or give a build in PADDLE_WHEEL.")
    _python("-c", "import pytest, xdist.plugin, hypothesis, ml_dtypes")


def _install(*arguments: str) -> bool:
    return _pip("install", "-qq", "--no-compile", *arguments)


def _pip(*arguments: str) -> bool:
    """Run pip and return whether it succeeded. It prints to stderr, since stdout is pytest's."""
    return subprocess.run([sys.executable, "-m", "pip", *arguments], stdout=2).returncode == 0


def _python(*arguments: str) -> subprocess.CompletedProcess[str]:
    return subprocess.run(
        [sys.executable, *arguments], capture_output=True, text=True, errors="replace"
    )


def _wheel_key(wheel: str) -> str:
    """Identify a wheel. A rebuilt file keeps its name, so its size and time are included."""
    if not os.path.isfile(wheel):
        return _digest(wheel)
    return _digest(os.path.abspath(wheel), os.path.getsize(wheel), os.path.getmtime(wheel))


def _digest(*parts: object) -> str:
    return hashlib.sha256(ascii(parts).encode()).hexdigest()


def _is_stamped(stamp: Path, key: str) -> bool:
    return stamp.is_file() and stamp.read_text() == key


def _fail(message: str) -> NoReturn:
    say(message)
    sys.exit(2)


if __name__ == "__main__":
    try:
        main()
    except OSError as error:
        _fail(f"cannot set up {sys.prefix}: {error}")
    except KeyboardInterrupt:
        sys.exit(130)
