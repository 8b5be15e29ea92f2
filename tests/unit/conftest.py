import contextlib
import os
import subprocess
import sys

import pytest

PATCHES_ARE_FOR = "3.3.1"


@pytest.fixture(autouse=True)
def _paddle_stays_on_the_ranks():
    """Once it is imported here, every later test of a stand-in Paddle would fail in its place."""
    was_imported = "paddle.base" in sys.modules
    yield
    assert was_imported or "paddle.base" not in sys.modules, "this test imported Paddle"


@pytest.fixture(scope="session")
def launcher():
    """CPU ranks forked from one warm process, so that all tests share one import of Paddle."""
    from ampcheck.cases.recipe import TRAINING_MODULES
    from ampcheck.launch import open_launcher

    with open_launcher("cpu", "fork", preload=TRAINING_MODULES) as opened:
        yield opened


@pytest.fixture
def paddle_of_the_patches():
    """The version whose source the patches edit. On another, the test is skipped."""
    from ampcheck.launch import paddle_build

    if (version := paddle_build().version) != PATCHES_ARE_FOR:
        pytest.skip(f"the fixes are written for Paddle {PATCHES_ARE_FOR}")
    return version


@pytest.fixture
def jobs(launcher, monkeypatch):
    """Commands and the plugin, run in this process, get the shared launcher. Lists their jobs."""
    launched, run = [], launcher.run

    def note_and_run(job):
        launched.append(job)
        return run(job)

    monkeypatch.setattr(launcher, "run", note_and_run)
    monkeypatch.setattr(
        "ampcheck.running.session.open_launcher", lambda *_: contextlib.nullcontext(launcher)
    )
    return launched


@pytest.fixture
def command(tmp_path, monkeypatch, capsys):
    """Runs `ampcheck WORDS...` in this process, in an empty folder."""
    from ampcheck.cli import main

    def run(*words):
        status = main([str(word) for word in words])
        return subprocess.CompletedProcess(words, status, *capsys.readouterr())

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [*sys.path])
    return run


@pytest.fixture
def start_pytest():
    """Starts a pytest of its own, whose output comes as text."""
    started = []

    def start(folder, *words):
        variables = {k: v for k, v in os.environ.items() if not k.startswith("PYTEST_")}
        line = [sys.executable, "-m", "pytest", "-p", "no:cacheprovider", *words]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        started.append(subprocess.Popen(line, cwd=folder, env=variables, **pipes))
        return started[-1]

    yield start
    for process in started:
        with process:
            process.kill()
