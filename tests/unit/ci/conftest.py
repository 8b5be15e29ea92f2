import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[3]
_OF_THE_OUTER_RUN = (
    "GITHUB_",
    "GIT_DIR",
    "GIT_INDEX",
    "CODECOV_",
    "COVERAGE_",
    "PYTEST_",
    "PADDLE_",
)


@pytest.fixture(autouse=True)
def _outside_any_ci(monkeypatch):
    """These tests run inside the very scripts that they test."""
    for name in list(os.environ):
        if name.startswith(_OF_THE_OUTER_RUN) and name != "PYTEST_CURRENT_TEST":
            monkeypatch.delenv(name)
    for name in ("CI", "CXX", "PYTHON", "PYTHONDONTWRITEBYTECODE"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("AMPCHECK_VENV", sys.prefix)
    monkeypatch.setenv("GIT_CONFIG_GLOBAL", os.devnull)


@pytest.fixture
def root():
    return ROOT


@pytest.fixture
def run():
    def run(*command, cwd=None, status=0, **variables):
        environment = {**os.environ, **{name: str(value) for name, value in variables.items()}}
        result = subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True)
        assert result.returncode == status, result.stdout + result.stderr
        return result

    return run


@pytest.fixture
def write():
    def write(path, text):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text, encoding="utf-8")
        if text.startswith("#!"):
            path.chmod(0o755)
        return path

    return write


@pytest.fixture
def git(run):
    identity = ("-c", "user.name=test", "-c", "user.email=test@localhost")
    return lambda folder, *words: run("git", *identity, *words, cwd=folder).stdout.strip()


@pytest.fixture
def commit(git):
    def commit(folder):
        if not (folder / ".git").exists():
            git(folder, "init", "--initial-branch=main")
        git(folder, "add", "--all")
        git(folder, "commit", "--allow-empty", "--message=change")
        return git(folder, "rev-parse", "HEAD")

    return commit


@pytest.fixture
def checkout(tmp_path):
    """The CI scripts in a folder with an awkward name, with no source and no tests."""
    folder = tmp_path / "my 项目"
    for name in ("ci", "tools"):
        shutil.copytree(ROOT / name, folder / name, ignore=shutil.ignore_patterns("__pycache__"))
    shutil.copy(ROOT / "pyproject.toml", folder)
    return folder


@pytest.fixture
def coverage_xml():
    def coverage_xml(files):
        """Each file's lines as letters: covered, missed, partly covered, or `.` for no code."""
        attributes = {
            "c": 'hits="1"',
            "m": 'hits="0"',
            "p": 'hits="1" branch="true" condition-coverage="50% (1/2)"',
        }
        classes = ""
        for name, letters in files.items():
            lines = "".join(
                f'<line number="{number}" {attributes[letter]}/>'
                for number, letter in enumerate(letters, 1)
                if letter != "."
            )
            classes += f'<class filename="{name}"><lines>{lines}</lines></class>'
        return f"<coverage><packages><package>{classes}</package></packages></coverage>"

    return coverage_xml
