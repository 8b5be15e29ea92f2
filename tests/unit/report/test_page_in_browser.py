import math
from dataclasses import replace

import pytest

from ampcheck.cases.names import Renames
from ampcheck.checks.verdict import Culprit, Cure, Finding, LayerError, Verdict
from ampcheck.known_bugs import BUGS_BY_ID, SEVERITIES
from ampcheck.report.content import gather
from ampcheck.report.scores import Scores, read_scores

MARKUP = "</script><img src=x onerror=alert(1)><a href='x'>&amp;/*plotly*/"
JUMPED = "llama-dp2-tp2-pp2-fp16-O2-mastergrad"
FAILED = "mlp-tp2-fp16-O1"
SHARDED = "gpt-dp2-zero2-bf16-O2-mastergrad"
FIGURES = {"error": 0.5, "floor": 0.0004, "bound": 0.01}
WRONG, CRASH = BUGS_BY_ID["main-grad-not-unscaled"], BUGS_BY_ID["scaler-hangs-on-submeshes"]


@pytest.fixture(scope="module")
def opened(open_page, tmp_path_factory, make_case, make_run, score_files):
    folder = tmp_path_factory.mktemp("page")
    for day in (1, 2, 3):
        old = replace(make_case(JUMPED, error=2**-10), case="old-name")
        cases = old, make_case(FAILED, "pass" if day == 1 else "fail", error=0.001)
        facts = {"day": day, "commit": str(day) * 40, "unfinished": "killed" * (day == 3)}
        gather([make_run(*cases, **facts)], Scores(coverage=80.0 + day), Renames(), folder)

    def explained(name, bug):
        return make_case(name, "known-bug", findings=[Finding("a", "b", "c", known_bug=bug)])

    script = Verdict("train.py", "fail", kind="script", findings=[Finding("a", "b", "inf")])
    script.culprit = Culprit("overflow", "matmul", layer="attention", line="train.py:12", step=4)
    errors = {"embed": 0.001, "attention": math.inf, "head": math.inf}
    script.layers = [LayerError(layer, error, 0.0) for layer, error in errors.items()]
    script.cure = Cure("attention kept in fp32", MARKUP, 0.8, {"bf16": "it loses precision"})
    run = make_run(
        make_case("mlp-dp2-fp32"),
        make_case("mlp-dp2-fp32-clip", error=0.009),
        make_case(
            FAILED,
            "fail",
            losses=[3.0, 2.5, math.nan],
            loss_scales=[1024.0, 512.0, 512.0],
            errors={"loss": 0.001, "systematic_gradient": 1.234e-5},
            usage={"loss": math.nan, "systematic_gradient": 1.234e8},
            layer_errors={"2": 0.25, "1": math.inf, MARKUP: 0.5},
            findings=[Finding("loss", "mismatch", "2.5 against 2", 1, "2", (0, 1), facts=FIGURES)],
            floors={"loss": 0.0004, "systematic_gradient": 1.234e-10},
            bounds={"loss": 0.01, "systematic_gradient": 1.234e-13},
            checks_run=["loss"],
            not_checked={"tied": "no weight is shared"},
            notes=["The layout is at fault"],
            log_dir="/home/runner/amp-results/runs/7/logs/here",
        ),
        explained("mlp-tp2-fp16-O2", "a-bug-that-is-gone"),
        explained("mlp-dp2-zero1-bf16-O2", WRONG.id),
        explained(f"{SHARDED}-clip", CRASH.id),
        make_case(SHARDED, usage={"loss": 0.997}),
        make_case(f"{SHARDED}-accum", patches=[WRONG.id]),
        Verdict("op-layer_norm", "known-bug", kind="op", by_precision={"fp32": "wrong"}),
        make_case("mlp-tp2-bf16-O1", "skip", losses=[], usage={}, notes=["no bf16 on this card"]),
        make_case(JUMPED, error=2**-7),
        Verdict(MARKUP, "error", notes=[MARKUP], command=MARKUP),
        script,
        tier=MARKUP,
        paddle_commit="a" * 40,
    )
    (folder / "map.toml").write_text(f'[renames]\nold-name = "{JUMPED}"')
    report = gather([run], read_scores(*score_files), Renames(folder / "map.toml"), folder)
    page, trouble = open_page(report)
    return page, trouble, page.inner_text("#detail h2")


