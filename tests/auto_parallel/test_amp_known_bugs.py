"""Nothing else hides behind a known bug: with the bug's fix applied, its case passes every check.

An expected failure says little about the rest of a run that the bug has stopped or spoiled.
"""

from dataclasses import replace

import pytest

from ampcheck import known_bugs
from ampcheck.cases.support import checked_case
from ampcheck.launch import paddle_build
from ampcheck.patches import patching
from ampcheck.report.terminal import describe_failure
from ampcheck.settings import load_settings

# Without these the pr tier would have no verdict on overflows across stages, on unscaling under
# stage 2, or on SGD's master weights.
IN_THE_PR_TIER = ("overflow-stays-on-stage", "main-grad-not-unscaled", "sgd-rounds-learning-rate")


def pytest_generate_tests(metafunc):
    config = metafunc.config
    is_full = load_settings(config.rootpath, {"tier": config.getoption("amp_tier")}).tier == "full"
    fixable = [bug.id for bug in known_bugs.KNOWN_BUGS if bug.signs and bug.has_fix]
    bugs = fixable if is_full else IN_THE_PR_TIER
    pairs = [(bug, name) for bug in bugs if (name := known_bugs.BUGS_BY_ID[bug].case)]
    metafunc.parametrize(("bug", "name"), pairs, ids=[f"{name}+{bug}" for bug, name in pairs])


@pytest.mark.amp
def test_a_case_passes_once_its_known_bugs_are_fixed(amp_runner, bug, name):
    case = checked_case(name)
    patches = (*amp_runner.patches, *known_bugs.fixes_for(case, paddle_build().version))
    try:
        patching.check_names(patches)
    except patching.NotApplicable as reason:
        pytest.skip(str(reason))  # changing that code is no fault of Paddle's
    logs = amp_runner.log_root / f"fixed-{bug}"
    verdict = replace(amp_runner, patches=tuple(dict.fromkeys(patches)), log_root=logs).judge(case)
    if verdict.verdict == "skip":
        pytest.skip(verdict.notes[0])
    if verdict.verdict != "pass":
        pytest.fail(describe_failure(verdict), pytrace=False)
