import shutil
import subprocess
import zipfile
from pathlib import Path

import pytest

STAND_IN = Path(__file__).parents[1] / "launch" / "stand_in"
SCALER = """\
LIMIT = 100


def unscale(value, scale):
    if value > LIMIT:
        return 0
    return value / scale


def grow(scale):
    return scale * 2


def never_called():
    return 1
"""


class Repository:
    """A git checkout, on the branch `change`, whose `main` is the Paddle in `installed`."""

    def __init__(self, folder):
        self.root, self.installed = folder / "my Paddle", folder / "site" / "paddle"
        shutil.copytree(STAND_IN, self.installed.parent, ignore=shutil.ignore_patterns("*.pyc"))
        (self.installed / "amp").mkdir()
        (self.installed / "amp" / "scaler.py").write_text(SCALER)
        shutil.copytree(self.installed, self.root / "python" / "paddle")
        self.scaler = self.root / "python" / "paddle" / "amp" / "scaler.py"
        self.git("init", "-b", "main")
        self.commit()
        self.git("checkout", "-b", "change")

    def git(self, *words):
        who = ["-c", "user.name=test", "-c", "user.email=test@localhost"]
        line = ["git", "-C", self.root, *who, "-c", "commit.gpgsign=false", *words]
        return subprocess.run(line, check=True, capture_output=True, text=True).stdout.strip()

    def commit(self):
        self.git("add", "-A")
        self.git("commit", "-m", "edit")

    def wheel(self, old="", new=""):
        """Of the installed Paddle, with one replacement."""
        with zipfile.ZipFile(path := self.root.parent / "paddle.whl", "w") as archive:
            for file in self.installed.rglob("*.py"):
                name = str(file.relative_to(self.installed.parent))
                archive.writestr(name, file.read_text().replace(old, new))
        return path

    def edit(self, old, new, file=None):
        file = file or self.scaler
        assert old in file.read_text()
        file.write_text(file.read_text().replace(old, new))


@pytest.fixture
def repository(tmp_path):
    return Repository(tmp_path)
