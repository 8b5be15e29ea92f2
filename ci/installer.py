"""Installs packages with uv where it can follow the machine's pip settings, otherwise with pip.

uv takes seconds where pip takes a minute, but it reads none of pip's settings itself.
"""

import ast
import os
import subprocess
import sys
from collections.abc import Mapping
from importlib.util import find_spec

_UV_VARIABLES = {
    "index-url": "UV_INDEX_URL",
    "extra-index-url": "UV_EXTRA_INDEX_URL",
    "find-links": "UV_FIND_LINKS",
    "constraint": "UV_CONSTRAINT",
    "trusted-host": "UV_INSECURE_HOST",
    "cert": "SSL_CERT_FILE",
    "proxy": "ALL_PROXY",
}
# These change neither what is installed nor where it comes from.
_WITHOUT_EFFECT = {
    "break-system-packages",
    "cache-dir",
    "default-timeout",
    "disable-pip-version-check",
    "no-cache-dir",
    "no-color",
    "no-input",
    "no-python-version-warning",
    "progress-bar",
    "quiet",
    "retries",
    "root-user-action",
    "timeout",
}


def pip(*arguments: str, python: str = sys.executable) -> bool:
    """Run this environment's pip, on the environment of `python`. True if it succeeded."""
    elsewhere = [] if python == sys.executable else ["--python", python]
    command = [sys.executable, "-m", "pip", *elsewhere, *arguments]
    return subprocess.run(command, stdout=2).returncode == 0  # stdout belongs to pytest


def install(*arguments: str, python: str = sys.executable) -> bool:
    """Install into the environment of `python`, with no byte code. True if it succeeded."""
    variables = uv_variables(pip_settings())
    if variables is not None and (find_spec("uv") or pip("install", "-q", "uv")):
        # Copies, not links into uv's cache: people edit an installed Paddle to try a fix.
        command = ["uv", "pip", "install", "-q", "--link-mode=copy", f"--python={python}"]
        run = subprocess.run(
            [sys.executable, "-m", *command, *arguments], env={**os.environ, **variables}, stdout=2
        )
        if run.returncode == 0:
            return True
        print("ci: uv failed, so pip takes over", file=sys.stderr)
    return pip("install", "-q", "--no-compile", *arguments, python=python)


def pip_settings() -> dict[str, str]:
    """What `pip install` would obey, from pip's files and environment variables."""
    listing = subprocess.run(
        [sys.executable, "-m", "pip", "config", "list"], capture_output=True, text=True
    )
    settings = {}
    for section in ("global.", "install.", ":env:."):  # in rising precedence
        for line in listing.stdout.splitlines():
            if line.startswith(section):
                key, _, value = line.removeprefix(section).partition("=")
                settings[key] = ast.literal_eval(value)
    return settings


def uv_variables(settings: Mapping[str, str]) -> dict[str, str] | None:
    """Environment variables that make uv act as pip would, or None if there are none such."""
    if settings.keys() - _UV_VARIABLES.keys() - _WITHOUT_EFFECT:
        return None
    variables = {"UV_INDEX_STRATEGY": "unsafe-best-match"}  # pip's way with several indexes
    for key in settings.keys() & _UV_VARIABLES.keys():
        separator = "," if key == "find-links" else " "
        variables[_UV_VARIABLES[key]] = separator.join(settings[key].split())
    return variables
