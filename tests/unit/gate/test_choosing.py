"""Which tests a change selects, what counts against it, and which of its lines ran."""

import xml.etree.ElementTree as ET
from dataclasses import replace

import pytest

from ampcheck.checks.verdict import Finding, Verdict
from ampcheck.gate import comparing, coverage, reach, records
from ampcheck.gate.checkout import Change
from ampcheck.gate.selection import select

OLD = """\
import math
def step(x, scale=2):
    "Doc."
    if x > 9:
        x = min(x,
                9)
    try:
        return math.sqrt(x)
    except ValueError:
        return 0
def table():
    return 1
def unused():
    return 2
"""
RUNS = {"small": [4, 7, 8], "big": [4, 5, 6, 7, 8], "negative": [4, 7, 8, 9, 10], "other": []}


def mask(lines):
    return sum(1 << line for line in lines)


def record(name, lines, outcome="pass", seconds=1.0):
    return records.Record(name, [Verdict(name, outcome)], {"a.py": mask(lines)}, seconds)


def selected(old, new, known=None):
    assert old in OLD
    known = known or [record(name, lines) for name, lines in RUNS.items()]
    spots = reach.spots("a.py", OLD.encode(), OLD.replace(old, new).encode())
    return select(spots, {test.test: test for test in known}, {"a.py": mask([1, 2, 11, 12, 13])})


@pytest.mark.parametrize(
    ("old", "new", "tests"),
    [
        ("9)", "8)", "big"),
        ("9)\n", "9)\n        x += 1\n", "big"),
        ("9)\n", "9)\n    x += 1\n", "small big negative"),
        ("9)\n", "9)\n    else:\n        x = 1\n", "small big negative"),
        ("x > 9", "x > 8", "small big negative"),
        ("return 0", "return 1", "negative"),
        ("ValueError", "KeyError", "small big negative"),
        ("return 0", "import math", "small big negative"),
        ("return 0", "yield 0", "small big negative"),
        ("return 2", "return 3", ""),
        ('"Doc."', '"Other."  # and a comment', ""),
        ("x,\n                9", "x, 9", ""),
    ],
)
def test_an_edit_selects_those_that_reach_it(old, new, tests):
    chosen = selected(old, new)
    assert (set(chosen.tests), chosen.why_all) == (set(tests.split()), "")


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("import math", "import cmath as math"),
        ("scale=2", "scale=3"),
        ("def unused", "@staticmethod\ndef unused"),
        ("return 1", "return 4"),  # a function that the import calls
    ],
)
def test_code_that_runs_on_import_selects_everything(old, new):
    chosen = selected(old, new)
    assert set(chosen.tests) == set(RUNS)
    assert "runs on import" in chosen.why_all


def test_tests_that_share_ranks_are_selected_together_whichever_started_them():
    known = [
        replace(record("a.py::started", RUNS["big"]), shares_ranks=True),
        replace(record("a.py::judged", []), shares_ranks=True),
        record("a.py::alone", RUNS["small"]),
    ]
    assert selected("9)", "8)", known).tests == ["a.py::started", "a.py::judged"]


def test_a_test_is_selected_if_the_change_moves_its_fix():
    known = {"fixed": record("fixed", [4]), "plain": record("plain", [4])}
    known["fixed"].verdicts[0].patches = ["a"]
    assert select([], known, {}, moved_fixes=["a"]).tests == ["fixed"]


def test_a_test_whose_lines_are_unknown_is_always_selected():
    known = [replace(record(outcome, [], outcome), lines={}) for outcome in ("pass", "skip")]
    assert selected("9)", "8)", known).tests == ["pass"]


@pytest.mark.parametrize(
    ("old", "new", "wanted"),
    [
        ("import math", "import cmath as math", [1]),
        ("return 2\n", "return 2\ndef added():\n    return 3\n", [16]),
        ("def unused():", "def unused(x=1):", [14]),
        ("def unused():\n    return 2\n", "", [11]),
    ],
)
def test_running_a_def_does_not_test_its_body(old, new, wanted):
    assert reach.lines_to_test("a.py", OLD.encode(), OLD.replace(old, new).encode()) == mask(wanted)


def test_a_new_file_selects_everything():
    assert select(reach.spots("b.py", None, b""), {"t": record("t", [])}, {}).tests == ["t"]


def test_quick_and_unlike_tests_come_before_slow_ones_twins_and_known_bugs():
    known = [
        record("t[slow]", RUNS["small"], seconds=30),
        record("t[buggy]", RUNS["small"], "known-bug", seconds=2),
        record("t[a-fp16]", RUNS["small"]),
        record("t[b-fp16]", RUNS["small"]),
        record("t[c-bf16]", RUNS["big"]),
    ]
    order = selected("x > 9", "x > 8", known).tests
    assert order == ["t[a-fp16]", "t[c-bf16]", "t[b-fp16]", "t[buggy]", "t[slow]"]


