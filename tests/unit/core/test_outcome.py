"""The one function that decides every outcome."""

import itertools
from dataclasses import replace

import pytest

from ampcheck.checks.outcome import conclude
from ampcheck.checks.verdict import Finding, Verdict

FAULT = Finding("gradients", "mismatch", "wrong")
CRASH = Finding("run", "raised", "ValueError")
GAP = Finding("run", "no-evidence", "no replay", inconclusive=True)
KNOWN = replace(FAULT, known_bug="some-bug")


def outcome(*findings, before="pass", checks=("gradients",), **options):
    verdict = Verdict("case", before, findings=list(findings), checks_run=list(checks))
    return conclude(verdict, **options).verdict


@pytest.mark.parametrize(
    ("findings", "expected"),
    [
        ([], "pass"),
        ([KNOWN], "known-bug"),
        ([KNOWN, replace(GAP, known_bug="some-bug")], "known-bug"),
        ([GAP], "inconclusive"),
        ([KNOWN, GAP], "inconclusive"),
        ([replace(CRASH, inconclusive=True)], "inconclusive"),
        ([KNOWN, GAP, FAULT], "fail"),
        ([replace(CRASH, known_bug="some-bug"), FAULT], "fail"),
        ([GAP, FAULT, CRASH], "error"),
    ],
)
def test_the_worst_finding_decides_whatever_the_order_and_the_earlier_outcome(findings, expected):
    for ordered, before in itertools.product(itertools.permutations(findings), ("pass", "fail")):
        assert outcome(*ordered, before=before) == expected


def test_a_verdict_on_which_no_check_ran_is_inconclusive_and_says_so_once():
    verdict = conclude(conclude(Verdict("case", "pass")))
    assert verdict.verdict == "inconclusive"
    assert [finding.code for finding in verdict.findings] == ["run/no-evidence"]


def test_a_skip_gives_its_reason_first_and_hides_no_finding():
    verdict = conclude(Verdict("case", "pass", notes=["later"]), skip_reason="needs GPUs")
    assert (verdict.verdict, verdict.notes) == ("skip", ["needs GPUs", "later"])
    assert outcome(FAULT, skip_reason="needs GPUs") == "fail"
    assert outcome(GAP, skip_reason="needs GPUs") == "inconclusive"


def test_the_caller_may_refuse_a_known_bug_as_an_excuse():
    assert outcome(KNOWN, is_excused=lambda _: False) == "fail"
