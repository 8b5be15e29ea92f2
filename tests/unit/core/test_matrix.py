import itertools
import re
import sys
from pathlib import Path

import choose_pr_tier
import pytest

from ampcheck.cases import matrix
from ampcheck.cases.case import parse_case
from ampcheck.cases.features import FEATURES
from ampcheck.cases.model_refs import MODELS
from ampcheck.cases.support import refusal
from ampcheck.models.api import Model, Plan

ROOT = Path(__file__).parents[3]


def test_the_full_tier_has_the_whole_plain_matrix_and_the_pr_tier():
    words = itertools.product(("mlp", "llama"), matrix.LAYOUTS, matrix.PRECISIONS)
    plain = {parse_case("-".join(name)) for name in words}
    assert len(plain) == 2 * 11 * 7
    assert plain | set(matrix.tier("pr")) < set(matrix.tier("full"))
    assert len(matrix.tier("pr")) >= 150


@pytest.mark.parametrize("name", ["pr", "full"])
def test_a_tier_has_each_model_and_word_and_only_distinct_cases_that_can_run(name):
    cases = matrix.tier(name)
    assert len({case.name for case in cases}) == len(cases)
    assert [case.name for case in cases if refusal(case, MODELS[case.model])] == []
    nightly = {"longllama", *(word for word, row in FEATURES.items() if not row.sweep_base)}
    absent = {*MODELS, *FEATURES} - {word for c in cases for word in (c.model, *c.features)}
    assert absent <= (nightly if name == "pr" else set())


def test_the_pr_tier_has_each_layout_in_each_precision():
    plain = {(case.layout, case.precision) for case in matrix.tier("pr") if not case.features}
    assert set(itertools.product(matrix.LAYOUTS, matrix.PRECISIONS)) - plain == set()


def test_every_word_meets_every_precision_and_kind_of_layout(monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["choose_pr_tier.py", "--check"])
    assert choose_pr_tier.main() == 0, capsys.readouterr().out
    thinned = [case for case in matrix.tier("pr") if not (case.has("clip") and case.pp > 1)]
    monkeypatch.setattr(choose_pr_tier, "tier", lambda _: thinned)
    assert choose_pr_tier.main() == 1
    assert "clip never runs in pp2" in capsys.readouterr().out


def test_a_model_gets_the_layouts_that_its_plan_allows():
    def layouts(plan):
        model = Model("mine", print, print, print, plan).ref("file.py:model")
        return {case.layout for case in matrix.for_model(model)}

    assert layouts(Plan()) == {"dp2", "dp2-zero1", "dp2-zero2", "dp2-zero3"}
    assert layouts(Plan(blocks="b*")) - layouts(Plan()) == {"pp2", "dp2-pp2"}
    assert layouts(Plan(blocks="b*", rows=["x"])) == set(matrix.LAYOUTS) - {"tp2-sp"}


def test_more_ranks_runs_and_layers_cost_more():
    names = ["mlp", "mlp-dp2", "mlp-dp2-repeat", "llama-dp2-repeat", "llama-dp2-tp2-repeat"]
    costs = [matrix.cost(parse_case(name)) for name in names]
    assert costs == sorted(set(costs))


def test_the_keyword_selects_every_case_of_the_tier_and_nothing_else(start_pytest):
    # In brackets it gets no short cut from tests/conftest.py, so every unit test is matched.
    process = start_pytest(ROOT, "--collect-only", "-q", "-k", "(amp)", "--amp-tier=full")
    output = process.communicate()[0]
    assert process.returncode == 0, output
    assert "deselected" in output
    selected = [line for line in output.splitlines() if re.match(r"\S+\.py::", line)]
    assert [test for test in selected if not test.startswith("tests/auto_parallel/")] == []
    tests = [test.removesuffix("]").partition("[") for test in selected]
    tier = {case.name for case in matrix.tier("full")}
    trained = [(test, name) for test, _, name in tests if name in tier]
    assert sorted(name for _, name in trained) == sorted(tier)
    words = [*FEATURES, *MODELS, "fp32", "fp16", "bf16", "zero", "mastergrad"]
    stray = {(test, w) for test, name in trained for w in words if w in test and w not in name}
    assert stray == set(), "-k with such a word would select cases that lack it"


def test_the_index_of_listed_cases_must_be_up_to_date(monkeypatch, capsys, tmp_path):
    test = "@pytest.mark.amp(cases=['O2-bf16-mlp'], nightly=['gpt'])\ndef test_it(): ..."
    (tmp_path / "test_amp_new.py").write_text(f"import pytest\n{test}")
    monkeypatch.setattr(choose_pr_tier, "SUITE", tmp_path)
    assert choose_pr_tier.index().splitlines()[1:] == ["pr mlp-bf16-O2", "full gpt-fp32"]
    monkeypatch.setattr(sys, "argv", ["choose_pr_tier.py", "--check"])
    assert choose_pr_tier.main() == 1
    assert "listed.txt is out of date" in capsys.readouterr().out


def test_each_of_paddlenlps_cases_has_its_counterpart_in_the_full_tier():
    page = (ROOT / "docs/paddlenlp-cases.md").read_text()
    cases = [parse_case(name) for name in re.findall(r"^\| `\S+` \| `(\S+)`", page, re.MULTILINE)]
    assert set(cases) <= set(matrix.tier("full"))
    assert (len(set(cases)), sum(not case.gpu_only for case in cases)) == (25, 24)
