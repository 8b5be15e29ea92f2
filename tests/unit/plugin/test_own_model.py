"""A user's repository: the model of docs/own-model.md, and the mistakes that people make."""

import json
import re
import sys
from pathlib import Path

import pytest

import ampcheck
from ampcheck.cases import matrix

SHARDS_NOTHING = """
import dataclasses
idle = dataclasses.replace(model, name="idle", plan=ampcheck.Plan(columns=["*.act"]))
test_idle = ampcheck.suite(idle, ["tp2"])
"""
TOY = "import ampcheck\nmodel = ampcheck.Model('toy', print, print, print)\n"
# Paddle is imported only in the ranks, which have it already.
LAZY = """
import ampcheck
print("noise on import")

def build(options):
    from paddle import nn
    if options.dp == 4:
        raise RuntimeError("not four")
    return nn.Linear(4, 4)

def batch(rng):
    inputs = rng.normal(size=(64, 4)).astype("float32")
    return inputs, -inputs

mine = ampcheck.Model("mine", build, batch, lambda x, y: (x - y).square().mean(), learning_rate=0.1)
"""


@pytest.fixture(autouse=True)
def _forget_the_user_s_modules():
    yield
    for name in ("toy", "lazy"):
        sys.modules.pop(name, None)


def test_the_documented_model_passes_and_a_plan_that_shards_nothing_fails(
    project, documented_model, start_pytest
):
    assert len([line for line in documented_model.splitlines() if line]) <= 16
    project.write("test_model.py", documented_model + SHARDS_NOTHING)
    project.write("pyproject.toml", "[tool.ampcheck]\nseed = 3\nsteps = 21\ndevice = 'cpu'")
    chosen = "amp and (mine-tp2-pp2-bf16-O2-mastergrad or mine-dp2-fp16-O2-clip or idle)"
    output = start_pytest(project.path, "-k", chosen).communicate()[0]
    assert "1 failed, 2 passed" in output, output
    whole = ampcheck.Model("mine", print, print, print, ampcheck.Plan("block*", ["*.up"]))
    assert f"collected {len(matrix.for_model(whole.ref(''))) + 1} items" in output
    idle, *mine = project.results().cases
    assert [(case.verdict, len(case.losses)) for case in mine] == [("pass", 21)] * 2
    assert [finding.code for finding in idle.findings] == ["placements/nothing-sharded"]
    assert "The layout is at fault" in output
    assert f"--seed 3 --steps 21 --model {project.path}/test_model.py:idle" in output


def test_the_command_runs_a_model_and_shows_the_line_at_which_it_raises(command, jobs):
    Path("lazy.py").write_text(LAZY)
    done = command("run", "--model", "lazy.py:mine", "--json", "mine-dp2-fp16", "mine-dp4")
    healthy, broken = json.loads(done.stdout)
    assert (done.returncode, healthy["verdict"], broken["verdict"]) == (1, "pass", "error"), healthy
    assert 'raise RuntimeError("not four")' in broken["findings"][0]["message"]


@pytest.mark.parametrize("spec", ["toy.py", "toy.py:model", "toy", "toy:model"])
def test_a_model_is_found_by_file_or_by_module(command, spec):
    Path("toy.py").write_text(TOY)
    assert "toy-dp2-zero3-bf16-O2" in command("list", "--model", spec).stdout.split()


@pytest.mark.parametrize("name", ["ring", "memory", "finetune"])
def test_a_name_that_the_first_release_allowed_still_works(command, name):
    Path("toy.py").write_text(TOY.replace("'toy'", repr(name)))
    assert f"{name}-dp2-zero3-bf16-O2" in command("list", "--model", "toy.py").stdout.split()


@pytest.mark.parametrize(
    ("text", "spec", "said"),
    [
        ("\n1 / 0", "toy.py", "importing it raised ZeroDivisionError at line 2"),
        ("def (", "toy.py", "SyntaxError"),
        ("import absent_package", "toy.py", "No module named 'absent_package'"),
        ("raise SystemExit(0)", "toy.py", "SystemExit"),
        ("model = 1", "toy.py", "model is a int, not a Model"),
        (TOY, "toy.py:other", "defines no 'other'"),
        (TOY, "absent.py", "there is no file absent.py"),
        (TOY, "absent", "there is no module 'absent'"),
        (TOY.replace("'toy'", "'My-Net'"), "toy.py", "one word of lower-case letters"),
        (TOY.replace("'toy'", "'sgd'"), "toy.py", "already has a meaning"),
    ],
    ids=range(10),
)
def test_a_bad_model_file_gets_one_line_and_status_2(command, text, spec, said):
    Path("toy.py").write_text(text)
    done = command("run", "--model", spec, "toy-dp2")
    assert (done.returncode, done.stdout, len(done.stderr.splitlines())) == (2, "", 1)
    assert said in done.stderr


def test_mistakes_in_the_arguments_are_named():
    model = ampcheck.Model("toy", print, print, print)
    for mistake, said in [
        (lambda: ampcheck.suite(print), "takes an ampcheck.Model"),
        (lambda: ampcheck.suite(model, "dp2"), "must be a list"),
        (lambda: ampcheck.suite(model, []), "must be a list"),
        (lambda: ampcheck.Plan(rows="a"), "write ['a']"),
        (lambda: ampcheck.Model("toy", print, print, print, supports=["fly"]), "['fly']"),
    ]:
        with pytest.raises(ampcheck.AmpcheckError, match=re.escape(said)):
            mistake()
    assert not hasattr(ampcheck, "Suite")


def test_chosen_cases_go_with_or_without_the_model_s_name(project):
    project.write_suite(["dp2-bf16", "toy-bf16-dp2-O1", "DP4"])
    assert project.collect("-k", "amp") == ["toy-dp2-bf16-O1", "toy-dp4-fp32"]


@pytest.mark.parametrize(
    ("suite", "said"),
    [
        ({"cases": ["tp2"]}, "does not support tp"),
        ({"cases": ["dp2-bf61"]}, "Did you mean toy-dp2-bf16-O1?"),
        ({"more": "del model"}, "Give it a name at the top level"),
        ({"name": "first"}, "another model is named 'first'"),
    ],
)
def test_a_suite_that_cannot_work_is_a_collection_error(project, suite, said):
    project.write_suite(file="test_first.py", name="first")
    project.write_suite(**suite)
    done = project.run()
    assert done.ret == pytest.ExitCode.INTERRUPTED
    assert said in done.text
    assert "src/ampcheck" not in done.text


def test_ranks_import_a_test_module_of_a_package_by_its_name(project, scripted, monkeypatch):
    from ampcheck.running.runner import Runner

    sources, judge = [], Runner.judge
    monkeypatch.setattr(Runner, "judge", lambda *a: sources.append(a[2].source) or judge(*a))
    project.write("pack/__init__.py", "")
    project.write("pack/net.py", TOY)
    test = "import ampcheck\nfrom .net import model\ntest_it = ampcheck.suite(model, ['dp2'])"
    project.write("pack/test_one.py", test)
    project.write("pack/test_two.py", test)
    project.run().assert_outcomes(passed=2)
    assert sources == ["pack.test_one:model"] * 2
    assert len(project.results().cases) == 1
