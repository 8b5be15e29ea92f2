"""The page as it is used: to judge a setup, look up an op, report a bug or repeat a failure."""

import json
import re
import shlex
from dataclasses import replace
from pathlib import Path

import pytest

from ampcheck.cases import matrix
from ampcheck.cases.names import Renames
from ampcheck.checks.verdict import Finding, Verdict
from ampcheck.known_bugs import BUGS_BY_ID
from ampcheck.report.content import gather
from ampcheck.report.results import read_results
from ampcheck.report.scores import Scores

PRECISIONS = ("fp32", "fp16-O1", "bf16-O2")
BUG = BUGS_BY_ID["main-grad-not-unscaled"]
STAGE_2 = "mlp-dp2-zero2-bf16-O2-mastergrad"
RERUN = f"mlp-dp2-zero2-fp16-O2-mastergrad+{BUG.id}"
CONTRACT = "contract-casts"


def op(name, verdict="pass", results=None, **changes):
    """An op with one right trial in each precision, and any other `results`."""
    trials = {f"x|S0 =|{precision}": "right" for precision in PRECISIONS} | (results or {})
    by_precision = dict.fromkeys(PRECISIONS, "right")
    return Verdict(
        f"op-{name}", verdict, kind="op", by_precision=by_precision, results=trials, **changes
    )


@pytest.fixture(scope="module")
def opened(open_page, make_case, make_run):
    unrelated = [Finding("a", "b", "c", known_bug=name) for name in list(BUGS_BY_ID)[:12]]
    hang = Finding("op", "hung", "it hung", known_bug="conv-splits-the-image")
    run = make_run(
        Verdict(
            CONTRACT,
            "fail",
            kind="test",
            findings=[*unrelated, Finding("contracts", "casts", "the cast is lost")],
            notes=["fp16 headroom: much", "The layout is at fault"],
            command="ampcheck test -k casts",
        ),
        make_case(STAGE_2),
        make_case("mlp-pp2-fp32"),
        make_case("mlp-tp2-pp2-bf16-O1-1f1b", patches=["tied-sum-ignores-placements"]),
        make_case("mlp-tp2-fp32"),
        replace(make_case(RERUN.partition("+")[0], patches=[BUG.id]), case=RERUN, kind="test"),
        *map(op, ["cumsum", "var", "F.label_smooth", "matmul", "F.layer_norm"]),
        op("F.conv3d", "known-bug", findings=[hang]),
        op("healthy", results={"x|S1 =|fp32": "right"}),
        op("lost", results={"x|S1 =|bf16-O2": "withheld"}),
        op("broken", "fail", {"x|S1 =|fp32": "wrong: 3"}, findings=[Finding("op", "value", "3")]),
        replace(op("stored"), results={}),
    )
    return open_page(gather([run], Scores(), Renames()), has_charts=False)


@pytest.fixture
def page(opened):
    page, trouble = opened
    page.evaluate("history.pushState(null, '', location.pathname); followAddress()")
    yield page
    assert trouble == []


def show_view(page, view):
    page.click(f"nav [data-view={view}]")
    page.wait_for_selector(f"nav [data-view={view}][aria-current=true]")


def values(page, selector, key):
    return page.locator(selector).evaluate_all(f"all => all.map(node => node.dataset.{key})")


def cells(page, name):
    return page.locator(f'#grids [data-case="op-{name}"]').all_text_contents()


def copied(page, button):
    page.click(button)
    page.wait_for_selector("button:text-is('Copied')")
    return page.evaluate("navigator.clipboard.readText()")


def test_an_op_is_right_only_in_the_trials_that_ran(page):
    show_view(page, "ops")
    for name in ("cumsum", "var", "F.label_smooth", "matmul", "F.conv3d"):
        assert cells(page, name) == ["◆ wrong result"] * 3, name
    assert cells(page, "healthy") == ["✓ right2 tried", *["✓ right1 tried, 1 not"] * 2]
    assert cells(page, "lost")[2] == "? unprovensome trials gave no result"
    assert cells(page, "broken") == ["✕ wrong", *["? unprovenfails in another precision"] * 2]
    assert cells(page, "stored") == ["? unprovenno trial is stored"] * 3
    assert "reshard-sums-every-partial" in values(page, "#any-op a", "bug")
    page.select_option("#outcome", label="Passed")
    assert "op-cumsum" not in values(page, "#grids a", "case")


def test_the_panel_of_an_op_has_the_grids_severity_and_each_bugs_placements(page):
    show_view(page, "ops")
    for name in ("F.conv3d", "matmul"):
        page.click(f'[data-case="op-{name}"]')
        page.wait_for_selector(f"#detail h2:text-is('op-{name}')")
        assert page.inner_text("#detail .title .chip") == "◆ wrong result"
    cards = page.locator("#detail .bug").all_text_contents()
    assert "[E, K, N] as [Shard(0)]" in next(c for c in cards if "matmul-broadcast-gradient" in c)
    crash = next(card for card in cards if "matmul-gradient-rule-raises" in card)
    assert "(x, w) as [Replicate()], [Replicate()]; its gradient as [Shard(1)]" in crash
    assert all("Placements that go wrong" in card for card in cards)


