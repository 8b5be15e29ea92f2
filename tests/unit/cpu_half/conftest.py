"""Paddle runs only on ranks: on_ranks/ measures there, and the tests here judge the arrays."""

import functools
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

from ampcheck.launch import Job, environment

NUMPY_TYPES = {"float16": np.float16, "bfloat16": ml_dtypes.bfloat16}


class Outcomes(dict):
    """What each probe returned. One that raised fails only the tests that ask for it."""

    def __getitem__(self, name):
        outcome = super().__getitem__(name)
        assert "raised" not in outcome, outcome["raised"]
        return outcome["returned"]

    def error(self, name):
        outcome = super().__getitem__(name)
        assert "raised" in outcome, f"{name} raised nothing"
        return outcome["raised"]


@pytest.fixture(scope="session")
def probe(launcher, tmp_path_factory):
    """Run every probe of a file in on_ranks/, once a session. Gives each rank's outcomes."""

    @functools.cache
    def run(file, ranks=1, machines=1, launcher=launcher):
        folder = tmp_path_factory.mktemp(file)
        target = Path(__file__).parent / "on_ranks" / f"{file}.py"
        job = Job(f"{target}:probes.run", {"folder": str(folder)}, ranks, folder / "logs")
        place, told = environment.group_variables, {"PADDLE_NNODES": str(machines)}
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(environment, "group_variables", lambda *where: place(*where) | told)
            return [Outcomes(outcomes) for outcomes in launcher.run(job)]

    return run


@pytest.fixture(params=list(NUMPY_TYPES))
def half(request):
    return request.param


@pytest.fixture(scope="session")
def rounded():
    """Round an array to a dtype with ml_dtypes, and give it back as fp32 if that is a half one."""

    def round_to(values, dtype):
        with np.errstate(all="ignore"):
            if dtype not in NUMPY_TYPES:
                return np.asarray(values).astype(dtype)
            return np.asarray(values, np.float32).astype(NUMPY_TYPES[dtype]).astype(np.float32)

    return round_to
