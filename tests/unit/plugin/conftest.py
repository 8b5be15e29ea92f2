import contextlib
import re
from pathlib import Path
from types import SimpleNamespace

import pytest

# pytester forgets the modules that a run imports, and NumPy cannot be imported twice.
import ampcheck.models.user_suite
import ampcheck.patches.patching
import ampcheck.plugin.session  # noqa: F401
from ampcheck.checks.verdict import Verdict, identity
from ampcheck.files import cache_dir
from ampcheck.report.results import read_results
from ampcheck.running.runner import Runner

ROOT = Path(__file__).parents[3]


class Project:
    """A user's repository, in which pytest runs inside this process."""

    def __init__(self, pytester):
        self.pytester, self.path = pytester, pytester.path
        self.write("pyproject.toml", "[tool.pytest.ini_options]\n")

    def write(self, name, text):
        (self.path / name).parent.mkdir(exist_ok=True)
        (self.path / name).write_text(text)

    def write_suite(self, cases=None, file="test_toy.py", name="toy", more=""):
        """A model that can be collected, but not trained."""
        model = f"model = ampcheck.Model({name!r}, print, print, print)"
        test = f"test_toy = ampcheck.suite(model, {cases!r})"
        self.write(file, f"import ampcheck, pytest\n{model}\n{test}\n{more}\n")

    def copy_built_in_suite(self):
        topics = ("plain", "features", "static", "schedule", "resume")
        test = "@pytest.mark.amp(topic={0!r})\ndef test_{0}(amp_case, amp_check): ..."
        self.write("test_suite.py", "\n".join(["import pytest", *map(test.format, topics)]))

    def run(self, *words):
        done = self.pytester.runpytest_inprocess("-p", "ampcheck.plugin", *words)
        done.text = "\n".join([*done.outlines, *done.errlines])
        return done

    def collect(self, *words):
        """The names of the cases, and the ids of other tests."""
        lines = self.run("--collect-only", "-q", *words).outlines
        return [re.sub(r".*\[(.*)\]", r"\1", line) for line in lines if "::" in line]

    def results(self):
        return read_results(self.path / "amp-results")

    def verdicts(self):
        return {case.case: case.verdict for case in self.results().cases}


@pytest.fixture
def real_cache():
    return cache_dir()


@pytest.fixture
def project(real_cache, pytester, monkeypatch):
    monkeypatch.setenv("AMPCHECK_CACHE_DIR", str(real_cache))  # pytester moves the home folder
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    return Project(pytester)


@pytest.fixture
def scripted(monkeypatch):
    """In place of training, a case gets what `outcomes` holds for it: fields, or an exception."""
    script = SimpleNamespace(outcomes={}, runners=[], opened=[])

    def judge(runner, case, _model):
        script.runners.append(runner)
        outcome = script.outcomes.get(case.name, {})
        if isinstance(outcome, BaseException):
            raise outcome
        return Verdict(**{"verdict": "pass", **identity(case), **outcome})

    def open_launcher(device, kind, *_):
        script.opened.append((device, kind))
        return contextlib.nullcontext(SimpleNamespace(device=device, kind=kind or "", warm=list))

    monkeypatch.setattr(Runner, "judge", judge)
    monkeypatch.setattr("ampcheck.running.session.open_launcher", open_launcher)
    return script


@pytest.fixture
def documented_model():
    page = (ROOT / "docs/own-model.md").read_text()
    return re.search(r"```python\n(.*?)```", page, re.DOTALL)[1]
