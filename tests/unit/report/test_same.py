"""`ampcheck same` passes only two whole runs in which everything was compared."""

from dataclasses import replace

import pytest

from ampcheck.checks.verdict import Finding, Verdict
from ampcheck.report.results import Run, write_results

MLP = Verdict("mlp", "pass", digests={"step 0": "a", "step 1": "b"})
GPT = replace(MLP, case="gpt")
CHANGED = replace(MLP, digests={"step 0": "a", "step 1": "c"})
CRASHED = Verdict("gpt", "error", findings=[Finding("run", "raised", "")])
STOPPED = Verdict("gpt", "known-bug", findings=[Finding("run", "raised", "", known_bug="a-bug")])
OP = Verdict("op-add", "pass", kind="op")


@pytest.fixture
def same(command, tmp_path):
    def same(first, second, unfinished=""):
        write_results(Run(run_id="a", cases=first), tmp_path / "a")
        write_results(Run(run_id="b", cases=second, unfinished=unfinished), tmp_path / "b")
        return command("same", "a", "b")

    return same


@pytest.mark.parametrize(
    ("first", "second", "status", "said"),
    [
        ([MLP, OP, STOPPED], [MLP, OP, STOPPED], 0, "the same to the bit in 1 of 1"),
        ([MLP], [CHANGED], 1, "mlp: first at step 1"),
        ([MLP, GPT], [CHANGED], 1, "a alone has numbers for gpt"),
        ([MLP], [replace(MLP, digests={"step 0": "a"})], 1, "step 1 (in only one run)"),
        ([MLP, GPT], [MLP, CRASHED], 1, "gpt: first at step 0 (in only one run)"),
        ([MLP], [MLP, GPT], 3, "b alone has numbers for gpt"),
        ([MLP, GPT], [MLP, Verdict("gpt", "skip")], 3, "a alone has numbers for gpt"),
        ([MLP, CRASHED], [MLP, CRASHED], 3, "holds no numbers for gpt"),
        ([MLP], [replace(MLP, digests={})], 3, "b holds no numbers for mlp"),
        ([OP], [OP], 3, "none were compared"),
    ],
)
def test_the_status_says_what_the_comparison_showed(same, first, second, status, said):
    done = same(first, second)
    assert done.returncode == status
    assert said in done.stdout


def test_an_interrupted_run_is_inconclusive(same):
    done = same([MLP], [MLP], unfinished="it was interrupted")
    assert done.returncode == 3
    assert "Inconclusive: b did not finish, as it was interrupted" in done.stdout
