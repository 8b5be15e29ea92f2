"""What actionlint cannot know: the promises that the workflows make."""

import os
import re

import pytest
from ruamel.yaml import YAML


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
