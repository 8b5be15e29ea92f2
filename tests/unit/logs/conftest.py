from pathlib import Path

import pytest

from ampcheck.cli import main
from ampcheck.logs.names import Selection
from ampcheck.logs.reader import read_curve


@pytest.fixture
def formats():
    """Made-up numbers in each trainer's own shape."""
    return Path(__file__).with_name("formats")


@pytest.fixture
def save(tmp_path):
    def save(content, name="log"):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return path

    return save


@pytest.fixture
def read(save):
    return lambda content, **selection: read_curve(save(content), Selection(**selection))


@pytest.fixture
def shown(read):
    """A curve as "1:2.5 2:nan", since NaN equals nothing."""
    return lambda *arguments, **selection: " ".join(
        f"{step}:{loss:g}" for step, loss in read(*arguments, **selection)
    )


@pytest.fixture
def command(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(*words):
        status = main([str(word) for word in words])
        return status, *capsys.readouterr()

    return run
