"""Contracts on real ranks."""

from pathlib import Path

import pytest

from ampcheck.contracts.catalogue import contracts_in
from ampcheck.contracts.judging import judge_contracts
from ampcheck.running.runner import Runner
from ampcheck.running.runs import Runs
from ampcheck.settings import Settings


@pytest.fixture(scope="module")
def verdicts(launcher, tmp_path_factory):
    folder = tmp_path_factory.mktemp("contracts")
    runs = Runs(launcher, folder / "scratch", stall_seconds=0.5)
    contracts = contracts_in(Path(__file__).with_name("on_ranks.py"))
    judged = judge_contracts(Runner(runs, Settings(device="cpu"), folder / "logs"), contracts)
    return {verdict.case.removeprefix("contract-"): verdict for verdict in judged}


def test_a_failure_costs_only_its_own_contract(verdicts):
    outcomes = {
        name: (verdict.verdict, *(finding.code for finding in verdict.findings))
        for name, verdict in verdicts.items()
    }
    assert outcomes == {
        "wrong-on-one-rank": ("fail", "contracts/wrong-on-one-rank"),
        "raises": ("fail", "contracts/raises"),
        "dies": ("fail", "contracts/dies"),
        "hangs": ("fail", "contracts/hangs"),
        "leaves-state": ("pass",),
        "needs-a-clean-process": ("pass",),
        "claims-nothing": ("inconclusive", "run/no-evidence"),
        "too-new": ("skip",),
    }
    assert verdicts["wrong-on-one-rank"].findings[0].ranks == (1,)
    assert verdicts["wrong-on-one-rank"].results == {"it is rank 0": "wrong: 1"}
    begun, crashed = verdicts["raises"].results.values()
    assert (begun, crashed[:17]) == ("right", "crashes: KeyError")
    assert "SIGABRT" in verdicts["dies"].findings[0].message
    assert "KeyError" in Path(verdicts["raises"].log_dir, "dp2-fp16-O2/rank0.log").read_text()