@pytest.fixture
def page(opened):
    page, trouble, _ = opened
    page.set_viewport_size({"width": 1500, "height": 900})
    visit(page, "view=cases")
    yield page
    assert trouble == []


def visit(page, address):
    page.evaluate(
        "address => { history.pushState(null, '', '#' + address); followAddress() }", address
    )


def shown(page):
    return page.locator("#grids a").evaluate_all("all => all.map(a => a.dataset.case)")


def is_cut(page):
    """Whether anything on the screen reaches beyond its box."""
    return page.evaluate(
        "[document.documentElement, ...document.querySelectorAll('.card')]"
        ".some(box => box.scrollWidth > box.clientWidth + 1)"
    )


def show_view(page, view):
    page.click(f"nav [data-view={view}]")
    page.wait_for_selector(f"nav [data-view={view}][aria-current=true]")


def click_case(page, name):
    page.locator("#grids").get_by_title(f"{name}:").click()
    page.wait_for_function(
        "name => document.querySelector('#detail h2').textContent === name", arg=name
    )


def curves(page, title):
    """What Plotly was given, once it has drawn it."""
    chart = page.get_by_label(title)
    chart.locator(".trace").first.wait_for(state="attached")
    return chart.evaluate("chart => chart.data.map(t => [t.name, t.orientation ? t.x : t.y])")


def test_it_opens_on_the_scores_and_the_first_failure(page, opened):
    assert page.inner_text("#status") == "✕ failed"
    assert page.locator("#scores b").all_inner_texts() == ["90.0%", "41.5%", "1 of 3"]
    assert page.locator("#attention a").all_inner_texts() == [FAILED, MARKUP, "train.py", JUMPED]
    assert opened[2] == FAILED


def test_the_grid_tells_outcomes_apart_without_colour(page):
    rows = page.locator(".model").first.locator("tbody tr")
    dp2, tp2 = (rows.nth(i).locator("th, td").all_text_contents() for i in (0, 2))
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
    assert curves(page, "error by layer")[0][1] == [0.25, 1, 0.5]
    assert page.locator(".note, .finding").all_inner_texts() == [
        "[loss/mismatch] step 1, 2, ranks 0,1: 2.5 against 2\n"
        "error 0.5 · floor 4.00e-4 · bound 0.01",
        "The layout is at fault",
    ]
    assert page.locator(".bounds td").all_inner_texts()[:4] == ["loss", "0.001", "4.00e-4", "0.01"]
    assert "1 ran, 1 did not" in page.inner_text(".checks")
    assert "no weight is shared" in page.text_content(".checks")
    assert page.inner_text(".logs") == "runs/7/logs/here"
    assert "Failing since commit 2222222222, 2025-01-02 12:00 (2 runs ago)" in page.inner_text(
        "#detail"
    )
    assert page.inner_text(".command") == f"ampcheck run {FAILED}"
    assert page.locator("#detail svg a").count() == 0


def test_a_jump_is_shown_with_the_history_of_the_former_name(page):
    click_case(page, JUMPED)
    assert page.text_content("#grids .jump") == "▲ 78%"
    assert "jumped at commit c0ffee20" in page.inner_text("#detail")
    assert "rose from its usual 9.77e-4 to 0.00781" in page.inner_text("#detail")
    assert dict(curves(page, "Error over runs"))["gradient"] == [0.000977] * 3 + [0.00781]
    assert dict(curves(page, "Time over runs"))["seconds"] == [2] * 4
    chart = page.get_by_label("Error over runs")
    label = chart.locator(".legendtext", has_text="jumped").bounding_box()
    assert label["y"] + label["height"] <= chart.locator(".nsewdrag").bounding_box()["y"] + 1


def test_a_failed_script_shows_its_layers_its_culprit_and_its_cure(page):
    click_case(page, "train.py")
    chart = page.get_by_label("each layer's output at step 4")
    labels = chart.locator(".ytick text").all_text_contents()
    assert labels == ["embed", "attention ◀ culprit", "head"]
    first, culprit, last = chart.evaluate("chart => chart.data[0].marker.color")
    assert first == last != culprit
    for part in ("Cure: attention kept in fp32", "80% of the matmul", MARKUP, "it loses precision"):
        assert part in page.text_content(".cure")


