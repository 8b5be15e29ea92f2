"""Which tests a change selects, what counts against it, and which of its lines ran."""

import xml.etree.ElementTree as ET
from dataclasses import replace

import pytest

from ampcheck.checks.verdict import Finding, Verdict
from ampcheck.gate import comparing, coverage, reach, records
from ampcheck.gate.checkout import ChangedFile
from ampcheck.gate.selection import select
from ampcheck.gate.trees import Tree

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
    regions = reach.changed_regions("a.py", OLD.encode(), OLD.replace(old, new).encode())
    return select(regions, {test.test: test for test in known}, {"a.py": mask([1, 2, 11, 12, 13])})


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
    assert (set(chosen.tests), chosen.reason_for_all) == (set(tests.split()), "")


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
    assert "runs on import" in chosen.reason_for_all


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
    lines = reach.lines_to_test("a.py", OLD.encode(), OLD.replace(old, new).encode())
    assert list(lines.values()) == [mask(wanted)]


def test_each_changed_function_must_run():
    new = OLD.replace("x > 9", "x > 8").replace("return 2", "return 3")
    lines = reach.lines_to_test("a.py", OLD.encode(), new.encode())
    assert lines == {"step (line 2)": mask([4, 5, 6]), "unused (line 13)": mask([14])}


def test_renaming_a_class_needs_no_test_of_each_method():
    old = b"class A:\n    def f(self):\n        return 1\n    def g(self):\n        return 2\n"
    assert reach.lines_to_test("a.py", old, old.replace(b"A", b"B")) == {"": mask([3, 5])}


def test_a_new_file_selects_everything():
    assert select(reach.changed_regions("b.py", None, b""), {"t": record("t", [])}, {}).tests == [
        "t"
    ]


def test_quick_tests_with_new_coverage_run_first():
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
        ("fail", "fail", "skip"),
        ("fail", "error", "inconclusive"),
        ("fail", "pass", "pass"),
        ("skip", "skip", "skip"),
        ("skip", "fail", "fail"),
        ("pass", "inconclusive", "inconclusive"),
        ("inconclusive", "inconclusive", "inconclusive"),
        ("inconclusive", "fail", "fail"),
    ],
)
def test_a_change_fails_only_for_what_it_made_worse(base, head, expected):
    assert comparing.judge_against_base(verdict(base), verdict(head)).verdict == expected


def test_a_test_whose_fix_no_longer_applies_is_inconclusive():
    base = Verdict("case", "pass", patches=["a"], digests={"loss": "1"})
    assert (
        comparing.judge_against_base(base, verdict("known-bug a"), True).verdict == "inconclusive"
    )
    assert comparing.judge_against_base(base, verdict("known-bug a b")).verdict == "fail"
    fixed = Verdict("case", "pass", digests={"loss": "2"})
    assert comparing.judge_against_base(base, fixed).verdict == "pass"
    assert comparing.judge_against_base(base, fixed, True).verdict == "inconclusive"


def test_a_known_bug_that_the_change_brings_is_not_hidden_by_its_fix():
    head = Verdict("case", "pass", patches=["a"])
    assert comparing.judge_against_base(verdict("pass"), head).verdict == "fail"


def test_a_red_test_that_breaks_another_property_is_worse():
    base = Verdict("case", "fail", findings=[Finding("loss", "mismatch", "")])
    head = replace(base, findings=[*base.findings, Finding("scaling", "not-skipped", "")])
    assert [comparing.judge_against_base(base, side).verdict for side in (base, head)] == [
        "skip",
        "fail",
    ]


@pytest.mark.parametrize(
    "difference", [{"digests": {"loss": "2"}}, {"findings": [Finding("loss", "mismatch", "by 9")]}]
)
def test_a_failure_on_the_base_excuses_only_the_same_failure(difference):
    findings = [Finding("loss", "mismatch", "by 1")]
    base = Verdict("case", "fail", findings=findings, digests={"loss": "1"})
    assert comparing.judge_against_base(base, replace(base, **difference)).verdict == "inconclusive"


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
    assert comparing.judge_against_base(base, head).verdict == ("fail" if is_worse else unchanged)


def test_a_verdict_that_went_missing_is_worse():
    both = [Verdict("a", "pass"), Verdict("b", "pass")]
    judged = [comparing.judge_against_base(*pair) for pair in comparing.pairs(both, both[:1])]
    assert [(v.case, v.verdict) for v in judged] == [("a", "pass"), ("b", "fail")]


def test_coverage_uses_the_checkouts_line_numbers(tmp_path):
    head = OLD.replace("9)", "8)").replace("return 0", "return 1  # pragma: no cover")
    tree = Tree(tmp_path, {"a.py": ("# only in the installed Paddle\n" + head).encode()})
    ran = {"a.py": mask(line + 1 for line in RUNS["big"])}
    changes = [
        ChangedFile("a.py", OLD.encode(), head.encode()),
        ChangedFile("b/c.py", None, b"x = 1\n"),
    ]
    measured = coverage.measure_changes(changes, [(tree, ran)], tmp_path)
    assert measured.describe() == [
        "Changed statements that ran: 1 of 3. No test ran these:",
        "  python/paddle/a.py: 10",
        "  python/paddle/b/c.py: 1",
    ]
    assert str(tmp_path).encode() not in measured.cobertura
    element, _ = ET.fromstring(measured.cobertura).iter("class")
    hits = [int(line.get("number")) for line in element.iter("line") if line.get("hits") == "1"]
    assert (element.get("filename"), hits) == ("python/paddle/a.py", [4, 5, 7, 8])


def test_a_damaged_record_counts_as_absent(tmp_path):
    records.write_record(stored := record("t", [1, 4000]), tmp_path)
    assert records.read_record(tmp_path, "t") == stored
    records.file_of(tmp_path, "t").write_bytes(b"cut short")
    assert records.read_record(tmp_path, "t") is None
