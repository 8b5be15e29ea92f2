from ampcheck.cases import matrix
from ampcheck.cases.case import parse_case
from ampcheck.patches import patching

FAULTS = [patch for patch in patching.catalogue().values() if patch.is_fault]


def test_every_patch_fits_the_installed_paddle():
    for patch in patching.catalogue().values():
        assert patching.edited_sources([patch]), patch.name


def test_every_fault_names_cases_of_the_pr_tier():
    tier = set(matrix.tier("pr"))
    strays = {f.name: f.cases for f in FAULTS if not f.cases or {*map(parse_case, f.cases)} - tier}
    assert not strays


def test_every_part_of_paddle_has_several_faults():
    areas = [fault.area for fault in FAULTS]
    assert len(set(areas)) >= 14
    assert min(map(areas.count, areas)) >= 3
