import pytest

from ampcheck.errors import UsageError
from ampcheck.tolerances import load_tolerances


def written(**by_model):
    tables = {name: {"fp32": {"gradient": bound}} for name, bound in by_model.items()}
    return load_tolerances().overridden({"model": tables}, "mine.toml")


def test_a_model_s_table_may_be_in_any_letter_case():
    assert written(Mine=7).bounds("fp32", None, "mine")["gradient"] == 7


def test_a_table_that_no_model_can_have_or_that_comes_twice_is_refused():
    with pytest.raises(UsageError, match=r"model\.my_net\.fp32\.gradient is for no model"):
        written(my_net=7)
    with pytest.raises(UsageError, match=r"repeats model\.Mine"):
        written(Mine=7, mine=8)


def test_a_user_s_bound_is_exact_unless_its_floors_are_given():
    assert written(mine=7).bounds("fp32", None, "mine")["gradient_floors"] == 0
    assert written(mine=7).bounds("fp32", None, "mine")["loss_floors"] > 0
    both = load_tolerances().overridden({"fp32": {"gradient_floors": 9, "gradient": 7}}, "")
    assert both.bounds("fp32", None, "mlp")["gradient_floors"] == 9