def test_markup_stays_text(page):
    click_case(page, MARKUP)
    assert page.text_content(".command") == MARKUP
    assert page.locator("img").count() == 0


def test_a_known_bug_shows_its_severity_effect_and_workaround(page):
    visit(page, "q=bf16 O2")
    labels = page.locator("#grids a").evaluate_all("all => all.map(a => a.firstChild.data)")
    assert labels == ["✓ 99.7%", "✓ 20% with fix", "◆ crash", "◆ wrong result"]
    click_case(page, f"{SHARDED}-clip")
    for text in (CRASH.title, CRASH.effect, CRASH.workaround):
        assert text.replace("`", "") in page.inner_text("#detail .bug")
    page.click("#detail .bug a:last-child")
    assert f"{SHARDED}-clip" in page.inner_text(".bug-entry[aria-current=true]")
    page.fill("#bug-search", "")
    severities = page.locator(".bug-entry:not(:has-text('not in this Paddle')) .chip")
    order = severities.evaluate_all("all => all.map(chip => chip.classList[2])")
    assert order == sorted(order, key=list(SEVERITIES).index)
    assert set(order) == set(SEVERITIES)


def test_filters_take_any_spelling_and_former_names(page):
    sharded = [SHARDED, f"{SHARDED}-accum", f"{SHARDED}-clip"]
    for text, names in {
        "llama_dygraph_auto_bs8_fp16_DP2-MP2-PP2": [JUMPED],
        "float16 MP2 lla": [JUMPED],
        "old-name": [JUMPED],
        "bf16 O2 master grad zero2": sharded,
        "BF16, O2 with master gradients under sharding stage 2": sharded,
        "master_grad": [*sharded, JUMPED],
        "sharding": [*sharded, "mlp-dp2-zero1-bf16-O2"],
        CRASH.id: sharded[2:],
        "unscaled": [],
    }.items():
        page.fill("#search", text)
        assert shown(page) == names, text
    assert "not a word of any name" in page.inner_text("#understood")
    page.fill("#search", "mlp stage 1")
    assert "sharding over the data-parallel ranks" in page.inner_text("#understood")
    assert page.locator("#grids th").all_text_contents() == ["layout", "bf16\xa0O2", "dp2-zero1"]


def test_the_url_holds_the_whole_state(page):
    def state():
        opened = page.is_visible("#detail") and page.inner_text("#detail h2")
        return page.input_value("#search"), page.input_value("#outcome"), len(shown(page)), opened

    states = [state()]
    page.type("#search", "tp2")
    states.append(state())
    page.select_option("#outcome", label="Failed")
    states.append(state())
    click_case(page, FAILED)
    assert page.url.endswith(f"#view=cases&q=tp2&outcome=failed&case={FAILED}")
    assert states[1:] == [("tp2", "", 4, False), ("tp2", "failed", 1, False)]
    for before in reversed(states):
        page.evaluate(
            "new Promise(done => { addEventListener('hashchange', () => done()); history.back() })"
        )
        assert state() == before
    visit(page, "case=nothing")
    assert page.inner_text("#unknown") == "This run has no case named nothing."


def test_the_focus_moves_into_the_panel_and_back(page):
    def focused():
        return page.evaluate(
            "document.activeElement.dataset.case ?? document.activeElement.innerText"
        )

    page.press("#grids [data-case=mlp-tp2-bf16-O1]", "Enter")
    page.wait_for_selector("#detail:focus")
    for _ in range(2):
        page.keyboard.press("Tab")
    assert focused() == "Copy"
    page.keyboard.press("Escape")
    assert (page.is_hidden("#detail"), focused()) == (True, "mlp-tp2-bf16-O1")
    visit(page, "case=mlp-tp2-bf16-O1")
    page.press("#search", "Escape")
    assert page.is_visible("#detail")
    visit(page, "view=faults&case=mlp-tp2-bf16-O1")
    page.press("body", "Escape")
    assert page.is_visible("#faults")


