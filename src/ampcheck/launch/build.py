"""Describes the installed Paddle without importing it."""

import importlib.util
import re
from dataclasses import dataclass
from pathlib import Path

from ampcheck.errors import SetupError

OLDEST_PADDLE = (3, 2)
_INSTALL_ADVICE = (
    "For CPUs run `pip install --upgrade paddlepaddle`; for GPUs install paddlepaddle-gpu "
    "as Paddle's installation guide says."
)


@dataclass(frozen=True)
class PaddleBuild:
    version: str
    commit: str
    cuda: str | None
    """The CUDA version that it was built for, or None for a CPU build."""
    location: Path


def paddle_build() -> PaddleBuild:
    spec = importlib.util.find_spec("paddle")
    # A spec with no origin is only a folder named paddle, as in Paddle's own repository.
    if spec is None or spec.origin is None:
        raise SetupError(f"Paddle is not installed. {_INSTALL_ADVICE}")
    location = Path(spec.origin).parent
    fields = _read_version_file(location)
    version = fields.get("full_version", "")
    numbers = tuple(int(number) for number in re.findall(r"\d+", version)[:2])
    if not numbers:
        raise SetupError(
            f"{location} is not a built PaddlePaddle: it has no version. {_INSTALL_ADVICE}"
        )
    if (0, 0) < numbers < OLDEST_PADDLE:  # a build from source calls itself 0.0.0
        oldest = ".".join(map(str, OLDEST_PADDLE))
        raise SetupError(
            f"Paddle {version} is too old: {oldest} or later is needed. {_INSTALL_ADVICE}"
        )
    cuda = fields.get("cuda_version", "False")
    return PaddleBuild(
        version, fields.get("commit", ""), None if cuda == "False" else cuda, location
    )


def _read_version_file(location: Path) -> dict[str, str]:
    try:
        text = (location / "version" / "__init__.py").read_text("utf-8", errors="replace")
    except OSError:
        return {}
    return dict(re.findall(r"""^(\w+)\s*=\s*['"](.*)['"]""", text, re.MULTILINE))
