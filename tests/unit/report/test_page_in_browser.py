import math
from dataclasses import replace

import pytest

from ampcheck.cases.names import Renames
from ampcheck.checks.verdict import Finding, Verdict
from ampcheck.report.content import gather
from ampcheck.report.page import render_page
from ampcheck.report.scores import Scores, read_scores

MARKUP = "</script><img src=x onerror=alert(1)><a href='x'>&amp;/*plotly*/"
JUMPED = "llama-dp2-tp2-pp2-fp16-O2-mastergrad"
FAILED = "mlp-tp2-fp16-O1"


@pytest.fixture(scope="module")
def browser(chromium):
    from playwright.sync_api import sync_playwright  # slow to import, and collection must be quick

    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium)


def open_page(browser, folder, report, width=1500):
    """The page, and a list that gains every error, dialog and request that it causes."""
    path = folder / "report.html"
    path.write_text(render_page(report), "utf-8")
    page = browser.new_page(viewport={"width": width, "height": 900}, offline=True)
    page.set_default_timeout(120_000)
    trouble = []
    for event in ("pageerror", "dialog"):
        page.on(event, lambda problem: trouble.append(problem))
    page.on("console", lambda message: message.type == "error" and trouble.append(message.text))
    page.on("request", lambda request: request.url != path.as_uri() and trouble.append(request.url))
    page.goto(path.as_uri())
    return page, trouble


@pytest.fixture(scope="module")
def opened(browser, tmp_path_factory, make_case, make_run, score_files):
    folder = tmp_path_factory.mktemp("page")
    for day in (1, 2):
        old = replace(make_case(JUMPED, error=2**-10), case="old-name")
        gather([make_run(old, day=day)], Scores(coverage=80.0 + day), Renames(), folder)
    run = make_run(
        make_case("mlp-dp2-fp32"),
        make_case("mlp-dp2-fp32-clip", error=0.009),
        make_case(
            FAILED,
            "fail",
            losses=[3.0, 2.5, math.nan],
            loss_scales=[1024.0, 512.0, 512.0],
            usage={"loss": math.nan},
            layer_errors={"2": 0.25, "1": math.inf, MARKUP: 0.5},
            findings=[Finding("loss", "mismatch", "2.5 against 2", 1, "2", (0, 1))],
            log_dir="logs/here",
        ),
        make_case("mlp-tp2-fp16-O2", "known-bug", findings=[Finding("a", "b", "c", known_bug="k")]),
        make_case("mlp-tp2-bf16-O1", "skip", losses=[], usage={}, notes=["no bf16 on this card"]),
        make_case(JUMPED, error=2**-7),
        Verdict(MARKUP, "error", notes=[MARKUP], command=MARKUP),
        tier=MARKUP,
    )
    (folder / "map.toml").write_text(f'[renames]\nold-name = "{JUMPED}"')
    report = gather([run], read_scores(*score_files), Renames(folder / "map.toml"), folder)
    page, trouble = open_page(browser, folder, report)
    return page, trouble, page.inner_text("#detail h2")


@pytest.fixture
def page(opened):
    page, trouble, _ = opened
    show_view(page, "cases")
    page.fill("#search", "")
    page.select_option("#outcome", "")
    yield page
    assert trouble == []


def show_view(page, view):
    page.click(f"nav [data-view={view}]")
    page.wait_for_selector(f"section#{view}")


def click_case(page, name):
    page.locator("#grids").get_by_title(f"{name}:").click()
    page.wait_for_function(
        "name => document.querySelector('#detail h2').textContent === name", arg=name
    )


def curves(page, title):
    """What Plotly was given, once it has drawn it."""
    chart = page.get_by_label(title)
    chart.locator(".trace").first.wait_for(state="attached")
    return chart.evaluate("chart => chart.data.map(t => [t.name, t.type === 'bar' ? t.x : t.y])")


def test_it_opens_on_the_scores_and_the_first_failure(page, opened):
    assert page.inner_text("#status") == "✕ failed"
    assert page.locator("#scores b").all_inner_texts() == ["90.0%", "41.5%", "1 of 3"]
    assert page.locator("#attention a").all_inner_texts() == [FAILED, MARKUP, JUMPED]
    assert opened[2] == FAILED