def test_trends_name_the_commits_and_keep_an_incomplete_run_off_their_lines(page):
    show_view(page, "trends")
    assert dict(curves(page, "Coverage and fault"))["Project coverage"] == [81, 82, None, 90]
    assert dict(curves(page, "Error: share"))["closest case"] == [0.1, 0.1, None, 0.997]
    times = dict(curves(page, "Time: seconds"))
    assert (times["no tier"], times["partial run"]) == (
        [10, 10, None, None],
        [None, None, 1, None],
    )
    assert "Failing since commit 2222222222," in page.inner_text("#changes")
    assert page.locator("#runs .mono").all_inner_texts()[1:] == [str(n) * 10 for n in (3, 2, 1)]
    assert "2222222222" in page.locator("#trends .xtick text").all_text_contents()
    assert "failed, incomplete" in page.inner_text("#runs tr:has-text('3333333')")
    assert page.locator("#trends svg a").count() == 0
    show_view(page, "faults")
    assert "✕ missed" in page.inner_text("#faults tbody tr")


def test_coverage_lists_sort_filter_and_lead_to_the_lines(page):
    visit(page, "view=project")
    assert page.locator("#project td").all_inner_texts()[:3] == ["low.py", "40.0%", "2 of 3"]
    page.click("#project .path")
    assert "2      never()" in page.inner_text("#project .unreached")
    visit(page, "view=paddle")
    assert page.inner_text("#paddle .path") == "paddle/scaler.py"
    page.press("#paddle [data-focus=percent]", "Enter")
    page.wait_for_selector("#paddle tbody tr:first-child:has-text('passes')")
    assert page.locator("[data-focus=percent]:focus").count() == 1
    page.fill("#paddle input", "STEP")
    page.click("#paddle .path")
    lines = page.get_attribute("#paddle .unreached a", "href")
    assert lines.endswith(f"/blob/{'a' * 40}/python/paddle/scaler.py#L3-L4")


def test_at_1200_px_the_panel_covers_nothing_and_charts_follow_the_theme(page):
    page.set_viewport_size({"width": 1200, "height": 900})
    visit(page, f"case={FAILED}")
    last, panel = (page.locator(s).first.bounding_box() for s in ("thead th:last-child", "#detail"))
    assert last["x"] + last["width"] < panel["x"]
    assert not is_cut(page)
    page.emulate_media(color_scheme="dark")
    label = page.locator("#detail .xtick text").first
    assert label.evaluate("t => getComputedStyle(t).fill === getComputedStyle(document.body).color")
    page.emulate_media(color_scheme="light")


def test_on_a_phone_nothing_is_cut_and_charts_do_not_zoom(page):
    page.set_viewport_size({"width": 360, "height": 800})
    for address in (
        "q=bf16",
        "view=ops",
        "case=op-layer_norm",
        f"bug={WRONG.id}",
        "case=train.py",
        "view=paddle",
        "view=faults",
        f"case={FAILED}",
    ):
        visit(page, address)
        assert not is_cut(page), address
    assert page.locator("#detail .chart").first.evaluate("chart => chart.layout.dragmode") is False
    visit(page, "view=cases")
    page.evaluate("scrollTo(0, document.body.scrollHeight)")
    visit(page, "case=nothing")
    assert 0 <= page.locator("#unknown").bounding_box()["y"] < 750


def test_a_single_patched_shard_shows_its_warnings(open_page, make_case, make_run):
    report = gather([make_run(make_case(), shard="1/2", patches=["some-fix"])], Scores(), Renames())
    page, trouble = open_page(report, width=900, has_charts=False)
    assert page.inner_text("#status") == "! incomplete, with Paddle patched"
    assert "shard 2/2" in page.inner_text("#warnings")
    assert page.locator("#scores b").all_inner_texts() == ["not measured"] * 3
    for view, option in {"trends": "history", "paddle": "paddle", "faults": "fault"}.items():
        show_view(page, view)
        assert f"--{option}" in page.inner_text(f"#{view}")
    assert trouble == []


def test_an_inconclusive_case_needs_attention(open_page, make_case, make_run):
    missing = Finding("gradients", "no-proof", "noise hides them", inconclusive=True)
    run = make_run(make_case(), make_case(FAILED, "inconclusive", findings=[missing]))
    page, trouble = open_page(gather([run], Scores(), Renames()), has_charts=False)
    assert "incomplete" in page.inner_text("#status")
    assert "noise hides them" in page.inner_text("#attention")
    assert "? inconclusive" in page.inner_text("#detail")
    visit(page, "outcome=inconclusive")
    assert (shown(page), trouble) == ([FAILED], [])
