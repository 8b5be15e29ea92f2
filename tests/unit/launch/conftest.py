import json
import os
import socket
import sys
import time
import types
import uuid
from pathlib import Path

import pytest

from ampcheck.launch import Job

HERE = Path(__file__).parent


@pytest.fixture
def job(tmp_path):
    """Makes a job of a function in targets.py."""

    def make(function, payload=None, ranks=2, **options):
        options.setdefault("log_dir", tmp_path / "logs")
        return Job(f"{HERE / 'targets.py'}:{function}", payload, ranks, **options)

    return make


@pytest.fixture
def driver(monkeypatch):
    """Makes a stand-in for NVIDIA's library answer with these cards, or fail with this error."""
    stand_in = types.ModuleType("pynvml")
    exec((HERE / "stand_in" / "pynvml.py").read_text(), vars(stand_in))
    monkeypatch.setitem(sys.modules, "pynvml", stand_in)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    return lambda answer: monkeypatch.setenv("STAND_IN_CARDS", json.dumps(answer))


@pytest.fixture
def cuda_paddle(monkeypatch):
    """A stand-in for a CUDA build, which ranks import in no time."""
    monkeypatch.syspath_prepend(HERE / "stand_in")
    monkeypatch.setenv("PYTHONPATH", str(HERE / "stand_in"), prepend=os.pathsep)


@pytest.fixture
def cards(driver):
    """Gives the machine cards of these models, and returns their UUIDs."""
    capabilities = {"A100": (8, 0), "H100": (9, 0), "V100": (7, 0), "P100": (6, 0)}

    def install(*models):
        found = [
            # No other test can be holding a card of this name.
            {"uuid": f"GPU-{uuid.uuid4()}", "name": f"NVIDIA {m}", "capability": capabilities[m]}
            for m in models
        ]
        driver(found)
        return [card["uuid"] for card in found]

    return install


@pytest.fixture
def gpu_machine(cuda_paddle, cards):
    return cards(*["A100"] * 4)


@pytest.fixture
def own_port():
    from ampcheck.launch.processes import reserved_port

    with reserved_port() as port:
        yield port


@pytest.fixture
def proxy(monkeypatch):
    """Sets every proxy variable to a server that fails the test if anybody calls it."""
    with socket.create_server(("127.0.0.1", 0)) as server:
        url = f"http://127.0.0.1:{server.getsockname()[1]}"
        for name in ("http_proxy", "https_proxy", "all_proxy"):
            monkeypatch.setenv(name, url)
            monkeypatch.setenv(name.upper(), url)
        for name in ("no_proxy", "NO_PROXY"):
            monkeypatch.delenv(name, raising=False)
        yield url
        server.setblocking(False)
        with pytest.raises(BlockingIOError):
            server.accept()


@pytest.fixture
def survivors():
    """Which of these processes are still running, after a fair time to end."""

    def is_running(pid):
        try:
            return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
        except OSError:
            return False

    def find(pids, seconds=60):
        deadline = time.monotonic() + seconds
        while (running := list(filter(is_running, pids))) and time.monotonic() < deadline:
            time.sleep(0.05)
        return running

    return find


@pytest.fixture
def paddle_version(tmp_path, monkeypatch):
    """Puts first on the path a CPU build of this version, which cannot be imported."""

    def install(version):
        package = tmp_path / "site" / "paddle"
        (package / "version").mkdir(parents=True)
        (package / "__init__.py").write_text("raise ImportError('libgomp.so.1 is missing')")
        if version:
            facts = f"full_version = '{version}'\ncuda_version = 'False'\ncommit = 'abc'\n"
            (package / "version" / "__init__.py").write_text(facts)
        monkeypatch.syspath_prepend(package.parent)
        return package

    return install