def verdict(state):
    outcome, *bugs = state.split()
    findings = [
        Finding("run" if bug == "crash" else "loss", "x", "", known_bug=bug) for bug in bugs
    ]
    return Verdict("case", outcome, findings=findings)


@pytest.mark.parametrize(
    ("base", "head", "expected"),
    [
        ("pass", "pass", "pass"),
        ("pass", "fail", "fail"),
        ("pass", "error", "error"),
        ("pass", "known-bug a", "fail"),
        ("pass", "skip", "fail"),
        ("known-bug a", "known-bug a", "known-bug"),
        ("known-bug a", "known-bug a b", "fail"),
        ("known-bug a", "fail", "fail"),
        ("known-bug crash", "known-bug a", "known-bug"),
        ("known-bug a", "pass", "pass"),
        ("fail", "error", "skip"),
        ("fail", "pass", "pass"),
        ("skip", "skip", "skip"),
        ("skip", "fail", "fail"),
        ("pass", "inconclusive", "inconclusive"),
        ("inconclusive", "inconclusive", "inconclusive"),
        ("inconclusive", "fail", "fail"),
    ],
)
def test_a_change_answers_only_for_what_it_made_worse(base, head, expected):
    assert comparing.judged(verdict(base), verdict(head)).verdict == expected


def test_what_a_lost_fix_uncovered_is_untested_and_its_numbers_are_not_compared():
    base = Verdict("case", "pass", patches=["a"], digests={"loss": "1"})
    assert comparing.judged(base, verdict("known-bug a"), True).verdict == "inconclusive"
    assert comparing.judged(base, verdict("known-bug a b")).verdict == "fail"
    mended = Verdict("case", "pass", digests={"loss": "2"})
    assert comparing.judged(base, mended).verdict == "pass"
    assert comparing.judged(base, mended, True).verdict == "inconclusive"


def test_a_known_bug_that_the_change_brings_is_not_hidden_by_its_fix():
    head = Verdict("case", "pass", patches=["a"])
    assert comparing.judged(verdict("pass"), head).verdict == "fail"


def test_a_red_test_that_breaks_another_property_is_worse():
    base = Verdict("case", "fail", findings=[Finding("loss", "mismatch", "")])
    head = replace(base, findings=[*base.findings, Finding("scaling", "not-skipped", "")])
    assert [comparing.judged(base, side).verdict for side in (base, head)] == ["skip", "fail"]


@pytest.mark.parametrize(("state", "unchanged"), [("known-bug a", "known-bug"), ("fail", "skip")])
@pytest.mark.parametrize(
    ("before", "after", "is_worse"),
    [
        ({"x": "right"}, {"x": "unsupported: AttributeError"}, True),
        ({"x": "right"}, {"x": "wrong a: 1"}, True),
        ({"x": "right"}, {}, True),
        ({"x": "wrong a: 1"}, {"x": "wrong a: 0"}, True),
        ({"x": "crashes a: TypeError"}, {"x": "crashes a: NameError"}, True),
        ({"x": "right"}, {"x": "right", "runs": "crashes a: TypeError"}, True),
        ({"x": "wrong a: 1"}, {"x": "wrong a: 1", "y": "right"}, False),
        ({"x": "wrong a: 1"}, {"x": "right"}, False),
        ({"runs": "crashes a: TypeError"}, {"y": "wrong a: 1"}, False),
    ],
)
def test_each_trial_and_claim_is_compared_with_the_base(state, unchanged, before, after, is_worse):
    base, head = (replace(verdict(state), results=results) for results in (before, after))
    assert comparing.judged(base, head).verdict == ("fail" if is_worse else unchanged)


def test_a_verdict_that_went_missing_is_worse():
    both = [Verdict("a", "pass"), Verdict("b", "pass")]
    judged = [comparing.judged(*pair) for pair in comparing.pairs(both, both[:1])]
    assert [(v.case, v.verdict) for v in judged] == [("a", "pass"), ("b", "fail")]


def test_coverage_has_the_checkouts_lines_though_another_text_ran():
    head = OLD.replace("9)", "8)").replace("return 0", "return 1")
    ran = ("# only in the installed Paddle\n" + head).encode(), mask(n + 1 for n in RUNS["big"])
    file = coverage.coverage_of(Change("a.py", OLD.encode(), head.encode()), [ran])
    assert (file.changed, file.missed) == ([5, 10], [10])
    assert coverage.describe_coverage([file])[1] == "  python/paddle/a.py: 10"
    (element,) = ET.fromstring(coverage.cobertura([file])).iter("class")
    hits = [int(line.get("number")) for line in element.iter("line") if line.get("hits") == "1"]
    assert (element.get("filename"), hits) == ("python/paddle/a.py", [4, 5, 7, 8])


def test_a_damaged_record_counts_as_absent(tmp_path):
    records.write_record(stored := record("t", [1, 4000]), tmp_path)
    assert records.read_record(tmp_path, "t") == stored
    records.file_of(tmp_path, "t").write_bytes(b"cut short")
    assert records.read_record(tmp_path, "t") is None