def test_the_grid_tells_outcomes_apart_without_colour(page):
    rows = page.locator(".model").first.locator("tbody tr")
    dp2, tp2 = (rows.nth(i).locator("th, td").all_text_contents() for i in range(2))
    untested = "\N{EN DASH}"
    assert dp2[:3] == ["dp2", "✓ 20%✓ 90%clip", untested]
    assert tp2[:6] == ["tp2", untested, "✕ fail", "◆ known bug", untested, "○ skip"]
    low, high = rows.first.locator("a").evaluate_all("all => all.map(a => a.style.background)")
    assert low != high


def test_a_click_shows_curves_layers_scale_findings_and_command(page):
    click_case(page, "mlp-tp2-bf16-O1")
    assert "no bf16 on this card" in page.inner_text("#detail")
    click_case(page, FAILED)
    assert curves(page, "Loss against fp32") == [
        ["allowed band", pytest.approx([2.97, 1.98, 0.99])],
        ["allowed band", pytest.approx([3.03, 2.02, 1.01])],
        ["this case", [3, 2.5, None]],
        ["fp32 baseline", [3, 2, 1]],
        ["NaN or infinite", [1]],
    ]
    assert curves(page, "Difference from fp32")[-1] == ["out of bounds", [0.5]]
    assert curves(page, "Loss scale") == [["scale", [1024, 512, 512]]]
    assert curves(page, "error by layer")[0][1] == [0.25, 0.5, 0.5]
    assert page.inner_text(".finding") == "[loss/mismatch] step 1, 2, ranks 0,1: 2.5 against 2"
    assert page.inner_text(".command") == f"ampcheck run {FAILED}"
    assert page.locator("#detail svg a").count() == 0


def test_a_jump_is_shown_with_the_history_of_the_former_name(page):
    click_case(page, JUMPED)
    assert page.text_content("#grids .jump") == "▲ 78%"
    assert "rose from its usual 9.77e-4 to 0.00781" in page.inner_text("#detail")
    assert dict(curves(page, "Error over runs"))["gradient"] == [0.000977, 0.000977, 0.00781]
    assert dict(curves(page, "Time over runs"))["seconds"] == [2, 2, 2]


def test_markup_stays_text(page):
    click_case(page, MARKUP)
    assert page.text_content(".command") == MARKUP
    assert page.locator("img").count() == 0


def test_filters_take_any_spelling_and_former_names(page):
    def shown():
        return page.locator("#grids a:visible").evaluate_all(
            "all => all.map(a => a.title.split(':')[0])"
        )

    for text in ["llama_dygraph_auto_bs8_fp16_DP2-MP2-PP2", "float16 MP2 llama", "old-name"]:
        page.fill("#search", text)
        assert shown() == [JUMPED]
    page.fill("#search", "mlp")
    page.select_option("#outcome", label="Failed")
    assert shown() == [FAILED]
    assert page.inner_text("#matches") == "1 of 7 cases"


def test_trends_coverage_and_faults_have_their_views(page):
    show_view(page, "trends")
    assert dict(curves(page, "Coverage and fault"))["Project coverage"] == [81, 82, 90]
    assert dict(curves(page, "Error: share"))["closest case"] == [0.1, 0.1, 0.9]
    assert dict(curves(page, "Time: seconds"))["no tier"] == [10, 10, None]
    assert page.locator("#trends svg a").count() == 0
    show_view(page, "paddle")
    assert page.text_content("#paddle tbody tr") == "paddle/scaler.py50.0%5 of 101step"
    show_view(page, "faults")
    assert "✕ missed" in page.inner_text("#faults tbody tr")


def test_a_lone_shard_on_a_phone_says_what_it_lacks(browser, tmp_path, make_case, make_run):
    report = gather([make_run(make_case(), shard="1/2")], Scores(), Renames())
    page, trouble = open_page(browser, tmp_path, report, width=390)
    assert page.inner_text("#status") == "! incomplete"
    assert "shard 2/2" in page.inner_text("#warnings")
    assert page.locator("#scores b").all_inner_texts() == ["not measured"] * 3
    assert page.evaluate("document.documentElement.scrollWidth") == 390
    assert page.is_hidden("#detail")
    page.press("#grids a", "Enter")
    page.wait_for_selector("#detail .trace", state="attached")
    page.keyboard.press("Escape")
    page.wait_for_selector("#detail", state="hidden")
    for view, option in {"trends": "history", "paddle": "paddle", "faults": "fault"}.items():
        show_view(page, view)
        assert f"--{option}" in page.inner_text(f"#{view}")
    assert trouble == []
