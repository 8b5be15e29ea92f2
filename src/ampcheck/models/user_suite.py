"""Builds the pytest test that runs a user's model through the matrix of cases."""

from collections.abc import Callable, Sequence

from ampcheck.cases.case import Case
from ampcheck.errors import UsageError
from ampcheck.models.api import Model


def suite(model: Model, cases: Sequence[str] | None = None) -> Callable[..., None]:
    """Return a test, which must be assigned to a name that starts with `test_`.

    `cases` are names, with or without the model's. The default is every layout that the plan
    allows, in every precision.
    """
    if not isinstance(model, Model):
        raise UsageError(f"suite takes an ampcheck.Model, not a {type(model).__name__}.")
    if isinstance(cases, str) or (cases is not None and not cases):
        raise UsageError(f'cases={cases!r} must be a list of names, such as ["dp2-bf16-O2"].')

    def test(amp_case: Case, amp_check: Callable[[Case], None]) -> None:
        amp_check(amp_case)

    # Not a pytest mark: every rank imports the caller's module, and would import pytest with it.
    vars(test)["amp_suite"] = {"model": model, "cases": cases}
    return test
