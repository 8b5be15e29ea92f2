import textwrap
from dataclasses import replace

import pytest

from ampcheck.cases.case import parse_case
from ampcheck.cases.recipe import Recipe, RunSpec
from ampcheck.running.resume import train_with_checkpoints
from ampcheck.running.runs import Runs

# The file stays the same while the sabotage changes: a long run knows its model by the checksum.
MODEL = """
from pathlib import Path

from ampcheck.models.mlp import model

exec(Path(__file__).with_name("sabotage.py").read_text(), {})
"""


class Bench:
    """Trains the MLP on real ranks, which first run the code given to `sabotage`."""

    def __init__(self, launcher, folder):
        self.folder, self.notices, self.progress = folder, [], []
        self.runs = Runs(
            launcher, folder / "scratch", None, self.progress.append, self.notices.append
        )
        (folder / "model.py").write_text(MODEL)
        self.sabotage("")

    def sabotage(self, code):
        imports = "import os, signal, paddle\n"
        (self.folder / "sabotage.py").write_text(imports + textwrap.dedent(code))

    def spec(self, name, **settings):
        case = parse_case(name)
        return RunSpec(case, Recipe.of(case, **settings), f"{self.folder / 'model.py'}:model")

    def train(self, spec):
        return train_with_checkpoints(self.runs, spec, self.folder / "logs")

    def unbroken(self, spec):
        case = spec.case.without("resume", "setstate")
        return self.runs.fresh(replace(spec, case=case, checkpoint=None), self.folder / "logs")


@pytest.fixture
def bench(launcher, tmp_path):
    return Bench(launcher, tmp_path)
