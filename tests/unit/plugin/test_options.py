"""Options, tiers and shards."""

from pathlib import Path

import pytest

from ampcheck.cases import matrix
from ampcheck.cases.case import parse_case


def test_the_tier_comes_from_the_option_or_the_project(project):
    project.copy_built_in_suite()
    project.write("pyproject.toml", '[tool.ampcheck]\ntier = "full"')
    assert sorted(project.collect("-m", "amp")) == sorted(map(str, matrix.tier("full")))
    assert sorted(project.collect("--amp-tier=pr")) == sorted(map(str, matrix.tier("pr")))
    assert not (project.path / "amp-results").exists()


def test_options_and_the_project_s_settings_reach_the_runner(project, scripted):
    project.write_suite(["dp2"])
    project.write("pyproject.toml", "[tool.ampcheck]\nseed = 4\ntolerances.fp32.gradient = 0.25")
    patch = "overflow-stays-on-stage"
    options = ["--amp-device=gpu", "--amp-launcher=paddle", "--amp-strict", "--amp-steps=30"]
    done = project.run(*options, "--amp-results=elsewhere", f"--amp-patch={patch}")
    done.assert_outcomes(passed=1)
    (runner,) = scripted.runners
    settings = runner.settings
    assert (settings.seed, settings.steps, settings.strict) == (4, 30, True)
    assert settings.tolerances.bounds("fp32", None, "toy")["gradient"] == 0.25
    assert (scripted.opened, runner.patches) == ([("gpu", "paddle")], (patch,))
    assert f"patched with {patch}" in done.text
    assert (project.path / "elsewhere/latest/results.json").exists()


@pytest.mark.parametrize(
    ("option", "said"),
    [
        ("shard=0/2", "I from 1 to N"),
        ("shard=3/2", "I from 1 to N"),
        ("shard=", "I from 1 to N"),
        ("seed=-1", "seed=-1"),
        ("device=tpu", "invalid choice"),
        ("patch=overflow-stays-on-stag", "Did you mean overflow-stays-on-stage?"),
        ("tolerances=absent.toml", "absent.toml"),
    ],
)
def test_a_bad_option_is_a_usage_error(project, option, said):
    project.write_suite()
    done = project.run(f"--amp-{option}")
    assert done.ret == pytest.ExitCode.USAGE_ERROR
    assert said in done.text


def test_a_bad_setting_stops_the_collection_without_a_traceback(project):
    project.write_suite()
    project.write("pyproject.toml", "[tool.ampcheck]\nsead = 4")
    done = project.run()
    assert done.ret == pytest.ExitCode.INTERRUPTED
    assert "Did you mean seed?" in done.text
    assert "settings.py" not in done.text


def test_shards_partition_the_tests_evenly_and_keep_other_files_whole(project):
    project.copy_built_in_suite()
    project.write("test_other.py", "def test_a(): pass\ndef test_b(): pass")
    shards = [project.collect(f"--amp-shard={index}/3") for index in (1, 2, 3)]
    everything = [*map(str, matrix.tier("pr")), "test_other.py::test_a", "test_other.py::test_b"]
    assert sorted(test for shard in shards for test in shard) == sorted(everything)
    assert sorted(sum("::" in test for test in shard) for shard in shards) == [0, 0, 2]
    costs = [sum(matrix.cost(parse_case(x)) for x in shard if "::" not in x) for shard in shards]
    assert max(costs) < 1.02 * min(costs)


def test_tests_that_share_their_work_stay_in_one_shard(project):
    project.write_suite(["dp2", "dp4", "dp8"], more="pytestmark = pytest.mark.amp_together")
    assert [len(project.collect(f"--amp-shard={index}/2")) for index in (1, 2)] == [3, 0]


def test_a_shard_is_cut_from_the_selection_and_named_in_the_results(project, scripted):
    project.write_suite(["dp2", "dp2-fp16", "dp2-bf16", "dp8"])
    project.run("--amp-shard= 2/2", "-k", "O1").assert_outcomes(passed=1)
    assert project.results().shard == "2/2"


def test_a_run_without_cases_loads_reads_and_writes_nothing(project, start_pytest):
    project.write("pyproject.toml", "[tool.ampcheck]\nnonsense = 1")
    project.write(
        "test_other.py",
        "import sys\n"
        "def test_modules():\n"
        "    loaded = {m for m in sys.modules if m.startswith(('ampcheck', 'numpy', 'paddle'))}\n"
        "    assert loaded == {'ampcheck', 'ampcheck.options', 'ampcheck.plugin'}\n",
    )
    process = start_pytest(project.path, "-q", "--no-header")
    output = process.communicate()[0]
    assert process.returncode == 0, output
    assert "= ampcheck =" not in output
    assert not (project.path / "amp-results").exists()


def test_collecting_cases_loads_neither_numpy_nor_paddle(project, start_pytest):
    suite = Path(__file__).parents[2] / "auto_parallel"
    project.write(
        "loaded.py",
        "import sys\n"
        "def pytest_collection_finish():\n"
        "    print('loaded:', sorted({'numpy', 'paddle'} & set(sys.modules)))\n",
    )
    output = start_pytest(project.path, "-q", "--co", "-p", "loaded", suite).communicate()[0]
    assert "mlp-dp2-fp16" in output
    assert "loaded: []" in output
