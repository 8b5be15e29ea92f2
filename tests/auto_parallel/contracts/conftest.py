"""Collects this folder's tests without importing them: their files load only on the ranks."""

import functools

import pytest

from ampcheck.contracts.catalogue import contracts_in
from ampcheck.errors import UsageError

CONTRACTS_PER_BATCH = 75


def pytest_pycollect_makemodule(module_path, parent):
    return ContractFile.from_parent(parent, path=module_path)


class ContractFile(pytest.File):
    def collect(self):
        try:
            contracts = contracts_in(self.path)
        except UsageError as error:
            raise self.CollectError(str(error)) from None
        for contract in contracts:
            yield ContractTest.from_parent(self, contract=contract)


class ContractTest(pytest.Function):
    def __init__(self, *, contract, **options):
        def test(contract_batches, amp_record):
            amp_record(contract_batches.verdict_of(contract.name))

        test.__doc__ = contract.promise
        super().__init__(name=contract.function, callobj=test, **options)
        self.contract = contract
        self.add_marker(pytest.mark.amp)
        self.extra_keyword_matches.add(contract.name)

    def reportinfo(self):
        return self.path, self.contract.line - 1, self.name


@pytest.fixture(scope="session")
def contract_batches(request, amp_runner):
    """The selected contracts share launches."""
    from ampcheck.batch_runner.batches import BatchJudge
    from ampcheck.contracts.judging import judge_contracts  # NumPy would slow collection

    names = [item.contract.name for item in request.session.items if isinstance(item, ContractTest)]
    judge = functools.partial(judge_contracts, amp_runner)
    return BatchJudge("contracts", names, CONTRACTS_PER_BATCH, judge, amp_runner.runs.scratch)
