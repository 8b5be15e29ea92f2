"""A contract's verdict, from those of the cases that run its experiment."""

from ampcheck.checks.verdict import Finding, Verdict
from ampcheck.running.contracts import verdict_of

RAN = Verdict(
    "a",
    "pass",
    checks_run=["contracts", "contracts/tiny"],
    results={"tiny|it holds": "right", "other|it holds": "wrong: 1"},
)
CRASHED = Verdict("b", "error", findings=[Finding("run", "died", "")])
SKIPPED = Verdict("c", "skip", notes=["it needs 2 GPUs"])


def test_a_contract_passes_only_if_every_case_that_can_run_has_run():
    assert verdict_of("tiny", [RAN, SKIPPED]).verdict == "pass"
    assert verdict_of("tiny", [RAN, CRASHED]).verdict == "inconclusive"
    assert verdict_of("without-claims", [RAN]).verdict == "inconclusive"
    assert verdict_of("without-claims", [RAN, SKIPPED]).verdict == "skip"
    assert verdict_of("tiny", [CRASHED], "it needs a newer Paddle").verdict == "skip"


def test_a_contract_has_each_claims_worst_result():
    finding = Finding("contracts", "tiny", "", known_bug="a-bug")
    results = {"tiny|it holds": "wrong: 2", "tiny|so does this": "right"}
    broken = Verdict(
        "d", "known-bug", findings=[finding], checks_run=RAN.checks_run, results=results
    )
    verdict = verdict_of("tiny", [RAN, broken, RAN])
    assert verdict.verdict == "known-bug"
    assert verdict.results == {"it holds": "wrong a-bug: 2", "so does this": "right"}
