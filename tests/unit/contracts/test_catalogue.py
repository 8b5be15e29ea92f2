import pytest

from ampcheck.contracts.catalogue import SETUPS, all_contracts, contracts_in
from ampcheck.errors import UsageError


def test_the_suite_has_its_contracts_with_their_promises_and_setups():
    contracts = all_contracts()
    assert contracts["half-loss"].promise == "An fp16 loss is scaled in fp32."
    assert contracts["half-loss"].setups == list(SETUPS)
    assert contracts["offloaded-inputs"].setups == ["fp16-O1", "bf16-O2"]
    assert contracts["needless-scaler"].setups == ["bf16-O2", "tp2-bf16-O1"]


@pytest.mark.parametrize(
    ("decorator", "body", "message"),
    [
        ("", "'A promise.'", "needs @contract"),
        ("@contract", "pass", "and a docstring"),
        ("@contract(on=['dp3'])", "'A promise.'", "words from bf16, bf16-O2, dp2, "),
        ("@contract(on='dp2')", "'A promise.'", "must be a list"),
        ("@contract(on=LAYOUTS)", "'A promise.'", "as literals"),
        ("@contract(ranks=2)", "'A promise.'", "takes only"),
    ],
)
def test_a_malformed_contract_is_refused_with_its_place(tmp_path, decorator, body, message):
    file = tmp_path / "test_area.py"
    file.write_text(f"{decorator}\ndef test_it(bench):\n    {body}\n")
    with pytest.raises(UsageError, match=f"test_area.py:2: test_it.*{message}"):
        contracts_in(file)
