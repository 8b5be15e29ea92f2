from pathlib import Path

import pytest

from ampcheck.running.runner import Runner
from ampcheck.running.runs import Runs
from ampcheck.settings import Settings


@pytest.fixture(scope="session")
def runner(launcher, tmp_path_factory):
    folder = tmp_path_factory.mktemp("faults")
    return Runner(Runs(launcher, folder / "scratch"), Settings(device="cpu"), folder / "logs")


@pytest.fixture(scope="session")
def own():
    """The full name of a patch that only these tests use."""
    return lambda name: f"{Path(__file__).with_name('patches.toml')}:{name}"