def test_an_op_is_found_as_people_write_it(page):
    page.fill("#search", "bf16 stage 2")
    show_view(page, "ops")
    assert page.input_value("#search") == ""
    for text, names in {
        "paddle.matmul": ["matmul"],
        "layernorm": ["F.layer_norm"],
        "paddle.nn.LayerNorm": ["F.layer_norm"],
        "layer norm": ["F.layer_norm"],
        "paddle.nn.functional.conv3d(x, w)": ["F.conv3d"],
        "var,cumsum, nothing": ["cumsum", "var"],
        "var cumsum tp2": ["cumsum", "var"],
        "matmul bfloat16": ["matmul"],
    }.items():
        page.fill("#search", text)
        assert page.locator("#grids tbody th").all_text_contents() == names, text
        assert ("no op of this name" in page.inner_text("#understood")) == ("nothing" in text)
    assert page.locator("#grids thead th").all_text_contents() == ["op", "bf16\xa0O2"]


def test_a_filter_lists_the_bugs_of_its_setup_whichever_test_found_them(page):
    page.fill("#search", "bf16 O2 master grad stage 2")
    assert values(page, "#grids a", "case") == [STAGE_2]
    own = values(page, ".bug-group:has-text('Of this setup') a", "bug")
    assert {"clear-grad-keeps-main-grad", "sharding-hooks-frozen-parameters"} <= set(own)
    listed = values(page, "#applying [data-bug]", "bug")
    assert {"sharded-step-rejects-scalars", "dry-run-stays-in-main-grad"} <= set(listed) - set(own)
    assert "With sgd." in page.inner_text("p:has([data-bug=sgd-rejects-master-grad])")
    assert {BUG.id, "minimize-ignores-main-grad", "stage3-reduces-in-half"}.isdisjoint(listed)
    show_view(page, "bugs")
    assert values(page, ".bug-entry:not(:has-text('not in this Paddle'))", "bug") == listed
    page.fill("#bug-search", "cumsum")
    assert values(page, ".bug-entry", "bug") == ["cumsum-negative-axis-corrupts-memory"]


def test_no_bug_that_a_case_can_meet_is_missing_from_its_filter(page):
    cases = matrix.tier("pr")[::3]
    listed = page.evaluate(
        "names => names.map(name => bugsByFit(parseQuery(name)).flatMap(([, group]) => group)"
        ".filter(({ more }) => !more.length).map(({ bug }) => bug.id))",
        [case.name for case in cases],
    )
    signs = [sign for bug in BUGS_BY_ID.values() for sign in bug.signs if not sign.contracts]
    for case, names in zip(cases, listed, strict=True):
        assert {sign.bug for sign in signs if sign.hits(case)} <= set(names), case.name


def test_layouts_and_fixes_are_found_by_their_usual_names(page):
    both = "mlp-tp2-pp2-bf16-O1-1f1b"
    for text, names in {
        "pipeline": {"mlp-pp2-fp32", both},
        "Pipeline parallelism": {"mlp-pp2-fp32", both},
        "tensor parallel": {"mlp-tp2-fp32", both},
        "tensor-parallel pipeline": {both},
        "with fix": {both, RERUN},
    }.items():
        page.fill("#search", text)
        assert set(values(page, "#grids a", "case")) == names, text
    assert RERUN in values(page, ".grid.layouts a", "case")
    assert "2 passed with a fix" in page.inner_text("#counts")


def test_the_panel_gives_the_finding_its_place_and_the_command_before_the_rest(page):
    text = page.inner_text("#detail")
    parts = ["the cast is lost", "The layout", "ampcheck test", "Workaround", "fp16 headroom"]
    assert sorted(parts, key=text.index) == parts


def test_enter_on_the_open_case_leads_into_the_panel(page):
    for _ in range(2):  # the first time changes the address, and the second does not
        page.press(f"#attention a:text-is('{CONTRACT}')", "Enter")
        page.wait_for_selector("#detail:focus")
        page.keyboard.press("Tab")
        page.keyboard.press("Tab")
        assert page.inner_text(":focus") == "Copy"


def test_a_bug_is_copied_as_an_issue_whose_command_repeats_it(page, command, paddle_of_the_patches):
    show_view(page, "bugs")
    page.click(f"[data-focus={BUG.id}]")
    text = copied(page, "button:text('Copy as Markdown')")
    assert text.startswith(f"## {BUG.title}\n")
    for part in (BUG.effect, BUG.cause, "In 3.3.0, 3.3.1. Not in 3.2.0", "not on a GPU"):
        assert part in text
    blocks = dict(re.findall(r"```(\w+)\n(.*?)```", text, re.DOTALL))
    assert '+    tgt_grad = getattr(param, "main_grad", None)' in blocks["diff"]
    Path("reproducer.py").write_text(blocks["python"])
    done = command(*shlex.split(blocks["sh"])[1:])
    assert done.returncode == 1
    assert "the optimizer got a gradient of 1024.0, not 2" in done.stdout + done.stderr


@pytest.mark.usefixtures("jobs", "paddle_of_the_patches")
def test_a_copied_command_repeats_the_failure(open_page, command):
    options = "--patch", "group-rate-ignored", "--seed", 7
    assert command("run", "mlp-fp32-groups", *options).returncode == 1
    run = read_results(Path("amp-results"))
    page, trouble = open_page(gather([run], Scores(), Renames()), has_charts=False)
    program, *words = shlex.split(copied(page, "#detail .command + button"))
    again = command(*words, "--json")
    assert (program, again.returncode, trouble) == ("ampcheck", 1, [])
    (verdict,) = json.loads(again.stdout)
    assert verdict["losses"] == run.cases[0].losses
    assert verdict["findings"][0]["message"] in page.inner_text("#detail .finding")
