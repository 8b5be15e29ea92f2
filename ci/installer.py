"""Installs with uv, which takes seconds where pip takes minutes, from the places that pip would."""

import re
import subprocess
import sys
from importlib.util import find_spec

# uv reads none of pip's settings, but takes these under the same names as options.
_SOURCES = "index-url|extra-index-url|find-links|no-index|constraint|trusted-host|cert"


def pip(*arguments: str) -> bool:
    return _succeeds("pip", *arguments)


def install(*arguments: str, python: str = sys.executable) -> bool:
    """Install into the environment of `python`. pip takes over where uv does not get through."""
    sources = pip_sources()
    if "--no-index" not in sources and (find_spec("uv") or pip("install", "-qq", "uv")):
        # Copies, not links into uv's cache: people edit an installed Paddle to try a fix.
        options = ["--link-mode=copy", "--index-strategy=unsafe-best-match", *sources]
        if _succeeds("uv", "pip", "install", "-q", f"--python={python}", *options, *arguments):
            return True
    elsewhere = ["--python", python] * (python != sys.executable)
    return pip(*elsewhere, "install", "-q", "--no-compile", *arguments)


def pip_sources() -> list[str]:
    listing = subprocess.check_output([sys.executable, "-m", "pip", "config", "list"], text=True)
    settings: dict[str, str] = {}
    for section in ("global", "install", ":env:"):  # in rising precedence
        settings.update(re.findall(rf"(?m)^{section}\.({_SOURCES})='(.*)'$", listing))
    if "no-index" in settings:
        return ["--no-index"]
    return [f"--{k}={v}" for k, text in settings.items() for v in text.replace(r"\n", " ").split()]


def _succeeds(module: str, *arguments: str) -> bool:
    """The output goes to stderr, since stdout belongs to pytest."""
    return subprocess.run([sys.executable, "-m", module, *arguments], stdout=2).returncode == 0
