"""Describes the installed Paddle without importing it."""

import importlib.util
import re
from dataclasses import dataclass
from pathlib import Path

from ampcheck.errors import SetupError
from ampcheck.paddle_versions import OLDEST_SUPPORTED, is_supported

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
    if not re.search(r"\d", version):
        raise SetupError(
            f"{location} is not a built PaddlePaddle: it has no version. {_INSTALL_ADVICE}"
        )
    if not is_supported(version):
        raise SetupError(
            f"Paddle {version} is too old: {OLDEST_SUPPORTED} or later is needed. {_INSTALL_ADVICE}"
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
