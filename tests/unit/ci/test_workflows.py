"""What actionlint cannot know: the promises that the workflows make."""

import os
import re
import subprocess

import pytest
from ruamel.yaml import YAML

from ampcheck.cases import matrix


@pytest.fixture
def workflows(root):
    return {path.name: YAML(typ="safe").load(path) for path in root.glob(".github/workflows/*")}


def test_only_the_history_job_may_write(workflows):
    for workflow in workflows.values():
        assert "write" not in workflow["permissions"].values()
        for job in workflow["jobs"].values():
            if "write" in job.get("permissions", {}).values():
                assert "history" in job.get("uses", workflow["name"].lower())


def test_fork_never_reaches_a_self_hosted_runner(workflows):
    assert not any("pull_request_target" in workflow["on"] for workflow in workflows.values())
    (job,) = [job for job in workflows["ci.yml"]["jobs"].values() if "GPU_RUNNER" in str(job)]
    assert "head.repo.full_name == github.repository" in job["if"]


def test_every_script_that_a_workflow_calls_exists(workflows, root):
    scripts = set(re.findall(r"\b(?:ci/\w+\.sh|tools/\w+\.py)", str(workflows)))
    assert "ci/coverage.sh" in scripts
    needs = {".sh": os.X_OK, ".py": os.R_OK}
    assert [name for name in scripts if not os.access(root / name, needs[name[-3:]])] == []


@pytest.mark.parametrize("name", ["ci.yml", "nightly.yml"])
def test_the_gpu_jobs_select_just_what_fits_eight_gpus(workflows, name):
    inputs = workflows[name]["jobs"]["gpu"]["with"]
    _, *left_out = inputs["select"].split(" and not ")
    for case in matrix.tier(inputs.get("tier", "pr")):
        assert (case.ranks > 8) == any(word in case.name for word in left_out), case.name


def test_codecov_cannot_block_a_merge_but_the_gate_can(workflows):
    steps = workflows["suite.yml"]["jobs"]["report"]["steps"]
    (may_fail,) = [step for step in steps if step.get("continue-on-error")]
    assert "ci/upload_coverage.sh" in may_fail["run"]


def test_a_self_hosted_runner_keeps_its_environment_outside_the_checkout(root, run, tmp_path):
    steps = YAML(typ="safe").load(root / ".github/actions/setup/action.yml")["runs"]["steps"]
    (step,) = [step for step in steps if "self-hosted" in step.get("if", "")]
    variables = {"GITHUB_ENV": tmp_path / "env", "GITHUB_WORKSPACE": "/w/a b", "AMPCHECK_VENV": ""}
    run("bash", "-c", step["run"], **variables)
    assert (tmp_path / "env").read_text() == "AMPCHECK_VENV=/w/a b.venv\n"


@pytest.mark.parametrize(
    ("status", "build", "wanted"),
    [
        (0, "build.yml", (0, False)),
        (1, "build.yml", (1, False)),
        (2, "build.yml", (0, True)),
        (2, "", (2, False)),
    ],
)
def test_the_gate_workflow_turns_to_wheels_only_when_inconclusive(
    root, tmp_path, status, build, wanted
):
    workflow = YAML(typ="safe").load(root / "examples" / "paddle-pr" / "amp-gate.yml")
    assert workflow["on"]["pull_request"] is None, "a filter would leave a required check waiting"
    [step] = [step for step in workflow["jobs"]["gate"]["steps"] if step.get("id") == "overlay"]
    script = f"ampcheck() {{ return {status}; }}\n{step['run']}"
    variables = os.environ | {"BUILD_WORKFLOW": build, "GITHUB_OUTPUT": str(tmp_path / "output")}
    done = subprocess.run(["bash", "-ec", script], env=variables)
    assert (done.returncode, (tmp_path / "output").exists()) == wanted
