import pytest

from ampcheck.contracts.claims import Claim, findings_of


@pytest.mark.parametrize("actual", [[1.001], [float("nan")], [1.0, 1.0], [], 1.0, ["fp32"]])
def test_a_broken_claim_is_named_with_its_ranks(actual):
    claims = [Claim(0, "it holds", [1.0], [1]), Claim(1, "it holds", actual, [1])]
    (finding,) = findings_of("tiny", "dp2", claims)
    assert str(finding).startswith('[contracts/tiny] ranks 1: "it holds" does not hold in dp2: got')


def test_rounding_is_allowed():
    assert not findings_of("tiny", "dp2", [Claim(0, "", [[1.000001], "fp32"], [[1], "fp32"])])
