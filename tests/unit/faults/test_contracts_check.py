from types import SimpleNamespace

import pytest

from ampcheck.cases.case import parse_case
from ampcheck.checks import contracts
from ampcheck.checks.evidence import Evidence


def findings(*by_rank):
    ranks = [SimpleNamespace(probes={"contracts": rows}) for rows in by_rank]
    trace = SimpleNamespace(ranks=ranks, setup=SimpleNamespace(parameters={}), missing={})
    evidence = Evidence(parse_case("mlp-dp2-fp16-contracts"), None, {}, trace, None, None)
    return [str(finding) for finding in contracts.check(evidence)]


@pytest.mark.parametrize("actual", [[1.001], [float("nan")], [1.0, 1.0], [], 1.0, ["fp32"]])
def test_a_broken_claim_is_named_with_its_ranks(actual):
    (finding,) = findings([["tiny", "it holds", [1.0], [1]]], [["tiny", "it holds", actual, [1]]])
    assert finding.startswith('[contracts/tiny] ranks 1: "it holds" does not hold: got ')


def test_rounding_is_allowed():
    assert findings([["tiny", "it holds", [[1.000001], "fp32"], [[1], "fp32"]]]) == []


def test_experiments_that_never_ran_are_no_pass():
    assert findings([])[0].startswith("[contracts/not-run]")
