import fault_score

from ampcheck.cases import matrix
from ampcheck.cases.case import parse_case
from ampcheck.contracts.catalogue import all_contracts
from ampcheck.patches import patching

FAULTS = [patch for patch in patching.catalogue().values() if patch.is_fault]


def test_every_patch_fits_the_installed_paddle():
    for patch in patching.catalogue().values():
        assert patching.edited_sources([patch]), patch.name


def test_every_fault_names_contracts_or_cases_of_the_pr_tier():
    tier = set(matrix.tier("pr"))
    for fault in FAULTS:
        assert fault.cases or fault.contracts, fault.name
        assert set(map(parse_case, fault.cases)) <= tier, fault.name
        assert set(fault.contracts) <= {"*", *all_contracts()}, fault.name


def test_a_stored_fault_that_names_a_contracts_case_runs_every_contract(tmp_path):
    file = tmp_path / "faults.toml"
    cases = 'cases = ["mlp-fp16-O1-contracts", "mlp-fp32"]'
    file.write_text(f'version = 1\n[old]\ntitle = ""\nedits = []\n{cases}')
    fault = patching.lookup(f"{file}:old")
    assert fault.cases == ("mlp-fp32",)
    runs = fault_score.contract_runs(fault.contracts)
    assert {name for run in runs for name in run.names} == set(all_contracts())


def test_every_part_of_paddle_has_several_faults():
    areas = [fault.area for fault in FAULTS]
    assert len(set(areas)) >= 14
    assert min(map(areas.count, areas)) >= 3
