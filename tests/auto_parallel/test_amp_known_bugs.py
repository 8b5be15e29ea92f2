"""Nothing hides behind a known bug: with the bug's fix applied, its case passes every check.

In the pr tier each bug is left unfixed in one case, which is an expected failure. Where the bug
stops or spoils that run, the case runs again here with the fix. The full tier does so for all,
and for the contracts.
"""

from dataclasses import replace

import pytest

from ampcheck import known_bugs
from ampcheck.cases import matrix
from ampcheck.cases.support import checked_case
from ampcheck.plugin import project_folder
from ampcheck.running.fixes import judge_with_fixes, with_fix
from ampcheck.settings import load_settings


def pytest_generate_tests(metafunc):
    config = metafunc.config
    tier = load_settings(project_folder(config), {"tier": config.getoption("amp_tier")}).tier
    bugs = [bug for bug in known_bugs.KNOWN_BUGS if bug.has_fix]
    cases = {bug.id: checked_case(bug.case) for bug in bugs if bug.case}
    rows = [
        pytest.param(bug, case, id=f"{case}+{bug}")
        for bug, case in cases.items()
        if tier == "full" or (case in matrix.tier("pr") and known_bugs.is_spoiled(case))
    ]
    rows += [
        pytest.param(bug.id, contract, id=f"contract-{contract}+{bug.id}")
        for bug in bugs
        for contract in bug.contracts
        if tier == "full"
    ]
    metafunc.parametrize(("bug", "case"), rows)


@pytest.mark.amp
def test_a_case_passes_once_its_known_bugs_are_fixed(amp_runner, amp_record, bug, case):
    from ampcheck.contracts.judging import judge_contracts  # NumPy would slow collection

    runner = replace(amp_runner, log_root=amp_runner.log_root / f"fixed-{bug}")
    if isinstance(case, str):
        [verdict] = judge_contracts(with_fix(runner, bug), [case])
    else:
        verdict = judge_with_fixes(runner, case)
    amp_record(replace(verdict, case=f"{verdict.case}+{bug}", kind="test"))
